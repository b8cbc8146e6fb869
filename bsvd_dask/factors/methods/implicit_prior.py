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

The caller (compound.py) does the two sparse products, with the 0/1 matrix B of who rated
what. The functions here work on one stripe, and apply A's row scale n^(-9/16).

Their work matrices have shape (n_rows, width + LANES). The first `width` columns belong to the
factors, the next to the bias, and the next to diag(A' C A). Sums over rows are in fixed point.
"""

from typing import NamedTuple

import numpy as np

from bsvd_dask.engine.runner import add_up
from bsvd_dask.kernels import dispatch
from bsvd_dask.kernels.memory import (
    BIAS,
    BIAS_PRIOR_MEAN,
    BIAS_PRIOR_WEIGHT,
    COUNT,
    LANES,
    FieldColumns,
    RowField,
    RowLayout,
    aligned_empty,
)
from bsvd_dask.kernels.threads import in_slices

COUNT_EXPONENT = 9 / 16
_FIXED_ONE = 2.0**26  # the integer that stands for 1.0 in the line search's sums

_BIAS_OF = {
    RowField.NONE: BIAS,
    RowField.PRIOR_MEAN: BIAS_PRIOR_MEAN,
    RowField.PRIOR_WEIGHTS: BIAS_PRIOR_WEIGHT,
}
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

    def columns(self, field: RowField) -> FieldColumns:
        """Return where X, Z or W lies in a stripe."""
        layout = self.row_layout
        return FieldColumns(layout.offset(0, field), layout.floats(0) + _BIAS_OF[field])

    def row_weights(self, rows: np.ndarray) -> RowWeights:
        """Compute the weights of some rows of a stripe from their numbers of ratings."""
        counts = rows[:, COUNT - LANES].copy()
        # n^(9/16) = n^(1/2) n^(1/16). Square roots round alike on every machine, and powers do not.
        root = np.sqrt(counts)
        scale = 1 / (root * np.sqrt(np.sqrt(np.sqrt(root))))
        return RowWeights(scale, counts * np.float32(self.per_rating) + np.float32(self.per_row))


def _work_matrix(stripe: np.ndarray, regression: PriorRegression) -> np.ndarray:
    shape = len(stripe) - 1, regression.row_layout.width + LANES
    return aligned_empty(shape, np.float32, like=stripe)


def weighted_residuals(stripe: np.ndarray, regression: PriorRegression) -> np.ndarray:
    """Return the work matrix R for which B' R holds A' C (X - Z) and diag(A' C A)."""
    x, z = map(regression.columns, (RowField.NONE, RowField.PRIOR_MEAN))

    def fill(rows: np.ndarray, out: np.ndarray) -> None:
        scale, loss = regression.row_weights(rows)
        out.fill(0)
        dispatch.weighted_residuals(rows, scale * loss, out, x, z)
        out[:, 1 - LANES] = scale * scale * loss

    residuals = _work_matrix(stripe, regression)
    in_slices(fill, stripe[:-1], residuals)
    return residuals


def search_direction(
    stripe: np.ndarray, products: np.ndarray, regression: PriorRegression
) -> SearchDirection:
    """Return D for a stripe of the side that holds W. `products` are its rows of B' R."""
    w, ridges = (
        regression.columns(RowField.PRIOR_WEIGHTS),
        (regression.ridge, regression.bias_ridge),
    )

    def fill(rows: np.ndarray, products: np.ndarray, out: np.ndarray) -> np.ndarray:
        out.fill(0)
        return dispatch.search_direction(rows, products, out, w, ridges, _FIXED_ONE)

    direction = _work_matrix(stripe, regression)
    return SearchDirection(direction, add_up(*in_slices(fill, stripe[:-1], products, direction)))


def curvature(stripe: np.ndarray, products: np.ndarray, regression: PriorRegression) -> np.ndarray:
    """Return sum(c (A D)^2) for a stripe of the side that holds X. `products` are its rows of B D.

    The result has the shape of `SearchDirection.line_search`, and is to be added to it.
    """

    def measure(rows: np.ndarray, products: np.ndarray) -> np.ndarray:
        scale, loss = regression.row_weights(rows)
        return dispatch.weighted_squares(products, scale * scale * loss, _FIXED_ONE)

    sums = np.zeros((2, products.shape[1]), np.int64, like=products)
    sums[_CURVATURE] = add_up(*in_slices(measure, stripe[:-1], products))
    return sums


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

    def step(rows: np.ndarray, direction: np.ndarray) -> None:
        if row_field == RowField.PRIOR_MEAN:
            row_scales = regression.row_weights(rows).scale
        else:
            row_scales = np.zeros(len(rows), np.float32, like=rows) + 1
        dispatch.take_step(rows, direction, row_scales, step_sizes, regression.columns(row_field))

    in_slices(step, stripe[:-1], direction)
