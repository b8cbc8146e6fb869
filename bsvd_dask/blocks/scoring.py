"""The error of a model that is still in stripes, measured on blocks of ratings."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bsvd_dask.blocks.sweep import Stripes, Sweeper
from bsvd_dask.kernels.dispatch import score_block
from bsvd_dask.kernels.fixed_point import FIXED_POINT_ONE
from bsvd_dask.kernels.memory import ClipBounds, RowLayout, ScoreSettings, TiledBlock

_MAX_NEWTON_STEPS = 8


class Scores(NamedTuple):
    """Averages over all ratings, in training units. Predictions are clipped to the rating range."""

    mean_squared_error: float
    mean_prediction: float
    unclipped_share: float  # of the predictions, those that lay within the range


def _score_block(
    block: TiledBlock,
    users: np.ndarray,
    items: np.ndarray,
    row_layout: RowLayout,
    settings: ScoreSettings,
) -> np.ndarray:
    """Return one block's `ScoreSums` in an array, as Python integers that cannot overflow."""
    return np.array(score_block(block, users, items, row_layout, settings), object)


@dataclass(frozen=True)
class Scorer:
    """Predicts the ratings in `blocks` from stripes that have this `row_layout`."""

    blocks: Sweeper
    row_layout: RowLayout
    clip_bounds: ClipBounds

    def score(self, stripes: Stripes, shift: float) -> Scores:
        """Measure the predictions `shift + b_u + b_i + p . q`."""
        units, n = self.blocks.layout.distribution, self.blocks.n_ratings
        low, high = (float(np.float32((end - units.centre) / units.scale)) for end in units.bounds)
        bounds = self.clip_bounds
        settings = ScoreSettings(bounds.min_product, bounds.max_product, shift, low, high)
        squared_errors, above_low, unclipped = self.blocks.total(
            _score_block, stripes, self.row_layout, settings
        )
        fixed_n = n * FIXED_POINT_ONE
        return Scores(squared_errors / fixed_n, low + above_low / fixed_n, unclipped / n)

    def mean_squared_error(self, stripes: Stripes, shift: float) -> float:
        return self.score(stripes, shift).mean_squared_error


def fit_shift(training: Scorer, stripes: Stripes) -> float:
    """Return the constant that makes the mean prediction equal the mean training rating.

    On skewed ratings, clipping the errors pulls predictions away from the long tail, and clipping
    the predictions pushes them towards it. The mean prediction is piecewise linear in the shift, so
    Newton's method needs few steps. On other ratings the effects cancel, and the shift is 0.
    """
    units, shift = training.blocks.layout.distribution, 0.0
    target = (units.mean - units.centre) / units.scale
    tolerance = 0.003 * min(abs(end - units.mean) for end in units.bounds) / units.scale
    for _ in range(_MAX_NEWTON_STEPS if units.skewed else 0):
        scores = training.score(stripes, shift)
        gap = target - scores.mean_prediction
        if abs(gap) <= tolerance:
            break
        shift += gap / max(scores.unclipped_share, 0.05)  # that share is the slope
    return shift
