"""Recommendations for users and for visitors, and neighbours."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask import checks
from bsvd_dask.engine.graph import Graph
from bsvd_dask.engine.runner import Runner
from bsvd_dask.model.lists import Lists
from bsvd_dask.model.model import Model
from bsvd_dask.model.newcomers import with_visitor
from bsvd_dask.model.ranking import Request, neighbours
from bsvd_dask.ratings.cells import to_arrow, to_ratings
from bsvd_dask.ratings.collection import Ratings
from bsvd_dask.serving import queries, tables
from bsvd_dask.serving.batches import RESULT, Audience, Batches, Tour, kept_lists, need_ratings
from bsvd_dask.serving.folder import part_path, replacing_folder
from bsvd_dask.serving.listing import Columns, Listing, flatten, recommended, stack

_NAMES = "user", "item"
_WORTH_A_CLUSTER = 2**22  # scores


def _listing(columns: Columns, audience: Audience, model: Model) -> Listing:
    return Listing(columns, _NAMES, audience, model.sides)


def _batch(_: int, rows: np.ndarray, seen: Lists, model: Model, request: Request) -> Columns:
    return recommended(model, rows, seen, request)


def _written_batch(
    number: int, rows: np.ndarray, seen: Lists, model: Model, request: Request, *more: Any
) -> None:
    folder, ids, finish = more
    table = _listing(recommended(model, rows, seen, request), Audience(ids, rows), model).to_arrow()
    tables.write_table(finish(table), part_path(folder, number))


def _as_it_is(table: pa.Table) -> pa.Table:
    return table


class Recommendations:
    """One call of `recommend`, ready to run."""

    def __init__(
        self,
        model: Model,
        users: Any,
        request: Request,
        exclude_seen: bool,
        history: Ratings | None,
        runner: Runner,
    ) -> None:
        self.model, self.request, self.exclude_seen = model, request, exclude_seen
        self.audience = queries.audience(model.users, users, "users")
        self.inputs = [] if history is None else list(history.origin.paths)
        self.history = history if exclude_seen and len(self.audience) else None
        if exclude_seen and (self.audience.rows >= 0).any():
            need_ratings(model, history, " Or pass exclude_seen=False.")
        count, n_items = len(self.audience), model.shape[1]
        lazy = self.history is not None and self.history.suits(runner)
        self.runner = runner if lazy or count * n_items >= _WORTH_A_CLUSTER else runner.local
        seen = model.users.counts[self.audience.rows].sum()
        entries = seen + RESULT * count * min(request.n, n_items)
        self.batches = Batches.of(count, entries, count * n_items, self.runner)

    def _each(self, task: Any, args: Callable[..., Any], take: Callable[[int, Any], None]) -> None:
        """Pass each batch's number and result to `take`, once. `args` adds to a batch's task."""
        done, runner = 0, self.runner

        def attempt() -> None:
            nonlocal done
            table = None if self.history is None else self.history.table(runner)
            tour = Tour(self.model, self.audience, self.batches, table, self.exclude_seen, runner)
            sent = runner.send([self.request])
            for result in tour.results(task, lambda n: (*sent, *args(n)), done):
                take(done, result)
                done += 1

        runner.retrying(attempt)

    def collect(self) -> Listing:
        """All the lists, in memory."""
        model, rows = self.model, self.audience.rows
        if self.batches.count == 1 and self.history is None:
            seen = kept_lists(model, rows) if self.exclude_seen else Lists.empty(len(rows))
            return _listing(recommended(model, rows, seen, self.request), self.audience, model)
        parts: list[Columns] = []
        self._each(_batch, lambda _: (), lambda _, part: parts.append(part))
        return _listing(stack(parts, self.batches.bounds), self.audience, model)

    def write(self, out: Any, finish: Callable[[pa.Table], pa.Table] = _as_it_is) -> None:
        """Stream the lists, each table as `finish` returns it, to a file or a Parquet folder."""
        out, audience, slices = checks.path("out", out), self.audience, self.batches.slices
        with ExitStack() as opened:
            if tables.is_folder(out):
                folder = opened.enter_context(replacing_folder(out, self.runner))
                ids = [audience.ids[users] for users in slices]
                self._each(
                    _written_batch,
                    lambda n: (folder, pa.concat_arrays(ids[n : n + 1]), finish),
                    lambda *_: None,
                )
                return
            tables.check_out(out, self.inputs, tables.WRITERS)
            write = opened.enter_context(tables.table_writer(out))

            def take(number: int, columns: Columns) -> None:
                columns["owner"] += slices[number].start
                write(finish(_listing(columns, audience, self.model).to_arrow()))

            self._each(_batch, lambda _: (), take)


def recommend_for(model: Model, ratings: Any, request: Request, exclude_seen: bool) -> pd.DataFrame:
    """The list for a visitor with `ratings`, by item. Unknown items count for nothing."""
    if not isinstance(ratings := {} if ratings is None else ratings, Mapping | pd.Series):
        raise ValueError(
            f"Give a visitor's ratings as {{item: rating}}, not as a {type(ratings).__name__}."
        )
    items, cells = zip(*ratings.items(), strict=True) if len(ratings) else ((), ())
    rows = queries.locate(model.items, items, "items")[1]
    values = to_ratings(to_arrow(list(cells)), None, lambda n: f"The item {items[n]!r}")
    usable = np.flatnonzero((rows >= 0) & ~np.isnan(values))[::-1]  # of two spellings, the later
    rows, first = np.unique(rows[usable], return_index=True)
    rated = Lists(np.array([0, len(rows)]), rows.astype(np.uint32), values[usable[first]])
    visited = with_visitor(model, rated) if len(rows) else model
    seen = rated if exclude_seen else Lists.empty(1)
    columns = recommended(visited, np.array([0 if len(rows) else -1]), seen, request)
    users, listed = np.full(len(columns.pop("owner")), None), columns.pop("listed")
    return pd.DataFrame({"user": users, "item": model.items.labels[listed]} | columns, copy=False)


def _near(rows: np.ndarray, model: Model, axis: int, request: Request) -> Columns:
    return flatten(*neighbours(model, axis, rows, request))


def similar(model: Model, axis: int, ids: Any, request: Request, runner: Runner) -> Listing:
    """The neighbours of some users (axis 0) or items, or with None of all."""
    side, name = model.sides[axis], _NAMES[axis]
    if not side.factors.shape[1] and request.by == "rating":
        raise ValueError("This model has no factors to compare. Fit one with n_factors above 0.")
    audience = queries.audience(side, ids, f"{name}s")
    if (audience.rows < 0).any():
        first = audience.ids[int(np.argmax(audience.rows < 0))].as_py()
        raise ValueError(
            f"The model has not seen the {name} {first!r}. Check the id, or fold it in."
        )
    count, size = len(audience), len(side.ids)
    runner = runner if count * size >= _WORTH_A_CLUSTER else runner.local
    entries = RESULT * count * min(request.n, size)
    batches = Batches.of(count, entries, count * size, runner)

    def attempt() -> list[Columns]:
        graph, rows = Graph(), runner.send(audience.rows[part] for part in batches.slices)
        sent = *runner.send([model.lean], once=True), axis, *runner.send([request])
        return runner.compute(graph, graph.each(_near, [rows], *sent))

    columns = stack(runner.retrying(attempt), batches.bounds)
    return Listing(columns, (name, "neighbor"), audience, (side, side))
