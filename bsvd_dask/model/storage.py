"""Saving and loading a model. Each part writes and reads its own share of the file."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.event_types import EventTypes
from bsvd_dask.errors import InputError
from bsvd_dask.io.archive import Archive, Json, open_archive, write_archive
from bsvd_dask.io.ids import TEXT, Ids
from bsvd_dask.io.location import Target
from bsvd_dask.io.options import Reading
from bsvd_dask.model import file_names as names
from bsvd_dask.model.drift import Drift
from bsvd_dask.model.epochs import EpochReport
from bsvd_dask.model.marks import Marks
from bsvd_dask.model.model import EventLog, Forgotten, Model, Side
from bsvd_dask.model.part import PARTS, registered_parts
from bsvd_dask.model.records import from_json, has_shape, name_arrays, read_arrays, to_json


class SavedModel(NamedTuple):
    """All that a model file holds."""

    model: Model
    parameters: dict[str, Json]  # of the estimator
    epochs: tuple[EpochReport, ...]


def _id_arrays(ids: Ids) -> dict[str, np.ndarray]:
    """Integer ids as they are; text ids as their UTF-8 bytes and the offset of each."""
    if ids.values.type != TEXT:
        return {"integers": ids.values.to_numpy()}
    _, offset_buffer, text = ids.values.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[ids.values.offset :][: len(ids) + 1]
    return {
        "text": np.frombuffer(text, np.uint8)[offsets[0] : offsets[-1]],
        "offsets": offsets - offsets[0],
    }


def _event_log_header(log: EventLog) -> dict[str, Json]:
    """The types' weights are stored with the reading."""
    return to_json(log, names.EVENT_LOG) | {names.COUNT_UNIT: log.types.unit}


def save_model(path: Target, saved: SavedModel) -> str:
    """Write a model file atomically, and return its checksum."""
    model = saved.model
    header: dict[str, Json] = {
        names.METHOD: model.method,
        names.READING_KEY: model.reading and to_json(model.reading, names.READING),
        names.DRIFT_KEY: to_json(model.drift, names.DRIFT),
        names.EVENTS_KEY: model.events and _event_log_header(model.events),
    }
    arrays: dict[str, np.ndarray] = {}
    for prefix, side in zip(names.SIDES, model.sides, strict=True):
        header[f"{prefix}_{names.NUMERIC_IDS}"] = side.ids.numeric
        arrays |= name_arrays(_id_arrays(side.ids), names.IDS, f"{prefix}_")
        arrays |= name_arrays(side.arrays, names.SIDE, f"{prefix}_")
    if (marks := model.marks) is not None:
        arrays |= name_arrays({"pairs": marks.pairs}, names.MARKS)
        for prefix, ids in zip(names.SIDES, marks.ids, strict=True):
            arrays |= name_arrays(_id_arrays(ids), names.IDS, f"{names.MARKS_PREFIX}{prefix}_")
    if model.forgotten is not None:
        header[names.FORGOTTEN_SALT], arrays[names.FORGOTTEN_HASHES] = model.forgotten
    in_place = [kind.placeholder(model) for kind in PARTS.values() if kind not in model]
    for stored in [part.stored() for part in model.parts] + in_place:
        header |= stored.header
        arrays |= stored.arrays
    header[names.TRAINING] = {
        names.PARAMETERS: saved.parameters,
        names.EPOCHS: [to_json(report, names.EPOCH_REPORT) for report in saved.epochs],
    }
    return write_archive(path, names.KIND, names.VERSION, header, list(arrays.items()))


def _read_ids(archive: Archive, prefix: str) -> Ids:
    arrays = read_arrays(archive, names.IDS, f"{prefix}_")
    numeric = archive.header[f"{prefix.removeprefix(names.MARKS_PREFIX)}_{names.NUMERIC_IDS}"]
    if "integers" in arrays:
        return Ids(pa.array(arrays["integers"], pa.int64()), numeric)
    buffers = [None, pa.py_buffer(arrays["offsets"]), pa.py_buffer(arrays["text"])]
    values = pa.Array.from_buffers(TEXT, len(arrays["offsets"]) - 1, buffers)
    values.validate(full=True)
    return Ids(values, numeric)


