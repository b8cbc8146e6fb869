"""The simple rankings that a model's lists must beat.

One ranks items by how many users liked them in training. The other counts only the last 28 days,
which is much harder to beat on a split by time (Ji and others 2020, "A re-visit of the popularity
baseline in recommender systems"). Where items are taken again, a user's own most frequent ones are
harder still (Li and others 2023, "A next basket recommendation reality check").
"""

from typing import NamedTuple

import numpy as np

from bsvd_dask.data.batches import Batches
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.grouping import ratings_by_batch
from bsvd_dask.data.period import period_of, time_range
from bsvd_dask.data.recent_likes import RECENT_SECONDS
from bsvd_dask.data.time_units import SECONDS_A_DAY
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.runner import Runner
from bsvd_dask.factors.part import Factors
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.item_item.part import ListModel, present_of
from bsvd_dask.kernels.cpu.topk import Barred, TopK
from bsvd_dask.model.model import Model
from bsvd_dask.scores.index import TopKIndex
from bsvd_dask.serving.choice import choose
from bsvd_dask.serving.top_n import TopNQuery


class Baselines(NamedTuple):
    """The two popularity rankings, as indexes without vectors; see `TopKIndex.of_offsets`."""

    most_liked: TopKIndex
    recent: TopKIndex | None  # None if the times of the training data are not known


def _count_likes(pairs: CSR, like: float | Confidence, now: float, n_items: int) -> np.ndarray:
    """Return (2, n_items): each item's number of likes overall, and shortly before `now`.

    `like` is the lowest rating that is one, or else says how much each pair of events counts.
    """
    if not isinstance(like, Confidence):
        weights = pairs.data >= np.float32(like)
    elif (strengths := like.strengths(pairs)) is None:
        weights = np.ones(len(pairs.data), bool)
    else:
        weights = strengths
    counts = np.zeros((2, n_items))
    counts[0] = np.bincount(pairs.indices, weights, n_items)
    if pairs.times is not None:
        is_recent = (pairs.times > now - RECENT_SECONDS) & (pairs.times <= now)
        counts[1] = np.bincount(pairs.indices[is_recent], weights[is_recent], n_items)
    return counts


def popularity_baselines(
    model: Model, history: EncodedRatings | None, threshold: float, runner: Runner
) -> Baselines:
    """Rank the items by their number of likes, which are training ratings of `threshold` or more.

    Events count by their weights, and at most once for a user.
    The counts come from the ratings that the model keeps. `history` serves only if it keeps none,
    because it may hold more than the model was trained on.
    """
    n_users, n_items = model.shape
    if model.events is not None and model.events.positions:
        return Baselines(TopKIndex.of_offsets(model[ListModel].likes), None)
    if model.users.rated is not None:
        pairs = UserMatrix(runner.local, [model.users.rated], [0, n_users], n_items)
    else:
        assert history is not None
        batches = Batches.of(n_users, len(history), 0, runner)
        unit = model.events and model.events.time_unit
        rows, events = model.rows_of(history.ids), model.event_types
        pairs = ratings_by_batch(history, rows, batches, runner, unit=unit, events=events)

    period = period_of(pairs)
    now = -np.inf if period is None else time_range(pairs, period.lowest, period.horizon)[1]
    if (present := present_of(model)) is not None and now > present + SECONDS_A_DAY:
        now = present  # the later times are few, or a part of `history` that was not learnt
    like = threshold if Factors in model else model[ListModel].confidence
    likes, recent = pairs.reduce(_count_likes, like, now, n_items)
    if Factors not in model:
        likes = model[ListModel].likes
    if not recent.any():
        recent = model.items.recent_likes
    if recent is None:
        return Baselines(TopKIndex.of_offsets(likes), None)
    # Of items that are equally liked lately, the one that is more liked overall comes first.
    # NumPy sorts complex numbers by their real parts, and then by their imaginary ones.
    _, ranks = np.unique(recent + 1j * likes, return_inverse=True)
    return Baselines(TopKIndex.of_offsets(likes), TopKIndex.of_offsets(ranks))


def own_totals(model: Model, totals: CSR) -> CSR:
    """Return the pairs with a positive total. Values rank them by it, and then by popularity."""
    own = totals.where(totals.data > 0)
    order = np.lexsort((-model[ListModel].likes[own.indices], -own.data, own.rows))
    ranks = np.empty(len(order), np.float32)
    ranks[order] = np.arange(len(order)) - np.repeat(own.indptr[:-1], own.counts)
    return CSR(own.indptr, own.indices, ranks)


def baseline_lists(
    index: TopKIndex, excluded: CSR, query: TopNQuery, own: CSR | None = None
) -> np.ndarray:
    """Return the lists of a popularity ranking, under the same filters and caps as the model's.

    Any items of `own`, which is from `own_totals`, come first.
    """
    index, allowed = index.among(query.filter.allowed), query.filter.allowed

    def search(owners: np.ndarray, excluded: CSR, pooled: TopNQuery, barred: Barred | None) -> TopK:
        popular = index.best_offsets(excluded, min(pooled.n, index.size), barred)
        if own is None:
            return popular
        first = own.take(owners)
        fits = ~excluded.contains(first.rows, first.indices)
        if allowed is not None:
            fits &= allowed[first.indices]
        if barred is not None and query.caps is not None:
            values = query.caps.values.take(first.indices.astype(np.int64))
            full = CSR(barred.query_indptr, barred.query_values, barred.query_values)
            fits[values.rows[full.contains(first.rows[values.rows], values.indices)]] = False
        return popular._replace(rows=_own_first(first.where(fits), popular.rows))

    return choose(search, excluded, query._replace(diversity=0)).rows


def _own_first(own: CSR, popular: np.ndarray) -> np.ndarray:
    """Return lists of each user's `own` items by their ranks, and then of their `popular` ones."""
    rows, ranks = np.nonzero(popular >= 0)
    is_other = ~own.contains(rows.astype(np.uint32), popular[rows, ranks].astype(np.uint32))
    rows, ranks = rows[is_other], ranks[is_other]
    best_first = np.argsort(own.data)
    items = np.concatenate([own.indices[best_first], popular[rows, ranks]])
    rows = np.concatenate([own.rows[best_first], rows])
    by_user = np.argsort(rows, kind="stable")
    rows, items = rows[by_user], items[by_user]
    ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
    lists, fits = np.full_like(popular, -1), ranks < popular.shape[1]
    lists[rows[fits], ranks[fits]] = items[fits]
    return lists
