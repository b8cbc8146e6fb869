"""Choosing one side's bias penalty by leave-one-out cross-validation (PRESS; Allen 1974).

Take a row with n targets y, which are its ratings less the mean and the other side's biases. Left
out, y_j is predicted by the mean m_j of the others, shrunk by g = (n - 1) / (n - 1 + penalty)::

    sum((y_j - g m_j)^2) = sum(y_j^2) - 2 g sum(y_j m_j) + g^2 sum(m_j^2)

The three sums follow from sum(y) and sum(y^2), and rows with the same n share their g. So one sweep
gives the error of every candidate penalty. Unlike the marginal likelihood, this criterion assumes
no distribution, so it also holds for heavy tails.
"""

from typing import NamedTuple

import numpy as np

from bsvd_dask.engine.runner import add_up
from bsvd_dask.kernels.dispatch import leave_one_out_sums
from bsvd_dask.kernels.threads import in_slices

_STEPS_PER_OCTAVE = 8
# 1/64 to 30,720. They are exact in binary, so every machine has the same ones.
_CANDIDATES = np.ldexp(
    1 + np.arange(_STEPS_PER_OCTAVE) / _STEPS_PER_OCTAVE, np.arange(-6, 15)[:, None]
).ravel()
# A weak log-normal prior around 4 breaks ties, as where every row has one rating. Its cost counts
# in the squared errors of single ratings.
_OCTAVES_FROM_4 = (np.arange(len(_CANDIDATES)) - _CANDIDATES.searchsorted(4)) / _STEPS_PER_OCTAVE
_PRIOR_COST = 0.015 * _OCTAVES_FROM_4 * _OCTAVES_FROM_4
_FIXED_POINT_ONE = 2.0**16  # whole numbers add up to the same bits in any order


class ChosenPenalty(NamedTuple):
    """A penalty, and mean squared errors as shares of that of predicting the mean."""

    penalty: float
    leave_one_out_error: float  # with this penalty
    training_error: float  # of the biases as they stood during the sweep


def error_sums(stripe: np.ndarray, n_distinct_counts: int, mean_square: float) -> np.ndarray:
    """Sum a stripe of the baseline over the rows that have the same number of ratings.

    Returns (4, n_distinct_counts) in fixed point: the sums of y^2, y m and m^2, and that of the
    squared training errors. `mean_square` is the error of predicting the mean.
    """
    unit = _FIXED_POINT_ONE / mean_square
    sums = in_slices(lambda rows: leave_one_out_sums(rows, n_distinct_counts, unit), stripe)
    return add_up(*sums).T.copy()


def choose_penalty(
    sums: np.ndarray, distinct_counts: np.ndarray, n_ratings: int, weight: float
) -> ChosenPenalty:
    """Return the candidate with the least leave-one-out error, from `error_sums` of a whole side.

    `weight` is what one rating counts for in a row's bias: 1 less the other side's mean leverage.
    """
    squares, cross_products, mean_squares, training_squares = sums / (_FIXED_POINT_ONE * n_ratings)
    evidence = (distinct_counts - 1) * weight
    shrinkage = evidence / (evidence + _CANDIDATES[:, None])
    gains = shrinkage * (2 * cross_products - shrinkage * mean_squares)
    errors = squares.sum() - gains.sum(axis=1)
    # The floor lets the prior decide where all errors are zero.
    best = np.argmin(errors + _PRIOR_COST * max(errors.min(), 1e-9) / n_ratings)
    return ChosenPenalty(
        float(_CANDIDATES[best]), float(errors[best]), float(training_squares.sum())
    )
