"""Top-N recommendation and k-nearest-neighbour search, from ids to a table of results.

top_n.py finds the best items. This module cuts the work into batches, runs them on threads or a
cluster, and collects or streams the results.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask.data.batches import Batches
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError, InputWarning, warn
from bsvd_dask.factors.part import Factors
from bsvd_dask.io.location import Location
from bsvd_dask.io.write import writers
from bsvd_dask.io.write.parquet_folder import part_path, replacing_folder
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.kernels.devices import has_gpu
from bsvd_dask.model.model import Model
from bsvd_dask.model.rows import take_or_zero
from bsvd_dask.serving.batches import (
    ENTRIES_PER_RESULT,
    Selection,
    UserBatch,
    map_users,
    need_ratings,
)
from bsvd_dask.serving.choice import choose, pool_size
from bsvd_dask.serving.id_tables import select_known
from bsvd_dask.serving.listing import ListColumns, Listing, consume_concatenating, recommend_rows
from bsvd_dask.serving.lookup import select_ids
from bsvd_dask.serving.neighbours import Similarity, similarity
from bsvd_dask.serving.search_device import search_device
from bsvd_dask.serving.top_n import TopNQuery
from bsvd_dask.serving.visitor import as_visitor, continued

Result = TypeVar("Result")
TableTransform: TypeAlias = Callable[[pa.Table], pa.Table]
MakeLists: TypeAlias = Callable[..., ListColumns]  # takes a model, a batch, a query and any inputs

logger = logging.getLogger("bsvd_dask")

_SIDE_NAMES = "user", "item"


def _list_batch(
    batch: UserBatch, model: Model, make_lists: MakeLists, query: TopNQuery, *inputs: object
) -> ListColumns:
    return make_lists(model, batch, query, *inputs)


def _write_batch(
    batch: UserBatch,
    model: Model,
    folder: Location,
    user_ids: pa.Array,
    items: Selection | None,
    finish: TableTransform,
    make_lists: MakeLists,
    query: TopNQuery,
    *inputs: object,
) -> None:
    """Compute one batch's lists, and write them as one Parquet file in `folder`."""
    columns = make_lists(model, batch, query, *inputs)
    listing = Listing(columns, _SIDE_NAMES, Selection(user_ids, batch.rows), model.sides, items)
    writers.write_table(finish(listing.to_arrow()), part_path(folder, batch.number))


def _session_rows(model: Model, batch: UserBatch, query: TopNQuery, session: CSR) -> ListColumns:
    """Return the list of one user after a `session`. An unknown user is scored as a visitor."""
    if batch.rows[0] >= 0:
        history = continued(model, batch.history, session)
        return recommend_rows(model, batch._replace(history=history), query)
    model, visitor = as_visitor(model, session)
    lists = recommend_rows(model, visitor._replace(marked=batch.marked), query)
    return lists._replace(known=np.zeros(len(lists.owner), bool))


def _need_history(model: Model, history: Ratings | None, query: TopNQuery) -> None:
    """Refuse lists that cannot be made without the users' ratings, or warn that they are weaker."""
    lists = model.get(ListModel)
    if query.exclude_seen or Factors not in model:
        need_ratings(model, history, for_exclude_seen=True)
    elif history is None and model.users.rated is None and not (lists and lists.stored_users):
        message = (
            "This model does not keep its ratings, so these lists rest on predicted ratings and "
            "popularity alone. For better ones, pass the ratings as history=."
        )
        warn(InputWarning(message, "history"))


