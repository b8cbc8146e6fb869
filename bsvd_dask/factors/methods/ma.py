"""The methods of Ma 2008, "A Guide to Singular Value Decomposition for Collaborative Filtering".

For ratings from a to b, its factor models predict `a + clip(p_u . q_i, 0, b - a)`. They use the
paper's settings, and stop on held-out ratings.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from bsvd_dask.blocks.sweep import Stripes, Sweeper
from bsvd_dask.data.distribution import RatingDistribution
from bsvd_dask.factors.methods.baseline import fit_mean_residuals
from bsvd_dask.factors.methods.hyperparameters import Hyperparameters, PerGroup
from bsvd_dask.factors.methods.prior_weights import saved_prior_weights
from bsvd_dask.factors.methods.sgd import RawSGD
from bsvd_dask.factors.methods.solver import EpochResult, Solver
from bsvd_dask.factors.row_values import RidgePenalty
from bsvd_dask.factors.side import FactorSide
from bsvd_dask.kernels import memory
from bsvd_dask.kernels.dispatch import add, apply_gradient, divide, subtract
from bsvd_dask.kernels.memory import ClipBounds, RowField, RowLayout, StepSettings
from bsvd_dask.kernels.threads import in_slices, parallel_copy

_USELESS_ERROR = 2  # as a multiple of the mean squared error of predicting the mean


def _defaults(learning_rate: float, regularization: float) -> Hyperparameters:
    return Hyperparameters(10, PerGroup.all(learning_rate), PerGroup.all(regularization))


class Averages(Solver):
    """The paper's AVGB baseline: the item's mean rating plus the user's mean residual."""

    name = "avgb"
    runs_on_gpu = True
    defaults = Hyperparameters(0, PerGroup.all(0), PerGroup.all(0), n_epochs=1)

    @classmethod
    def configure(cls, parameters: Mapping[str, object]) -> Self:
        """There are no factors and there is one pass, whatever the parameters say."""
        return cls(replace(super().configure(parameters).settings, n_factors=0, n_epochs=1))

    def training_units(self, distribution: RatingDistribution) -> RatingDistribution:
        return distribution.raw(0.0)

    def run_epoch(
        self, blocks: Sweeper, stripes: Stripes, epoch: int, last_error: float
    ) -> EpochResult:
        stripes = fit_mean_residuals(blocks)
        shift = self.fit_shift(blocks, stripes)
        error = self.scorer(blocks).mean_squared_error(stripes, shift)
        return EpochResult(stripes, error)

    def fit_shift(self, blocks: Sweeper, stripes: Stripes) -> float:
        return blocks.layout.distribution.mean

    def ridge_penalty(
        self, side: FactorSide, axis: int, scale: float, error: float
    ) -> RidgePenalty:
        return RidgePenalty(bias_per_row=0)


class SVD(RawSGD):
    """Algorithm 3: one regularized SGD update for each rating, and no biases."""

    name = "svd"
    defaults = _defaults(learning_rate=0.003, regularization=0.05)
    early_stopping = RawSGD.early_stopping._replace(holds_out=True)
    bias_rate_share = 0
    min_factors = 1

    def training_units(self, distribution: RatingDistribution) -> RatingDistribution:
        lowest_rating, _ = distribution.extremes
        return distribution.raw(lowest_rating)

    def clip_bounds(self, units: RatingDistribution) -> ClipBounds:
        lowest, highest = units.bounds
        return ClipBounds(math.inf, min_product=0.0, max_product=highest - lowest)

    def check_result(
        self, blocks: Sweeper, stripes: Stripes, shift: float, epoch: int, error: float
    ) -> None:
        """Raise `DivergenceError` if the model is far worse than predicting the mean.

        Clipping p . q bounds the error, so the epoch loop cannot see divergence. The error is
        measured again, because the epoch measured its own before any batch step.
        """
        final_error = self.scorer(blocks).mean_squared_error(stripes, shift)
        if max(final_error, error) > _USELESS_ERROR * blocks.layout.distribution.mean_square:
            raise self.divergence_error(epoch)


class UnregularizedSVD(SVD):
    """Algorithm 3 with no regularization."""

    name = "svdnr"
    defaults = _defaults(learning_rate=0.003, regularization=0)


