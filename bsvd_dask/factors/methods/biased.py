"""The default method: biased matrix factorization by SGD (Koren, Bell and Volinsky 2009).

These choices make one set of defaults suit any rating scale, density and level of noise:

- Ratings are standardised, with outliers winsorised, and each error is clipped.
- The learning rate falls exponentially, and rows with many ratings take shorter steps.
- Rows with few ratings are regularized harder, as under a Gaussian prior.
- Regularization shrinks with the training error, so that nearly noiseless data can be fitted.
- The biases take the baseline's cross-validated penalties (baseline.py).
- The first epochs skip a sample of the ratings (blocks/probe.py). It then shows how far p . q can
  be trusted (calibration.py), and the factors and their regularization are rescaled to match.

The caller's `regularization` replaces what would be learnt for the groups that it names.
"""

import math
from typing import ClassVar

import numpy as np

from bsvd_dask.blocks.sweep import Stripes, Sweeper
from bsvd_dask.data.distribution import RatingDistribution
from bsvd_dask.factors.methods.baseline import Baseline
from bsvd_dask.factors.methods.calibration import calibration_slope
from bsvd_dask.factors.methods.hyperparameters import MAX_SCHEDULED_RATE, Hyperparameters, PerGroup
from bsvd_dask.factors.methods.sgd import SGD, Subset
from bsvd_dask.factors.methods.solver import EpochResult
from bsvd_dask.factors.row_values import RidgePenalty
from bsvd_dask.factors.side import FactorSide
from bsvd_dask.kernels import memory
from bsvd_dask.kernels.dispatch import add_noise, multiply
from bsvd_dask.kernels.hashing import Stream
from bsvd_dask.kernels.memory import ClipBounds, StepSettings
from bsvd_dask.kernels.threads import in_slices

_MAX_ERROR = 4  # in standard deviations
_NOISY_ERROR = 0.3  # the mean squared error from which data gets the full regularization
_MIN_PENALTY = 0.01  # keeps a new row's regression well posed
_MAX_CATCH_UP_RATE = 0.15  # the highest learning rate of the pass over the probe
_WARM_START_COUNT = 16  # rows with fewer ratings start from the baseline's bias
_LONG_TAIL_SHARE = 0.01  # of all ratings; see `unknown_items_are_rare`
# In four epochs or fewer, small initial factors cannot grow enough. Such a fit starts from longer
# vectors, and multiplies its damping count by `_FEW_EPOCHS_DAMPING`.
_FEW_EPOCHS_NORMS = {1: 0.3, 2: 0.3, 3: 0.3, 4: 0.15}  # `initial_norm` by the number of epochs
_FEW_EPOCHS_DAMPING = 4


def _noise_share(mean_squared_error: float) -> float:
    """The share of the factors' regularization that applies at this training error."""
    return min(max(mean_squared_error / _NOISY_ERROR, 0.02), 1)


def _scale_vectors(stripe: np.ndarray, axis: int, factor: float) -> None:
    """Scale the factors, and with them any prior means and prior weights of the factors."""
    vectors = stripe[:, : -memory.LANES]
    in_slices(lambda rows: multiply(rows, np.float32(factor), out=rows), vectors)


