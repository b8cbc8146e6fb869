"""Sparse times dense matrix products (SpMM), on a GPU."""

import cupy
import numpy as np

from bsvd_dask.kernels.cuda import source
from bsvd_dask.kernels.cuda.runtime import kernel
from bsvd_dask.kernels.cuda.sorting import order_by_row
from bsvd_dask.kernels.memory import TiledBlock

_ONES = np.uint64(0)  # a null pointer in place of the weights


def spmm_block(block: TiledBlock, axis: int, out: cupy.ndarray, dense: cupy.ndarray) -> None:
    """For each rating of a block, do `out[row] += dense[column]`, in place."""
    indptr, positions = order_by_row(block, axis, len(out))
    indices = block.records[1 - axis][positions]
    kernel(source.SPMM, "spmm").for_each(out.size, indptr, indices, _ONES, *out.shape, dense, out)


def spmm_csr(
    indptr: cupy.ndarray, indices: cupy.ndarray, weights: cupy.ndarray, dense: cupy.ndarray
) -> cupy.ndarray:
    """Return `C @ dense`, where C is in CSR form and holds `weights`."""
    out = cupy.zeros((len(indptr) - 1, dense.shape[1]), np.float32)
    kernel(source.SPMM, "spmm").for_each(out.size, indptr, indices, weights, *out.shape, dense, out)
    return out
