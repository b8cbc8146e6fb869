"""The product of a block's pattern of ratings with a dense matrix, on a GPU."""

import cupy

from bsvd_dask.kernels.cuda import source
from bsvd_dask.kernels.cuda.runtime import kernel
from bsvd_dask.kernels.cuda.sorting import order_by_row
from bsvd_dask.kernels.memory import TiledBlock


def spmm_block(block: TiledBlock, axis: int, out: cupy.ndarray, dense: cupy.ndarray) -> None:
    """For each rating of a block, do `out[row] += dense[column]`, in place."""
    indptr, positions = order_by_row(block, axis, len(out))
    indices = block.records[1 - axis][positions]
    kernel(source.SPMM, "spmm").for_each(out.size, indptr, indices, *out.shape, dense, out)
