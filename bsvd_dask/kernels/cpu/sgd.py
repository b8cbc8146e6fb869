"""Stochastic gradient descent (SGD) for biased matrix factorization, on the CPU.

The update is that of Koren, Bell and Volinsky (2009), with a step size for each row and clipped
errors. A pass over one block is the unit of work in DSGD (Gemulla and others 2011), which
blocks/sweep.py schedules. cuda/sgd.cu does the same on a GPU, so the two change together.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from bsvd_dask.kernels.cpu.fixed_point import add_fixed_squares
from bsvd_dask.kernels.cpu.jit import kernel, read_only
from bsvd_dask.kernels.cpu.simd_sgd import prediction_terms, prefetch_rows, update_and_predict
from bsvd_dask.kernels.cpu.waves import NO_SUB_BLOCK, claim, release, run_sub_blocks
from bsvd_dask.kernels.fixed_point import join_halves
from bsvd_dask.kernels.memory import (
    LANES,
    PREFETCH_DISTANCE,
    ClipBounds,
    RowLayout,
    TiledBlock,
    as_float32,
)

_PREFETCH_FLOATS = 1024  # how far to prefetch ahead, in floats of each side's rows
_RUN = 1024  # ratings, whose errors are squared and summed together


@kernel
def clip(value: np.float32, low: np.float32, high: np.float32) -> np.float32:
    """Clip `value` to the range from `low` to `high`. NaN becomes `high`."""
    value = value if value < high else high
    return value if value > low else low


@cache
def _sgd_kernel(layout_code: int) -> Callable[..., tuple[int, int, int]]:
    """Return the SGD loop for one `RowLayout.code`, as work for `run_sub_blocks`.

    The loop returns the sub-block that it holds, and the two halves of its sum of squared errors.
    """
    row_floats = RowLayout.decode(layout_code).width + LANES
    distance = min(max(_PREFETCH_FLOATS // row_floats, 3), PREFETCH_DISTANCE)

    def sgd(
        user_rows: np.ndarray,
        item_rows: np.ndarray,
        ratings: np.ndarray,
        ranges: np.ndarray,
        users: np.ndarray,
        items: np.ndarray,
        clip_bounds: np.ndarray,
        progress: np.ndarray,
        sub_block: int,
    ) -> tuple[int, int, int]:
        max_error, min_product, max_product = clip_bounds
        high = low = 0
        errors = np.empty(_RUN, np.float32)
        last = len(ratings) - 1
        while True:
            sub_block, ready = claim(progress, sub_block)
            if not ready:
                return sub_block, high, low
            for start in range(ranges[sub_block, 0], ranges[sub_block, 1], _RUN):
                stop = min(start + _RUN, ranges[sub_block, 1])
                u, i = user_rows[start], item_rows[start]
                biases, product = prediction_terms(layout_code, users, u, items, i)
                for n in range(start, stop):
                    ahead = np.uint64(min(n + distance, last))
                    prefetch_rows(layout_code, users, user_rows[ahead], items, item_rows[ahead])
                    rating = ratings[np.uint64(n)]
                    error = (rating - biases) - clip(product, min_product, max_product)
                    errors[np.uint64(n - start)] = error
                    error = clip(error, -max_error, max_error)
                    following = np.uint64(min(n + 1, stop - 1))
                    next_u, next_i = user_rows[following], item_rows[following]
                    biases, product = update_and_predict(
                        layout_code, users, u, items, i, error, next_u, next_i
                    )
                    if (next_u == u) | (next_i == i):  # that prediction saw a half-updated row
                        biases, product = prediction_terms(
                            layout_code, users, next_u, items, next_i
                        )
                    u, i = next_u, next_i
                high, low = add_fixed_squares(high, low, errors[: stop - start])
            release(progress, sub_block)
            sub_block = NO_SUB_BLOCK

    return kernel(sgd, layout_code)


def sgd_block(
    block: TiledBlock,
    users: np.ndarray,
    items: np.ndarray,
    row_layout: RowLayout,
    clip_bounds: ClipBounds,
) -> int:
    """Make one SGD pass over a block, updating the stripes `users` and `items` in place.

    For each rating, with the user's own steps and decays, and old values on the right::

        e    = clip(rating - (b_u + b_i) - clip(p . q))
        p   += step * e * q - decay * (p - prior mean of p)
        b_u += bias_step * e - bias_decay * (b_u - prior mean of b_u)

    and likewise for the item's q and b_i. Without a PRIOR_MEAN field, the prior means are 0.
    Returns the sum of the squared errors before their clipping, in fixed point.
    """
    sgd = _sgd_kernel(row_layout.code)
    ratings = map(read_only, (*block.columns(), block.ranges))
    arguments = *ratings, users, items, as_float32(clip_bounds)
    squared_errors = []

    def work(progress: np.ndarray, sub_block: int) -> int:
        sub_block, high, low = sgd(*arguments, progress, sub_block)
        squared_errors.append(join_halves(high, low))
        return sub_block

    run_sub_blocks(work, block.sub_blocks)
    return sum(squared_errors)
