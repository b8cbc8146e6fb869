"""The end of a fit: from stripes in slot order and training units to a `Model` in rating units."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from bsvd_dask.blocks.slots import Rows
from bsvd_dask.engine.graph import Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.factors.methods.solver import Solver
from bsvd_dask.factors.part import Factors
from bsvd_dask.factors.side import FactorSide
from bsvd_dask.kernels import memory
from bsvd_dask.kernels.dispatch import scatter_scaled
from bsvd_dask.kernels.threads import parallel_map, row_slices
from bsvd_dask.model.model import Model, Side
from bsvd_dask.training.setup import Preliminaries
from bsvd_dask.training.state import LearntValues


class _Rows(NamedTuple):
    """What the model keeps of some users or items, in rating units."""

    factors: np.ndarray
    bias: np.ndarray
    counts: np.ndarray
    solver_arrays: dict[str, np.ndarray]


def _allocate(n_rows: int, stripe: np.ndarray, solver: Solver, axis: int) -> _Rows:
    """Return uninitialised arrays for a whole side, on the device of one of its stripes."""

    def empty(*shape: int, dtype: DTypeLike = np.float32) -> np.ndarray:
        return np.empty((n_rows, *shape), dtype, like=stripe)

    # A stripe without rows shows which arrays the solver saves, and their types.
    saved = solver.saved_arrays(stripe[-1:], axis, 1.0)
    others = {name: empty(*array.shape[1:], dtype=array.dtype) for name, array in saved.items()}
    return _Rows(empty(solver.settings.n_factors), empty(), empty(dtype=np.int64), others)


def _place(
    side: _Rows | int, stripe: np.ndarray, rows: Rows, solver: Solver, axis: int, scale: float
) -> _Rows:
    """Write a stripe's rows into a whole `side`, in id order. At first, that is only its size.

    Raises if any number is not finite.
    """
    out = _allocate(side, stripe, solver, axis) if isinstance(side, int) else side
    bias_column = stripe.shape[1] - memory.LANES + memory.BIAS

    def place(at: slice) -> bool:
        own, codes = stripe[at], rows.codes[at]
        # Each side takes the root of the scale, so that p . q takes all.
        finite = [
            scatter_scaled(own, codes, out.factors, 0, scale**0.5),
            scatter_scaled(own, codes, out.bias.reshape(-1, 1), bias_column, scale),
        ]
        out.counts[codes] = rows.counts[at]
        # The solver leaves out a stripe's last row, which is zeros, so pass one extra row.
        for name, array in solver.saved_arrays(stripe[at.start : at.stop + 1], axis, scale).items():
            out.solver_arrays[name][codes] = array
            finite.append(bool(np.isfinite(array).all()))
        return all(finite)

    with np.errstate(over="ignore", invalid="ignore"):
        if not all(parallel_map(place, row_slices(stripe[:-1]))):
            raise solver.divergence_error()
    return out


def _gather_side(
    runner: Runner, solver: Solver, preliminaries: Preliminaries, stripes: list[Handle], axis: int
) -> FactorSide:
    """Return the users (axis 0) or the items as a `FactorSide`, in id order and in rating units.

    A single stripe is converted where it is. Several are fetched one at a time, so that this
    process holds the factors only once.
    """
    side, scale = preliminaries.layout.sides[axis], preliminaries.layout.distribution.scale
    settings = solver, axis, scale
    if len(stripes) == 1:
        out = runner.call(_place, len(side.ids), stripes[0], preliminaries.rows[axis][0], *settings)
    else:
        out = len(side.ids)
        for stripe, rows in zip(stripes, side.stripes, strict=True):
            out = runner.local.call(_place, out, *runner.gather([stripe]), rows, *settings)
    baseline_bias = preliminaries.baseline.biases[axis]
    return FactorSide(
        out.factors, out.bias, baseline_bias, out.counts, solver_arrays=out.solver_arrays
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
    factors = Factors(
        users,
        items,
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
        baseline_for_unknown=True,
        unknown_items_are_rare=preliminaries.unknown_items_are_rare,
    )
    if preliminaries.time_bias is not None:
        factors = factors.with_time_bias(preliminaries.time_bias)
    layout = preliminaries.layout
    return Model(
        Side(layout.sides[0].ids, users.counts, rated=preliminaries.kept_ratings),
        Side(layout.sides[1].ids, items.counts, recent_likes=layout.recent_likes),
        solver.name,
        parts=(factors,),
    )
