"""The small validation sample on which the list model tunes itself."""

from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.period import Period
from bsvd_dask.kernels.cpu.sorting import sort_by_pair
from bsvd_dask.kernels.hashing import Stream, random_bits

# Users with few pairs say little each, so more of them are drawn.
_WANTED_PAIRS = 40_000
_FEWEST_DRAWN, _MOST_DRAWN = 2_000, 6_000
_MAX_USER_PAIRS = 4096  # A user with more is not typical, and would fill the sample.
_ONE_IN = 5  # One in this many of a user's pairs is held out.
_LATEST_SHARE = 0.1  # This share of all pairs lies after the cut in time.
_OVERSAMPLING_BY_TIME = 4  # Most users have no pairs on one side of that cut, so more are drawn.


class Holdout(NamedTuple):
    """Some users' pairs, in two parts. Each user has a pair in both."""

    users: np.ndarray  # ascending
    history: CSR  # a row for each of `users`
    held: CSR  # likewise
    weights: np.ndarray  # how much each user counts in the mean of a metric
    cut: float | None = None  # if set, `held` has the pairs from this time on

    def take(self, rows: np.ndarray) -> "Holdout":
        """Return the sample of only some users. `rows` are their positions in `users`."""
        history, held = self.history.take(rows), self.held.take(rows)
        return Holdout(self.users[rows], history, held, self.weights[rows], self.cut)

    def thinned(self, step: int) -> "Holdout":
        """Return the sample of every `step`-th user."""
        return self.take(np.arange(0, len(self.users), step))


def draw_users(counts: np.ndarray, seed: int, *, by_time: bool) -> np.ndarray:
    """Draw users who have enough pairs to spare one. `counts` has every user's number of pairs."""
    wanted = int(np.clip(_WANTED_PAIRS / counts.mean(), _FEWEST_DRAWN, _MOST_DRAWN))
    wanted *= _OVERSAMPLING_BY_TIME if by_time else 1
    eligible = np.flatnonzero((counts >= 2) & (counts <= _MAX_USER_PAIRS))
    if len(eligible) <= wanted:
        return eligible
    lots = random_bits(eligible, seed, Stream.HOLDOUT)
    return eligible[lots < np.partition(lots, wanted)[wanted]]


def _split(
    users: np.ndarray, rows: CSR, is_held: np.ndarray, weights: np.ndarray, most: int
) -> Holdout:
    """Split `rows` by the mask `is_held`. Keep up to `most` users who have pairs in both parts."""
    history, held = rows.where(~is_held), rows.where(is_held)
    usable = np.flatnonzero((history.counts > 0) & (held.counts > 0))
    step = max(-(-len(usable) // most), 1)
    return Holdout(users, history, held, weights).take(usable[::step])


def hold_out_at_random(users: np.ndarray, rows: CSR, item_counts: np.ndarray, seed: int) -> Holdout:
    """Hold out a fifth of the `rows` of `users`, and at least one pair of each.

    A short row thus gives more than its share, and its user gets a lower weight to match.
    """
    positions = np.arange(len(rows.indices)) - np.repeat(rows.indptr[:-1], rows.counts)
    lots = random_bits(np.arange(len(positions)), seed, Stream.HOLDOUT + 1) >> np.uint64(32)
    _, _, shuffled = sort_by_pair([(rows.rows, lots.astype(np.uint32))], (len(rows), 2**32))
    is_held = np.zeros(len(positions), bool)
    is_held[shuffled[positions % _ONE_IN == 0]] = True
    is_held &= item_counts[rows.indices] > 1
    weights = np.minimum(rows.counts / _ONE_IN, 1)
    return _split(users, rows, is_held, weights, _MOST_DRAWN)


def hold_out_latest(users: np.ndarray, rows: CSR, period: Period) -> Holdout:
    """Hold out the latest tenth of the `rows` of `users`, by one cut in time for all of them.

    Pairs that are dated after the horizon of the `period` go into neither part.
    """
    assert rows.times is not None
    rows = rows.where(~(rows.times > period.horizon))
    assert rows.times is not None
    known_times = rows.times[rows.times >= period.lowest]
    cut = float(np.quantile(known_times, 1 - _LATEST_SHARE)) if len(known_times) else np.inf
    holdout = _split(users, rows, rows.times >= cut, np.ones(len(users)), 2 * _FEWEST_DRAWN)
    return holdout._replace(cut=cut)
