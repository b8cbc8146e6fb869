"""The bias-only model that every fit is compared with, by alternating least squares."""

from dataclasses import dataclass

import numpy as np

from bsvd_dask.kernels.cpu import Tiled, add_residuals
from bsvd_dask.training.sweep import Sweeper

_RIDGE = 4  # as if each row had this many more ratings at the mean
_TURNS = (1, 0, 1, 0)  # items, users, items, users


def _empty(slots: np.ndarray, counts: np.ndarray, axis: int) -> np.ndarray:
    """For each row, a sum of residuals that becomes its bias, and its count."""
    return np.stack([np.zeros(len(counts)), counts], axis=1)


def _solve(stripe: np.ndarray) -> np.ndarray:
    return stripe[:, 0] / (stripe[:, 1] + _RIDGE)


@dataclass(frozen=True)
class _Turn:
    """Sum one side's residuals. The other side's sums, from the turn before, become biases."""

    axis: int
    mean: float

    def begin(self, stripe: np.ndarray, axis: int) -> None:
        stripe[:, 0] = -self.mean * stripe[:, 1] if axis == self.axis else _solve(stripe)

    def run(self, block: Tiled, users: np.ndarray, items: np.ndarray, threads: int) -> int:
        add_residuals(block, self.axis, (users, items)[self.axis], (items, users)[self.axis])
        return 0


def fit_baseline(training: Sweeper) -> tuple[np.ndarray, np.ndarray]:
    """The users' and the items' biases around the mean, in rating units and in the order of ids."""
    layout, spread = training.layout, training.layout.spread
    stripes = training.start(_empty)
    for axis in _TURNS:
        stripes, _ = training.sweep(
            _Turn(axis, (spread.mean - spread.centre) / spread.scale), stripes
        )
    users, items = (np.concatenate(training.runner.gather(side)) for side in stripes)
    user_bias, item_bias = (
        side.in_id_order((bias * spread.scale).astype(np.float32))
        for side, bias in zip(layout.sides, (_solve(users), items[:, 0]), strict=True)
    )
    return user_bias, item_bias
