"""Chosen entries of `left @ right.T`, on a GPU. They agree with the CPU's to rounding."""

import cupy
import numpy as np

from bsvd_dask.kernels.cuda import source
from bsvd_dask.kernels.cuda.runtime import kernel
from bsvd_dask.kernels.memory import rows_of_entries


def sampled_dots(
    indptr: cupy.ndarray, indices: cupy.ndarray, left: cupy.ndarray, right: cupy.ndarray
) -> cupy.ndarray:
    """Return `left[row] @ right[column]`, in float32, for each entry of a CSR pattern."""
    out, tables = cupy.empty(len(indices), np.float32), map(cupy.ascontiguousarray, (left, right))
    arguments = rows_of_entries(indptr), indices, len(out), *tables, left.shape[1], out
    kernel(source.SDDMM, "sampled_dots").for_each(len(out), *arguments)
    return out
