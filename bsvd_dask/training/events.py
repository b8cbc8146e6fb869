"""The method "implicit": a model of events, which is the top-N model alone."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.data.split import time_unit
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError
from bsvd_dask.inference.batches import ratings_by_batch
from bsvd_dask.io.ids import Ids
from bsvd_dask.methods.registry import IMPLICIT
from bsvd_dask.model.confidence import Confidence
from bsvd_dask.model.list_model import ListOptions
from bsvd_dask.model.model import EventLog, Model, Side
from bsvd_dask.training.device_choice import DeviceChoice, Workload
from bsvd_dask.training.histories import Histories, partitions_for
from bsvd_dask.training.job import keeps_ratings
from bsvd_dask.training.list_fit import fit_lists

_ONLY_FOR_RATINGS = ("n_epochs", "learning_rate", "regularization", "momentum", "tol")


def unused_parameters(parameters: Mapping[str, object]) -> list[str]:
    """Return the names of those set parameters of `BlockSVD` that mean nothing for events."""
    if parameters["ranking"] is False:
        raise InputError(
            "A model of events has only its lists, so ranking cannot be off. Leave it unset.",
            "ranking",
        )
    return [name for name in _ONLY_FOR_RATINGS if parameters[name] is not None]


def _time_unit(events: EncodedRatings, options: ListOptions, runner: Runner) -> float | None:
    """Return the seconds in one unit of the events' times, or None if they have no times."""
    if events.timed:
        return time_unit(events, runner)
    if isinstance(options.half_life, float):
        raise InputError(
            "half_life needs the events' times. Name their column with timestamp=.",
            "half_life",
            "timestamp",
        )
    return None


def _side_without_factors(ids: Ids, counts: np.ndarray) -> Side:
    bias, baseline_bias = np.zeros((2, len(ids)), np.float32)
    return Side(ids, np.empty((len(ids), 0), np.float32), bias, baseline_bias, counts)


def train_on_events(
    events: Ratings,
    options: ListOptions,
    keep_ratings: bool | str,
    device: DeviceChoice,
    runner: Runner,
) -> Model:
    """Fit a model of `events`. They stay on a cluster's workers, unless they are kept."""

    def attempt() -> Model:
        encoded = events.encoded(runner)
        (user_ids, item_ids), shape = encoded.ids, encoded.shape
        unit = _time_unit(encoded, options, runner)
        partitions = partitions_for(shape, len(encoded))
        parts = ratings_by_batch(encoded, None, partitions, runner, unit=unit, events=True)
        del encoded
        histories = Histories.from_parts(parts, shape[1], runner)
        confidence = Confidence(events=True)
        item_counts = histories.column_counts()
        workload = Workload(histories.n_entries, int(item_counts.max()), has_lists=True)
        lists = fit_lists(histories, confidence, options, device.choose(runner, workload))

        users = _side_without_factors(user_ids, histories.counts)
        if keeps_ratings(keep_ratings, events, histories.n_entries, runner):
            users = replace(users, rated=histories.gather())
        return Model(
            users,
            _side_without_factors(item_ids, item_counts),
            method=IMPLICIT,
            offset=0.0,
            mean=0.0,
            scale=1.0,
            bounds=(0.0, 0.0),
            lists=lists,
            events=EventLog(unit),
        )

    with device.during_fit(runner):
        return runner.retrying(attempt)
