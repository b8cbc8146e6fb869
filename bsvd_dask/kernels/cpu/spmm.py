"""Sparse times dense matrix products (SpMM), on the CPU: `out = C @ dense`.

The dense matrices are float32, and padded as by `memory.aligned_zeros`. For a block, C has a one
for each rating, and `axis` is the side that the rows of `out` belong to: 0 gives the product with
the users x items matrix, and 1 the product with its transpose.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from bsvd_dask.kernels.cpu.jit import kernel, read_only
from bsvd_dask.kernels.cpu.simd_rows import add_row, fetch_row
from bsvd_dask.kernels.cpu.waves import NO_SUB_BLOCK, claim, release, run_sub_blocks
from bsvd_dask.kernels.memory import (
    PREFETCH_DISTANCE,
    TiledBlock,
    aligned_zeros,
)


@cache
def _block_kernel(width: int) -> Callable[..., int]:
    """Return the loop of `spmm_block` for one width, as work for `run_sub_blocks`."""

    def spmm(
        rows: np.ndarray,
        columns: np.ndarray,
        ranges: np.ndarray,
        out: np.ndarray,
        dense: np.ndarray,
        progress: np.ndarray,
        sub_block: int,
    ) -> int:
        last = len(rows) - 1
        while True:
            sub_block, ready = claim(progress, sub_block)
            if not ready:
                return sub_block
            for n in range(ranges[sub_block, 0], ranges[sub_block, 1]):
                at, ahead = np.uint64(n), np.uint64(min(n + PREFETCH_DISTANCE, last))
                fetch_row(width, out, rows[ahead])
                fetch_row(width, dense, columns[ahead])
                add_row(width, out, rows[at], dense, columns[at], np.float32(1))
            release(progress, sub_block)
            sub_block = NO_SUB_BLOCK

    return kernel(spmm, width)


def spmm_block(block: TiledBlock, axis: int, out: np.ndarray, dense: np.ndarray) -> None:
    """For each rating of a block, do `out[row] += dense[column]`, in place."""
    entries = map(read_only, (*block.columns(axis)[:2], block.ranges))
    work = partial(_block_kernel(out.shape[1]), *entries, out, read_only(dense))
    run_sub_blocks(work, block.sub_blocks)


@cache
def _csr_kernel(width: int) -> Callable[..., None]:
    """Return the loop of `spmm_csr` for one width."""

    def spmm(
        indptr: np.ndarray,
        indices: np.ndarray,
        weights: np.ndarray,
        out: np.ndarray,
        dense: np.ndarray,
    ) -> None:
        last = len(indices) - 1
        for row in range(len(indptr) - 1):
            for n in range(indptr[row], indptr[row + 1]):
                at = np.uint64(n)
                fetch_row(width, dense, indices[np.uint64(min(n + PREFETCH_DISTANCE, last))])
                if weights[at]:
                    add_row(width, out, row, dense, indices[at], weights[at])

    return kernel(spmm, width)


def spmm_csr(
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    dense: np.ndarray,
) -> np.ndarray:
    """Return `C @ dense`, of shape (n_rows, width), where C is in CSR form and holds `weights`."""
    width = dense.shape[1]
    out = aligned_zeros(len(indptr) - 1, width)
    csr = map(read_only, (indptr, indices, weights))
    _csr_kernel(width)(*csr, out, read_only(dense))
    return out
