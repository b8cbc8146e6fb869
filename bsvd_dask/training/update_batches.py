"""Work on all ratings as lists, by user or by item, a batch of rows to a task."""

from dataclasses import dataclass, replace
from operator import getitem
from typing import Any

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.inference.batches import Batches
from bsvd_dask.kernels.memory import aligned_zeros
from bsvd_dask.kernels.spmm import Confidence
from bsvd_dask.methods.registry import solver_of
from bsvd_dask.methods.ridge import RowValues, sum_rows
from bsvd_dask.methods.solver import RowSolver
from bsvd_dask.model.model import Model


def _counts(lists: CSR) -> np.ndarray:
    return lists.counts


def _transpose(lists: CSR, first: int, items: Batches) -> list[CSR]:
    return lists.transposed(items.total, first).split(items.bounds)


def _join(*parts: CSR) -> CSR:
    return CSR.join(len(parts[0]), parts, [slice(None)] * len(parts))


def _solve(lists: CSR, rest: tuple[Any, ...], solver: RowSolver) -> RowValues:
    rows, *more = rest
    return solver.solve(lists.take(rows), *more)


@dataclass(frozen=True)
class RowBatches:
    """All ratings, as a list for each row of one side."""

    runner: Runner
    axis: int
    batches: Batches
    parts: list[Handle]

    def each(self, function: Any, *args: Any, beside: list[Any] | None = None) -> list[Any]:
        """`function(lists, [its value of beside,] *args)` for each batch."""
        graph, lists = Graph(), [self.parts] + ([self.runner.send(beside)] if beside else [])
        return self.runner.compute(graph, graph.each(function, lists, *self.runner.send(args)))

    def counts(self) -> np.ndarray:
        return np.concatenate(self.each(_counts))

    def transposed(self, items: Batches) -> "RowBatches":
        graph = Graph()
        cuts = graph.each(_transpose, [self.parts, self.batches.bounds[:-1]], items)
        pieces = [graph.each(getitem, [cuts], n) for n in range(items.count)]
        tasks = [graph.add(_join, *some, placement=n) for n, some in enumerate(pieces)]
        return RowBatches(self.runner, 1, items, self.runner.persist(graph, tasks))

    def solved(self, model: Model, fresh: CSR, before: np.ndarray) -> Model:
        """`model` with this side's rows moved on by their `fresh` ratings, from `before` counts."""
        own = RowValues._make(getattr(model.sides[self.axis], name) for name in RowValues._fields)
        firsts, touched = self.batches.bounds, np.flatnonzero(fresh.counts)
        batches = np.split(touched, np.searchsorted(touched, firsts[1:-1]))
        rest = [
            (
                rows - first,
                fresh.take(rows),
                RowValues._make(part[rows] for part in own),
                before[rows],
            )
            for rows, first in zip(batches, firsts, strict=False)
        ]
        solver = solver_of(model).row_solver(model, self.axis, slice(None), folding_in=False)
        parts = self.each(_solve, solver, beside=rest)
        own = RowValues._make(part.copy() for part in own)
        for rows, solved in zip(batches, parts, strict=True):
            for part, values in zip(own, solved, strict=True):
                part[rows] = values
        return model.with_side(self.axis, replace(model.sides[self.axis], **own._asdict()))

    def sums(self, table: np.ndarray, confidence: Confidence, n_columns: int) -> np.ndarray:
        """For each row, the weighted sum of `table` over its ratings, as a view of a table."""
        sums = aligned_zeros(self.batches.total, n_columns)[:, :n_columns]
        np.concatenate(
            [part[:, :n_columns] for part in self.each(sum_rows, table, confidence)], out=sums
        )
        return sums
