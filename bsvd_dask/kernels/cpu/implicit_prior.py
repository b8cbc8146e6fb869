"""The dense parts of one step of the implicit-feedback prior, on the CPU.

methods/implicit_prior.py has the mathematics, and defines the work matrices. `rows` are rows of a
stripe, and each other array with as many rows belongs to the same users or items.
"""

import numpy as np

from bsvd_dask.kernels.cpu.jit import kernel, read_only
from bsvd_dask.kernels.memory import LANES, FieldColumns

# The columns of `_segments`: a segment's length, and its first column in a work matrix. Its first
# column in each of some fields of a stripe follows.
_LENGTH, _WORK, _FIELD = range(3)


def _segments(work: np.ndarray, *fields: FieldColumns) -> np.ndarray:
    """Return where the factors (row 0) and the bias (row 1) lie in memory, as uint64."""
    width = work.shape[1] - LANES
    factors = [width, 0, *(field.factors for field in fields)]
    return np.array([factors, [1, width, *(field.bias for field in fields)]], np.uint64)


@kernel
def _weighted_residuals(
    rows: np.ndarray, weights: np.ndarray, segments: np.ndarray, out: np.ndarray
) -> None:
    for row in range(len(out)):
        for segment in range(2):
            length, column, x, z = segments[segment]
            weight = weights[row]
            for f in range(length):
                out[row, column + f] = weight * (rows[row, x + f] - rows[row, z + f])


def weighted_residuals(
    rows: np.ndarray, weights: np.ndarray, out: np.ndarray, x: FieldColumns, z: FieldColumns
) -> None:
    """Write `weights * (X - Z)` into the work matrix `out`."""
    _weighted_residuals(read_only(rows), read_only(weights), _segments(out, x, z), out)


@kernel
def _search_direction(
    rows: np.ndarray,
    products: np.ndarray,
    segments: np.ndarray,
    ridges: np.ndarray,
    unit: np.float32,
    direction: np.ndarray,
    sums: np.ndarray,
) -> None:
    for row in range(len(direction)):
        diagonal = products[row, segments[1, _WORK] + np.uint64(1)]
        for segment in range(2):
            column, w, ridge = segments[segment, _WORK], segments[segment, _FIELD], ridges[segment]
            preconditioner = np.float32(1) / (diagonal + ridge)
            for f in range(segments[segment, _LENGTH]):
                g = products[row, column + f] - ridge * rows[row, w + f]
                d = direction[row, column + f] = g * preconditioner
                sums[0, column + f] += np.int64(g * d * unit)
                sums[1, column + f] += np.int64(ridge * d * d * unit)


def search_direction(
    rows: np.ndarray,
    products: np.ndarray,
    direction: np.ndarray,
    w: FieldColumns,
    ridges: tuple[float, float],
    unit: float,
) -> np.ndarray:
    """Write D into `direction`. `ridges` are for the factors and for the bias.

    Returns int64 (2, columns): sum(G D) and ridge sum(D^2), with each term multiplied by `unit`.
    """
    sums = np.zeros((2, products.shape[1]), np.int64)
    settings = _segments(products, w), np.array(ridges, np.float32), np.float32(unit)
    _search_direction(read_only(rows), read_only(products), *settings, direction, sums)
    return sums


@kernel
def _weighted_squares(
    matrix: np.ndarray, weights: np.ndarray, unit: np.float32, sums: np.ndarray
) -> None:
    for row in range(len(matrix)):
        weight = weights[row] * unit
        for f in range(matrix.shape[1]):
            sums[f] += np.int64(matrix[row, f] * matrix[row, f] * weight)


def weighted_squares(matrix: np.ndarray, weights: np.ndarray, unit: float) -> np.ndarray:
    """Return each column's int64 sum of `weights * matrix^2`, each term multiplied by `unit`."""
    sums = np.zeros(matrix.shape[1], np.int64)
    _weighted_squares(read_only(matrix), read_only(weights), np.float32(unit), sums)
    return sums


@kernel
def _take_step(
    rows: np.ndarray,
    direction: np.ndarray,
    row_scales: np.ndarray,
    step_sizes: np.ndarray,
    segments: np.ndarray,
) -> None:
    for row in range(len(direction)):
        for segment in range(2):
            length, column, at = segments[segment]
            scale = row_scales[row]
            for f in range(length):
                rows[row, at + f] += scale * step_sizes[column + f] * direction[row, column + f]


def take_step(
    rows: np.ndarray,
    direction: np.ndarray,
    row_scales: np.ndarray,
    step_sizes: np.ndarray,
    field: FieldColumns,
) -> None:
    """Add the work matrix `direction`, scaled by row and by column, to one field of `rows`."""
    arrays = map(read_only, (direction, row_scales, step_sizes))
    _take_step(rows, *arrays, _segments(direction, field))