def _read_sides(archive: Archive) -> tuple[Side, Side]:
    """Read both sides. The kernels check no bounds, so arrays that do not fit are refused."""
    users, items = sides = [
        Side(_read_ids(archive, prefix), **read_arrays(archive, names.SIDE, f"{prefix}_"))
        for prefix in names.SIDES
    ]
    for prefix, side in zip(names.SIDES, sides, strict=True):
        for name, array in side.arrays.items():
            if not has_shape(array, len(side.ids), ()):
                raise ValueError(f"the {prefix}s' {name} have the wrong shape")
    for pairs in users.arrays.values():
        if isinstance(pairs, CSR) and pairs.indices.max(initial=0) >= len(items.ids):
            raise ValueError("a rating is of an item that it lacks")
    if (recent := users.recent_events) is not None and (
        users.rated is None or recent.times is None
    ):
        raise ValueError("its recent events lack their totals or their times")
    return users, items


def _read_marks(archive: Archive, model: Model) -> Marks | None:
    if has_own_ids := read_arrays(archive, names.MARKS):
        users, items = (_read_ids(archive, names.MARKS_PREFIX + side) for side in names.SIDES)
    else:
        users, items = model.users.ids, model.items.ids
    if (pairs := (has_own_ids or read_arrays(archive, names.MARKS_BY_ROW)).get("pairs")) is None:
        return None
    if not has_shape(pairs, len(users), ()) or pairs.indices.max(initial=0) >= len(items):
        raise ValueError("a mark is of an id that it lacks")
    if has_own_ids:
        return Marks(users, items, pairs)
    return Marks.of((users, items), pairs.rows, pairs.indices)


def _read_event_log(stored: dict[str, Json], reading: Reading | None) -> EventLog:
    before_format_4 = {names.EVENT_LOG["folded"]: ()}
    types = EventTypes.of(reading, stored.get(names.COUNT_UNIT))
    return EventLog(**from_json(before_format_4 | stored, names.EVENT_LOG), types=types)


def _read_reading(stored: dict[str, Json]) -> Reading:
    fields = from_json(stored, {f: name for f, name in names.READING.items() if name in stored})
    if "event_weights" not in fields:  # before format 4, all rows counted alike
        fields["columns"] = fields["columns"] | {"event": False}
    fields["event_weights"] = tuple(map(tuple, fields.get("event_weights", ())))
    return Reading(**fields)


def read_epochs(archive: Archive) -> tuple[EpochReport, ...]:
    """Return the report of each epoch of the model's fit."""
    stored = archive.header[names.TRAINING][names.EPOCHS]
    return tuple(EpochReport(**from_json(each, names.EPOCH_REPORT)) for each in stored)


def _check_registered(archive: Archive, path: Target) -> None:
    for key in archive.header:
        if (name := key.removeprefix(names.PART_PREFIX)) != key and name not in PARTS:
            raise InputError(
                f"{path} has the part {name!r}, which is not registered. Import the module that "
                "registers it."
            )


def load_model(path: Target, *, mapped: bool = False) -> SavedModel:
    """Read a model file of any released version. If `mapped`, its arrays stay in the file."""
    with open_archive(path, names.KIND, names.VERSION, mapped=mapped) as archive:
        _check_registered(archive, path)
        with archive.damage_explained():
            header = archive.header
            parameters = header[names.TRAINING][names.PARAMETERS]
            reading, events = header.get(names.READING_KEY), header.get(names.EVENTS_KEY)
            reading = reading and _read_reading(reading)
            drift, salt = header.get(names.DRIFT_KEY), header.get(names.FORGOTTEN_SALT)
            model = Model(
                *_read_sides(archive),
                method=header.get(names.METHOD) or parameters[names.METHOD],
                events=events and _read_event_log(events, reading),
                reading=reading,
                drift=Drift(**from_json(drift, names.DRIFT)) if drift else Drift(),
                forgotten=salt and Forgotten(salt, archive.array(names.FORGOTTEN_HASHES)),
            )
            model = model.with_marks(_read_marks(archive, model))
            for kind in registered_parts():
                if (part := kind.read(archive, model)) is not None:
                    model = model.with_part(part)
            if not model.parts:
                raise ValueError("it has nothing that was learnt")
            return SavedModel(model, parameters, read_epochs(archive))
