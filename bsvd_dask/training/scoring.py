"""Measuring a model while it is still in stripes."""

import numpy as np

from bsvd_dask.kernels.cpu import score_block
from bsvd_dask.kernels.sums import UNIT
from bsvd_dask.training.sweep import Stripes, Sweeper

_MOST_STEPS = 8


def _score(ratings: Sweeper, stripes: Stripes, shift: float) -> tuple[float, float, float]:
    """The mean squared error, the mean prediction and the share unclipped, all standardised."""
    spread = ratings.layout.spread
    least, most = (float(np.float32((end - spread.centre) / spread.scale)) for end in spread.bounds)
    errors, heights, unclipped = ratings.total(score_block, stripes, shift, least, most)
    n = ratings.n_ratings
    return errors / (n * UNIT), least + heights / (n * UNIT), unclipped / n


def rmse(ratings: Sweeper, stripes: Stripes, shift: float) -> float:
    """The RMSE of clipped predictions, in rating units."""
    return float(_score(ratings, stripes, shift)[0] ** 0.5 * ratings.layout.spread.scale)


def level(training: Sweeper, stripes: Stripes) -> float:
    """The shift that makes the mean prediction the mean rating.

    On lopsided ratings, clipping the errors pulls predictions away from the long tail, and
    clipping the predictions pushes them towards it. The mean prediction is piecewise linear in
    the shift, so Newton's method needs few steps. On other ratings both effects cancel.
    """
    spread, shift = training.layout.spread, 0.0
    target = (spread.mean - spread.centre) / spread.scale
    close = 0.003 * min((end - spread.mean for end in spread.bounds), key=abs) / spread.scale
    for _ in range(_MOST_STEPS if spread.lopsided else 0):
        _, mean, slope = _score(training, stripes, shift)
        if abs(target - mean) <= abs(close):
            break
        shift += (target - mean) / max(slope, 0.05)
    return shift
