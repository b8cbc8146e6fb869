"""A Gaussian prior on each side's factors, estimated from a fitted model (empirical Bayes).

SGD from small initial factors stops well short of the minimum of its regularized loss. This early
stopping is implicit regularization. An exact ridge solve with SGD's own penalty lacks it, and would
overfit. So fold-in and update take their penalty from this prior instead. It is chosen so that the
fitted factors are the posterior means of variational Bayesian matrix factorization (Lim and Teh
2007), with one variance for each principal direction.

All values here are for ratings with a standard deviation of 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_SAMPLE = 4096  # the most rows from which a second moment is estimated
_COUNT_SAMPLE = 512
_ITERATIONS = 10
_TINY = 1e-12  # stands in for the mean square of a direction that no row uses
_NOISE_PER_TRAINING_ERROR = 1.3  # the factors have fitted some of the training ratings' noise
_MIN_NOISE = 1e-3


class FactorPrior(NamedTuple):
    """The prior of k factors. An array of shape (2, k) has a row for users and one for items."""

    basis: np.ndarray  # (k, k): the principal directions of the users' factors, one to a row
    penalties: np.ndarray  # (2, k): the noise variance over the prior variance, in each direction
    mean_squares: np.ndarray  # (2, k): of the factors in each direction, averaged over ratings
    noise: np.ndarray  # (1,): the variance of a rating around its prediction

    def posterior_variances(self, axis: int, counts: np.ndarray) -> np.ndarray:
        """Return the posterior variances (n, k) of n rows of a side with these `counts`."""
        evidence = counts[:, None] * self.mean_squares[1 - axis]
        variances: np.ndarray = self.noise / (evidence + self.penalties[axis])
        return variances


class FittedSide(NamedTuple):
    """What the estimate needs to know of the users, or of the items."""

    factors: np.ndarray  # (n, k), in rating units
    counts: np.ndarray  # (n,)
    prior_mean: Sequence[float]  # empty for zero


def _subsample(values: np.ndarray, size: int) -> np.ndarray:
    return values[:: len(values) // size + 1]


def _rows_of_ratings(counts: np.ndarray) -> np.ndarray:
    """Return a systematic sample of rows, with repeats, in proportion to their `counts`."""
    ends = counts.cumsum(dtype=np.int64)
    positions = (np.arange(_SAMPLE) + 0.5) * (ends[-1] / _SAMPLE)
    return np.searchsorted(ends, positions, side="right")


def _penalties(
    spread: np.ndarray, counts: np.ndarray, other_squares: np.ndarray, noise: float
) -> np.ndarray:
    """Return one side's ridge penalty in each direction, by the method of moments.

    `spread` is the mean square of the side's fitted factors, and `other_squares` that of the other
    side's. As posterior means, the factors have `spread = noise / penalty * h`. That is the prior
    variance times h, the mean over rows of the shrinkage factor `evidence / (evidence + penalty)`.
    The equation is solved by fixed-point iteration.
    """
    evidence, penalties = counts[:, None] * other_squares, np.ones(len(spread))
    for _ in range(_ITERATIONS):
        h = (evidence / (evidence + penalties)).mean(axis=0)
        penalties = np.sqrt(penalties * noise * h / spread)
    return penalties


def estimate_factor_prior(
    sides: Sequence[FittedSide], scale: float, train_rmse: float
) -> FactorPrior:
    """Estimate the prior from the users and the items. `scale` is the ratings' deviation."""
    noise = max(_NOISE_PER_TRAINING_ERROR * (train_rmse / scale) ** 2, _MIN_NOISE)
    by_row, by_rating, counts = [], [], []
    for side in sides:
        rows = _subsample(np.flatnonzero(side.counts), _SAMPLE)
        centre = np.array(side.prior_mean or 0.0)
        by_row.append(side.factors[rows].astype(np.float64) / scale**0.5 - centre)
        by_rating.append(side.factors[_rows_of_ratings(side.counts)] / np.float64(scale**0.5))
        counts.append(_subsample(side.counts[rows], _COUNT_SAMPLE))
    basis = np.linalg.eigh(by_row[0].T @ by_row[0]).eigenvectors.T.copy()

    def mean_square(sample: np.ndarray) -> np.ndarray:
        squares: np.ndarray = np.square(sample @ basis.T).mean(axis=0)
        return squares + _TINY

    mean_squares = np.stack([mean_square(sample) for sample in by_rating])
    penalties = [
        _penalties(mean_square(by_row[axis]), counts[axis], mean_squares[1 - axis], noise)
        for axis in range(2)
    ]
    return FactorPrior(basis, np.stack(penalties), mean_squares, np.array([noise]))
