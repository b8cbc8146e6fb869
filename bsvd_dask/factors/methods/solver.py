"""`Solver`: all that the rest of the package asks of a training method.

The epoch loop, fold-in, update and the model file call these members, and never test which method
they have. docs/adding-a-method.md walks through an example.
"""

import copy
import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Protocol, Self

import numpy as np

from bsvd_dask.blocks import scoring
from bsvd_dask.blocks.slots import Rows
from bsvd_dask.blocks.sweep import Stripes, Sweeper
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.distribution import RatingDistribution
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.errors import DivergenceError
from bsvd_dask.factors.methods.baseline import Baseline
from bsvd_dask.factors.methods.hyperparameters import (
    EarlyStopping,
    Hyperparameters,
    LearntRegularization,
)
from bsvd_dask.factors.methods.ridge import RidgeRegression
from bsvd_dask.factors.part import Factors
from bsvd_dask.factors.row_values import RatingScale, RidgePenalty, RowValues
from bsvd_dask.factors.side import FactorSide
from bsvd_dask.factors.time_bias import TimeBias
from bsvd_dask.kernels import memory
from bsvd_dask.kernels.dispatch import divide
from bsvd_dask.kernels.memory import ClipBounds, RowLayout
from bsvd_dask.kernels.threads import in_slices


class EpochResult(NamedTuple):
    """What one epoch leaves."""

    stripes: Stripes
    mean_squared_error: float  # on the training ratings, in training units
    learnt: LearntRegularization | None = None  # if set, the solver's `learnt` from now on


class RowSolver(Protocol):
    """Fits some users with the items held fixed, or the reverse. It is sent to workers."""

    def solve(self, ratings: CSR, start: RowValues, staleness: np.ndarray) -> RowValues:
        """Return new values for the rows of `ratings`, which holds all that they have.

        An iterative solver can begin at `start`, the rows' present values. A row's `staleness` says
        how much work it deserves: from 0 if its ratings have hardly changed, to 1 for a new row.
        """


