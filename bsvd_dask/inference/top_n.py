"""The scores behind top-N lists and nearest neighbours, written as inner products for a search.

Items are ranked by the predicted rating, or by a blend of it with PureSVD (Cremonesi, Koren and
Turrin 2010) and popularity. In units of the ratings' standard deviation::

    blend = (1 - t) x . y + 1.25 t popularity + 1.25 (item bias + p . q)

x and y are the user's and the item's PureSVD vectors. The cold-start weight t falls from 1 towards
0 as a user rates more; see model/puresvd.py. Neighbours are ranked by a shrunk cosine similarity.

`by` names a score: "blend" or "rating" for known users, and "popular" or "bias" for unknown ones.
"""

from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.inference.index import TopKIndex
from bsvd_dask.kernels.topk import TopK, row_norms
from bsvd_dask.model import puresvd
from bsvd_dask.model.model import Model, Side, take_or_zero

_RATING_WEIGHT = _POPULARITY_WEIGHT = 1.25
_SHRINKAGE = 20  # a neighbour with this many ratings counts as half as similar
_SAMPLED_USERS = 1000  # for the norms of a typical query


class TopNQuery(NamedTuple):
    """The checked options of a top-N search. Made by `make_query`."""

    n: int  # the length of each list
    by: str = "blend"  # or "rating"
    popular_if_unknown: bool = True  # whether unknown users get the score "popular", or "bias"
    allowed: np.ndarray | None = None  # a mask of the rows that may be listed
    seconds: float | None = None  # the time for which to score, if biases vary with time


def _popularity(items: Side) -> np.ndarray:
    """Return each item's number of ratings as a z-score."""
    # The floor on the deviation keeps small differences among nearly equal counts small.
    mean = items.counts.mean()
    return ((items.counts - mean) / max(items.counts.std(), mean / 4)).astype(np.float32)


def _user_vectors(model: Model, by: str, rows: np.ndarray) -> list[np.ndarray]:
    """Return the query vectors of the users at `rows`, in the parts of `_item_vectors`."""
    if by in ("popular", "bias"):
        return [np.empty((len(rows), 0), np.float32)]
    factors = model.users.factors[rows]
    if by == "rating" or model.users.svd_vectors is None:
        return [factors]
    svd_vectors, scale, cold_start = np.split(
        model.users.svd_vectors[rows], [puresvd.RANK, puresvd.RANK + 1], axis=1
    )
    return [
        svd_vectors * scale,
        cold_start * _POPULARITY_WEIGHT,
        factors * (_RATING_WEIGHT / model.scale),
    ]


def _item_vectors(model: Model, by: str) -> list[np.ndarray]:
    """Return the vectors to index, in parts: [y, popularity, q], [q], or no columns at all."""
    items = model.items
    if by == "blend" and items.svd_vectors is not None and model.eigenvalues is not None:
        svd_vectors = puresvd.scale_by_spectrum(items.svd_vectors, model.eigenvalues)
        return [svd_vectors, _popularity(items)[:, None], items.factors]
    return [items.factors if by == "rating" else items.factors[:, :0]]


def _item_offsets(model: Model, by: str, seconds: float | None) -> np.ndarray:
    """Return the term of each item's score that is the same for every user."""
    items = model.items
    times = None if seconds is None else np.array([seconds])
    is_baseline = by in ("bias", "popular") and model.uses_baseline_for_unknown
    bias = items.baseline_bias if is_baseline else items.bias
    bias = bias + model.time_terms(1, np.arange(len(bias)), times)
    if by in ("rating", "bias"):
        return bias
    popular = _POPULARITY_WEIGHT * _popularity(items) if by == "popular" else 0
    return bias * (_RATING_WEIGHT / model.scale) + popular


