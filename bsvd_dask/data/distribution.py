"""Robust standardisation of the ratings, by winsorising (Dixon 1960).

Training works on (rating - centre) / scale. A few outliers, such as a 999 among stars, must not
move either number. So both are measured on the *winsorised* ratings, which are the ratings clipped
to their 0.1% and 99.9% quantiles, `low` and `high`.

A rating is *far out* if it lies more than `high - low` beyond those quantiles. On a side with a
long tail, as play counts have, such ratings are real: training clips them, but predictions may
reach them. On any other side they are *outliers*, and both stop at the last ordinary rating.
"""

from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.engine.order_statistics import float32_of, order_statistics, sortable
from bsvd_dask.engine.runner import Runner
from bsvd_dask.kernels.dispatch import power_sums

_WINSORISE_ONE_IN = 1000  # at each end
_LONG_TAIL_DEVIATIONS = 4  # a side has a long tail if its quantile is this far from the centre
_HIGH_SKEWNESS = 0.75
_MIN_RAW_RMSE = 0.1  # random initial factors may cause this error, even if all ratings are equal


@dataclass(frozen=True)
class RatingDistribution:
    """Statistics of the training ratings. The module's docstring defines the terms."""

    centre: float  # the winsorised mean
    scale: float  # the winsorised standard deviation, or 1 if all ratings are equal
    clip_bounds: tuple[float, float]  # training clips the ratings to this range
    bounds: tuple[float, float]  # the range of the ratings without outliers, and of predictions
    extremes: tuple[float, float]  # the range of all ratings
    mean: float  # of the ratings clipped to `bounds`
    mean_square: float  # the MSE of predicting the mean, in training's units; never 0
    skewed: bool  # whether clipping errors or predictions would move their mean
    plain: tuple[float, float]  # the mean and the standard deviation of the unclipped ratings

    def raw(self, centre: float) -> "RatingDistribution":
        """Return the statistics for a method that subtracts `centre`, and never scales or clips."""
        mean, deviation = self.plain
        return RatingDistribution(
            centre=centre,
            scale=1.0,
            clip_bounds=self.extremes,
            bounds=self.extremes,
            extremes=self.extremes,
            mean=mean,
            mean_square=max(deviation**2, _MIN_RAW_RMSE**2),
            skewed=False,
            plain=self.plain,
        )


class _Moments(NamedTuple):
    mean: float
    deviation: float
    skewness: float


def _sort_keys(part: RatingColumns) -> np.ndarray:
    return sortable(part.ratings)


def _power_sums(part: RatingColumns, low: float, high: float) -> np.ndarray:
    return power_sums(part.ratings, low, high)


def _clipped_moments(ratings: EncodedRatings, runner: Runner, low: float, high: float) -> _Moments:
    """Return the moments of the ratings clipped to [low, high]."""
    if low == high:
        return _Moments(low, 0.0, 0.0)
    # The sums of x, x^2 and x^3 for x = (rating - low) / (high - low), in units of 2^-32.
    sums = runner.reduce(_power_sums, ratings.parts, low, high)
    first, second, third = (Fraction(int(total), len(ratings) << 32) for total in sums)
    deviation = max(float(second - first**2), 2.0**-64) ** 0.5
    skewness = float(third - 3 * first * second + 2 * first**3) / deviation**3
    return _Moments(low + float(first) * (high - low), deviation * (high - low), skewness)


def value_range(values: np.ndarray) -> tuple[float, float]:
    """Return the lowest and the highest value. Without any, that is (inf, -inf)."""
    return (float(values.min()), float(values.max())) if len(values) else (np.inf, -np.inf)


def _range_within(part: RatingColumns, low: float, high: float) -> tuple[float, float]:
    """Return the lowest and the highest of the ratings that lie in [low, high]."""
    inside = part.ratings[(part.ratings >= np.float64(low)) & (part.ratings <= np.float64(high))]
    return value_range(inside)


def union_of_ranges(*ranges: tuple[float, float]) -> tuple[float, float]:
    """Return the smallest range (low, high) that covers all of `ranges`."""
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def ratings_at(ratings: EncodedRatings, runner: Runner, ranks: list[int]) -> list[float]:
    """Return order statistics: the values that sorted ratings would have at `ranks`, from 0."""
    keys = order_statistics(runner, ratings.parts, ranks, 32, _sort_keys)
    return [float32_of(key) for key in keys]


class _Extreme(NamedTuple):
    rating: float
    n_ratings: int  # that equal it


def _extremes(part: RatingColumns) -> list[_Extreme]:
    ends = value_range(part.ratings)
    return [_Extreme(end, int(np.count_nonzero(part.ratings == end))) for end in ends]


def _merge_extremes(*found: list[_Extreme]) -> list[_Extreme]:
    lowest, highest = zip(*found, strict=True)
    return [
        _Extreme(end, sum(each.n_ratings for each in side if each.rating == end))
        for side, end in ((lowest, min(lowest).rating), (highest, max(highest).rating))
    ]


def measure_distribution(ratings: EncodedRatings, runner: Runner) -> RatingDistribution:
    """Compute the statistics. The sums are exact, so row order and partitioning change no bit."""
    n = len(ratings)
    n_clipped = min(-(-n // _WINSORISE_ONE_IN), (n - 1) // 2)  # at each end
    (lowest, n_lowest), (highest, n_highest) = runner.reduce(
        _extremes, ratings.parts, merge=_merge_extremes
    )
    low, high = lowest, highest  # as they are on a scale of stars
    if min(n_lowest, n_highest) <= n_clipped:
        low, high = ratings_at(ratings, runner, [n_clipped, n - 1 - n_clipped])
    if low == high or n < 10:  # winsorising would remove all the signal that there is
        low, high = lowest, highest
    moments = cache(partial(_clipped_moments, ratings, runner))
    centre, deviation, skewness = moments(low, high)

    # Each of these lists is [lower side, upper side].
    clip_bounds = [max(2 * low - high, lowest), min(2 * high - low, highest)]
    long_tails = [abs(end - centre) > _LONG_TAIL_DEVIATIONS * deviation for end in (low, high)]
    bounds = [lowest, highest]
    if clip_bounds != bounds:  # some ratings are far out
        ordinary = runner.reduce(_range_within, ratings.parts, *clip_bounds, merge=union_of_ranges)
        for side in range(2):
            if not long_tails[side]:
                clip_bounds[side] = bounds[side] = ordinary[side]

    clipped_deviation = moments(*clip_bounds).deviation
    unclipped = moments(lowest, highest)
    return RatingDistribution(
        centre=float(np.float32(centre)),
        scale=float(np.float32(deviation)) or 1.0,
        clip_bounds=(clip_bounds[0], clip_bounds[1]),
        bounds=(bounds[0], bounds[1]),
        extremes=(lowest, highest),
        mean=moments(*bounds).mean,
        mean_square=max(clipped_deviation / deviation, 1) ** 2 if deviation else 1.0,
        skewed=any(long_tails) or abs(skewness) > _HIGH_SKEWNESS,
        plain=(unclipped.mean, unclipped.deviation),
    )
