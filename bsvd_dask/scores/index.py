"""An index for exact top-k maximum inner product search (MIPS), with pruning by vector norms.

    score(query, row) = query . vectors[row] + offsets[row] + (weights @ matrix)[row] * scales[row]

The last term, which is sparse, is optional.

Rows are sorted by how high they can score, and stored in panels of `PANEL` rows. By the
Cauchy-Schwarz inequality, a panel's largest norm and offset bound all its scores. The search in
kernels/cpu/topk.py skips each panel whose bound is below the k-th best score so far. LEMP
(Teflioudi, Gemulla and Mykytiuk 2015) prunes its buckets in the same way.

Vectors and queries come in groups of columns, one for each dense term. Each group is bounded on its
own, which is tighter when their scales differ.
"""

from dataclasses import dataclass, replace

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.kernels.cpu.gram import Sparse
from bsvd_dask.kernels.cpu.sorting import take
from bsvd_dask.kernels.cpu.topk import PANEL, Barred, Panels, SparseTerm, TopK, row_norms, top_k
from bsvd_dask.kernels.memory import aligned_zeros, as_float32

_PANELS_AT_A_TIME = 2**8  # bounds the temporary copies while an index is built


@dataclass(frozen=True)
class TopKIndex:
    """Finds the rows with the greatest `query . vector + offset`."""

    panels: Panels
    size: int  # the number of rows, without the padding of the last panel
    max_product: float = np.inf  # if finite, the inner product is clipped to [0, max_product]
    matrix: Sparse | None = None  # of the sparse term, with its columns in the order of `panels`
    scales: np.ndarray | None = None  # of the sparse term, likewise

    @classmethod
    def build(
        cls,
        groups: list[np.ndarray],
        offsets: np.ndarray,
        query_norms: list[float],
        max_product: float = np.inf,
    ) -> "TopKIndex":
        """Index n vectors, given as float32 `groups` of shape (n, any), with `offsets` (n,).

        `query_norms` has a typical query's norm in each group. It decides the order of the rows,
        and so the speed of a search, but never its result.
        """
        size = len(offsets)
        norms = np.stack([row_norms(group) for group in groups], axis=1)  # (size, n_groups)
        score_bounds = offsets + (norms * as_float32(tuple(query_norms))).sum(axis=1)
        order = np.argsort(-score_bounds)
        padding = np.full(-size % PANEL, order[-1])
        rows = np.append(order, padding).reshape(-1, PANEL)

        n_panels, n_columns = len(rows), sum(group.shape[1] for group in groups)
        vectors = aligned_zeros(n_panels * n_columns, PANEL).reshape(n_panels, n_columns, PANEL)
        for start in range(0, n_panels, _PANELS_AT_A_TIME):
            batch = slice(start, start + _PANELS_AT_A_TIME)
            transposed = [group[rows[batch]].transpose(0, 2, 1) for group in groups]
            np.concatenate(transposed, axis=1, out=vectors[batch])
        # Each panel's largest norm in each group, and a last column for its largest offset.
        bounds = np.pad(norms[rows].max(axis=1), ((0, 0), (0, 1)))
        return cls(Panels(vectors, rows, offsets, bounds), size, max_product).with_offsets(offsets)

    @classmethod
    def of_offsets(cls, offsets: np.ndarray) -> "TopKIndex":
        """Return an index that ranks rows by `offsets` alone. Search it with `best_offsets`."""
        return cls.build([np.empty((len(offsets), 0), np.float32)], offsets, [0])

    def with_offsets(self, offsets: np.ndarray) -> "TopKIndex":
        """Return an index that shares these vectors. A row with the offset -inf is never found."""
        vectors, rows, _, bounds = self.panels
        panel_offsets = offsets.astype(np.float32)[rows]
        panel_offsets.reshape(-1)[self.size :] = -np.inf  # the padding
        bounds = bounds.copy()
        bounds[:, -1] = panel_offsets.max(axis=1)
        return replace(self, panels=Panels(vectors, rows, panel_offsets, bounds))

    def among(self, allowed: np.ndarray | None) -> "TopKIndex":
        """Return an index that finds only the rows in the mask `allowed`, if there is one."""
        if allowed is None:
            return self
        offsets = np.empty(self.size, np.float32)
        offsets[self.panels.rows.ravel()[: self.size]] = self.panels.offsets.ravel()[: self.size]
        return self.with_offsets(np.where(allowed, offsets, -np.inf))

    def with_matrix(self, matrix: CSR, scales: np.ndarray) -> "TopKIndex":
        """Return an index that shares these vectors, and has a sparse term."""
        if not len(matrix.indices):
            return self
        rows, positions = self.panels.rows, np.empty(self.size, np.uint32)
        positions[rows.ravel()[: self.size]] = np.arange(self.size)
        reordered = matrix.indptr, take(positions, matrix.indices), matrix.data
        return replace(self, matrix=reordered, scales=scales[rows])

    def search(
        self,
        queries: list[np.ndarray],
        excluded: CSR,
        k: int,
        weights: CSR | None = None,
        barred: Barred | None = None,
    ) -> TopK:
        """Return the `k` best rows for each query. `queries` is in groups, like the vectors.

        Row q of `excluded` has an entry for each row of the index that query q must not find.
        `weights` has the queries of the sparse term.
        """
        sparse = None
        if self.matrix and self.scales is not None and weights and len(weights.indices):
            sparse = SparseTerm(weights.triple, self.matrix, self.scales)
        skipped = excluded.indptr, excluded.indices
        return top_k(queries, self.panels, skipped, k, self.max_product, sparse, barred)

    def best_offsets(self, excluded: CSR, k: int, barred: Barred | None = None) -> TopK:
        """`search` for an index without vectors."""
        return self.search([np.empty((len(excluded), 0), np.float32)], excluded, k, barred=barred)
