"""Products of ratings with a table of one side's rows, summed into the other's. CPU only."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from bsvd_dask.kernels.jit import kernel, read_only
from bsvd_dask.kernels.memory import TiledBlock, aligned_zeros, as_float32
from bsvd_dask.kernels.sgd import PREFETCH_DISTANCE, columns_of
from bsvd_dask.kernels.simd_rows import add_row, fetch_row
from bsvd_dask.kernels.threads import NO_CELL, claim, release, run_cells


class Confidence(NamedTuple):
    """How much a rating weighs in a product: from 0.3 to 1, by its distance above `mean`."""

    mean: float
    scale: float


UNIT_CONFIDENCE = Confidence(0, 0)  # every rating weighs 1


@kernel
def _weight(value: np.float32, mean: np.float32, scale: np.float32) -> np.float32:
    if scale == 0:
        return np.float32(1)
    z = min(max((value - mean) / scale, np.float32(-9)), np.float32(9))
    return np.float32(0.65) + np.float32(0.35) * z / np.sqrt(np.float32(1) + z * z)


@kernel
def _add_residuals(
    rows: np.ndarray, indices: np.ndarray, values: np.ndarray, own: np.ndarray, other: np.ndarray
) -> None:
    for n in range(len(values)):
        own[rows[n], 0] += values[n] - other[indices[n], 0]


def add_residuals(block: TiledBlock, axis: int, own: np.ndarray, other: np.ndarray) -> None:
    """Add to column 0 of each row of `own` its ratings less column 0 of their `other` rows."""
    columns = columns_of(block)
    _add_residuals(columns[axis], columns[1 - axis], columns[2], own, other)


@cache
def _block_kernel(width: int) -> Any:
    def add(
        rows: np.ndarray,
        indices: np.ndarray,
        values: np.ndarray,
        cells: np.ndarray,
        own: np.ndarray,
        other: np.ndarray,
        confidence: np.ndarray,
        board: np.ndarray,
        cell: int,
    ) -> int:
        mean, scale, last = confidence[0], confidence[1], len(rows) - 1
        while True:
            cell, ready = claim(board, cell)
            if not ready:
                return cell
            for n in range(cells[cell, 0], cells[cell, 1]):
                at, ahead = np.uint64(n), np.uint64(min(n + PREFETCH_DISTANCE, last))
                fetch_row(width, own, rows[ahead])
                fetch_row(width, other, indices[ahead])
                add_row(width, own, rows[at], other, indices[at], _weight(values[at], mean, scale))
            release(board, cell)
            cell = NO_CELL

    return kernel(add, width)


def spmm_block(
    block: TiledBlock,
    axis: int,
    own: np.ndarray,
    other: np.ndarray,
    confidence: Confidence,
    threads: int,
) -> None:
    """For each rating, add its row of `other`, weighted, to its row of `own`, the side `axis`."""
    add, columns = _block_kernel(own.shape[1]), columns_of(block)
    ratings = columns[axis], columns[1 - axis], columns[2], read_only(block.cells.reshape(-1, 2))
    arguments = *ratings, own, read_only(other), as_float32(confidence)
    run_cells(lambda board, cell: add(*arguments, board, cell), block.cells, threads)


@cache
def _lists_kernel(width: int) -> Any:
    def add(
        indptr: np.ndarray,
        indices: np.ndarray,
        values: np.ndarray,
        own: np.ndarray,
        other: np.ndarray,
        confidence: np.ndarray,
    ) -> None:
        mean, scale, last = confidence[0], confidence[1], len(indices) - 1
        for row in range(len(indptr) - 1):
            for n in range(indptr[row], indptr[row + 1]):
                at = np.uint64(n)
                fetch_row(width, other, indices[np.uint64(min(n + PREFETCH_DISTANCE, last))])
                add_row(width, own, row, other, indices[at], _weight(values[at], mean, scale))

    return kernel(add, width)


def spmm_csr(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    other: np.ndarray,
    confidence: Confidence,
) -> np.ndarray:
    """For each list of ratings, the weighted sum of its rows of `other`."""
    sums, lists = (
        aligned_zeros(len(indptr) - 1, other.shape[1]),
        map(read_only, (indptr, indices, values)),
    )
    _lists_kernel(other.shape[1])(*lists, sums, read_only(other), as_float32(confidence))
    return sums
