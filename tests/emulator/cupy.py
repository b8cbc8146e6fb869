"""The part of CuPy that bsvd_dask uses, on the host. Kernels run through lanes.h.

It is stricter than CuPy: it refuses to mix in NumPy arrays, or arrays of another thread's device.
"""

import ctypes
import hashlib
import os
import re
import subprocess
import threading
import weakref
from collections import Counter
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

# The settings of the emulated GPU, and then what it counts.
gpu = SimpleNamespace(memory=2**30, groups=16, shared_memory=2**16, order=0)
vars(gpu).update(used=0, uploaded=0, downloaded=0, launches=Counter(), pools_freed=Counter())
_one_at_a_time = threading.Lock()
_thread = threading.local()
_KINDS = {np.float32: "f", np.float64: "d", np.int32: "i", np.int64: "l"}


class OutOfMemoryError(MemoryError):
    pass


class Device:
    """There are two. As in CUDA, every thread starts on the first."""

    def __init__(self, index=None):
        self.id = getattr(_thread, "device", 0) if index is None else index
        self.attributes = {
            "MultiProcessorCount": 1,
            "MaxSharedMemoryPerMultiprocessor": gpu.shared_memory,
        }

    def use(self):
        _thread.device = self.id


def _free(size):
    gpu.used -= size


def values_of(array):
    """The NumPy array behind a device array, which must be on this thread's device."""
    assert isinstance(array, ndarray), "CuPy takes no array from main memory here"
    assert array.device_id == Device().id, "the array is on another device"
    return array.values


def _operand(value):
    return value if isinstance(value, int | float | np.generic | slice) else values_of(value)


def _new_result(function):
    def apply(*args, **options):
        return ndarray(np.array(function(*map(_operand, args), **options)))

    return apply


class ndarray:
    """Like CuPy's, it is no NumPy array. Unlike CuPy's, it refuses pickle: Dask must not see it."""

    def __init__(self, values, base=None):
        self.values, self.base = values, base
        self.shape, self.nbytes = values.shape, values.nbytes
        self.device_id = Device().id if base is None else base.device_id
        self.__cuda_array_interface__ = values.__array_interface__
        if base is None:
            if gpu.used + values.nbytes > gpu.memory:
                raise OutOfMemoryError(f"Out of memory allocating {values.nbytes} bytes")
            gpu.used += values.nbytes
            weakref.finalize(self, _free, values.nbytes)

    def __getitem__(self, key):
        view = self.values[key]
        assert view.base is not None, "only slices are emulated"
        return ndarray(view, self)

    def __xor__(self, other):
        return _new_result(np.bitwise_xor)(self, other)

    def __matmul__(self, other):
        return _new_result(np.matmul)(self, other)

    def set(self, values):
        own = values_of(self)
        assert own.flags.c_contiguous
        assert (type(values), values.shape, values.dtype) == (np.ndarray, own.shape, own.dtype)
        gpu.uploaded += values.nbytes
        own[...] = values

    def get(self, out=None):
        gpu.downloaded += self.nbytes
        if out is None:
            return self.values.copy()
        assert (out.shape, out.dtype) == (self.shape, self.values.dtype)
        out[...] = self.values
        return out

    def copy(self):
        return ndarray(values_of(self).copy())

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __reduce__(self):
        raise TypeError("A device array was about to leave its process.")


def zeros(shape, dtype):
    return ndarray(np.zeros(shape, dtype))


def empty(shape, dtype):
    return ndarray(np.full(shape, 123, dtype))


take = _new_result(np.take)
searchsorted = _new_result(np.searchsorted)
argsort = _new_result(lambda keys: np.argsort(keys, kind="stable"))


@cache
def _compile(code, flags):
    exports = "".join(
        f"EXPORT({name})\n" for name in re.findall(r"__global__ .*? (\w+)\($", code, re.M)
    )
    # Fortified `_longjmp` refuses to change stacks.
    flags += "-std=c++17", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"
    header = Path(__file__).with_name("lanes.h")
    digest = hashlib.sha256(repr((header.read_text(), code, flags)).encode()).hexdigest()
    library = header.with_name("__pycache__") / f"{digest[:20]}.so"  # shared by all processes
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        command = ["g++", "-include", header, *flags, "-shared", "-fPIC", "-o", unfinished]
        subprocess.run([*command, "-x", "c++", "-"], input=code + exports, text=True, check=True)
        unfinished.replace(library)
    return ctypes.CDLL(library)


class RawKernel:
    def __init__(self, library, name, cooperative):
        self._entry = getattr(library, f"launch_{name}")
        self._name, self._cooperative = name, cooperative
        self.kernel = SimpleNamespace(ptr=id(self))

    def __call__(self, grid, block, args):
        assert grid[0] > 0
        assert grid[0] <= gpu.groups or not self._cooperative, "the launch must fit on the GPU"
        arrays = [values_of(arg) for arg in args if isinstance(arg, ndarray)]
        assert all(array.flags.c_contiguous for array in arrays), "kernels ignore strides"
        kinds = "".join("p" if isinstance(arg, ndarray) else _KINDS[type(arg)] for arg in args)
        cells = [np.array(a.values.ctypes.data if isinstance(a, ndarray) else a) for a in args]
        pointers = (ctypes.c_void_p * len(args))(*(cell.ctypes.data for cell in cells))
        with _one_at_a_time:
            gpu.launches[self._name] += 1
            how = grid[0], block[0], self._cooperative, gpu.order
            status = self._entry(pointers, kinds.encode(), *how)
        if status:
            raise RuntimeError(f"{self._name}: {('wrong arguments', 'deadlock')[status - 1]}")


class RawModule:
    def __init__(self, *, code, options, enable_cooperative_groups=False):
        with _one_at_a_time:
            self._library = _compile(code, tuple(o for o in options if o.startswith("-D")))
        self._cooperative = enable_cooperative_groups

    def get_function(self, name):
        return RawKernel(self._library, name, self._cooperative)


def _device_count():
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        raise RuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    return 2


def _pool(name):
    return SimpleNamespace(
        free_bytes=lambda: 0, free_all_blocks=lambda: gpu.pools_freed.update([name])
    )


def get_default_memory_pool():
    return _pool("device")


def get_default_pinned_memory_pool():
    return _pool("pinned")


cuda = SimpleNamespace(
    Device=Device,
    driver=SimpleNamespace(occupancyMaxActiveBlocksPerMultiprocessor=lambda *_: gpu.groups),
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    runtime=SimpleNamespace(
        getDeviceCount=_device_count,
        getDeviceProperties=lambda _: {"name": b"Emulator", "totalGlobalMem": gpu.memory},
        memGetInfo=lambda: (gpu.memory - gpu.used, gpu.memory),
    ),
)
