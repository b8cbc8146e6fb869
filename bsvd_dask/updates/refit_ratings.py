"""The ratings of a changed model as the input of a new fit, and what that fit inherits."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.input_report import PendingReport
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.data.time_units import from_seconds
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.graph import Graph
from bsvd_dask.engine.resources import Resources
from bsvd_dask.engine.runner import Runner
from bsvd_dask.io.chunk import Source
from bsvd_dask.kernels.cpu.sorting import take
from bsvd_dask.model.model import Model, Side
from bsvd_dask.model.reindex import renumber, subset_ids


def _to_columns(
    ratings: CSR, user_codes: np.ndarray, item_codes: np.ndarray, time_unit: float | None
) -> RatingColumns:
    times = None
    if time_unit is not None and ratings.times is not None:
        times = from_seconds(ratings.times, time_unit)
    users, items = np.repeat(user_codes, ratings.counts), take(item_codes, ratings.indices)
    return RatingColumns(users, items, ratings.data, times, ratings.types)


def _encode(model: Model, by_user: UserMatrix) -> EncodedRatings:
    """Return the ratings as a fit reads them. Rows that have none are left out."""
    runner, graph, slices = by_user.runner, Graph(), by_user.slices
    counts = by_user.counts
    user_ids, user_codes = subset_ids(model.users.ids, counts > 0)
    item_ids, item_codes = subset_ids(model.items.ids, by_user.column_counts() > 0)
    unit = model.time_unit
    sizes = [int(counts[batch].sum()) for batch in slices]
    filled = np.flatnonzero(sizes)
    inputs = [
        [by_user.parts[n] for n in filled],
        runner.send(user_codes[slices[n]].astype(np.uint32) for n in filled),
    ]
    tasks = graph.each(_to_columns, inputs, *runner.send([item_codes.astype(np.uint32)]), unit)
    parts = runner.persist(graph, tasks)
    return EncodedRatings((user_ids, item_ids), parts, [sizes[n] for n in filled], unit is not None)


def ratings_for_refit(
    model: Model, read: Callable[[Runner], UserMatrix], history: Ratings | None
) -> Ratings:
    """Return the input of a fit, whose ratings come from calling `read` with the fit's runner.

    `read` gives all ratings by user, in the model's numbering. If they come from a `history` that a
    cluster's workers read, they stay on those workers.
    """
    origin = Source("the model's ratings", ())
    if history is not None:
        origin = replace(history.origin, lazy=history.lazy)
    origin = replace(origin, reading=model.reading or origin.reading)

    def encode(runner: Runner) -> EncodedRatings:
        return _encode(model, read(runner))

    ratings = Ratings(origin, encode, Resources(), PendingReport(), events=model.events is not None)
    if model.events is not None:  # Totals no longer show the size of one event.
        ratings.event_types = model.events.types
    return ratings


def carry_log(old: Model, new: Model) -> Model:
    """Give a model that was fitted anew the marks of `old`, and how its ratings arrived."""
    fields = "recent_events", "since", "returned"
    log = Side(old.users.ids, old.users.counts, **{n: getattr(old.users, n) for n in fields})
    moved = Model(log, old.items, old.method)
    for axis, side in enumerate(new.sides):
        moved = renumber(moved, axis, side.ids, old.sides[axis].ids.locate(side.ids.values))
    users = replace(new.users, **{name: getattr(moved.users, name) for name in fields})
    events = (
        old.events
        and new.events
        and new.events._replace(digests=old.events.digests, folded=old.events.folded)
    )
    new = replace(new, users=users, events=events)
    return replace(new, marks=old.marks, reading=old.reading, forgotten=old.forgotten)
