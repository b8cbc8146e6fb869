"""Shuffling encoded ratings into a `UserMatrix`."""

import numpy as np

from bsvd_dask.data.batches import Batches
from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.event_types import EventTypes
from bsvd_dask.data.time_units import ticks_to_seconds, to_seconds
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.engine.shuffle import Columns, consume_and_shuffle, consume_targets
from bsvd_dask.kernels.memory import full


def _renumber(
    part: RatingColumns,
    positions: list[np.ndarray] | None,
    unit: float | None,
    dated: bool,
    events: EventTypes | None,
) -> Columns:
    """Convert a partition to COO columns: row, column, value, and any seconds and types.

    `ratings_by_batch` describes the arguments.
    """
    part = part if unit is not None else part._replace(times=None)
    if positions is not None:
        users, items = positions[0][part.users], positions[1][part.items]
        part = part._replace(users=users.astype(np.uint32), items=items.astype(np.uint32))
        part = part.take(np.flatnonzero((users >= 0) & (items >= 0)))
    if unit is not None:
        if part.times is None:  # ratings without a time count as the most recent
            times = full(part.size, np.inf, np.float64, part.items)
        elif dated and part.times.dtype == np.int64:
            times = ticks_to_seconds(part.times)
        else:
            times = to_seconds(part.times, unit)
        part = part._replace(times=times)
    return (part if events is None else events.weighed(part)).arrays


def _batch_of_user(columns: Columns, batch_size: int) -> np.ndarray:
    return columns[0] // np.uint32(batch_size)


def _batch_matrix(
    users: slice, n_items: int, events: EventTypes | None, raw: bool, *parts: Columns
) -> CSR:
    """Build one batch's matrix. Its row 0 is the user `users.start`."""
    shifted = [(part[0] - np.uint32(users.start), *part[1:]) for part in parts]
    matrix = CSR.from_coo((users.stop - users.start, n_items), *shifted)
    if events is not None:
        return matrix if raw else events.totals(matrix)
    return matrix.distinct()  # two ids of a source, such as 5 and "5.0", may be one in the model


def ratings_by_batch(
    ratings: EncodedRatings,
    positions: list[np.ndarray] | None,
    batches: Batches,
    runner: Runner,
    *,
    unit: float | None = None,
    events: EventTypes | None = None,
    raw: bool = False,
) -> UserMatrix:
    """Group ratings by user, into a matrix with a partition for each batch of users.

    `positions[0][code]` is a user's row among all batches, and `positions[1][code]` is an item's
    column. Ratings of a user or an item at position -1 are left out. Without `positions`, the
    codes themselves serve. If `unit` is given, the matrix keeps the times; see `to_seconds`. With
    `events`, the values of a repeated pair add up, unless `raw` keeps an entry for each event.
    """
    settings = *runner.send([positions]), unit, ratings.dated, events
    parts = runner.map(_renumber, ratings.parts, *settings)
    targets = consume_and_shuffle(runner, parts, batches.count, _batch_of_user, batches.size)
    slices = batches.slices
    n_items = ratings.shape[1] if positions is None else int(positions[1].max()) + 1

    def add_task(graph: Graph, number: int, batch_parts: list[Handle]) -> Handle:
        settings = slices[number], n_items, events, raw
        return graph.add(_batch_matrix, *settings, *batch_parts, placement=number)

    return UserMatrix(runner, consume_targets(runner, targets, add_task), batches.bounds, n_items)
