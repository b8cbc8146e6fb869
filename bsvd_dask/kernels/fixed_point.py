"""Sums over ratings in fixed point. Integers add up to the same bits in any order."""

import numpy as np

from bsvd_dask.kernels.jit import kernel, read_only

FIXED_POINT_ONE = 2**28  # what 1.0 counts as in a sum of errors
FIXED_POINT_MAX = 2**58


@kernel
def add_fixed(high: int, low: int, value: float) -> tuple[int, int]:
    """Add a non-negative float32 to a sum held in two halves. NaN counts as the largest value."""
    scaled = np.float32(value) * np.float32(FIXED_POINT_ONE)
    count = np.int64(
        scaled if scaled < np.float32(FIXED_POINT_MAX) else np.float32(FIXED_POINT_MAX)
    )
    return high + (count >> 32), low + (count & 0xFFFFFFFF)  # type: ignore[return-value]


def join_halves(high: int, low: int) -> int:
    """Join the halves that `add_fixed` keeps."""
    return (int(high) << 32) + int(low)


@kernel
def _powers(values: np.ndarray, low: float, high: float) -> tuple[int, int, int]:
    first = second = third = 0
    stretch = 1 / (high - low)
    for n in range(len(values)):
        share = (min(max(np.float64(values[n]), low), high) - low) * stretch
        first += int(share * 2.0**32 + 0.5)
        second += int(share * share * 2.0**32 + 0.5)
        third += int(share * share * share * 2.0**32 + 0.5)
    return first, second, third


def power_sums(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Sums of x, x^2 and x^3 in units of 2^-32, where x is a value's place from `low` to `high`."""
    return np.array(_powers(read_only(values), low, high), object)
