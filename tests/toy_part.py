"""A whole part of a model in one class and one registration: users stay with their own kind.

An item's kind is its number of users, modulo 10. For each item j of a history, the item i
gets `weight` if it is of j's kind, and `weight` again if it is j. It also gets `weight / n_i`.

While this class is registered, every fit gets the part. So tests register it for themselves.
"""

from dataclasses import dataclass

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.model.part import Part
from bsvd_dask.scores.terms import Dense, Offsets, Projection, Sparse


@dataclass(frozen=True)
class OwnKind(Part):
    name = "own-kind"
    row_arrays = (), ("kinds", "rarity")

    kinds: np.ndarray  # one-hot, (n_items, 10)
    rarity: np.ndarray
    weight: float = 0.25

    @classmethod
    def fit(cls, model, ratings):
        counts = ratings().column_counts()
        rarity = (1 / np.maximum(counts, 1)).astype(np.float32)
        return cls(np.eye(10, dtype=np.float32)[counts % 10], rarity)

    def terms(self, model, spec, users, histories):
        n_items = len(self.rarity)
        weights = np.full(len(histories.indices), self.weight, np.float32)
        queries = np.zeros((len(users), 10), np.float32)
        np.add.at(queries, histories.rows, self.weight * self.kinds[histories.indices])
        ones = np.ones(n_items, np.float32)
        identity = CSR(np.arange(n_items + 1), np.arange(n_items, dtype=np.uint32), ones)
        return (
            Dense(
                queries,
                self.kinds,
                projections=lambda: [Projection(weights, self.kinds, np.ones(10, "f4"))],
            ),
            Sparse(CSR(histories.indptr, histories.indices, weights), identity, ones),
            Offsets(self.rarity, self.weight),
        )
