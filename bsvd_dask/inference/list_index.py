"""The top-N model's items, indexed for an exact search.

The dense part of a score and its popularity term are inner products, as is the predicted rating in
a blend. The sparse part enters the search as a `SparseTerm`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.inference.index import TopK, TopKIndex
from bsvd_dask.kernels.cpu.gram import Sparse
from bsvd_dask.kernels.cpu.sorting import take
from bsvd_dask.kernels.cpu.topk import SparseTerm, row_norms
from bsvd_dask.model.list_model import ListModel, Profiles

_TYPICAL_COLD_START = 0.05  # like `_typical_norms`, this only decides the order of the index


class ListQueries(NamedTuple):
    """The query vectors of some users, one for each term of the score in model/list_model.py."""

    dense: np.ndarray  # (n_users, rank): gain x V diag(spectrum), which multiplies V'
    popularity: np.ndarray  # (n_users,): the weight of the items' popularity z
    sparse: CSR  # (n_users, n_items): gain sparse x, which multiplies R

    @classmethod
    def of(cls, lists: ListModel, profiles: Profiles) -> "ListQueries":
        gain, popularity_weight = lists.coefficients(profiles)
        x = profiles.weights
        sparse = x.data * np.repeat(gain * np.float32(lists.settings.sparse), x.counts)
        dense = profiles.projections * lists.spectrum * gain[:, None]
        return cls(dense, popularity_weight, CSR(x.indptr, x.indices, sparse))


@dataclass(frozen=True)
class HybridIndex:
    """Finds the rows with the greatest `query . vector + (weights @ matrix) * scale + offset`."""

    dense: TopKIndex
    matrix: Sparse  # square, with its columns in the order of `dense`
    scales: np.ndarray  # one for each row of the index, in the order of `dense`

    @classmethod
    def build(cls, dense: TopKIndex, matrix: CSR, scales: np.ndarray) -> "HybridIndex":
        """Add a sparse term to an index. `matrix` and `scales` have a row for each of its rows."""
        rows = dense.panels.rows
        positions = np.empty(dense.size, np.uint32)
        positions[rows.ravel()[: dense.size]] = np.arange(dense.size)
        reordered = matrix.indptr, take(positions, matrix.indices), matrix.data
        return cls(dense, reordered, scales[rows])

    def with_offsets(self, offsets: np.ndarray) -> "HybridIndex":
        """See `TopKIndex.with_offsets`."""
        return replace(self, dense=self.dense.with_offsets(offsets))

    def on(self, device_name: str) -> "HybridIndex":
        """See `TopKIndex.on`."""
        return replace(self, dense=self.dense.on(device_name))

    def search(self, queries: list[np.ndarray], weights: CSR, excluded: CSR, k: int) -> TopK:
        """See `TopKIndex.search`. `weights` has a row for each query."""
        has_term = len(self.matrix[1]) and len(weights.indices)
        term = SparseTerm(weights.triple, self.matrix, self.scales) if has_term else None
        return self.dense.search(queries, excluded, k, term)


def _typical_norms(lists: ListModel, vectors: np.ndarray) -> list[float]:
    """Return about the norms of `ListQueries.dense` and `ListQueries.popularity`."""
    mean_square = float(np.mean(row_norms(vectors) ** 2)) / vectors.shape[1]
    fallback = lists.settings.fallback
    return [(1 - fallback) / max(mean_square, 1e-30) ** 0.5, fallback + _TYPICAL_COLD_START]


def build_list_index(
    lists: ListModel, factors: np.ndarray, offsets: np.ndarray, query_norm: float
) -> HybridIndex:
    """Index the items for `search_lists`.

    Scores also get the product with the items' `factors`, which may have no columns, and their
    `offsets`. `query_norm` is that of a typical user's factors.
    """
    vectors = lists.vectors * lists.output_scales[:, None]
    parts = [vectors, lists.popularity[:, None], factors]
    dense = TopKIndex.build(parts, offsets, [*_typical_norms(lists, vectors), query_norm])
    return HybridIndex.build(dense, lists.neighbors, lists.output_scales)


def search_lists(
    index: HybridIndex, queries: ListQueries, factors: np.ndarray, excluded: CSR, k: int
) -> TopK:
    """Return each user's `k` best items. `index` comes from `build_list_index`.

    `factors` are the users' factors, already multiplied by their weight in the blend.
    """
    parts = [queries.dense, queries.popularity[:, None], factors]
    return index.search(parts, queries.sparse, excluded, k)
