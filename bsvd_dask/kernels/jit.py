"""How every CPU kernel is compiled."""

from collections.abc import Callable
from typing import Any

import numba
import numba.extending
import numpy as np


def kernel(function: Callable[..., Any], *variant: int, **options: Any) -> Any:
    """Compile `function` on first use, to run without the GIL, and keep the result on disk.

    A closure passes what it captures as `variant`. That gives it cache files of its own: numba
    numbers those of one function without a lock, so two processes could swap their kernels.
    """
    function.__qualname__ += "".join(f"_{number}" for number in variant)
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        return numba.njit(**options)(function)


def intrinsic(definition: Callable[..., Any]) -> Any:
    """A function written as LLVM IR. Kernels call it without its first argument."""
    return numba.extending.intrinsic(prefer_literal=True)(definition)


def read_only(array: np.ndarray) -> np.ndarray:
    """A contiguous, read-only view.

    Arrays from pandas, Arrow or another worker may be read-only, which to numba is another type.
    Passing every input this way compiles each kernel once.
    """
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
