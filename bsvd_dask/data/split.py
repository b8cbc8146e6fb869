"""Train/test splits: random holdout, a temporal cut, leave-k-out per user, and k-fold.

Each rating gets a 64-bit key, which is its time or a seeded hash of its (user, item) pair. The
test part is the ratings with the highest keys, overall or for each user. A fold of a k-fold split
is a range of keys. No key depends on row order or partitioning, so no split does.

Events may repeat a pair. Only a cut in time parts a pair's events; other splits count pairs.
Positions have no common clock, so a cut in time falls at the same share of each user's history.
"""

from dataclasses import dataclass, replace
from numbers import Integral, Real

import numpy as np

from bsvd_dask import checks
from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.encoded import EncodedRatings, drop_unused_ids
from bsvd_dask.data.repeats import consume_dropping_repeats
from bsvd_dask.data.time_units import count_magnitudes, parse_time, to_seconds, unit_for
from bsvd_dask.engine.graph import Handle
from bsvd_dask.engine.order_statistics import order_statistics, sortable
from bsvd_dask.engine.runner import Runner
from bsvd_dask.engine.shuffle import Columns, mark_rows
from bsvd_dask.errors import InputError, InputWarning, warn
from bsvd_dask.io.times import comparable
from bsvd_dask.kernels.dispatch import lexsort
from bsvd_dask.kernels.hashing import Stream, random_bits

_FEW_RETURN = 0.05  # With less than this share of its users in training, a test says little.


class NoUserToSplitError(InputError):
    """A split per user would hold out nothing, because no user has enough ratings."""


@dataclass(frozen=True)
class Split:
    """Which ratings to hold out. `Ratings.split` describes the fields, which are checked here."""

    test_size: float  # a share or, as an integer, a count
    by: str
    per_user: int | None
    seed: int
    fold: tuple[int, int] | None = None  # (n, k): hold out fold n of k, instead of `test_size`
    events: bool = False  # whether pairs may repeat
    at: object = None  # hold out all from this time on, instead of `test_size`
    positions: bool = False  # whether the times only order each user's events

    def __post_init__(self) -> None:
        checks.choice("by", self.by, ("random", "time"))
        checks.seed(self.seed)
        if self.at is not None:
            parse_time(self.at)
            if self.per_user is not None:
                message = "at= cuts all users at one time, so it does not go with per_user=."
                raise InputError(message, "at", "per_user")
        if self.per_user is not None:
            checks.whole("per_user", self.per_user, 1)
        elif isinstance(self.test_size, Integral):
            checks.whole("test_size", self.test_size, 1)
        elif not (isinstance(self.test_size, Real) and 0 < float(self.test_size) < 1):
            raise InputError(
                f"test_size must be a share between 0 and 1, or a count, not {self.test_size!r}.",
                "test_size",
            )


def _random_keys(part: RatingColumns, seed: int) -> np.ndarray:
    """Return a seeded uint64 hash of each row's pair. Different pairs never share one."""
    pairs = part.users.astype(np.uint64) << np.uint64(32) | part.items
    return random_bits(pairs, seed, Stream.SPLIT)


def _split_keys(part: RatingColumns, split: Split) -> np.ndarray:
    """Return each row's uint64 key. The rows with the highest keys are held out."""
    if split.by == "time":
        assert part.times is not None
        return sortable(comparable(part.times))
    return _random_keys(part, split.seed)


def _in_range(keys: np.ndarray, lowest: int, highest: int = 2**64 - 1) -> np.ndarray:
    return (keys >= np.uint64(lowest)) & (keys <= np.uint64(highest))


def _test_count(n: int, test_size: float) -> int:
    """Return how many of `n` ratings to hold out, which leaves neither part empty."""
    n_test = int(test_size) if isinstance(test_size, Integral) else round(n * test_size)
    if not 0 < n_test < n:
        raise InputError(
            f"test_size={test_size} of {n:,} ratings leaves the "
            f"{'training' if n_test else 'test'} part empty. Choose another test_size.",
            "test_size",
        )
    return n_test


