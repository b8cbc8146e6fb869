"""Measuring a model while it is still in stripes."""

from typing import Any

import numpy as np

from bsvd_dask.kernels.rows import Form, Tiled
from bsvd_dask.kernels.sums import UNIT, whole_sum
from bsvd_dask.training.recipes import Recipe
from bsvd_dask.training.sweep import Stripes, Sweeper

_MOST_STEPS = 8


def _score_block(
    device: Any, block: Tiled, users: Any, items: Any, form: Form, settings: tuple[float, ...]
) -> np.ndarray:
    sums = device.score_block(block, users, items, form, settings)
    return np.array([whole_sum(*sums[:2]), whole_sum(*sums[2:4]), sums[4]], object)


def _score(ratings: Sweeper, stripes: Stripes, recipe: Recipe, shift: float) -> tuple[float, ...]:
    """The mean squared error, the mean prediction and the share unclipped, in training's units."""
    units = ratings.layout.spread
    least, most = (float(np.float32((end - units.centre) / units.scale)) for end in units.bounds)
    settings = *recipe.limits(units)[1:], shift, least, most
    errors, heights, unclipped = ratings.total(_score_block, stripes, recipe.form, settings)
    n = ratings.n_ratings
    return errors / (n * UNIT), least + heights / (n * UNIT), unclipped / n


def mean_square(ratings: Sweeper, stripes: Stripes, recipe: Recipe, shift: float) -> float:
    """The mean squared error of clipped predictions, in training's units."""
    return _score(ratings, stripes, recipe, shift)[0]


def level(training: Sweeper, stripes: Stripes, recipe: Recipe) -> float:
    """The shift that makes the mean prediction the mean rating.

    On lopsided ratings, clipping the errors pulls predictions away from the long tail, and
    clipping the predictions pushes them towards it. The mean prediction is piecewise linear in
    the shift, so Newton's method needs few steps. On other ratings both effects cancel.
    """
    units = training.layout.spread
    target = (units.mean - units.centre) / units.scale
    shift = target if recipe.means else 0.0
    close = 0.003 * min(abs(end - units.mean) for end in units.bounds) / units.scale
    for _ in range(_MOST_STEPS if units.lopsided else 0):
        _, mean, slope = _score(training, stripes, recipe, shift)
        if abs(target - mean) <= close:
            break
        shift += (target - mean) / max(slope, 0.05)
    return shift
