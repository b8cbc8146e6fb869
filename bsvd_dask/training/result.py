"""From the stripes of the chosen epoch to a model of plain arrays, in rating units."""

import numpy as np

from bsvd_dask.blocks.grid import Layout
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import DivergenceError
from bsvd_dask.kernels import rows
from bsvd_dask.model.model import Model, Rows
from bsvd_dask.training.recipes import Recipe
from bsvd_dask.training.state import Best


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


def assemble(
    runner: Runner,
    layout: Layout,
    recipe: Recipe,
    best: Best,
    baseline: list[np.ndarray],
    scale: float,
) -> Model:
    """Gather the stripes, one at a time so that this process holds the factors only once."""
    k, spread, sides = recipe.n_factors, layout.spread, []
    for side, stripes, baseline_bias in zip(layout.sides, best.stripes, baseline, strict=True):
        factors, bias = (
            np.empty((len(side.ids), k), np.float32),
            np.empty(len(side.ids), np.float32),
        )
        for codes, handle in zip(side.cut(side.codes), stripes, strict=True):
            stripe = np.asarray(runner.gather([handle])[0])
            factors[codes], bias[codes] = stripe[:-1, :k], rows.scalars(stripe)[:, rows.BIAS]
        with np.errstate(over="ignore", invalid="ignore"):
            factors *= np.float32(spread.scale**0.5)
            bias *= np.float32(spread.scale)
        if not np.isfinite(
            [end(a, initial=0) for a in (factors, bias) for end in (np.min, np.max)]
        ).all():
            raise diverged(recipe)
        sides.append(Rows(side.ids, factors, bias, baseline_bias, side.in_id_order(side.counts)))
    offset = spread.centre + best.shift * spread.scale
    most_product = recipe.limits(spread).most_product if recipe.bounded else None
    return Model(
        sides[0], sides[1], offset, spread.mean, scale, spread.bounds, recipe.centred, most_product
    )
