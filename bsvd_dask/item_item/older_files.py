"""The list models of older files, as fixed weights on today's terms. Their lists stay the same.

Version 3 had one set of tuned settings, and one trend. With S the sum of today's low-rank term and
`sparse` times that of the neighbours, and t the cold-start weight::

    list score = (1 - fallback) (S n_i^popularity trend_i^trend + cold_start t z) + fallback z

Version 2 stored a PureSVD model of rank 64. An item's row is y = n_i^0.25 V. A user's row is their
projection x, then a gain, then t. With the eigenvalues e::

    list score = gain x . (y e^0.4) + 1.25 t z

That is version 3's score under other settings. So the file's users keep their exact lists for as
long as their rows stay, and anyone else is scored from their history.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.item_item.settings import Settings
from bsvd_dask.item_item.weights import Audience, Matrix, Task, Weighting, Weights
from bsvd_dask.kernels.memory import aligned_columns
from bsvd_dask.model.rows import take_or_zero
from bsvd_dask.scores.terms import Dense, Term

_RANK = 64
_SETTINGS = Settings(spectrum=0.4, sparse=0.0, user_power=0.4, item_power=0.25, dislike_discount=0)
_VERSION_2 = {
    "sparse": 0,
    "popularity": 0.25,
    "fallback": 0,
    "cold_start": 1.25,
    "rating_weight": 1.25,
}
# With this `n_changes`, the next update fits the list model anew, and so learns its weights.
ALWAYS_STALE = 2**62


def convert_settings(stored: Mapping[str, Any], trend: np.ndarray) -> dict[str, Any]:
    """Return the fields of a `ListModel` for version 3's `stored` settings and `trend`."""

    def weights(kind: int) -> Weights:
        found, personal = Weights.zeros(), 1 - stored["fallback"]
        found.personal[Weighting.ALL, Matrix.LOW_RANK] = personal
        found.personal[Weighting.ALL, Matrix.NEIGHBORS] = personal * stored["sparse"]
        found.popular[kind, Audience.EVERYONE] = stored["fallback"]
        found.popular[kind, Audience.SHORT_HISTORY] = personal * stored["cold_start"]
        found.rating[:], found.exponents[:2] = stored["rating_weight"], (stored["popularity"], kind)
        return found

    return {
        "weights": {Task(): weights(1), Task("unknown"): weights(1), Task("timeless"): weights(0)},
        "trends": trend[:, None] ** np.float32(stored.get("trend", 0)),
        "repeat_rates": np.ones_like(trend),
        "transitions": CSR.empty(len(trend)),
        "n_changes": ALWAYS_STALE,
    }


def convert_items(
    item_rows: np.ndarray, eigenvalues: Sequence[float], counts: np.ndarray, confidence: Confidence
) -> dict[str, Any]:
    """Return the fields of a `ListModel` for version 2. `counts` are the items' ratings."""
    counts = counts.astype(np.float32)
    if item_rows.shape != (len(counts), _RANK):
        raise ValueError("the items' ranking vectors have the wrong shape")
    scales = np.maximum(counts, 1)[:, None] ** _VERSION_2["popularity"]
    return convert_settings(_VERSION_2, np.ones_like(counts)) | {
        "vectors": aligned_columns(item_rows / scales),
        "eigenvalues": np.array(eigenvalues, np.float32),
        "neighbors": CSR.empty(len(counts)),
        "counts": counts,
        "likes": counts,
        "confidence": confidence,
        "settings": _SETTINGS,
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

    def overwrite(self, terms: Sequence[Term], eigenvalues: np.ndarray) -> None:
        """Write these queries over those of the two dense `terms`, which are of the same users."""
        dense, popularity = (term for term in terms if isinstance(term, Dense))
        stored = np.flatnonzero(self.rows[:, -1] > 0)
        projections, gain, cold_start = np.split(self.rows[stored], [_RANK, _RANK + 1], axis=1)
        low_rank = projections * gain * eigenvalues ** np.float32(_SETTINGS.spectrum)
        for queries, own in (dense.queries, low_rank), (popularity.queries, cold_start):
            queries[np.asarray(stored, like=queries)] = np.asarray(own, like=queries)
