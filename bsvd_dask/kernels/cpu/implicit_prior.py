"""Fitting the implicit-feedback prior (as in SVD++, Koren 2008): the dense parts of one step.

Take one side, say the users. With n a user's number of ratings:

    X   their factors and biases, a row for each user
    A   users x items, with n^(-9/16) wherever there is a rating
    W   the prior weights, a row for each item
    Z   = A W, the prior means
    C   diagonal, with c = per_row + per_rating * n

Each column of W is a weighted ridge regression, which minimises sum(c (X - Z)^2) + ridge sum(W^2).
One step of steepest descent, with a Jacobi preconditioner and an exact line search, is::

    G = A' C (X - Z) - ridge W                        `weighted_residuals`, a product, and
    D = G / (diag(A' C A) + ridge)                    `search_direction`
    t = sum(G D) / (ridge sum(D^2) + sum(c (A D)^2))  a product, and `curvature`
    W += t D,  Z += t A D                             `take_step`

The caller (methods/compound.py) does the two sparse products, with the 0/1 matrix B of who rated
what. The functions here work on one stripe on the CPU, and apply A's row scale n^(-9/16).

Their work matrices have shape (n_rows, width + LANES). The first `width` columns belong to the
factors, the next to the bias, and the next to diag(A' C A). Sums over rows are in fixed point.
"""

from typing import NamedTuple

import numpy as np

from bsvd_dask.kernels.cpu.jit import kernel, read_only
from bsvd_dask.kernels.memory import (
    BIAS,
    BIAS_PRIOR_MEAN,
    BIAS_PRIOR_WEIGHT,
    COUNT,
    LANES,
    RowField,
    RowLayout,
    aligned_zeros,
    scalars,
)

COUNT_EXPONENT = 9 / 16
_FIXED_ONE = 2.0**26  # the integer that stands for 1.0 in the line search's sums

# The columns of `PriorRegression.segments`: a segment's length, its first column in a work matrix,
# and the first columns of its X, Z and W in a stripe.
_LENGTH, _WORK, _X, _Z, _W = range(5)
# The rows of a line search's sums: the numerator and the denominator of the step size t.
_SLOPE, _CURVATURE = range(2)


class RowWeights(NamedTuple):
    """Two float32 numbers for each row of a stripe."""

    scale: np.ndarray  # n^(-9/16), the row's entries in A
    loss: np.ndarray  # c, the row's weight in the regression


class SearchDirection(NamedTuple):
    """One stripe's part of a step."""

    direction: np.ndarray  # D, a work matrix
    line_search: np.ndarray  # int64 (2, width + LANES): sum(G D) and ridge sum(D^2), by column


class PriorRegression(NamedTuple):
    """The settings of one side's regression."""

    row_layout: RowLayout
    per_row: float
    per_rating: float
    ridge: float  # for the factors' columns
    bias_ridge: float

    @property
    def segments(self) -> np.ndarray:
        """Where the factors (row 0) and the bias (row 1) lie in memory, as uint64 (2, 5)."""
        layout = self.row_layout
        fields = RowField.NONE, RowField.PRIOR_MEAN, RowField.PRIOR_WEIGHTS
        factor_starts = [layout.offset(0, field) for field in fields]
        bias_starts = [layout.floats(0) + at for at in (BIAS, BIAS_PRIOR_MEAN, BIAS_PRIOR_WEIGHT)]
        factors = [layout.width, 0, *factor_starts]
        bias = [1, layout.width, *bias_starts]
        return np.array([factors, bias], np.uint64)

    @property
    def ridges(self) -> np.ndarray:
        """The penalty of each segment."""
        return np.array([self.ridge, self.bias_ridge], np.float32)

    def row_weights(self, stripe: np.ndarray) -> RowWeights:
        """Compute the weights of a stripe's rows from their numbers of ratings."""
        counts = scalars(stripe)[:, COUNT].copy()
        # n^(9/16) = n^(1/2) n^(1/16). Square roots round alike on every machine, and powers do not.
        root = np.sqrt(counts)
        scale = 1 / (root * np.sqrt(np.sqrt(np.sqrt(root))))
        return RowWeights(scale, np.float32(self.per_row) + np.float32(self.per_rating) * counts)


