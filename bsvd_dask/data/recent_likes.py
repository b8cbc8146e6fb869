"""Recent popularity: how many users liked each item in the last four weeks of a data set."""

import numpy as np

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.time_units import SECONDS_A_DAY, to_seconds, unit_for
from bsvd_dask.engine.runner import Runner
from bsvd_dask.io.times import comparable
from bsvd_dask.kernels.dispatch import bincount

RECENT_SECONDS = 28 * SECONDS_A_DAY
_NO_DATE = np.iinfo(np.int64).min  # NaT, as a number


def _latest(part: RatingColumns, dated: bool) -> float | None:
    """Return the partition's latest time as a number, or None if it has no time."""
    assert part.times is not None
    times = comparable(part.times)
    times = times[np.isfinite(times)] if times.dtype.kind == "f" else times
    latest = times.max().item() if len(times) else None
    return None if dated and latest == _NO_DATE else latest


def _count_since(part: RatingColumns, start: np.generic, threshold: float, n: int) -> np.ndarray:
    assert part.times is not None
    is_counted = (comparable(part.times) > start) & (part.ratings >= np.float32(threshold))
    return bincount(part.items[is_counted], n)


def count_recent_likes(
    ratings: EncodedRatings, threshold: float, runner: Runner
) -> np.ndarray | None:
    """Return each item's number of recent ratings that reach `threshold`, or None without times."""
    if not ratings.timed:
        return None
    ends = runner.gather(runner.map(_latest, ratings.parts, ratings.dated))
    end = max((end for end in ends if end is not None), default=None)
    if end is None:
        return None
    # The window is converted to the times' own unit, which is far cheaper than the reverse.
    start: np.generic
    if ratings.dated:
        start = np.int64(end - RECENT_SECONDS * 10**6)
    else:
        magnitude = np.array([max(abs(float(end)), 1.0)])
        seconds_in_one = to_seconds(magnitude, unit_for(magnitude[0]))[0] / magnitude[0]
        start = np.float64(end - RECENT_SECONDS / seconds_in_one)
    counts = runner.reduce(_count_since, ratings.parts, start, threshold, ratings.shape[1])
    return np.asarray(counts, np.float32)
