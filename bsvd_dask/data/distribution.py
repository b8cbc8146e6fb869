"""The centre, scale and range of the ratings, found so that a few strays cannot move them."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial

import numpy as np

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.engine.order_statistics import float32_of, order_statistics, sortable
from bsvd_dask.engine.runner import Runner
from bsvd_dask.kernels.fixed_point import power_sums

_TAIL = 1000  # one rating in this many, at each end, lies outside the core
_LIGHT_TAIL = 4  # a core that ends within this many deviations of its mean has no long tail
_SKEWED = 0.75
_RAW_FLOOR = 0.1  # an error that the noise in the first factors may cause, even on equal ratings


@dataclass(frozen=True)
class RatingDistribution:
    """How the ratings are distributed.

    The *core* is the ratings clipped to their 0.1% and 99.9% points, and the *fences* lie one
    core's width beyond it. Past a fence, a rating is part of a long tail if the core has one on
    that side, as with play counts. Otherwise it is a *stray*, such as 999 among stars.
    """

    centre: float  # the core's mean
    scale: float  # the core's standard deviation, or 1 if all ratings are equal
    clip_bounds: tuple[float, float]  # training pulls ratings in to these
    bounds: tuple[float, float]  # the lowest and the highest rating that is no stray
    extremes: tuple[float, float]  # the lowest and the highest rating
    mean: float  # with strays pulled in to `bounds`
    mean_square: float  # the error of predicting the mean, in what training sees; never 0
    skewed: bool  # skewed enough that clipping errors or predictions moves their mean
    plain: tuple[float, float]  # the mean and the deviation of the ratings as they are

    def raw(self, centre: float) -> "RatingDistribution":
        """The same ratings for a method that takes them as they are, less `centre`."""
        ends, (mean, deviation) = self.extremes, self.plain
        square = max(deviation**2, _RAW_FLOOR**2)
        return RatingDistribution(centre, 1.0, ends, ends, ends, mean, square, False, self.plain)


def _keys(part: RatingColumns) -> np.ndarray:
    return sortable(part.ratings)


def _power_sums(part: RatingColumns, low: float, high: float) -> np.ndarray:
    return power_sums(part.ratings, low, high)


def moments(
    table: EncodedRatings, runner: Runner, low: float, high: float
) -> tuple[float, float, float]:
    """The mean, deviation and skewness of the ratings clipped to [low, high]."""
    if low == high:
        return low, 0.0, 0.0
    sums = runner.reduce(_power_sums, table.parts, low, high)
    first, second, third = (Fraction(int(total), len(table) << 32) for total in sums)
    deviation = max(float(second - first**2), 2.0**-64) ** 0.5
    skewness = float(third - 3 * first * second + 2 * first**3) / deviation**3
    return low + float(first) * (high - low), deviation * (high - low), skewness


def _extremes(part: RatingColumns, low: float, high: float) -> tuple[float, float]:
    inside = part.ratings[(part.ratings >= np.float64(low)) & (part.ratings <= np.float64(high))]
    return float(inside.min(initial=np.inf)), float(inside.max(initial=-np.inf))


def union_of_ranges(*ranges: tuple[float, float]) -> tuple[float, float]:
    """The range that covers all of `ranges`."""
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def ratings_at(table: EncodedRatings, runner: Runner, ranks: list[int]) -> list[float]:
    """The ratings at `ranks` (from 0) in ascending order."""
    return [float32_of(key) for key in order_statistics(runner, table.parts, ranks, 32, _keys)]


def measure_distribution(table: EncodedRatings, runner: Runner) -> RatingDistribution:
    """Measure a table. Every sum is exact, so neither row order nor partitions change a bit."""
    n = len(table)
    cut = min(-(-n // _TAIL), (n - 1) // 2)
    least, low, high, most = ratings_at(table, runner, [0, cut, n - 1 - cut, n - 1])
    if low == high or n < 10:  # the few other ratings are all the signal there is
        low, high = least, most
    measure = cache(partial(moments, table, runner))
    centre, deviation, skewness = measure(low, high)

    clip_bounds = [max(2 * low - high, least), min(2 * high - low, most)]
    long_tails = [abs(end - centre) > _LIGHT_TAIL * deviation for end in (low, high)]
    bounds = [least, most]
    if clip_bounds != bounds:
        inside = runner.reduce(_extremes, table.parts, *clip_bounds, merge=union_of_ranges)
        for side in range(2):
            if not long_tails[side]:
                clip_bounds[side] = bounds[side] = inside[side]
    mean = measure(*bounds)[0]
    seen = measure(*clip_bounds)[1]
    return RatingDistribution(
        float(np.float32(centre)),
        float(np.float32(deviation)) or 1.0,
        (clip_bounds[0], clip_bounds[1]),
        (bounds[0], bounds[1]),
        (least, most),
        mean,
        max(seen / deviation, 1) ** 2 if deviation else 1.0,
        any(long_tails) or abs(skewness) > _SKEWED,
        measure(least, most)[:2],
    )
