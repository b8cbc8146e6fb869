"""Shuffling encoded ratings into a `UserMatrix`."""

import numpy as np

from bsvd_dask.data.batches import Batches
from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.time_units import to_seconds
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.engine.shuffle import Columns, consume_and_shuffle, consume_targets


def _renumber(
    part: RatingColumns, positions: list[np.ndarray] | None, unit: float | None
) -> Columns:
    """Convert a partition to COO columns: row, column, value and, if `unit` is set, seconds.

    `ratings_by_batch` describes `positions` and `unit`.
    """
    kept: slice | np.ndarray = slice(None)
    columns = part.users, part.items, part.ratings
    if positions is not None:
        users, items = positions[0][part.users], positions[1][part.items]
        kept = np.flatnonzero((users >= 0) & (items >= 0))
        columns = users[kept].astype(np.uint32), items[kept].astype(np.uint32), part.ratings[kept]
    if unit is None:
        return columns
    if part.times is None:  # ratings without a time count as the most recent
        return *columns, np.full(len(columns[0]), np.inf)
    return *columns, to_seconds(part.times[kept], unit)


def _batch_of_user(columns: Columns, batch_size: int) -> np.ndarray:
    return columns[0] // np.uint32(batch_size)


def _batch_matrix(users: slice, n_items: int, events: bool, raw: bool, *parts: Columns) -> CSR:
    """Build one batch's matrix. Its row 0 is the user `users.start`."""
    shifted = [(part[0] - np.uint32(users.start), *part[1:]) for part in parts]
    matrix = CSR.from_coo((users.stop - users.start, n_items), *shifted)
    if events:
        return matrix if raw else matrix.sum_duplicates()
    return matrix.distinct()  # two ids of a source, such as 5 and "5.0", may be one in the model


def ratings_by_batch(
    ratings: EncodedRatings,
    positions: list[np.ndarray] | None,
    batches: Batches,
    runner: Runner,
    *,
    unit: float | None = None,
    events: bool = False,
    raw: bool = False,
) -> UserMatrix:
    """Group ratings by user, into a matrix with a partition for each batch of users.

    `positions[0][code]` is a user's row among all batches, and `positions[1][code]` is an item's
    column. Ratings of a user or an item at position -1 are left out. Without `positions`, the
    codes themselves serve. If `unit` is given, the matrix keeps the times; see `to_seconds`. With
    `events`, the counts of a repeated pair add up, unless `raw` keeps an entry for each event.
    """
    parts = runner.map(_renumber, ratings.parts, *runner.send([positions]), unit)
    targets = consume_and_shuffle(runner, parts, batches.count, _batch_of_user, batches.size)
    slices = batches.slices
    n_items = ratings.shape[1] if positions is None else int(positions[1].max()) + 1

    def add_task(graph: Graph, number: int, batch_parts: list[Handle]) -> Handle:
        return graph.add(
            _batch_matrix, slices[number], n_items, events, raw, *batch_parts, placement=number
        )

    return UserMatrix(runner, consume_targets(runner, targets, add_task), batches.bounds, n_items)
