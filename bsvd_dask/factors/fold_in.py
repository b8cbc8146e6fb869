"""Factors and biases for users and items that training did not see, with all others held fixed."""

from dataclasses import replace

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.factors.methods.registry import solver_of
from bsvd_dask.factors.methods.time_trees import TimeTrees
from bsvd_dask.factors.part import Factors
from bsvd_dask.factors.side import row_prior
from bsvd_dask.factors.time_bias import subtract_time_bias
from bsvd_dask.model.change import Addition
from bsvd_dask.model.model import Model


def _with_time_bins(factors: Factors, users: np.ndarray, ratings: CSR) -> Factors:
    """Fit time-dependent biases for new `users`, from `ratings` with a row for each."""
    if (time_bias := factors.time_bias) is None:
        return factors
    items = (time_bias.item_periods + factors.items.baseline_bias[:, None]) / factors.scale
    trees = TimeTrees.of(ratings, time_bias.binning, factors.rating_scale)
    found = trees.user_bins(items.ravel(), time_bias.binning.user_penalties, factors.scale)
    old = time_bias.user_bins
    time_bins = CSR.join(len(old), [old, found], [slice(None), users])
    return factors.with_side(0, replace(factors.users, time_bins=time_bins))


def _solve_in_place(
    model: Model, factors: Factors, axis: int, rows: np.ndarray, ratings: CSR
) -> None:
    """Fit new `rows` of one side of `factors` to `ratings`, which has a row for each."""
    if not len(ratings.indices):
        return
    side, prior = factors.sides[axis], row_prior(model, axis)
    others, columns = np.unique(ratings.indices, return_inverse=True)
    ratings = CSR(ratings.indptr, columns.astype(np.uint32), ratings.data)
    solver = solver_of(model.method, factors).row_solver(factors, axis, others, folding_in=True)
    values = solver.solve(ratings, side.read_values(rows, prior), np.ones(len(rows)))
    side.counts[rows] = ratings.counts
    side.write_values(rows, values, prior)


def solve_visitor_in_place(model: Model, ratings: CSR) -> None:
    """Fit the model's only user to their `ratings`."""
    factors = model[Factors]
    residuals = subtract_time_bias(ratings, 0, factors.time_bias)
    _solve_in_place(model, factors, 0, np.array([0]), residuals)


def fold_in_rows(model: Model, addition: Addition) -> Factors:
    """Return the model's factors with values for the new rows of `addition`."""
    factors, earlier = model[Factors], addition.before[Factors]
    by_user, (users, items) = addition.by_user, addition.new_rows
    for axis, rows in enumerate(addition.new_rows):
        if len(rows):
            factors = factors.with_side(axis, factors.sides[axis].unshared(earlier.sides[axis]))
    factors = _with_time_bins(factors, users, by_user.take(users))
    residuals = subtract_time_bias(by_user, 0, factors.time_bias)
    _solve_in_place(model, factors, 0, users, residuals.take(users))
    if len(items):
        _solve_in_place(model, factors, 1, items, residuals.transposed(model.shape[1]).take(items))
        # The users are solved again, now that the new items that they rated have values.
        _solve_in_place(model, factors, 0, users, residuals.take(users))
    return factors
