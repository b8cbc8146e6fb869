"""Solving again, from all their ratings, the users and the items whose ratings have changed."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bsvd_dask.blocks.by_user import RatingsByUser
from bsvd_dask.data.csr import CSR
from bsvd_dask.engine.graph import Graph
from bsvd_dask.methods.fold_in import subtract_time_bias
from bsvd_dask.methods.registry import solver_of
from bsvd_dask.methods.solver import RowSolver
from bsvd_dask.model.model import Model, Side
from bsvd_dask.model.row_values import RowValues
from bsvd_dask.training.update_batches import RowBatches
from bsvd_dask.training.update_merge import Changes

# A user with this share of changed ratings is solved a second time, after the items. Their first
# solution used items that had yet to learn from them.
_SECOND_SOLVE_SHARE = 0.25
_SMALL_UPDATE = 1 / 32  # rows that hold at most this share of all ratings are solved in full


class _RowsToSolve(NamedTuple):
    """One batch's share of the work."""

    positions: np.ndarray  # in the batch
    start: RowValues
    staleness: np.ndarray


def _solve_batch(ratings: CSR, rows: _RowsToSolve, solver: RowSolver) -> RowValues:
    return solver.solve(ratings.take(rows.positions), rows.start, rows.staleness)


def _staleness(side: Side, rows: np.ndarray, n_changes: np.ndarray) -> np.ndarray:
    """Return how much work each of `rows` gets from `RowSolver.solve`, from 0 to 1.

    It is the row's share of changed ratings. If these rows together hold few of all ratings,
    solving them is cheap, so a floor raises it towards 1.
    """
    counts = np.maximum(side.counts[rows], 1)
    affordable = _SMALL_UPDATE * (side.counts.sum() / counts.sum() - 1)
    staleness: np.ndarray = np.maximum(n_changes[rows] / counts, affordable).clip(0, 1)
    return staleness


def _solve_in_place(
    model: Model, axis: int, rows: np.ndarray, n_changes: np.ndarray, by_user: RowBatches
) -> None:
    """Solve some ascending `rows` of one side. No other model may share the side's values."""
    if not len(rows):
        return
    side, staleness = model.sides[axis], _staleness(model.sides[axis], rows, n_changes)
    ratings = by_user.transposed(rows) if axis else by_user
    positions = np.arange(len(rows)) if axis else rows  # of `rows` in `ratings`
    firsts = ratings.batches.bounds[:-1]
    shares = np.split(np.arange(len(rows)), np.searchsorted(positions, firsts[1:]))
    work = [
        _RowsToSolve(positions[share] - first, side.read_values(rows[share]), staleness[share])
        for share, first in zip(shares, firsts, strict=True)
    ]
    solver = solver_of(model).row_solver(model, axis, slice(None), folding_in=False)
    for share, values in zip(shares, ratings.map(_solve_batch, solver, each=work), strict=True):
        side.write_values(rows[share], values)


def _refit_time_bias(model: Model, by_user: RowBatches) -> tuple[Model, RowBatches]:
    """Fit any time-dependent biases anew. Returns the model, and the ratings less those biases."""
    if model.time_binning is None:
        return model, by_user
    runner, batches = by_user.runner, by_user.batches
    time_bias = solver_of(model).fit_time_bias(
        RatingsByUser(runner, by_user.parts, batches.slices, model.shape),
        model.time_binning.unit,
        model.rating_scale,
    )
    if time_bias is None:
        return model, by_user
    graph, inputs = Graph(), [by_user.parts, batches.bounds[:-1]]
    tasks = graph.each(subtract_time_bias, inputs, *runner.send([time_bias]))
    return model.with_time_bias(time_bias), replace(by_user, parts=runner.persist(graph, tasks))


def _unshared(side: Side, original: Side) -> Side:
    """Return `side` with values that can be written without changing `original`."""
    return side.with_copied_values() if side.factors is original.factors else side


def learn_changes(model: Model, original: Model, by_user: RowBatches, changes: Changes) -> Model:
    """Return `model` with the factors and biases that the `changes` to `by_user` call for.

    Arrays that `model` shares with `original` are copied. The others are changed in place.
    """
    if model.events is not None:  # it has no factors or biases
        return model
    users, items = map(_unshared, model.sides, original.sides)
    model, residuals = _refit_time_bias(replace(model, users=users, items=items), by_user)
    touched_users = np.flatnonzero(changes.per_user)
    _solve_in_place(model, 0, touched_users, changes.per_user, residuals)
    _solve_in_place(model, 1, np.flatnonzero(changes.per_item), changes.per_item, residuals)
    again = changes.per_user[touched_users] > _SECOND_SOLVE_SHARE * users.counts[touched_users]
    _solve_in_place(model, 0, touched_users[again], changes.per_user, residuals)
    return model
