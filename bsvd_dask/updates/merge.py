"""The first step of an update: lay the new ratings over the earlier ones, and see what changed."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import getitem
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.batches import Batches
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.event_log import (
    WINDOW_DAYS,
    Clock,
    add_events,
    deduplicate,
    holds_events,
    not_among,
    repeated_with,
    unknown_events,
)
from bsvd_dask.data.event_types import EventTypes
from bsvd_dask.data.grouping import ratings_by_batch
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.graph import Graph
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import warn
from bsvd_dask.factors.part import Factors, time_binning
from bsvd_dask.factors.time_bias import no_times_error
from bsvd_dask.item_item.part import present_of
from bsvd_dask.kernels.cpu.csr import find_entries
from bsvd_dask.kernels.cpu.sorting import bincount
from bsvd_dask.model.change import Change
from bsvd_dask.model.model import Model
from bsvd_dask.serving.batches import check_history, without_times
from bsvd_dask.updates.returning import with_first_events

# One more event of a known pair adds this to the drift. A new pair or a negative event adds 1.
_REPEAT_SIZE = 0.05


class Merged(NamedTuple):
    """The state of an update before anything is learnt."""

    model: Model  # with the final counts, kept ratings, bounds and drift, and the old parts
    change: Change
    n_changed: int  # of the ratings that were passed, those that are new or may have changed


class _Overlay(NamedTuple):
    ratings: CSR  # the final ones
    # For each new entry: 1 if its pair is new, otherwise how far the rating moved in deviations, up
    # to 1. It is 0 for a rating that is sent again, or is older than the one that stands.
    sizes: np.ndarray


def _overlay_ratings(old: CSR, new: CSR, scale: float) -> _Overlay:
    """Put `new` ratings over the `old` ones of the same users."""
    positions, found = find_entries(old.indptr, old.indices, new.rows, new.indices)
    positions = positions[found]
    moves = np.abs(new.data[found].astype(np.float64) - old.data[positions]) / scale
    if old.times is not None and new.times is not None:
        moves[new.times[found] > old.times[positions]] = 1  # it is in another time bin, perhaps
        moves[new.times[found] < old.times[positions]] = 0
    sizes = np.ones(len(found))
    sizes[found] = np.minimum(moves, 1)
    return _Overlay(old.merged(new.where(sizes > 0)), sizes)


def _overlay_counted(
    old: CSR, new: CSR, counted: np.ndarray, types: EventTypes, now: float | None
) -> _Overlay:
    """Add those `new` events that the mask `counted` marks to the `old` pairs."""
    rows = new.rows
    starts_pair = ~old.contains(rows, new.indices)
    starts_pair[1:] &= (rows[1:] != rows[:-1]) | (new.indices[1:] != new.indices[:-1])
    sizes = np.where(starts_pair | (counted & (new.data < 0)), 1, _REPEAT_SIZE * counted)
    return _Overlay(add_events(old, new.where(counted), types, now), sizes)


def _overlay_events(old: CSR, new: CSR, types: EventTypes, now: float | None) -> _Overlay:
    """Add `new` events to the `old` ones, of which timed ones must each have their own entry."""
    return _overlay_counted(types.totals(old), new, not_among(old, new), types, now)


def _overlay_for(model: Model) -> Callable[[CSR, CSR], _Overlay]:
    """Return the function that puts new ratings over old ones, or adds new events to them."""
    if model.events is None:
        return partial(_overlay_ratings, scale=model[Factors].scale)
    return partial(_overlay_events, types=model.events.types, now=present_of(model))


def clock_of(model: Model) -> Clock:
    """Return what the times of the model's events are measured by."""
    return Clock(model.time_unit, present_of(model))


def recent_events_of(model: Model) -> CSR | None:
    """Return the model's recent events, or None unless it keeps timed events."""
    users = model.users
    if users.rated is None or model.events is None or model.time_unit is None:
        return None
    return unknown_events(users.rated) if users.recent_events is None else users.recent_events


