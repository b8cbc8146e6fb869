"""The scores behind top-N lists, written as inner products for a search.

Items are ranked by the predicted rating, or by a blend of it with the score of the top-N model
(model/list_model.py). In units of the ratings' standard deviation::

    blend = list score + rating_weight (item bias + p . q)

A model of events has only the list score. neighbours.py has the search for similar users and items.

`by` names one of four scores. Known users get "blend", or "rating", the predicted rating. Unknown
users get "popular", the blend for an empty history, or "bias", the mean rating plus the item bias.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.inference.index import TopKIndex
from bsvd_dask.inference.list_index import HybridIndex, ListQueries, build_list_index, search_lists
from bsvd_dask.kernels.cpu.topk import TopK, row_norms
from bsvd_dask.model.list_model import z_scores
from bsvd_dask.model.migration import stored_queries
from bsvd_dask.model.model import Model, take_or_zero

Index = TypeVar("Index", TopKIndex, HybridIndex)

# The weight of both popularity and item bias in the score "popular", if there is no top-N model.
_WEIGHT_WITHOUT_LISTS = 1.25
_SAMPLED_USERS = 1000  # for the norms of a typical query


class TopNQuery(NamedTuple):
    """The checked options of a top-N search. Made by `make_query`."""

    n: int  # the length of each list
    by: str = "blend"  # or "rating"
    popular_if_unknown: bool = True  # whether unknown users get the score "popular", or "bias"
    allowed: np.ndarray | None = None  # a mask of the rows that may be listed
    seconds: float | None = None  # the time for which to score, if biases vary with time
    exclude_seen: bool = True
    popularity: float = 0.0  # see popularity.py
    diversity: float = 0.0  # see diversity.py
    reasons: bool = False  # whether to name the main reason for each listed item
    device_name: str = "cpu"  # see search_device.py


def filtered(index: Index, offsets: np.ndarray, allowed: np.ndarray | None) -> Index:
    """Return `index` with new `offsets`, and without the rows that are not `allowed`."""
    return index.with_offsets(offsets if allowed is None else np.where(allowed, offsets, -np.inf))


def rating_weight(model: Model) -> float:
    """Return what multiplies a predicted rating in the blend."""
    weight = _WEIGHT_WITHOUT_LISTS if model.lists is None else model.lists.settings.rating_weight
    return weight / model.scale


def _popular_scores(model: Model) -> np.ndarray:
    """Return the list scores of a user who has no history."""
    if (lists := model.scoring_lists) is None:
        return _WEIGHT_WITHOUT_LISTS * z_scores(model.items.counts, model.items.counts > 0)
    settings = lists.settings
    weight = (1 - settings.fallback) * settings.cold_start + settings.fallback
    return weight * lists.popularity


def item_offsets(model: Model, by: str, seconds: float | None) -> np.ndarray:
    """Return the term of each item's score that is the same for every user."""
    items = model.items
    times = None if seconds is None else np.array([seconds])
    is_baseline = by in ("bias", "popular") and model.uses_baseline_for_unknown
    bias = items.baseline_bias if is_baseline else items.bias
    bias = bias + model.time_terms(1, np.arange(len(bias)), times)
    if by in ("rating", "bias"):
        return bias
    return bias * rating_weight(model) + (_popular_scores(model) if by == "popular" else 0)


def user_offsets(model: Model, by: str, rows: np.ndarray, seconds: float | None) -> np.ndarray:
    """Return the term of each user's scores that is the same for every item."""
    if by in ("blend", "popular"):
        return np.zeros(len(rows))
    times = None if seconds is None else np.full(len(rows), seconds)
    is_baseline = by == "bias" and model.uses_baseline_for_unknown
    constant = np.float64(model.mean if is_baseline else model.offset)
    offsets: np.ndarray = constant + take_or_zero(model.users.bias, rows)
    return offsets + model.time_terms(0, rows, times)


def _typical_factor_norm(model: Model) -> float:
    return float(row_norms(model.users.factors[:: model.shape[0] // _SAMPLED_USERS + 1]).mean())


def _build_index(model: Model, by: str) -> TopKIndex:
    offsets = item_offsets(model, by, None)
    if by != "rating":
        return TopKIndex.of_offsets(offsets)
    max_product = np.inf if model.max_product is None else model.max_product
    norms = [_typical_factor_norm(model)]
    return TopKIndex.build([model.items.factors], offsets, norms, max_product)


def _build_blend_index(model: Model) -> HybridIndex:
    assert model.scoring_lists is not None
    norm = _typical_factor_norm(model) * rating_weight(model)
    offsets = item_offsets(model, "blend", None)
    return build_list_index(model.scoring_lists, model.items.factors, offsets, norm)


def _for_query(index: Index, model: Model, by: str, query: TopNQuery) -> Index:
    """Return a cached index, with the query's filter, time and device."""
    if query.device_name != "cpu":
        index = index.on(query.device_name)
    if query.allowed is None and query.seconds is None:
        return index
    return filtered(index, item_offsets(model, by, query.seconds), query.allowed)


def list_queries(model: Model, rows: np.ndarray, history: CSR) -> ListQueries:
    """Return the known users' side of their list scores. `history` has a row for each."""
    lists = model.scoring_lists
    assert lists is not None
    queries = ListQueries.of(lists, model.profiles(rows, history))
    if model.users.svd_vectors is not None:
        stored = stored_queries(lists, model.users.svd_vectors[rows])
        has_stored = stored.popularity > 0  # a user who was folded in later has zeros
        queries.dense[has_stored] = stored.dense[has_stored]
        queries.popularity[has_stored] = stored.popularity[has_stored]
    return queries


def users_by_score(rows: np.ndarray, query: TopNQuery) -> Iterator[tuple[str, np.ndarray]]:
    """Split `rows` into known and unknown users. Yield each group's `by` and its positions."""
    fallback = "popular" if query.popular_if_unknown else "bias"
    for by, chosen in ((query.by, rows >= 0), (fallback, rows < 0)):
        if len(at := np.flatnonzero(chosen)):
            yield by, at


def _search(
    model: Model, by: str, rows: np.ndarray, history: CSR, excluded: CSR, query: TopNQuery
) -> TopK:
    """`best_items` for users who all get the score `by`."""
    n = min(query.n, model.shape[1])
    if by == "blend":
        hybrid = model.items.cached(by, lambda: _build_blend_index(model))
        factors = model.users.factors[rows] * np.float32(rating_weight(model))
        queries = list_queries(model, rows, history)
        return search_lists(_for_query(hybrid, model, by, query), queries, factors, excluded, n)
    index = _for_query(model.items.cached(by, lambda: _build_index(model, by)), model, by, query)
    if by == "rating":
        top = index.search([model.users.factors[rows]], excluded, n)
    else:
        top = index.best_offsets(excluded, n)
    top.scores[:] += user_offsets(model, by, rows, query.seconds)[:, None]
    return top


def best_items(
    model: Model, rows: np.ndarray, history: CSR, excluded: CSR, query: TopNQuery
) -> TopK:
    """Return the best items for the users at `rows`, where -1 is an unknown user.

    For the user `rows[n]`, row n of `history` has their ratings or events, and row n of `excluded`
    has the items to leave out.
    """
    if len(rows) and rows.min() >= 0:
        return _search(model, query.by, rows, history, excluded, query)
    shape = len(rows), min(query.n, model.shape[1])
    top = TopK(np.empty(shape), np.empty(shape, np.int64))
    for by, at in users_by_score(rows, query):
        found = _search(model, by, rows[at], history.take(at), excluded.take(at), query)
        top.scores[at], top.rows[at] = found
    return top
