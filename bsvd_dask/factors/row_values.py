"""The values learnt for some users or items, and the scale and penalty for solving them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_WINSOR_DEVIATIONS = 5  # A new rating within this many deviations of the mean is never clipped.


class RowValues(NamedTuple):
    """The learnt values of n rows, in rating units."""

    factors: np.ndarray  # (n, k)
    bias: np.ndarray  # (n,)
    baseline_bias: np.ndarray  # (n,)

    @classmethod
    def zeros(cls, n_rows: int, n_factors: int) -> "RowValues":
        """Return the values of rows that have learnt nothing."""
        return cls(np.zeros((n_rows, n_factors), np.float32), *np.zeros((2, n_rows), np.float32))


class RatingScale(NamedTuple):
    """The ratings' mean and standard deviation, and the range to which outliers are clipped."""

    mean: float
    scale: float
    low: float
    high: float

    @classmethod
    def of(cls, mean: float, scale: float, clip_bounds: tuple[float, float]) -> "RatingScale":
        """Widen training's `clip_bounds`, since new ratings may lie beyond all that it saw."""
        margin = _WINSOR_DEVIATIONS * scale
        low, high = clip_bounds
        return cls(mean, scale, min(low, mean - margin), max(high, mean + margin))

    def winsorise(self, ratings: np.ndarray) -> np.ndarray:
        """Clip outliers, as training does before it learns from them."""
        return ratings.clip(np.float32(self.low), np.float32(self.high))


class RidgePenalty(NamedTuple):
    """The L2 penalty with which fold-in and update solve a side's rows, for ratings of deviation 1.

    A row with n ratings pays `(per_row + per_rating * n) * |factors - prior mean|^2`, and likewise
    for its bias. With an implicit-feedback prior, the prior mean is the sum of the other side's
    prior weights over the row's ratings, times `n ** -count_exponent`. Otherwise it is
    `prior_mean`, or zero if that is empty. Unless training `converged`, `Factors.factor_prior` can
    take the place of `per_row` and `per_rating`; see methods/ridge.py.
    """

    per_row: float = 3.25
    per_rating: float = 0.025
    bias_per_row: float = 3.25
    bias_per_rating: float = 0
    count_exponent: float = 1
    has_bias: bool = True
    converged: bool = False  # whether training ends near the minimum of its regularized loss
    prior_mean: Sequence[float] = ()
