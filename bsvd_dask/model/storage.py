"""Saving and loading a model. file_names.py has the names that the file uses."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bsvd_dask.data.csr import CSR
from bsvd_dask.factors.prior import FactorPrior
from bsvd_dask.factors.time_bias import TimeBinning
from bsvd_dask.features.storage import (
    features_arrays,
    features_header,
    read_side_features,
    validate_features,
)
from bsvd_dask.io.archive import Archive, Json, open_archive, write_archive
from bsvd_dask.io.ids import TEXT, Ids
from bsvd_dask.io.location import Target
from bsvd_dask.io.options import Reading
from bsvd_dask.item_item.older_files import VERSION_2_RANK
from bsvd_dask.item_item.storage import lists_arrays, lists_header, read_lists
from bsvd_dask.model import file_names as names
from bsvd_dask.model.drift import Drift
from bsvd_dask.model.epochs import EpochReport, best_epoch
from bsvd_dask.model.model import EventLog, Model, RidgePenalty, Side
from bsvd_dask.model.records import from_json, has_shape, to_json


class SavedModel(NamedTuple):
    """All that a model file holds."""

    model: Model
    parameters: dict[str, Json]  # of the estimator
    epochs: tuple[EpochReport, ...]


def _id_arrays(ids: Ids) -> dict[str, np.ndarray]:
    """Integer ids as they are; text ids as their UTF-8 bytes and the offset of each."""
    if ids.values.type != TEXT:
        return {names.INTEGER_IDS: ids.values.to_numpy()}
    _, offset_buffer, text = ids.values.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[ids.values.offset :][: len(ids) + 1]
    return {
        names.ID_TEXT: np.frombuffer(text, np.uint8)[offsets[0] : offsets[-1]],
        names.ID_OFFSETS: offsets - offsets[0],
    }


def _side_arrays(side: Side) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each of a side's arrays with its stored name, less the side's prefix."""
    yield from _id_arrays(side.ids).items()
    for field, array in side.arrays.items():
        if not isinstance(array, CSR):
            yield names.ARRAYS[field], array
            continue
        for stored, part in to_json(array, names.CSR_ARRAYS).items():
            if part is not None:
                yield f"{names.MATRICES[field]}_{stored}", part
    yield from side.solver_arrays.items()


def save_model(path: Target, saved: SavedModel) -> str:
    """Write a model file atomically, and return its checksum."""
    model = saved.model
    header = to_json(model, names.MODEL | names.OPTIONAL_MODEL)
    header[names.METHOD] = model.method
    header[names.READING_KEY] = model.reading and to_json(model.reading, names.READING)
    binning = model.time_binning
    header[names.TIME_BINNING_KEY] = binning and to_json(binning, names.TIME_BINNING)
    header[names.DRIFT_KEY] = to_json(model.drift, names.DRIFT)
    arrays: list[tuple[str, np.ndarray]] = []
    header[names.EVENTS_KEY] = model.events and to_json(model.events, names.EVENT_LOG)
    if model.lists is not None:
        header[names.LISTS_KEY] = lists_header(model.lists)
        arrays += lists_arrays(model.lists)
    if model.stored_prior is not None:
        arrays += to_json(model.stored_prior, names.FACTOR_PRIOR).items()
    for prefix, side, penalty in zip(names.SIDES, model.sides, model.penalties, strict=True):
        header[f"{prefix}_{names.NUMERIC_IDS}"] = side.ids.numeric
        header[f"{prefix}_{names.PENALTY_KEY}"] = to_json(penalty, names.PENALTY)
        arrays += [(f"{prefix}_{name}", array) for name, array in _side_arrays(side)]
        if side.features is not None:
            header[f"{prefix}_{names.FEATURES_KEY}"] = features_header(side.features)
            arrays += features_arrays(side.features, prefix)
    header[names.TRAINING] = {
        names.PARAMETERS: saved.parameters,
        names.EPOCHS: [to_json(report, names.EPOCH_REPORT) for report in saved.epochs],
    }
    return write_archive(path, names.KIND, names.VERSION, header, arrays)


def _pop_ids(arrays: dict[str, np.ndarray], numeric: bool) -> Ids:
    if names.INTEGER_IDS in arrays:
        return Ids(pa.array(arrays.pop(names.INTEGER_IDS), pa.int64()), numeric)
    offsets, text = arrays.pop(names.ID_OFFSETS), arrays.pop(names.ID_TEXT)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
    values = pa.Array.from_buffers(TEXT, len(offsets) - 1, buffers)
    values.validate(full=True)
    return Ids(values, numeric)


def _pop_fields(
    arrays: dict[str, np.ndarray], stored_names: Mapping[str, str], prefix: str = ""
) -> dict[str, Json]:
    """Remove those of `stored_names` that are in `arrays`, and return them by field name."""
    return {
        field: arrays.pop(prefix + stored)
        for field, stored in stored_names.items()
        if prefix + stored in arrays
    }


