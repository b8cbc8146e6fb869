"""Telling positions in each user's history from the day or week numbers of a shared clock."""

import numpy as np

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.engine.runner import Runner

_SAMPLED_USERS = 256  # at least, if there are as many
_MIN_USERS = 10
_FEW_STEPS = 2  # On a clock of three or four days, users end this far apart by chance.
_MOST = 2 / 3  # not all, since a filter or a random split may have removed rows


def _sample(part: RatingColumns, step: int) -> RatingColumns:
    """Return the rows of every `step`-th user that have a time."""
    assert part.times is not None
    return part.take(np.flatnonzero((part.users % np.uint32(step) == 0) & np.isfinite(part.times)))


def _has_a_start(part: RatingColumns) -> int:
    """Return 1 if a time is as low as a first position. This spares most logs the sample."""
    assert part.times is not None
    return int((part.times <= 1).any())


def times_are_positions(events: EncodedRatings, runner: Runner) -> bool:
    """Return whether the times of `events` only count each user's own events.

    Such numbers start at 0 or 1 for most users, go on with few gaps, and end early for users with
    few events. On a clock, users start later, or skip days, or all go on to about the last day.
    """
    n_users = events.shape[0]
    if not events.timed or events.dated or n_users < _MIN_USERS:
        return False
    if not runner.reduce(_has_a_start, events.parts):
        return False
    samples = runner.map(_sample, events.parts, max(n_users // _SAMPLED_USERS, 1))
    sample = RatingColumns.concatenate(runner.gather(samples))
    assert sample.times is not None
    pairs = np.unique(sample.users + sample.times * 1j)  # Complex numbers sort by both parts.
    numbers = pairs.imag
    if not len(numbers) or (numbers % 1).any():
        return False
    _, starts, counts = np.unique(pairs.real, return_index=True, return_counts=True)
    firsts, lasts = numbers[starts], numbers[starts + counts - 1]
    start_again = np.isin(firsts, (0, 1)).mean() >= _MOST
    have_no_gaps = counts.sum() >= _MOST * (lasts - firsts + 1).sum()
    early, late = np.quantile(lasts, [0.1, 0.9])
    end_apart = early < min(_MOST * late, late - _FEW_STEPS)
    return bool(start_again and have_no_gaps and end_apart)
