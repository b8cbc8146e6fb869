"""Adding events to their pairs' totals, so that late ones count and replayed ones do not.

Timed events are identical if their user, item, time, type and count are. Identical events count as
often as they occur in the batch that holds most of them.

To know that, a model keeps *recent events* beside the totals: a matrix with an entry for each event
of a pair's last weeks, and for the one before those. Every pair has its own window, so nobody's
clock moves that of another. A pair with a single event has no entry, since its total and its time
are that event. An entry with a count of 0 stands for unknown events up to its time. Positions have
no weeks, so all events stay.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.event_types import EventTypes
from bsvd_dask.data.time_units import POSITIONS, SECONDS_A_DAY
from bsvd_dask.kernels.dispatch import find_entries
from bsvd_dask.kernels.memory import full

WINDOW_DAYS = 42
_ROUNDING = 1e-5  # the relative error that a float32 total may have gathered


def _positions(pairs: CSR, events: CSR) -> np.ndarray:
    """Return the position of each event's pair in `pairs`, which has them all."""
    positions, _ = find_entries(pairs.indptr, pairs.indices, events.rows, events.indices)
    return positions


def _shared_pairs(pairs: CSR, *others: CSR) -> CSR:
    """Return those of `pairs` that any of the `others` has too."""
    is_shared = np.zeros(len(pairs.indices), bool)
    for other in others:
        positions, found = find_entries(pairs.indptr, pairs.indices, other.rows, other.indices)
        is_shared[positions[found]] = True
    return pairs.where(is_shared)


def _together(n_rows: int, *parts: CSR) -> CSR:
    """Return the entries of all `parts`, which may share pairs."""
    n_columns = 1 + max(int(part.indices.max(initial=0)) for part in parts)
    return CSR.from_coo((n_rows, n_columns), *((part.rows, *part.arrays) for part in parts))


class Clock(NamedTuple):
    """What the times of a model's events are measured by."""

    unit: float | None  # see `to_seconds`
    now: float | None  # the present in seconds, if the model has one

    def window_starts(self, latest: np.ndarray | None) -> np.ndarray:
        """Return where the windows of pairs start. A `latest` time after `now` moves none."""
        assert latest is not None
        if self.unit == POSITIONS:
            return full(len(latest), -np.inf, np.float64, latest)
        starts: np.ndarray = np.minimum(latest, np.inf if self.now is None else self.now)
        return starts - WINDOW_DAYS * SECONDS_A_DAY


def repeated_events(events: CSR) -> CSR:
    """Return those events whose pair has more than one."""
    rows, items = events.rows, events.indices
    as_next = (rows[1:] == rows[:-1]) & (items[1:] == items[:-1])
    repeated = np.zeros(len(items), bool, like=items)
    repeated[1:] = as_next
    repeated[:-1] |= as_next
    return events.where(repeated)


def within_window(events: CSR, clock: Clock) -> CSR:
    """Return the timed events of each pair's last weeks, and its latest from before them."""
    assert events.times is not None
    pairs = events.sum_duplicates()
    positions = _positions(pairs, events)
    is_recent = clock.window_starts(pairs.times)[positions] <= events.times
    before = replace(events, times=np.where(is_recent, np.nan, events.times)).sum_duplicates().times
    assert before is not None
    return events.where(is_recent | (events.times == before[positions]))


def single_events(pairs: CSR, recent: CSR) -> CSR:
    """Return an entry for each event behind the totals `pairs`, as far as `recent` tells them.

    What a pair has beyond its recent events becomes one event, so that all add up to `pairs` again.
    That event has no time, unless the one that dates the pair is missing from `recent`.
    """
    recent = recent.where(recent.data != 0)
    if not len(recent.indices):
        return pairs
    known = recent.sum_duplicates()
    at, is_single = _positions(pairs, known), np.ones(len(pairs.indices), bool)
    is_single[at], totals = False, pairs.data[at]
    assert pairs.times is not None
    times, pair = pairs.times[at], _positions(known, recent)
    times[pair[recent.times == times[pair]]] = np.nan
    rest, dates_pair = replace(known, data=totals - known.data, times=times), ~np.isnan(times)
    is_needed = dates_pair | (np.abs(rest.data) > _ROUNDING * np.abs(totals))
    if pairs.types is not None and known.types is not None:
        lacking = pairs.types[at] & ~known.types
        rest = replace(rest, types=np.where(dates_pair, pairs.types[at], lacking))
        is_needed |= lacking != 0
    return _together(len(pairs), pairs.where(is_single), rest.where(is_needed), recent)


def unknown_events(pairs: CSR) -> CSR:
    """Return the recent events of a model from an older file, which has only the totals `pairs`."""
    several = pairs.where(pairs.data != 1)
    return CSR(several.indptr, several.indices, np.zeros_like(several.data), several.times)


def _kinds(events: CSR) -> np.ndarray:
    """Return a number for each event that is the same for those of one type and one sign."""
    signs = np.where(events.data < 0, -1, 1)
    return signs if events.types is None else signs * events.types


def holds_events(old: CSR, new: CSR) -> bool:
    """Return whether `old` has at least the `new` events' count, for each pair, type and sign."""
    old = old.mask_rows(new.counts > 0)
    old_kinds, new_kinds = _kinds(old), _kinds(new)
    for kind in np.unique(new_kinds):
        had = old.where(old_kinds == kind).sum_duplicates()
        added = new.where(new_kinds == kind).sum_duplicates()
        positions, found = find_entries(had.indptr, had.indices, added.rows, added.indices)
        if not found.all() or (np.abs(had.data[positions]) < np.abs(added.data)).any():
            return False
    return True


