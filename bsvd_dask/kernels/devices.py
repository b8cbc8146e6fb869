"""The interface that the CPU and the GPU share, and how a task gets either by its name.

A device's name is "cpu", "cuda" for a process's first GPU, or "cuda:N" for its GPU number N.

Importing this module does not import CuPy or touch CUDA. Asking about a GPU does.
"""

import os
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol, TypeAlias, cast

import numpy as np

from bsvd_dask.kernels.cpu.sorting import Records
from bsvd_dask.kernels.memory import (
    ClipBounds,
    RowLayout,
    ScoreSettings,
    ScoreSums,
    SortedRecords,
    SortKeys,
    StepSettings,
    TiledBlock,
)

Stripe: TypeAlias = Any  # see memory.py; a NumPy array, or on a GPU a `cuda_runtime.DeviceArray`

MAX_GPU_STRIPES = 2**10  # in one block; a large GPU runs about so many thread blocks at once
GPU_SORT_BYTES = 64  # for each rating of a block: its records twice, keys, order and scratch space

# For the estimates behind device="auto".
CPU_SCALING = 0.75  # n threads are n to this power times as fast as one
GPU_START_SECONDS = 1.0  # to create a context, and to load the kernels


class Device(Protocol):
    """The functions of a device. The modules cpu.py and cuda.py each implement them."""

    def put(self, stripe: Stripe, *, copy: bool) -> Stripe:
        """Return the stripe on this device. With `copy`, it shares no memory with the input."""

    def spill_if_low(self, stripe: Stripe) -> Stripe:
        """Return the stripe, moved to main memory if the device is low on memory."""

    def cache_block(self, block: TiledBlock) -> TiledBlock:
        """Return the block, moved to the device if there is room to keep it there."""

    def sort_records(self, pieces: Sequence[Records], keys: SortKeys) -> SortedRecords:
        """Join records (sorting.py) and sort them on this device.

        The positions are the number of ratings below each of `keys.boundaries`.
        """

    def find_probe(
        self, block: TiledBlock, user_groups: np.ndarray, item_groups: np.ndarray, copy: bool
    ) -> SortedRecords:
        """Put each sub-block's probe ratings last, and return where they start (probe.py).

        Without `copy`, the block's records may be reordered in place.
        """

    def fetch_sub_blocks(self, block: TiledBlock) -> TiledBlock:
        """Return the block in main memory. Ratings that lie in no sub-block may be left out."""

    # The next two add to an array of the side `axis` that is in main memory, in place.

    def add_residual_sums(
        self, block: TiledBlock, axis: int, mean: float, own: np.ndarray, other: np.ndarray
    ) -> None:
        """Add a block's ratings to the sums of the baseline (baseline.py)."""

    def spmm_block(
        self, block: TiledBlock, axis: int, out: np.ndarray, dense: np.ndarray, threads: int
    ) -> None:
        """For each rating, do `out[row] += dense[column]`."""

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
    if os.environ.get("BSVD_GPU") == "0":
        return "BSVD_GPU=0 turns GPUs off. Unset it"
    if find_spec("cupy") is None:
        return 'CuPy is not installed. Install this package with its extra: pip install ".[gpu]"'
    try:
        from bsvd_dask.kernels.cuda import device as cuda
        from bsvd_dask.kernels.cuda import runtime as cuda_runtime

        if not cuda_runtime.describe():
            return "no GPU is visible. Check CUDA_VISIBLE_DEVICES and nvidia-smi"
        cuda.check()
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
    if not has_gpu():
        return []
    from bsvd_dask.kernels.cuda import runtime as cuda_runtime

    return cuda_runtime.describe()


def current_gpu() -> str:
    """Return the name of the GPU that CuPy uses in this thread. The process must have one."""
    from bsvd_dask.kernels.cuda import runtime as cuda_runtime

    return f"cuda:{cuda_runtime.current_index()}"


def gpu_memory() -> int:
    """Return the bytes of memory of this thread's GPU. The process must have one."""
    from bsvd_dask.kernels.cuda import runtime as cuda_runtime

    return cuda_runtime.total_memory()


def release_gpu_memory() -> None:
    """Give back what CuPy keeps for reuse: GPU memory, and pinned main memory."""
    from bsvd_dask.kernels.cuda import runtime as cuda_runtime

    cuda_runtime.release_memory()


def device(name: str) -> Device:
    """Return the device called `name`, and make this thread use it. Every task must call this."""
    if name == "cpu":
        return cast(Device, import_module("bsvd_dask.kernels.cpu.device"))
    from bsvd_dask.kernels.cuda import runtime as cuda_runtime

    cuda_runtime.select(int(name.partition(":")[2] or 0))
    return cast(Device, import_module("bsvd_dask.kernels.cuda.device"))
