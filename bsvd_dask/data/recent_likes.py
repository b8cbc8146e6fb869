"""Recent popularity: how many users liked each item in the last four weeks of a data set."""

import numpy as np

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.period import period_of_source
from bsvd_dask.data.time_units import SECONDS_A_DAY
from bsvd_dask.engine.runner import Runner
from bsvd_dask.io.times import comparable
from bsvd_dask.kernels.dispatch import bincount

RECENT_SECONDS = 28 * SECONDS_A_DAY


def _latest(part: RatingColumns, horizon: float) -> float:
    """Return the partition's latest time up to `horizon`, as a `comparable` number."""
    assert part.times is not None
    times = comparable(part.times)
    times = times[times <= horizon]
    return float(times.max()) if len(times) else -np.inf


def _count_between(
    part: RatingColumns, start: float, end: float, threshold: float, n_items: int
) -> np.ndarray:
    assert part.times is not None
    times = comparable(part.times)
    is_counted = (times > start) & (times <= end) & (part.ratings >= np.float32(threshold))
    return bincount(part.items[is_counted], n_items)


def count_recent_likes(
    ratings: EncodedRatings, threshold: float, runner: Runner
) -> np.ndarray | None:
    """Return each item's number of recent ratings that reach `threshold`, or None without times."""
    if (found := period_of_source(ratings, runner)) is None:
        return None
    # The window is converted to the times' own unit, which is far cheaper than the reverse.
    period, _, per_second = found
    end = max(runner.gather(runner.map(_latest, ratings.parts, period.horizon * per_second)))
    start = end - RECENT_SECONDS * per_second
    counts = runner.reduce(_count_between, ratings.parts, start, end, threshold, ratings.shape[1])
    return np.asarray(counts, np.float32)