class Biased(SGD):
    """prediction = mean + b_u + b_i + p_u . q_i"""

    name = "biased"
    defaults = Hyperparameters(
        n_factors=64,
        learning_rate=PerGroup.all(0.16),
        regularization=PerGroup(0.027, 0.027, 0.022, 0.022),
        n_epochs=20,
        final_rate_share=1 / 26,
        ranking=True,
    )
    bias_rate_share = 0.35

    # The length of a starting vector of 64 factors or more; shorter vectors start smaller. A small
    # start keeps out directions that are only noise.
    initial_norm: ClassVar[float] = 0.04
    prior_count: ClassVar[float] = 150  # see `StepSettings`
    damping_count: ClassVar[float] = 60

    # What is learnt

    def learns_bias_penalty(self, axis: int) -> bool:
        """Whether one side's biases take their penalty from the baseline."""
        return not self.settings.is_regularization_given("item_bias" if axis else "user_bias")

    @property
    def probe_epochs(self) -> int:
        """Two thirds of the epochs: late enough for overfitting to show."""
        is_given = self.settings.is_regularization_given
        if is_given("user_factors") or is_given("item_factors") or not self.settings.n_factors:
            return 0
        return 2 * self.settings.n_epochs // 3

    def factor_regularization(self, axis: int, error: float) -> float:
        """The factors' penalty per rating, after an epoch with this mean squared `error`."""
        base = self.settings.regularization.factors(axis)
        return base * _noise_share(error) * self.learnt.factor_multiplier

    def bias_regularization(self, axis: int, error: float) -> float:
        """A bias's penalty divided by `prior_count`, after an epoch with this mean squared `error`.

        Factors that carry signal also explain part of what the baseline put into its biases. So as
        the error falls below the baseline's, a light penalty rises, at most to the default. It goes
        by the cube of the ratio of the two errors, which is an empirical choice.
        """
        default = self.settings.regularization.bias(axis)
        if not self.learns_bias_penalty(axis):
            return default
        learnt = self.learnt.bias_penalties[axis] / self.prior_count
        error_ratio = self.learnt.baseline_error / max(error, 1e-9)
        return max(learnt, min(learnt * error_ratio * error_ratio * error_ratio, default))

    def unknown_items_are_rare(self, item_counts: np.ndarray) -> bool:
        """In a catalogue with a long tail, an unknown item is most likely one more rare item.

        Rare items have almost no factors, so the model's own user bias is the one that suits them.
        The share of ratings that are their item's only one estimates how often the tail yields a
        new item (Good 1953).
        """
        return bool(np.count_nonzero(item_counts == 1) >= _LONG_TAIL_SHARE * item_counts.sum())

    # Before the first epoch

    @property
    def _has_few_epochs(self) -> bool:
        settings = self.settings
        return settings.n_epochs in _FEW_EPOCHS_NORMS and "learning_rate" not in settings.given

    def initialise_factors(
        self, rows: np.ndarray, slots: np.ndarray, axis: int, units: RatingDistribution, seed: int
    ) -> None:
        if k := self.settings.n_factors:
            norm = self.initial_norm
            if self._has_few_epochs:
                norm = max(norm, _FEW_EPOCHS_NORMS[self.settings.n_epochs])
            half_width = norm * math.sqrt(3 / max(k, 64))
            add_noise(rows, k, slots, half_width, seed, Stream.FACTORS + axis)

    def warm_start_count(self, axis: int, baseline: Baseline) -> float:
        """Rows with few ratings start from the baseline's bias.

        They get too few updates to reach it. The other rows soon do, and until then their errors
        help the small factors to grow. Where biases outweigh the noise, those errors would do
        harm, so more rows count as having few ratings. With a learning rate or a penalty
        from the caller, biases start at zero.
        """
        if not self.learns_bias_penalty(axis) or "learning_rate" in self.settings.given:
            return 0
        return _WARM_START_COUNT / min(*baseline.penalties, 1)

    # The epochs

    def clip_bounds(self, units: RatingDistribution) -> ClipBounds:
        return ClipBounds(_MAX_ERROR)

    def scheduled_damping_count(self) -> float:
        """Return `StepSettings.damping_count`. The larger it is, the less busy rows are slowed.

        It is raised where the first learning rate is lower than the schedule calls for. That is so
        if the caller chose a low one, or if a short schedule is capped at `MAX_SCHEDULED_RATE`.
        """
        if "learning_rate" in self.settings.given:
            shortfall = max(self.defaults.learning_rate) / max(*self.settings.learning_rate, 1e-9)
            return self.damping_count * min(max(shortfall, 1), 2)
        if self._has_few_epochs:
            return self.damping_count * _FEW_EPOCHS_DAMPING
        speed_up = self.defaults.n_epochs / self.settings.n_epochs
        shortfall = max(speed_up * max(self.defaults.learning_rate) / MAX_SCHEDULED_RATE, 1)
        return self.damping_count * shortfall * math.sqrt(shortfall)

    def step_settings(self, axis: int, epoch: int, last_error: float) -> StepSettings:
        plain = super().step_settings(axis, epoch, last_error)
        return plain._replace(
            regularization=self.factor_regularization(axis, last_error),
            bias_regularization=self.bias_regularization(axis, last_error),
            bias_floor=0,
            prior_count=self.prior_count,
            damping_count=self.scheduled_damping_count(),
        )

    def _catch_up_steps(self, axis: int, error: float) -> StepSettings:
        """Steps for one pass over the probe that makes up for the epochs that skipped it."""
        missed = math.fsum(map(self.settings.rate_share, range(1, self.probe_epochs + 1)))
        share = min(missed, _MAX_CATCH_UP_RATE / max(*self.settings.learning_rate, 1e-9))
        first = self.step_settings(axis, 1, error)
        return first._replace(
            learning_rate=first.learning_rate * share,
            bias_learning_rate=first.bias_learning_rate * share,
        )

    def _calibrate(self, blocks: Sweeper, result: EpochResult) -> EpochResult:
        """Multiply p . q by its calibration slope, and divide the factors' penalty by it.

        Then train once on the held-out ratings, which the epochs so far have skipped.
        """
        stripes, error = result.stripes, result.mean_squared_error
        slope = calibration_slope(blocks, stripes, self.settings.n_factors, _MAX_ERROR)
        stripes = blocks.change(_scale_vectors, stripes, [0, 1], math.sqrt(slope))
        calibrated = self.with_learnt(self.learnt._replace(factor_multiplier=1 / slope))
        steps = calibrated._catch_up_steps(0, error), calibrated._catch_up_steps(1, error)
        stripes = self.sgd_pass(blocks, stripes, steps, Subset.PROBE).stripes
        return EpochResult(stripes, error, calibrated.learnt)

    def run_epoch(
        self, blocks: Sweeper, stripes: Stripes, epoch: int, last_error: float
    ) -> EpochResult:
        result = super().run_epoch(blocks, stripes, epoch, last_error)
        if epoch == self.probe_epochs and blocks.n_probe_ratings:
            return self._calibrate(blocks, result)
        return result

    # After the last epoch

    def ridge_penalty(
        self, side: FactorSide, axis: int, scale: float, error: float
    ) -> RidgePenalty:
        per_rating = self.factor_regularization(axis, error)
        return RidgePenalty(
            per_row=max(per_rating * self.prior_count, _MIN_PENALTY),
            per_rating=per_rating,
            bias_per_row=max(
                self.bias_regularization(axis, error) * self.prior_count, _MIN_PENALTY
            ),
        )
