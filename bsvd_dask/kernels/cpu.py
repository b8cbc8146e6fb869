"""The CPU's passes over one block of ratings."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from bsvd_dask.kernels.crew import NO_CELL, claim, release, run_crew
from bsvd_dask.kernels.jit import frozen, kernel
from bsvd_dask.kernels.rows import width_of
from bsvd_dask.kernels.sums import add_fixed, whole_sum
from bsvd_dask.kernels.vectors import descend, estimate, prefetch

_AHEAD = 24  # ratings between a row's prefetch and its use


class Tiled(NamedTuple):
    """A block as the kernels read it."""

    records: np.ndarray  # uint32 (3, n): user row, item row, float32 bits; in the order of visits
    cells: np.ndarray  # int64 (S, S, 2): where the cell of each wave and user stripe starts, stops

    def columns(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows, columns, values = frozen(self.records)
        return rows, columns, values.view(np.float32)


@cache
def _sgd_kernel(width: int) -> Any:
    def sgd(
        rows: np.ndarray,
        columns: np.ndarray,
        values: np.ndarray,
        cells: np.ndarray,
        users: np.ndarray,
        items: np.ndarray,
        limit: np.float32,
        board: np.ndarray,
        cell: int,
    ) -> tuple[int, int, int]:
        high = low = 0
        last = len(values) - 1
        while True:
            cell, ready = claim(board, cell)
            if not ready:
                return cell, high, low
            for n in range(cells[cell, 0], cells[cell, 1]):
                at, ahead = np.uint64(n), np.uint64(min(n + _AHEAD, last))
                prefetch(width, users, rows[ahead], items, columns[ahead])
                u, i = rows[at], columns[at]
                error = values[at] - estimate(width, users, u, items, i)
                high, low = add_fixed(high, low, error * error)
                error = error if error < limit else limit
                descend(width, users, u, items, i, error if error > -limit else -limit)
            release(board, cell)
            cell = NO_CELL

    return kernel(sgd)


def sgd_block(
    block: Tiled, users: np.ndarray, items: np.ndarray, limit: float, threads: int = 1
) -> int:
    """Make one SGD pass over a block, in place. Returns the squared errors' sum, in fixed point.

    With each row's own steps and decays, and from the old values of both rows::

        e  = clip(rating - (b_u + b_i + p . q), -limit, limit)
        p += step * e * q - decay * p          b_u += bias_step * e - bias_decay * b_u

    and likewise for the item.
    """
    sgd, sums = _sgd_kernel(width_of(users)), []
    arguments = *block.columns(), frozen(block.cells.reshape(-1, 2)), users, items

    def work(board: np.ndarray, cell: int) -> int:
        cell, *halves = sgd(*arguments, np.float32(limit), board, cell)
        sums.append(whole_sum(*halves))
        return cell

    run_crew(work, block.cells, threads)
    return sum(sums)


@cache
def _score_kernel(width: int) -> Any:
    def score(
        rows: np.ndarray,
        columns: np.ndarray,
        values: np.ndarray,
        users: np.ndarray,
        items: np.ndarray,
        shift: np.float32,
        least: np.float32,
        most: np.float32,
    ) -> tuple[int, int, int, int, int]:
        error_high = error_low = level_high = level_low = unclipped = 0
        last = len(values) - 1
        for n in range(len(values)):
            at, ahead = np.uint64(n), np.uint64(min(n + _AHEAD, last))
            prefetch(width, users, rows[ahead], items, columns[ahead])
            raw = estimate(width, users, rows[at], items, columns[at]) + shift
            prediction = min(max(raw, least), most)
            error = values[at] - prediction
            error_high, error_low = add_fixed(error_high, error_low, error * error)
            level_high, level_low = add_fixed(level_high, level_low, prediction - least)
            unclipped += prediction == raw
        return error_high, error_low, level_high, level_low, unclipped

    return kernel(score)


def score_block(
    block: Tiled, users: np.ndarray, items: np.ndarray, shift: float, least: float, most: float
) -> np.ndarray:
    """Predict a block's ratings, shifted and then clipped, and change nothing.

    Returns the sum of squared errors and the sum of the predictions' heights above `least`, both
    in fixed point, and the number of predictions that needed no clipping.
    """
    bounds = np.array([shift, least, most], np.float32)
    sums = _score_kernel(width_of(users))(*block.columns(), frozen(users), frozen(items), *bounds)
    return np.array([whole_sum(*sums[:2]), whole_sum(*sums[2:4]), sums[4]], object)


@kernel
def _add_residuals(
    rows: np.ndarray, others: np.ndarray, values: np.ndarray, own: np.ndarray, other: np.ndarray
) -> None:
    for n in range(len(values)):
        own[rows[n], 0] += values[n] - other[others[n], 0]


def add_residuals(block: Tiled, axis: int, own: np.ndarray, other: np.ndarray) -> None:
    """Add to column 0 of each row of `own` its ratings less column 0 of their `other` rows."""
    columns = block.columns()
    _add_residuals(columns[axis], columns[1 - axis], columns[2], own, other)
