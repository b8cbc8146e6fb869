"""Predicting a block's ratings from two stripes, and summing the errors, on the CPU."""

from collections.abc import Callable
from functools import cache

import numpy as np

from bsvd_dask.kernels.cpu.fixed_point import add_fixed
from bsvd_dask.kernels.cpu.jit import kernel, read_only
from bsvd_dask.kernels.cpu.sgd import clip
from bsvd_dask.kernels.cpu.simd_sgd import prediction_terms, prefetch_rows
from bsvd_dask.kernels.memory import (
    PREFETCH_DISTANCE,
    RowLayout,
    ScoreSettings,
    ScoreSums,
    TiledBlock,
    as_float32,
)
from bsvd_dask.kernels.threads import in_slices


@cache
def _score_kernel(layout_code: int) -> Callable[..., tuple[int, ...]]:
    """Return the loop of `score_block` for one `RowLayout.code`."""

    def score(
        user_rows: np.ndarray,
        item_rows: np.ndarray,
        ratings: np.ndarray,
        time_terms: np.ndarray,
        users: np.ndarray,
        items: np.ndarray,
        settings: np.ndarray,
    ) -> tuple[int, int, int, int, int]:
        min_product, max_product, shift, min_prediction, max_prediction = settings
        error_high = error_low = above_high = above_low = unclipped = 0
        last = len(ratings) - 1
        for n in range(len(ratings)):
            at, ahead = np.uint64(n), np.uint64(min(n + PREFETCH_DISTANCE, last))
            prefetch_rows(layout_code, users, user_rows[ahead], items, item_rows[ahead])
            u, i = user_rows[at], item_rows[at]
            biases, product = prediction_terms(layout_code, users, u, items, i)
            raw = (biases + shift) + clip(product, min_product, max_product)
            if len(time_terms):
                raw += time_terms[at]
            prediction = clip(raw, min_prediction, max_prediction)
            error = ratings[at] - prediction
            error_high, error_low = add_fixed(error_high, error_low, error * error)
            above_high, above_low = add_fixed(above_high, above_low, prediction - min_prediction)
            unclipped += prediction == raw
        return error_high, error_low, above_high, above_low, unclipped

    return kernel(score, layout_code)


def score_block(
    block: TiledBlock,
    users: np.ndarray,
    items: np.ndarray,
    row_layout: RowLayout,
    settings: ScoreSettings,
) -> ScoreSums:
    """Predict a block's ratings as `settings` describes, and sum the errors. Nothing changes."""
    loop = _score_kernel(row_layout.code)
    model = read_only(users), read_only(items), as_float32(settings)

    def score(*columns: np.ndarray) -> tuple[int, ...]:
        return loop(*map(read_only, columns), *model)

    time_terms = block.records[3:].view(np.float32).ravel()  # empty if the block has none
    sums = in_slices(score, *block.columns(), time_terms)
    return ScoreSums.from_halves(*map(sum, zip(*sums, strict=True)))
