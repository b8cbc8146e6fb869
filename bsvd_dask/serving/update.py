"""Taking new and changed ratings into a fitted model.

The rows that they touch move as a ridge regression would, first the users and then the items. Time
terms are fitted anew, and the ranking vectors take one more step on all ratings.
"""

from dataclasses import dataclass, replace
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np

from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.engine.shuffle import Piece
from bsvd_dask.kernels.products import Liking
from bsvd_dask.kernels.rows import new_table
from bsvd_dask.model import picks
from bsvd_dask.model.lists import Lists
from bsvd_dask.model.model import Model
from bsvd_dask.model.newcomers import grow, listed, untimed
from bsvd_dask.model.solve import FARTHEST, Solved, Solver, sum_rows
from bsvd_dask.model.timeline import NO_TIMES
from bsvd_dask.ratings.collection import Ratings
from bsvd_dask.ratings.ids import Ids
from bsvd_dask.ratings.table import Table
from bsvd_dask.serving.batches import Batches, kept_lists, list_table, need_ratings
from bsvd_dask.serving.evaluate import located
from bsvd_dask.training.by_user import gather_lists
from bsvd_dask.training.timeline import fit_timeline

_WORK_PER_RATING = 16  # in scores


def _merge(*lists: Lists) -> Lists:
    return reduce(Lists.merged, lists)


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
class _Side:
    """All ratings, as a list for each row of one side."""

    runner: Runner
    axis: int
    batches: Batches
    parts: list[Handle]

    def each(self, function: Any, *args: Any, beside: list[Any] | None = None) -> list[Any]:
        """`function(lists, [its value of beside,] *args)` for each batch."""
        graph, lists = Graph(), [self.parts] + ([self.runner.send(beside)] if beside else [])
        return self.runner.compute(graph, graph.each(function, lists, *self.runner.send(args)))

    def transposed(self, items: Batches) -> "_Side":
        graph = Graph()
        cuts = graph.each(_transpose, [self.parts, self.batches.bounds[:-1]], items)
        pieces = [graph.each(getitem, [cuts], n) for n in range(items.count)]
        tasks = [graph.add(_join, *some, home=n) for n, some in enumerate(pieces)]
        return _Side(self.runner, 1, items, self.runner.persist(graph, tasks))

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
        sums = new_table(self.batches.total, n_columns)[:, :n_columns]
        np.concatenate(
            [part[:, :n_columns] for part in self.each(sum_rows, table, liking)], out=sums
        )
        return sums


def _with_picks(model: Model, users: _Side, items: _Side) -> Model:
    liking, counts = Liking(model.mean, model.scale), model.items.counts
    if model.items.picks is None:
        return model

    def there_and_back(table: np.ndarray) -> np.ndarray:
        sums = users.sums(table, liking, picks.RANK)
        picks.weigh(sums, model.users.counts, 0)
        return items.sums(sums, liking, picks.RANK)

    vectors, found = picks.iterate(model.items.picks, counts, 1, there_and_back)
    strengths = tuple(found.tolist())
    sums = users.sums(picks.table_of(vectors, counts, 1), liking, picks.RANK + 2)
    model = model.changed(0, picks=picks.finish_users(sums, picks.spread_of(vectors, strengths)))
    return replace(model.changed(1, picks=vectors), strengths=strengths)


def _list_users(model: Model, new: Lists, history: Table | None, runner: Runner) -> _Side:
    """What the model keeps, overlaid with `history` and then with the `new` ratings."""
    size = max(int(model.users.counts.sum()), 0 if history is None else len(history))
    size += len(new.others)
    batches, graph = Batches.of(len(new), size, _WORK_PER_RATING * size, runner), Graph()
    kept = kept_lists(model, np.arange(len(new)))
    layers = [runner.send(lists.split(batches.bounds)) for lists in (kept, new)]
    if history is not None:
        unit = model.clock and model.clock.unit
        layers.insert(1, list_table(history, located(history, model), batches, runner, unit=unit))
    return _Side(runner, 0, batches, runner.persist(graph, graph.each(_merge, layers)))


def _refuse_gaps(model: Model, counts: np.ndarray) -> None:
    if len(short := np.flatnonzero(counts < model.users.counts)):
        first, user = short[0], model.users.ids.values[int(short[0])].as_py()
        raise ValueError(
            f"history has {counts[first]:,} ratings of the user {user!r}, "
            f"but the model has learnt from {model.users.counts[first]:,}. Pass all ratings so "
            "far, those of earlier updates too. To forget ratings, fit again."
        )


def _update(
    model: Model, ids: tuple[Ids, Ids], ratings: Piece, history: Table | None, runner: Runner
) -> Model:
    model = before = grow(model, ids[0].values, ids[1].values)
    new = listed(model, ids, ratings)
    by_user = _list_users(model, new, history, runner)
    _refuse_gaps(model, user_counts := np.concatenate(by_user.each(_counts)))
    slices = by_user.batches.slices
    if model.users.rated is not None:
        model = model.changed(0, rated=gather_lists(runner, by_user.parts, slices))
    if model.clock is not None:
        numbers = model.clock.unit, model.mean, model.scale
        model = model.with_timeline(
            fit_timeline(runner, by_user.parts, slices, model.shape, *numbers)
        )
        graph, firsts = Graph(), by_user.batches.bounds[:-1]
        tasks = graph.each(untimed, [by_user.parts, firsts], *runner.send([model.timeline]))
        by_user = replace(by_user, parts=runner.persist(graph, tasks))

    by_item = by_user.transposed(Batches(model.shape[1], min(by_user.batches.count, 64)))
    for axis, counts in enumerate((user_counts, np.concatenate(by_item.each(_counts)))):
        model = model.changed(axis, counts=counts)
    new = untimed(new, 0, model.timeline)
    model = by_user.solved(model, new, before.users.counts)
    model = by_item.solved(model, new.transposed(model.shape[1]), before.items.counts)

    plausible = ratings[2][np.abs(ratings[2] - model.mean) <= FARTHEST * model.scale]
    ends = np.append(plausible, model.bounds)
    return replace(
        _with_picks(model, by_user, by_item), bounds=(float(ends.min()), float(ends.max()))
    )


def update(model: Model, ratings: Ratings, history: Ratings | None, runner: Runner) -> Model:
    """The model with these ratings in it. Only a lazy `history` is worked on by a cluster."""
    need_ratings(model, history)
    ids, piece = ratings.collect(runner)
    runner = runner if history is not None and history.suits(runner) else runner.local

    def attempt() -> Model:
        table = None if history is None else history.table(runner)
        if model.clock is not None and (len(piece) < 4 or (table is not None and not table.timed)):
            raise ValueError(NO_TIMES)
        return _update(model, ids, piece, table, runner)

    return runner.retrying(attempt)