def _read_side(archive: Archive, prefix: str) -> Side:
    arrays = {
        name.removeprefix(f"{prefix}_"): archive.array(name)
        for name in archive.names()
        if name.startswith(f"{prefix}_") and name != names.VERSION_2_ITEM_VECTORS
    }
    ids = _pop_ids(arrays, archive.header[f"{prefix}_{names.NUMERIC_IDS}"])
    fields = _pop_fields(arrays, names.ARRAYS)
    for field, stored in names.MATRICES.items():
        if parts := _pop_fields(arrays, names.CSR_ARRAYS, f"{stored}_"):
            fields[field] = CSR(**parts)
    return Side(ids, **fields, features=read_side_features(archive, prefix), solver_arrays=arrays)


def _read_penalty(header: Mapping[str, Json], prefix: str, side: Side) -> RidgePenalty:
    stored = header.get(f"{prefix}_{names.PENALTY_KEY}")
    if stored is None:  # version 1, whose models take in new ratings with the default penalty
        return RidgePenalty(has_bias=bool(side.bias.any()))
    return RidgePenalty(**from_json(stored, names.PENALTY))


def _read_prior(archive: Archive, n_factors: int) -> FactorPrior | None:
    if names.FACTOR_PRIOR["basis"] not in archive.names():
        return None
    prior = FactorPrior(**{field: archive.array(n) for field, n in names.FACTOR_PRIOR.items()})
    if [part.shape for part in prior] != [(n_factors,) * 2, (2, n_factors), (2, n_factors), (1,)]:
        raise ValueError("its prior has the wrong shape")
    return prior


def _validate(model: Model) -> None:
    """Refuse arrays that do not fit together, since the kernels check no bounds."""
    for prefix, side in zip(names.SIDES, model.sides, strict=True):
        entry_shapes = {
            "factors": (model.n_factors,),
            "time_bins": (4,),
            "svd_vectors": (VERSION_2_RANK + 2,),
            "period_bias": getattr(side.period_bias, "shape", ())[1:],
        }
        entry_shapes |= {name: array.shape[1:] for name, array in side.solver_arrays.items()}
        for name, array in {**side.arrays, **side.solver_arrays}.items():
            if not has_shape(array, len(side.ids), entry_shapes.get(name, ())):
                raise ValueError(f"the {prefix}s' {name} have the wrong shape")
    time_parts = model.time_binning, model.users.time_bins, model.items.period_bias
    if len({part is None for part in time_parts}) > 1:
        raise ValueError("it has only some of its time biases")
    rank = 0 if model.lists is None else len(model.lists.eigenvalues)
    if (model.users.svd_vectors is not None and rank != VERSION_2_RANK) or (
        model.events and not rank
    ):
        raise ValueError("it has only some of its ranking vectors")
    for side in model.sides:
        if side.features is not None:
            validate_features(side.features, len(side.ids), model.n_factors, rank)
    for pairs in (model.users.rated, model.users.withheld):
        if pairs is not None and pairs.indices.max(initial=0) >= model.shape[1]:
            raise ValueError("a rating is of an item that it lacks")


def load_model(path: Target, *, mapped: bool = False) -> SavedModel:
    """Read a model file of any released version. If `mapped`, its arrays stay in the file."""
    with (
        open_archive(path, names.KIND, names.VERSION, mapped=mapped) as archive,
        archive.damage_explained(),
    ):
        header = archive.header
        training = header[names.TRAINING]
        parameters = training[names.PARAMETERS]
        users, items = (_read_side(archive, prefix) for prefix in names.SIDES)
        optional = {field: key for field, key in names.OPTIONAL_MODEL.items() if header.get(key)}
        reading = header.get(names.READING_KEY)
        binning = header.get(names.TIME_BINNING_KEY)
        events = header.get(names.EVENTS_KEY)
        drift = header.get(names.DRIFT_KEY)
        epochs = [EpochReport(**from_json(e, names.EPOCH_REPORT)) for e in training[names.EPOCHS]]
        model = Model(
            users,
            items,
            method=header.get(names.METHOD) or parameters[names.METHOD],
            penalties=(
                _read_penalty(header, names.SIDES[0], users),
                _read_penalty(header, names.SIDES[1], items),
            ),
            reading=reading and Reading(**from_json(reading, names.READING)),
            time_binning=binning and TimeBinning(**from_json(binning, names.TIME_BINNING)),
            train_rmse=best_epoch(epochs).train_rmse if epochs else 0.0,
            lists=read_lists(archive, items.counts),
            events=events and EventLog(**from_json(events, names.EVENT_LOG)),
            stored_prior=_read_prior(archive, users.factors.shape[1]),
            drift=Drift(**from_json(drift, names.DRIFT)) if drift else Drift(),
            **from_json(header, names.MODEL | optional),
        )
        _validate(model)
        return SavedModel(model, parameters, tuple(epochs))
