"""Whether this process has a GPU, and how a task comes to use one.

A device's name is "cpu", "cuda" for a process's first GPU, or "cuda:N" for its GPU number N.

Importing this module does not import CuPy or touch CUDA. Asking about a GPU does.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TypeVar

import numpy as np

from bsvd_dask.errors import GpuError
from bsvd_dask.kernels.cuda import source
from bsvd_dask.kernels.transfer import to_host

Result = TypeVar("Result")

# For the estimates behind device="auto".
CPU_SCALING = 0.75  # n threads are n to this power times as fast as one
GPU_START_SECONDS = 0.7  # to import CuPy and create a context, as measured on an H100

_calling = threading.Lock()  # so that only one thread at a time holds scratch space on a GPU


def _runtime() -> ModuleType:
    return import_module("bsvd_dask.kernels.cuda.runtime")


@cache
def gpu_problem() -> str | None:
    """Return why this process cannot train on a GPU, with the cure, or None if it can."""
    if os.environ.get("BSVD_GPU") == "0":
        return "BSVD_GPU=0 turns GPUs off. Unset it"
    if find_spec("cupy") is None:
        return 'CuPy is not installed. Install this package with its extra: pip install ".[gpu]"'
    try:
        if not _runtime().describe():
            return "no GPU is visible. Check CUDA_VISIBLE_DEVICES and nvidia-smi"
        _runtime().kernel(source.SORTING, "bincount")
    except Exception as error:  # CuPy has no one class for a missing driver, library or compiler
        return (
            f"CUDA does not work ({str(error).strip()}). Check with nvidia-smi that there is a GPU "
            "with a driver for CUDA 13, that CUDA_VISIBLE_DEVICES does not hide it, and that "
            'this package has its extra: pip install ".[gpu]"'
        )
    return None


def has_gpu() -> bool:
    """Return whether this process can train on a GPU."""
    return gpu_problem() is None


def describe_gpus() -> list[str]:
    """Return the name and the memory of each GPU that this process can train on."""
    return _runtime().describe() if has_gpu() else []


def current_gpu() -> str:
    """Return the name of the GPU that CuPy uses in this thread. The process must have one."""
    return f"cuda:{_runtime().current_index()}"


def use_gpu(name: str) -> ModuleType:
    """Make this thread use the GPU called `name`, and return the module cuda/runtime.py."""
    runtime = _runtime()
    with runtime.explaining_errors():
        runtime.select(int(name.partition(":")[2] or 0))
    return runtime


def beside(like: object, value: Result) -> Result:
    """Return `value` with its arrays on the device of the array `like`."""
    moved: Result = value if isinstance(like, np.ndarray) else _runtime().upload(value)
    return moved


def call_on(name: str, function: Callable[..., Result], *args: object) -> Result:
    """Call `function` with the arrays among `args` on a device. Its result is in main memory.

    A process that has no GPU uses its CPU. A GPU gets back the memory that the call took.
    """
    if name == "cpu" or not has_gpu():
        return function(*args)
    runtime = use_gpu(name)
    with _calling, runtime.explaining_errors():
        try:
            result: Result = to_host(function(*runtime.upload(args)))
        finally:
            release_gpu_memory()
    return result


def free_gpu_memory() -> int:
    """Return the bytes that are free on this thread's GPU. The process must have one."""
    with _runtime().explaining_errors():
        return int(_runtime().free_memory())


def release_gpu_memory() -> None:
    """Give back what CuPy keeps for reuse: GPU memory, and pinned main memory."""
    with suppress(GpuError), _runtime().explaining_errors():  # a failed GPU answers nothing more
        _runtime().release_memory()


def problem_of(self_test: Callable[[], bool]) -> str | None:
    """Run a test of a GPU against the CPU. Return why it failed, or None if it passed."""
    try:
        return None if self_test() else "a small fit did not give the CPU's results"
    except GpuError:
        raise
    except Exception as error:  # CuPy has no one class for a missing library or compiler
        return f"a small fit raised {error!r}"


def failed_self_test(problem: str) -> GpuError:
    """Return the error for a `problem_of` a GPU."""
    cure = 'Update its driver and CuPy, or pass device="cpu".'
    return GpuError(f"The GPU failed its self-test: {problem}. {cure}", "device")
