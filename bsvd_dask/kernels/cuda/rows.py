"""Work on each row of a stripe by itself, on a GPU."""

from functools import partial

import cupy
import numpy as np

from bsvd_dask.kernels.cuda import source
from bsvd_dask.kernels.cuda.runtime import kernel
from bsvd_dask.kernels.hashing import salt
from bsvd_dask.kernels.memory import StepSettings, as_float32


def _strided(array: cupy.ndarray, shape: tuple[int, ...]) -> tuple[object, ...]:
    """Return the address of a float32 array, and its two strides if it is broadcast to `shape`."""
    assert array.dtype == np.float32
    strides = [stride // 4 for stride in cupy.broadcast_to(array, shape).strides]
    return np.uint64(array.data.ptr), *[0, 0, *strides][-2:]


def _elementwise(
    operation: int, a: cupy.ndarray, b: cupy.ndarray | np.float32, out: cupy.ndarray | None = None
) -> cupy.ndarray:
    """Apply an operation of rows.cu. The result has the shape of `a`, and `out` may be `a`."""
    if isinstance(b, np.float32):
        b = cupy.full(1, b.view(np.int32), np.int32).view(np.float32)
    if out is None:
        out = cupy.empty(a.shape, np.float32)
    if a.size:
        operands = (number for array in (a, b, out) for number in _strided(array, a.shape))
        shape = (1, *a.shape)[-2:]
        kernel(source.ROWS, "elementwise").for_each(a.size, operation, *shape, *operands)
    return out


add, subtract, multiply, divide = (partial(_elementwise, operation) for operation in range(4))


def add_noise(
    rows: cupy.ndarray, n_columns: int, keys: cupy.ndarray, amplitude: float, seed: int, stream: int
) -> None:
    """Add uniform noise from `-amplitude` to `amplitude` to the first `n_columns` of each row."""
    noise = keys, salt(seed, stream).view(np.int64), np.float32(amplitude / 2**15)
    arguments = rows, *rows.shape, n_columns, *noise
    kernel(source.ROWS, "add_noise").for_each(len(rows) * n_columns, *arguments)


def set_steps(rows: cupy.ndarray, steps: StepSettings) -> None:
    """Write each row's step sizes and weight decays into its scalars."""
    kernel(source.ROWS, "set_steps").for_each(len(rows), rows, *rows.shape, *as_float32(steps))


def apply_gradient(rows: cupy.ndarray, width: int, settings: tuple[float, ...]) -> None:
    """Take one step of batch gradient descent with momentum."""
    arguments = rows, *rows.shape, width, *as_float32(settings)
    kernel(source.ROWS, "apply_gradient").for_each(len(rows) * width, *arguments)


def scatter_scaled(
    rows: cupy.ndarray, targets: cupy.ndarray, out: cupy.ndarray, first: int, scale: float
) -> bool:
    """Do `out[targets] = rows[:, first : first + n] * scale`. Return whether all is finite."""
    values = out[targets] = multiply(rows[:, first : first + out.shape[1]], np.float32(scale))
    return bool(np.isfinite(values).all())
