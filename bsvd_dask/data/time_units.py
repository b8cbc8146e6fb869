"""The times of a source, which are dates or numbers, as seconds."""

from datetime import date
from numbers import Real

import numpy as np
import pandas as pd

from bsvd_dask.errors import InputError
from bsvd_dask.io.cells import to_arrow
from bsvd_dask.io.times import alone, to_times

SECONDS_A_DAY = 86400


def largest_number(times: np.ndarray) -> float:
    """Return the greatest magnitude among some times, for `unit_for`."""
    if times.dtype.kind == "M":
        return 1e9  # if training had dates, a number in a later query counts seconds
    return float(np.abs(times, dtype=np.float64).max(initial=0, where=np.isfinite(times)))


def unit_for(largest: float) -> float:
    """Return the seconds in 1 of numeric times up to `largest`: small ones count days."""
    return SECONDS_A_DAY if largest < 1e5 else 1


def to_seconds(times: np.ndarray, unit: float) -> np.ndarray:
    """Convert dates, or numbers of `unit` seconds each, to seconds since 1970.

    A number that would lie past the year 5000 is taken for milli-, micro- or nanoseconds.
    """
    if times.dtype.kind == "M":
        return (times - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    seconds = np.where(np.isfinite(times), times * float(unit), np.nan)
    for _ in range(3):
        if (large := np.abs(seconds) >= 1e11).any():
            seconds[large] /= 1000
    return seconds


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
