"""The nearest neighbours of users and of items, by a shrunk cosine similarity.

"rating" compares the factors. "blend" takes the mean of that cosine and one from the list model:
between two users' projections x W, or for the items i and j::

    (W_i . W_j + R_ij) / (length_i length_j),    length_i^2 = |W_i|^2 + max(R_i)

W = V diag(e / e_last)^0.5, so that the numerator is about G_ij / e_last. R has no diagonal, and
each row's largest entry stands in for it.

If items have features, "blend" mixes in a second similarity, the more so the rarer the item whose
neighbours are wanted. That one is the mean of two cosines: of its vectors as its features predict
them, and of the features themselves.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.errors import InputError
from bsvd_dask.factors.part import Factors
from bsvd_dask.features.content_scores import ContentSearch, trust
from bsvd_dask.features.part import in_catalogue, side_features
from bsvd_dask.features.side import LinearMap
from bsvd_dask.item_item.part import ListModel, with_content
from bsvd_dask.kernels.cpu.topk import Barred, TopK, row_norms
from bsvd_dask.model.model import Model
from bsvd_dask.scores.index import TopKIndex
from bsvd_dask.serving.top_n import TopNQuery

_SHRINKAGE = 20  # A neighbour with this many ratings counts as half as similar.
_RATINGS_FOR_FEATURES = 10  # Having features counts as having so many more ratings.
_HALF_BY_FEATURES = 20  # With so many ratings, good features give half of the similarity.


class _Vectors(NamedTuple):
    """A vector for each user or item, `rows * column_weights`, and its length."""

    rows: np.ndarray
    column_weights: np.ndarray | None
    lengths: np.ndarray

    def take(self, rows: np.ndarray | slice) -> np.ndarray:
        taken: np.ndarray = self.rows[rows]
        return taken if self.column_weights is None else taken * self.column_weights


class _ByFeatures(NamedTuple):
    """What compares items by their features."""

    matrix: CSR
    maps: list[LinearMap]  # to each kind of `_Vectors`
    search: ContentSearch
    shares: np.ndarray  # of the features in each item's similarities

    def mix_into(self, queries: list[np.ndarray], kinds: list[_Vectors], rows: np.ndarray) -> None:
        """Move the `queries` of `rows` towards their predictions, in place."""
        own, shares = self.matrix.take(rows), self.shares[rows, None]
        for query, linear, kind in zip(queries, self.maps, kinds, strict=True):
            query *= 1 - shares
            if not linear.is_constant:
                predicted = linear.predict(own)[:, : query.shape[1]]
                predicted *= 1 if kind.column_weights is None else kind.column_weights
                lengths = row_norms(predicted).clip(1e-15)[:, None] * len(kinds) ** 0.5
                query += shares / 2 * predicted / lengths

    def links(self, of_ratings: CSR, rows: np.ndarray) -> CSR:
        """Mix the features' cosines into the links `of_ratings` of the same `rows`."""
        shares = self.shares[rows]
        parts = [(of_ratings, 1 - shares), (self.search.cosines(rows), shares / 2)]
        scaled = [replace(m, data=m.data * np.repeat(weights, m.counts)) for m, weights in parts]
        return CSR.join(len(rows), scaled, [slice(None)] * 2)


