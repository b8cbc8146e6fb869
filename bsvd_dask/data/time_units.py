"""The times of a source, which are dates or numbers, as seconds."""

import numpy as np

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
