"""Recent popularity: how many users liked each item in the last four weeks of a data set."""

import numpy as np

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.time_units import SECONDS_A_DAY, to_seconds, unit_for
from bsvd_dask.engine.runner import Runner

RECENT_SECONDS = 28 * SECONDS_A_DAY


def _latest(part: RatingColumns) -> np.ndarray:
    """Return the partition's latest time as an array of one, or of none if it has no time."""
    assert part.times is not None
    latest = np.fmax.reduce(part.times, keepdims=True) if part.size else part.times
    return latest[np.isfinite(latest)]


def _count_since(part: RatingColumns, start: np.generic, threshold: float, n: int) -> np.ndarray:
    assert part.times is not None
    recent = part.take(np.flatnonzero(part.times > start))
    return np.bincount(recent.items[recent.ratings >= np.float32(threshold)], minlength=n)


def count_recent_likes(
    ratings: EncodedRatings, threshold: float, runner: Runner
) -> np.ndarray | None:
    """Return each item's number of recent ratings that reach `threshold`, or None without times."""
    if not ratings.timed:
        return None
    ends = np.concatenate(runner.gather(runner.map(_latest, ratings.parts)))
    if not len(ends):
        return None
    # The window is converted to the times' own unit, which is far cheaper than the reverse.
    end = ends.max()
    if ends.dtype.kind == "M":
        start = end - np.timedelta64(RECENT_SECONDS, "s")
    else:
        magnitude = np.array([max(abs(float(end)), 1.0)])
        seconds_in_one = to_seconds(magnitude, unit_for(magnitude[0]))[0] / magnitude[0]
        start = end - RECENT_SECONDS / seconds_in_one
    counts = runner.reduce(_count_since, ratings.parts, start, threshold, ratings.shape[1])
    return np.asarray(counts, np.float32)
