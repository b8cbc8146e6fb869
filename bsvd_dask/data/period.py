"""The period that a log covers, estimated so that neither one user nor a wrong clock can move it.

Whatever needs a log's beginning, its length or its present takes it from here.
"""

from typing import NamedTuple

import numpy as np

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.time_units import SECONDS_A_DAY, count_magnitudes, to_seconds, unit_for
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputWarning, warn
from bsvd_dask.io.times import comparable

_SAMPLE_SIZE = 2**17
_YEAR = 365 * SECONDS_A_DAY
_LONGEST_PAUSE = 20 * _YEAR  # No log goes on after a longer gap, however many users it has.
QUORUM = 5  # A log has reached a time once this many users have, and one user in a thousand.
_STRAY_SHARE = 0.1  # A greater share of all times before a long gap is a real part of the log.


class Period(NamedTuple):
    """The time that a log covers, in seconds."""

    start: float  # Nearly all rows lie between this and `end`.
    end: float  # This is the present, from which ages count.
    horizon: float  # Too few users go on past this for their times to count as the latest.
    lowest: float  # A time below this or above `highest` is odd: it cannot belong to the log.
    highest: float

    @property
    def length(self) -> float:
        """The seconds from `start` to `end`."""
        return self.end - self.start

    def is_odd(self, seconds: np.ndarray) -> np.ndarray:
        """Mark the times that lie far outside the period. A missing time is not odd."""
        return np.isfinite(seconds) & ((seconds < self.lowest) | (seconds > self.highest))


def _long_gap(span: np.ndarray | float) -> np.ndarray:
    """Return the seconds by which a time must lie apart from a log of this `span` to be odd."""
    return np.asarray(np.clip(span, _YEAR, _LONGEST_PAUSE))


def _in_main_era(users: np.ndarray, times: np.ndarray) -> np.ndarray | slice:
    """Select the times of one era, where eras lie more than `_LONGEST_PAUSE` apart.

    A wrong clock has few users and a placeholder has few values, so the era with many of both wins.
    """
    distinct = np.unique(times)
    starts = distinct[1:][np.diff(distinct) > _LONGEST_PAUSE]
    if not len(starts):
        return slice(None)
    eras = np.searchsorted(starts, times, "right")
    n_users = np.bincount(np.unique(eras.astype(np.int64) << 32 | users) >> 32)
    n_values = np.bincount(np.searchsorted(starts, distinct, "right"))
    return np.flatnonzero(eras == np.lexsort((n_users, np.minimum(n_users, n_values)))[-1])


