"""Baseline predictors (Koren 2008): mean + b_u + b_i, fitted by alternating least squares.

    b_i = sum over the item's ratings of (r - mean - b_u) / (n_i + penalty)

and then the same for each user. Each turn first chooses its side's penalty by leave-one-out
cross-validation (leave_one_out.py). Every fit keeps this baseline. It answers for unknown ids, and
the default method starts from it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bsvd_dask.blocks.sweep import Stripes, Sweeper
from bsvd_dask.engine.graph import Graph
from bsvd_dask.kernels import memory
from bsvd_dask.kernels.cpu import baseline as columns
from bsvd_dask.kernels.devices import Device
from bsvd_dask.kernels.memory import TiledBlock
from bsvd_dask.methods.hyperparameters import LearntRegularization
from bsvd_dask.methods.leave_one_out import ChosenPenalty, choose_penalty, error_sums

_MAX_ROUNDS = 15
_TOLERANCE = 1e-3  # stop once a round changes the leave-one-out error by less than this share


class Baseline(NamedTuple):
    """A fitted baseline. Each pair is for the users and for the items."""

    biases: list[np.ndarray]  # float32, in rating units and in the order of ids
    penalties: tuple[float, float]  # a bias is shrunk as if it had this many more ratings of 0
    training_error: float  # the mean squared error, in training units

    @property
    def learnt(self) -> LearntRegularization:
        """What a solver learns from this baseline."""
        return LearntRegularization(self.penalties, self.training_error)


def _zero_biases(
    slots: np.ndarray, counts: np.ndarray, axis: int, distinct_counts: list[np.ndarray]
) -> np.ndarray:
    """Return a stripe before the first sweep, with the columns of kernels/cpu/baseline.py."""
    stripe = np.zeros((len(counts), columns.N_COLUMNS))
    stripe[:, columns.COUNT] = counts
    stripe[:, columns.COUNT_RANK] = distinct_counts[axis].searchsorted(counts)
    stripe[:, columns.INFLATION] = 1
    return stripe


def _sums_to_biases(stripe: np.ndarray, axis: int, penalty: float) -> None:
    """Turn a stripe's sums of residuals into shrunk means, in place.

    It also sets 1 / (1 - leverage), which turns a residual into a leave-one-out residual.
    """
    denominators = stripe[:, columns.COUNT] + penalty
    stripe[:, columns.BIAS] = stripe[:, columns.TARGET_SUM] / denominators
    if penalty:  # without one, a lone rating has no leave-one-out residual
        stripe[:, columns.INFLATION] = denominators / (denominators - 1)


@dataclass(frozen=True)
class _SumResiduals:
    """The step of a sweep that sums one side's residuals.

    It first turns the other side's sums, which the sweep before left, into biases.
    """

    axis: int
    mean: float
    other_penalty: float | None  # None in the first sweep, when the other side has no sums

    def begin(self, device: Device, stripe: np.ndarray, axis: int) -> None:
        if axis == self.axis:
            stripe[:, columns.TARGET_SUM] = -self.mean * stripe[:, columns.COUNT]
            stripe[:, columns.LOO_SUM :] = 0
        elif self.other_penalty is not None:
            _sums_to_biases(stripe, axis, self.other_penalty)

    def run(
        self, device: Device, block: TiledBlock, users: np.ndarray, items: np.ndarray, threads: int
    ) -> int:
        own, other = (items, users) if self.axis else (users, items)
        device.add_residual_sums(block, self.axis, self.mean, own, other)
        return 0


class _AlternatingFit:
    """The baseline while it is being fitted. Its biases are in training units."""

    def __init__(self, blocks: Sweeper) -> None:
        self.blocks, self.units = blocks, blocks.layout.distribution
        histograms = [np.bincount(side.counts) for side in blocks.layout.sides]
        self.distinct_counts = [np.flatnonzero(histogram) for histogram in histograms]
        self.rows_per_count = [histogram[histogram > 0] for histogram in histograms]
        self.stripes = blocks.start(_zero_biases, self.distinct_counts)
        self.penalties: dict[int, float] = {}  # by axis, once that side has had a turn
        self.last_choice = ChosenPenalty(math.nan, math.inf, 1.0)

    def _mean_leverage(self, axis: int) -> float:
        """The share of a rating that one side's bias absorbs, on average over the ratings."""
        if axis not in self.penalties:
            return 0.0
        counts = self.distinct_counts[axis]
        degrees_of_freedom = self.rows_per_count[axis] * counts / (counts + self.penalties[axis])
        return float(degrees_of_freedom.sum()) / self.blocks.n_ratings

    def _choose_penalty(self, axis: int) -> float:
        counts, blocks = self.distinct_counts[axis], self.blocks
        sums = blocks.runner.reduce(
            error_sums, self.stripes[axis], len(counts), self.units.mean_square
        )
        weight = 1 - self._mean_leverage(1 - axis)
        self.last_choice = choose_penalty(sums, counts, blocks.n_ratings, weight)
        return self.last_choice.penalty

    def run_round(self, penalty: float | None = None) -> None:
        """Solve the items and then the users. Without a `penalty`, each side chooses its own."""
        mean = (self.units.mean - self.units.centre) / self.units.scale
        for axis in (1, 0):
            step = _SumResiduals(axis, mean, self.penalties.get(1 - axis))
            self.stripes, _ = self.blocks.sweep(step, self.stripes, stripes_on_cpu=True)
            self.penalties[axis] = self._choose_penalty(axis) if penalty is None else penalty

    def solved_stripes(self) -> Stripes:
        """Finish the users' turn, which the next sweep would otherwise have done."""
        return self.blocks.change(_sums_to_biases, self.stripes, [0], self.penalties[0])

    def result(self) -> Baseline:
        biases, runner = [], self.blocks.runner
        for side, stripes in zip(self.blocks.layout.sides, self.solved_stripes(), strict=True):
            by_slot = np.concatenate([runner.gather([s])[0][:, columns.BIAS] for s in stripes])
            biases.append(side.in_id_order((by_slot * self.units.scale).astype(np.float32)))
        error = self.last_choice.training_error * self.units.mean_square
        return Baseline(biases, (self.penalties[0], self.penalties[1]), error)


