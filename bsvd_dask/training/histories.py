"""All users' histories, in partitions that stay on the workers, and statistics of their items."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import getitem
from typing import NamedTuple

import numpy as np

from bsvd_dask.blocks.by_user import RatingsByUser
from bsvd_dask.data.csr import CSR
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner, power_of_two
from bsvd_dask.inference.batches import Batches
from bsvd_dask.kernels.cpu.sorting import bincount, take
from bsvd_dask.model.confidence import Confidence, decay

_PARTITION_ENTRIES = 2**21
_MIN_ENTRIES_PER_ITEM = 32  # in a partition, whose tasks return a row for every item
_MAX_PARTITIONS = 2**10
_SAMPLED_TIMES = 2**17
_TREND_PRIOR = 3  # each item counts as having this many more users, with no trend


def partitions_for(shape: tuple[int, int], n_entries: int) -> Batches:
    """Choose the partitions from the data alone, so that sums have one order on any cluster."""
    size = max(_PARTITION_ENTRIES, _MIN_ENTRIES_PER_ITEM * shape[1])
    return Batches(shape[0], power_of_two(min(n_entries / size, shape[0], _MAX_PARTITIONS)))


class ItemCounts(NamedTuple):
    """Two float32 numbers for each item."""

    users: np.ndarray
    likes: np.ndarray  # the users who like it


class Period(NamedTuple):
    """The time that some events span, in seconds."""

    end: float
    length: float


def count_items(pairs: CSR, n_items: int, confidence: Confidence) -> np.ndarray:
    """Return the fields of `ItemCounts` for one matrix, as the rows of an integer array."""
    users = bincount(pairs.indices, n_items)
    if confidence.events:
        return np.stack([users, users])
    # One count over twice the columns is quicker than selecting the likes first.
    by_liking = bincount(2 * pairs.indices + confidence.liked(pairs), 2 * n_items)
    return np.stack([users, by_liking[1::2]])


def _decayed_counts(
    part: CSR, n_items: int, now: float, half_lives: Sequence[float], before: float
) -> np.ndarray:
    """Return each item's number of users, and below that the same under each half-life."""
    assert part.times is not None
    earlier = ~(part.times >= before)
    items, times = part.indices[earlier].astype(np.intp), part.times[earlier]
    decayed = [np.bincount(items, decay(times, now, each), n_items) for each in half_lives]
    return np.stack([np.bincount(items, minlength=n_items), *decayed])


def _sample_times(part: CSR, step: int) -> np.ndarray:
    times = np.empty(0) if part.times is None else part.times[::step]
    return times[np.isfinite(times)]


def column_counts(part: CSR, n_items: int) -> np.ndarray:
    """Return the number of entries in each column of one partition."""
    return bincount(part.indices, n_items)


def row_counts(part: CSR) -> np.ndarray:
    """Return the number of entries in each row of one partition."""
    return part.counts


def _rows_with(part: CSR, marked: np.ndarray) -> CSR:
    """Return the rows that have an entry in a column whose uint32 mark is set."""
    positions = np.flatnonzero(take(marked, part.indices))
    return part.take(np.unique(np.searchsorted(part.indptr, positions, "right") - 1))


def _split_by_user(part: CSR, users: np.ndarray, bounds: list[int]) -> list[tuple[np.ndarray, CSR]]:
    """For each range of users, return their positions in the range, and their rows of `part`."""
    order = np.argsort(users)
    groups = np.split(order, np.searchsorted(users[order], bounds[1:-1]))
    firsts = bounds[:-1]
    return [
        (users[rows] - first, part.take(rows)) for rows, first in zip(groups, firsts, strict=True)
    ]


def _join_by_user(n_users: int, *pieces: tuple[np.ndarray, CSR]) -> CSR:
    positions, rows = zip(*pieces, strict=True)
    return CSR.join(n_users, rows, positions)


