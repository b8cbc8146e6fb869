"""Baseline predictors (Koren 2008): mean + b_u + b_i, fitted by alternating least squares.

    b_i = sum over the item's ratings of (r - mean - b_u) / (n_i + penalty)

and then the same for each user. Each turn first chooses its side's penalty by leave-one-out
cross-validation (leave_one_out.py). Every fit keeps this baseline. It answers for unknown ids, and
the default method starts from it.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from bsvd_dask.blocks.slots import Rows
from bsvd_dask.blocks.sweep import Stripes, Sweeper
from bsvd_dask.engine.runner import add_up
from bsvd_dask.factors.methods.hyperparameters import LearntRegularization
from bsvd_dask.factors.methods.leave_one_out import ChosenPenalty, choose_penalty, error_sums
from bsvd_dask.kernels import memory
from bsvd_dask.kernels.dispatch import add_residual_sums
from bsvd_dask.kernels.memory import BaselineColumn as Column
from bsvd_dask.kernels.memory import TiledBlock
from bsvd_dask.kernels.threads import in_slices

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


def _zero_biases(rows: Rows, axis: int, count_ranks: list[np.ndarray]) -> np.ndarray:
    """Return a stripe before the first sweep. `count_ranks[axis]` has the rank of each count."""

    def fill(table: np.ndarray, counts: np.ndarray) -> None:
        table.fill(0)
        table[:, Column.COUNT] = counts
        table[:, Column.COUNT_RANK] = count_ranks[axis][counts]
        table[:, Column.INFLATION] = 1

    stripe = memory.aligned_empty((len(rows.counts), len(Column)), np.float64, like=rows.counts)
    in_slices(fill, stripe, rows.counts)
    return stripe


def _sums_to_biases(table: np.ndarray, penalty: float) -> None:
    """Turn some rows' sums of residuals into shrunk means, in place.

    It also sets 1 / (1 - leverage), which turns a residual into a leave-one-out residual.
    """
    denominators = table[:, Column.COUNT] + penalty
    table[:, Column.BIAS] = table[:, Column.TARGET_SUM] / denominators
    if penalty:  # without one, a lone rating has no leave-one-out residual
        table[:, Column.INFLATION] = denominators / (denominators - 1)


@dataclass(frozen=True)
class _SumResiduals:
    """The step of a sweep that sums one side's residuals.

    It first turns the other side's sums, which the sweep before left, into biases.
    """

    axis: int
    mean: float
    other_penalty: float | None  # None in the first sweep, when the other side has no sums

    def _clear_sums(self, table: np.ndarray) -> None:
        table[:, Column.TARGET_SUM] = -self.mean * table[:, Column.COUNT]
        for column in Column.LOO_SUM, Column.LOO_SQUARES, Column.ERROR_SQUARES:
            table[:, column] = 0

    def begin(self, stripe: np.ndarray, axis: int) -> None:
        if axis == self.axis:
            in_slices(self._clear_sums, stripe)
        elif self.other_penalty is not None:
            in_slices(partial(_sums_to_biases, penalty=self.other_penalty), stripe)

    def run(self, block: TiledBlock, users: np.ndarray, items: np.ndarray) -> int:
        own, other = (items, users) if self.axis else (users, items)
        add_residual_sums(block, self.axis, self.mean, own, other)
        return 0


def _biases(stripe: np.ndarray, axis: int, penalties: dict[int, float], scale: float) -> np.ndarray:
    """Return a stripe's float32 biases after the last sweep, multiplied by `scale`."""

    def fill(out: np.ndarray, table: np.ndarray) -> None:
        solved = table[:, Column.TARGET_SUM] / (table[:, Column.COUNT] + penalties[axis])
        out[...] = solved * scale

    biases = np.empty(len(stripe), np.float32, like=stripe)
    in_slices(fill, biases, stripe)
    return biases


class _AlternatingFit:
    """The baseline while it is being fitted. Its biases are in training units."""

    def __init__(self, blocks: Sweeper) -> None:
        self.blocks, self.units = blocks, blocks.layout.distribution
        histograms = [np.bincount(side.counts) for side in blocks.layout.sides]
        self.distinct_counts = [np.flatnonzero(histogram) for histogram in histograms]
        self.rows_per_count = [histogram[histogram > 0] for histogram in histograms]
        (ranks,) = blocks.runner.send([[(h > 0).cumsum(dtype=np.int32) - 1 for h in histograms]])
        self.stripes = blocks.map(_zero_biases, blocks.rows, ranks)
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
        graph, arguments = blocks.graph(), (len(counts), self.units.mean_square)
        tasks = blocks.each(graph, error_sums, [self.stripes[axis]], *arguments)
        (sums,) = blocks.runner.compute(graph, [graph.merge(add_up, tasks)])
        weight = 1 - self._mean_leverage(1 - axis)
        self.last_choice = choose_penalty(sums, counts, blocks.n_ratings, weight)
        return self.last_choice.penalty

    def run_round(self, penalty: float | None = None) -> None:
        """Solve the items and then the users. Without a `penalty`, each side chooses its own."""
        mean = (self.units.mean - self.units.centre) / self.units.scale
        for axis in (1, 0):
            step = _SumResiduals(axis, mean, self.penalties.get(1 - axis))
            self.stripes, _ = self.blocks.sweep(step, self.stripes)
            self.penalties[axis] = self._choose_penalty(axis) if penalty is None else penalty

    def biases(self, scale: float) -> Stripes:
        """Return the biases of each stripe, in training units times `scale`."""
        return self.blocks.map(_biases, self.stripes, self.penalties, scale)

    def result(self) -> Baseline:
        by_stripe = self.biases(self.units.scale)
        biases = [self.blocks.in_id_order(axis, by_stripe[axis]) for axis in range(2)]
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


def _as_training_stripe(biases: np.ndarray, rows: Rows) -> np.ndarray:
    stripe = memory.new_stripe(len(biases), 0, like=biases)
    scalars = memory.scalars(stripe)
    scalars[:, memory.BIAS] = biases
    scalars[:, memory.COUNT] = rows.counts
    return stripe


def fit_mean_residuals(blocks: Sweeper) -> Stripes:
    """Return stripes with no factors, whose biases are one round with no penalty.

    That is each item's mean less the global mean, and then each user's mean residual.
    """
    fit = _AlternatingFit(blocks)
    fit.run_round(penalty=0)
    graph, tasks = blocks.graph(), []
    for side in zip(fit.biases(1.0), blocks.rows, strict=True):
        tasks += blocks.each(graph, _as_training_stripe, side)
    return blocks.persist_stripes(graph, tasks)
