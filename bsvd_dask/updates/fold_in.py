"""Fold-in: rows for users and items that training did not see, with all other rows held fixed."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.events import add_events
from bsvd_dask.data.merged_csr import LazilyMergedCSR
from bsvd_dask.factors.methods.registry import solver_of
from bsvd_dask.factors.methods.time_trees import TimeTrees
from bsvd_dask.factors.time_bias import TimeBias
from bsvd_dask.io.ids import Ids
from bsvd_dask.kernels.cpu.sorting import bincount
from bsvd_dask.model.model import Model, take_or_zero
from bsvd_dask.model.reindex import add_ids

_VISITOR = Ids(pa.array([0]), True)


def add_new_ids(model: Model, ids: tuple[Ids, Ids], ratings: RatingColumns) -> tuple[Model, CSR]:
    """Give a row of zeros to each user and item of `ratings` that the model lacks.

    The codes in `ratings` are positions in `ids`. Returns the grown model, and `ratings` as a users
    x items matrix in its numbering. A side that gains a row has new arrays. Repeated events of one
    pair stay separate entries of the matrix.
    """
    model, columns = model.with_stored_prior(), []
    for axis, given in enumerate(ids):
        known, codes = model.sides[axis].ids, ratings.codes(axis)
        spelled = known.spelled(given.values)
        rows = known.locate(spelled)
        if len(new := spelled.filter((rows < 0) & (bincount(codes, len(given)) > 0))):
            model = add_ids(model, axis, new.unique())
            rows = model.sides[axis].ids.locate(spelled)
        columns.append(rows[codes].astype(np.uint32))
    columns.append(ratings.ratings)
    if model.time_unit is not None:
        seconds = model.seconds(ratings.times)
        columns.append(np.full(ratings.size, np.nan) if seconds is None else seconds)
    matrix = CSR.from_coo(model.shape, tuple(columns))
    return model, matrix if model.events else matrix.distinct()


def subtract_time_bias(ratings: CSR, first_user: int, time_bias: TimeBias | None) -> CSR:
    """Return `ratings` less any time bias. Their row n belongs to the user `first_user + n`."""
    if time_bias is None:
        return ratings
    users, items = ratings.rows.astype(np.int64) + first_user, ratings.indices.astype(np.int64)
    terms = time_bias.terms(0, users, ratings.times) + time_bias.terms(1, items, ratings.times)
    return CSR(ratings.indptr, ratings.indices, (ratings.data - terms).astype(np.float32))


def _with_time_bins(model: Model, users: np.ndarray, ratings: CSR) -> Model:
    """Fit time-dependent biases for new `users`, from `ratings` with a row for each."""
    if (time_bias := model.time_bias) is None:
        return model
    items = ((time_bias.item_periods + model.items.baseline_bias[:, None]) / model.scale).ravel()
    trees = TimeTrees.of(ratings, time_bias.binning, model.rating_scale)
    found = trees.user_bins(items, time_bias.binning.user_penalties, model.scale)
    time_bins = CSR.join(model.shape[0], [time_bias.user_bins, found], [slice(None), users])
    return model.with_side(0, replace(model.users, time_bins=time_bins))


def _solve_in_place(model: Model, axis: int, rows: np.ndarray, ratings: CSR) -> None:
    """Fit new `rows` of one side to `ratings`, which has a row for each.

    No other model may share the side's arrays.
    """
    side = model.sides[axis]
    if model.events is not None:  # it has no factors or biases
        side.counts[rows] = ratings.counts
        return
    others, columns = np.unique(ratings.indices, return_inverse=True)
    ratings = CSR(ratings.indptr, columns.astype(np.uint32), ratings.data)
    solver = solver_of(model).row_solver(model, axis, others, folding_in=True)
    values = solver.solve(ratings, side.read_values(rows), np.ones(len(rows)))
    side.counts[rows] = ratings.counts
    side.write_values(rows, values)


def with_visitor(model: Model, ratings: CSR, features: CSR | None = None) -> Model:
    """Return a model with the same items, whose only user is a folded-in visitor.

    `ratings` and `features` are the visitor's, as matrices of one row.
    """
    model, row = model.with_stored_prior(), np.array([0])
    visitor = model.users.take(np.array([-1]), _VISITOR)
    if visitor.features is not None and features is not None:
        visitor = visitor.with_features_in_place(replace(visitor.features, matrix=features), row)
    model = model.with_side(0, visitor)
    if len(ratings.indices):
        _solve_in_place(model, 0, row, subtract_time_bias(ratings, 0, model.time_bias))
    return model


def _usable(model: Model, ids: tuple[Ids, Ids], ratings: RatingColumns) -> np.ndarray:
    """Mark the ratings that have a new user or a new item, and some link to the known ids.

    A rating is linked if its user or its item occurs in a rating that has a known id. An id that is
    known only by its features counts both as known and as new.
    """
    users = model.users.ids.locate(ids[0].values)[ratings.users]
    items = model.items.ids.locate(ids[1].values)[ratings.items]
    has_known = (users >= 0) | (items >= 0)
    rated_user = take_or_zero(model.users.counts, users) > 0
    rated_item = take_or_zero(model.items.counts, items) > 0
    linked = np.isin(ratings.users, ratings.users[has_known])
    linked |= np.isin(ratings.items, ratings.items[has_known])
    usable: np.ndarray = linked & ~(rated_user & rated_item)
    return usable


class FoldedIn(NamedTuple):
    """The result of `fold_in`."""

    model: Model  # its top-N model has yet to learn the new items
    added: CSR  # the pairs that were used
    n_unused: int


def fold_in(before: Model, ids: tuple[Ids, Ids], ratings: RatingColumns) -> FoldedIn:
    """Give the model rows for the new ids of `ratings`."""
    usable = _usable(before, ids, ratings)
    if not usable.any():
        return FoldedIn(before, CSR.empty(before.shape[0]), ratings.size)
    model, by_user = add_new_ids(before, ids, ratings.take(usable))
    if model.events is not None:
        by_user = add_events(CSR.empty(len(by_user)), by_user, model.now).pairs
    new_users = np.flatnonzero((model.users.counts == 0) & (by_user.counts > 0))
    new_items = np.unique(by_user.indices[model.items.counts[by_user.indices] == 0]).astype(int)
    for axis, rows in enumerate((new_users, new_items)):
        if len(rows) and model.sides[axis].ids is before.sides[axis].ids:  # they had features
            model = model.with_side(axis, model.sides[axis].with_copied_values())
    model = _with_time_bins(model, new_users, by_user.take(new_users))
    residuals = subtract_time_bias(by_user, 0, model.time_bias)
    if len(new_users):
        _solve_in_place(model, 0, new_users, residuals.take(new_users))
    if len(new_items):
        _solve_in_place(model, 1, new_items, residuals.transposed(model.shape[1]).take(new_items))
        model = model.with_side(1, replace(model.items))  # drops what was cached from the zeros
        if len(new_users):  # again, now that the new items that they rated have values
            _solve_in_place(model, 0, new_users, residuals.take(new_users))

    rated = model.users.rated
    users = replace(model.users, rated=None if rated is None else LazilyMergedCSR(rated, by_user))
    drift = model.drift.plus(len(by_user.data), model.count_out_of_range(by_user.data))
    n_unused = int(np.count_nonzero(~usable))
    return FoldedIn(replace(model, users=users, drift=drift), by_user, n_unused)