@dataclass(frozen=True)
class Histories:
    """A users x items matrix of ratings or event counts, in partitions of consecutive users."""

    runner: Runner
    parts: Sequence[Handle]  # a `CSR` each
    bounds: Sequence[int]  # partition n has the users `bounds[n]:bounds[n + 1]`
    counts: np.ndarray  # each user's number of entries
    n_items: int

    @classmethod
    def of(cls, pairs: CSR, n_items: int, runner: Runner) -> "Histories":
        """Cut a matrix that this process holds. Local threads get views of it."""
        bounds = partitions_for((len(pairs), n_items), len(pairs.indices)).bounds
        return cls(runner, runner.send(pairs.split(bounds)), bounds, pairs.counts, n_items)

    @classmethod
    def from_parts(cls, parts: Sequence[Handle], n_items: int, runner: Runner) -> "Histories":
        """Wrap matrices whose rows, end to end, are the users."""
        counts = runner.gather(runner.map(row_counts, parts))
        bounds = np.cumsum([0, *map(len, counts)]).tolist()
        return cls(runner, parts, bounds, np.concatenate(counts), n_items)

    @classmethod
    def consume_regrouping(cls, by_user: RatingsByUser, n_entries: int) -> "Histories":
        """Regroup a grid's user stripes, whose users are scattered. Empties `by_user.parts`."""
        runner, graph = by_user.runner, Graph()
        bounds = partitions_for(by_user.shape, n_entries).bounds
        split = graph.each(_split_by_user, [by_user.parts, runner.send(by_user.users)], bounds)
        by_user.parts.clear()
        tasks = [
            graph.add(_join_by_user, stop - start, *graph.each(getitem, [split], n), placement=n)
            for n, (start, stop) in enumerate(pairwise(bounds))
        ]
        return cls.from_parts(runner.persist(graph, tasks), by_user.shape[1], runner)

    @property
    def n_entries(self) -> int:
        return int(self.counts.sum())

    def take(self, users: np.ndarray) -> CSR:
        """Bring the rows of some ascending `users` into this process."""
        groups = np.split(users, np.searchsorted(users, self.bounds[1:-1]))
        rows = [group - first for group, first in zip(groups, self.bounds[:-1], strict=True)]
        graph = Graph()
        return CSR.stack(*self.runner.compute(graph, graph.each(CSR.take, [self.parts, rows])))

    def gather(self) -> CSR:
        """Return the whole matrix, in this process."""
        return CSR.stack(*self.runner.gather(self.parts))

    def with_any_of(self, items: np.ndarray) -> "Histories":
        """Return the histories of only those users who have one of `items`."""
        marked = np.zeros(self.n_items, np.uint32)
        marked[items] = 1
        parts = self.runner.map(_rows_with, self.parts, *self.runner.send([marked]))
        return Histories.from_parts(parts, self.n_items, self.runner)

    def column_counts(self) -> np.ndarray:
        """Return each item's number of entries."""
        counts: np.ndarray = self.runner.reduce(column_counts, self.parts, self.n_items)
        return counts

    def item_counts(self, confidence: Confidence) -> ItemCounts:
        """Count each item's users and likes."""
        counts = self.runner.reduce(count_items, self.parts, self.n_items, confidence)
        return ItemCounts(*counts.astype(np.float32))

    def period(self) -> Period | None:
        """Return the time that the pairs span, or None if they have no times or nearly all one.

        It goes by quantiles, so that a few wrong dates do not stretch it.
        """
        step = self.n_entries // _SAMPLED_TIMES + 1
        times = np.concatenate(self.runner.gather(self.runner.map(_sample_times, self.parts, step)))
        if not len(times):
            return None
        start, end = np.quantile(times, [0.02, 0.999], method="nearest").tolist()
        return Period(end, end - start) if end > start else None

    def trends(self, now: float, half_lives: Sequence[float], before: float = np.inf) -> np.ndarray:
        """Return `ListModel.trend` for each half-life, as (half-lives, items).

        A trend is an item's exponentially decayed number of users over its plain number, with
        additive smoothing. It is 1 for an item that keeps pace with all items. Only pairs earlier
        than `before` count. A user counts once for an item, at their latest time, so that nobody
        can push one by repeating an event.
        """
        arguments = self.n_items, now, half_lives, before
        sums = self.runner.reduce(_decayed_counts, self.parts, *arguments)
        counts, decayed = sums[0], sums[1:]
        recent = decayed * (counts.sum() / decayed.sum(axis=1, keepdims=True))
        trends: np.ndarray = (recent + _TREND_PRIOR) / (counts + _TREND_PRIOR)
        return trends.astype(np.float32)
