"""Vectors laid out for exact searches."""

from dataclasses import dataclass

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.kernels.memory import aligned_zeros, as_float32
from bsvd_dask.kernels.topk import PANEL, Panels, row_norms, top_k

_BATCH = 2**8  # panels filled at a time


@dataclass(frozen=True)
class TopKIndex:
    """Finds the rows with the greatest `query . vector + offset`."""

    panels: Panels
    size: int
    max_product: float = np.inf

    @classmethod
    def build(
        cls,
        parts: list[np.ndarray],
        offsets: np.ndarray,
        typical: list[float],
        most: float = np.inf,
    ) -> "TopKIndex":
        """Index vectors that come in `parts`. `typical` are the lengths of a query's parts.

        Rows that can score highest go first, so that most panels of the others are skipped.
        """
        size, lengths = len(offsets), np.stack([row_norms(part) for part in parts], axis=1)
        order = np.argsort(-(offsets + (lengths * as_float32(tuple(typical))).sum(axis=1)))
        rows = np.append(order, np.full(-size % PANEL, order[-1])).reshape(-1, PANEL)
        n_columns = sum(part.shape[1] for part in parts)
        vectors = aligned_zeros(len(rows) * n_columns, PANEL).reshape(len(rows), n_columns, PANEL)
        for start in range(0, len(rows), _BATCH):
            chosen = [part[rows[start : start + _BATCH]].transpose(0, 2, 1) for part in parts]
            np.concatenate(chosen, axis=1, out=vectors[start : start + _BATCH])
        bounds = np.pad(lengths[rows].max(axis=1), ((0, 0), (0, 1)))
        return cls(Panels(vectors, rows, offsets, bounds), size, most).with_offsets(offsets)

    def with_offsets(self, offsets: np.ndarray) -> "TopKIndex":
        """The same vectors with other offsets. A row whose offset is -inf is never found."""
        placed, bounds = offsets.astype(np.float32)[self.panels.rows], self.panels.bounds.copy()
        placed.reshape(-1)[self.size :] = -np.inf
        bounds[:, -1] = placed.max(axis=1)
        return TopKIndex(
            self.panels._replace(offsets=placed, bounds=bounds), self.size, self.max_product
        )

    def search(self, parts: list[np.ndarray], seen: CSR, n: int) -> tuple[np.ndarray, np.ndarray]:
        """For each query, the n best scores and their rows, passing over its `seen` list."""
        return top_k(parts, self.panels, (seen.indptr, seen.indices), n, self.max_product)