class UserwiseSVD(SVD):
    """Algorithm 2: items take a step for each rating, and a user one step for all of theirs.

    During the sweep, a side that has a `GRADIENT` field only sums its gradient there.
    """

    name = "svduser"
    defaults = _defaults(learning_rate=0.001, regularization=0.05)

    @property
    def row_layout(self) -> RowLayout:
        return super().row_layout._replace(users=RowField.GRADIENT)

    @property
    def _batch_axes(self) -> list[int]:
        return [axis for axis in range(2) if self.row_layout.extra_fields(axis)]

    def step_settings(self, axis: int, epoch: int, last_error: float) -> StepSettings:
        steps = super().step_settings(axis, epoch, last_error)
        return steps._replace(learning_rate=0) if axis in self._batch_axes else steps

    def _take_batch_step(self, stripe: np.ndarray, axis: int) -> None:
        rate, momentum = self.settings.learning_rate.factors(axis), self.settings.momentum or 0
        settings, width = (rate, *self.factor_penalty(axis), momentum), self.row_layout.width
        in_slices(lambda rows: apply_gradient(rows, width, settings), stripe[:-1])

    def after_sweep(self, blocks: Sweeper, stripes: Stripes) -> Stripes:
        return blocks.change(self._take_batch_step, stripes, self._batch_axes)


class BatchSVD(UserwiseSVD):
    """Algorithm 4: full-batch gradient descent with momentum. Without momentum, Algorithm 1."""

    name = "svdbatch"
    defaults = replace(_defaults(learning_rate=0.0002, regularization=0), momentum=0.9)

    @property
    def row_layout(self) -> RowLayout:
        return super().row_layout._replace(items=RowField.GRADIENT)

    def factor_penalty(self, axis: int) -> tuple[float, float]:
        return self.settings.regularization.factors(axis), 0


def _counts(stripe: np.ndarray) -> np.ndarray:
    return memory.scalars(stripe)[:, memory.COUNT, None]


class ConstrainedSVD(SVD):
    """The paper's compound SVD: biases, and constrained PMF (Salakhutdinov and Mnih 2008).

    A user's factors are p_u = y_u + z_u, where the prior mean z_u is the mean of the weights w_i of
    the items that they rated. Only y_u is penalised. z stays fixed during the sweep. After it::

        w_i += (sum of y_u over the raters of i - w_i) / (n_i + 1)

    and z is recomputed, while p stays as it is.
    """

    name = "csvd"
    bias_rate_share = 1
    min_factors = 0

    @property
    def row_layout(self) -> RowLayout:
        return super().row_layout._replace(users=RowField.PRIOR_MEAN, items=RowField.PRIOR_WEIGHTS)

    def _user_offsets(self, users: np.ndarray) -> np.ndarray:
        """y = p - z for a stripe of users."""
        factors, means = (
            self.row_layout.view(users, 0, f) for f in (RowField.NONE, RowField.PRIOR_MEAN)
        )
        offsets = memory.aligned_empty(factors.shape, np.float32, like=users)
        with np.errstate(all="ignore"):  # divergence is reported by the epoch loop
            in_slices(subtract, factors, means, offsets)
        return offsets

    def _update_weights(self, items: np.ndarray, offset_sums: np.ndarray) -> None:
        def update(weights: np.ndarray, sums: np.ndarray, counts: np.ndarray) -> None:
            add(weights, divide(subtract(sums, weights), counts + 1), out=weights)

        weights = self.row_layout.view(items, 1, RowField.PRIOR_WEIGHTS)
        in_slices(update, weights, offset_sums, _counts(items))

    def _weights(self, items: np.ndarray) -> np.ndarray:
        return parallel_copy(self.row_layout.view(items, 1, RowField.PRIOR_WEIGHTS))

    def _set_prior_means(self, users: np.ndarray, weight_sums: np.ndarray) -> None:
        means = self.row_layout.view(users, 0, RowField.PRIOR_MEAN)
        in_slices(divide, weight_sums, _counts(users), means)

    def after_sweep(self, blocks: Sweeper, stripes: Stripes) -> Stripes:
        graph, (users, items) = blocks.graph(), stripes
        each = partial(blocks.each, graph)
        offset_sums = blocks.product(graph, 1, each(self._user_offsets, [users]))
        items = each(blocks.changing(self._update_weights), [items, offset_sums])
        weight_sums = blocks.product(graph, 0, each(self._weights, [items]))
        users = each(blocks.changing(self._set_prior_means), [users, weight_sums])
        return blocks.persist_stripes(graph, users + items)

    def saved_arrays(self, stripe: np.ndarray, axis: int, scale: float) -> dict[str, np.ndarray]:
        if axis == 0:
            return {}
        return saved_prior_weights(stripe, axis, self.row_layout, self.settings.n_factors, scale)
