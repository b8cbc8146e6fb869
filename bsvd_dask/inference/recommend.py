"""Top-N recommendation and k-nearest-neighbour search, from ids to a table of results.

top_n.py computes the scores. This module cuts the work into batches, runs them on threads or a
cluster, and collects or streams the results. A visitor whom the model has not seen is first folded
in: their factors are solved from their ratings, with the items held fixed.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.graph import Graph
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError
from bsvd_dask.inference import queries
from bsvd_dask.inference.batches import (
    ENTRIES_PER_RESULT,
    BatchedPass,
    Batches,
    Selection,
    UserBatch,
    kept_ratings,
    need_ratings,
)
from bsvd_dask.inference.listing import ListColumns, Listing, consume_concatenating, recommend_rows
from bsvd_dask.inference.top_n import TopNQuery, neighbours
from bsvd_dask.io import writers
from bsvd_dask.io.cells import to_arrow, to_ratings
from bsvd_dask.io.location import Location
from bsvd_dask.io.parquet_folder import part_path, replacing_folder
from bsvd_dask.methods.fold_in import with_visitor
from bsvd_dask.model.model import Model

Result = TypeVar("Result")
TableTransform: TypeAlias = Callable[[pa.Table], pa.Table]

_SIDE_NAMES = "user", "item"


def _listing(columns: ListColumns, users: Selection, model: Model) -> Listing:
    return Listing(columns, _SIDE_NAMES, users, model.sides)


def _recommend_batch(batch: UserBatch, model: Model, query: TopNQuery) -> ListColumns:
    return recommend_rows(model, batch.rows, batch.seen, query)


def _write_batch(
    batch: UserBatch,
    model: Model,
    query: TopNQuery,
    folder: Location,
    user_ids: pa.Array,
    finish: TableTransform,
) -> None:
    """Compute one batch's lists, and write them as one Parquet file in `folder`."""
    columns = _recommend_batch(batch, model, query)
    table = _listing(columns, Selection(user_ids, batch.rows), model).to_arrow()
    writers.write_table(finish(table), part_path(folder, batch.number))


class Recommendations:
    """The top-N lists of some users, checked and planned. Each public method computes them.

    `Recommender.recommend` describes the arguments.
    """

    def __init__(
        self,
        model: Model,
        users: object,
        query: TopNQuery,
        exclude_seen: bool,
        history: Ratings | None,
        runner: Runner,
    ) -> None:
        self.model = model
        self.query = query
        self.exclude_seen = exclude_seen
        self.selection = queries.select_ids(model.users, users, "users")
        self.inputs = [] if history is None else list(history.origin.paths)  # never overwritten
        self.history = history if exclude_seen and len(self.selection) else None
        if exclude_seen and (self.selection.rows >= 0).any():
            need_ratings(model, history, for_exclude_seen=True)

        n_users, n_items = len(self.selection), model.shape[1]
        self.runner = runner.for_job(self.history, n_scores=n_users * n_items)
        n_seen = model.users.counts[self.selection.rows].sum()
        entries = n_seen + ENTRIES_PER_RESULT * n_users * min(query.n, n_items)
        self.batches = Batches.of(n_users, entries, n_users * n_items, self.runner)

    def _run_batches(
        self,
        task: Callable[..., Result],
        *,
        extra_args: Callable[[int], Sequence[object]] = lambda number: (),
        on_result: Callable[[int, Result], None] = lambda number, result: None,
    ) -> None:
        """Run `task(batch, model, query, *extra_args(number))` for each batch.

        `on_result(number, result)` is called in this process, in order and once for each batch.
        If a worker is lost, the pass resumes at the first batch that was not yet delivered.
        """
        runner = self.runner
        n_delivered = 0

        def attempt() -> None:
            nonlocal n_delivered
            history = None if self.history is None else self.history.encoded(runner)
            users = BatchedPass(
                self.model, self.selection, self.batches, history, self.exclude_seen, runner
            )
            (query,) = runner.send([self.query])
            for result in users.results(task, lambda n: (query, *extra_args(n)), n_delivered):
                on_result(n_delivered, result)
                n_delivered += 1

        runner.retrying(attempt)

    def collect(self) -> Listing:
        """Compute all the lists, and return them in memory."""
        model, rows = self.model, self.selection.rows
        if self.batches.count == 1 and self.history is None:  # not worth a task
            seen = kept_ratings(model, rows) if self.exclude_seen else CSR.empty(len(rows))
            columns = recommend_rows(model, rows, seen, self.query)
        else:
            parts: list[ListColumns] = []
            self._run_batches(_recommend_batch, on_result=lambda _, part: parts.append(part))
            columns = consume_concatenating(parts, self.batches.bounds)
        return _listing(columns, self.selection, model)

    def write_folder(self, path: Location, finish: TableTransform) -> None:
        """Let each task write its own file, so that no list passes through this process."""
        slices = self.batches.slices
        with replacing_folder(path, self.runner) as folder:

            def extra_args(number: int) -> Sequence[object]:
                # Copy the slice, which would otherwise be pickled with its whole buffer.
                user_ids = pa.concat_arrays([self.selection.ids[slices[number]]])
                return folder, user_ids, finish

            self._run_batches(_write_batch, extra_args=extra_args)

    def stream(self, write: Callable[[pa.Table], object], finish: TableTransform) -> None:
        """Pass each batch's table through `finish` to `write`, as soon as it is computed."""
        if self.batches.count == 1:
            write(finish(self.collect().to_arrow()))
            return
        first_owners = self.batches.bounds

        def append(number: int, columns: ListColumns) -> None:
            columns.owner[:] += first_owners[number]
            write(finish(_listing(columns, self.selection, self.model).to_arrow()))

        self._run_batches(_recommend_batch, on_result=append)


