"""The method "implicit": a model of events, which is the list model alone."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.event_log import repeated_events, within_window
from bsvd_dask.data.grouping import ratings_by_batch
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.data.split import time_unit
from bsvd_dask.engine.gpu import DeviceRunner
from bsvd_dask.engine.graph import unchanged
from bsvd_dask.engine.runner import FitSize, Runner
from bsvd_dask.errors import InputError
from bsvd_dask.factors.methods.registry import IMPLICIT
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.item_item.fit import fit_lists
from bsvd_dask.item_item.histories import partitions_for
from bsvd_dask.item_item.settings import ListOptions
from bsvd_dask.model.model import EventLog, Model, Side
from bsvd_dask.training.device_choice import DeviceChoice, Workload
from bsvd_dask.training.job import keeps_ratings
from bsvd_dask.training.self_test import check_gpu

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


def train_on_events(
    events: Ratings,
    options: ListOptions,
    keep_ratings: bool | str,
    device: DeviceChoice,
    runner: Runner,
) -> Model:
    """Fit a model of `events`. They stay on a cluster's workers, unless they are kept."""

    def attempt(on_device: DeviceRunner) -> Model:
        encoded = events.encoded(runner)
        (user_ids, item_ids), shape = encoded.ids, encoded.shape
        unit = _time_unit(encoded, options, runner)
        partitions = partitions_for(shape, len(encoded))
        raw = ratings_by_batch(encoded, None, partitions, runner, unit=unit, events=True, raw=True)
        del encoded
        histories = raw.map(CSR.sum_duplicates)
        keeps = keeps_ratings(keep_ratings, events, histories.n_entries, runner)
        repeated = raw.map(repeated_events) if keeps and unit is not None else None
        del raw
        confidence = Confidence(events=True)
        item_counts = histories.column_counts()
        on_device.plan(FitSize(histories.n_entries))
        if on_device.uses_gpu:
            on_device.call(unchanged, None)  # any task makes the GPU take its self-test
        lists = fit_lists(histories, confidence, options, on_device.device_name)

        users = Side(user_ids, histories.counts)
        if keeps:
            users = replace(users, rated=histories.gather())
        if repeated is not None:
            recent = repeated.map(within_window, lists.confidence.now)
            users = replace(users, recent_events=recent.gather())
        return Model(users, Side(item_ids, item_counts), IMPLICIT, (lists,), EventLog(unit))

    return device.run(attempt, runner, Workload(has_lists=True), partial(check_gpu, None, 0, True))
