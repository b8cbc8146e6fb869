"""The list model's share of a model file.

Users' files depend on the stored names, so they never change. Rename a field on the left only.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.io.archive import Archive
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.item_item.older_files import StoredUsers, convert_items
from bsvd_dask.item_item.settings import ListOptions, Settings
from bsvd_dask.kernels.memory import LANES
from bsvd_dask.model.model import Model
from bsvd_dask.model.part import Stored
from bsvd_dask.model.records import from_json, has_shape, read_arrays, to_json

if TYPE_CHECKING:
    from bsvd_dask.item_item.part import ListModel

# All its numbers are in this one object of header.json.
_KEY = "lists"
_LISTS = {"n_changes": "changes"}
_N_NEIGHBORS = "neighbors"  # Files that lack it have the number among their options.
_CONFIDENCE = {
    "events": "events",
    "mean": "mean",
    "scale": "scale",
    "now": "now",
    "half_life": "half_life",
}
_SETTINGS = {
    "spectrum": "spectrum",
    "sparse": "sparse",
    "popularity": "popularity",
    "trend": "trend",
    "trend_half_life": "trend_half_life",
    "fallback": "fallback",
    "user_power": "user_power",
    "item_power": "item_power",
    "cold_start": "cold_start",
    "rating_weight": "rating_weight",
}
_OPTIONS = {
    "rank": "asked_rank",
    "n_neighbors": "asked_neighbors",
    "half_life": "asked_half_life",
    "seed": "seed",
}
_ARRAYS = {
    "vectors": "lists_vectors",
    "eigenvalues": "lists_eigenvalues",
    "counts": "lists_counts",
    "likes": "lists_likes",
    "trend": "lists_trend",
}
_NEIGHBORS = {
    "indptr": "lists_neighbors_indptr",
    "indices": "lists_neighbors_indices",
    "data": "lists_neighbors_data",
}

# Version 2 had these in place of the list model. Its users' rows are saved again as they were.
_VERSION_2_EIGENVALUES = "strengths"
_USER_ROWS, _ITEM_ROWS = VERSION_2_ARRAYS = "user_picks", "item_picks"


def write_lists(lists: "ListModel") -> Stored:
    """Return what the file holds of `lists`."""
    header = to_json(lists, _LISTS) | to_json(lists.confidence, _CONFIDENCE)
    header[_N_NEIGHBORS] = lists.n_neighbors
    header |= to_json(lists.settings, _SETTINGS) | to_json(lists.options, _OPTIONS)
    arrays = to_json(lists, _ARRAYS) | to_json(lists.neighbors, _NEIGHBORS)
    if lists.stored_users is not None:
        arrays[_USER_ROWS] = lists.stored_users.rows
    return Stored({_KEY: header}, arrays)


def _validate(fields: dict[str, Any], n_items: int) -> None:
    rank = len(fields["eigenvalues"])
    if not (
        rank
        and rank % LANES == 0
        and has_shape(fields["vectors"], n_items, (rank,))
        and all(
            has_shape(fields[n], n_items, ()) for n in ("counts", "likes", "trend", "neighbors")
        )
        and all(fields[name].dtype == np.float32 for name in _ARRAYS)
        and fields["neighbors"].indices.max(initial=0) < n_items
    ):
        raise ValueError("the arrays of its lists have the wrong shape")


def read_lists(archive: Archive, model: Model) -> dict[str, Any] | None:
    """Return the fields of `ListModel` from a file of any version, or None if it has none."""
    header = archive.header
    if stored := header.get(_KEY):
        fields = read_arrays(archive, _ARRAYS) | from_json(stored, _LISTS)
        fields["neighbors"] = CSR(**read_arrays(archive, _NEIGHBORS))
        fields["confidence"] = Confidence(**from_json(stored, _CONFIDENCE))
        if (log := model.events) is not None:
            fields["confidence"] = fields["confidence"]._replace(
                types=log.types, positions=log.positions
            )
        fields["settings"] = Settings(**from_json(stored, _SETTINGS))
        fields["options"] = ListOptions(**from_json(stored, _OPTIONS))
        fields["n_neighbors"] = int(stored.get(_N_NEIGHBORS, fields["options"].n_neighbors or 0))
    elif eigenvalues := header.get(_VERSION_2_EIGENVALUES):
        confidence = Confidence(False, header["mean"], header["scale"])
        item_rows = archive.array(_ITEM_ROWS)
        fields = convert_items(item_rows, eigenvalues, model.items.counts, confidence)
    elif _USER_ROWS in archive.names():
        raise ValueError("it has only some of its ranking vectors")
    else:
        return None
    _validate(fields, model.shape[1])
    if _USER_ROWS in archive.names():
        rows, rank = archive.array(_USER_ROWS), len(fields["eigenvalues"])
        fields["stored_users"] = StoredUsers.checked(rows, model.shape[0], rank)
    return fields
