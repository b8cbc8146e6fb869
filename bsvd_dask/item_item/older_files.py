"""The top-N vectors of model files of version 2, as a `ListModel`.

Version 2 stored a PureSVD model of rank 64. An item's row is y = n_i^0.25 V. A user's row is their
projection x, then a gain, then the cold-start weight t. With the eigenvalues e::

    list score = gain x . (y e^0.4) + 1.25 t z

That is the dense part of today's score under other settings. So the file's users keep their exact
lists for as long as their rows stay, and anyone else is scored from their history.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.item_item.part import ListModel, Settings
from bsvd_dask.kernels.memory import aligned_columns

VERSION_2_RANK = 64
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


def lists_from_version_2(
    item_rows: np.ndarray, eigenvalues: Sequence[float], counts: np.ndarray, confidence: Confidence
) -> ListModel:
    """Convert the items' stored rows. `counts` has each item's number of ratings."""
    counts = counts.astype(np.float32)
    if item_rows.shape != (len(counts), VERSION_2_RANK):
        raise ValueError("the items' ranking vectors have the wrong shape")
    return ListModel(
        vectors=aligned_columns(item_rows / np.maximum(counts, 1)[:, None] ** _SETTINGS.popularity),
        eigenvalues=np.array(eigenvalues, np.float32),
        neighbors=CSR.empty(len(counts)),
        counts=counts,
        likes=counts,
        trend=np.ones(len(counts), np.float32),
        confidence=confidence,
        settings=_SETTINGS,
        n_changes=_ALWAYS_STALE,
    )


class StoredQueries(NamedTuple):
    """The queries of the two dense terms of `ListModel.personal_terms`."""

    dense: np.ndarray
    popularity: np.ndarray


def stored_queries(lists: ListModel, user_rows: np.ndarray) -> StoredQueries:
    """Convert some users' rows of `Side.svd_vectors` to their query vectors."""
    projections, gain, cold_start = np.split(
        user_rows, [VERSION_2_RANK, VERSION_2_RANK + 1], axis=1
    )
    dense = projections * gain * lists.eigenvalues ** np.float32(_SETTINGS.spectrum)
    return StoredQueries(dense, cold_start[:, 0] * _SETTINGS.cold_start)
