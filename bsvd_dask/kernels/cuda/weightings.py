"""Several weightings of the same histories, on a GPU."""

import cupy
import numpy as np

from bsvd_dask.kernels.cuda.csr import reduce_segments
from bsvd_dask.kernels.memory import rows_of_entries


def row_sums(indptr: cupy.ndarray, weightings: cupy.ndarray) -> cupy.ndarray:
    """Return each row's sums of absolute values, of positive values and of squares."""
    out = cupy.zeros((3, len(indptr) - 1, len(weightings)), np.float32)
    filled = cupy.flatnonzero(indptr[1:] > indptr[:-1])
    for k in range(len(weightings)):
        own = weightings[k]
        for n, values in enumerate((np.abs(own), own.clip(0), own * own)):
            out[n, :, k][filled] = reduce_segments(values, indptr[filled], np.add)
    return out


def mix_weightings(
    indptr: cupy.ndarray, weightings: cupy.ndarray, shares: cupy.ndarray
) -> cupy.ndarray:
    """Return the sum of the weightings, by each row's `shares`."""
    rows, out = rows_of_entries(indptr), cupy.zeros(weightings.shape[1], np.float32)
    for k in range(len(weightings)):
        out += shares[:, k][rows] * weightings[k]
    return out


def column_sums(indices: cupy.ndarray, weightings: cupy.ndarray, n_columns: int) -> cupy.ndarray:
    """Return the sum of each column under each weighting, as float64 (n_columns, n_weightings)."""
    out = cupy.zeros((n_columns, len(weightings)), np.float64)
    for k in range(len(weightings)):
        out[:, k] = cupy.bincount(indices, weightings[k], n_columns)
    return out
