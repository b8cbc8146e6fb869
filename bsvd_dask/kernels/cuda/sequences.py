"""The order of each user's events, on a GPU."""

import cupy
import numpy as np

from bsvd_dask.kernels.cuda import source
from bsvd_dask.kernels.cuda.runtime import kernel


def latest_baskets(
    indptr: cupy.ndarray, times: cupy.ndarray, counted: cupy.ndarray, depth: int
) -> tuple[cupy.ndarray, cupy.ndarray]:
    """Return, for each entry, how many baskets of its row are later, and its own basket's size."""
    ranks, sizes = cupy.full(len(times), depth, np.uint8), cupy.full(len(times), 1, np.float32)
    n_rows, times = len(indptr) - 1, cupy.where(np.isnan(times), -np.inf, times)
    arguments = indptr, n_rows, times, counted, np.int32(depth), ranks, sizes
    kernel(source.SEQUENCES, "latest_baskets").for_each(n_rows, *arguments)
    return ranks, sizes
