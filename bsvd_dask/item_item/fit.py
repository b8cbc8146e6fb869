"""Fitting the list model of item_item/score.py. It has no epochs and no learning rate.

1. Hold out some events of a sample of users, for each horizon (validation.py).
2. Compute the matrices from the other pairs (matrix.py, transitions.py).
3. Learn the weights of their terms on the held-out events (learning.py).
4. If the held-out pairs are a noticeable share of all, compute V and R again with them.
"""

import logging
import sys
from dataclasses import replace
from importlib import import_module

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.allocator import trim_after
from bsvd_dask.engine.blas import single_threaded_blas
from bsvd_dask.item_item import validation
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.item_item.histories import count_items, item_counts
from bsvd_dask.item_item.learning import learn_tasks
from bsvd_dask.item_item.matrix import NormalizedMatrix, RowLimits
from bsvd_dask.item_item.outliers import without_outliers
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.item_item.settings import ListFitOptions, Settings
from bsvd_dask.item_item.tasks import start_of, tasks_of
from bsvd_dask.item_item.transitions import gather_sequences, sequence_limit, transitions
from bsvd_dask.item_item.trends import HALF_LIFE_SHARE, trend_sums, trends_from
from bsvd_dask.item_item.validation import Log, Order

logger = logging.getLogger("bsvd_dask")

_FEWEST_NEIGHBORS, _MOST_NEIGHBORS = 128, 384  # These bound the default `n_neighbors`.
_SEARCH_PRODUCTS = 160_000_000  # Listing all users may cost this many pairs times neighbours.
_OPTIMIZER = (
    "scipy.optimize"  # Its import takes a tenth of a second, which the other cores can use.
)
_SETTINGS_FOR_RATINGS = Settings(sparse=0.6)


def _n_neighbors(histories: UserMatrix, confidence: Confidence, options: ListFitOptions) -> int:
    """Return `n_neighbors`. For events, the default is as many as `_SEARCH_PRODUCTS` allows.

    More neighbours do not help ratings, so those always get the fewest.
    """
    if options.n_neighbors is not None:
        return options.n_neighbors
    affordable = _SEARCH_PRODUCTS // histories.n_entries // 64 * 64 if confidence.events else 0
    return min(max(affordable, _FEWEST_NEIGHBORS), _MOST_NEIGHBORS)


def _with_matrices(
    lists: ListModel, histories: UserMatrix, omitted: CSR | None = None
) -> ListModel:
    """Return `lists` with V and R, from all pairs but the `omitted` ones."""
    n_items, confidence, options = histories.n_items, lists.confidence, lists.options
    if omitted is not None:
        remaining = np.stack([lists.counts, lists.likes]) - count_items(
            omitted, n_items, confidence
        )
        counts, likes = remaining.clip(0).astype(np.float32)
        lists = replace(lists, counts=counts, likes=likes)
    matrix = NormalizedMatrix.of(
        histories,
        confidence,
        lists.counts,
        settings=lists.settings,
        limits=RowLimits.of(histories, confidence),
        seed=options.seed,
        omitted=omitted,
    )
    eigenpairs = matrix.eigenpairs(options.rank, options.seed)
    matrix = matrix.stacked()
    neighbors = matrix.neighbors(np.arange(n_items), lists.n_neighbors, eigenpairs)
    vectors, eigenvalues = eigenpairs
    return replace(lists, vectors=vectors, eigenvalues=eigenvalues, neighbors=neighbors)


def _has_repeats(pairs: CSR, confidence: Confidence) -> bool:
    return bool(len(pairs.data) and pairs.data.max() > 1.5 * (confidence.types.unit or 1))


def _before_matrices(
    histories: UserMatrix,
    repeated: UserMatrix | None,
    confidence: Confidence,
    options: ListFitOptions,
) -> tuple[Log, ListModel]:
    """Return the pairs to learn from, and a model that has only what is counted from them."""
    has_times = histories.take(np.zeros(1, np.int64)).times is not None
    is_ordered = confidence.events and has_times and options.half_life is not None
    timed = is_ordered and not confidence.positions
    histories, period, users = without_outliers(histories, confidence, timed=timed)
    trim_after(histories.n_entries)
    period, half_life = period if period and period.length else None, None
    if period is not None:
        fixed = options.half_life if isinstance(options.half_life, float) else None
        confidence = confidence._replace(now=period.end, half_life=fixed)
        half_life = period.length * HALF_LIFE_SHARE
    counts, n_items, order = item_counts(histories, confidence), histories.n_items, None
    lists = replace(
        ListModel.untrained(n_items, confidence, options),
        counts=counts.users,
        likes=counts.likes,
        settings=Settings() if confidence.events else _SETTINGS_FOR_RATINGS,
        trend_half_life=half_life,
        fitted_until=confidence.now,
        n_neighbors=_n_neighbors(histories, confidence, options),
    )
    if is_ordered:
        sums = histories.reduce(trend_sums, n_items, confidence, period, half_life)
        limit = sequence_limit(histories.counts, n_items)
        order = Order(sums, gather_sequences(histories, limit, confidence), limit)
        forward = transitions(
            order.latest, counts.users, np.arange(n_items), histories.runner.local
        )
        lists = replace(lists, transitions=forward, **trends_from(sums))
    repeats = confidence.events and any(histories.compute(_has_repeats, confidence))
    tasks = tasks_of(ordered=is_ordered, repeats=repeats)
    lists = replace(lists, weights={task: start_of(lists, task) for task in tasks})
    return Log(histories, repeated and repeated.only(users), period, order), lists


@single_threaded_blas()
def fit_lists(
    histories: UserMatrix,
    confidence: Confidence,
    options: ListFitOptions,
    repeated: UserMatrix | None = None,
) -> ListModel:
    """Fit the list model and learn its weights. The times of `confidence` are filled in here.

    `repeated` has an entry for each timed event of the pairs that have several, or for the latest
    of those. Without it, a pair seems to have begun at its latest time. Every pass over the pairs
    runs where `histories` are, which may be on GPUs.
    """
    log, lists = _before_matrices(histories, repeated, confidence, options)
    histories = log.histories
    if (holdout := validation.hold_out(log, lists)) is None:
        return _with_matrices(lists, histories)

    if _OPTIMIZER not in sys.modules:
        histories.runner.local.in_background(lambda: import_module(_OPTIMIZER))
    omitted = validation.new_pairs(holdout, histories.n_users)
    earlier = validation.before_repeats(histories, holdout) if log.order else histories
    partial = _with_matrices(lists, earlier, omitted)
    del earlier
    biases = None if confidence.events else validation.item_biases(histories, omitted, partial)
    learnt = learn_tasks(validation.as_of(partial, log, holdout), holdout, biases, histories.runner)
    logger.info("Learnt %d sets of weights for lists on %d users.", len(learnt), len(holdout.users))
    if log.hides_repeats(holdout):  # They would have learnt that nobody takes an item again.
        learnt = {task: weights for task, weights in learnt.items() if not task.repeats}
    weights = {**lists.weights, **learnt}
    if len(omitted.indices) <= validation.NEGLIGIBLE_SHARE * histories.n_entries:
        return replace(partial, likes=lists.likes, weights=weights)
    lists = replace(lists, weights=weights)
    del partial
    return _with_matrices(lists, histories)