class Solver(Protocol):
    """A training method with its hyperparameters.

    Subclass it, set `name` and `defaults`, write `run_epoch`, and pass the class to `register`.
    Every other member has a default. A solver is pickled to workers, and keeps no state of its own
    between epochs: all that changes lies in the stripes or in `EpochResult.learnt`, so that a
    checkpoint holds it.
    """

    name: ClassVar[str]  # the value of `BlockSVD`'s `method`
    defaults: ClassVar[Hyperparameters]
    early_stopping: ClassVar[EarlyStopping] = EarlyStopping()
    min_factors: ClassVar[int] = 0
    centred: ClassVar[bool] = True  # see `Factors.centred`
    needs_times: ClassVar[bool] = False  # whether the blocks must carry the ratings' times
    runs_on_gpu: ClassVar[bool] = False  # whether its tasks also work on CuPy's arrays

    settings: Hyperparameters
    learnt: LearntRegularization  # the fit sets it, from the baseline and then from the epochs

    def __init__(self, settings: Hyperparameters) -> None:
        self.settings, self.learnt = settings, LearntRegularization()

    def with_learnt(self, learnt: LearntRegularization) -> Self:
        """Return a copy of this solver that has another `learnt`."""
        changed = copy.copy(self)
        changed.learnt = learnt
        return changed

    @classmethod
    def configure(cls, parameters: Mapping[str, object]) -> Self:
        """Make the solver from `BlockSVD`'s parameters. One that is None takes its default."""
        return cls(cls.defaults.overridden(parameters, cls.min_factors))

    # Before the first epoch

    def training_units(self, distribution: RatingDistribution) -> RatingDistribution:
        """Choose the units of the blocks, which hold `(rating - centre) / scale`."""
        return distribution

    def fit_time_bias(
        self, ratings: UserMatrix, unit: float, rating_scale: RatingScale
    ) -> TimeBias | None:
        """Fit time-dependent biases, if the method has any. The epochs fit the residuals.

        `unit` is `TimeBinning.unit`.
        """
        return None

    @property
    def row_layout(self) -> RowLayout:
        """What each row of a stripe holds beside its factors and its bias."""
        return RowLayout(memory.padded_width(self.settings.n_factors))

    def initialise_factors(
        self, rows: np.ndarray, slots: np.ndarray, axis: int, units: RatingDistribution, seed: int
    ) -> None:
        """Give some `rows` of a stripe of users (axis 0) or items their first factors, in place.

        They begin as zeros, and by default stay so. Any randomness must depend on a row's slot and
        the seed alone, so that every grid starts from the same values.
        """
        return None

    def warm_start_count(self, axis: int, baseline: Baseline) -> float:
        """Rows with fewer ratings than this start from the baseline's bias, and others from 0."""
        return 0

    def _initial_stripe(
        self,
        rows: Rows,
        axis: int,
        biases: np.ndarray | None,
        warm_start_count: float,
        units: RatingDistribution,
        seed: int,
    ) -> np.ndarray:
        def fill(out: np.ndarray, codes: np.ndarray, slots: np.ndarray, counts: np.ndarray) -> None:
            out.fill(0)
            scalars = out[:, -memory.LANES :]
            scalars[:, memory.COUNT] = counts
            if biases is not None:
                warm = divide(biases[codes], np.float32(units.scale))
                scalars[:, memory.BIAS] = np.where(counts < warm_start_count, warm, np.float32(0))
            self.initialise_factors(out, slots, axis, units, seed)

        shape = len(rows.codes) + 1, self.row_layout.floats(axis) + memory.LANES
        stripe = memory.aligned_empty(shape, np.float32, like=rows.codes)
        stripe[-1] = 0
        in_slices(fill, stripe[:-1], *rows)
        return stripe

    def initial_stripes(self, blocks: Sweeper, baseline: Baseline, seed: int) -> Stripes:
        """Return the stripes before the first epoch."""
        graph, units, tasks = blocks.graph(), blocks.layout.distribution, []
        for axis in range(2):
            count = self.warm_start_count(axis, baseline)
            biases = blocks.runner.send([baseline.biases[axis]])[0] if count else None
            arguments = axis, biases, count, units, seed
            tasks += blocks.each(graph, self._initial_stripe, [blocks.rows[axis]], *arguments)
        return blocks.persist_stripes(graph, tasks)

    def unknown_items_are_rare(self, item_counts: np.ndarray) -> bool:
        """Whether an unknown item should get a user's own bias, instead of the baseline's."""
        return False

    @property
    def probe_epochs(self) -> int:
        """How many of the first epochs skip the probe (blocks/probe.py). With 0, there is none."""
        return 0

    # The epochs

    @abstractmethod
    def run_epoch(
        self, blocks: Sweeper, stripes: Stripes, epoch: int, last_error: float
    ) -> EpochResult:
        """Train for one epoch, counted from 1. On local threads, `stripes` may change in place.

        `last_error` is the previous epoch's mean squared error, or 1 before the first.
        """

    def clip_bounds(self, units: RatingDistribution) -> ClipBounds:
        """The bounds on the error in an update, and on p . q in any prediction."""
        return ClipBounds(math.inf)

    def fit_shift(self, blocks: Sweeper, stripes: Stripes) -> float:
        """Return the constant, in training units, that predictions add to the biases and p . q."""
        return scoring.fit_shift(self.scorer(blocks), stripes)

    def scorer(self, blocks: Sweeper) -> scoring.Scorer:
        """Return what measures this method's predictions of the ratings in `blocks`."""
        return scoring.Scorer(blocks, self.row_layout, self.clip_bounds(blocks.layout.distribution))

    def divergence_error(self, epoch: int | None = None) -> DivergenceError:
        """Return the error to raise for a fit whose loss grew without bound."""
        rate = max(self.settings.learning_rate)
        when = f" in epoch {epoch}" if epoch else ""
        return DivergenceError(
            f"Training diverged{when} with learning_rate={rate:g}. "
            f"Try learning_rate={min(rate / 10, 0.05):g}, or {self.safe_alternative}."
        )

    safe_alternative: ClassVar[str] = "leave it unset"  # ends the advice in `divergence_error`

    # After the last epoch

    def check_result(
        self, blocks: Sweeper, stripes: Stripes, shift: float, epoch: int, error: float
    ) -> None:
        """Raise if the kept `epoch`, whose mean squared error was `error`, is no usable model."""
        return None

    def saved_arrays(self, stripe: np.ndarray, axis: int, scale: float) -> dict[str, np.ndarray]:
        """Return what the model must keep of a stripe beside its factors and biases.

        Each array has a row for each real row of the stripe. They become the side's
        `solver_arrays`, and their names go into the model file. `scale` is the rating units in one
        training unit.
        """
        return {}

    def ridge_penalty(
        self, side: FactorSide, axis: int, scale: float, error: float
    ) -> RidgePenalty:
        """Return the penalty with which the default `row_solver` should fit rows of this `side`.

        `scale` is the ratings' standard deviation, and `error` the kept epoch's mean squared error.
        """
        return RidgePenalty()

    # Fold-in and update

    def row_solver(
        self, fitted: Factors, axis: int, others: np.ndarray | slice, *, folding_in: bool
    ) -> RowSolver:
        """Return what fits rows of the side `axis` of a fitted model.

        In the ratings that it is given, column j stands for the other side's row `others[j]`.
        With `folding_in` the rows are new, and the other side has not seen their ratings.
        """
        return RidgeRegression.of(fitted, axis, others, folding_in=folding_in)
