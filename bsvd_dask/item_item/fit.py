"""Fitting the list model of item_item/part.py. It has no epochs and no learning rate.

1. Hold out some pairs of a sample of users (holdout.py).
2. Compute V and R from the other pairs (matrix.py).
3. Choose the settings on the held-out pairs (tuning.py).
4. If the held-out pairs are a noticeable share of all, compute V and R again with them.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta

import numpy as np

from bsvd_dask import checks
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.period import Period
from bsvd_dask.data.time_units import SECONDS_A_DAY
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.allocator import trim_after
from bsvd_dask.engine.blas import single_threaded_blas
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.item_item.histories import (
    ItemCounts,
    count_items,
    item_counts,
    item_trends,
)
from bsvd_dask.item_item.holdout import Holdout, draw_users, hold_out_at_random, hold_out_latest
from bsvd_dask.item_item.matrix import NormalizedMatrix, RowLimits
from bsvd_dask.item_item.matrix_gpu import on_device
from bsvd_dask.item_item.outliers import without_outliers
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.item_item.settings import ListOptions, Settings
from bsvd_dask.item_item.tuning import FULL_FALLBACK, MIN_USERS, tune_settings

logger = logging.getLogger("bsvd_dask")

_MAX_RANK, _MAX_NEIGHBORS = 1024, 4096
_FEWEST_NEIGHBORS, _MOST_NEIGHBORS = 128, 384  # These bound the default `n_neighbors`.
_SEARCH_PRODUCTS = 160_000_000  # Listing all users may cost this many pairs times neighbours.
_NEGLIGIBLE_SHARE = 0.015  # V and R are not computed again for a smaller share of held-out pairs.
_COSTLY_NEIGHBORS = 2**24  # R is costly to compute again if it has more entries than this.
_THINNED_SHARE, _FEWEST_THINNED_USERS = 0.9 * _NEGLIGIBLE_SHARE, 400
_FEW_RATINGS = 10  # Data with fewer ratings per user than this is thin.
_SETTINGS_FOR_RATINGS = Settings(sparse=0.6, popularity=0.15)

# The half-lives to try, as shares of the time that the events span.
_TREND_HALF_LIVES = (1 / 162, 1 / 54, 1 / 18, 1 / 6)
_FIRST_TREND_HALF_LIFE = 1 / 18
_HISTORY_HALF_LIVES = (1 / 2, 1 / 6, 1 / 18, 1 / 54, 1 / 162)


def list_options(parameters: Mapping[str, object], *, events: bool) -> ListOptions:
    """Check `BlockSVD`'s parameters for the list model. For events, `n_factors` is its rank."""
    options = ListOptions(seed=checks.seed(parameters["random_state"]))
    if events and (rank := parameters["n_factors"]) is not None:
        options = options._replace(rank=checks.whole("n_factors", rank, 1, _MAX_RANK))
    if (given := parameters["n_neighbors"]) is not None:
        n_neighbors = checks.whole("n_neighbors", given, 0, _MAX_NEIGHBORS)
        options = options._replace(n_neighbors=n_neighbors)
    half_life = parameters["half_life"]
    if half_life is None:
        return options._replace(half_life=None)
    if isinstance(half_life, str) and half_life == "auto":
        return options
    days = checks.number("half_life", in_days(half_life), zero=False)
    return options._replace(half_life=float(days * SECONDS_A_DAY))


def in_days(half_life: object) -> object:
    """Return a `timedelta` as its number of days, and anything else as it is."""
    if isinstance(half_life, np.timedelta64):
        return float(half_life / np.timedelta64(1, "D"))
    return half_life / timedelta(days=1) if isinstance(half_life, timedelta) else half_life


def _factorize(
    histories: UserMatrix,
    counts: ItemCounts,
    confidence: Confidence,
    settings: Settings,
    options: ListOptions,
    device_name: str,
    omitted: CSR | None = None,
) -> ListModel:
    """Compute V and R from all pairs but the `omitted` ones."""
    n_items, n_neighbors = histories.n_items, _n_neighbors(histories, confidence, options)
    if omitted is not None:
        remaining = np.stack(counts) - count_items(omitted, n_items, confidence)
        counts = ItemCounts(*remaining.astype(np.float32))
    matrix = NormalizedMatrix.of(
        histories,
        confidence,
        counts.users,
        settings=settings,
        limits=RowLimits.of(histories, confidence),
        seed=options.seed,
        omitted=omitted,
    )
    matrix = on_device(matrix, device_name, options.rank)
    eigenpairs = matrix.eigenpairs(options.rank, options.seed)
    matrix = matrix.stacked()
    return ListModel(
        vectors=eigenpairs.vectors,
        eigenvalues=eigenpairs.values,
        neighbors=matrix.neighbors(np.arange(n_items), n_neighbors, eigenpairs),
        counts=counts.users,
        likes=counts.likes,
        trend=np.ones(n_items, np.float32),
        confidence=confidence,
        settings=settings,
        options=options,
        n_neighbors=n_neighbors,
    )