def _visitor_ratings(model: Model, ratings: object) -> CSR:
    """Convert {item: rating} to a matrix with one row. Unknown items and NaNs are left out."""
    if ratings is None:
        ratings = {}
    if not isinstance(ratings, Mapping | pd.Series):
        raise ValueError(
            f"Give a visitor's ratings as {{item: rating}}, not as a {type(ratings).__name__}."
        )
    items, cells = zip(*ratings.items(), strict=True) if len(ratings) else ((), ())
    rows = queries.locate(model.items, items, "items").rows
    values = to_ratings(to_arrow(list(cells)), None, lambda n: f"The item {items[n]!r}")
    # Two keys, such as 5 and "5", may name one item. In reverse order, the later one is kept.
    usable = np.flatnonzero((rows >= 0) & ~np.isnan(values))[::-1]
    rows, kept = np.unique(rows[usable], return_index=True)
    return CSR(np.array([0, len(rows)]), rows.astype(np.uint32), values[usable[kept]])


def recommend_for(
    model: Model, ratings: object, query: TopNQuery, exclude_seen: bool
) -> pd.DataFrame:
    """Return the list for a visitor with the `ratings` {item: rating}. Its `user` column is None.

    A visitor with no rating of a known item gets the list of an unknown user.
    """
    rated = _visitor_ratings(model, ratings)
    if len(rated.indices):
        scorer, row = with_visitor(model, rated), 0
    else:
        scorer, row = model, -1
    seen = rated if exclude_seen else CSR.empty(1)
    columns = recommend_rows(scorer, np.array([row]), seen, query)
    ids = {"user": np.full(len(columns.owner), None), "item": model.items.labels[columns.listed]}
    return pd.DataFrame(ids | columns.details(), copy=False)


def _neighbours_batch(rows: np.ndarray, model: Model, axis: int, query: TopNQuery) -> ListColumns:
    return ListColumns.of(neighbours(model, axis, rows, query))


def similar(model: Model, axis: int, ids: object, query: TopNQuery, runner: Runner) -> Listing:
    """Return the nearest neighbours of the users (axis 0) or items `ids`, or of all for None."""
    side, name = model.sides[axis], _SIDE_NAMES[axis]
    if not side.factors.shape[1] and query.by == "rating":
        raise InputError(
            "This model has no factors to compare. Fit one with n_factors above 0.", "n_factors"
        )
    selection = queries.select_ids(side, ids, f"{name}s")
    if (selection.rows < 0).any():
        first = selection.ids[int(np.argmax(selection.rows < 0))].as_py()
        raise ValueError(
            f"The model has not seen the {name} {first!r}. Check the id, or fold it in."
        )
    n_queries, n_candidates = len(selection), len(side.ids)
    n_scores = n_queries * n_candidates
    runner = runner.for_job(n_scores=n_scores)
    entries = ENTRIES_PER_RESULT * n_queries * min(query.n, n_candidates)
    batches = Batches.of(n_queries, entries, n_scores, runner)

    def attempt() -> list[ListColumns]:
        rows = runner.send(selection.rows[positions] for positions in batches.slices)
        (sent_model,) = runner.send([model.without_ratings], once=True)
        (sent_query,) = runner.send([query])
        graph = Graph()
        tasks = graph.each(_neighbours_batch, [rows], sent_model, axis, sent_query)
        return runner.compute(graph, tasks)

    columns = consume_concatenating(runner.retrying(attempt), batches.bounds)
    return Listing(columns, (name, "neighbor"), selection, (side, side))
