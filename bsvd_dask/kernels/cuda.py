"""The GPU as a `devices.Device`: moving arrays to it, and launching the CUDA kernels of sgd.cu.

It gives the same bits as cpu.py. This is the only module that imports CuPy.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import cupy
import numpy as np
from numpy.typing import DTypeLike

from bsvd_dask.kernels import cuda_source
from bsvd_dask.kernels.devices import Stripe
from bsvd_dask.kernels.fixed_point import join_halves
from bsvd_dask.kernels.memory import (
    LANES,
    ClipBounds,
    RowLayout,
    ScoreSettings,
    ScoreSums,
    StepSettings,
    TiledBlock,
    as_float32,
)

# A "group" is a CUDA thread block of LANES threads. Every GPU since sm_75 can run this many at once
# on each of its multiprocessors.
_GROUPS_PER_PROCESSOR = 16


class DeviceArray:
    """An array in GPU memory. Whenever Dask transfers or spills it, it becomes a NumPy array."""

    def __init__(self, array: "cupy.ndarray") -> None:
        self.array = array
        self.shape = array.shape

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.array.get(), dtype)

    def __reduce__(self) -> tuple[object, ...]:
        return np.asarray, (self.array.get(),)

    def __sizeof__(self) -> int:  # in main memory, which is what Dask manages
        return 256


def describe() -> list[str]:
    """Return the name and memory of each visible GPU. Raises if there is no driver."""
    runtime = cupy.cuda.runtime
    cards = map(runtime.getDeviceProperties, range(runtime.getDeviceCount()))
    return [f"{card['name'].decode()}, {card['totalGlobalMem'] / 2**30:.0f} GiB" for card in cards]


def check() -> None:
    """Raise unless kernels can be compiled and loaded in this process."""
    _kernel(RowLayout(0), "set_steps")


@contextmanager
def _explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except cupy.cuda.memory.OutOfMemoryError as error:
        raise MemoryError(
            f"The GPU is out of memory ({error}). Raise n_blocks, so that it holds less at a "
            'time; free what other programs hold there; or pass device="cpu".'
        ) from None


def _has_room(n_bytes: int, free_share: float) -> bool:
    """Return whether `n_bytes` more would leave at least `free_share` of the GPU's memory free."""
    free, total = cupy.cuda.runtime.memGetInfo()
    free += cupy.get_default_memory_pool().free_bytes()
    return bool(free - n_bytes >= free_share * total)


def put(stripe: Stripe, *, copy: bool) -> DeviceArray:
    """Return the array in GPU memory. With `copy`, the result never shares memory with it."""
    with _explain_out_of_memory():
        if not isinstance(stripe, DeviceArray):
            return DeviceArray(cupy.asarray(stripe, order="C"))
        return DeviceArray(stripe.array.copy()) if copy else stripe


def spill_if_low(stripe: DeviceArray) -> Stripe:
    """Return the stripe, or a copy in main memory if under a quarter of the GPU's is free."""
    return stripe if _has_room(0, 1 / 4) else np.asarray(stripe)


def cache_block(block: TiledBlock) -> TiledBlock:
    """Return the block in GPU memory, if that leaves room for the stripes.

    Otherwise it stays in main memory, and each epoch uploads it again.
    """
    if not _has_room(block.records.nbytes + block.sub_blocks.nbytes, 2 / 5):
        return block
    return TiledBlock._make(put(array, copy=False) for array in block)


@cache
def _module(row_layout: RowLayout) -> "cupy.RawModule":
    """Compile sgd.cu for one row layout."""
    options = cuda_source.options(row_layout)
    return cupy.RawModule(
        code=cuda_source.source(), options=options, enable_cooperative_groups=True
    )


@cache
def _kernel(row_layout: RowLayout, name: str) -> "cupy.RawKernel":
    return _module(row_layout).get_function(name)


def _launch(row_layout: RowLayout, name: str, max_groups: int, *args: object) -> None:
    """Launch a kernel with up to `max_groups` groups, but no more than can run at the same time."""
    capacity = _GROUPS_PER_PROCESSOR * cupy.cuda.Device().attributes["MultiProcessorCount"]
    n_groups = max(min(max_groups, capacity), 1)
    _kernel(row_layout, name)((n_groups,), (LANES,), args)


def _to_cupy(array: Stripe) -> "cupy.ndarray":
    return put(array, copy=False).array


def set_steps(stripe: DeviceArray, row_layout: RowLayout, steps: StepSettings) -> None:
    """Write each row's step sizes and weight decays into its scalars, as `sgd.set_steps` does."""
    n_rows, n_floats = stripe.shape[0] - 1, stripe.shape[1] - LANES
    arguments = stripe.array, np.int64(n_rows), np.int32(n_floats), *as_float32(steps)
    _launch(row_layout, "set_steps", -(-n_rows // LANES), *arguments)


def sgd_block(
    block: TiledBlock,
    users: DeviceArray,
    items: DeviceArray,
    row_layout: RowLayout,
    clip_bounds: ClipBounds,
    threads: int = 1,
) -> int:
    """Make one SGD pass over a block, as `sgd.sgd_block` does. `threads` has no effect here."""
    n_stripes, n_ratings = block.sub_blocks.shape[0], block.records.shape[1]
    groups_own_users = users.shape[0] < items.shape[0]
    waves_done = _to_cupy(np.zeros(n_stripes, np.int32))
    squared_errors = _to_cupy(np.zeros(2, np.uint64))
    arguments = (
        _to_cupy(block.records),
        np.int64(n_ratings),
        _to_cupy(block.sub_blocks),
        np.int32(n_stripes),
        np.int32(groups_own_users),
        users.array,
        items.array,
        *as_float32(clip_bounds),
        waves_done,
        squared_errors,
    )
    _launch(row_layout, "sgd", n_stripes, *arguments)
    return join_halves(*squared_errors.get())


def score_block(
    block: TiledBlock, users: Stripe, items: Stripe, row_layout: RowLayout, settings: ScoreSettings
) -> ScoreSums:
    """Predict a block's ratings and sum the errors, as `cpu.score_block` does."""
    n_ratings = block.records.shape[1]
    has_time_terms = block.records.shape[0] > 3
    totals = _to_cupy(np.zeros(5, np.uint64))
    arguments = (
        _to_cupy(block.records),
        np.int64(n_ratings),
        np.int32(has_time_terms),
        _to_cupy(users),
        _to_cupy(items),
        *as_float32(settings),
        totals,
    )
    _launch(row_layout, "score", n_ratings, *arguments)
    return ScoreSums.from_halves(*totals.get())
