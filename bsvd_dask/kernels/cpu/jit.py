"""Just-in-time compilation with numba: the decorators that every CPU kernel uses."""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numba
import numba.extending
import numpy as np
from llvmlite import ir

from bsvd_dask.kernels.cpu.cache import cache_on_disk

# What an intrinsic's code generator gets from numba, which has no public names for the first two.
Context: TypeAlias = Any
Signature: TypeAlias = Any
Arguments: TypeAlias = Sequence[ir.Value]
Intrinsic: TypeAlias = tuple[Signature, Callable[..., ir.Value | None]]  # with its code generator


def kernel(function: Callable[..., object], *variant: int, **options: Any) -> Any:
    """Compile `function` on first use, to run without the GIL, and cache the result on disk.

    `options` go to `numba.njit`. For a closure, pass the integers that it captures as `variant`,
    so that each variant gets its own cache entry.
    """
    function.__qualname__ += "".join(f"_{number}" for number in variant)
    dispatcher = numba.njit(nogil=True, error_model="numpy", **options)(function)
    module = function.__module__.rpartition(".")[2]
    cache_on_disk(dispatcher, re.sub(r"[<>]", "", f"{module}.{function.__qualname__}"))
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
