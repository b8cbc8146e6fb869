"""Stochastic gradient descent: where rows start, and the steps that each takes in an epoch."""

from dataclasses import dataclass

import numpy as np

from bsvd_dask.kernels import rows
from bsvd_dask.kernels.cpu import Tiled, sgd_block
from bsvd_dask.kernels.hashing import Stream, random_bits
from bsvd_dask.training.recipes import MOST_FACTORS, Recipe

_BATCH = 2**16  # values drawn at a time
_NOISY = 0.3  # the mean squared error from which data gets the full regularization


def first_stripe(
    slots: np.ndarray, counts: np.ndarray, axis: int, recipe: Recipe, seed: int
) -> np.ndarray:
    """Rows with zero biases and small uniform factors, which depend only on their slots."""
    k = recipe.n_factors
    stripe = rows.new_stripe(len(slots), k)
    rows.scalars(stripe)[:, rows.COUNT] = counts
    deviation = recipe.start / max(k, 64) ** 0.5
    draws, batch = np.arange(-(-k // 4)), _BATCH // max(k, 1)
    for start in range(0, len(slots) if k else 0, batch):
        keys = slots[start : start + batch, None].astype(np.int64) * MOST_FACTORS + draws
        values = (
            random_bits(keys, seed, Stream.FACTORS + axis).astype("<u8", copy=False).view("<i2")
        )
        stripe[start : start + len(keys), :k] = values[:, :k] * np.float32(
            deviation * 3**0.5 / 2**15
        )
    return stripe


@dataclass(frozen=True)
class Descent:
    """One epoch."""

    recipe: Recipe
    epoch: int
    last_error: float  # the mean squared error of the epoch before, standardised

    def begin(self, stripe: np.ndarray, axis: int) -> None:
        recipe = self.recipe
        rate, bias_rate = (first * recipe.slowing(self.epoch) for first in recipe.rates.of(axis))
        penalty, bias_penalty = recipe.regularization.of(axis)
        noise = min(max(self.last_error / _NOISY, 0.02), 1)  # clean data wants less regularization
        rows.set_steps(
            stripe, rate, bias_rate / 2, penalty * noise, bias_penalty, recipe.prior, recipe.knee
        )

    def run(self, block: Tiled, users: np.ndarray, items: np.ndarray, threads: int) -> int:
        return sgd_block(block, users, items, self.recipe.error_limit, threads)
