"""The end of a fit: from stripes in slot order and training units to a `Model` in rating units."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bsvd_dask.engine.graph import Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.kernels import memory
from bsvd_dask.methods.solver import Solver
from bsvd_dask.model.model import Model, Side
from bsvd_dask.training.setup import Preliminaries
from bsvd_dask.training.state import LearntValues

_BATCH_ROWS = 2**12  # converted at a time, so that they stay in the cache


class _Rows(NamedTuple):
    """What the model keeps of some users or items, in rating units."""

    factors: np.ndarray
    bias: np.ndarray
    solver_arrays: dict[str, np.ndarray]

    @property
    def arrays(self) -> list[np.ndarray]:
        return [self.factors, self.bias, *self.solver_arrays.values()]


def _in_rating_units(stripe: np.ndarray, solver: Solver, axis: int, scale: float) -> _Rows:
    """Return a stripe's rows, or raise if any number is not finite."""
    with np.errstate(over="ignore", invalid="ignore"):
        # Each side takes the root, so that p . q takes all.
        factors = stripe[:-1, : solver.settings.n_factors] * np.float32(scale**0.5)
        bias = memory.scalars(stripe)[:, memory.BIAS] * np.float32(scale)
        rows = _Rows(factors, bias, solver.saved_arrays(stripe, axis, scale))
        for array in rows.arrays:
            if not np.isfinite([array.min(initial=0), array.max(initial=0)]).all():
                raise solver.divergence_error()
    return rows


def _gather_side(
    runner: Runner, solver: Solver, preliminaries: Preliminaries, stripes: list[Handle], axis: int
) -> Side:
    """Return the users (axis 0) or the items as a `Side`, in id order and in rating units.

    From a cluster the stripes are fetched one at a time, so that this process holds the factors
    only once.
    """
    side, scale = preliminaries.layout.sides[axis], preliminaries.layout.distribution.scale
    # A stripe without rows shows which arrays there are, and their types.
    empty_stripe = memory.new_stripe(0, solver.row_layout.floats(axis))
    no_rows = _in_rating_units(empty_stripe, solver, axis, scale)
    outputs = [np.empty((len(side.ids), *a.shape[1:]), a.dtype) for a in no_rows.arrays]
    codes_by_stripe = side.cut(side.codes)

    def place(number: int) -> None:
        stripe = np.asarray(runner.gather([stripes[number]])[0])
        codes = codes_by_stripe[number]
        for start in range(0, len(codes), _BATCH_ROWS):
            # `_in_rating_units` drops a stripe's last row, which is zeros, so pass one extra row.
            rows = _in_rating_units(stripe[start : start + _BATCH_ROWS + 1], solver, axis, scale)
            for out, array in zip(outputs, rows.arrays, strict=True):
                out[codes[start : start + _BATCH_ROWS]] = array

    if runner.remote or runner.on_gpus:
        for number in range(len(stripes)):
            place(number)
    else:
        runner.map(place, range(len(stripes)))
    factors, bias, *others = outputs
    solver_arrays = dict(zip(no_rows.solver_arrays, others, strict=True))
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
        clip_bounds=units.clip_bounds,
        train_rmse=train_rmse,
        baseline_penalties=preliminaries.baseline.penalties,
        baseline_for_unknown=preliminaries.fallback is not None,
        unknown_items_are_rare=bool(preliminaries.fallback and preliminaries.fallback.only_users),
    )
    time_bias = preliminaries.time_bias
    return model if time_bias is None else model.with_time_bias(time_bias)