def _test_masks_overall(ratings: EncodedRatings, split: Split, runner: Runner) -> list[Handle]:
    """Return a mask of the test rows for each partition, from one range of keys for all users."""
    counted = ratings
    if split.events and split.by != "time":
        counted = consume_dropping_repeats(replace(ratings, parts=list(ratings.parts)), runner)
    n = len(counted)
    if split.fold is not None:
        fold, n_folds = split.fold
        if n < n_folds:
            raise ValueError(f"{n} ratings are too few for {n_folds} folds. Pass more ratings.")
        ranks = [n * fold // n_folds, n * (fold + 1) // n_folds - 1]  # of its first and last key
    else:
        ranks = [n - _test_count(n, split.test_size)]  # of the lowest key in the test part
    keys = runner.map(_split_keys, ratings.parts, split)
    counted_keys = keys if counted is ratings else runner.map(_split_keys, counted.parts, split)
    key_range = order_statistics(runner, counted_keys, ranks, 64, np.asarray)
    return runner.map(_in_range, keys, *key_range)


def _magnitudes(part: RatingColumns) -> np.ndarray:
    assert part.times is not None
    return count_magnitudes(part.times)


def time_unit(ratings: EncodedRatings, runner: Runner) -> float:
    """Return the seconds in 1 of the numeric times of `ratings`, which must have times."""
    return 1 if ratings.dated else unit_for(runner.reduce(_magnitudes, ratings.parts))


def _is_from(part: RatingColumns, start: float, unit: float) -> np.ndarray:
    assert part.times is not None
    return to_seconds(part.times, unit) >= start


def _test_masks_from_time(ratings: EncodedRatings, split: Split, runner: Runner) -> list[Handle]:
    """Mark each partition's rows from `split.at` on. A row with no time counts as earlier."""
    unit = time_unit(ratings, runner)
    (start,) = to_seconds(parse_time(split.at), unit)
    return runner.map(_is_from, ratings.parts, start, unit)


def _keys_by_user(part: RatingColumns, split: Split) -> Columns:
    """Return each row's user, a random key that breaks ties, its split key, and its position."""
    tie_breakers = _random_keys(part, split.seed)
    return part.users, tie_breakers, _split_keys(part, split), np.arange(part.size, like=part.users)


def _bucket_of_user(columns: Columns, n_buckets: int) -> np.ndarray:
    return columns[0] & np.uint32(n_buckets - 1)


def _last_of_each_user(bucket: Columns, split: Split) -> np.ndarray:
    """Return the positions of the `per_user` highest keys of each user who has more than that."""
    users, tie_breakers, keys = bucket
    n_test = split.per_user or 0
    order = lexsort((tie_breakers, keys, users))
    users = users[order]
    starts = np.searchsorted(users, users, "left")
    stops = np.searchsorted(users, users, "right")
    has_enough = stops - starts > n_test
    among_last = stops - np.arange(len(order), like=order) <= n_test
    return order[has_enough & among_last]


def _events_of_last_pairs(bucket: Columns, split: Split) -> np.ndarray:
    """`_last_of_each_user` for events. A pair has the highest key of its rows."""
    users, tie_breakers, keys = bucket
    distinct, first_rows, pairs = np.unique(tie_breakers, return_index=True, return_inverse=True)
    pair_keys = keys[first_rows]
    np.maximum.at(pair_keys, pairs, keys)
    last = _last_of_each_user((users[first_rows], distinct, pair_keys), split)
    return np.flatnonzero(np.isin(pairs, last))


def _keys_in_history(part: RatingColumns, split: Split) -> Columns:
    """Return each row's user, a random number for that user, its split key, and its position."""
    draws = random_bits(part.users.astype(np.uint64), split.seed, Stream.SPLIT)
    return part.users, draws, _split_keys(part, split), np.arange(part.size)


def _stretch_of_each_history(bucket: Columns, split: Split) -> np.ndarray:
    """Return the rows in the last `test_size`, or in the `fold`, of their user's history.

    Rows with one key, such as a basket, stay together, and a user's first are never chosen. Where
    a bound falls among such rows, the user's random number decides, so the share is right overall.
    """
    users, draws, keys = bucket
    order = lexsort((keys, users))
    users, keys = users[order], keys[order]
    starts_basket = np.ones(len(order), bool)
    starts_basket[1:] = (users[1:] != users[:-1]) | (keys[1:] != keys[:-1])
    baskets = starts_basket.cumsum() - 1
    first, stop = np.searchsorted(users, users), np.searchsorted(users, users, "right")
    n_before = np.flatnonzero(starts_basket)[baskets] - first
    within = (draws[order] >> np.uint64(40)) / 2**24 * np.bincount(baskets)[baskets]
    to_go = 1 - (n_before + within) / (stop - first)  # the share of the history
    most, least = split.test_size, 0.0
    if split.fold is not None:
        most, least = (1 - (split.fold[0] + n) / split.fold[1] for n in range(2))
    return order[(n_before > 0) & (least < to_go) & (to_go <= most)]


def _test_masks_by_position(ratings: EncodedRatings, split: Split, runner: Runner) -> list[Handle]:
    """Return a mask of the test rows for each partition, from each user's own positions."""
    if isinstance(split.test_size, Integral):
        split = replace(split, test_size=_test_count(len(ratings), split.test_size) / len(ratings))
    choose = _stretch_of_each_history
    return mark_rows(runner, ratings.parts, _keys_in_history, _bucket_of_user, choose, split)


def _test_masks_per_user(ratings: EncodedRatings, split: Split, runner: Runner) -> list[Handle]:
    """Return a mask of the test rows for each partition, for a leave-k-out split."""
    choose = _events_of_last_pairs if split.events else _last_of_each_user
    return mark_rows(runner, ratings.parts, _keys_by_user, _bucket_of_user, choose, split)


def _warn_if_few_users_span(train: EncodedRatings, test: EncodedRatings) -> None:
    if np.mean(train.ids[0].locate(test.ids[0].values) >= 0) < _FEW_RETURN:
        message = (
            "Hardly any user of the test has events before the cut in time, as in a log of short "
            "sessions, so the scores say little about personal lists. Hold out each user's last "
            'item by a split with per_user=1, or draw pairs at random with by="random".'
        )
        warn(InputWarning(message, "per_user", "by"))


def train_test_split(
    ratings: EncodedRatings, split: Split, runner: Runner
) -> tuple[EncodedRatings, EncodedRatings]:
    """Return the training part and the test part, each with its own ids and codes."""
    if split.by == "time" and not ratings.timed:
        raise InputError(
            'These ratings have no times. Name them with timestamp=, or use by="random".',
            "timestamp",
            "by",
        )
    if split.per_user:
        find_test_rows = _test_masks_per_user
    elif split.at is not None:
        find_test_rows = _test_masks_from_time
    elif split.by == "time" and split.positions:
        find_test_rows = _test_masks_by_position
    else:
        find_test_rows = _test_masks_overall
    test_masks = find_test_rows(ratings, split, runner)

    def select(*, test: bool) -> EncodedRatings:
        spare = replace(ratings, parts=list(ratings.parts))
        selected = spare.consume_filtering(runner, test_masks, keep=test)
        if not len(selected) and split.per_user:
            raise NoUserToSplitError(
                f"No user has more than per_user={split.per_user} items. Hold out fewer.",
                "per_user",
            )
        if not len(selected) and split.at is not None:
            raise InputError(
                f"No row lies {'at or after' if test else 'before'} at={split.at!r}. Choose a time "
                "within the data, written as 2024-12-31.",
                "at",
            )
        if not len(selected):
            raise InputError(
                "Too many rows share the earliest time to cut there. Choose another "
                'test_size, or use by="random".',
                "test_size",
                "by",
            )
        return replace(drop_unused_ids(selected, runner), skipped=0, repeats=0)

    train, test = select(test=False), select(test=True)
    if split.events and split.by == "time":
        _warn_if_few_users_span(train, test)
    return train, test
