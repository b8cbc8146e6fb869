"""A GPU as a device, with the functions of `cpu.py`. The only module that imports CuPy."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import cupy
import numpy as np

from bsvd_dask.kernels import cuda_source
from bsvd_dask.kernels.fixed_point import join_halves
from bsvd_dask.kernels.memory import (
    LANES,
    ClipBounds,
    RowLayout,
    StepSettings,
    TiledBlock,
    as_float32,
)

_GROUPS_PER_PROCESSOR = 16  # what every GPU since sm_75 can hold at once


class Resident:
    """An array on the GPU. Whenever Dask moves or spills it, it turns into NumPy."""

    def __init__(self, array: Any) -> None:
        self.array, self.shape = array, array.shape

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.array.get(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.array.get(),)

    def __sizeof__(self) -> int:  # in the host's memory, which is what Dask manages
        return 256


def describe() -> list[str]:
    """The GPUs that this process sees. Raises if there is no driver."""
    runtime = cupy.cuda.runtime
    cards = map(runtime.getDeviceProperties, range(runtime.getDeviceCount()))
    return [f"{card['name'].decode()}, {card['totalGlobalMem'] / 2**30:.0f} GiB" for card in cards]


def check() -> None:
    """Raise unless kernels can be compiled and loaded here."""
    _kernel(RowLayout(0), "set_steps")


@contextmanager
def _memory_explained() -> Iterator[None]:
    try:
        yield
    except cupy.cuda.memory.OutOfMemoryError as error:
        raise MemoryError(
            f"The GPU is out of memory ({error}). Raise n_blocks, so that it holds less at a "
            'time; free what other programs hold there; or pass device="cpu".'
        ) from None


def _has_room(size: int, spare: float) -> bool:
    """Whether `size` more bytes would leave the share `spare` of the GPU's memory free."""
    free, total = cupy.cuda.runtime.memGetInfo()
    return bool(free + cupy.get_default_memory_pool().free_bytes() - size >= spare * total)


def put(stripe: Any, *, copy: bool) -> Resident:
    """An array from anywhere, here. With `copy`, changing it leaves the original as it is."""
    with _memory_explained():
        if not isinstance(stripe, Resident):
            return Resident(cupy.asarray(stripe, order="C"))
        return Resident(stripe.array.copy()) if copy else stripe


def park(stripe: Resident) -> Any:
    """A stripe stays here for its next block, unless memory is short."""
    return stripe if _has_room(0, 1 / 4) else np.asarray(stripe)


def keep(block: TiledBlock) -> Any:
    """A block stays here if it leaves room for stripes. Otherwise each epoch sends it again."""
    if not _has_room(block.records.nbytes + block.cells.nbytes, 2 / 5):
        return block
    return TiledBlock._make(put(array, copy=False) for array in block)


@cache
def _module(row_layout: RowLayout) -> Any:
    options = cuda_source.options(row_layout)
    return cupy.RawModule(
        code=cuda_source.source(), options=options, enable_cooperative_groups=True
    )


@cache
def _kernel(row_layout: RowLayout, name: str) -> Any:
    return _module(row_layout).get_function(name)


def _launch(row_layout: RowLayout, name: str, most_groups: int, *args: Any) -> None:
    resident = _GROUPS_PER_PROCESSOR * cupy.cuda.Device().attributes["MultiProcessorCount"]
    _kernel(row_layout, name)((max(min(most_groups, resident), 1),), (LANES,), args)


def _here(*arrays: Any) -> list[Any]:
    return [put(array, copy=False).array for array in arrays]


def set_steps(stripe: Resident, row_layout: RowLayout, pace: StepSettings) -> None:
    """Work out each row's steps and decays for an epoch."""
    n_rows, floats = stripe.shape[0] - 1, stripe.shape[1] - LANES
    sizes = np.int64(n_rows), np.int32(floats)
    _launch(row_layout, "set_steps", -(-n_rows // LANES), stripe.array, *sizes, *as_float32(pace))


def sgd_block(
    block: TiledBlock,
    users: Resident,
    items: Resident,
    row_layout: RowLayout,
    limits: ClipBounds,
    threads: int = 1,
) -> int:
    """Make one SGD pass over a block, in place. Returns the squared errors' sum, in fixed point."""
    side, n = block.cells.shape[0], block.records.shape[1]
    records, cells, waves_done, totals = _here(*block, np.zeros(side, "i4"), np.zeros(2, "u8"))
    grid = records, np.int64(n), cells, np.int32(side), np.int32(users.shape[0] < items.shape[0])
    _launch(
        row_layout,
        "sgd",
        side,
        *grid,
        users.array,
        items.array,
        *as_float32(limits),
        waves_done,
        totals,
    )
    return join_halves(*totals.get())


def score_block(
    block: TiledBlock, users: Any, items: Any, row_layout: RowLayout, settings: tuple[float, ...]
) -> list[int]:
    """Predict a block's ratings, and change nothing."""
    n = block.records.shape[1]
    records, *stripes, totals = _here(block.records, users, items, np.zeros(5, "u8"))
    sizes = np.int64(n), np.int32(block.records.shape[0] > 3)
    _launch(row_layout, "score", n, records, *sizes, *stripes, *as_float32(settings), totals)
    return [int(total) for total in totals.get()]
