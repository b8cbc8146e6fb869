"""The best items for users, and the nearest neighbours of a user or an item.

In standardised units, and with the doubt t and the vectors x and y of picks.py::

    blend = (1 - t) x . y + 1.25 t popularity + 1.25 (item bias + p . q)
"""

from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.inference.index import TopKIndex
from bsvd_dask.kernels.topk import row_norms
from bsvd_dask.model import puresvd
from bsvd_dask.model.model import Model, Side, take_or_zero

_RATING_WEIGHT = _POPULARITY_WEIGHT = 1.25
_NEIGHBOUR_PRIOR = 20  # a row with this many ratings counts as half as similar
_SAMPLE = 1000


class TopNQuery(NamedTuple):
    """What a list should be."""

    n: int
    by: str = "blend"  # or "rating"
    popular_if_unknown: bool = True
    allowed: np.ndarray | None = None  # a mask over what may be listed
    seconds: float | None = None


def _popularity(items: Side) -> np.ndarray:
    mean = items.counts.mean()  # among nearly equal counts, a few ratings more mean little
    return ((items.counts - mean) / max(items.counts.std(), mean / 4)).astype(np.float32)


def _queries(model: Model, by: str, rows: np.ndarray) -> list[np.ndarray]:
    if by in ("popular", "bias"):
        return [np.empty((len(rows), 0), np.float32)]
    factors = model.users.factors[rows]
    if by == "rating" or model.users.svd_vectors is None:
        return [factors]
    own, gain, doubt = np.split(
        model.users.svd_vectors[rows], [puresvd.RANK, puresvd.RANK + 1], axis=1
    )
    return [own * gain, doubt * _POPULARITY_WEIGHT, factors * (_RATING_WEIGHT / model.scale)]


def _vectors(model: Model, by: str) -> list[np.ndarray]:
    items = model.items
    if by == "blend" and items.svd_vectors is not None and model.eigenvalues is not None:
        own = puresvd.scale_by_spectrum(items.svd_vectors, model.eigenvalues)
        return [own, _popularity(items)[:, None], items.factors]
    return [items.factors if by == "rating" else items.factors[:, :0]]


def _offsets(model: Model, by: str, seconds: float | None) -> np.ndarray:
    items, times = model.items, None if seconds is None else np.array([seconds])
    bias = items.bias if model.centred or by in ("blend", "rating") else items.baseline_bias
    bias = bias + model.time_terms(1, np.arange(len(bias)), times)
    if by in ("rating", "bias"):
        return bias
    popular = _POPULARITY_WEIGHT * _popularity(items) if by == "popular" else 0
    return bias * (_RATING_WEIGHT / model.scale) + popular


def _index(model: Model, by: str, query: TopNQuery) -> TopKIndex:
    """By "blend" or "rating" for known users, and by "popular" or "bias" for the others."""

    def build() -> TopKIndex:
        sample = np.arange(0, model.shape[0], model.shape[0] // _SAMPLE + 1)
        typical = [float(row_norms(part).mean()) for part in _queries(model, by, sample)]
        bounded = by == "rating" and model.max_product is not None
        return TopKIndex.build(
            _vectors(model, by),
            _offsets(model, by, None),
            typical,
            float(model.max_product or 0) if bounded else np.inf,
        )

    index = model.items.cached(by, build)
    if query.allowed is None and query.seconds is None:
        return index
    return _narrowed(index, _offsets(model, by, query.seconds), query.allowed)


def _narrowed(index: TopKIndex, offsets: np.ndarray, allowed: np.ndarray | None) -> TopKIndex:
    return index.with_offsets(offsets if allowed is None else np.where(allowed, offsets, -np.inf))


def best_items(
    model: Model, rows: np.ndarray, seen: CSR, query: TopNQuery
) -> tuple[np.ndarray, np.ndarray]:
    """For each user, the scores and the rows of the best items, with -1 where too few are left."""
    shape = len(rows), min(query.n, model.shape[1])
    scores, items = np.empty(shape), np.empty(shape, np.int64)
    fallback = "popular" if query.popular_if_unknown else "bias"
    for by, chosen in ((query.by, rows >= 0), (fallback, rows < 0)):
        if len(places := np.flatnonzero(chosen)):
            users, index = rows[places], _index(model, by, query)
            found, items[places] = index.search(
                _queries(model, by, users), seen.take(places), shape[1]
            )
            if by in ("rating", "bias"):  # what is the same for all of a user's items
                times = None if query.seconds is None else np.full(len(users), query.seconds)
                found += model.offset if model.centred or by == "rating" else model.mean
                found += (
                    take_or_zero(model.users.bias, users) + model.time_terms(0, users, times)
                )[:, None]
            scores[places] = found
    return scores, items


def _directions(model: Model, axis: int, by: str, rows: np.ndarray | slice) -> list[np.ndarray]:
    """Vectors of length 1 whose product is a cosine, or by "blend" the mean of two."""
    side = model.sides[axis]
    parts = [side.factors[rows]] if side.factors.shape[1] or by == "rating" else []
    if by == "blend" and side.svd_vectors is not None:
        parts.append(side.svd_vectors[rows, : puresvd.RANK])
    lengths = [row_norms(part)[:, None] * np.float32(len(parts) ** 0.5) for part in parts]
    return [part / np.where(size, size, 1) for part, size in zip(parts, lengths, strict=True)]


def neighbours(
    model: Model, axis: int, rows: np.ndarray, query: TopNQuery
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the scores and the rows of the others that are most like it."""
    side, key = model.sides[axis], ("neighbours", query.by)
    zeros = np.zeros(len(side.ids), np.float32)

    def build() -> TopKIndex:
        parts = _directions(model, axis, query.by, slice(None))
        for part in parts:
            part *= (side.counts / (side.counts + _NEIGHBOUR_PRIOR)).astype(np.float32)[:, None]
        return TopKIndex.build(parts, zeros, [1.0] * len(parts))

    index = side.cached(key, build)
    if query.allowed is not None:
        index = _narrowed(index, zeros, query.allowed)
    selves = CSR(np.arange(len(rows) + 1), rows.astype(np.uint32), np.zeros(len(rows), "f4"))
    queries = _directions(model, axis, query.by, rows)
    return index.search(queries, selves, min(query.n, len(side.ids)))
