"""From the stripes of the chosen epoch to a model of plain arrays, in rating units."""

from dataclasses import replace

import numpy as np

from bsvd_dask.errors import DivergenceError
from bsvd_dask.kernels import anchors, rows
from bsvd_dask.kernels.rows import Plane
from bsvd_dask.model.model import Model, Ridge, Rows
from bsvd_dask.training.picks import Picks
from bsvd_dask.training.recipes import Recipe
from bsvd_dask.training.setup import Ready
from bsvd_dask.training.state import Best

_LEAST_PENALTY = 2  # for a new row of a method whose own penalty allows one rating any fit


def diverged(recipe: Recipe, epoch: int | None = None) -> DivergenceError:
    """The error for a fit that ran away."""
    rate = max(recipe.rates)
    return DivergenceError(
        f"Training diverged{f' in epoch {epoch}' if epoch else ''} with learning_rate={rate:g}. "
        f"Try learning_rate={min(rate / 10, 0.05):g}, "
        + (
            "or leave it unset."
            if recipe.standardised
            else 'or method="biased", which needs no tuning.'
        )
    )


def _gather(ready: Ready, recipe: Recipe, best: Best, axis: int) -> Rows:
    """Take the stripes one at a time, so that this process holds the factors only once."""
    runner, layout, form, k = ready.host.runner, ready.host.layout, recipe.form, recipe.n_factors
    side, scale, weighted = (
        layout.sides[axis],
        layout.spread.scale,
        Plane.WEIGHTS in form.planes(axis),
    )
    n = len(side.ids)
    factors, bias = np.empty((n, k), np.float32), np.empty(n, np.float32)
    weights = np.empty((n * weighted, k + 1), np.float32)
    for codes, handle in zip(side.cut(side.codes), best.stripes[axis], strict=True):
        stripe = np.asarray(runner.gather([handle])[0])
        factors[codes], bias[codes] = stripe[:-1, :k], rows.scalars(stripe)[:, rows.BIAS]
        if weighted:
            weights[codes, :k] = form.view(stripe, axis, Plane.WEIGHTS)[:, :k]
            weights[codes, k] = rows.scalars(stripe)[:, rows.BIAS_WEIGHT]
    with np.errstate(over="ignore", invalid="ignore"):
        for part, power in ((factors, 0.5), (weights[:, :k], 0.5), (bias, 1), (weights[:, k], 1)):
            part *= np.float32(scale**power)
            if not np.isfinite([part.min(initial=0), part.max(initial=0)]).all():
                raise diverged(recipe)
    counts = side.in_id_order(side.counts)
    return Rows(
        side.ids, factors, bias, ready.baseline[axis], counts, None, weights if weighted else None
    )


def _ridge(recipe: Recipe, axis: int, side: Rows, scale: float, last_error: float) -> Ridge:
    penalty, bias_penalty = recipe.regularization.of(axis)
    if recipe.standardised:
        penalty *= recipe.noise(last_error)
        per_row, bias_per_row = (max(p * recipe.prior, 0.01) for p in (penalty, bias_penalty))
        return Ridge(per_row, penalty, bias_per_row, 0, anchors.POWER, settled=recipe.constrained)
    if recipe.means:
        return Ridge(bias_per_row=0)
    # These factors also carry the mean rating. Batch learning counts its penalty once for a row.
    centre = (side.factors.mean(axis=0, dtype=np.float64) / scale**0.5).tolist()
    once, each = (0, penalty / scale) if recipe.momentum is None else (penalty / scale, 0)
    least = _LEAST_PENALTY
    return Ridge(least + once, each, least, bias_penalty, 1, bool(recipe.bias_pace), False, centre)


def assemble(
    ready: Ready, recipe: Recipe, best: Best, last_error: float, picks: Picks | None
) -> Model:
    """The model of the `best` epoch, whose mean squared error was `last_error`."""
    spread = ready.host.layout.spread
    users, items = (_gather(ready, recipe, best, axis) for axis in range(2))
    model = Model(
        replace(users, picks=picks and picks.users, rated=ready.rated),
        replace(items, picks=picks and picks.items),
        spread.centre + best.shift * spread.scale,
        spread.mean,
        ready.scale,
        spread.bounds,
        recipe.centred,
        recipe.limits(spread).most_product if recipe.bounded else None,
        (
            _ridge(recipe, 0, users, ready.scale, last_error),
            _ridge(recipe, 1, items, ready.scale, last_error),
        ),
        picks and picks.strengths,
        fences=spread.fences,
    )
    return model if ready.timeline is None else model.with_timeline(ready.timeline)
