"""A CSR matrix in batches of consecutive rows, on local threads or on a cluster's workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import TypeVar

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.inference.batches import Batches
from bsvd_dask.training.histories import Histories, column_counts, row_counts

Result = TypeVar("Result")

_WORK_PER_RATING = 16  # in scores, the unit in which `Batches` weighs work
_MAX_TRANSPOSED_BATCHES = 64  # each takes a piece from every batch of the other side


def user_batches(n_users: int, n_ratings: int, runner: Runner) -> Batches:
    """Choose the batches in which to work on all ratings by user."""
    return Batches.of(n_users, n_ratings, _WORK_PER_RATING * n_ratings, runner)


def _transpose(
    matrix: CSR, first_row: int, columns: np.ndarray, n_columns: int, bounds: list[int]
) -> list[CSR]:
    return matrix.transposed(n_columns, columns, first_row).split(bounds)


def _side_by_side(*pieces: CSR) -> CSR:
    if len(pieces) == 1:
        return pieces[0]
    return CSR.join(len(pieces[0]), pieces, [slice(None)] * len(pieces))


@dataclass(frozen=True)
class RowBatches:
    """A matrix of ratings, by user or by item."""

    runner: Runner
    batches: Batches
    parts: list[Handle]  # a `CSR` for each batch
    n_columns: int

    @classmethod
    def of(cls, matrix: CSR, n_columns: int, runner: Runner) -> "RowBatches":
        """Cut a matrix that this process holds. Local threads get views of it."""
        batches = user_batches(len(matrix), len(matrix.indices), runner)
        return cls(runner, batches, runner.send(matrix.split(batches.bounds)), n_columns)

    def map(
        self, function: Callable[..., Result], *args: object, each: Sequence[object] | None = None
    ) -> list[Result]:
        """Return `function(part, *args)` for every batch, or `function(part, each[n], *args)`."""
        graph, lists = Graph(), [self.parts]
        if each is not None:
            lists.append(self.runner.send(each))
        return self.runner.compute(graph, graph.each(function, lists, *self.runner.send(args)))

    def counts(self, axis: int) -> np.ndarray:
        """Return the number of entries in each row (axis 0) or in each column (axis 1)."""
        if axis == 0:
            return np.concatenate(self.map(row_counts))
        totals: np.ndarray = self.runner.reduce(column_counts, self.parts, self.n_columns)
        return totals

    def as_histories(self, user_counts: np.ndarray) -> Histories:
        """Return the same partitions of ratings by user, as the top-N model takes them."""
        return Histories(self.runner, self.parts, self.batches.bounds, user_counts, self.n_columns)

    def transposed(self, columns: np.ndarray) -> "RowBatches":
        """Return a matrix whose rows are these `columns`, without times."""
        graph = Graph()
        batches = Batches(len(columns), min(self.batches.count, _MAX_TRANSPOSED_BATCHES))
        settings = *self.runner.send([columns]), self.n_columns, batches.bounds
        split = graph.each(_transpose, [self.parts, self.batches.bounds[:-1]], *settings)
        tasks = [
            graph.add(_side_by_side, *graph.each(getitem, [split], n), placement=n)
            for n in range(batches.count)
        ]
        parts = self.runner.persist(graph, tasks)
        return RowBatches(self.runner, batches, parts, self.batches.total)