def fit_baseline(blocks: Sweeper) -> Baseline:
    """Fit the baseline and its two penalties."""
    fit = _AlternatingFit(blocks)
    for _ in range(_MAX_ROUNDS):
        error_before = fit.last_choice.leave_one_out_error
        fit.run_round()
        error = fit.last_choice.leave_one_out_error
        if abs(error - error_before) <= _TOLERANCE * error:
            break
    return fit.result()


def fit_fixed_baseline(blocks: Sweeper, penalty: float, rounds: int) -> Baseline:
    """Fit the baseline with a given penalty. Its training error is not measured."""
    fit = _AlternatingFit(blocks)
    for _ in range(rounds):
        fit.run_round(penalty)
    return fit.result()


def _as_training_stripe(solved: np.ndarray) -> np.ndarray:
    stripe = memory.new_stripe(len(solved), 0)
    scalars = memory.scalars(stripe)
    scalars[:, memory.BIAS] = solved[:, columns.BIAS]
    scalars[:, memory.COUNT] = solved[:, columns.COUNT]
    return stripe


def fit_mean_residuals(blocks: Sweeper) -> Stripes:
    """Return stripes with no factors, whose biases are one round with no penalty.

    That is each item's mean less the global mean, and then each user's mean residual.
    """
    fit = _AlternatingFit(blocks)
    fit.run_round(penalty=0)
    graph, (users, items) = Graph(), fit.solved_stripes()
    tasks = [graph.add(_as_training_stripe, solved) for solved in users + items]
    return blocks.persist_stripes(graph, tasks)
