"""The end of a fit: from stripes in slot order and training units to a `Model` in rating units."""

import math
from dataclasses import replace

import numpy as np

from bsvd_dask.engine.graph import Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.kernels import memory
from bsvd_dask.methods.solver import Solver
from bsvd_dask.model.model import Model, Side
from bsvd_dask.training.setup import Preliminaries
from bsvd_dask.training.state import LearntValues


def _gather_side(
    runner: Runner, solver: Solver, preliminaries: Preliminaries, stripes: list[Handle], axis: int
) -> Side:
    """Return the users (axis 0) or the items as a `Side`, in id order and in rating units.

    The stripes are fetched one at a time, so that this process holds the factors only once.
    """
    side, scale = preliminaries.layout.sides[axis], preliminaries.layout.distribution.scale
    n, k = len(side.ids), solver.settings.n_factors
    factors, bias = np.empty((n, k), np.float32), np.empty(n, np.float32)
    solver_arrays: dict[str, np.ndarray] = {}
    with np.errstate(over="ignore", invalid="ignore"):  # reported below, as divergence
        for rows, handle in zip(side.cut(side.codes), stripes, strict=True):
            stripe = np.asarray(runner.gather([handle])[0])
            factors[rows], bias[rows] = stripe[:-1, :k], memory.scalars(stripe)[:, memory.BIAS]
            for name, array in solver.saved_arrays(stripe, axis, scale).items():
                if name not in solver_arrays:
                    solver_arrays[name] = np.empty((n, *array.shape[1:]), array.dtype)
                solver_arrays[name][rows] = array
        factors *= np.float32(scale**0.5)  # each side takes the root, so that p . q takes all
        bias *= np.float32(scale)
        for array in (factors, bias, *solver_arrays.values()):
            if not np.isfinite([array.min(initial=0), array.max(initial=0)]).all():
                raise solver.divergence_error()
    baseline_bias, counts = preliminaries.baseline.biases[axis], side.in_id_order(side.counts)
    recent_likes = preliminaries.layout.recent_likes if axis else None
    return Side(
        side.ids,
        factors,
        bias,
        baseline_bias,
        counts,
        recent_likes=recent_likes,
        solver_arrays=solver_arrays,
    )


def assemble(
    runner: Runner,
    solver: Solver,
    preliminaries: Preliminaries,
    values: LearntValues,
    train_rmse: float,
) -> Model:
    """Return the model of the kept epoch, which has these `values` and this `train_rmse`."""
    units, deviation = preliminaries.layout.distribution, preliminaries.rating_deviation
    users, items = (
        _gather_side(runner, solver, preliminaries, values.stripes[axis], axis) for axis in range(2)
    )
    error = (train_rmse / units.scale) ** 2
    max_product = solver.clip_bounds(units).max_product
    model = Model(
        users=replace(users, rated=preliminaries.kept_ratings),
        items=items,
        method=solver.name,
        offset=units.centre + values.shift * units.scale,
        mean=units.mean,
        scale=deviation,
        bounds=units.bounds,
        centred=solver.centred,
        max_product=max_product * units.scale if math.isfinite(max_product) else None,
        penalties=(
            solver.ridge_penalty(users, 0, deviation, error),
            solver.ridge_penalty(items, 1, deviation, error),
        ),
        lists=preliminaries.lists,
        clip_bounds=units.clip_bounds,
        train_rmse=train_rmse,
        baseline_penalties=preliminaries.baseline.penalties,
        baseline_for_unknown=preliminaries.fallback is not None,
        unknown_items_are_rare=bool(preliminaries.fallback and preliminaries.fallback.only_users),
    )
    time_bias = preliminaries.time_bias
    return model if time_bias is None else model.with_time_bias(time_bias)
