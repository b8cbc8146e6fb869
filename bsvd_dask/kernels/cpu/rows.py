"""Work on each row of a stripe by itself, on the CPU.

`rows` is a stripe without its last row of zeros, or a slice of that.
"""

import numpy as np
from numpy import add, divide, multiply, subtract

from bsvd_dask.kernels.cpu.jit import kernel, read_only
from bsvd_dask.kernels.cpu.simd_rows import fetch_line
from bsvd_dask.kernels.hashing import GOLDEN_GAMMA, KEYS_PER_ROW, salt
from bsvd_dask.kernels.memory import (
    BIAS_DECAY,
    BIAS_STEP,
    COUNT,
    DECAY,
    LANES,
    PREFETCH_DISTANCE,
    STEP,
    StepSettings,
    as_float32,
)

# NumPy's own four operations are listed because a GPU needs others: CuPy's flush subnormal numbers
# to zero, and factors do become that small.
__all__ = [
    "add",
    "add_noise",
    "apply_gradient",
    "divide",
    "multiply",
    "scatter_scaled",
    "set_steps",
    "subtract",
]


@kernel
def _add_noise(
    rows: np.ndarray, n_columns: int, keys: np.ndarray, start: np.uint64, unit: np.float32
) -> None:
    hashes = np.empty((n_columns + 3) // 4, np.uint64)
    noise = hashes.view(np.int16)
    for row in range(len(rows)):
        first = np.uint64(keys[row]) * np.uint64(KEYS_PER_ROW)
        for n in range(len(hashes)):  # `hashing.random_bits`
            state = (first + np.uint64(n)) * np.uint64(GOLDEN_GAMMA) + start
            state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
            state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
            hashes[n] = state ^ state >> np.uint64(31)
        for column in range(n_columns):
            rows[row, column] += np.float32(noise[column]) * unit


def add_noise(
    rows: np.ndarray, n_columns: int, keys: np.ndarray, amplitude: float, seed: int, stream: int
) -> None:
    """Add uniform noise from `-amplitude` to `amplitude` to the first `n_columns` of each row.

    A row's noise depends on its uint32 key, and not on its position. Each 64-bit hash gives four
    16-bit numbers.
    """
    _add_noise(rows, n_columns, read_only(keys), salt(seed, stream), np.float32(amplitude / 2**15))


@kernel
def _set_steps(rows: np.ndarray, settings: np.ndarray) -> None:
    rate, bias_rate, penalty, bias_penalty, bias_floor, prior_count, damping_count = settings
    one, half = np.float32(1), np.float32(0.5)
    for row in range(len(rows)):
        scalars = rows[row, -LANES:]
        damping = np.sqrt(min(one, damping_count / scalars[COUNT]))
        prior_ratio = prior_count / scalars[COUNT]
        step, bias_step = rate * damping, bias_rate * damping
        scalars[STEP] = step
        scalars[BIAS_STEP] = bias_step
        scalars[DECAY] = min(step * penalty * (one + prior_ratio), half)
        scalars[BIAS_DECAY] = min(bias_step * bias_penalty * (bias_floor + prior_ratio), half)


def set_steps(rows: np.ndarray, steps: StepSettings) -> None:
    """Write each row's step sizes and weight decays into its scalars. See `StepSettings`."""
    _set_steps(rows, as_float32(steps))


@kernel
def _apply_gradient(rows: np.ndarray, width: int, settings: np.ndarray) -> None:
    rate, penalty, penalty_per_rating, momentum = settings
    for row in range(len(rows)):
        factors, gradient = rows[row, :width], rows[row, width : 2 * width]
        row_penalty = penalty + penalty_per_rating * rows[row, COUNT - LANES]
        for f in range(width):
            velocity = gradient[f] - row_penalty * factors[f]
            factors[f] += rate * velocity
            gradient[f] = momentum * velocity


def apply_gradient(rows: np.ndarray, width: int, settings: tuple[float, ...]) -> None:
    """Take one step of batch gradient descent with momentum.

    `settings` are rate, penalty, penalty_per_rating and momentum. For a row with factors x,
    n ratings, and the sum g in its GRADIENT field::

        v  = g - (penalty + penalty_per_rating * n) * x
        x += rate * v
        g  = momentum * v
    """
    _apply_gradient(rows, width, as_float32(settings))


@kernel
def _scatter_scaled(
    rows: np.ndarray, first: int, scale: np.float32, targets: np.ndarray, out: np.ndarray
) -> bool:
    n_finite, last, start = 0, len(rows) - 1, np.uint64(first)
    for row in range(len(rows)):
        for column in range(0, out.shape[1], LANES):
            fetch_line(out, targets[min(row + PREFETCH_DISTANCE, last)], column)
        target = np.uint64(targets[row])
        for column in range(np.uint64(out.shape[1])):
            value = out[target, column] = rows[row, start + column] * scale
            n_finite += abs(value) < np.inf
    return n_finite == len(rows) * out.shape[1]


def scatter_scaled(
    rows: np.ndarray, targets: np.ndarray, out: np.ndarray, first: int, scale: float
) -> bool:
    """Do `out[targets] = rows[:, first : first + n] * scale`, for an `out` of n columns.

    Returns whether all of the results are finite.
    """
    return bool(_scatter_scaled(read_only(rows), first, np.float32(scale), read_only(targets), out))
