"""The validation sample on which the list model learns its weights."""

from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.period import Period
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.kernels.cpu.sorting import best_first
from bsvd_dask.kernels.hashing import Stream, random_bits
from bsvd_dask.model.score_spec import Horizon

MIN_USERS = 50  # A smaller sample decides nothing.
# Users with few pairs say little each, so more of them are drawn.
_WANTED_PAIRS = 40_000
_FEWEST_DRAWN, _MOST_DRAWN = 2_000, 6_000
_MAX_USER_PAIRS = 4096  # A user with more is not typical, and would fill the sample.
HELD_SHARE = 0.2  # of a user's pairs or events
_LATEST_SHARE = 1 / 7  # This share of all events lies after the cut in time.
_AHEAD_ONE_IN = 4
OVERSAMPLING_BY_TIME = 4  # Most users have no pairs on one side of that cut, so more are drawn.


class Holdout(NamedTuple):
    """Some users' events in two parts, each with a row for every user and a total for each pair."""

    users: np.ndarray  # ascending
    history: CSR
    held: CSR
    # For each horizon, the held-out pairs that answer it. Some users may have none.
    targets: dict[Horizon, CSR]
    weights: np.ndarray  # how much each user counts in the mean of a metric
    cut: float | None = None  # if set, the targets of "ahead" are the events from this time on

    def take(self, rows: np.ndarray) -> "Holdout":
        """Return the sample of only some users. `rows` are their positions in `users`."""
        targets = {horizon: pairs.take(rows) for horizon, pairs in self.targets.items()}
        history, held = self.history.take(rows), self.held.take(rows)
        return Holdout(self.users[rows], history, held, targets, self.weights[rows], self.cut)

    def thinned(self, step: int) -> "Holdout":
        """Return the sample of every `step`-th user."""
        return self.take(np.arange(0, len(self.users), step))

    def usable(self) -> "Holdout":
        """Return the sample of the users who have pairs in both parts."""
        return self.take(np.flatnonzero((self.history.counts > 0) & (self.held.counts > 0)))


def sample_size(counts: np.ndarray, multiple: int = 1) -> int:
    """Return how many users to hold events out of. `counts` has every user's number of pairs.

    It aims at this `multiple` of the usual number of pairs.
    """
    return int(np.clip(multiple * _WANTED_PAIRS / counts.mean(), _FEWEST_DRAWN, _MOST_DRAWN))


def draw_users(counts: np.ndarray, wanted: int, seed: int) -> np.ndarray:
    """Draw up to `wanted` users who have enough pairs to spare one."""
    eligible = np.flatnonzero((counts >= 2) & (counts <= _MAX_USER_PAIRS))
    if len(eligible) <= wanted:
        return eligible
    draws = random_bits(eligible, seed, Stream.HOLDOUT)
    return eligible[draws < np.partition(draws, wanted)[wanted]]


def uniform_draws(pairs: CSR, seed: int) -> np.ndarray:
    """Return a uniform random number in [0, 1) for each entry."""
    bits = random_bits(np.arange(len(pairs.indices)), seed, Stream.HOLDOUT + 1)
    return np.asarray((bits >> np.uint64(11)) * 2.0**-53)


def ranks_in_rows(pairs: CSR, keys: np.ndarray) -> np.ndarray:
    """Return each entry's place in its row, from 0, by descending finite `keys`."""
    ranks = np.empty(len(keys), np.int64)
    ranks[best_first(pairs.counts, keys)] = np.arange(len(keys)) - np.repeat(
        pairs.indptr[:-1], pairs.counts
    )
    return ranks


def hold_out_at_random(
    users: np.ndarray, pairs: CSR, item_counts: np.ndarray, confidence: Confidence, seed: int
) -> Holdout:
    """Hold out a fifth of the `pairs` of `users`, and at least one pair of each.

    A short row thus gives more than its share, and its user gets a lower weight to match. Of a pair
    that stays and has several events, a fifth of those is held out by chance, as repeats.
    """
    draws = uniform_draws(pairs, seed)
    is_held = ranks_in_rows(pairs, draws) % round(1 / HELD_SHARE) == 0
    is_held &= item_counts[pairs.indices] > 1
    history, held = pairs.where(~is_held), pairs.where(is_held)
    if confidence.events:
        n_events = confidence.full_events(history).round()
        chance = (n_events > 1) * (1 - (1 - HELD_SHARE) ** n_events.clip(1))
        held = held.merged(history.where(uniform_draws(history, seed + 1) < chance))
    weights = np.minimum(pairs.counts * HELD_SHARE, 1)
    return Holdout(users, history, held, {"ahead": held}, weights).usable()


