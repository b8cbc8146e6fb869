"""The work on rows in one step of the regression of factors on who rated what. CPU only.

With X a side's factors and biases, Z = A W their anchors, and weights c = c0 + c1 n, the step
lowers sum(c (X - Z)^2) + ridge W^2, for each column apart. A row of A holds n^(-9/16) for each of
its ratings, and W lies with the other side's rows. Tables have a column for each factor, one for
the bias, and one for the preconditioner. Sums over rows are in fixed point.
"""

from typing import NamedTuple

import numpy as np

from bsvd_dask.kernels.jit import kernel, read_only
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
_UNIT = 2.0**26


class PriorRegression(NamedTuple):
    """The settings for one side."""

    row_layout: RowLayout
    per_row: float  # c0
    per_rating: float  # c1
    ridge: float
    bias_ridge: float

    @property
    def spans(self) -> np.ndarray:
        """For factors and for the bias: a length, and its start in a table and in X, Z and W."""
        width, end = self.row_layout.width, self.row_layout.floats(0)
        extra_fields = [
            self.row_layout.offset(0, row_field)
            for row_field in (RowField.NONE, RowField.PRIOR_MEAN, RowField.PRIOR_WEIGHTS)
        ]
        slots = [end + slot for slot in (BIAS, BIAS_PRIOR_MEAN, BIAS_PRIOR_WEIGHT)]
        return np.array([[width, 0, *extra_fields], [1, width, *slots]], np.uint64)

    @property
    def ridges(self) -> np.ndarray:
        return np.array([self.ridge, self.bias_ridge], np.float32)

    def of_rows(self, stripe: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's entry in A, and its weight c. Roots, unlike powers, round alike everywhere."""
        counts = scalars(stripe)[:, COUNT].copy()
        root = np.sqrt(counts)
        entries = 1 / (root * np.sqrt(np.sqrt(np.sqrt(root))))
        return entries, np.float32(self.per_row) + np.float32(self.per_rating) * counts


@kernel
def _strays(stripe: np.ndarray, gains: np.ndarray, spans: np.ndarray, table: np.ndarray) -> None:
    for row in range(len(table)):
        for span in range(2):
            column, x, z, gain = spans[span, 1], spans[span, 2], spans[span, 3], gains[row]
            for f in range(spans[span, 0]):
                table[row, column + f] = gain * (stripe[row, x + f] - stripe[row, z + f])


def weighted_residuals(stripe: np.ndarray, settings: PriorRegression) -> np.ndarray:
    """The table whose product with who rated what gives A' c (X - Z) and the diagonal of A' c A."""
    (entries, weights), width = settings.of_rows(stripe), settings.row_layout.width
    table = aligned_zeros(len(entries), width + LANES)
    _strays(read_only(stripe), entries * weights, settings.spans, table)
    table[:, width + 1] = entries * entries * weights
    return table


@kernel
def _direction(
    stripe: np.ndarray,
    pulls: np.ndarray,
    spans: np.ndarray,
    ridges: np.ndarray,
    table: np.ndarray,
    sums: np.ndarray,
) -> None:
    for row in range(len(table)):
        for span in range(2):
            column, w, ridge = spans[span, 1], spans[span, 4], ridges[span]
            pace = np.float32(1) / (pulls[row, spans[1, 1] + np.uint64(1)] + ridge)
            for f in range(spans[span, 0]):
                slope = pulls[row, column + f] - ridge * stripe[row, w + f]
                move = table[row, column + f] = slope * pace
                sums[0, column + f] += np.int64(slope * move * np.float32(_UNIT))
                sums[1, column + f] += np.int64(ridge * move * move * np.float32(_UNIT))


def search_direction(
    stripe: np.ndarray, pulls: np.ndarray, settings: PriorRegression
) -> tuple[np.ndarray, np.ndarray]:
    """Where W should go, and each column's slope and the ridge's curvature along that."""
    table, sums = aligned_zeros(*pulls.shape), np.zeros((2, pulls.shape[1]), np.int64)
    _direction(read_only(stripe), read_only(pulls), settings.spans, settings.ridges, table, sums)
    return table, sums


@kernel
def _squares(moves: np.ndarray, gains: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(moves)):
        gain = gains[row] * np.float32(_UNIT)
        for f in range(moves.shape[1]):
            sums[f] += np.int64(moves[row, f] * moves[row, f] * gain)


def curvature(stripe: np.ndarray, moves: np.ndarray, settings: PriorRegression) -> np.ndarray:
    """The rest of the curvature, to add to the sums of `search_direction`. `moves` are its
    products.
    """
    (entries, weights), sums = settings.of_rows(stripe), np.zeros((2, moves.shape[1]), np.int64)
    _squares(read_only(moves), entries * entries * weights, sums[1])
    return sums


@kernel
def _advance(
    stripe: np.ndarray,
    table: np.ndarray,
    gains: np.ndarray,
    sizes: np.ndarray,
    spans: np.ndarray,
    row_field: int,
) -> None:
    for row in range(len(table)):
        for span in range(2):
            column, at, gain = spans[span, 1], spans[span, row_field], gains[row]
            for f in range(spans[span, 0]):
                stripe[row, at + f] += gain * sizes[column + f] * table[row, column + f]


def take_step(
    stripe: np.ndarray,
    table: np.ndarray,
    sums: np.ndarray,
    row_field: RowField,
    settings: PriorRegression,
) -> None:
    """Take the best step that `sums` show: W along a direction, or Z along its products."""
    sizes = (sums[0] / np.maximum(sums[1], 1)).astype(np.float32)
    anchors = row_field == RowField.PRIOR_MEAN
    gains = settings.of_rows(stripe)[0] if anchors else np.ones(len(table), np.float32)
    _advance(stripe, read_only(table), gains, sizes, settings.spans, 3 if anchors else 4)
