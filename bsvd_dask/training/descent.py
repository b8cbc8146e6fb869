"""Gradient descent: where rows start, and the steps that each takes in an epoch."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from bsvd_dask.kernels import cpu, rows
from bsvd_dask.kernels.hashing import Stream, add_noise
from bsvd_dask.kernels.rows import Pace, Plane, Tiled
from bsvd_dask.ratings.spread import Spread
from bsvd_dask.training.recipes import Recipe

_PAPER_NOISE = 0.01


def first_stripe(
    slots: np.ndarray, counts: np.ndarray, axis: int, recipe: Recipe, units: Spread, seed: int
) -> np.ndarray:
    """Rows with zero biases, and factors whose uniform noise depends only on their slots."""
    k = recipe.n_factors
    stripe = rows.new_stripe(len(slots), recipe.form.floats(axis))
    rows.scalars(stripe)[:, rows.COUNT] = counts
    if not k:
        return stripe
    reach = recipe.start * math.sqrt(3 / max(k, 64)) if recipe.standardised else _PAPER_NOISE
    if not recipe.standardised:  # every product starts at the mean rating
        mean = units.mean - units.centre
        level = math.copysign(math.sqrt(abs(mean) / k), mean if axis else 1)
        stripe[:-1, :k] = level
    add_noise(stripe[:-1, :k], slots, reach, seed, Stream.FACTORS + axis)
    return stripe


def is_deferred(recipe: Recipe, axis: int) -> bool:
    """Whether a side only sums its gradient during an epoch, and steps afterwards."""
    return recipe.planes[axis] == Plane.SUM


@dataclass(frozen=True)
class Descent:
    """One epoch's updates for each rating."""

    recipe: Recipe
    units: Spread
    epoch: int
    last_error: float  # the mean squared error of the epoch before

    def begin(self, device: Any, stripe: Any, axis: int) -> None:
        recipe = self.recipe
        rate, bias_rate = (first * recipe.slowing(self.epoch) for first in recipe.rates.of(axis))
        penalty, bias_penalty = recipe.regularization.of(axis)
        pace = Pace(
            rate=0 if is_deferred(recipe, axis) else rate,
            bias_rate=bias_rate * recipe.bias_pace,
            penalty=penalty * recipe.noise(self.last_error),
            bias_penalty=bias_penalty,
            bias_floor=0 if recipe.prior else 1,
            prior=recipe.prior,
            knee=recipe.knee,
        )
        device.set_steps(stripe, recipe.form, pace)

    def run(self, device: Any, block: Tiled, users: Any, items: Any, threads: int) -> int:
        limits = self.recipe.limits(self.units)
        return int(device.sgd_block(block, users, items, self.recipe.form, limits, threads))


def take_deferred_step(stripe: np.ndarray, axis: int, recipe: Recipe) -> None:
    """Move a side along its summed gradient, and leave the share `momentum` of that in the sum."""
    # Learning user by user counts the penalty once for each rating; batch learning, once.
    penalty, batch = recipe.regularization[axis], recipe.momentum is not None
    settings = recipe.rates[axis], penalty * batch, penalty * (not batch), recipe.momentum or 0
    cpu.follow_sums(stripe, recipe.form.width, rows.as_float32(settings))
