"""The three kinds of term that a score is the sum of, for some users and all items::

    Dense      (queries @ vectors.T) * scales
    Sparse     (queries @ matrix) * scales
    Offsets    weight * values + constants

The users' side of a term (`queries`, `constants`) has a row for each user. The items' side has a
row for each item and is the same for all users. A term only refers to it, so making one is cheap.
Arrays are float32.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.kernels.cpu.csr import find_entries
from bsvd_dask.kernels.cpu.sddmm import sampled_dots
from bsvd_dask.kernels.memory import LANES, aligned_columns


class Projection(NamedTuple):
    """How dense queries follow from histories: `(weights @ vectors) * spectrum`."""

    weights: np.ndarray  # one for each entry of the histories
    vectors: np.ndarray  # (n_items, k)
    spectrum: np.ndarray  # (k,)


class Dense(NamedTuple):
    """An inner product of a vector for each user and a vector for each item."""

    queries: np.ndarray  # (n_users, k)
    vectors: np.ndarray  # (n_items, k)
    scales: np.ndarray | None = None  # (n_items,)
    # The norm of a typical query. It decides the speed of a search, and never its result.
    typical_norm: float = 1.0
    # Returns the projections that the queries are the sum of. An explanation itemizes only those.
    projections: Callable[[], Sequence[Projection]] = tuple
    is_popularity: bool = False  # If set, an unknown item gets the lowest value, and otherwise 0.
    # If finite, the product is clipped to [0, max_product]. No other term may then be dense.
    max_product: float = np.inf

    def scaled_vectors(self) -> np.ndarray:
        """Return the vectors with their scales multiplied in."""
        return self.vectors if self.scales is None else self.vectors * self.scales[:, None]

    def contributions(self, entries: CSR, items: np.ndarray) -> np.ndarray:
        """See `Score.contributions`."""
        total = np.zeros(len(entries.indices), np.float32)
        for weights, sources, spectrum in self.projections():
            targets = self.vectors[items] * spectrum
            if self.scales is not None:
                targets *= self.scales[items, None]
            if targets.shape[1] % LANES:  # The kernel takes whole SIMD vectors.
                targets, sources = aligned_columns(targets), aligned_columns(sources)
            links = sampled_dots(entries.indptr, entries.indices, targets, sources)
            total += links * weights.take(entries.data)
        return total


class Sparse(NamedTuple):
    """A product of the users' weighted histories and an items x items matrix."""

    queries: CSR  # the histories' entries, with a weight in place of each value
    matrix: CSR  # Row j says what item j in a history adds to each item's score.
    scales: np.ndarray  # (n_items,)

    def contributions(self, entries: CSR, items: np.ndarray) -> np.ndarray:
        """See `Score.contributions`."""
        matrix, columns = self.matrix, np.repeat(items, entries.counts)
        positions, found = find_entries(matrix.indptr, matrix.indices, entries.indices, columns)
        at, links = np.flatnonzero(found), np.zeros(len(columns), np.float32)
        weights = self.queries.data[entries.data[at]]
        links[at] = weights * matrix.data[positions[at]] * self.scales[columns[at]]
        return links


class Offsets(NamedTuple):
    """A number for each item, and optionally one for each user."""

    values: np.ndarray  # (n_items,)
    weight: float = 1.0
    constants: np.ndarray | None = None  # float64 (n_users,)
    # If set, an unknown item gets the lowest sum of all offsets, and otherwise 0.
    is_popularity: bool = False


Term: TypeAlias = Dense | Sparse | Offsets
