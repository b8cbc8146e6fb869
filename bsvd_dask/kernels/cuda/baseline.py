"""The sums behind one turn of the bias-only baseline (methods/baseline.py), on a GPU."""

import cupy
import numpy as np

from bsvd_dask.kernels.cuda import source
from bsvd_dask.kernels.cuda.runtime import kernel
from bsvd_dask.kernels.cuda.sorting import order_by_row
from bsvd_dask.kernels.memory import TiledBlock


def add_residual_sums(
    block: TiledBlock, axis: int, mean: float, own: cupy.ndarray, other: cupy.ndarray
) -> None:
    """Add a block's ratings to the four sums of `own`, a stripe of the side `axis`."""
    indptr, positions = order_by_row(block, axis, len(own))
    indices, ratings = (column[positions] for column in block.columns(axis)[1:])
    arguments = indptr, indices, ratings, len(own), float(mean), own, other
    kernel(source.BASELINE, "residual_sums", source.WARP).launch(len(own), *arguments)


def leave_one_out_sums(table: cupy.ndarray, n_ranks: int, unit: float) -> cupy.ndarray:
    """Sum each row's terms of methods/leave_one_out.py over the rows with the same COUNT_RANK."""
    sums = cupy.zeros((n_ranks, 4), np.float64)
    arguments = table, len(table), float(unit), sums
    kernel(source.BASELINE, "leave_one_out_sums").for_each(len(table), *arguments)
    return sums
