"""The top-N vectors of model files of version 2, as a `ListModel`.

Version 2 stored a PureSVD model of rank 64. An item's row is y = n_i^0.25 V. A user's row is their
projection x, then a gain, then the cold-start weight t. With the eigenvalues e::

    list score = gain x . (y e^0.4) + 1.25 t z

That is the dense part of today's score under other settings. So the file's users keep their exact
lists for as long as their rows stay, and anyone else is scored from their history.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.item_item.settings import Settings
from bsvd_dask.kernels.memory import aligned_columns
from bsvd_dask.model.rows import take_or_zero
from bsvd_dask.scores.terms import Dense

_RANK = 64
_SETTINGS = Settings(
    spectrum=0.4,
    sparse=0.0,
    popularity=0.25,
    user_power=0.4,
    item_power=0.25,
    cold_start=1.25,
    rating_weight=1.25,
)
# Version 2's vectors were fitted under another normalization. With this `n_changes`, the next
# update refits them instead of adding rows.
_ALWAYS_STALE = 2**62


def convert_items(
    item_rows: np.ndarray, eigenvalues: Sequence[float], counts: np.ndarray, confidence: Confidence
) -> dict[str, Any]:
    """Return the fields of a `ListModel`. `counts` has each item's number of ratings."""
    counts = counts.astype(np.float32)
    if item_rows.shape != (len(counts), _RANK):
        raise ValueError("the items' ranking vectors have the wrong shape")
    scales = np.maximum(counts, 1)[:, None] ** _SETTINGS.popularity
    return {
        "vectors": aligned_columns(item_rows / scales),
        "eigenvalues": np.array(eigenvalues, np.float32),
        "neighbors": CSR.empty(len(counts)),
        "counts": counts,
        "likes": counts,
        "trend": np.ones(len(counts), np.float32),
        "confidence": confidence,
        "settings": _SETTINGS,
        "n_changes": _ALWAYS_STALE,
    }


@dataclass(frozen=True)
class StoredUsers:
    """Queries that stand in for those from the users' histories."""

    rows: np.ndarray  # One who was folded in later has zeros, and goes by their history.

    @classmethod
    def checked(cls, rows: np.ndarray, n_users: int, rank: int) -> Self:
        """Wrap a file's array, or raise a `ValueError` if it does not fit the model."""
        if rows.shape != (n_users, _RANK + 2) or rank != _RANK:
            raise ValueError("the users' ranking vectors have the wrong shape")
        return cls(rows)

    def __sizeof__(self) -> int:  # Dask schedules by this size
        return self.rows.nbytes

    @property
    def projections(self) -> np.ndarray:
        """x V, for every user."""
        return self.rows[:, :_RANK]

    def take(self, users: np.ndarray) -> Self:
        """Return the queries of these `users`. Row -1 has none."""
        return replace(self, rows=take_or_zero(self.rows, users))

    def overwrite(self, dense: Dense, popularity: Dense, eigenvalues: np.ndarray) -> None:
        """Write these queries over those of the two dense terms, which are of the same users."""
        stored = np.flatnonzero(self.rows[:, -1] > 0)
        projections, gain, cold_start = np.split(self.rows[stored], [_RANK, _RANK + 1], axis=1)
        dense.queries[stored] = projections * gain * eigenvalues ** np.float32(_SETTINGS.spectrum)
        popularity.queries[stored] = cold_start * _SETTINGS.cold_start