@kernel
def _weighted_residuals(
    stripe: np.ndarray, weights: np.ndarray, segments: np.ndarray, out: np.ndarray
) -> None:
    for row in range(len(out)):
        for segment in range(2):
            column, x, z = segments[segment, _WORK], segments[segment, _X], segments[segment, _Z]
            weight = weights[row]
            for f in range(segments[segment, _LENGTH]):
                out[row, column + f] = weight * (stripe[row, x + f] - stripe[row, z + f])


def weighted_residuals(stripe: np.ndarray, regression: PriorRegression) -> np.ndarray:
    """Return the work matrix R for which B' R holds A' C (X - Z) and diag(A' C A)."""
    weights, width = regression.row_weights(stripe), regression.row_layout.width
    out = aligned_zeros(len(weights.scale), width + LANES)
    _weighted_residuals(read_only(stripe), weights.scale * weights.loss, regression.segments, out)
    out[:, width + 1] = weights.scale * weights.scale * weights.loss
    return out


@kernel
def _search_direction(
    stripe: np.ndarray,
    products: np.ndarray,
    segments: np.ndarray,
    ridges: np.ndarray,
    direction: np.ndarray,
    sums: np.ndarray,
) -> None:
    for row in range(len(direction)):
        for segment in range(2):
            column, w = segments[segment, _WORK], segments[segment, _W]
            ridge = ridges[segment]
            diagonal = products[row, segments[1, _WORK] + np.uint64(1)]
            preconditioner = np.float32(1) / (diagonal + ridge)
            for f in range(segments[segment, _LENGTH]):
                g = products[row, column + f] - ridge * stripe[row, w + f]
                d = direction[row, column + f] = g * preconditioner
                sums[_SLOPE, column + f] += np.int64(g * d * np.float32(_FIXED_ONE))
                sums[_CURVATURE, column + f] += np.int64(ridge * d * d * np.float32(_FIXED_ONE))


def search_direction(
    stripe: np.ndarray, products: np.ndarray, regression: PriorRegression
) -> SearchDirection:
    """Return D for a stripe of the side that holds W. `products` are its rows of B' R."""
    direction = aligned_zeros(*products.shape)
    sums = np.zeros((2, products.shape[1]), np.int64)
    segments, ridges = regression.segments, regression.ridges
    _search_direction(read_only(stripe), read_only(products), segments, ridges, direction, sums)
    return SearchDirection(direction, sums)


@kernel
def _add_weighted_squares(matrix: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(matrix)):
        weight = weights[row] * np.float32(_FIXED_ONE)
        for f in range(matrix.shape[1]):
            sums[f] += np.int64(matrix[row, f] * matrix[row, f] * weight)


def curvature(stripe: np.ndarray, products: np.ndarray, regression: PriorRegression) -> np.ndarray:
    """Return sum(c (A D)^2) for a stripe of the side that holds X. `products` are its rows of B D.

    The result has the shape of `SearchDirection.line_search`, and is to be added to it.
    """
    weights = regression.row_weights(stripe)
    sums = np.zeros((2, products.shape[1]), np.int64)
    row_weights = weights.scale * weights.scale * weights.loss
    _add_weighted_squares(read_only(products), row_weights, sums[_CURVATURE])
    return sums


@kernel
def _take_step(
    stripe: np.ndarray,
    direction: np.ndarray,
    row_scales: np.ndarray,
    step_sizes: np.ndarray,
    segments: np.ndarray,
    target: int,
) -> None:
    for row in range(len(direction)):
        for segment in range(2):
            column, at = segments[segment, _WORK], segments[segment, target]
            scale = row_scales[row]
            for f in range(segments[segment, _LENGTH]):
                stripe[row, at + f] += scale * step_sizes[column + f] * direction[row, column + f]


def take_step(
    stripe: np.ndarray,
    direction: np.ndarray,
    line_search: np.ndarray,
    row_field: RowField,
    regression: PriorRegression,
) -> None:
    """Update one field of a stripe in place. `line_search` is summed over both sides' stripes.

    For PRIOR_WEIGHTS, `direction` is D, and W += t D. For PRIOR_MEAN it is B D, and Z += t A D.
    """
    step_sizes = (line_search[_SLOPE] / np.maximum(line_search[_CURVATURE], 1)).astype(np.float32)
    if row_field == RowField.PRIOR_MEAN:
        target, row_scales = _Z, regression.row_weights(stripe).scale
    else:
        target, row_scales = _W, np.ones(len(direction), np.float32)
    _take_step(stripe, read_only(direction), row_scales, step_sizes, regression.segments, target)
