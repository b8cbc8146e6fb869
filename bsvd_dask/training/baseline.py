"""Biases by alternating least squares: the baseline that every fit is compared with, and `avgb`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bsvd_dask.engine.graph import Graph
from bsvd_dask.kernels import rows
from bsvd_dask.kernels.products import add_residuals
from bsvd_dask.kernels.rows import Tiled
from bsvd_dask.model.model import BASELINE_RIDGE
from bsvd_dask.training.sweep import Stripes, Sweeper


def _empty(slots: np.ndarray, counts: np.ndarray, axis: int) -> np.ndarray:
    """For each row, a sum of residuals that becomes its bias, and its count."""
    return np.stack([np.zeros(len(counts)), counts], axis=1)


def _solve(stripe: np.ndarray, axis: int, ridge: float) -> None:
    stripe[:, 0] /= stripe[:, 1] + ridge


@dataclass(frozen=True)
class _Turn:
    """Sum one side's residuals. The other side's sums, from the turn before, become biases."""

    axis: int
    mean: float
    ridge: float

    def begin(self, device: Any, stripe: np.ndarray, axis: int) -> None:
        if axis == self.axis:
            stripe[:, 0] = -self.mean * stripe[:, 1]
        else:
            _solve(stripe, axis, self.ridge)

    def run(self, device: Any, block: Tiled, users: Any, items: Any, threads: int) -> int:
        add_residuals(block, self.axis, (users, items)[self.axis], (items, users)[self.axis])
        return 0


def _alternate(host: Sweeper, rounds: int, ridge: float) -> Stripes:
    """Biases around the mean, in column 0. Each round solves the items and then the users."""
    units, stripes = host.layout.spread, host.start(_empty)
    for axis in (1, 0) * rounds:
        stripes, _ = host.sweep(
            _Turn(axis, (units.mean - units.centre) / units.scale, ridge), stripes
        )
    return host.change(_solve, stripes, [0], ridge)


def fit_baseline(host: Sweeper) -> list[np.ndarray]:
    """The users' and the items' biases, in rating units and in the order of ids."""
    scale = host.layout.spread.scale
    return [
        side.in_id_order((np.concatenate(host.runner.gather(stripes))[:, 0] * scale).astype("f4"))
        for side, stripes in zip(
            host.layout.sides, _alternate(host, 2, BASELINE_RIDGE), strict=True
        )
    ]


def _as_stripe(solved: np.ndarray) -> np.ndarray:
    stripe = rows.new_stripe(len(solved), 0)
    rows.scalars(stripe)[:, [rows.BIAS, rows.COUNT]] = solved
    return stripe


def fit_means(host: Sweeper) -> Stripes:
    """Each item's mean less the global one, and then each user's mean residual."""
    graph, (users, items) = Graph(), _alternate(host, 1, 0)
    made = host.runner.persist(graph, [graph.add(_as_stripe, solved) for solved in users + items])
    return made[: len(users)], made[len(users) :]
