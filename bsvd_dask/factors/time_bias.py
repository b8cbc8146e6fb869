"""Time-dependent biases in time bins, after Koren 2009, "Collaborative filtering with temporal
dynamics". This module evaluates them; methods/time_bias.py fits them.

The training period is cut into up to 30 equal periods. An item has one bias for each period. A user
has four nested biases: for the period (their drift), the day, the ten-minute session and the
minute. Times are float64 seconds since 1970, and NaN stands for no time.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.time_units import to_seconds
from bsvd_dask.errors import InputError
from bsvd_dask.kernels.cpu.csr import find_entries

MINUTES_A_DAY = 1440


def no_times_error() -> InputError:
    """The error for ratings without times, where times are needed."""
    return InputError(
        'The method "temporal" needs the time of each rating, and these ratings have none. Name '
        'their column with timestamp= in read_ratings, or use method="compound".',
        "timestamp",
        "method",
    )


class TimeBinning(NamedTuple):
    """How times map to bins."""

    unit: float  # the seconds per unit of a numeric time: 1, or 86,400 for days
    start: float  # the midnight before the first training rating
    end: float  # the time of the last training rating
    period: int  # the length of a period in minutes; a whole number of days
    user_penalties: tuple[float, ...]  # L2, of a user's static bias and of their four time biases

    @property
    def n_periods(self) -> int:
        return int((self.end - self.start) // 60 // self.period) + 1

    @property
    def widths(self) -> tuple[int, ...]:
        """The width in minutes of a user's four bins: period, day, session and minute."""
        return self.period, MINUTES_A_DAY, 10, 1

    def minutes(self, seconds: np.ndarray) -> np.ndarray:
        """Return the minute of each time, counted from `start`.

        A time before `start` gives -1. NaN, or a time after `end`, gives a minute past every bin.
        """
        past_all_bins = (self.end - self.start) // 60 + self.period
        minutes = np.where(seconds <= self.end, (seconds - self.start) // 60, past_all_bins)
        return minutes.clip(-1).astype(np.int64)


@dataclass(frozen=True)
class TimeBias:
    """The time-dependent biases of all users and items, in rating units."""

    binning: TimeBinning
    # Users x minutes. There is an entry for each minute in which the user rated, and its `data`
    # are the four biases of the bins that hold that minute.
    user_bins: CSR
    item_periods: np.ndarray  # float32 (items, periods)

    def __sizeof__(self) -> int:  # Dask schedules by this size
        return self.user_bins.__sizeof__() + self.item_periods.nbytes

    def terms(self, axis: int, rows: np.ndarray, seconds: np.ndarray | None) -> np.ndarray:
        """Return the bias of each user (axis 0) or item row at its time. Row -1 gets 0.

        Without a time, or after the training period, only the last period's bias applies.
        """
        minutes = self.binning.minutes(np.full(len(rows), np.nan) if seconds is None else seconds)
        return self._item_terms(rows, minutes) if axis else self._user_terms(rows, minutes)

    def __call__(
        self, users: np.ndarray, items: np.ndarray, times: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the sum of both biases for pairs of rows. `times` are as a source has them."""
        seconds = None if times is None else to_seconds(times, self.binning.unit)
        return (self.terms(0, users, seconds) + self.terms(1, items, seconds)).astype(np.float32)

    def _item_terms(self, rows: np.ndarray, minutes: np.ndarray) -> np.ndarray:
        period = np.minimum(minutes // self.binning.period, self.item_periods.shape[1] - 1)
        return np.where((rows >= 0) & (period >= 0), self.item_periods[rows, period], 0)

    def _user_terms(self, rows: np.ndarray, minutes: np.ndarray) -> np.ndarray:
        """Look at the user's stored minutes just before and just after each time.

        Each of the four biases applies if one of those two minutes lies in the same bin as the
        time. The drift also carries forward, through periods in which the user did not rate.
        """
        bins, total = self.user_bins, np.zeros(len(rows))
        if not len(bins.indices):
            return total
        known = rows.clip(0)
        after = find_entries(bins.indptr, bins.indices, known, minutes + 1)[0]
        has_before, has_after = after > bins.indptr[known], after < bins.indptr[known + 1]
        before, after = after - 1, np.minimum(after, len(bins.indices) - 1)
        minute_before, minute_after = bins.indices[before], bins.indices[after]
        for level, width in enumerate(self.binning.widths):
            own_bin, is_drift = minutes // width, level == 0
            use_after = has_after & (minute_after // width == own_bin)
            use_before = has_before & ((minute_before // width == own_bin) | is_drift)
            entries = np.where(use_after, after, before)
            total += bins.data[entries, level] * (use_after | use_before)
        return np.where(rows >= 0, total, 0)


def subtract_time_bias(ratings: CSR, first_user: int, time_bias: TimeBias | None) -> CSR:
    """Return `ratings` less any time bias. Their row n belongs to the user `first_user + n`."""
    if time_bias is None:
        return ratings
    users, items = ratings.rows.astype(np.int64) + first_user, ratings.indices.astype(np.int64)
    terms = time_bias.terms(0, users, ratings.times) + time_bias.terms(1, items, ratings.times)
    return CSR(ratings.indptr, ratings.indices, (ratings.data - terms).astype(np.float32))
