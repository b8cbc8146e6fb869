"""The list model's share of a model file.

Users' files depend on the stored names, so they never change. Rename a field on the left only.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.io.archive import Archive
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.item_item.older_files import StoredUsers, convert_items, convert_settings
from bsvd_dask.item_item.settings import ListFitOptions, Settings
from bsvd_dask.item_item.weights import N_POPULARITIES, Task, Weights
from bsvd_dask.kernels.memory import LANES
from bsvd_dask.model.file_names import MATRIX, TASK
from bsvd_dask.model.model import Model
from bsvd_dask.model.part import Stored
from bsvd_dask.model.records import from_json, has_shape, name_arrays, read_arrays, to_json

if TYPE_CHECKING:
    from bsvd_dask.item_item.part import ListModel

# All its numbers are in this one object of header.json.
_KEY = "lists"
_LISTS = {
    "n_changes": "changes",
    "trend_half_life": "trend_half_life",
    "fitted_until": "fitted_until",
}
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
    "user_power": "user_power",
    "item_power": "item_power",
    "dislike_discount": "dislike_discount",
}
_WEIGHTS_KEY = "weights"  # a list of objects, each with the keys of TASK and of _WEIGHTS
_WEIGHTS = {
    "personal": "personal",
    "popular": "popular",
    "rating": "rating",
    "exponents": "exponents",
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
    "trends": "lists_trends",
    "repeat_rates": "lists_repeat_rates",
}
_MATRICES = {"neighbors": "lists_neighbors_", "transitions": "lists_transitions_"}  # prefixes

_NOT_IN_VERSION_3 = {"dislike_discount": 0, "fitted_until": None}
_VERSION_3_TREND = "lists_trend"
# Version 2 had these in place of the list model. Its users' rows are saved again as they were.
_VERSION_2_EIGENVALUES = "strengths"
_USER_ROWS, _ITEM_ROWS = VERSION_2_ARRAYS = "user_picks", "item_picks"


def write_lists(lists: "ListModel") -> Stored:
    """Return what the file holds of `lists`."""
    header = to_json(lists, _LISTS) | to_json(lists.confidence, _CONFIDENCE)
    header[_N_NEIGHBORS] = lists.n_neighbors
    header |= to_json(lists.settings, _SETTINGS) | to_json(lists.options, _OPTIONS)
    header[_WEIGHTS_KEY] = [
        to_json(task, TASK) | {k: v.tolist() for k, v in to_json(weights, _WEIGHTS).items()}
        for task, weights in lists.weights.items()
    ]
    arrays = to_json(lists, _ARRAYS)
    for field, prefix in _MATRICES.items():
        arrays |= name_arrays(vars(getattr(lists, field)), MATRIX, prefix)
    if lists.stored_users is not None:
        arrays[_USER_ROWS] = lists.stored_users.rows
    return Stored({_KEY: header}, arrays)


def _read_weights(stored: dict[str, Any]) -> tuple[Task, Weights]:
    arrays = {field: np.array(v, np.float32) for field, v in from_json(stored, _WEIGHTS).items()}
    return Task(**from_json(stored, TASK)), Weights(**arrays)


def _validate(fields: dict[str, Any], n_items: int) -> None:
    rank, shapes = len(fields["eigenvalues"]), list(map(np.shape, Weights.zeros()))
    if not (
        rank
        and rank % LANES == 0
        and has_shape(fields["vectors"], n_items, (rank,))
        and all(
            has_shape(fields[name], n_items, ())
            for name in ("counts", "likes", "repeat_rates", *_MATRICES)
        )
        and any(has_shape(fields["trends"], n_items, (n,)) for n in range(N_POPULARITIES))
        and all(fields[name].dtype == np.float32 for name in _ARRAYS)
        and all(fields[name].indices.max(initial=0) < n_items for name in _MATRICES)
        and Task() in fields["weights"]
        and all(list(map(np.shape, each)) == shapes for each in fields["weights"].values())
    ):
        raise ValueError("the arrays of its lists have the wrong shape")


def read_lists(archive: Archive, model: Model) -> dict[str, Any] | None:
    """Return the fields of `ListModel` from a file of any version, or None if it has none."""
    header = archive.header
    if stored := header.get(_KEY):
        stored = _NOT_IN_VERSION_3 | stored
        fields = read_arrays(archive, _ARRAYS) | from_json(stored, _LISTS)
        for field, prefix in _MATRICES.items():
            if arrays := read_arrays(archive, MATRIX, prefix):
                fields[field] = CSR(**arrays)
        if _WEIGHTS_KEY in stored:
            fields["weights"] = dict(map(_read_weights, stored[_WEIGHTS_KEY]))
        else:
            fields |= convert_settings(stored, archive.array(_VERSION_3_TREND))
        fields["confidence"] = Confidence(**from_json(stored, _CONFIDENCE))
        if (log := model.events) is not None:
            fields["confidence"] = fields["confidence"]._replace(
                types=log.types, positions=log.positions
            )
        fields["settings"] = Settings(**from_json(stored, _SETTINGS))
        fields["options"] = ListFitOptions(**from_json(stored, _OPTIONS))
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