def _horizon(users: np.ndarray, times: np.ndarray) -> float:
    """Return the time that a quorum of users has reached, plus room for the few who are ahead.

    The room is a day, or longer in a quiet log: the time in which three more quorums were seen.
    """
    latest = np.full(int(users.max()) + 1, -np.inf)
    np.maximum.at(latest, users, times)
    latest = np.sort(latest[latest > -np.inf])[::-1]
    quorum = max(min(QUORUM, (len(latest) + 3) // 4), len(latest) // 1000)
    reached, earlier = latest[quorum - 1], latest[min(4 * quorum, len(latest)) - 1]
    return float(reached + max(reached - earlier, SECONDS_A_DAY))


def find_period(users: np.ndarray, times: np.ndarray) -> Period | None:
    """Estimate the period from a sample of rows, in seconds. Return None if none has a time."""
    users, times = users[known := np.isfinite(times)], times[known]
    if not len(times):
        return None
    users, times = users[era := _in_main_era(users, times)], times[era]
    times = np.sort(times[times <= (horizon := _horizon(users, times))])
    early = times[: int(_STRAY_SHARE * len(times)) + 1]
    if len(gaps := np.flatnonzero(np.diff(early) > _long_gap(times[-1] - early[1:]))):
        times = times[gaps[-1] + 1 :]
    start, end = np.quantile(times, [0.02, 0.999], method="nearest").tolist()
    margin = _long_gap(times[-1] - times[0])
    highest = float(times[-1] + margin)
    return Period(start, end, min(horizon, highest), float(times[0] - margin), highest)


def _sample_entries(part: CSR, place: tuple[int, slice]) -> tuple[np.ndarray, np.ndarray]:
    first_user, entries = place
    if part.times is None:
        return np.empty(0, np.int64), np.empty(0)
    positions = np.arange(*entries.indices(len(part.times)), like=part.times)
    return np.searchsorted(part.indptr, positions, "right") + (first_user - 1), part.times[
        positions
    ]


def period_of(matrix: UserMatrix) -> Period | None:
    """Return the period of a matrix's entries, or None if they have no times."""
    slices = matrix.every_nth(matrix.n_entries // _SAMPLE_SIZE + 1)
    samples = matrix.compute(_sample_entries, each=list(zip(matrix.bounds, slices, strict=False)))
    return find_period(*map(np.concatenate, zip(*samples, strict=True)))


def _range_between(part: CSR, lowest: float, highest: float) -> tuple[float, float]:
    times = np.empty(0) if part.times is None else part.times
    within = (times >= lowest) & (times <= highest)
    return times.min(initial=np.inf, where=within), times.max(initial=-np.inf, where=within)


def time_range(matrix: UserMatrix, lowest: float, highest: float) -> tuple[float, float]:
    """Return the first and the last of a matrix's times that lie between two bounds."""
    firsts, lasts = zip(*matrix.compute(_range_between, lowest, highest), strict=True)
    return float(min(firsts)), float(max(lasts))


class SourcePeriod(NamedTuple):
    """The period of a source, whose times are still dates or numbers in its own unit."""

    period: Period
    unit: float  # as `to_seconds` takes it
    per_second: float  # what a second adds to the source's times, when they are `comparable`


def _sample_rows(part: RatingColumns, step: int) -> tuple[np.ndarray, np.ndarray]:
    assert part.times is not None
    return part.users[::step].copy(), comparable(part.times[::step].copy())


def _as_read(numbers: np.ndarray, dated: bool) -> np.ndarray:
    """Undo `comparable`."""
    return numbers.view("datetime64[us]") if dated else numbers


def period_of_source(ratings: EncodedRatings, runner: Runner) -> SourcePeriod | None:
    """Return the period of `ratings`, or None if they have no times."""
    if not ratings.timed:
        return None
    step = len(ratings) // _SAMPLE_SIZE + 1
    samples = runner.gather(runner.map(_sample_rows, ratings.parts, step))
    users, numbers = map(np.concatenate, zip(*samples, strict=True))
    times = _as_read(numbers, ratings.dated)
    seconds = to_seconds(times, unit := unit_for(count_magnitudes(times)))
    if (period := find_period(users, seconds)) is None:
        return None
    at_end = float(numbers[np.argmax(seconds == period.end)])
    per_second = float(f"{at_end / period.end:.12g}") if period.end else 1 / unit
    return SourcePeriod(period, unit, 1e6 if ratings.dated else per_second)


def _outside(part: RatingColumns, lowest: float, highest: float) -> np.ndarray:
    assert part.times is not None
    numbers = comparable(part.times)
    outside: np.ndarray = numbers[(numbers < lowest) | (numbers > highest)]
    return outside


def count_odd_times(ratings: EncodedRatings, runner: Runner) -> int:
    """Return the number of `ratings` whose time lies far outside their period."""
    if (found := period_of_source(ratings, runner)) is None:
        return 0
    period, unit, per_second = found
    # Only these rows are converted. They may be missing, or be usual times in another unit.
    bounds = period.lowest * per_second, period.highest * per_second
    numbers = np.concatenate(runner.gather(runner.map(_outside, ratings.parts, *bounds)))
    return int(np.count_nonzero(period.is_odd(to_seconds(_as_read(numbers, ratings.dated), unit))))


def odd_times_message(n_odd: int, n_rows: int) -> str:
    """Return the warning about times that lie far outside a log's period."""
    return (
        f"{n_odd:,} of {n_rows:,} times lie far from all the others, as those of a wrong clock do. "
        "Their rows are used, but their times do not move the present or any trend."
    )


def warn_of_odd_times(new: CSR, log: UserMatrix) -> None:
    """Warn of the `new` entries whose times lie far outside the period of the whole `log`."""
    if new.times is None or (period := period_of(log)) is None:
        return
    if n_odd := int(np.count_nonzero(period.is_odd(new.times))):
        warn(InputWarning(odd_times_message(n_odd, len(new.times))))
