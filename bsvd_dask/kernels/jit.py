"""Just-in-time compilation with numba: the decorators that every CPU kernel uses."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numba
import numba.extending
import numpy as np
from llvmlite import ir
from numba.core.typing import Signature

from bsvd_dask.kernels.cache import SafeCache

Arguments: TypeAlias = Sequence[ir.Value]  # of a call, as an intrinsic's code generator gets them
Intrinsic: TypeAlias = tuple[Signature, Callable[..., ir.Value | None]]  # with its code generator


def kernel(function: Callable[..., object], *variant: int, **options: Any) -> Any:
    """Compile `function` on first use, to run without the GIL, and cache the result on disk.

    `options` go to `numba.njit`. For a closure, pass the integers that it captures as `variant`,
    so that each variant gets its own cache files. numba numbers the cache files of one function
    without a lock, and two processes that compile different variants could otherwise swap them.

    In a kernel, write a loop for NumPy's reductions and searches, such as `sum` or `searchsorted`.
    Loading a kernel that calls one makes numba import SciPy, which slows the start of a command.
    """
    function.__qualname__ += "".join(f"_{number}" for number in variant)
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    dispatcher = numba.njit(**options)(function)
    with suppress(RuntimeError):  # neither the package's folder nor the user's cache can be written
        dispatcher._cache = SafeCache(function)  # as `cache=True` does with numba's own class
    return dispatcher


def intrinsic(definition: Callable[..., Intrinsic]) -> Any:
    """Define a numba intrinsic: a function for kernels to call, whose body is emitted as LLVM IR.

    `definition` runs at compile time. It gets numba's typing context and the types of the call's
    arguments, and returns the signature and a function that generates the code.
    """
    return numba.extending.intrinsic(prefer_literal=True)(definition)


def read_only(array: np.ndarray) -> np.ndarray:
    """Return a contiguous, read-only view of `array`, or of a copy if it is not contiguous.

    Arrays from pandas, Arrow or another worker may be read-only, which to numba is another type.
    Passing every input this way compiles each kernel once.
    """
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