def not_among(known: CSR, new: CSR) -> np.ndarray:
    """Mark the `new` events that are left once each `known` one has cancelled an identical one."""
    if known.times is None or new.times is None or not len(new.indices):
        return np.ones(len(new.indices), bool)
    known = known.mask_rows(new.counts > 0)
    both = zip((known.rows, *known.arrays), (new.rows, *new.arrays), strict=True)
    keys = [np.concatenate(key) for key in both]
    order = np.lexsort(keys)  # stable, so the known ones come first in a run of identical events
    starts_run = np.ones(len(order), bool)
    starts_run[1:] = np.any([key[order[1:]] != key[order[:-1]] for key in keys], axis=0)
    runs = starts_run.cumsum() - 1
    n_known = np.bincount(runs, order < len(known.indices))[runs]
    left = np.empty(len(order), bool)
    left[order] = np.arange(len(order)) - np.flatnonzero(starts_run)[runs] >= 2 * n_known
    return left[len(known.indices) :]


def repeated_with(known: CSR, new: CSR) -> CSR:
    """Return the `repeated_events` of the `known` events and those `new` ones that they lack."""
    return repeated_events(_together(len(known), known, new.where(not_among(known, new))))


def _with_present(old: CSR, new: CSR, now: float | None) -> CSR:
    """Give `new` entries without a time `now`, or one just after their user's `old` ones."""
    if new.times is None or not (is_missing := np.isnan(new.times)).any():
        return new
    own, present = old.mask_rows(new.counts > 0), np.full(len(new), np.nan if now is None else now)
    if own.times is not None:
        np.fmax.at(present, own.rows, np.nextafter(own.times, np.inf))
    return replace(new, times=np.where(is_missing, present[new.rows], new.times))


def add_events(old: CSR, new: CSR, types: EventTypes, now: float | None) -> CSR:
    """Add `new` events to the totals of the `old` pairs. One without a time is a user's latest."""
    added = _with_present(old, types.totals(new), now)
    positions, found = find_entries(old.indptr, old.indices, added.rows, added.indices)
    if found.any():
        arrays = (array[positions[found]] for array in old.arrays)
        earlier = CSR.of(added.where(found).indptr, *arrays)
        added = types.totals(_together(len(old), earlier, added))
    return old.merged(added)


class Deduplicated(NamedTuple):
    """The result of `deduplicate`."""

    counted: np.ndarray  # for each new event, False if it was there already
    n_uncertain: int  # those that count only because their pair's events of that time are gone
    recent: CSR  # the recent events, with the counted ones


def _before_window(
    pairs: CSR, known: CSR, new: CSR, counted: np.ndarray, clock: Clock
) -> tuple[np.ndarray, np.ndarray]:
    """Mark the `new` events that may be in `pairs` but not in `known`, and those that surely are.

    They surely are if the batch has a pair's whole past: a known event, and earlier ones that add
    up to the rest of its total.
    """
    assert known.times is not None
    assert new.times is not None
    sums, n_pairs = known.sum_duplicates(), len(pairs.indices)
    missing = np.append(pairs.data - sums.data, 0)  # the last entry is for the new pairs
    unknown_until, is_unknown = np.full(n_pairs + 1, -np.inf), known.data == 0
    unknown_until[_positions(pairs, known)[is_unknown]] = known.times[is_unknown]
    starts = np.fmax(np.append(clock.window_starts(sums.times), -np.inf), unknown_until)
    positions, found = find_entries(pairs.indptr, pairs.indices, new.rows, new.indices)
    pair = np.where(found, positions, n_pairs)

    rounding = _ROUNDING * np.append(np.maximum(np.abs(pairs.data), np.abs(sums.data)), 0)
    unclear = counted & (np.abs(missing) > rounding)[pair] & (new.times <= starts[pair])
    at_latest = unclear & (new.times == unknown_until[pair])
    whole = np.abs(np.bincount(pair, new.data * unclear, n_pairs + 1) - missing) <= rounding
    whole &= np.bincount(pair, ~counted | at_latest, n_pairs + 1) > 0
    return unclear, at_latest | (unclear & whole[pair])


def deduplicate(pairs: CSR, recent: CSR, new: CSR, clock: Clock) -> Deduplicated:
    """Find which of the `new` timed events the totals `pairs`, with their `recent` events, lack."""
    active = new.counts > 0
    own = recent.mask_rows(active)
    # Only a pair with a new or a recent event can affect the result.
    pairs = _shared_pairs(pairs, new, own)
    known = _together(len(new), own, pairs.where(~own.contains(pairs.rows, pairs.indices)))
    counted = not_among(known, new)
    unclear, replayed = _before_window(pairs, known, new, counted, clock)
    counted &= ~replayed

    events = _together(len(new), known, new.where(counted))
    codes = events.rows, events.indices
    events = events.where(own.contains(*codes) | repeated_events(events).contains(*codes))
    recent = recent.mask_rows(~active).merged(within_window(events, clock))
    return Deduplicated(counted, int(np.count_nonzero(unclear & counted)), recent)
