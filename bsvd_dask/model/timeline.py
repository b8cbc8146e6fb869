"""Biases that vary with time: what a fitted model holds of them, and adds to a prediction."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bsvd_dask.kernels.spans import find
from bsvd_dask.model.lists import Lists

MINUTES_A_DAY = 1440
NO_TIMES = (
    'The method "temporal" needs the time of each rating, and these ratings have none. Name their '
    'column with timestamp= in read_ratings, or use method="compound".'
)


class Clock(NamedTuple):
    """The training period. Times are float64 seconds, and NaN stands for none."""

    unit: float  # the seconds in 1 of a time that is given as a number: 1, or a day's
    start: float  # the midnight before the first rating
    end: float  # the last rating
    period: int  # in minutes; a whole number of days
    ridges: tuple[float, ...]  # of a user's bias and terms

    @property
    def n_periods(self) -> int:
        return int((self.end - self.start) // 60 // self.period) + 1

    @property
    def widths(self) -> tuple[int, ...]:
        """The minutes that each term of a user spans: drift, day, sitting and minute."""
        return self.period, MINUTES_A_DAY, 10, 1

    def minutes(self, seconds: np.ndarray) -> np.ndarray:
        """The minute of each time, counted from `start`. None is later than all of training."""
        late = (self.end - self.start) // 60 + self.period
        return (
            np.where(seconds <= self.end, (seconds - self.start) // 60, late).clip(-1).astype("i8")
        )


def unit_for(largest: float) -> float:
    """What numeric times count: days if all are small, else seconds."""
    return 86400 if largest < 1e5 else 1


def to_seconds(times: np.ndarray, unit: float) -> np.ndarray:
    """A column of dates or of numbers as seconds. Past the year 5000, a number counts fractions."""
    if times.dtype.kind == "M":
        return (times - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    seconds = np.where(np.isfinite(times), times * float(unit), np.nan)
    for _ in range(3):  # thousandths, millionths, billionths
        if (large := np.abs(seconds) >= 1e11).any():
            seconds[large] /= 1000
    return seconds


def _item_terms(
    periods: np.ndarray, clock: Clock, rows: np.ndarray, seconds: np.ndarray
) -> np.ndarray:
    """What time adds for each item. A period without ratings holds the value of the one before."""
    period = np.minimum(clock.minutes(seconds) // clock.period, periods.shape[1] - 1)
    return np.where((rows >= 0) & (period >= 0), periods[rows, period], 0)


def _user_terms(moments: Lists, clock: Clock, rows: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """What time adds for each user. `moments` holds the terms of each minute with a rating.

    A term counts if the minute before or after shares its span. Drift also lasts until the next.
    """
    minutes, known, total = clock.minutes(seconds), rows.clip(0), np.zeros(len(rows))
    if not len(moments.others):
        return total
    after = find(moments.edges, moments.others, known, minutes + 1)[0]
    has_before, has_after = after > moments.edges[known], after < moments.edges[known + 1]
    before, after = after - 1, np.minimum(after, len(moments.others) - 1)
    around = moments.others[before], moments.others[after]
    for term, width in enumerate(clock.widths):
        span = minutes // width
        later = has_after & (around[1] // width == span)
        earlier = has_before & ((around[0] // width == span) | (term == 0))
        total += moments.values[np.where(later, after, before), term] * (later | earlier)
    return np.where(rows >= 0, total, 0)


@dataclass(frozen=True)
class Timeline:
    """The time terms of all users and items, in rating units. Row -1 is an unknown id."""

    clock: Clock
    moments: Lists  # for each user: the minutes with a rating, and the four terms of each
    periods: np.ndarray  # for each item, a term for each period

    def __sizeof__(self) -> int:  # how Dask weighs an object
        return self.moments.__sizeof__() + self.periods.nbytes

    def terms(self, axis: int, rows: np.ndarray, seconds: np.ndarray | None) -> np.ndarray:
        """What time adds for the rows of one side. Without a time, the latest lasting state."""
        seconds = np.full(len(rows), np.nan) if seconds is None else seconds
        if axis:
            return _item_terms(self.periods, self.clock, rows, seconds)
        return _user_terms(self.moments, self.clock, rows, seconds)

    def __call__(
        self, users: np.ndarray, items: np.ndarray, times: np.ndarray | None = None
    ) -> np.ndarray:
        """What time adds for pairs, with their times as a source has them."""
        seconds = None if times is None else to_seconds(times, self.clock.unit)
        return (self.terms(0, users, seconds) + self.terms(1, items, seconds)).astype(np.float32)
