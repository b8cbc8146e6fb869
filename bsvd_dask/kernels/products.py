"""Products of ratings with a table of one side's rows, summed into the other's. CPU only."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from bsvd_dask.kernels.cpu import AHEAD, columns_of
from bsvd_dask.kernels.crew import NO_CELL, claim, release, run_crew
from bsvd_dask.kernels.jit import frozen, kernel
from bsvd_dask.kernels.rows import Tiled, as_float32, new_table
from bsvd_dask.kernels.tables import add_row, fetch_row


class Liking(NamedTuple):
    """How much a rating weighs in a product: from 0.3 to 1, by its distance above `mean`."""

    mean: float
    scale: float


EQUAL = Liking(0, 0)  # every rating weighs 1


@kernel
def _weight(value: np.float32, mean: np.float32, scale: np.float32) -> np.float32:
    if scale == 0:
        return np.float32(1)
    z = min(max((value - mean) / scale, np.float32(-9)), np.float32(9))
    return np.float32(0.65) + np.float32(0.35) * z / np.sqrt(np.float32(1) + z * z)


@kernel
def _add_residuals(
    rows: np.ndarray, others: np.ndarray, values: np.ndarray, own: np.ndarray, other: np.ndarray
) -> None:
    for n in range(len(values)):
        own[rows[n], 0] += values[n] - other[others[n], 0]


def add_residuals(block: Tiled, axis: int, own: np.ndarray, other: np.ndarray) -> None:
    """Add to column 0 of each row of `own` its ratings less column 0 of their `other` rows."""
    columns = columns_of(block)
    _add_residuals(columns[axis], columns[1 - axis], columns[2], own, other)


@cache
def _block_kernel(width: int) -> Any:
    def add(
        rows: np.ndarray,
        others: np.ndarray,
        values: np.ndarray,
        cells: np.ndarray,
        own: np.ndarray,
        other: np.ndarray,
        liking: np.ndarray,
        board: np.ndarray,
        cell: int,
    ) -> int:
        mean, scale, last = liking[0], liking[1], len(rows) - 1
        while True:
            cell, ready = claim(board, cell)
            if not ready:
                return cell
            for n in range(cells[cell, 0], cells[cell, 1]):
                at, ahead = np.uint64(n), np.uint64(min(n + AHEAD, last))
                fetch_row(width, own, rows[ahead])
                fetch_row(width, other, others[ahead])
                add_row(width, own, rows[at], other, others[at], _weight(values[at], mean, scale))
            release(board, cell)
            cell = NO_CELL

    return kernel(add, width)


def add_product(
    block: Tiled, axis: int, own: np.ndarray, other: np.ndarray, liking: Liking, threads: int
) -> None:
    """For each rating, add its row of `other`, weighted, to its row of `own`, the side `axis`."""
    add, columns = _block_kernel(own.shape[1]), columns_of(block)
    ratings = columns[axis], columns[1 - axis], columns[2], frozen(block.cells.reshape(-1, 2))
    arguments = *ratings, own, frozen(other), as_float32(liking)
    run_crew(lambda board, cell: add(*arguments, board, cell), block.cells, threads)


@cache
def _lists_kernel(width: int) -> Any:
    def add(
        edges: np.ndarray,
        others: np.ndarray,
        values: np.ndarray,
        own: np.ndarray,
        other: np.ndarray,
        liking: np.ndarray,
    ) -> None:
        mean, scale, last = liking[0], liking[1], len(others) - 1
        for row in range(len(edges) - 1):
            for n in range(edges[row], edges[row + 1]):
                at = np.uint64(n)
                fetch_row(width, other, others[np.uint64(min(n + AHEAD, last))])
                add_row(width, own, row, other, others[at], _weight(values[at], mean, scale))

    return kernel(add, width)


def sum_lists(
    edges: np.ndarray, others: np.ndarray, values: np.ndarray, other: np.ndarray, liking: Liking
) -> np.ndarray:
    """For each list of ratings, the weighted sum of its rows of `other`."""
    sums, lists = new_table(len(edges) - 1, other.shape[1]), map(frozen, (edges, others, values))
    _lists_kernel(other.shape[1])(*lists, sums, frozen(other), as_float32(liking))
    return sums
