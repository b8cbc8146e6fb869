"""The default method: biased matrix factorization by SGD (Koren, Bell and Volinsky 2009).

These choices make one set of defaults suit any rating scale and density:

- Ratings are standardised, with outliers winsorised, and each error is clipped.
- The learning rate falls exponentially, and rows with many ratings take shorter steps.
- Rows with few ratings are regularized harder, as under a Gaussian prior.
- Regularization shrinks with the training error, so that nearly noiseless data can be fitted.
"""

import math
from typing import ClassVar

import numpy as np

from bsvd_dask.data.distribution import RatingDistribution
from bsvd_dask.kernels.hashing import Stream, add_noise
from bsvd_dask.kernels.memory import ClipBounds, StepSettings
from bsvd_dask.methods.hyperparameters import Hyperparameters, PerGroup
from bsvd_dask.methods.sgd import SGD
from bsvd_dask.model.model import RidgePenalty, Side

_MAX_ERROR = 4  # in standard deviations
_NOISY_ERROR = 0.3  # the mean squared error from which data gets the full regularization
_MIN_PENALTY = 0.01  # keeps a new row's regression well posed


def _noise_share(mean_squared_error: float) -> float:
    """The share of the factors' regularization that applies at this training error."""
    return min(max(mean_squared_error / _NOISY_ERROR, 0.02), 1)


class Biased(SGD):
    """prediction = mean + b_u + b_i + p_u . q_i"""

    name = "biased"
    defaults = Hyperparameters(
        n_factors=64,
        learning_rate=PerGroup.all(0.09),
        regularization=PerGroup.all(0.025),
        n_epochs=20,
        final_rate_share=1 / 12,
        ranking=True,
    )
    bias_rate_share = 0.5

    # The length of a starting vector. A small one keeps out directions that are only noise.
    initial_norm: ClassVar[float] = 0.04
    prior_count: ClassVar[float] = 130  # see `StepSettings`
    damping_count: ClassVar[float] = 100

    def initial_stripe(
        self, slots: np.ndarray, counts: np.ndarray, axis: int, units: RatingDistribution, seed: int
    ) -> np.ndarray:
        stripe = super().initial_stripe(slots, counts, axis, units, seed)
        if k := self.settings.n_factors:
            half_width = self.initial_norm * math.sqrt(3 / max(k, 64))
            add_noise(stripe[:-1, :k], slots, half_width, seed, Stream.FACTORS + axis)
        return stripe

    def clip_bounds(self, units: RatingDistribution) -> ClipBounds:
        return ClipBounds(_MAX_ERROR)

    def step_settings(self, axis: int, epoch: int, last_error: float) -> StepSettings:
        plain = super().step_settings(axis, epoch, last_error)
        return plain._replace(
            regularization=plain.regularization * _noise_share(last_error),
            bias_floor=0,
            prior_count=self.prior_count,
            damping_count=self.damping_count,
        )

    def ridge_penalty(self, side: Side, axis: int, scale: float, error: float) -> RidgePenalty:
        regularization = self.settings.regularization
        per_rating = regularization.factors(axis) * _noise_share(error)
        return RidgePenalty(
            per_row=max(per_rating * self.prior_count, _MIN_PENALTY),
            per_rating=per_rating,
            bias_per_row=max(regularization.bias(axis) * self.prior_count, _MIN_PENALTY),
        )