@dataclass(frozen=True)
class Similarity:
    """All that it takes to compare a model's users, or its items. Workers get this alone."""

    vectors: list[_Vectors]  # the factors, then the rows of W or x W; at least one of the two
    links: CSR  # R, which belongs to the last of `vectors`, or a matrix without entries
    shrinkage: np.ndarray  # what multiplies each row's cosine when it is the neighbour
    by_features: _ByFeatures | None = None

    def __sizeof__(self) -> int:  # Dask schedules by this size
        return sum(each.rows.nbytes for each in self.vectors) + self.links.__sizeof__()

    def __getstate__(self) -> dict[str, object]:
        """Pickle the fields, and no index."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def unit_vectors(self, rows: np.ndarray | slice) -> tuple[list[np.ndarray], np.ndarray]:
        """Return each kind of vector of `rows`, normalised, and the scales of the last kind.

        The inner product over all kinds is the mean of their cosines. The scales are what each
        row was multiplied by. The term R_ij needs the same scaling.
        """
        units = []
        for each in self.vectors:
            lengths = each.lengths[rows]
            scales = len(self.vectors) ** -0.5 / np.where(lengths > 1e-15, lengths, np.inf)
            units.append(each.take(rows) * scales[:, None])
        return units, scales

    @cached_property
    def _index(self) -> tuple[TopKIndex, np.ndarray]:
        """The index of all rows, and their scales."""
        units, scales = self.unit_vectors(slice(None))
        for each in units:
            each *= self.shrinkage[:, None]
        index = TopKIndex.build(units, np.zeros_like(self.shrinkage), [1.0] * len(units))
        return index, scales

    def nearest(
        self, rows: np.ndarray, excluded: CSR, query: TopNQuery, barred: Barred | None
    ) -> TopK:
        """Return the nearest rows to `rows`, apart from those in each one's row of `excluded`.

        The score of a neighbour with n ratings is `cosine * n / (n + _SHRINKAGE)`.
        """
        (index, all_scales), (queries, scales) = self._index, self.unit_vectors(rows)
        links = self.links.take(rows)
        cosines = links.data * all_scales[links.indices] * np.repeat(scales, links.counts)
        links = replace(links, data=cosines)
        if self.by_features is not None:
            self.by_features.mix_into(queries, self.vectors, rows)
            links = self.by_features.links(links, rows)
        index = index.among(query.filter.allowed).with_matrix(links, self.shrinkage)
        one_hot = CSR.one_per_row(np.arange(len(rows)))
        return index.search(queries, excluded, min(query.n, index.size), one_hot, barred=barred)


def _list_vectors(lists: ListModel, rows: np.ndarray, links: CSR) -> _Vectors:
    """Turn rows of V, or of x V, into those of W or x W, with the module's lengths."""
    weights = np.sqrt(lists.relative_eigenvalues)
    largest = links.reduce_rows(np.maximum, links.data, 0)
    return _Vectors(rows, weights, np.hypot(row_norms(rows * weights), np.sqrt(largest.clip(0))))


def _user_projections(model: Model, lists: ListModel) -> np.ndarray | None:
    if lists.stored_users is not None:
        return lists.stored_users.projections
    if (rated := model.users.rated) is None:
        return None
    return with_content(
        model, lists.scorer(model).profiles(rated), np.arange(len(rated))
    ).projections


def _build_similarity(model: Model, axis: int, by: str) -> Similarity:
    vectors, links, factors = [], CSR.empty(model.shape[axis]), model.get(Factors)
    if factors is not None and factors.n_factors:
        own = factors.sides[axis].factors
        vectors.append(_Vectors(own, None, row_norms(own)))
    if by == "blend" and ListModel in model:
        lists = model[ListModel]
        rows = lists.scorer(model).history_vectors if axis else _user_projections(model, lists)
        links = lists.neighbors if axis else links
        if rows is not None:
            vectors.append(_list_vectors(lists, rows, links))
    if not vectors and factors is None:
        raise InputError(
            "This model does not keep its events, so it cannot compare users. Fit it with "
            "keep_ratings=True.",
            "keep_ratings",
        )
    if not vectors:
        raise InputError(
            "This model has no factors to compare. Fit one with n_factors above 0.", "n_factors"
        )
    counts = model.sides[axis].counts
    if axis and model.events is not None and model.events.types.weights:
        counts = model[ListModel].likes  # in which light events count for little
    by_features, features = None, side_features(model, axis)
    if axis and by == "blend" and features is not None and ListModel in model:
        maps = [features.factors, features.lists][-len(vectors) :]
        worth = _HALF_BY_FEATURES * trust(features, model.users.counts)
        shares = ((features.matrix.counts > 0) * worth / (worth + counts)).astype(np.float32)
        by_features = _ByFeatures(features.matrix, maps, ContentSearch.of(features), shares)
    counts = counts + _RATINGS_FOR_FEATURES * in_catalogue(model, axis)
    shrinkage = (counts / (counts + _SHRINKAGE)).astype(np.float32)
    return Similarity(vectors, links, shrinkage, by_features)


def similarity(model: Model, axis: int, by: str) -> Similarity:
    """Return what compares the users (axis 0) or the items, or raise if they have no vectors."""
    cache = model.sides[axis].cache
    return cache.get(("similarity", by), lambda: _build_similarity(model, axis, by))
