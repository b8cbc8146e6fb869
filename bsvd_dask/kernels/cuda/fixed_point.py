"""The fixed-point sums of kernels/fixed_point.py that are not part of another kernel, on a GPU."""

import cupy
import numpy as np


def power_sums(values: cupy.ndarray, low: float, high: float) -> np.ndarray:
    """Return the sums of x, x^2 and x^3, in main memory."""
    x = (values.astype(np.float64).clip(low, high) - low) * (1 / (high - low))
    power, sums = x, []
    for _ in range(3):
        sums.append(int((power * 2.0**32 + 0.5).astype(np.int64).sum()))
        power = power * x
    return np.array(sums, object)