def _n_neighbors(histories: UserMatrix, confidence: Confidence, options: ListOptions) -> int:
    """Return `n_neighbors`. For events, the default is as many as `_SEARCH_PRODUCTS` allows.

    More neighbours do not help ratings, so those always get the fewest.
    """
    if options.n_neighbors is not None:
        return options.n_neighbors
    affordable = _SEARCH_PRODUCTS // histories.n_entries // 64 * 64 if confidence.events else 0
    return min(max(affordable, _FEWEST_NEIGHBORS), _MOST_NEIGHBORS)


def _hold_out(
    histories: UserMatrix, counts: ItemCounts, seed: int, period: Period | None
) -> Holdout:
    """Return the sample to tune on: with a `period` the latest pairs, and otherwise random ones.

    It is also random if too few users have pairs on both sides of the cut in time.
    """
    if period is not None:
        users = draw_users(histories.counts, seed, by_time=True)
        holdout = hold_out_latest(users, histories.take(users), period)
        if len(holdout.users) >= MIN_USERS:
            return holdout
    users = draw_users(histories.counts, seed, by_time=False)
    return hold_out_at_random(users, histories.take(users), counts.users, seed)


def _thin_holdout(holdout: Holdout, histories: UserMatrix, n_neighbors: int) -> Holdout:
    """For a large catalogue, hold out so few pairs that V and R need no second fit with them."""
    step = math.ceil(len(holdout.held.indices) / (_THINNED_SHARE * histories.n_entries))
    is_costly = histories.n_items * n_neighbors > _COSTLY_NEIGHBORS
    if is_costly and step > 1 and len(holdout.users) >= step * _FEWEST_THINNED_USERS:
        return holdout.thinned(step)
    return holdout


@single_threaded_blas()
def fit_lists(
    histories: UserMatrix, confidence: Confidence, options: ListOptions, device_name: str = "cpu"
) -> ListModel:
    """Fit and tune the list model. The times of `confidence` are filled in here."""
    settings = Settings() if confidence.events else _SETTINGS_FOR_RATINGS
    timed = confidence.events and options.half_life is not None and not confidence.positions
    histories, period = without_outliers(histories, confidence, timed=timed)
    trim_after(histories.n_entries)
    counts = item_counts(histories, confidence)
    period = period if period is not None and period.length else None
    holdout = _hold_out(histories, counts, options.seed, period)
    holdout = _thin_holdout(holdout, histories, _n_neighbors(histories, confidence, options))

    trends: dict[float | None, np.ndarray] = {}
    half_lives: list[float | None] = [None]
    if period is not None:
        if isinstance(options.half_life, float):
            half_lives = [options.half_life]
        else:
            half_lives += [period.length * share for share in _HISTORY_HALF_LIVES]
        confidence = confidence._replace(now=period.end, half_life=half_lives[0])
        settings = settings._replace(
            trend=0.5 if holdout.cut is None else 1.0,  # cautious, if it cannot be validated
            trend_half_life=period.length * _FIRST_TREND_HALF_LIFE,
        )
        if holdout.cut is not None:
            tried = [period.length * share for share in _TREND_HALF_LIVES]
            before_cut = period.lowest, holdout.cut
            found = item_trends(histories, confidence, holdout.cut, tried, before_cut)
            trends = dict(zip(tried, found, strict=True))

    if len(holdout.users) < MIN_USERS:
        lists = _factorize(histories, counts, confidence, settings, options, device_name)
    else:
        held = CSR.join(histories.n_users, [holdout.held], [holdout.users])
        lists = _factorize(histories, counts, confidence, settings, options, device_name, held)
        chosen = tune_settings(lists, holdout, histories.runner, trends, half_lives)
        logger.info("Tuned the lists on %d users: %s", len(holdout.users), chosen)
        if len(held.indices) > _NEGLIGIBLE_SHARE * histories.n_entries:
            lists = _factorize(histories, counts, confidence, settings, options, device_name)
        settings = chosen.applied_to(settings)
        confidence = confidence._replace(half_life=chosen.half_life)
        is_thin = histories.n_entries < _FEW_RATINGS * histories.n_users
        if chosen.fallback == FULL_FALLBACK and is_thin and not confidence.events:
            # Nothing beat the most liked items, and predicted ratings would only add noise to them.
            settings = settings._replace(fallback=1.0, rating_weight=0.0)
    lists = replace(lists, confidence=confidence, settings=settings)
    return with_current_likes(lists, histories, counts, period)


def with_current_likes(
    lists: ListModel, histories: UserMatrix, counts: ItemCounts, period: Period | None
) -> ListModel:
    """Return `lists` with the likes and trends of `histories`, of these `counts` and `period`."""
    half_life, trend = lists.settings.trend_half_life, lists.trend
    if period is not None and half_life is not None:
        usual = period.lowest, period.horizon
        (trend,) = item_trends(histories, lists.confidence, period.end, [half_life], usual)
    return replace(lists, likes=counts.likes, trend=trend)
