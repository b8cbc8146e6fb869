"""The model as it would be without the held-out events, on which its weights are learnt."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.event_log import single_events
from bsvd_dask.data.period import Period
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.item_item.holdout import (
    MIN_USERS,
    OVERSAMPLING_BY_TIME,
    Holdout,
    cut_in_time,
    draw_users,
    hold_out_at_random,
    hold_out_by_time,
    hold_out_last,
    sample_size,
)
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.item_item.transitions import latest_first, transitions
from bsvd_dask.item_item.trends import trend_sums, trends_from
from bsvd_dask.kernels.dispatch import column_sums, find_entries

NEGLIGIBLE_SHARE = 0.015  # V and R are not computed again for a smaller share of held-out pairs.
_MAX_HELD_SHARE = 1 / 3  # Without more of the pairs, V and R would be too unlike the final ones.
_COSTLY_NEIGHBORS = 2**24  # R is costly to compute again if it has more entries than this.
_THINNED_SHARE, _FEWEST_THINNED_USERS = 0.9 * NEGLIGIBLE_SHARE, 400


class Order(NamedTuple):
    """What a fit has counted from the order of all events."""

    sums: np.ndarray  # see `trend_sums`
    latest: CSR  # see `latest_first`
    limit: int  # likewise


class Log(NamedTuple):
    """The pairs that a fit learns from."""

    histories: UserMatrix
    repeated: UserMatrix | None  # see `fit_lists`
    period: Period | None  # if they have real times
    order: Order | None  # if they have times or positions that are to be used

    def events_of(self, users: np.ndarray, pairs: CSR) -> CSR:
        """Return an entry for each event of some ascending `users`, whose rows are `pairs`.

        Events with an odd time, or one after the horizon of the period, are left out.
        """
        events = pairs if self.repeated is None else single_events(pairs, self.repeated.take(users))
        if self.period is None or events.times is None:
            return events
        is_odd = self.period.is_odd(events.times)
        return events.where(~(is_odd | (events.times > self.period.horizon)))

    def hides_repeats(self, holdout: Holdout) -> bool:
        """Return whether most repeats after the cut are lost in totals that have only a last time.

        That is so if the log has one row for each pair, or is that of an older model file.
        """
        if self.order is None:
            return False
        if self.repeated is None or not self.repeated.n_entries:
            return True
        events = self.repeated.take(holdout.users)
        if holdout.cut is not None and events.times is not None:
            events = events.where(events.times >= holdout.cut)
        return bool(2 * np.count_nonzero(events.data) < len(events.data))  # 0 marks unknown events


def _draw(log: Log, lists: ListModel) -> Holdout:
    counts, confidence, seed = log.histories.counts, lists.confidence, lists.options.seed
    size = sample_size(counts)
    if log.period is not None:
        users = draw_users(counts, OVERSAMPLING_BY_TIME * size, seed)
        pairs = log.histories.take(users)
        cut, events = cut_in_time(pairs, confidence, log.period), log.events_of(users, pairs)
        if found := hold_out_by_time(users, events, confidence, cut, size):
            return found
    if log.order is not None:  # It has positions, or sessions that are too short to span a cut.
        users = draw_users(counts, sample_size(counts, OVERSAMPLING_BY_TIME), seed)
        found = hold_out_last(users, log.events_of(users, log.histories.take(users)), confidence)
        if len(found.users) >= MIN_USERS:
            return found
    users = draw_users(counts, size, seed)
    pairs = log.histories.take(users)
    pairs = pairs if log.order else replace(pairs, times=None)
    return hold_out_at_random(users, pairs, lists.counts, confidence, seed)


def hold_out(log: Log, lists: ListModel) -> Holdout | None:
    """Return the hold-out that suits `log`, or None if too few users can give one."""
    holdout = _draw(log, lists)
    share = len(holdout.held.indices) / max(log.histories.n_entries, 1)
    # For a large catalogue, hold out so few pairs that V and R need no second fit with them.
    step = math.ceil(share / _THINNED_SHARE)
    is_costly = len(lists.counts) * lists.n_neighbors > _COSTLY_NEIGHBORS
    if not is_costly or len(holdout.users) < step * _FEWEST_THINNED_USERS:
        step = math.ceil(share / _MAX_HELD_SHARE)
    holdout = holdout.thinned(max(step, 1))
    return holdout if len(holdout.users) >= MIN_USERS else None


def new_pairs(holdout: Holdout, n_users: int) -> CSR:
    """Return the held-out pairs that are not in the history too, with a row for each user."""
    held = holdout.held
    new = held.where(~holdout.history.contains(held.rows, held.indices))
    return CSR.join(n_users, [new], [holdout.users])


def _with_totals(part: CSR, changes: CSR) -> CSR:
    totals = part.data.copy()
    totals[find_entries(part.indptr, part.indices, changes.rows, changes.indices)[0]] = changes.data
    return replace(part, data=totals)


def before_repeats(histories: UserMatrix, holdout: Holdout) -> UserMatrix:
    """Return `histories` with the totals that pairs had before their held-out repeats.

    Otherwise V and R would tell which of their items the users take again.
    """
    history = holdout.history
    repeats = history.where(holdout.held.contains(history.rows, history.indices))
    if not len(repeats.indices):
        return histories
    changes = CSR.join(histories.n_users, [repeats], [holdout.users])
    return histories.map(_with_totals, each=histories.runner.send(changes.split(histories.bounds)))


def _rating_sums(pairs: CSR, n_items: int, confidence: Confidence) -> np.ndarray:
    return column_sums(pairs.indices, confidence.z_scores(pairs.data)[None], n_items)[:, 0]


def item_biases(histories: UserMatrix, omitted: CSR, lists: ListModel) -> np.ndarray:
    """Return each item's mean z-score without the `omitted` ratings, shrunk by empirical Bayes.

    These stand in for the model's biases, which are fitted to the held-out ratings too.
    """
    arguments, counts = (histories.n_items, lists.confidence), lists.counts.astype(np.float64)
    sums = histories.reduce(_rating_sums, *arguments) - _rating_sums(omitted, *arguments)
    n_rated = np.count_nonzero(counts)
    between = (np.sum(sums**2 / counts.clip(1)) - n_rated) / max(counts.sum() - n_rated, 1)
    between = np.clip(between, 1e-3, 0.999)  # the share of the variance that lies between items
    return np.asarray(sums / (counts + (1 - between) / between), np.float32)


def as_of(lists: ListModel, log: Log, holdout: Holdout) -> ListModel:
    """Return `lists` with the counts, trends and transitions from before `holdout.held`."""
    if log.order is None:
        return lists
    (sums, latest, limit), period, confidence = log.order, log.period, lists.confidence
    if period is not None and holdout.cut is not None:
        period = period._replace(end=holdout.cut, horizon=holdout.cut)
        confidence = confidence._replace(now=holdout.cut)
    arguments = len(lists.counts), confidence, period, lists.trend_half_life
    if holdout.cut is not None:
        sums = log.histories.reduce(trend_sums, *arguments)
    rows = log.histories.take(holdout.users)
    sums = sums - trend_sums(rows, *arguments) + trend_sums(holdout.history, *arguments)
    counts = sums[:, 0].round(4).clip(0).astype(np.float32)

    others = latest.mask_rows(~np.isin(np.arange(len(latest)), holdout.users))
    latest = CSR.stack(others, latest_first(holdout.history, limit, confidence))
    forward = transitions(latest, counts, np.arange(len(counts)), log.histories.runner.local)
    lists = replace(lists, confidence=confidence, counts=counts, likes=counts, transitions=forward)
    return replace(lists, **trends_from(sums))