def _liked(events: CSR, confidence: Confidence) -> tuple[CSR, np.ndarray]:
    """Return the events that would be hits and have a time, and those times."""
    assert events.times is not None
    is_liked = confidence.liked(events) & np.isfinite(events.times)
    return events.where(is_liked), events.times[is_liked]


def _hit_times(extreme: np.ufunc, events: CSR, confidence: Confidence) -> np.ndarray:
    """Return the `np.minimum` or `np.maximum` of the times of each row's hits, or NaN for none."""
    liked, times = _liked(events, confidence)
    return liked.reduce_rows(extreme, times, np.nan)


def _split(
    users: np.ndarray, events: CSR, cuts: np.ndarray, confidence: Confidence, ahead: np.ndarray
) -> Holdout:
    """Hold out each user's `events` from their time in `cuts` on.

    Their first basket with a hit answers "next". All answer "ahead", for the users whom the mask
    `ahead` marks.
    """
    totals, is_held = confidence.types.totals, events.times >= np.repeat(cuts, events.counts)
    later = events.where(is_held)
    firsts = _hit_times(np.minimum, later, confidence)
    held, first = totals(later), totals(later.where(np.repeat(firsts, later.counts) == later.times))
    targets: dict[Horizon, CSR] = {"ahead": held.mask_rows(ahead), "next": first}
    return Holdout(
        users, totals(events.where(~is_held)), held, targets, np.ones(len(users))
    ).usable()


def hold_out_last(users: np.ndarray, events: CSR, confidence: Confidence) -> Holdout:
    """Hold out each user's last basket or, for one user in four, the latest fifth of their events.

    Only the latter answer "ahead".
    """
    liked, times = _liked(events, confidence)
    cuts, filled = np.full(len(users), np.inf), liked.counts > 0
    ahead = np.arange(len(users)) % _AHEAD_ONE_IN == 0
    places = liked.indptr[:-1] + (ahead * HELD_SHARE * (liked.counts - 1)).astype(np.int64)
    cuts[filled] = times[best_first(liked.counts, times)[places[filled]]]
    return _split(users, events, cuts, confidence, ahead)


def _spread(marks: np.ndarray, most: int) -> np.ndarray:
    """Return up to `most` positions of the mask `marks`, evenly spaced."""
    positions = np.flatnonzero(marks)
    n = min(most, len(positions))
    return positions[np.arange(n) * len(positions) // max(n, 1)]


def cut_in_time(pairs: CSR, confidence: Confidence, period: Period) -> float:
    """Return the time from which the latest seventh of `pairs` date, or infinity if none does."""
    _, times = _liked(pairs, confidence)
    times = times[(times >= period.lowest) & (times <= period.horizon)]
    return float(np.quantile(times, 1 - _LATEST_SHARE)) if len(times) else np.inf


def hold_out_by_time(
    users: np.ndarray, events: CSR, confidence: Confidence, cut: float, size: int
) -> Holdout | None:
    """Hold out the `events` from the time `cut` on, for up to `size` of `users`.

    Users who were last active before the cut are added, and give their last basket. Returns None
    if too few users have events on both sides.
    """
    assert events.times is not None
    firsts = events.reduce_rows(np.minimum, np.nan_to_num(events.times, nan=-np.inf), np.nan)
    lasts = _hit_times(np.maximum, events, confidence)
    spanning = _spread((firsts < cut) & (cut <= lasts), size)
    if len(spanning) < MIN_USERS:
        return None
    earlier = _spread((firsts < lasts) & (lasts < cut), max(size - len(spanning), size // 3))
    rows = np.union1d(spanning, earlier)
    cuts, ahead = np.minimum(lasts[rows], cut), lasts[rows] >= cut
    return _split(users[rows], events.take(rows), cuts, confidence, ahead)._replace(cut=cut)
