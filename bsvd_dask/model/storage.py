"""The model file. docs/model-file.md describes the format."""

from typing import Any

import numpy as np
import pyarrow as pa

from bsvd_dask.model.archive import Archive, open_archive, write_archive
from bsvd_dask.model.model import Model, Rows
from bsvd_dask.ratings.ids import TEXT, Ids

_KIND, _VERSION = "model", 1
_PER_ROW = ("factors", "bias", "baseline_bias", "counts")
_NUMBERS = ("offset", "mean", "scale", "bounds", "centred", "most_product")
_SIDES = ("user", "item")


def _pack_ids(side: str, ids: Ids) -> dict[str, np.ndarray]:
    if ids.values.type != TEXT:
        return {f"{side}_ids": ids.values.to_numpy()}
    _, offsets, text = ids.values.buffers()
    edges = np.frombuffer(offsets, np.int64)[ids.values.offset :][: len(ids) + 1]
    return {
        f"{side}_id_text": np.frombuffer(text, np.uint8)[edges[0] : edges[-1]],
        f"{side}_id_offsets": edges - edges[0],
    }


def _unpack_ids(side: str, archive: Archive, numeric: bool) -> Ids:
    if f"{side}_ids" in archive:
        return Ids(pa.array(archive.array(f"{side}_ids"), pa.int64()), numeric)
    edges, text = archive.array(f"{side}_id_offsets"), archive.array(f"{side}_id_text")
    values = pa.Array.from_buffers(TEXT, len(edges) - 1, [None, *map(pa.py_buffer, (edges, text))])
    values.validate(full=True)
    return Ids(values, numeric)


def save_model(path: Any, model: Model, notes: dict[str, Any]) -> None:
    """Write `model`, and `notes` about its training that JSON can hold."""
    arrays: dict[str, np.ndarray] = {}
    header = {name: getattr(model, name) for name in _NUMBERS}
    for side, rows in zip(_SIDES, (model.users, model.items), strict=True):
        header[f"{side}_ids_are_numbers"] = rows.ids.numeric
        arrays |= _pack_ids(side, rows.ids)
        arrays |= {f"{side}_{name}": getattr(rows, name) for name in _PER_ROW}
    write_archive(path, _KIND, _VERSION, header | {"training": notes}, arrays.items())


def _rows(side: str, archive: Archive) -> Rows:
    ids = _unpack_ids(side, archive, archive.header[f"{side}_ids_are_numbers"])
    factors, *others = (archive.array(f"{side}_{name}") for name in _PER_ROW)
    if factors.shape[:-1] != (len(ids),) or any(array.shape != (len(ids),) for array in others):
        raise ValueError(f"the {side} arrays differ in length")  # the kernels check no bounds
    return Rows(ids, factors, *others)


def load_model(path: Any) -> tuple[Model, dict[str, Any]]:
    """A saved model and its notes."""
    with open_archive(path, _KIND, _VERSION) as archive, archive.damage_explained():
        header, (users, items) = archive.header, (_rows(side, archive) for side in _SIDES)
        if users.factors.shape[1] != items.factors.shape[1]:
            raise ValueError("the two sides differ in their number of factors")
        numbers: dict[str, Any] = {name: header[name] for name in _NUMBERS} | {
            "bounds": tuple(header["bounds"])
        }
        model = Model(users, items, **numbers)
        return model, header["training"]