def _index(model: Model, by: str, query: TopNQuery) -> TopKIndex:
    """Return the index of the items for the score `by`, with the query's filter and time."""

    def build() -> TopKIndex:
        sample = np.arange(0, model.shape[0], model.shape[0] // _SAMPLED_USERS + 1)
        query_norms = [float(row_norms(part).mean()) for part in _user_vectors(model, by, sample)]
        bounded = by == "rating" and model.max_product is not None
        return TopKIndex.build(
            _item_vectors(model, by),
            _item_offsets(model, by, None),
            query_norms,
            float(model.max_product or 0) if bounded else np.inf,
        )

    index = model.items.cached(by, build)
    if query.allowed is None and query.seconds is None:
        return index
    return _filtered(index, _item_offsets(model, by, query.seconds), query.allowed)


def _filtered(index: TopKIndex, offsets: np.ndarray, allowed: np.ndarray | None) -> TopKIndex:
    """Return `index` with new `offsets`, and without the rows that are not `allowed`."""
    return index.with_offsets(offsets if allowed is None else np.where(allowed, offsets, -np.inf))


def best_items(model: Model, rows: np.ndarray, seen: CSR, query: TopNQuery) -> TopK:
    """Return the best items for the users at `rows`, where -1 is an unknown user.

    Row n of `seen` has the items to leave out for the user `rows[n]`.
    """
    shape = len(rows), min(query.n, model.shape[1])
    scores, items = np.empty(shape), np.empty(shape, np.int64)
    fallback = "popular" if query.popular_if_unknown else "bias"
    for by, chosen in ((query.by, rows >= 0), (fallback, rows < 0)):
        if len(positions := np.flatnonzero(chosen)):
            users, index = rows[positions], _index(model, by, query)
            found, items[positions] = index.search(
                _user_vectors(model, by, users), seen.take(positions), shape[1]
            )
            if by in ("rating", "bias"):  # add the terms that do not change a user's ranking
                times = None if query.seconds is None else np.full(len(users), query.seconds)
                is_baseline = by == "bias" and model.uses_baseline_for_unknown
                found += model.mean if is_baseline else model.offset
                found += (
                    take_or_zero(model.users.bias, users) + model.time_terms(0, users, times)
                )[:, None]
            scores[positions] = found
    return TopK(scores, items)


def _unit_vectors(model: Model, axis: int, by: str, rows: np.ndarray | slice) -> list[np.ndarray]:
    """Return unit vectors, in parts, whose inner product is the mean of the parts' cosines."""
    side = model.sides[axis]
    parts = [side.factors[rows]] if side.factors.shape[1] or by == "rating" else []
    if by == "blend" and side.svd_vectors is not None:
        parts.append(side.svd_vectors[rows, : puresvd.RANK])
    lengths = [row_norms(part)[:, None] * np.float32(len(parts) ** 0.5) for part in parts]
    return [part / np.where(size, size, 1) for part, size in zip(parts, lengths, strict=True)]


def neighbours(model: Model, axis: int, rows: np.ndarray, query: TopNQuery) -> TopK:
    """Return the nearest neighbours of the users (axis 0) or items at `rows`, but not themitself.

    The score of a neighbour with n ratings is `cosine * n / (n + _SHRINKAGE)`.
    """
    side, key = model.sides[axis], ("neighbours", query.by)
    zeros = np.zeros(len(side.ids), np.float32)

    def build() -> TopKIndex:
        parts = _unit_vectors(model, axis, query.by, slice(None))
        for part in parts:
            part *= (side.counts / (side.counts + _SHRINKAGE)).astype(np.float32)[:, None]
        return TopKIndex.build(parts, zeros, [1.0] * len(parts))

    index = side.cached(key, build)
    if query.allowed is not None:
        index = _filtered(index, zeros, query.allowed)
    itself = CSR(np.arange(len(rows) + 1), rows.astype(np.uint32), np.zeros(len(rows), "f4"))
    queries = _unit_vectors(model, axis, query.by, rows)
    return index.search(queries, itself, min(query.n, len(side.ids)))
