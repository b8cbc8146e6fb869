"""The fixed-point sums of kernels/fixed_point.py, on the CPU."""

import numpy as np

from bsvd_dask.kernels.cpu.jit import kernel, read_only
from bsvd_dask.kernels.fixed_point import FIXED_POINT_MAX, FIXED_POINT_ONE


@kernel
def add_fixed(high: int, low: int, value: float) -> tuple[int, int]:
    """Add a non-negative float32 to the fixed-point sum `high * 2**32 + low`, and return both.

    The terms' upper and lower 32 bits are summed apart, so that int64 does not overflow. NaN counts
    as the largest value.
    """
    scaled = np.float32(value) * np.float32(FIXED_POINT_ONE)
    limit = np.float32(FIXED_POINT_MAX)
    term = np.int64(scaled if scaled < limit else limit)
    return high + (term >> 32), low + (term & 0xFFFFFFFF)  # type: ignore[return-value]


@kernel
def add_fixed_squares(high: int, low: int, values: np.ndarray) -> tuple[int, int]:
    """Do `add_fixed` for the square of each float32 of `values`, in a loop that vectorizes.

    Most CPUs have no vector instruction that converts to int64. So each term is cut, exactly, into
    two parts that fit in int32. There must be fewer than 2**30 values.
    """
    upper_sum = lower_sum = np.int64(0)
    limit, cut = np.float32(FIXED_POINT_MAX), np.float32(2**29)
    for n in range(len(values)):
        scaled = values[n] * values[n] * np.float32(FIXED_POINT_ONE)
        term = scaled if scaled < limit else limit
        upper = np.int32(term / cut)
        upper_sum += upper
        lower_sum += np.int32(term - np.float32(upper) * cut)
    return high + int(upper_sum >> 3), low + int(((upper_sum & 7) << 29) + lower_sum)


@kernel
def _power_sums(values: np.ndarray, low: float, high: float) -> tuple[int, int, int]:
    total = squares = cubes = 0
    scale = 1 / (high - low)
    for n in range(len(values)):
        x = (min(max(np.float64(values[n]), low), high) - low) * scale
        total += int(x * 2.0**32 + 0.5)
        squares += int(x * x * 2.0**32 + 0.5)
        cubes += int(x * x * x * 2.0**32 + 0.5)
    return total, squares, cubes


def power_sums(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return the sums of x, x^2 and x^3, from which the mean, variance and skewness follow.

    x = (clip(value, low, high) - low) / (high - low). The sums are Python integers in units of
    2^-32, in an array of shape (3,).
    """
    return np.array(_power_sums(read_only(values), low, high), object)
