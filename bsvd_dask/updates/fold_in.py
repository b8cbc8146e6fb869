"""Fold-in: rows for users and items that training did not see, with all other rows held fixed."""

from dataclasses import replace

import numpy as np

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.event_log import add_events, repeated_events, within_window
from bsvd_dask.data.merged_csr import LazilyMergedCSR
from bsvd_dask.data.time_units import to_seconds
from bsvd_dask.engine.runner import Runner
from bsvd_dask.factors.part import Factors, with_stored_prior
from bsvd_dask.io.ids import Ids
from bsvd_dask.item_item.part import present_of
from bsvd_dask.kernels.cpu.sorting import bincount
from bsvd_dask.model.change import Addition
from bsvd_dask.model.model import Model
from bsvd_dask.model.reindex import add_ids
from bsvd_dask.model.rows import take_or_zero
from bsvd_dask.updates.merge import clock_of, recent_events_of, with_returned
from bsvd_dask.updates.returning import with_first_events


def add_new_ids(
    model: Model, ids: tuple[Ids, Ids], ratings: RatingColumns, unit: float | None
) -> tuple[Model, CSR]:
    """Give a row of zeros to each user and item of `ratings` that the model lacks.

    The codes in `ratings` are positions in `ids`. Returns the grown model, and `ratings` as a users
    x items matrix in its numbering. A side that gains a row has new arrays. Repeated events of one
    pair stay separate entries of the matrix. It has times if `unit` is set; see `to_seconds`.
    """
    model, columns = with_stored_prior(model), []
    for axis, given in enumerate(ids):
        known, codes = model.sides[axis].ids, ratings.codes(axis)
        spelled = known.spelled(given.values)
        rows = known.locate(spelled)
        if len(new := spelled.filter((rows < 0) & (bincount(codes, len(given)) > 0))):
            model = add_ids(model, axis, new.unique())
            rows = model.sides[axis].ids.locate(spelled)
        columns.append(rows[codes].astype(np.uint32))
    columns.append(ratings.ratings)
    if unit is not None:
        times = ratings.times
        columns.append(np.full(ratings.size, np.nan) if times is None else to_seconds(times, unit))
    if ratings.types is not None:
        columns.append(ratings.types)
    matrix = CSR.from_coo(model.shape, tuple(columns))
    return model, matrix if model.events else matrix.distinct()


def _usable(model: Model, ids: tuple[Ids, Ids], ratings: RatingColumns) -> np.ndarray:
    """Mark the ratings that have a new user or a new item, and some link to the known ids.

    A rating is linked if its user or its item occurs in a rating that has a known id. An id that is
    known only by its features counts both as known and as new.
    """
    user_rows, item_rows = model.rows_of(ids)
    users, items = user_rows[ratings.users], item_rows[ratings.items]
    has_known = (users >= 0) | (items >= 0)
    rated_user = take_or_zero(model.users.counts, users) > 0
    rated_item = take_or_zero(model.items.counts, items) > 0
    linked = np.isin(ratings.users, ratings.users[has_known])
    linked |= np.isin(ratings.items, ratings.items[has_known])
    usable: np.ndarray = linked & ~(rated_user & rated_item)
    return usable


def _with_counts(model: Model, axis: int, rows: np.ndarray, counts: np.ndarray) -> Model:
    """Return the model with `counts[rows]` as the counts of some `rows` of one side."""
    if not len(rows):
        return model
    side = model.sides[axis]
    changed = side.counts.copy()
    changed[rows] = counts[rows]
    return model.with_side(axis, replace(side, counts=changed))


def fold_in(
    before: Model, ids: tuple[Ids, Ids], ratings: RatingColumns, runner: Runner
) -> tuple[Model, int]:
    """Return the model with rows for the new ids of `ratings`, and how many were of no use."""
    usable = _usable(before, ids, ratings)
    if not usable.any():
        return before, ratings.size
    model, by_user = add_new_ids(before, ids, ratings.take(usable), before.time_unit)
    model = with_returned(with_first_events(model, by_user), by_user)
    if (types := model.event_types) is not None:
        if (recent := recent_events_of(model)) is not None:  # the pairs are all new to it
            recent = recent.merged(within_window(repeated_events(by_user), clock_of(model)))
            model = model.with_side(0, replace(model.users, recent_events=recent))
        by_user = add_events(CSR.empty(len(by_user)), by_user, types, present_of(model))
    users = np.flatnonzero((model.users.counts == 0) & (by_user.counts > 0))
    items = np.unique(by_user.indices[model.items.counts[by_user.indices] == 0]).astype(int)
    model = _with_counts(model, 0, users, by_user.counts)
    model = _with_counts(model, 1, items, bincount(by_user.indices, model.shape[1]))
    if (rated := model.users.rated) is not None:
        model = model.with_side(0, replace(model.users, rated=LazilyMergedCSR(rated, by_user)))
    out_of_range = model[Factors].count_out_of_range(by_user.data) if Factors in model else 0
    model = replace(model, drift=model.drift.plus(len(by_user.data), out_of_range))
    addition = Addition(before, by_user, (users, items), runner)
    for part in model.parts:
        model = part.fold_in(model, addition)
    return model, int(np.count_nonzero(~usable))
