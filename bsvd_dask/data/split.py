"""Holding ratings out for a test."""

from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from bsvd_dask import checks
from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.encoded import EncodedRatings, drop_unused_ids
from bsvd_dask.engine.order_statistics import order_statistics, sortable
from bsvd_dask.engine.runner import Runner
from bsvd_dask.engine.shuffle import Columns, mark_rows
from bsvd_dask.io.times import comparable
from bsvd_dask.kernels.hashing import Stream, random_bits


class NoUserToSplitError(ValueError):
    """A split per user would hold out nothing."""


@dataclass(frozen=True)
class Split:
    """The arguments of `Ratings.split`."""

    test_size: Any
    by: str
    per_user: int | None
    seed: int
    fold: tuple[int, int] | None = None  # hold out this one of so many, instead of `test_size`

    def __post_init__(self) -> None:
        checks.choice("by", self.by, ("random", "time"))
        checks.seed(self.seed)
        if self.per_user is not None:
            checks.whole("per_user", self.per_user, 1)
        elif isinstance(self.test_size, Integral):
            checks.whole("test_size", self.test_size, 1)
        elif not (isinstance(self.test_size, Real) and 0 < float(self.test_size) < 1):
            raise ValueError(
                f"test_size must be a share between 0 and 1, or a count, not {self.test_size!r}."
            )


def _lots(part: RatingColumns, seed: int) -> np.ndarray:
    """A distinct random number for each pair, whatever its place in the source."""
    return random_bits(
        part.users.astype(np.uint64) << np.uint64(32) | part.items, seed, Stream.SPLIT
    )


def _keys(part: RatingColumns, split: Split) -> np.ndarray:
    """The ratings with the highest keys are held out."""
    if split.by == "time":
        assert part.times is not None
        return sortable(comparable(part.times))
    return _lots(part, split.seed)


def _mark(keys: np.ndarray, first: int, last: int = 2**64 - 1) -> np.ndarray:
    return (keys >= np.uint64(first)) & (keys <= np.uint64(last))


def _mark_by_cut(table: EncodedRatings, split: Split, runner: Runner) -> list[Any]:
    n, size = len(table), split.test_size
    held = int(size) if isinstance(size, Integral) else round(n * size)
    ranks = [n - held]
    if split.fold is not None:
        number, count = split.fold
        if n < count:
            raise ValueError(f"{n} ratings are too few for {count} folds. Pass more ratings.")
        ranks = [n * number // count, n * (number + 1) // count - 1]
    elif not 0 < held < n:
        raise ValueError(
            f"test_size={size} of {n:,} ratings leaves the {'training' if held else 'test'} part "
            "empty. Choose another test_size."
        )
    keys = runner.map(_keys, table.parts, split)
    return runner.map(_mark, keys, *order_statistics(runner, keys, ranks, 64, np.asarray))


def _ranked(part: RatingColumns, split: Split) -> Columns:
    return part.users, _lots(part, split.seed), _keys(part, split), np.arange(len(part.users))


def _by_user(piece: Columns, n_buckets: int) -> np.ndarray:
    return piece[0] & np.uint32(n_buckets - 1)


def _last_of_each_user(bucket: Columns, split: Split) -> np.ndarray:
    """The rows of each user's last `per_user` ratings. A user with no more keeps them all."""
    count, order = split.per_user or 0, np.lexsort((*bucket[1:], bucket[0]))
    users = bucket[0][order]
    starts, stops = np.searchsorted(users, users), np.searchsorted(users, users, "right")
    return order[(stops - starts > count) & (stops - np.arange(len(order)) <= count)]


def _mark_per_user(table: EncodedRatings, split: Split, runner: Runner) -> list[Any]:
    return mark_rows(runner, table.parts, _ranked, _by_user, _last_of_each_user, split)


def split_table(
    table: EncodedRatings, split: Split, runner: Runner
) -> tuple[EncodedRatings, EncodedRatings]:
    """The training part and the test part."""
    if split.by == "time" and not table.timed:
        raise ValueError(
            'These ratings have no times. Name them with timestamp=, or use by="random".'
        )
    marks = (_mark_per_user if split.per_user else _mark_by_cut)(table, split, runner)
    sides = []
    for held_out in (False, True):
        side = replace(table, parts=list(table.parts)).filter(runner, marks, held_out)
        if not len(side) and split.per_user:
            raise NoUserToSplitError(
                f"No user has more than per_user={split.per_user} ratings. Hold out fewer."
            )
        if not len(side):
            raise ValueError(
                "Too many ratings share the earliest time to cut there. Lower test_size."
            )
        sides.append(replace(drop_unused_ids(side, runner), skipped=0, repeats=0))
    return sides[0], sides[1]
