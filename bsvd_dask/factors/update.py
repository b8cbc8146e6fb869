"""Solving again, from all their ratings, the users and the items whose ratings have changed."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.factors.methods.registry import solver_of
from bsvd_dask.factors.methods.solver import RowSolver
from bsvd_dask.factors.part import Factors
from bsvd_dask.factors.row_values import RowValues
from bsvd_dask.factors.side import FactorSide, row_prior
from bsvd_dask.factors.time_bias import subtract_time_bias
from bsvd_dask.model.change import Change
from bsvd_dask.model.model import Model

# A user with this share of changed ratings is solved a second time, after the items. Their first
# solution used items that had yet to learn from them.
_SECOND_SOLVE_SHARE = 0.25
_SMALL_UPDATE = 1 / 32  # Rows that hold at most this share of all ratings are solved in full.


class _RowsToSolve(NamedTuple):
    """One batch's share of the work."""

    positions: np.ndarray  # in the batch
    start: RowValues
    staleness: np.ndarray


def _solve_batch(ratings: CSR, rows: _RowsToSolve, solver: RowSolver) -> RowValues:
    return solver.solve(ratings.take(rows.positions), rows.start, rows.staleness)


def _staleness(side: FactorSide, rows: np.ndarray, n_changes: np.ndarray) -> np.ndarray:
    """Return how much work each of `rows` gets from `RowSolver.solve`, from 0 to 1.

    It is the row's share of changed ratings. If these rows together hold few of all ratings,
    solving them is cheap, so a floor raises it towards 1.
    """
    counts = np.maximum(side.counts[rows], 1)
    affordable = _SMALL_UPDATE * (side.counts.sum() / counts.sum() - 1)
    staleness: np.ndarray = np.maximum(n_changes[rows] / counts, affordable).clip(0, 1)
    return staleness


def _solve_in_place(
    model: Model,
    factors: Factors,
    axis: int,
    rows: np.ndarray,
    n_changes: np.ndarray,
    by_user: UserMatrix,
) -> None:
    """Solve some ascending `rows` of one side. No other model may share the side's values."""
    if not len(rows):
        return
    side, prior = factors.sides[axis], row_prior(model, axis)
    staleness = _staleness(side, rows, n_changes)
    ratings = by_user.transposed(rows) if axis else by_user
    positions = np.arange(len(rows)) if axis else rows  # of `rows` in `ratings`
    located = ratings.locate(positions)
    shares = np.split(
        np.arange(len(rows)), np.cumsum([len(own) for own in located[:-1]], dtype=int)
    )
    work = ratings.runner.send(
        _RowsToSolve(own, side.read_values(rows[share], prior), staleness[share])
        for own, share in zip(located, shares, strict=True)
    )
    solver = solver_of(model.method, factors).row_solver(
        factors, axis, slice(None), folding_in=False
    )
    solved = ratings.compute(_solve_batch, *ratings.runner.send([solver]), each=work)
    for share, values in zip(shares, solved, strict=True):
        side.write_values(rows[share], values, prior)


def _refit_time_bias(
    method: str, factors: Factors, by_user: UserMatrix
) -> tuple[Factors, UserMatrix]:
    """Fit any time-dependent biases anew. Returns the factors, and the ratings less the biases."""
    if (unit := factors.time_unit) is None:
        return factors, by_user
    time_bias = solver_of(method, factors).fit_time_bias(by_user, unit, factors.rating_scale)
    if time_bias is None:
        return factors, by_user
    (sent,) = by_user.runner.send([time_bias])
    residuals = by_user.map(subtract_time_bias, sent, each=by_user.bounds[:-1])
    return factors.with_time_bias(time_bias), residuals


def update_factors(model: Model, change: Change) -> Factors:
    """Return the factors and biases that `change` calls for.

    Arrays that `model` shares with the model before it are copied. The others change in place.
    """
    factors, earlier = model[Factors], change.before[Factors]
    for axis, side in enumerate(model.sides):
        own = factors.sides[axis].unshared(earlier.sides[axis])
        factors = factors.with_side(axis, replace(own, counts=side.counts))
    factors, residuals = _refit_time_bias(model.method, factors, change.by_user)
    users, items = np.flatnonzero(change.per_user), np.flatnonzero(change.per_item)
    _solve_in_place(model, factors, 0, users, change.per_user, residuals)
    _solve_in_place(model, factors, 1, items, change.per_item, residuals)
    again = change.per_user[users] > _SECOND_SOLVE_SHARE * model.users.counts[users]
    _solve_in_place(model, factors, 0, users[again], change.per_user, residuals)
    return factors
