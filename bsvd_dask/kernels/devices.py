"""The interface that the CPU and the GPU share, and the choice between them.

Importing this module does not import CuPy or touch CUDA. Asking about a GPU does.
"""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol, TypeAlias, cast

from bsvd_dask.kernels.memory import (
    ClipBounds,
    RowLayout,
    ScoreSettings,
    ScoreSums,
    StepSettings,
    TiledBlock,
)

Stripe: TypeAlias = Any  # see memory.py; a NumPy array, or on a GPU a `cuda.DeviceArray`


class Device(Protocol):
    """The functions of a device. The modules cpu.py and cuda.py each implement them."""

    def put(self, stripe: Stripe, *, copy: bool) -> Stripe:
        """Return the stripe on this device. With `copy`, it shares no memory with the input."""

    def spill_if_low(self, stripe: Stripe) -> Stripe:
        """Return the stripe, moved to main memory if the device is low on memory."""

    def cache_block(self, block: TiledBlock) -> TiledBlock:
        """Return the block, moved to the device if there is room to keep it there."""

    def set_steps(self, stripe: Stripe, row_layout: RowLayout, steps: StepSettings) -> None:
        """Write each row's step sizes and weight decays for an epoch, in place."""

    def sgd_block(
        self,
        block: TiledBlock,
        users: Stripe,
        items: Stripe,
        row_layout: RowLayout,
        clip_bounds: ClipBounds,
        threads: int,
    ) -> int:
        """Make one SGD pass in place, and return the sum of squared errors in fixed point."""

    def score_block(
        self,
        block: TiledBlock,
        users: Stripe,
        items: Stripe,
        row_layout: RowLayout,
        settings: ScoreSettings,
    ) -> ScoreSums:
        """Predict the block's ratings and sum the errors. Nothing changes."""


@cache
def gpu_problem() -> str | None:
    """Return why this process cannot train on a GPU, with the cure, or None if it can."""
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
    """Return whether this process can train on a GPU."""
    return gpu_problem() is None


def describe_gpus() -> list[str]:
    """Return the name and the memory of each GPU that this process can train on."""
    return list(import_module("bsvd_dask.kernels.cuda").describe()) if has_gpu() else []


def device(name: str) -> Device:
    """Return the device called "cpu" or "cuda".

    A task's placement is only a preference, so Dask may run a GPU's task on a worker without one.
    The CPU is then returned instead, and gives the same bits.
    """
    module = "cuda" if name == "cuda" and has_gpu() else "cpu"
    return cast(Device, import_module(f"bsvd_dask.kernels.{module}"))
