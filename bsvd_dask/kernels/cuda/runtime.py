"""What all GPU code needs from CuPy: choosing the device, moving arrays, and launching kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import cupy
import numpy as np
from numpy.typing import DTypeLike

from bsvd_dask.kernels.cuda import source as cuda_source
from bsvd_dask.kernels.cuda.source import Program
from bsvd_dask.kernels.devices import MAX_GPU_STRIPES

_MAX_GRID = 2**20  # thread blocks; every kernel strides over any further work
_RESERVED_SHARED_BYTES = 1024  # that CUDA itself takes for each thread block
_MAX_GROUPS_PER_PROCESSOR = 16  # on sm_75


class DeviceArray:
    """An array in GPU memory. Whenever Dask transfers or spills it, it becomes a NumPy array."""

    def __init__(self, array: "cupy.ndarray") -> None:
        self.array = array
        self.shape, self.nbytes = array.shape, array.nbytes

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.array.get(), dtype)

    def __reduce__(self) -> tuple[object, ...]:
        return np.asarray, (self.array.get(),)

    def __sizeof__(self) -> int:
        """The size from which Dask's scheduler prices a transfer."""
        return int(self.nbytes)

    @property
    def __cuda_array_interface__(self) -> object:
        """This makes dask-cuda count the array as GPU memory, and not as main memory."""
        return self.array.__cuda_array_interface__


def describe() -> list[str]:
    """Return the name and memory of each visible GPU. Raises if there is no driver."""
    runtime = cupy.cuda.runtime
    cards = map(runtime.getDeviceProperties, range(runtime.getDeviceCount()))
    return [f"{card['name'].decode()}, {card['totalGlobalMem'] / 2**30:.0f} GiB" for card in cards]


def current_index() -> int:
    """Return the number of this thread's GPU."""
    return int(cupy.cuda.Device().id)


def select(index: int) -> None:
    """Make this thread use a GPU. CuPy's current device is per thread, and starts as number 0."""
    cupy.cuda.Device(index).use()


def total_memory() -> int:
    """Return the GPU's memory in bytes."""
    return int(cupy.cuda.runtime.memGetInfo()[1])


def has_room(n_bytes: int, free_share: float) -> bool:
    """Return whether `n_bytes` more would leave at least `free_share` of the GPU's memory free."""
    free, total = cupy.cuda.runtime.memGetInfo()
    free += cupy.get_default_memory_pool().free_bytes()
    return bool(free - n_bytes >= free_share * total)


def release_memory() -> None:
    """Give back the GPU memory and the pinned main memory that CuPy's pools hold unused."""
    cupy.get_default_memory_pool().free_all_blocks()
    cupy.get_default_pinned_memory_pool().free_all_blocks()


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Turn CuPy's error into one that names the cures. This also works as a decorator."""
    try:
        yield
    except cupy.cuda.memory.OutOfMemoryError as error:
        raise MemoryError(
            f"The GPU is out of memory ({error}). Raise n_blocks, so that it holds less at a "
            'time; free what other programs hold there; or pass device="cpu".'
        ) from None


def on_gpu(array: np.ndarray | DeviceArray) -> "cupy.ndarray":
    """Return a C-contiguous CuPy array, which is a copy unless `array` is on the GPU already."""
    if isinstance(array, DeviceArray):
        return array.array
    # `cupy.asarray` would first copy all of it into pinned memory, which CuPy's pool then keeps.
    uploaded = cupy.empty(array.shape, array.dtype)
    uploaded.set(array)
    return uploaded


def _cache_bytes() -> int:
    """Return the most shared memory per group with which all groups of a sweep can run at once."""
    attributes = cupy.cuda.Device().attributes
    groups_wanted = -(-MAX_GPU_STRIPES // attributes["MultiProcessorCount"])
    groups = min(groups_wanted, _MAX_GROUPS_PER_PROCESSOR)
    available = attributes["MaxSharedMemoryPerMultiprocessor"] // groups - _RESERVED_SHARED_BYTES
    return int(min(available, cuda_source.MAX_CACHE_BYTES))


@cache
def _module(program: Program, device_index: int) -> "cupy.RawModule":
    return cupy.RawModule(
        code=cuda_source.source(program.file),
        options=program.options(_cache_bytes()),
        enable_cooperative_groups=program.cooperative,
    )


class Kernel:
    """A kernel that is compiled and loaded on this thread's GPU."""

    def __init__(self, program: Program, name: str) -> None:
        self._function = _module(program, current_index()).get_function(name)
        self._threads, self._max_blocks = program.threads, _MAX_GRID
        if program.cooperative:  # all its thread blocks must fit on the GPU together
            per_processor = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
                self._function.kernel.ptr, program.threads, 0
            )
            self._max_blocks = per_processor * cupy.cuda.Device().attributes["MultiProcessorCount"]

    def launch(self, n_blocks: int, *args: object) -> None:
        """Start the kernel with up to `n_blocks` thread blocks. This does not wait for its end."""
        self._function((max(min(n_blocks, self._max_blocks), 1),), (self._threads,), args)


@cache
def _kernel(program: Program, name: str, device_index: int) -> Kernel:
    return Kernel(program, name)


def kernel(program: Program, name: str) -> Kernel:
    """Return a program's kernel for this thread's GPU, compiling it on first use."""
    return _kernel(program, name, current_index())
