"""The times of a source, which are dates or numbers, as seconds."""

from datetime import date
from numbers import Real

import numpy as np
import pandas as pd

from bsvd_dask.errors import InputError
from bsvd_dask.io.cells import to_arrow
from bsvd_dask.io.times import alone, to_times

SECONDS_A_DAY = 86400
POSITIONS = 0.0  # the unit of times that only give an order, and so stand for no seconds
_MAX_DAYS = 10**5


def count_magnitudes(times: np.ndarray) -> np.ndarray:
    """Return how many times are small enough to count days, and how many are not.

    The results for several partitions add up. Zero and -1 stand for no time in any unit.
    """
    if times.dtype.kind == "M":
        return np.array([0, 1])  # if training had dates, a number in a later query counts seconds
    sizes = np.abs(times)
    n_small = np.count_nonzero((times > 0) & (sizes < _MAX_DAYS))
    return np.array([int(n_small), int(np.count_nonzero((sizes >= _MAX_DAYS) & (sizes < np.inf)))])


def unit_for(magnitudes: np.ndarray) -> float:
    """Return the seconds in 1 of numeric times, given their `count_magnitudes`.

    They count days if nine in ten are small, so that a few stray ones do not decide.
    """
    n_small, n_large = magnitudes
    return SECONDS_A_DAY if n_small >= 9 * n_large else 1


def to_seconds(times: np.ndarray, unit: float) -> np.ndarray:
    """Convert dates, or numbers of `unit` seconds each, to seconds since 1970.

    A number that would lie past the year 5000 is taken for milli-, micro- or nanoseconds.
    `POSITIONS` keep their values.
    """
    if times.dtype.kind == "M":
        return (times - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    if unit == POSITIONS:
        return times.astype(np.float64)
    seconds = np.where(np.isfinite(times), times * float(unit), np.nan)
    for _ in range(3):
        if (large := np.abs(seconds) >= 1e11).any():
            seconds[large] /= 1000
    return seconds


def ticks_to_seconds(ticks: np.ndarray) -> np.ndarray:
    """`to_seconds` for dates as a GPU holds them: int64 microseconds, with the lowest for none."""
    return np.where(ticks == np.iinfo(np.int64).min, np.nan, ticks / 1e6)


def from_seconds(seconds: np.ndarray, unit: float) -> np.ndarray:
    """Return the numbers that `to_seconds` converts to these `seconds`."""
    return seconds if unit == POSITIONS else seconds / unit


def unclear_time(at: object) -> InputError:
    """Return the error for a value of the option `at` that cannot be used."""
    message = f"at={at!r} is not one clear time. Write it as 2024-12-31 18:00, or in seconds."
    return InputError(message, "at")


def parse_time(at: object) -> np.ndarray:
    """Read the option `at`, a date, its text or a number, as a column of one time would be read."""
    if not isinstance(at, Real | str | date | np.datetime64) or pd.isna(at):
        raise unclear_time(at)
    try:
        column = to_arrow([pd.Timestamp(at) if isinstance(at, np.datetime64) else at])
        parsed = alone(to_times(column, str), "")
    except ValueError:
        raise unclear_time(at) from None
    if parsed is None:
        raise unclear_time(at)
    return parsed
