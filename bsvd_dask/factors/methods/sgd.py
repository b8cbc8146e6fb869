"""Matrix factorization by distributed stochastic gradient descent (DSGD; Gemulla and others 2011).

An epoch is one sweep of the SGD kernel (kernels/cpu/sgd.py) over the blocks. Every method that uses
it differs only in its starting values, its step sizes, and what it does after the sweep.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

import numpy as np

from bsvd_dask.blocks.probe import only_probe, without_probe
from bsvd_dask.blocks.sweep import Stripes, Sweeper
from bsvd_dask.data.distribution import RatingDistribution
from bsvd_dask.factors.methods.hyperparameters import EarlyStopping
from bsvd_dask.factors.methods.solver import EpochResult, Solver
from bsvd_dask.factors.row_values import RidgePenalty
from bsvd_dask.factors.side import FactorSide
from bsvd_dask.kernels.dispatch import add_noise, set_steps, sgd_block
from bsvd_dask.kernels.fixed_point import FIXED_POINT_ONE
from bsvd_dask.kernels.hashing import Stream
from bsvd_dask.kernels.memory import ClipBounds, RowLayout, StepSettings, TiledBlock
from bsvd_dask.kernels.threads import in_slices

_INITIAL_NOISE = 0.01
_MIN_FOLD_IN_PENALTY = 2  # the papers' own penalties would let one rating set a new row freely


class Subset(Enum):
    """Which of the training ratings a pass learns from. blocks/probe.py defines the probe."""

    ALL = auto()
    ALL_BUT_PROBE = auto()
    PROBE = auto()

    def of(self, block: TiledBlock) -> TiledBlock | None:
        """Return a view of these ratings of `block`, or None if it has none."""
        if self is Subset.ALL:
            return block
        return only_probe(block) if self is Subset.PROBE else without_probe(block)

    def size(self, blocks: Sweeper) -> int:
        """Return the number of these ratings."""
        n_all, n_probe = blocks.n_ratings, blocks.n_probe_ratings
        if self is Subset.ALL:
            return n_all
        return n_probe if self is Subset.PROBE else n_all - n_probe


@dataclass(frozen=True)
class _SGDPass:
    """The step of a sweep that makes one SGD update for each rating."""

    row_layout: RowLayout
    steps: tuple[StepSettings, StepSettings]  # for the users and for the items
    clip_bounds: ClipBounds
    subset: Subset

    def begin(self, stripe: np.ndarray, axis: int) -> None:
        in_slices(lambda rows: set_steps(rows, self.steps[axis]), stripe[:-1])

    def run(self, block: TiledBlock, users: np.ndarray, items: np.ndarray) -> int:
        ratings = self.subset.of(block)
        if ratings is None:
            return 0
        return sgd_block(ratings, users, items, self.row_layout, self.clip_bounds)


class SGD(Solver):
    """The base of every method whose epoch is one SGD pass over the ratings."""

    runs_on_gpu: ClassVar[bool] = True
    bias_rate_share: ClassVar[float] = 1  # of the bias's learning rate; 0 for no biases

    def step_settings(self, axis: int, epoch: int, last_error: float) -> StepSettings:
        """Return one side's learning rates and penalties for an epoch. This is plain SGD."""
        settings, share = self.settings, self.settings.rate_share(epoch)
        return StepSettings(
            learning_rate=settings.learning_rate.factors(axis) * share,
            bias_learning_rate=settings.learning_rate.bias(axis) * share * self.bias_rate_share,
            regularization=settings.regularization.factors(axis),
            bias_regularization=settings.regularization.bias(axis),
            bias_floor=1,
            prior_count=0,
            damping_count=math.inf,
        )

    def after_sweep(self, blocks: Sweeper, stripes: Stripes) -> Stripes:
        """Do any work that ends an epoch, and return the stripes."""
        return stripes

    def sgd_pass(
        self,
        blocks: Sweeper,
        stripes: Stripes,
        steps: tuple[StepSettings, StepSettings],
        subset: Subset,
    ) -> EpochResult:
        """Make one SGD update for each rating in `subset`, with the users' and items' `steps`."""
        clip_bounds = self.clip_bounds(blocks.layout.distribution)
        stripes, squared_errors = blocks.sweep(
            _SGDPass(self.row_layout, steps, clip_bounds, subset), stripes
        )
        n_ratings = max(subset.size(blocks), 1)
        return EpochResult(stripes, squared_errors / (n_ratings * FIXED_POINT_ONE))

    def run_epoch(
        self, blocks: Sweeper, stripes: Stripes, epoch: int, last_error: float
    ) -> EpochResult:
        steps = self.step_settings(0, epoch, last_error), self.step_settings(1, epoch, last_error)
        subset = Subset.ALL_BUT_PROBE if epoch <= self.probe_epochs else Subset.ALL
        result = self.sgd_pass(blocks, stripes, steps, subset)
        return result._replace(stripes=self.after_sweep(blocks, result.stripes))


class RawSGD(SGD):
    """SGD as the two source papers use it: on raw ratings, at a constant learning rate.

    No global mean is subtracted, so the factors carry it. They start where every p . q equals the
    mean rating (Ma 2008).
    """

    # From that start the validation error creeps up for a while before the factors separate, so a
    # small rise is no reason to stop.
    early_stopping = EarlyStopping(patience=10, min_rise=0.005)
    centred = False
    safe_alternative = 'method="biased", which needs no tuning'

    def training_units(self, distribution: RatingDistribution) -> RatingDistribution:
        return distribution.raw(0.0)

    def initialise_factors(
        self, rows: np.ndarray, slots: np.ndarray, axis: int, units: RatingDistribution, seed: int
    ) -> None:
        if k := self.settings.n_factors:
            mean = units.mean - units.centre
            # If the mean is negative, the items take the sign.
            rows[:, :k] = np.float32(math.copysign(math.sqrt(abs(mean) / k), mean if axis else 1))
            add_noise(rows, k, slots, _INITIAL_NOISE, seed, Stream.FACTORS + axis)

    def factor_penalty(self, axis: int) -> tuple[float, float]:
        """Split a side's regularization into a part paid once per row and one paid per rating."""
        return 0, self.settings.regularization.factors(axis)

    def ridge_penalty(
        self, side: FactorSide, axis: int, scale: float, error: float
    ) -> RidgePenalty:
        per_row, per_rating = self.factor_penalty(axis)
        return RidgePenalty(
            per_row=_MIN_FOLD_IN_PENALTY + per_row / scale,
            per_rating=per_rating / scale,
            bias_per_row=_MIN_FOLD_IN_PENALTY,
            bias_per_rating=self.settings.regularization.bias(axis),
            has_bias=self.bias_rate_share > 0,
            # Zero factors would predict a rating of 0, so new rows shrink towards the average row.
            prior_mean=(side.factors.mean(axis=0, dtype=np.float64) / scale**0.5).tolist(),
        )
