"""Ridge regression for each row of a CSR matrix, by preconditioned conjugate gradients (CG).

A few CG steps from the row's last solution replace a direct solve, as in Takacs, Pilaszy and Tikk
(2011). With the other side's factors q and biases c fixed, a row's (p, b) minimises

    sum over its ratings of (z - c - b - p . q)^2  +  sum over d of penalty[d] * (x[d] - mean[d])^2

where z is the standardised rating, and x is p in an orthonormal basis, followed by b.

A *coefficient vector* has one value for each element of x. It is `width + LANES` floats long: the
k directions of the basis come first, the bias is at index `width`, and the rest is zero.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from bsvd_dask.kernels.cpu.jit import kernel, read_only
from bsvd_dask.kernels.cpu.simd_rows import add_row, dot_rows, fetch_row
from bsvd_dask.kernels.memory import LANES, PREFETCH_DISTANCE, aligned_zeros, as_float32

# The rows of two scratch tables: coefficient vectors, and vectors in the space of the factors.
_PENALTY, _PRECONDITIONER, _RESIDUAL, _PRECONDITIONED, _DIRECTION, _PRODUCT = range(6)
_VECTOR, _SUM = range(2)

_TOLERANCE = 1e-8  # CG ends once the squared residual is this share of the first
_SAMPLE = 256  # the most ratings from which the length of a row's only step is estimated


class RatingRows(NamedTuple):
    """A CSR matrix, with a row for each regression."""

    indptr: np.ndarray
    indices: np.ndarray  # rows of the `FixedSide`
    ratings: np.ndarray  # in rating units


class Standardisation(NamedTuple):
    """z = (clip(rating, low, high) - offset) / scale"""

    offset: float
    scale: float
    low: float
    high: float


class FixedSide(NamedTuple):
    """The side that is not being solved, in rating units, so that a model's arrays need no copy."""

    factors: np.ndarray  # float32 (m, width)
    bias: np.ndarray  # float32 (m,)
    groups: np.ndarray  # uint8 (m,): each row's index into `Penalty.per_rating`


class Penalty(NamedTuple):
    """A row's penalty is `per_row`, plus `per_rating[group of the other row]` for each rating."""

    basis: np.ndarray  # float32 (k, width): orthonormal rows
    per_row: np.ndarray  # a coefficient vector
    per_rating: np.ndarray  # a coefficient vector for each group
    # For the preconditioner: what a typical rating adds to the diagonal of the normal equations.
    # An element of x stays as it is where this coefficient vector is infinite.
    curvature: np.ndarray


class Unknowns(NamedTuple):
    """The rows that are being solved, in standardised units."""

    factors: np.ndarray  # float32 (n, width)
    bias: np.ndarray  # float32 (n,)