class Recommendations:
    """A job that makes top-N lists for some users.

    The constructor checks the arguments, which `Recommender.recommend` describes, and plans the
    batches. `collect`, `write_folder` and `stream` each run the job, with a different destination.
    """

    make_lists: MakeLists = staticmethod(recommend_rows)
    items: Selection | None = None  # see `Listing`
    history: Ratings | None

    def __init__(
        self,
        model: Model,
        users: object,
        query: TopNQuery,
        history: Ratings | None,
        runner: Runner,
        device: str = "cpu",
        session: CSR | None = None,
    ) -> None:
        self.model, selection = model, select_ids(model.users, users, "users")
        if session is not None:
            if len(selection) != 1:
                raise InputError(
                    f"session= holds the events of one user, and this call is for "
                    f"{len(selection):,}. Name that user. The model need not know them.",
                    "session",
                )
            self.make_lists = partial(_session_rows, session=session)
        self._set_users(selection, query, history)
        n_users, n_items = len(self.selection), model.shape[1]
        self.runner = runner.for_job(self.history, n_scores=n_users * n_items)
        device_name = search_device(device, self.runner, n_users * n_items)
        self.query = query._replace(device_name=device_name, needs_gpu=device == "cuda")
        n_seen = take_or_zero(model.users.counts, self.selection.rows).sum()
        entries = n_seen + ENTRIES_PER_RESULT * n_users * min(pool_size(query), n_items)
        if device_name != "cpu" and all(self.runner.everywhere(has_gpu)):
            self.batches = Batches.for_gpus(n_users, entries, self.runner.placements())
        else:
            self.batches = Batches.of(n_users, entries, n_users * n_items, self.runner)

    def _set_users(self, users: Selection, query: TopNQuery, history: Ratings | None) -> None:
        self.selection, self.query = users, query
        # The files that the job reads, which its output must not overwrite.
        self.inputs = [*query.filter.paths, *(() if history is None else history.origin.paths)]
        uses_history = query.exclude_seen or query.by == "blend"
        self.history = history if uses_history and len(users) else None
        if uses_history and (users.rows >= 0).any():
            _need_history(self.model, history, query)

    def _batch_inputs(self) -> Sequence[Sequence[Handle]]:
        """Return, for each batch, the arguments of `make_lists` that follow the query."""
        return [()] * self.batches.count

    def _listing(self, columns: ListColumns) -> Listing:
        return Listing(columns, _SIDE_NAMES, self.selection, self.model.sides, self.items)

    def _results(
        self,
        task: Callable[..., Result],
        extra_args: Callable[[int], Sequence[object]] = lambda number: (),
    ) -> Iterator[Result]:
        """Yield `task(batch, model, *extra_args(number), make_lists, query, *inputs)` by batch."""

        def send_inputs() -> list[Sequence[Handle]]:
            (query,) = self.runner.send([self.query])
            numbered = enumerate(self._batch_inputs())
            return [(*extra_args(n), self.make_lists, query, *inputs) for n, inputs in numbered]

        users = self.model, self.selection, self.batches, self.history, self.runner
        results = map_users(
            task, *users, send_inputs=send_inputs, device_name=self.query.device_name
        )
        for n_done, result in enumerate(results, 1):
            yield result
            logger.info("Listed batch %d of %d.", n_done, self.batches.count)

    def collect(self) -> Listing:
        """Compute all the lists, and return them in memory."""
        model, users = self.model, self.selection
        has_remote_inputs = self.items is not None and self.runner.remote
        if self.batches.count == 1 and self.history is None and not has_remote_inputs:
            (inputs,) = self._batch_inputs()  # one batch is not worth a task
            columns = self.make_lists(model, UserBatch.of(model, users), self.query, *inputs)
        else:
            columns = consume_concatenating(list(self._results(_list_batch)), self.batches.bounds)
        return self._listing(columns)

    def write_folder(self, path: Location, finish: TableTransform) -> None:
        """Write a folder of Parquet files, one for each batch. `finish` transforms each table.

        Each task writes its own file, so that no list passes through this process.
        """
        slices = self.batches.slices
        with replacing_folder(path, self.runner) as folder:

            def extra_args(number: int) -> Sequence[object]:
                # Copy the slice, which would otherwise be pickled with its whole buffer.
                user_ids = pa.concat_arrays([self.selection.ids[slices[number]]])
                return folder, user_ids, self.items, finish

            list(self._results(_write_batch, extra_args))

    def stream(self, write: Callable[[pa.Table], object], finish: TableTransform) -> None:
        """Pass each batch's table through `finish` to `write`, as soon as it is computed."""
        if self.batches.count == 1:
            write(finish(self.collect().to_arrow()))
            return
        for rows, columns in zip(self.batches.slices, self._results(_list_batch), strict=True):
            columns.owner[:] += rows.start
            write(finish(self._listing(columns).to_arrow()))


def recommend_for(
    model: Model, visit: CSR, query: TopNQuery, features: CSR | None = None
) -> pd.DataFrame:
    """Return the list for a visitor, as `as_visitor` takes one. Its `user` column is None."""
    columns = recommend_rows(*as_visitor(model, visit, features), query)
    ids = {"user": np.full(len(columns.owner), None), "item": model.items.labels[columns.listed]}
    return columns.to_frame(ids, model.items)


def _neighbours_batch(rows: np.ndarray, alike: Similarity, query: TopNQuery) -> ListColumns:
    itself = CSR.one_per_row(rows)
    return ListColumns.of(choose(lambda at, *args: alike.nearest(rows[at], *args), itself, query))


def similar(model: Model, axis: int, ids: object, query: TopNQuery, runner: Runner) -> Listing:
    """Return the nearest neighbours of the users (axis 0) or items `ids`, or of all for None."""
    alike = similarity(model, axis, query.by)
    side, name = model.sides[axis], _SIDE_NAMES[axis]
    selection = select_known(side, ids, name)
    n_queries, n_candidates = len(selection), len(side.ids)
    n_scores = n_queries * n_candidates
    runner = runner.for_job(n_scores=n_scores)
    entries = ENTRIES_PER_RESULT * n_queries * min(pool_size(query), n_candidates)
    batches = Batches.of(n_queries, entries, n_scores, runner)

    def attempt() -> list[ListColumns]:
        rows = runner.send(selection.rows[positions] for positions in batches.slices)
        (sent,) = runner.send([alike], once=True)
        (sent_query,) = runner.send([query])
        graph = Graph()
        tasks = graph.each(_neighbours_batch, [rows], sent, sent_query)
        return runner.compute(graph, tasks)

    columns = consume_concatenating(runner.retrying(attempt), batches.bounds)
    return Listing(columns, (name, "neighbor"), selection, (side, side))
