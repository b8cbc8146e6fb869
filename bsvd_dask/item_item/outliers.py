"""Leaving out the few users who would outweigh all others, such as crawlers and test accounts.

The list model learns nothing from them, but they get lists from their histories as everybody does.
A user is judged against what a quorum of users reach, so fewer than a quorum stand out in each way.
"""

import logging
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.period import QUORUM, Period, period_of
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.item_item.histories import user_degrees

logger = logging.getLogger("bsvd_dask")

_FEWEST_USERS = 50  # Fewer users than this do not show what is usual.
_USUAL = 100  # Anybody may have this many items or events.
_EVENTS_RATIO = 10  # A user may have this many times the quorum's events.


def _reached_by_quorum(values: np.ndarray) -> float:
    return float(np.partition(values, -QUORUM)[-QUORUM])


def _count_events(part: CSR, confidence: Confidence) -> np.ndarray:
    return part.row_sums(confidence.full_events(part).clip(0))


def _has_odd_time(part: CSR, period: Period) -> np.ndarray:
    assert part.times is not None
    marks = np.zeros(len(part), bool, like=part.times)
    marks[np.searchsorted(part.indptr, np.flatnonzero(period.is_odd(part.times)), "right") - 1] = (
        True
    )
    return marks


def _find_outliers(
    histories: UserMatrix, confidence: Confidence, period: Period | None
) -> np.ndarray:
    """Mark the users who stand out by their number of items or of events, or by a time."""
    # Activity has a long tail, so a user may have four times the quorum's items, or twice as many
    # where that is most of the catalogue.
    degrees = user_degrees(histories, confidence)
    reached = _reached_by_quorum(degrees)
    most_items = np.clip(histories.n_items / 2, 2 * reached, 4 * reached)
    marks: np.ndarray = degrees > max(most_items, _USUAL)
    if confidence.events:
        totals = np.concatenate(histories.compute(_count_events, confidence))
        marks |= totals > max(_EVENTS_RATIO * _reached_by_quorum(totals), _USUAL)
    if period is not None:
        is_odd = np.concatenate(histories.compute(_has_odd_time, period))
        if np.count_nonzero(is_odd) < QUORUM:  # otherwise the fault is the log's, not theirs
            marks |= is_odd
    return marks


class Usual(NamedTuple):
    """The users to learn from."""

    histories: UserMatrix  # their rows
    period: Period | None  # of those rows
    users: np.ndarray | None = None  # their positions among all users, or None if they are all


def without_outliers(histories: UserMatrix, confidence: Confidence, *, timed: bool) -> Usual:
    """Return the users to learn from. They get a period only if `timed`."""
    period = period_of(histories) if timed else None
    if np.count_nonzero(histories.counts) < _FEWEST_USERS:
        return Usual(histories, period)
    if not (marks := _find_outliers(histories, confidence, period)).any():
        return Usual(histories, period)
    logger.info("The lists do not learn from %d users who lie far from all others.", marks.sum())
    usual = histories.only(users := np.flatnonzero(~marks))
    return Usual(usual, period and period_of(usual), users)
