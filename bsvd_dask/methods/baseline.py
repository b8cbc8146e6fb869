"""Baseline predictors (Koren 2008): mean + b_u + b_i, fitted by alternating least squares.

    b_i = sum over the item's ratings of (r - mean - b_u) / (n_i + penalty)

and then the same for each user. Every fit keeps this baseline, and is compared with it.
"""

from dataclasses import dataclass

import numpy as np

from bsvd_dask.blocks.sweep import Stripes, Sweeper
from bsvd_dask.engine.graph import Graph
from bsvd_dask.kernels import memory
from bsvd_dask.kernels.devices import Device
from bsvd_dask.kernels.memory import TiledBlock
from bsvd_dask.kernels.spmm import add_residuals
from bsvd_dask.model.model import BASELINE_PENALTY

# The stripes here have two float64 columns. The first holds a sum of residuals until it is divided
# into a bias.
_BIAS, _COUNT = 0, 1


def _zero_biases(slots: np.ndarray, counts: np.ndarray, axis: int) -> np.ndarray:
    return np.stack([np.zeros(len(counts)), counts], axis=1)


def _sums_to_biases(stripe: np.ndarray, axis: int, penalty: float) -> None:
    stripe[:, _BIAS] /= stripe[:, _COUNT] + penalty


@dataclass(frozen=True)
class _SumResiduals:
    """The step of a sweep that sums one side's residuals.

    It first turns the other side's sums, which the sweep before left, into biases.
    """

    axis: int
    mean: float
    penalty: float

    def begin(self, device: Device, stripe: np.ndarray, axis: int) -> None:
        if axis == self.axis:
            stripe[:, _BIAS] = -self.mean * stripe[:, _COUNT]
        else:
            _sums_to_biases(stripe, axis, self.penalty)

    def run(
        self, device: Device, block: TiledBlock, users: np.ndarray, items: np.ndarray, threads: int
    ) -> int:
        own, other = (items, users) if self.axis else (users, items)
        add_residuals(block, self.axis, own, other)
        return 0


def _alternate(blocks: Sweeper, rounds: int, penalty: float) -> Stripes:
    """Solve the items and then the users, `rounds` times. The biases are in training units."""
    units = blocks.layout.distribution
    mean, stripes = (units.mean - units.centre) / units.scale, blocks.start(_zero_biases)
    for axis in (1, 0) * rounds:
        stripes, _ = blocks.sweep(_SumResiduals(axis, mean, penalty), stripes)
    return blocks.change(_sums_to_biases, stripes, [0], penalty)


def fit_baseline(blocks: Sweeper) -> list[np.ndarray]:
    """Return the users' and the items' biases, in rating units and in the order of their ids."""
    biases, scale = [], blocks.layout.distribution.scale
    for side, stripes in zip(
        blocks.layout.sides, _alternate(blocks, 2, BASELINE_PENALTY), strict=True
    ):
        by_slot = np.concatenate(blocks.runner.gather(stripes))[:, _BIAS] * scale
        biases.append(side.in_id_order(by_slot.astype(np.float32)))
    return biases


def _as_training_stripe(solved: np.ndarray) -> np.ndarray:
    stripe = memory.new_stripe(len(solved), 0)
    memory.scalars(stripe)[:, [memory.BIAS, memory.COUNT]] = solved
    return stripe


def fit_mean_residuals(blocks: Sweeper) -> Stripes:
    """Return stripes with no factors, whose biases are one round with no penalty.

    That is each item's mean less the global mean, and then each user's mean residual.
    """
    graph, (users, items) = Graph(), _alternate(blocks, 1, 0)
    tasks = [graph.add(_as_training_stripe, solved) for solved in users + items]
    return blocks.persist_stripes(graph, tasks)
