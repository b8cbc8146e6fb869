"""Predicting a block's ratings from two stripes, and summing the errors, on a GPU."""

import cupy
import numpy as np

from bsvd_dask.kernels.cuda import source
from bsvd_dask.kernels.cuda.runtime import kernel
from bsvd_dask.kernels.memory import (
    LANES,
    RowLayout,
    ScoreSettings,
    ScoreSums,
    TiledBlock,
    as_float32,
)

_RATINGS_PER_THREAD_BLOCK = 32  # so that its additions to the totals are a small part of its work


def score_block(
    block: TiledBlock,
    users: cupy.ndarray,
    items: cupy.ndarray,
    row_layout: RowLayout,
    settings: ScoreSettings,
) -> ScoreSums:
    """Predict a block's ratings as `settings` describes, and sum the errors."""
    (n_fields, n_ratings), totals = block.records.shape, cupy.zeros(5, np.uint64)
    has_time_terms = int(n_fields > 3)
    kernel(source.for_layout("score.cu", row_layout), "score", LANES).launch(
        n_ratings // _RATINGS_PER_THREAD_BLOCK,
        *(block.records, n_ratings, has_time_terms),
        *(users, items, *as_float32(settings), totals),
    )
    return ScoreSums.from_halves(*totals.tolist())
