"""Work on all ratings as lists, by user or by item, a batch of rows to a task."""

from dataclasses import dataclass
from operator import getitem
from typing import Any

import numpy as np

from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.kernels.products import Liking
from bsvd_dask.kernels.rows import new_table
from bsvd_dask.model.lists import Lists
from bsvd_dask.model.model import Model
from bsvd_dask.model.solve import Solved, Solver, sum_rows
from bsvd_dask.serving.batches import Batches


def _counts(lists: Lists) -> np.ndarray:
    return lists.counts


def _transpose(lists: Lists, first: int, items: Batches) -> list[Lists]:
    return lists.transposed(items.total, first).split(items.bounds)


def _join(*parts: Lists) -> Lists:
    return Lists.join(len(parts[0]), parts, [slice(None)] * len(parts))


def _solve(lists: Lists, rest: tuple[Any, ...], solver: Solver) -> Solved:
    rows, *more = rest
    return solver.solve(lists.take(rows), *more)


@dataclass(frozen=True)
class Side:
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

    def transposed(self, items: Batches) -> "Side":
        graph = Graph()
        cuts = graph.each(_transpose, [self.parts, self.batches.bounds[:-1]], items)
        pieces = [graph.each(getitem, [cuts], n) for n in range(items.count)]
        tasks = [graph.add(_join, *some, home=n) for n, some in enumerate(pieces)]
        return Side(self.runner, 1, items, self.runner.persist(graph, tasks))

    def solved(self, model: Model, fresh: Lists, before: np.ndarray) -> Model:
        """`model` with this side's rows moved on by their `fresh` ratings, from `before` counts."""
        own = Solved._make(getattr(model.sides[self.axis], name) for name in Solved._fields)
        firsts, touched = self.batches.bounds, np.flatnonzero(fresh.counts)
        batches = np.split(touched, np.searchsorted(touched, firsts[1:-1]))
        rest = [
            (rows - first, fresh.take(rows), Solved._make(part[rows] for part in own), before[rows])
            for rows, first in zip(batches, firsts, strict=False)
        ]
        parts = self.each(_solve, Solver.of(model, self.axis), beside=rest)
        own = Solved._make(part.copy() for part in own)
        for rows, solved in zip(batches, parts, strict=True):
            for part, values in zip(own, solved, strict=True):
                part[rows] = values
        return model.changed(self.axis, **own._asdict())

    def sums(self, table: np.ndarray, liking: Liking, n_columns: int) -> np.ndarray:
        """For each row, the weighted sum of `table` over its ratings, as a view of a table."""
        sums = new_table(self.batches.total, n_columns)[:, :n_columns]
        np.concatenate(
            [part[:, :n_columns] for part in self.each(sum_rows, table, liking)], out=sums
        )
        return sums
