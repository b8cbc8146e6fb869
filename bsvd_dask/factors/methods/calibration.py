"""The calibration slope (Cox 1958; Copas 1983): how far the factors' predictions can be trusted.

On ratings that the factors have not seen, what the biases leave is regressed on x = p . q. The
slope is 1 if x has the right size, 0 if x is only noise, and above 1 if the factors are shrunk too
hard. With e the error of the whole prediction::

    least squares slope = 1 + sum(x e) / sum(x^2)
    its variance        = sum(x^2 e^2) / sum(x^2)^2       (White's sandwich estimator)

The result is the posterior mean under a Gaussian prior around 1. The prior's deviation is half of
the measured distance from 1, up to a limit. So a distance of one standard error counts for a fifth,
and one that is clearly significant counts almost in full.
"""

import numpy as np

from bsvd_dask.blocks.probe import only_probe
from bsvd_dask.blocks.sweep import Stripes, Sweeper
from bsvd_dask.kernels.dispatch import calibration_sums
from bsvd_dask.kernels.memory import TiledBlock

_MAX_PRIOR_VARIANCE = 1 / 8
_MIN_SLOPE = 0.01  # factors keep their directions, which similarities use
_MAX_SLOPE = 1.25  # factors that are still growing would otherwise overshoot
_FIXED_POINT_ONE = 2.0**24  # whole numbers add up to the same bits in any order
_ROUNDING_ALLOWANCE = 0.01  # for the terms of sum(x^2 e^2) that are too small for fixed point


def _slope_sums(
    block: TiledBlock, users: np.ndarray, items: np.ndarray, n_factors: int, max_error: float
) -> np.ndarray:
    """Return the sums of x^2, x e and x^2 e^2 over a block's probe ratings, in fixed point."""
    probe = only_probe(block)
    if probe is None:
        return np.zeros(3, like=users)
    settings = n_factors, max_error, _FIXED_POINT_ONE
    return calibration_sums(probe.records, probe.ranges, users, items, *settings)


def calibration_slope(blocks: Sweeper, stripes: Stripes, n_factors: int, max_error: float) -> float:
    """Return the slope on the probe of `blocks`. Errors are clipped as they are in training."""
    sums = blocks.total(_slope_sums, stripes, n_factors, max_error) / _FIXED_POINT_ONE
    xx, xe, xexe = sums.tolist()
    if not (xx > 0 and np.isfinite(sums).all()):
        return 1.0
    distance, variance = xe / xx, (xexe + _ROUNDING_ALLOWANCE) / (xx * xx)
    prior_variance = min(distance * distance / 4, _MAX_PRIOR_VARIANCE)
    slope = 1 + distance * prior_variance / (prior_variance + variance)
    return float(min(max(slope, _MIN_SLOPE), _MAX_SLOPE))
