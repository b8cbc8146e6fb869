"""A sparse users x items matrix in CSR partitions, on local threads or on a cluster's workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from bsvd_dask.data.batches import Batches
from bsvd_dask.data.csr import CSR
from bsvd_dask.engine.graph import Graph, Handle, TaskFunction, unchanged
from bsvd_dask.engine.runner import Runner, add_up
from bsvd_dask.engine.shuffle import consume_targets, exchange
from bsvd_dask.kernels.dispatch import bincount, take
from bsvd_dask.kernels.memory import indptr_from_counts

Result = TypeVar("Result")

# Each partition of a transpose takes a piece from every partition of the matrix, so they are few.
_MAX_TRANSPOSED_PARTITIONS = 64


def _row_counts(part: CSR) -> np.ndarray:
    return part.counts


def _column_counts(part: CSR, n_items: int) -> np.ndarray:
    return bincount(part.indices, n_items)


def _rows_with(part: CSR, marked: np.ndarray) -> CSR:
    """Return the rows that have an entry in a column whose uint32 mark is set."""
    positions = np.flatnonzero(take(marked, part.indices))
    return part.take(np.unique(np.searchsorted(part.indptr, positions, "right") - 1))


def _split_transpose(
    part: CSR, first_user: int, items: np.ndarray, n_items: int, bounds: list[int]
) -> list[CSR]:
    """For each range of `items`, return those columns of `part` as rows."""
    return part.transposed(n_items, items, first_user).split(bounds)


def _side_by_side(*pieces: CSR) -> CSR:
    if len(pieces) == 1:
        return pieces[0]
    return CSR.join(len(pieces[0]), pieces, [slice(None)] * len(pieces))


def _add_join(graph: Graph, number: int, pieces: list[Handle]) -> Handle:
    return graph.add(_side_by_side, *pieces, placement=number)


@dataclass(eq=False)
class UserMatrix:
    """Ratings, event counts or weights, with a row for each user and a column for each item.

    The arguments of a mapped function are small values, or handles from `runner.send`.
    """

    runner: Runner
    parts: list[Handle]  # a `CSR` each
    bounds: list[int]  # partition n has the rows `bounds[n]:bounds[n + 1]`
    n_items: int

    @classmethod
    def of(
        cls, matrix: CSR, n_items: int, runner: Runner, batches: Batches | None = None
    ) -> "UserMatrix":
        """Cut a matrix that this process holds, by default to suit the runner's threads.

        Local threads get views of it.
        """
        batches = batches or Batches.for_ratings(len(matrix), len(matrix.indices), runner)
        cut = cls(runner, runner.send(matrix.split(batches.bounds)), batches.bounds, n_items)
        cut.counts = matrix.counts
        return cut

    @property
    def n_users(self) -> int:
        """The number of rows."""
        return self.bounds[-1]

    @property
    def slices(self) -> list[slice]:
        """The rows of each partition."""
        return [slice(start, stop) for start, stop in pairwise(self.bounds)]

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of entries in each row."""
        return np.concatenate(self.compute(_row_counts))

    @property
    def n_entries(self) -> int:
        """The number of entries in all rows."""
        return int(self.counts.sum())

    def every_nth(self, step: int) -> list[slice]:
        """Return, for each partition, the slice of it that has each `step`-th entry of the matrix.

        Such a sample does not depend on how the matrix is partitioned.
        """
        starts = indptr_from_counts(self.counts)[self.bounds[:-1]]
        return [slice(-int(start) % step, None, step) for start in starts]

    def column_counts(self) -> np.ndarray:
        """Return each item's number of entries."""
        counts: np.ndarray = self.reduce(_column_counts, self.n_items)
        return counts

    def _persist(
        self, function: TaskFunction, args: Sequence[Handle], each: Sequence[Handle] | None
    ) -> list[Handle]:
        graph, lists = Graph(), [self.parts] if each is None else [self.parts, each]
        return self.runner.persist(graph, graph.each(function, lists, *args))

    def map(
        self, function: Callable[..., CSR], *args: Handle, each: Sequence[Handle] | None = None
    ) -> "UserMatrix":
        """Return the matrix of the same users whose partitions are `function(part, *args)`.

        With `each`, partition n is `function(part, each[n], *args)`.
        """
        return replace(self, parts=self._persist(function, args, each))

    def compute(
        self, function: Callable[..., Result], *args: Handle, each: Sequence[Handle] | None = None
    ) -> list[Result]:
        """Call `function` on each partition as `map` does, and bring the results here."""
        return self.runner.gather(self._persist(function, args, each))

    def reduce(self, function: TaskFunction, *args: Handle, merge: TaskFunction = add_up) -> Any:
        """Return the sum, or the `merge(*results)`, of `function(part, *args)` over partitions."""
        return self.runner.reduce(function, self.parts, *args, merge=merge)

    def locate(self, users: np.ndarray) -> list[np.ndarray]:
        """Return, for each partition, the positions in it of some ascending `users`."""
        groups = np.split(users, np.searchsorted(users, self.bounds[1:-1]))
        return [group - first for group, first in zip(groups, self.bounds[:-1], strict=True)]

    def take(self, users: np.ndarray) -> CSR:
        """Bring the rows of some ascending `users` into this process."""
        return CSR.stack(*self.compute(CSR.take, each=self.locate(users)))

    def gather(self) -> CSR:
        """Bring the whole matrix into this process."""
        parts = self.runner.gather(self.parts)
        if len(parts) == 1:
            return CSR.stack(*parts)
        joined: CSR = self.runner.local.call(CSR.join, self.n_users, parts, self.slices)
        return joined

    def on(self, runner: Runner) -> "UserMatrix":
        """Return the matrix on the device of `runner`, which has the same workers as its own."""
        if runner.uses_gpu:
            return replace(self, runner=runner).map(unchanged)
        return replace(self, runner=runner, parts=self.runner.download(self.parts))

    def only(self, users: np.ndarray | None) -> "UserMatrix":
        """Return the matrix of some ascending `users`, or of all for None."""
        if users is None:
            return self
        rows = self.locate(users)
        found = self.map(CSR.take, each=rows)
        found.bounds = np.cumsum([0, *map(len, rows)]).tolist()
        return found

    def with_any_of(self, items: np.ndarray) -> "UserMatrix":
        """Return the rows of only those users who have one of `items`."""
        marked = np.zeros(self.n_items, np.uint32)
        marked[items] = 1
        found = self.map(_rows_with, *self.runner.send([marked]))
        counts = found.compute(_row_counts)
        found.bounds = np.cumsum([0, *map(len, counts)]).tolist()
        found.counts = np.concatenate(counts)
        return found

    def transposed(self, items: np.ndarray) -> "UserMatrix":
        """Return a matrix whose rows are these `items` and whose columns are users, less times."""
        graph = Graph()
        bounds = Batches(len(items), min(len(self.parts), _MAX_TRANSPOSED_PARTITIONS)).bounds
        settings = *self.runner.send([items]), self.n_items, bounds
        pieces = graph.each(_split_transpose, [self.parts, self.bounds[:-1]], *settings)
        targets = exchange(self.runner, graph, pieces, len(bounds) - 1)
        parts = consume_targets(self.runner, targets, _add_join)
        return UserMatrix(self.runner, parts, bounds, self.n_users)