@cache
def _solve_kernel(width: int) -> Callable[..., None]:
    length = width + LANES  # of a coefficient vector
    one = np.float32(1)

    def solve(
        rows: RatingRows,
        units: np.ndarray,
        fixed: FixedSide,
        penalty: Penalty,
        mean: Unknowns,
        max_steps: np.ndarray,
        x: Unknowns,
        state: np.ndarray,
        work: np.ndarray,
    ) -> None:
        offset, scale, low, high = units
        bias_unit, factor_unit = one / scale, one / np.sqrt(scale)
        last = len(rows.indices) - 1

        def other_row(entry: int, stride: int) -> int:
            """Return an entry's column, and prefetch the factors of a later one."""
            ahead = min(entry + PREFETCH_DISTANCE * stride, last)
            fetch_row(width, fixed.factors, rows.indices[np.uint64(ahead)])
            return int(rows.indices[np.uint64(entry)])

        def to_coefficients(source: int, bias: np.float32, target: int) -> None:
            """state[target] = work[source] in the basis, followed by `bias`"""
            for d in range(len(penalty.basis)):
                state[target, d] = dot_rows(width, penalty.basis, d, work, source)
            state[target, width] = bias

        def set_up(row: int, start: int, stop: int) -> None:
            """Find the row's penalty, its preconditioner, and the residual at its present value."""
            for d in range(length):
                state[_PENALTY, d] = penalty.per_row[d]
            for f in range(width):
                work[_VECTOR, f] = mean.factors[row, f] - x.factors[row, f]
                work[_SUM, f] = 0
            total = np.float32(0)
            for entry in range(start, stop):
                other = other_row(entry, 1)
                rating = min(max(rows.ratings[np.uint64(entry)], low), high)
                error = (rating - offset - fixed.bias[other]) * bias_unit - x.bias[row]
                error -= factor_unit * dot_rows(width, x.factors, row, fixed.factors, other)
                add_row(width, work, _SUM, fixed.factors, other, error * factor_unit)
                add_row(length, state, _PENALTY, penalty.per_rating, fixed.groups[other], one)
                total += error
            to_coefficients(_SUM, total, _RESIDUAL)
            to_coefficients(_VECTOR, mean.bias[row] - x.bias[row], _PRODUCT)
            for d in range(length):
                state[_RESIDUAL, d] += state[_PENALTY, d] * state[_PRODUCT, d]
                diagonal = state[_PENALTY, d] + penalty.curvature[d] * np.float32(stop - start)
                state[_PRECONDITIONER, d] = one / diagonal
                state[_DIRECTION, d] = 0

        def precondition() -> np.float32:
            """Scale the residual, and return its squared norm under the preconditioner."""
            for d in range(length):
                state[_PRECONDITIONED, d] = state[_RESIDUAL, d] * state[_PRECONDITIONER, d]
            return np.float32(dot_rows(length, state, _RESIDUAL, state, _PRECONDITIONED))

        def multiply(start: int, stop: int, stride: int) -> None:
            """Multiply the direction by the normal matrix, using every `stride`-th rating.

            The direction's part in the space of the factors is left in work[_VECTOR].
            """
            for f in range(width):
                work[_VECTOR, f] = 0
                work[_SUM, f] = 0
            for d in range(len(penalty.basis)):
                add_row(width, work, _VECTOR, penalty.basis, d, state[_DIRECTION, d])
            total = np.float32(0)
            for entry in range(start, stop, stride):
                other = other_row(entry, stride)
                change = factor_unit * dot_rows(width, work, _VECTOR, fixed.factors, other)
                change = (change + state[_DIRECTION, width]) * np.float32(stride)
                add_row(width, work, _SUM, fixed.factors, other, change * factor_unit)
                total += change
            to_coefficients(_SUM, total, _PRODUCT)
            for d in range(length):
                state[_PRODUCT, d] += state[_PENALTY, d] * state[_DIRECTION, d]

        for row in range(len(x.bias)):
            start, stop = rows.indptr[row], rows.indptr[row + 1]
            set_up(row, start, stop)
            stride = (stop - start) // _SAMPLE + 1 if max_steps[row] == 1 else 1
            norm = first_norm = last_norm = precondition()
            for _ in range(max_steps[row]):
                if not norm > _TOLERANCE * first_norm:
                    break
                beta = norm / last_norm
                for d in range(length):
                    state[_DIRECTION, d] = state[_PRECONDITIONED, d] + beta * state[_DIRECTION, d]
                multiply(start, stop, stride)
                curvature = dot_rows(length, state, _DIRECTION, state, _PRODUCT)
                if not curvature > 0:
                    break
                alpha = norm / curvature
                add_row(width, x.factors, row, work, _VECTOR, alpha)
                x.bias[row] += alpha * state[_DIRECTION, width]
                add_row(length, state, _RESIDUAL, state, _PRODUCT, -alpha)
                last_norm, norm = norm, precondition()

    return kernel(solve, width)


def solve_ridge_rows(
    rows: RatingRows,
    units: Standardisation,
    fixed: FixedSide,
    penalty: Penalty,
    mean: Unknowns,
    max_steps: np.ndarray,
    x: Unknowns,
) -> None:
    """Move each row of `x` towards its ridge solution, in place, by at most its `max_steps`.

    `mean` is the value towards which the penalty pulls each row.
    """
    width = x.factors.shape[1]
    _solve_kernel(width)(
        RatingRows(*map(read_only, rows)),
        as_float32(units),
        FixedSide(*map(read_only, fixed)),
        Penalty(*map(read_only, penalty)),
        Unknowns(*map(read_only, mean)),
        read_only(max_steps),
        x,
        aligned_zeros(6, width + LANES),
        aligned_zeros(2, width),
    )