def _overlay_kept(model: Model, kept: CSR, new: CSR) -> tuple[Model, np.ndarray]:
    """Return the model with `new` over its `kept` ratings, and `_Overlay.sizes`."""
    if (recent := recent_events_of(model)) is None or model.events is None:
        rated, sizes = _overlay_for(model)(kept, new)
    else:
        counted, n_uncertain, recent = deduplicate(kept, recent, new, clock_of(model))
        rated, sizes = _overlay_counted(kept, new, counted, model.events.types, present_of(model))
        if n_uncertain:
            warn(
                f"{n_uncertain:,} events are older than those that the model remembers singly, "
                f"which span a pair's last {WINDOW_DAYS} days. They were counted as new. If they "
                "were sent before, fit the whole log again."
            )
    return model.with_side(0, replace(model.users, rated=rated, recent_events=recent)), sizes


def _encoded_history(
    model: Model, history: Ratings, runner: Runner
) -> tuple[EncodedRatings, list[np.ndarray], int]:
    """Return `history`, the model's row for each of its users and items, and how many are unknown.

    An id whose ratings the model has not learnt, or has forgotten, gets the row -1.
    """
    encoded = history.encoded(runner)
    if time_binning(model) is not None and not encoded.timed:
        raise no_times_error()
    rows, n_unknown = [], 0
    for side, found in zip(model.sides, model.rows_of(encoded.ids), strict=True):
        n_unknown += int(np.count_nonzero(found < 0))
        rows.append(np.where(side.counts[found] > 0, found, -1))
    return encoded, rows, n_unknown


def learnt_history(
    model: Model, history: Ratings, runner: Runner, *, raw: bool = False
) -> UserMatrix:
    """Return the ratings in `history` of the users and items that the model has learnt."""
    encoded, rows, _ = _encoded_history(model, history, runner)
    batches = Batches.for_ratings(model.shape[0], len(encoded), runner)
    events = model.event_types
    found = ratings_by_batch(
        encoded, rows, batches, runner, unit=model.time_unit, events=events, raw=raw
    )
    return replace(found, n_items=model.shape[1])


def with_returned(model: Model, new: CSR) -> Model:
    """Return the model with `new` over its `Side.returned`, if it keeps no other ratings."""
    users, new = model.users, without_times(new) if model.time_unit is None else new
    if users.rated is not None or (own := users.of_returned(new)) is None:
        return model
    earlier = own.mask_rows(np.zeros(len(own), bool)) if users.returned is None else users.returned
    return model.with_side(0, replace(users, returned=_overlay_for(model)(earlier, own).ratings))


def _overlay_history(
    model: Model, new: CSR, history: Ratings, runner: Runner
) -> tuple[UserMatrix, np.ndarray, int]:
    """Put `new` over `history`, for a model that keeps no ratings.

    Returns the final ratings by user, `_Overlay.sizes`, and the number of ids in `history` that the
    model lacks.
    """
    encoded, rows, n_unknown = _encoded_history(model, history, runner)
    batches = Batches.for_ratings(len(new), len(encoded) + len(new.indices), runner)
    events = model.event_types
    unit = model.time_unit
    if unit is None and new.times is not None:  # they only say which of two ratings is later
        unit, new = (1.0, new) if encoded.timed else (None, without_times(new))
    old = ratings_by_batch(encoded, rows, batches, runner, unit=unit, events=events, raw=True)
    new_parts, graph = runner.send(new.split(batches.bounds)), Graph()
    # Without times, no single event can be told from a repeat of it. A whole batch can.
    is_untimed = new.times is None or not encoded.timed or np.isnan(new.times).all()
    if events and is_untimed and all(old.compute(holds_events, each=new_parts)):
        return old.map(events.totals), np.zeros(len(new.indices)), n_unknown
    overlays = graph.each(_overlay_for(model), [old.parts, new_parts])
    tasks = graph.each(getitem, [overlays], 0) + graph.each(getitem, [overlays], 1)
    results = runner.persist(graph, tasks)
    by_user = UserMatrix(runner, results[: batches.count], batches.bounds, model.shape[1])
    if unit != model.time_unit:
        by_user = by_user.map(without_times)
    return by_user, np.concatenate(runner.gather(results[batches.count :])), n_unknown


