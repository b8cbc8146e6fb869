"""Which devices this process has. Nothing touches CUDA until one of these is called."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol, TypeAlias, cast

from bsvd_dask.kernels.memory import ClipBounds, RowLayout, StepSettings, TiledBlock

Stripe: TypeAlias = Any  # a NumPy array, or on a GPU a `cuda.Resident`


class Device(Protocol):
    """The functions that sgd.py has for the CPU, and cuda.py for a GPU."""

    def put(self, stripe: Stripe, *, copy: bool) -> Stripe: ...

    def park(self, stripe: Stripe) -> Stripe: ...

    def keep(self, block: TiledBlock) -> TiledBlock: ...

    def set_steps(self, stripe: Stripe, row_layout: RowLayout, steps: StepSettings) -> None: ...

    def sgd_block(
        self,
        block: TiledBlock,
        users: Stripe,
        items: Stripe,
        row_layout: RowLayout,
        clip_bounds: ClipBounds,
        threads: int,
    ) -> int: ...

    def score_block(
        self,
        block: TiledBlock,
        users: Stripe,
        items: Stripe,
        row_layout: RowLayout,
        settings: tuple[float, ...],
    ) -> list[int]: ...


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


def describe_gpus() -> list[str]:
    """The name and the memory of each GPU that this process can train on."""
    return list(import_module("bsvd_dask.kernels.cuda").describe()) if has_gpu() else []


def device(name: str) -> Device:
    """The module with a device's kernels.

    Pins are soft, so Dask may hand a GPU's task to a worker without one. The CPU then stands in,
    and gives the same bits.
    """
    module = "cuda" if name == "cuda" and has_gpu() else "sgd"
    return cast(Device, import_module(f"bsvd_dask.kernels.{module}"))
