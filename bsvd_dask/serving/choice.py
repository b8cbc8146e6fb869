"""Choosing lists from a ranking. This is where filters, marks, caps and diversity combine.

Filters and marks decide what a search may find. Each rank then takes the best item that keeps the
list within the caps, where diversity.py may redefine "best". That choice is made in a pool of the
best items. If the caps leave a list short, it goes on in a pool of the best that still fit, so the
result is that of a walk down the whole ranking.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.kernels.cpu.caps import admit
from bsvd_dask.kernels.cpu.topk import Barred, TopK
from bsvd_dask.model.model import Model
from bsvd_dask.serving import diversity
from bsvd_dask.serving.neighbours import Similarity, similarity
from bsvd_dask.serving.top_n import TopNQuery, best_items

# Takes the positions of some lists' owners, the items to leave out for each, a query, and any items
# that are barred as well. Returns each owner's best items among those that the query allows.
Search: TypeAlias = Callable[[np.ndarray, CSR, TopNQuery, Barred | None], TopK]


def pool_size(query: TopNQuery) -> int:
    """Return how many of each owner's best items a search fetches."""
    if query.diversity:
        return diversity.pool_size(query.n)
    if query.caps is None:
        return query.n
    # This decides only the speed. A list that needs most of the values reaches deeper for them.
    return query.n * (3 if query.caps.longest < 2 * query.n else 2)


def _continued(begun: TopK, pools: TopK, query: TopNQuery, alike: Similarity | None) -> TopK:
    """Return lists that start with those that are `begun`, and go on with items from `pools`."""
    both = TopK(*map(np.hstack, zip(begun, pools, strict=True)))
    n, width = min(query.n, pools.rows.shape[1]), both.rows.shape[1]
    if alike is not None:
        chosen = diversity.select(both, begun.rows.shape[1], n, query, alike)
    else:
        assert query.caps is not None
        bounds = np.arange(len(both.rows) + 1) * width
        ranks = admit(bounds, both.rows.ravel(), query.caps.limits(), n)
        taken, chosen = np.flatnonzero(ranks), np.full((len(both.rows), n), -1)
        chosen[taken // width, ranks[taken] - 1] = taken % width
    scores, rows = (np.take_along_axis(array, chosen, axis=1) for array in both)
    return TopK(np.where(chosen >= 0, scores, -np.inf), np.where(chosen >= 0, rows, -1))


def _with_listed(excluded: CSR, lists: np.ndarray) -> CSR:
    """Return `excluded` with the items of `lists`, whose padding is -1."""
    items = np.sort(lists).ravel()
    bounds, ones = np.arange(len(lists) + 1) * lists.shape[1], np.ones(len(items), np.float32)
    return excluded.merged(CSR(bounds, items.astype(np.uint32), ones).where(items >= 0))


def choose(
    search: Search, excluded: CSR, query: TopNQuery, alike: Similarity | None = None
) -> TopK:
    """Return a list for each row of `excluded`. With `alike`, the lists have `query.diversity`."""
    owners, pooled = np.arange(len(excluded)), query._replace(n=pool_size(query))
    pools = search(owners, excluded, pooled, None)
    if query.caps is None and alike is None:
        return pools
    lists = _continued(TopK(pools.scores[:, :0], pools.rows[:, :0]), pools, query, alike)
    while query.caps is not None:
        is_short = lists.rows[owners, min(lists.rows.shape[1], query.caps.longest) - 1] < 0
        if not len(owners := owners[is_short & (pools.rows[:, -1] >= 0)]):
            break
        begun = TopK(lists.scores[owners], lists.rows[owners])
        left_out = _with_listed(excluded.take(owners), begun.rows)
        pools = search(owners, left_out, pooled, query.caps.barred(begun.rows))
        lists.scores[owners], lists.rows[owners] = _continued(begun, pools, query, alike)
    return lists


def choose_items(
    model: Model, rows: np.ndarray, history: CSR, excluded: CSR, query: TopNQuery
) -> TopK:
    """Return the lists of the users at `rows`. The arguments are those of `best_items`."""

    def search(owners: np.ndarray, excluded: CSR, query: TopNQuery, barred: Barred | None) -> TopK:
        own = history if len(owners) == len(rows) else history.take(owners)
        return best_items(model, rows[owners], own, excluded, query, barred)

    alike = similarity(model, 1, query.by) if query.diversity else None
    return choose(search, excluded, query, alike)