def _final_ratings(model: Model, new: CSR, history: Ratings, runner: Runner) -> UserMatrix:
    """Return `history` with the `new` ratings over it, in the model's numbering."""
    return _overlay_history(model, new, history, runner)[0]


def _repeated_events(
    model: Model, new: CSR, history: Ratings | None, runner: Runner
) -> UserMatrix | None:
    """Return `Change.repeated`: the model's recent events, or else those of `history` and `new`."""
    if model.events is None or model.time_unit is None:
        return None
    if (recent := recent_events_of(model)) is not None:
        return UserMatrix.of(recent, model.shape[1], runner)
    assert history is not None
    old = learnt_history(model, history, runner, raw=True)
    return old.map(repeated_with, each=runner.send(new.split(old.bounds)))


def check_complete(model: Model, user_counts: np.ndarray, n_unknown: int = 0) -> None:
    """Refuse a history that lacks ratings which the model has learnt, and warn of unknown ids."""
    noun = "ratings" if model.events is None else "events"
    advice = (
        f". Pass all {noun} so far, those of earlier updates too. To remove a user or an item, "
        "use forget."
    )
    counted = "ratings" if model.events is None else "items"  # a pair's events count once
    check_history(model, np.arange(len(user_counts)), user_counts, counted, advice)
    if n_unknown:
        warn(
            f"history has {n_unknown:,} users or items that the model has not learnt or has "
            f"forgotten, and they are left out. To add them, pass their {noun} as new ones."
        )


def _with_counts(model: Model, user_counts: np.ndarray, item_counts: np.ndarray) -> Model:
    """Return the model with other numbers of ratings in its rows."""
    return replace(
        model,
        users=replace(model.users.with_fitted_counts(), counts=user_counts),
        items=replace(model.items.with_fitted_counts(), counts=item_counts),
    )


def merge(
    before: Model,
    model: Model,
    new: CSR,
    history: Ratings | None,
    runner: Runner,
) -> Merged:
    """Merge `new` into the model's kept ratings or, if it has none, into `history`.

    `model` is `before` with a row for every id of `new`.
    """
    if (kept := model.users.rated) is not None:
        model, sizes = _overlay_kept(model, kept, new)
        assert model.users.rated is not None
        reread = partial(UserMatrix.of, model.users.rated, model.shape[1])
        by_user = reread(runner)
    else:
        assert history is not None
        reread = partial(_final_ratings, model, new, history)
        by_user, sizes, n_unknown = _overlay_history(model, new, history, runner)
        check_complete(model, by_user.counts, n_unknown)
        # A rating that equals the one in `history` may still be news to the model, since a
        # folder of daily files often holds today's already.
        sizes[sizes == 0] = 1

    changed, user_counts, item_counts = (
        new.where(sizes > 0),
        by_user.counts,
        by_user.column_counts(),
    )
    # A row's count also differs after ratings that it never learnt, as those of folded-in ids.
    per_user = np.maximum(changed.counts, np.abs(user_counts - model.users.counts))
    per_item = np.maximum(
        bincount(changed.indices, model.shape[1]), np.abs(item_counts - model.items.counts)
    )
    only_in_history = 0 if kept is not None else int(per_user.sum()) - len(changed.data)
    drift = model.drift._replace(uncounted_items=0).plus(float(sizes.sum()) + only_in_history)
    if (factors := model.get(Factors)) is not None:
        drift = drift.plus(0, factors.count_out_of_range(changed.data))
        model = model.with_part(factors.with_wider_bounds(changed.data))
    size = drift.changed - model.drift.changed
    repeated = partial(_repeated_events, model, new, history, runner)
    change = Change(before, by_user, reread, per_user, per_item, size, repeated)
    model = with_returned(with_first_events(model, new), new)
    model = _with_counts(model, user_counts, item_counts)
    return Merged(replace(model, drift=drift), change, len(changed.data))
