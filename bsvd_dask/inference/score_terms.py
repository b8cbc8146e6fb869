"""The scores of top_n.py, taken apart into the users' side and the items' side of each term.

That form serves whatever needs no index: scoring given pairs, exporting vectors, and searching a
memory-mapped model. kernels/cpu/pair_scores.py has the equation.
"""

from functools import partial

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.inference.top_n import (
    TopNQuery,
    item_offsets,
    list_queries,
    rating_weight,
    user_offsets,
    users_by_score,
)
from bsvd_dask.kernels.cpu import pair_scores
from bsvd_dask.kernels.cpu.pair_scores import ItemTerms, UserTerms
from bsvd_dask.kernels.cpu.topk import TopK
from bsvd_dask.model.model import Model


def _no_columns(n_rows: int) -> np.ndarray:
    return np.empty((n_rows, 0), np.float32)


def _build_item_terms(model: Model, by: str, seconds: float | None) -> ItemTerms:
    n_items, lists = model.shape[1], model.scoring_lists
    offsets = item_offsets(model, by, seconds).astype(np.float32)
    factors = model.items.factors if by in ("blend", "rating") else _no_columns(n_items)
    if by == "blend":
        assert lists is not None
        scales, neighbors = lists.output_scales, lists.neighbors.triple
        return ItemTerms(
            lists.vectors, factors, scales, lists.popularity, offsets, neighbors, np.inf
        )
    zeros, neighbors = np.zeros(n_items, np.float32), CSR.empty(n_items).triple
    max_product = np.inf if model.max_product is None else float(model.max_product)
    return ItemTerms(_no_columns(n_items), factors, zeros, zeros, offsets, neighbors, max_product)


def item_terms(model: Model, by: str, seconds: float | None = None) -> ItemTerms:
    """Return the items' side of the score `by`. It shares the model's large arrays."""
    build = partial(_build_item_terms, model, by, seconds)
    return model.items.cached(("terms", by), build) if seconds is None else build()


def user_terms(
    model: Model, by: str, rows: np.ndarray, history: CSR, seconds: float | None = None
) -> UserTerms:
    """Return the side of the users at `rows`, who all get the score `by`."""
    n_users, constants = len(rows), user_offsets(model, by, rows, seconds)
    factors = model.users.factors[rows] if by in ("blend", "rating") else _no_columns(n_users)
    if by == "blend":
        queries = list_queries(model, rows, history)
        factors *= np.float32(rating_weight(model))
        popularity_weight = queries.popularity.astype(np.float32)
        dense = queries.dense.astype(np.float32, copy=False)
        return UserTerms(dense, factors, popularity_weight, constants, queries.sparse.triple)
    zeros = np.zeros(n_users, np.float32)
    return UserTerms(_no_columns(n_users), factors, zeros, constants, CSR.empty(n_users).triple)


def _score_group(
    model: Model, by: str, rows: np.ndarray, history: CSR, pairs: CSR, seconds: float | None
) -> np.ndarray:
    """`score_pairs` for users who all get the score `by`."""
    users, items = user_terms(model, by, rows, history, seconds), item_terms(model, by, seconds)
    n_items = model.shape[1]
    if pairs.indices.max(initial=0) < n_items:
        return pair_scores.score_pairs(users, items, pairs.indptr, pairs.indices)
    is_known = pairs.indices < n_items
    of_unknown = users.popularity_weight * items.popularity.min() + users.constants
    scores: np.ndarray = np.repeat(of_unknown, pairs.counts)
    scores += items.offsets.min() if by == "popular" else 0
    known = pairs.where(is_known)
    scores[is_known] = pair_scores.score_pairs(users, items, known.indptr, known.indices)
    return scores


def score_pairs(
    model: Model, rows: np.ndarray, history: CSR, pairs: CSR, query: TopNQuery
) -> np.ndarray:
    """Return the score of each entry of `pairs`, as `best_items` would give it.

    `history` and `pairs` have a row for each of `rows`, where -1 is an unknown user. A column
    beyond the model's items is an unknown item, with no vectors or bias and the least popularity.
    """
    scores = np.empty(len(pairs.indices))
    for by, at in users_by_score(rows, query):
        found = _score_group(model, by, rows[at], history.take(at), pairs.take(at), query.seconds)
        if len(at) == len(rows):
            return found
        scores[np.repeat(np.isin(np.arange(len(rows)), at), pairs.counts)] = found
    return scores


def scan_items(
    model: Model, rows: np.ndarray, history: CSR, excluded: CSR, query: TopNQuery
) -> TopK:
    """Return the result of `best_items` by a linear scan, since an index would copy the items."""
    shape = len(rows), min(query.n, model.shape[1])
    top = TopK(np.empty(shape), np.empty(shape, np.int64))
    for by, at in users_by_score(rows, query):
        users = user_terms(model, by, rows[at], history.take(at), query.seconds)
        items = item_terms(model, by, query.seconds)
        if query.allowed is not None:
            items = items._replace(offsets=np.where(query.allowed, items.offsets, -np.inf))
        measure = partial(pair_scores.product_norms, items.vectors, items.scales, items.factors)
        norms, seen = model.items.cached(("norms", by), measure), excluded.take(at).triple[:2]
        top.scores[at], top.rows[at] = pair_scores.scan(users, items, norms, seen, shape[1])
    return top
