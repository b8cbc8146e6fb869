"""The CPU as a device. `cuda.py` has the same functions, and gives the same bits."""

from functools import cache
from typing import Any

import numpy as np

from bsvd_dask.kernels import memory
from bsvd_dask.kernels.fixed_point import add_fixed, join_halves
from bsvd_dask.kernels.jit import kernel, read_only
from bsvd_dask.kernels.memory import (
    BIAS_DECAY,
    BIAS_STEP,
    COUNT,
    DECAY,
    LANES,
    STEP,
    ClipBounds,
    RowLayout,
    StepSettings,
    TiledBlock,
)
from bsvd_dask.kernels.simd_sgd import descend, prefetch, terms
from bsvd_dask.kernels.threads import NO_CELL, claim, release, run_cells

PREFETCH_DISTANCE = 24  # ratings between a row's prefetch and its use


def put(stripe: Any, *, copy: bool) -> np.ndarray:
    """A stripe from anywhere, here. With `copy`, changing it leaves the original as it is."""
    return (
        memory.copy_stripe(np.asarray(stripe))
        if copy or not isinstance(stripe, np.ndarray)
        else stripe
    )


def park(stripe: np.ndarray) -> np.ndarray:
    """A stripe, wherever it should wait for its next block."""
    return stripe


def keep(block: TiledBlock) -> TiledBlock:
    """A block, wherever it should stay through the epochs."""
    return block


def columns_of(block: TiledBlock) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A block's user rows, item rows and ratings."""
    users, items, values = read_only(block.records[:3])
    return users, items, values.view(np.float32)


@kernel
def _set_steps(stripe: np.ndarray, settings: np.ndarray) -> None:
    rate, bias_rate, penalty, bias_penalty, bias_floor, prior, knee = settings
    one, half = np.float32(1), np.float32(0.5)
    for row in range(len(stripe) - 1):
        values = stripe[row, -LANES:]
        pace, rarity = np.sqrt(min(one, knee / values[COUNT])), prior / values[COUNT]
        values[STEP], values[BIAS_STEP] = rate * pace, bias_rate * pace
        values[DECAY] = min(values[STEP] * penalty * (one + rarity), half)
        values[BIAS_DECAY] = min(values[BIAS_STEP] * bias_penalty * (bias_floor + rarity), half)


def set_steps(stripe: np.ndarray, row_layout: RowLayout, pace: StepSettings) -> None:
    """Work out each row's steps and decays for an epoch."""
    _set_steps(stripe, memory.as_float32(pace))


@kernel
def apply_gradient(stripe: np.ndarray, width: int, settings: np.ndarray) -> None:
    """Step each row's factors along its plane of sums, less a penalty. There is no GPU twin."""
    rate, penalty, penalty_per_rating, momentum = settings
    for row in range(len(stripe) - 1):
        factors, sums = stripe[row, :width], stripe[row, width : 2 * width]
        weight = penalty + penalty_per_rating * stripe[row, COUNT - LANES]
        for f in range(width):
            velocity = sums[f] - weight * factors[f]
            factors[f] += rate * velocity
            sums[f] = momentum * velocity


@kernel
def _clip(value: np.float32, least: np.float32, most: np.float32) -> np.float32:
    """NaN becomes `most`."""
    value = value if value < most else most
    return value if value > least else least


@cache
def _sgd_kernel(row_layout: int) -> Any:
    lead = (
        PREFETCH_DISTANCE if RowLayout.decode(row_layout).width <= 128 else PREFETCH_DISTANCE // 4
    )  # wide rows crowd the cache

    def sgd(
        rows: np.ndarray,
        columns: np.ndarray,
        values: np.ndarray,
        cells: np.ndarray,
        users: np.ndarray,
        items: np.ndarray,
        limits: np.ndarray,
        board: np.ndarray,
        cell: int,
    ) -> tuple[int, int, int]:
        limit, min_product, max_product = limits
        high = low = 0
        last = len(values) - 1
        while True:
            cell, ready = claim(board, cell)
            if not ready:
                return cell, high, low
            for n in range(cells[cell, 0], cells[cell, 1]):
                at, ahead = np.uint64(n), np.uint64(min(n + lead, last))
                prefetch(row_layout, users, rows[ahead], items, columns[ahead])
                u, i = rows[at], columns[at]
                biases, product = terms(row_layout, users, u, items, i)
                error = (values[at] - biases) - _clip(product, min_product, max_product)
                high, low = add_fixed(high, low, error * error)
                descend(row_layout, users, u, items, i, _clip(error, -limit, limit))
            release(board, cell)
            cell = NO_CELL

    return kernel(sgd, row_layout)


def sgd_block(
    block: TiledBlock,
    users: np.ndarray,
    items: np.ndarray,
    row_layout: RowLayout,
    limits: ClipBounds,
    threads: int = 1,
) -> int:
    """Make one SGD pass over a block, in place. Returns the squared errors' sum, in fixed point.

    With each row's own steps and decays, and from the old values of both rows::

        e  = clip(rating - (b_u + b_i) - clip(p . q))
        p += step * e * q - decay * p          b_u += bias_step * e - bias_decay * b_u

    and likewise for the item.
    """
    sgd, sums = _sgd_kernel(row_layout.code), []
    cells = read_only(block.cells.reshape(-1, 2))
    arguments = *columns_of(block), cells, users, items, memory.as_float32(limits)

    def work(board: np.ndarray, cell: int) -> int:
        cell, *halves = sgd(*arguments, board, cell)
        sums.append(join_halves(*halves))
        return cell

    run_cells(work, block.cells, threads)
    return sum(sums)


@cache
def _score_kernel(row_layout: int) -> Any:
    def score(
        rows: np.ndarray,
        columns: np.ndarray,
        values: np.ndarray,
        time_terms: np.ndarray,
        users: np.ndarray,
        items: np.ndarray,
        settings: np.ndarray,
    ) -> tuple[int, int, int, int, int]:
        min_product, max_product, shift, least, most = settings
        error_high = error_low = level_high = level_low = unclipped = 0
        last = len(values) - 1
        for n in range(len(values)):
            at, ahead = np.uint64(n), np.uint64(min(n + PREFETCH_DISTANCE, last))
            prefetch(row_layout, users, rows[ahead], items, columns[ahead])
            biases, product = terms(row_layout, users, rows[at], items, columns[at])
            raw = (biases + shift) + _clip(product, min_product, max_product)
            if len(time_terms):
                raw += time_terms[at]
            prediction = _clip(raw, least, most)
            error = values[at] - prediction
            error_high, error_low = add_fixed(error_high, error_low, error * error)
            level_high, level_low = add_fixed(level_high, level_low, prediction - least)
            unclipped += prediction == raw
        return error_high, error_low, level_high, level_low, unclipped

    return kernel(score, row_layout)


def score_block(
    block: TiledBlock, users: Any, items: Any, row_layout: RowLayout, settings: tuple[float, ...]
) -> list[int]:
    """Predict a block's ratings, and change nothing.

    `settings` are the product's two limits, a shift, and the least and the most prediction.
    Returns the two halves of the squared errors' sum, those of the sum of the predictions'
    heights above the least, and the number of predictions that needed no clipping.
    """
    stripes = read_only(np.asarray(users)), read_only(np.asarray(items))
    columns = *columns_of(block), read_only(block.records[3:].view(np.float32).ravel())
    return list(_score_kernel(row_layout.code)(*columns, *stripes, memory.as_float32(settings)))
