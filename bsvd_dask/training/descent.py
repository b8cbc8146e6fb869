"""Gradient descent: where rows start, and the steps that each takes in an epoch."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from bsvd_dask.kernels import cpu, rows
from bsvd_dask.kernels.hashing import Stream, random_bits
from bsvd_dask.kernels.rows import Pace, Plane, Tiled
from bsvd_dask.ratings.spread import Spread
from bsvd_dask.training.recipes import MOST_FACTORS, Recipe

_BATCH = 2**16  # values drawn at a time
_NOISY = 0.3  # the mean squared error from which data gets the full regularization
_SHORT = 0.04  # the length of first factors. Starting small keeps out directions of mere noise.
_PAPER_NOISE = 0.01


def first_stripe(
    slots: np.ndarray, counts: np.ndarray, axis: int, recipe: Recipe, units: Spread, seed: int
) -> np.ndarray:
    """Rows with zero biases, and factors whose uniform noise depends only on their slots."""
    k, level = recipe.n_factors, 0.0
    stripe = rows.new_stripe(len(slots), recipe.form.floats(axis))
    rows.scalars(stripe)[:, rows.COUNT] = counts
    if not k:
        return stripe
    reach = _SHORT * math.sqrt(3 / max(k, 64)) if recipe.standardised else _PAPER_NOISE
    if not recipe.standardised:  # every product starts at the mean rating
        mean = units.mean - units.centre
        level = math.copysign(math.sqrt(abs(mean) / k), mean if axis else 1)
    draws, batch = np.arange(-(-k // 4)), _BATCH // k
    for start in range(0, len(slots), batch):
        keys = slots[start : start + batch, None].astype(np.int64) * MOST_FACTORS + draws
        noise = random_bits(keys, seed, Stream.FACTORS + axis).astype("<u8", copy=False).view("<i2")
        stripe[start : start + len(keys), :k] = noise[:, :k] * np.float32(
            reach / 2**15
        ) + np.float32(level)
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
        if recipe.standardised:  # clean data wants less regularization
            penalty *= min(max(self.last_error / _NOISY, 0.02), 1)
        pace = Pace(
            rate=0 if is_deferred(recipe, axis) else rate,
            bias_rate=bias_rate * recipe.bias_pace,
            penalty=penalty,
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
