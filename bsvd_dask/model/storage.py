"""The model file. docs/model-file.md describes the format."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import numpy as np
import pyarrow as pa

from bsvd_dask.model.archive import Archive, open_archive, write_archive
from bsvd_dask.model.lists import Lists
from bsvd_dask.model.model import Model, Ridge, Rows
from bsvd_dask.model.picks import RANK
from bsvd_dask.model.timeline import Clock
from bsvd_dask.ratings.ids import TEXT, Ids

_KIND, _VERSION = "model", 2
_NUMBERS = ("offset", "mean", "scale", "bounds", "centred", "most_product")
_OPTIONAL = ("strengths", "fences")
_SIDES = ("user", "item")
_LIST_PARTS = [field.name for field in fields(Lists)]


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


def _arrays(model: Model) -> Iterator[tuple[str, np.ndarray]]:
    for side, rows in zip(_SIDES, model.sides, strict=True):
        yield from _pack_ids(side, rows.ids).items()
        for name, part in rows.parts.items():
            if isinstance(part, Lists):
                names = (f"{side}_{name}_{inner}" for inner in _LIST_PARTS)
                yield from zip(names, (part.edges, *part.columns), strict=False)
            else:
                yield f"{side}_{name}", part


def save_model(path: Any, model: Model, notes: dict[str, Any]) -> None:
    """Write `model`, and `notes` about its training that JSON can hold."""
    header = {name: getattr(model, name) for name in (*_NUMBERS, *_OPTIONAL)}
    header["clock"] = model.clock and model.clock._asdict()
    for side, rows, ridge in zip(_SIDES, model.sides, model.ridges, strict=True):
        header |= {f"{side}_ids_are_numbers": rows.ids.numeric, f"{side}_ridge": ridge._asdict()}
    write_archive(path, _KIND, _VERSION, header | {"training": notes}, _arrays(model))


def _rows(side: str, archive: Archive) -> Rows:
    parts: dict[str, Any] = {}
    for name in (field.name for field in fields(Rows)[1:]):
        if f"{side}_{name}" in archive:
            parts[name] = archive.array(f"{side}_{name}")
        elif inner := [n for n in _LIST_PARTS if f"{side}_{name}_{n}" in archive]:
            parts[name] = Lists(**{n: archive.array(f"{side}_{name}_{n}") for n in inner})
    return Rows(_unpack_ids(side, archive, archive.header[f"{side}_ids_are_numbers"]), **parts)


def _fits(part: Any, n_rows: int, shape: tuple[int, ...]) -> bool:
    if not isinstance(part, Lists):
        return bool(part.shape == (n_rows, *shape))
    size = part.edges[-1]
    return (
        (len(part), part.edges[0], part.values.shape[1:]) == (n_rows, 0, shape)
        and (part.others.dtype, part.values.dtype) == (np.uint32, np.float32)
        and all(len(column) == size for column in part.columns)
        and bool((part.counts >= 0).all())
    )


def _check(model: Model) -> None:
    """The kernels check no bounds."""
    k, rated = model.users.factors.shape[1], model.users.rated
    shapes: dict[str, Any] = {"factors": (k,), "weights": (k + 1,), "moments": (4,)}
    for axis, rows in enumerate(model.sides):
        shapes |= {
            "picks": (RANK + 2 * (1 - axis),),
            "periods": getattr(rows.periods, "shape", ())[1:],
        }
        for name, part in rows.parts.items():
            if not _fits(part, len(rows.ids), shapes.get(name, ())):
                raise ValueError(f"the {_SIDES[axis]}s' {name} have the wrong shape")
    ranked = {part is None for part in (model.strengths, model.users.picks, model.items.picks)}
    timed = {part is None for part in (model.clock, model.users.moments, model.items.periods)}
    if len(ranked) + len(timed) > 2:
        raise ValueError("it has only some of its ranking vectors or time terms")
    if rated is not None and rated.others.max(initial=0) >= model.shape[1]:
        raise ValueError("a rating is of an item that it lacks")


def load_model(path: Any) -> tuple[Model, dict[str, Any]]:
    """A saved model and its notes."""
    with open_archive(path, _KIND, _VERSION) as archive, archive.damage_explained():
        header, sides = archive.header, [_rows(side, archive) for side in _SIDES]
        numbers: dict[str, Any] = {name: header[name] for name in _NUMBERS}
        numbers["bounds"] = tuple(header["bounds"])
        # Version 1 has no ridges, so its models take in new ratings under the default's.
        numbers["ridges"] = tuple(
            Ridge(**header.get(f"{side}_ridge", {"has_bias": bool(rows.bias.any())}))
            for side, rows in zip(_SIDES, sides, strict=True)
        )
        numbers |= {name: tuple(header[name]) for name in _OPTIONAL if header.get(name)}
        if header.get("clock"):
            numbers["clock"] = Clock(**header["clock"])
        _check(model := Model(sides[0], sides[1], **numbers))
        return model, header["training"]
