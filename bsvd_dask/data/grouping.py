"""Shuffling encoded ratings into a `UserMatrix`."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.batches import Batches
from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.event_types import EventTypes
from bsvd_dask.data.time_units import ticks_to_seconds, to_seconds
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.engine.shuffle import Columns, add_targets, consume_and_shuffle
from bsvd_dask.kernels.memory import full


def _renumber(
    part: RatingColumns,
    positions: list[np.ndarray] | None,
    unit: float | None,
    dated: bool,
    events: EventTypes | None,
) -> Columns:
    """Convert a partition to COO columns: row, column, value, and any seconds and types.

    `ratings_by_batch` describes the arguments.
    """
    part = part if unit is not None else part._replace(times=None)
    if positions is not None:
        users, items = positions[0][part.users], positions[1][part.items]
        part = part._replace(users=users.astype(np.uint32), items=items.astype(np.uint32))
        part = part.take(np.flatnonzero((users >= 0) & (items >= 0)))
    if unit is not None:
        if part.times is None:  # ratings without a time count as the most recent
            times = full(part.size, np.inf, np.float64, part.items)
        elif dated and part.times.dtype == np.int64:
            times = ticks_to_seconds(part.times)
        else:
            times = to_seconds(part.times, unit)
        part = part._replace(times=times)
    return (part if events is None else events.weighed(part)).arrays


class _Buckets(NamedTuple):
    """How batches of users travel in a shuffle: batch n is in the bucket n modulo `n_buckets`.

    Each piece of a shuffle costs a cluster a task, so there may be fewer buckets than batches. The
    batches of one bucket have the same worker.
    """

    batches: Batches
    n_buckets: int

    def of_entries(self, columns: Columns) -> np.ndarray:
        """Return each entry's bucket."""
        numbers = columns[0] // np.uint32(self.batches.size)
        numbers &= np.uint32(self.n_buckets - 1)
        return numbers

    def rows(self, users: np.ndarray, bucket: int) -> np.ndarray:
        """Return the rows of some `users` in the matrix that stacks their bucket's batches."""
        size, rows = self.batches.size, users - np.uint32(bucket * self.batches.size)
        if self.n_buckets < self.batches.count:
            rows -= (
                rows // np.uint32(size * self.n_buckets) * np.uint32(size * (self.n_buckets - 1))
            )
        return rows

    def bounds(self, bucket: int) -> list[int]:
        """Return where in that matrix each batch starts, and where the last one ends."""
        sizes = np.diff(self.batches.bounds)[bucket :: self.n_buckets]
        return [0, *sizes.cumsum().tolist()]


def _bucket_matrix(
    buckets: _Buckets,
    bucket: int,
    n_items: int,
    events: EventTypes | None,
    raw: bool,
    *parts: Columns,
) -> CSR:
    """Build the matrix of one bucket."""
    shifted = [(buckets.rows(part[0], bucket), *part[1:]) for part in parts]
    matrix = CSR.from_coo((buckets.bounds(bucket)[-1], n_items), *shifted)
    if events is not None:
        return matrix if raw else events.totals(matrix)
    return matrix.distinct()  # two ids of a source, such as 5 and "5.0", may be one in the model


def ratings_by_batch(
    ratings: EncodedRatings,
    positions: list[np.ndarray] | None,
    batches: Batches,
    runner: Runner,
    *,
    unit: float | None = None,
    events: EventTypes | None = None,
    raw: bool = False,
) -> UserMatrix:
    """Group ratings by user, into a matrix with a partition for each batch of users.

    `positions[0][code]` is a user's row among all batches, and `positions[1][code]` is an item's
    column. Ratings of a user or an item at position -1 are left out. Without `positions`, the
    codes themselves serve. If `unit` is given, the matrix keeps the times; see `to_seconds`. With
    `events`, the values of a repeated pair add up, unless `raw` keeps an entry for each event.
    """
    settings = *runner.send([positions]), unit, ratings.dated, events
    parts = runner.map(_renumber, ratings.parts, *settings)
    n_buckets = min(runner.buckets(len(ratings)), batches.count)
    buckets = _Buckets(batches, n_buckets)
    targets = consume_and_shuffle(runner, parts, n_buckets, buckets.of_entries)
    n_items = ratings.shape[1] if positions is None else int(positions[1].max()) + 1

    def add_matrix(graph: Graph, n: int, pieces: list[Handle]) -> Handle:
        return graph.add(_bucket_matrix, buckets, n, n_items, events, raw, *pieces, placement=n)

    graph, tasks = Graph(), [None] * batches.count
    for n, matrix in enumerate(add_targets(runner, graph, targets, add_matrix, len(ratings))):
        cuts = list(pairwise(buckets.bounds(n)))
        tasks[n::n_buckets] = (
            [graph.add(CSR.cut, matrix, *cut, placement=n) for cut in cuts]
            if cuts[1:]
            else [matrix]
        )
    return UserMatrix(runner, runner.persist(graph, tasks), batches.bounds, n_items)
