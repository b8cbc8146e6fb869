"""The model file. docs/model-file.md describes the format."""

from typing import Any

import numpy as np
import pyarrow as pa

from bsvd_dask.model.archive import read_archive, write_archive
from bsvd_dask.model.model import Model, Rows
from bsvd_dask.ratings.ids import TEXT, Ids

_KIND, _VERSION = "model", 1
_PER_ROW = ("factors", "bias", "baseline_bias", "counts")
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


def _unpack_ids(side: str, arrays: dict[str, np.ndarray], numeric: bool) -> Ids:
    if f"{side}_ids" in arrays:
        return Ids(pa.array(arrays[f"{side}_ids"], pa.int64()), numeric)
    edges, text = arrays[f"{side}_id_offsets"], arrays[f"{side}_id_text"]
    values = pa.Array.from_buffers(TEXT, len(edges) - 1, [None, *map(pa.py_buffer, (edges, text))])
    values.validate(full=True)
    return Ids(values, numeric)


def save_model(path: Any, model: Model, notes: dict[str, Any]) -> None:
    """Write `model`, and `notes` about its training that JSON can hold."""
    arrays: dict[str, np.ndarray] = {}
    header = {
        "offset": model.offset,
        "mean": model.mean,
        "scale": model.scale,
        "bounds": model.bounds,
    }
    for side, rows in zip(_SIDES, (model.users, model.items), strict=True):
        header[f"{side}_ids_are_numbers"] = rows.ids.numeric
        arrays |= _pack_ids(side, rows.ids)
        arrays |= {f"{side}_{name}": getattr(rows, name) for name in _PER_ROW}
    write_archive(path, _KIND, _VERSION, header | {"training": notes}, arrays)


def _rows(side: str, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Rows:
    ids = _unpack_ids(side, arrays, header[f"{side}_ids_are_numbers"])
    per_row = [arrays[f"{side}_{name}"] for name in _PER_ROW]
    # The kernels do not check bounds.
    shapes = [(len(ids), arrays["user_factors"].shape[-1])] + [(len(ids),)] * 3
    if [array.shape for array in per_row] != shapes:
        raise ValueError(f"the {side} arrays differ in size")
    return Rows(ids, *per_row)


def load_model(path: Any) -> tuple[Model, dict[str, Any]]:
    """A saved model and its notes."""
    header, arrays = read_archive(path, _KIND, _VERSION)
    try:
        users, items = (_rows(side, header, arrays) for side in _SIDES)
        low, high = header["bounds"]
        model = Model(users, items, header["offset"], header["mean"], header["scale"], (low, high))
        return model, header["training"]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is a damaged model ({error}). Restore it from a copy.") from error
