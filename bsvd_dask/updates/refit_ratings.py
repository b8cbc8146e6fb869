"""The ratings of an updated model, as the input of a fit from scratch."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.input_report import PendingReport
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.graph import Graph
from bsvd_dask.engine.resources import Resources
from bsvd_dask.engine.runner import Runner
from bsvd_dask.io.chunk import Source
from bsvd_dask.kernels.cpu.sorting import take
from bsvd_dask.model.model import Model
from bsvd_dask.model.reindex import subset_ids


def _to_columns(
    ratings: CSR, user_codes: np.ndarray, item_codes: np.ndarray, time_unit: float | None
) -> RatingColumns:
    times = None if time_unit is None or ratings.times is None else ratings.times / time_unit
    users, items = np.repeat(user_codes, ratings.counts), take(item_codes, ratings.indices)
    return RatingColumns(users, items, ratings.data, times)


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
    return Ratings(
        origin, lambda runner: _encode(model, read(runner)), Resources(), PendingReport()
    )
