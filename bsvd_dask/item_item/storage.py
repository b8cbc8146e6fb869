"""The top-N model's part of a model file. file_names.py has the names."""

from collections.abc import Iterator, Mapping

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.io.archive import Archive, Json
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.item_item.older_files import lists_from_version_2
from bsvd_dask.item_item.part import ListModel, ListOptions, Settings
from bsvd_dask.kernels.memory import LANES
from bsvd_dask.model import file_names as names
from bsvd_dask.model.records import from_json, has_shape, to_json


def lists_header(lists: ListModel) -> dict[str, Json]:
    """Return the model's numbers, for header.json."""
    header = to_json(lists, names.LISTS) | to_json(lists.confidence, names.CONFIDENCE)
    header |= to_json(lists.settings, names.LIST_SETTINGS)
    return header | to_json(lists.options, names.LIST_OPTIONS)


def lists_arrays(lists: ListModel) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each of the model's arrays with its stored name."""
    yield from to_json(lists, names.LIST_ARRAYS).items()
    yield from to_json(lists.neighbors, names.NEIGHBOR_ARRAYS).items()


def _arrays(archive: Archive, stored_names: Mapping[str, str]) -> dict[str, Json]:
    return {field: archive.array(stored) for field, stored in stored_names.items()}


def _validate(lists: ListModel, n_items: int) -> None:
    """Refuse arrays that do not fit together, since the kernels check no bounds."""
    rank = len(lists.eigenvalues)
    per_item = lists.counts, lists.likes, lists.trend, lists.neighbors
    if not (
        rank % LANES == 0
        and has_shape(lists.vectors, n_items, (rank,))
        and all(has_shape(array, n_items, ()) for array in per_item)
        and all(getattr(lists, field).dtype == np.float32 for field in names.LIST_ARRAYS)
        and lists.neighbors.indices.max(initial=0) < n_items
    ):
        raise ValueError("the arrays of its lists have the wrong shape")


def read_lists(archive: Archive, item_counts: np.ndarray) -> ListModel | None:
    """Return the top-N model of a file of any version, or None if it has none."""
    header = archive.header
    if stored := header.get(names.LISTS_KEY):
        lists = ListModel(
            neighbors=CSR(**_arrays(archive, names.NEIGHBOR_ARRAYS)),
            confidence=Confidence(**from_json(stored, names.CONFIDENCE)),
            settings=Settings(**from_json(stored, names.LIST_SETTINGS)),
            options=ListOptions(**from_json(stored, names.LIST_OPTIONS)),
            **_arrays(archive, names.LIST_ARRAYS),
            **from_json(stored, names.LISTS),
        )
    elif eigenvalues := header.get(names.VERSION_2_EIGENVALUES):
        confidence = Confidence(False, header[names.MODEL["mean"]], header[names.MODEL["scale"]])
        vectors = archive.array(names.VERSION_2_ITEM_VECTORS)
        lists = lists_from_version_2(vectors, eigenvalues, item_counts, confidence)
    else:
        return None
    _validate(lists, len(item_counts))
    return lists
