"""Fitting the time-dependent biases of factors/time_bias.py by alternating ridge regressions.

Users and items take turns (backfitting). Each side is a multilevel model that is solved exactly.
Each side's penalties change if that clearly raises the marginal likelihood (time_penalties.py).
Sums over ratings are whole numbers, so no partitioning changes a bit.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.period import period_of, time_range
from bsvd_dask.data.time_units import SECONDS_A_DAY
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.graph import Handle
from bsvd_dask.factors.methods.time_penalties import PenaltySearch
from bsvd_dask.factors.methods.time_trees import TimeTrees
from bsvd_dask.factors.row_values import RatingScale
from bsvd_dask.factors.time_bias import MINUTES_A_DAY, TimeBias, TimeBinning, no_times_error
from bsvd_dask.kernels.cpu.nested_ridge import EVIDENCE_SCALE, LevelPenalties, solve_tree

_USER_PENALTIES = 40, 50, 18, 25  # of the period, day, session and minute
_ITEM_PENALTY = 80  # of the period
# The share of the squared error that a lower penalty must save. The users' is larger because the
# ratings of a session also share a taste, which the factors explain better.
_USER_MARGIN, _ITEM_MARGIN = 0.006, 0.001
_MAX_PERIODS = 30
_MAX_ITEM_BINS = 2**23  # a large catalogue gets fewer periods
_ROUNDS = 3
_EVIDENCE_SAMPLE = 2**19  # about the most ratings from which the users' penalties are chosen
_MAX_SPAN = 2**31 * 60  # seconds


class _ItemFit(NamedTuple):
    """The items' side of one round, in standardised units."""

    static: np.ndarray  # (items,)
    total: np.ndarray  # (items * periods,): the static bias plus the period's
    counts: np.ndarray  # (items * periods,): the ratings in each bin


def _choose_binning(ratings: UserMatrix, unit: float) -> TimeBinning:
    if (period := period_of(ratings)) is None:
        raise no_times_error()
    first, last = time_range(ratings, period.lowest, period.highest)
    if last - first > _MAX_SPAN:
        raise ValueError(
            "The times span over 4,000 years. Write them all in one unit, and leave the cell "
            "empty where a rating has no time."
        )
    start = first // SECONDS_A_DAY * SECONDS_A_DAY
    days = int((last - start) // SECONDS_A_DAY) + 1
    n_periods = min(max(_MAX_ITEM_BINS // ratings.n_items, 2), _MAX_PERIODS)
    days_per_period = -(-days // n_periods)
    return TimeBinning(unit, start, last, days_per_period * MINUTES_A_DAY, user_penalties=())


def _sum_of_squares(residuals: np.ndarray) -> float:
    return float(np.rint(np.square(residuals) * EVIDENCE_SCALE).sum(dtype=np.float64))


def _item_sums(
    trees: TimeTrees, item_bias: np.ndarray, user_penalties: LevelPenalties | None
) -> np.ndarray:
    """Return each item bin's sum of residuals, then each one's count, then the sum of squares.

    The residuals are the ratings less the users' biases, or the ratings in the first round.
    """
    residuals = trees.ratings
    if user_penalties is not None:
        residuals = trees.residuals(item_bias, user_penalties)
    sums = np.bincount(trees.item_bins, np.rint(residuals * EVIDENCE_SCALE), len(item_bias))
    counts = np.bincount(trees.item_bins, minlength=len(item_bias))
    return np.append([sums, counts], _sum_of_squares(residuals))


def _fit_items(item_sums: np.ndarray, n_periods: int, search: PenaltySearch) -> _ItemFit:
    """Solve the items' biases from `_item_sums`, added up over all partitions."""
    sums, counts = item_sums[:-1].reshape(2, -1)
    leaves = np.stack([sums / EVIDENCE_SCALE, counts], axis=1).astype(np.float32)
    indptrs = [np.arange(0, len(leaves) + 1, n_periods)]
    penalties = search.best(search.evidence(leaves, indptrs), item_sums[-1], counts.sum())
    static, total = solve_tree(leaves, indptrs, penalties)
    return _ItemFit(static, total, counts)


def _user_evidence(
    by_user: CSR,
    first_user: int,
    stride: int,
    item_bias: np.ndarray,
    binning: TimeBinning,
    rating_scale: RatingScale,
    search: PenaltySearch,
) -> np.ndarray:
    """Return `PenaltySearch.evidence` for every `stride`-th user of one partition.

    One more row follows it, with the residuals' sum of squares and their number.
    """
    sample = by_user.take(np.arange(-first_user % stride, len(by_user), stride))
    trees = TimeTrees.of(sample, binning, rating_scale)
    found = search.evidence(trees.leaves(item_bias), trees.indptrs[:-1])
    residuals = trees.ratings - item_bias[trees.item_bins]
    return np.vstack([found, [_sum_of_squares(residuals), len(residuals)]])


def _choose_user_penalties(
    ratings: UserMatrix,
    n_ratings: float,
    item_bias: Handle,
    binning: TimeBinning,
    rating_scale: RatingScale,
    search: PenaltySearch,
) -> LevelPenalties:
    stride = int(n_ratings // _EVIDENCE_SAMPLE + 1)
    arguments = stride, item_bias, binning, rating_scale, search
    found = np.sum(ratings.compute(_user_evidence, *arguments, each=ratings.bounds[:-1]), axis=0)
    squares, count = found[-1]
    return search.best(found[:-1], squares, count)


def _period_bias(items: _ItemFit, scale: float) -> np.ndarray:
    """Return `TimeBias.item_periods`. A period with no ratings repeats the last that had some."""
    shape = len(items.static), -1
    bias = (items.total.reshape(shape) - items.static[:, None]) * np.float32(scale)
    rated_periods = np.where(items.counts.reshape(shape) > 0, np.arange(bias.shape[1]), 0)
    return np.take_along_axis(bias, np.maximum.accumulate(rated_periods, axis=1), axis=1)


def fit_time_bias(
    ratings: UserMatrix,
    unit: float,
    rating_scale: RatingScale,
    static_penalties: tuple[float, float],
) -> TimeBias:
    """Fit the users' and the items' time biases.

    Static biases, with the users' and the items' `static_penalties`, are fitted beside them and
    then dropped, since the epochs learn those.
    """
    runner, binning = ratings.runner, _choose_binning(ratings, unit)
    user_static, item_static = static_penalties
    user_search = PenaltySearch.around((user_static, *_USER_PENALTIES), _USER_MARGIN)
    item_search = PenaltySearch.around((item_static, _ITEM_PENALTY), _ITEM_MARGIN)
    trees = runner.map(TimeTrees.of, ratings.parts, binning, rating_scale)
    (item_bias,) = runner.send([np.zeros(ratings.n_items * binning.n_periods, np.float32)])
    user_penalties: LevelPenalties | None = None
    for _ in range(_ROUNDS):
        item_sums = runner.reduce(_item_sums, trees, item_bias, user_penalties)
        items = _fit_items(item_sums, binning.n_periods, item_search)
        (item_bias,) = runner.send([items.total])
        user_penalties = user_penalties or _choose_user_penalties(
            ratings, items.counts.sum(), item_bias, binning, rating_scale, user_search
        )
    assert user_penalties is not None
    bins = runner.map(TimeTrees.user_bins, trees, item_bias, user_penalties, rating_scale.scale)
    return TimeBias(
        binning._replace(user_penalties=user_penalties),
        replace(ratings, parts=bins).gather(),
        _period_bias(items, rating_scale.scale),
    )
