"""Recommendations for users and for visitors, and neighbours."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask import checks
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.graph import Graph
from bsvd_dask.engine.runner import Runner
from bsvd_dask.inference import queries
from bsvd_dask.inference.batches import (
    RESULT,
    BatchedPass,
    Batches,
    Selection,
    kept_ratings,
    need_ratings,
)
from bsvd_dask.inference.listing import ListColumns, Listing, flatten, recommended, stack
from bsvd_dask.inference.top_n import TopNQuery, neighbours
from bsvd_dask.io import writers
from bsvd_dask.io.cells import to_arrow, to_ratings
from bsvd_dask.io.parquet_folder import part_path, replacing_folder
from bsvd_dask.methods.fold_in import with_visitor
from bsvd_dask.model.model import Model

_NAMES = "user", "item"


def _listing(columns: ListColumns, selection: Selection, model: Model) -> Listing:
    return Listing(columns, _NAMES, selection, model.sides)


def _batch(_: int, rows: np.ndarray, seen: CSR, model: Model, query: TopNQuery) -> ListColumns:
    return recommended(model, rows, seen, query)


def _written_batch(
    number: int, rows: np.ndarray, seen: CSR, model: Model, query: TopNQuery, *more: Any
) -> None:
    folder, ids, finish = more
    table = _listing(recommended(model, rows, seen, query), Selection(ids, rows), model).to_arrow()
    writers.write_table(finish(table), part_path(folder, number))


def _as_it_is(table: pa.Table) -> pa.Table:
    return table


class Recommendations:
    """One call of `recommend`, ready to run."""

    def __init__(
        self,
        model: Model,
        users: Any,
        query: TopNQuery,
        exclude_seen: bool,
        history: Ratings | None,
        runner: Runner,
    ) -> None:
        self.model, self.query, self.exclude_seen = model, query, exclude_seen
        self.selection = queries.select_ids(model.users, users, "users")
        self.inputs = [] if history is None else list(history.origin.paths)
        self.history = history if exclude_seen and len(self.selection) else None
        if exclude_seen and (self.selection.rows >= 0).any():
            need_ratings(model, history, " Or pass exclude_seen=False.")
        count, n_items = len(self.selection), model.shape[1]
        self.runner = runner.for_job(self.history, n_scores=count * n_items)
        seen = model.users.counts[self.selection.rows].sum()
        entries = seen + RESULT * count * min(query.n, n_items)
        self.batches = Batches.of(count, entries, count * n_items, self.runner)

    def _each(self, task: Any, args: Callable[..., Any], take: Callable[[int, Any], None]) -> None:
        """Pass each batch's number and result to `take`, once. `args` adds to a batch's task."""
        done, runner = 0, self.runner

        def attempt() -> None:
            nonlocal done
            table = None if self.history is None else self.history.encoded(runner)
            tour = BatchedPass(
                self.model, self.selection, self.batches, table, self.exclude_seen, runner
            )
            sent = runner.send([self.query])
            for result in tour.results(task, lambda n: (*sent, *args(n)), done):
                take(done, result)
                done += 1

        runner.retrying(attempt)

    def collect(self) -> Listing:
        """All the lists, in memory."""
        model, rows = self.model, self.selection.rows
        if self.batches.count == 1 and self.history is None:
            seen = kept_ratings(model, rows) if self.exclude_seen else CSR.empty(len(rows))
            return _listing(recommended(model, rows, seen, self.query), self.selection, model)
        parts: list[ListColumns] = []
        self._each(_batch, lambda _: (), lambda _, part: parts.append(part))
        return _listing(stack(parts, self.batches.bounds), self.selection, model)

    def write(self, out: Any, finish: Callable[[pa.Table], pa.Table] = _as_it_is) -> None:
        """Stream the lists, each table as `finish` returns it, to a file or a Parquet folder."""
        out, selection, slices = checks.path("out", out), self.selection, self.batches.slices
        with ExitStack() as opened:
            if writers.is_folder(out):
                folder = opened.enter_context(replacing_folder(out, self.runner))
                ids = [selection.ids[users] for users in slices]
                self._each(
                    _written_batch,
                    lambda n: (folder, pa.concat_arrays(ids[n : n + 1]), finish),
                    lambda *_: None,
                )
                return
            writers.check_out(out, self.inputs, writers.WRITERS)
            write = opened.enter_context(writers.table_writer(out))

            def take(number: int, columns: ListColumns) -> None:
                columns["owner"] += slices[number].start
                write(finish(_listing(columns, selection, self.model).to_arrow()))

            self._each(_batch, lambda _: (), take)


def recommend_for(model: Model, ratings: Any, query: TopNQuery, exclude_seen: bool) -> pd.DataFrame:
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
    rated = CSR(np.array([0, len(rows)]), rows.astype(np.uint32), values[usable[first]])
    visited = with_visitor(model, rated) if len(rows) else model
    seen = rated if exclude_seen else CSR.empty(1)
    columns = recommended(visited, np.array([0 if len(rows) else -1]), seen, query)
    users, listed = np.full(len(columns.pop("owner")), None), columns.pop("listed")
    return pd.DataFrame({"user": users, "item": model.items.labels[listed]} | columns, copy=False)


def _near(rows: np.ndarray, model: Model, axis: int, query: TopNQuery) -> ListColumns:
    return flatten(*neighbours(model, axis, rows, query))


def similar(model: Model, axis: int, ids: Any, query: TopNQuery, runner: Runner) -> Listing:
    """The neighbours of some users (axis 0) or items, or with None of all."""
    side, name = model.sides[axis], _NAMES[axis]
    if not side.factors.shape[1] and query.by == "rating":
        raise ValueError("This model has no factors to compare. Fit one with n_factors above 0.")
    selection = queries.select_ids(side, ids, f"{name}s")
    if (selection.rows < 0).any():
        first = selection.ids[int(np.argmax(selection.rows < 0))].as_py()
        raise ValueError(
            f"The model has not seen the {name} {first!r}. Check the id, or fold it in."
        )
    count, size = len(selection), len(side.ids)
    runner = runner.for_job(n_scores=count * size)
    entries = RESULT * count * min(query.n, size)
    batches = Batches.of(count, entries, count * size, runner)

    def attempt() -> list[ListColumns]:
        graph, rows = Graph(), runner.send(selection.rows[part] for part in batches.slices)
        sent = *runner.send([model.without_ratings], once=True), axis, *runner.send([query])
        return runner.compute(graph, graph.each(_near, [rows], *sent))

    columns = stack(runner.retrying(attempt), batches.bounds)
    return Listing(columns, (name, "neighbor"), selection, (side, side))
