"""Which devices this process has. Nothing touches CUDA until one of these is called."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any


@cache
def gpu_problem() -> str | None:
    """Why this process cannot train on a GPU, with the cure, or None if it can."""
    if find_spec("cupy") is None:
        return 'CuPy is not installed. Install this package with its extra: pip install ".[gpu]"'
    try:
        cuda = import_module("bsvd_dask.kernels.cuda")
        if not cuda.describe():
            return "no GPU is visible. Check CUDA_VISIBLE_DEVICES and nvidia-smi"
        cuda.check()
    except Exception as error:  # CuPy has no one class for a missing driver, library or compiler
        return (
            f"CUDA does not work ({str(error).strip()}). Check with nvidia-smi that there is a GPU "
            "with a driver for CUDA 13, and that CUDA_VISIBLE_DEVICES does not hide it"
        )
    return None


def has_gpu() -> bool:
    """Whether this process can train on a GPU."""
    return gpu_problem() is None


def device(name: str) -> Any:
    """The module with a device's kernels.

    Pins are soft, so Dask may hand a GPU's task to a worker without one. The CPU then stands in,
    and gives the same bits.
    """
    return import_module(f"bsvd_dask.kernels.{'cuda' if name == 'cuda' and has_gpu() else 'cpu'}")
