"""The method "implicit": a model of events, which is the list model alone."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.event_log import Clock, repeated_events, within_window
from bsvd_dask.data.event_types import EventTypes
from bsvd_dask.data.grouping import ratings_by_batch
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.data.split import time_unit
from bsvd_dask.data.time_units import POSITIONS
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.gpu import DeviceRunner
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError, NoRatingsError
from bsvd_dask.factors.methods.registry import IMPLICIT
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.item_item.fit import fit_lists
from bsvd_dask.item_item.histories import partitions_for
from bsvd_dask.item_item.settings import ListFitOptions
from bsvd_dask.model.model import EventLog, Model, Side
from bsvd_dask.training.device_choice import DeviceChoice, Workload
from bsvd_dask.training.job import keeps_ratings
from bsvd_dask.training.self_test import check_gpu

_ONLY_FOR_RATINGS = ("n_epochs", "learning_rate", "regularization", "momentum", "tol")
_SAMPLE_SIZE = 2**17
_STRAY_SHARE = 0.001  # This share of the counts may be smaller than one full event.


def unused_parameters(parameters: Mapping[str, object]) -> list[str]:
    """Return the names of those set parameters of `BlockSVD` that mean nothing for events."""
    if parameters["ranking"] is False:
        raise InputError(
            "A model of events has only its lists, so ranking cannot be off. Leave it unset.",
            "ranking",
        )
    return [name for name in _ONLY_FOR_RATINGS if parameters[name] is not None]


def _time_unit(
    events: EncodedRatings, positions: bool, options: ListFitOptions, runner: Runner
) -> float | None:
    """Return the unit of the events' times for `to_seconds`, or None if they have no times."""
    if events.timed and not positions:
        return time_unit(events, runner)
    if isinstance(options.half_life, float):
        raise InputError(
            "half_life needs the events' times, and not only their order. Name a column of times "
            "with timestamp=.",
            "half_life",
            "timestamp",
        )
    return POSITIONS if events.timed else None


def _sample_values(events: CSR, entries: slice, types: EventTypes, names: list[str]) -> np.ndarray:
    # Only the entries of this are used, and not its `indptr`.
    sample = CSR.of(events.indptr, *(array[entries] for array in events.arrays))
    values: np.ndarray = sample.data[(sample.data > 0) & types.has(sample, names)]
    return values


def _values_of(events: UserMatrix, types: EventTypes, names: list[str]) -> np.ndarray:
    """Return a systematic sample of the positive values of the events of some types."""
    step = events.n_entries // _SAMPLE_SIZE + 1
    while True:
        samples = events.compute(_sample_values, types, names, each=events.every_nth(step))
        values = np.concatenate(samples)
        if step == 1 or 4 * len(values) >= _SAMPLE_SIZE:
            return values
        step = step * (len(values) + 1) // _SAMPLE_SIZE or 1  # These types are rare.


def _with_unit(types: EventTypes, events: UserMatrix, source: str) -> EventTypes:
    """Return `types` with the usual smallest value of the heaviest type that occurs as the unit."""
    if types.unit is not None:
        return types
    for weight in sorted({weight for _, weight in types.weights} or {1}, reverse=True):
        names = [name for name, own in types.weights if own == weight]
        if len(values := _values_of(events, types, names)):
            return types._replace(unit=float(np.quantile(values, _STRAY_SHARE, method="lower")))
    raise NoRatingsError(
        f"{source} has nothing to learn from: no event has a positive count and weight. Check "
        "the column of counts and the weights, or pass rating=False.",
        "rating",
        "rating=False",
    )


def train_on_events(
    events: Ratings,
    options: ListFitOptions,
    keep_ratings: bool | str,
    device: DeviceChoice,
    runner: Runner,
) -> Model:
    """Fit a model of `events`. They stay on a cluster's workers, unless they are kept."""

    def attempt(runner: DeviceRunner) -> Model:
        encoded = events.encoded(runner)
        (user_ids, item_ids), shape = encoded.ids, encoded.shape
        unit = _time_unit(encoded, events.positions, options, runner)
        partitions = partitions_for(shape, len(encoded), runner)
        types = events.event_types
        raw = ratings_by_batch(encoded, None, partitions, runner, unit=unit, events=types, raw=True)
        del encoded
        log = EventLog(unit, types=_with_unit(types, raw, events.origin.name))
        histories = raw.map(types.totals)
        keeps = keeps_ratings(keep_ratings, events, histories.n_entries, runner.host)
        repeated = raw.map(repeated_events) if unit is not None else None
        del raw
        confidence = Confidence(events=True, types=log.types, positions=log.positions)
        item_counts = histories.column_counts()
        lists = fit_lists(histories, confidence, options, repeated)

        users = Side(user_ids, histories.counts)
        if keeps:
            users = replace(users, rated=histories.gather())
        if keeps and repeated is not None:
            recent = repeated.map(within_window, Clock(unit, lists.confidence.now))
            users = replace(users, recent_events=recent.gather())
        return Model(users, Side(item_ids, item_counts), IMPLICIT, (lists,), log)

    return device.run(attempt, runner, Workload(has_lists=True), partial(check_gpu, None, 0, True))
