"""What all GPU code needs from CuPy: choosing the device, moving arrays, and launching kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import cupy
import numpy as np

from bsvd_dask.errors import GpuError, GpuMemoryError
from bsvd_dask.kernels.cuda import source
from bsvd_dask.kernels.cuda.source import THREADS, Program
from bsvd_dask.kernels.transfer import DeviceArray, map_arrays

_MAX_GRID = 2**20  # thread blocks; every kernel strides over any further work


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


def free_memory() -> int:
    """Return the bytes that this process can still allocate on the GPU."""
    return int(cupy.cuda.runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes())


def release_memory() -> None:
    """Give back the GPU memory and the pinned main memory that CuPy's pools hold unused."""
    cupy.get_default_memory_pool().free_all_blocks()
    cupy.get_default_pinned_memory_pool().free_all_blocks()


@contextmanager
def explaining_errors() -> Iterator[None]:
    """Turn CuPy's errors into ones that name the cures. This also works as a decorator."""
    cuda = cupy.cuda
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, GpuError):
            raise
        # The errors of a sort come from Thrust, and have Python's own classes.
        if isinstance(error, cuda.memory.OutOfMemoryError) or "bad_alloc" in str(error):
            raise GpuMemoryError(
                f"The GPU is out of memory ({error}). Free what other programs hold there; in a "
                'fit of ratings, raise n_blocks; or pass device="cpu".',
                "n_blocks",
                "device",
            ) from None
        is_from_cuda = isinstance(
            error, cuda.runtime.CUDARuntimeError | cuda.driver.CUDADriverError
        )
        if not (is_from_cuda or "cudaError" in str(error)):
            raise
        raise GpuError(
            f"The GPU failed ({error}). A kernel also fails so when it has waited too long for "
            'another part of itself. Run `bsvd doctor` in a new process, or pass device="cpu".',
            "device",
        ) from None


def on_gpu(array: np.ndarray | DeviceArray) -> cupy.ndarray:
    """Return a CuPy array, which is a C-contiguous copy unless `array` is on the GPU already.

    CuPy has no dates, so those become their int64 ticks.
    """
    if isinstance(array, DeviceArray):
        return array.array
    if array.dtype.kind == "M":
        array = array.view(np.int64)
    # `cupy.asarray` would first copy all of it into pinned memory, which CuPy's pool then keeps.
    uploaded = cupy.empty(array.shape, array.dtype)
    uploaded.set(np.require(array, requirements="C"))
    return uploaded


def upload(value: Any) -> Any:
    """Return `value` with each of its arrays on the GPU. One that occurs twice goes up once."""
    uploaded: dict[int, cupy.ndarray] = {}

    def once(array: np.ndarray | DeviceArray) -> cupy.ndarray:
        if id(array) not in uploaded:
            uploaded[id(array)] = on_gpu(array)
        return uploaded[id(array)]

    return map_arrays(once, value, (np.ndarray, DeviceArray))


@explaining_errors()
def run(function: Callable[..., object], args: Sequence[object], reserve: int) -> object:
    """Call `function` with every array among `args` on the GPU.

    The arrays in its result stay there as `DeviceArray`s if `reserve` bytes are still free.
    Otherwise they are moved to main memory.
    """
    result = function(*upload(list(args)))
    cupy.cuda.Device().synchronize()  # so that a kernel's error is this task's
    keep = DeviceArray if free_memory() >= reserve else cupy.ndarray.get
    return map_arrays(keep, result, cupy.ndarray)


@cache
def _module(program: Program, cooperative: bool, device_index: int) -> cupy.RawModule:
    code = source.source(program.file)
    return cupy.RawModule(code=code, options=program.options, enable_cooperative_groups=cooperative)


class Kernel:
    """A kernel that is compiled and loaded on this thread's GPU.

    It gets each Python `int` as a 64-bit integer, and each Python `float` as a double.
    """

    def __init__(self, program: Program, name: str, threads: int, cooperative: bool) -> None:
        self._function = _module(program, cooperative, current_index()).get_function(name)
        self._threads, self._max_blocks = threads, _MAX_GRID
        if cooperative:  # all its thread blocks must fit on the GPU together
            self._function.preferred_shared_memory_carveout = 100  # percent
            per_processor = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
                self._function.kernel.ptr, threads, 0
            )
            self._max_blocks = per_processor * cupy.cuda.Device().attributes["MultiProcessorCount"]

    def launch(self, n_blocks: int, *args: object) -> None:
        """Start the kernel with up to `n_blocks` thread blocks. This does not wait for its end."""
        self._function((max(min(n_blocks, self._max_blocks), 1),), (self._threads,), args)

    def for_each(self, count: int, *args: object) -> None:
        """Start a kernel whose FOR_EACH loop (arithmetic.cuh) has `count` steps."""
        self.launch(-(-count // self._threads), *args)


@cache
def _kernel(program: Program, name: str, threads: int, cooperative: bool, index: int) -> Kernel:
    return Kernel(program, name, threads, cooperative)


def kernel(
    program: Program, name: str, threads: int = THREADS, *, cooperative: bool = False
) -> Kernel:
    """Return a program's kernel for this thread's GPU, compiling it on first use.

    `threads` is the size of a thread block. Those of a `cooperative` kernel wait for each other.
    """
    return _kernel(program, name, threads, cooperative, current_index())
