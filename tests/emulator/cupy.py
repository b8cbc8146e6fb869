"""The part of CuPy that bsvd_dask uses, on the host. Kernels run through lanes.h."""

import ctypes
import os
import re
import subprocess
import tempfile
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np

gpu = SimpleNamespace(
    memory=2**30, used=0, processors=1, order=0, launches=0, uploaded=0, downloaded=0
)
_one_at_a_time = threading.Lock()
_KINDS = {np.float32: "f", np.int32: "i", np.int64: "l"}


class OutOfMemoryError(MemoryError):
    pass


def _free(size):
    gpu.used -= size


class ndarray:
    """Like CuPy's, it is no NumPy array. Unlike CuPy's, it refuses pickle: Dask must not see it."""

    def __init__(self, values):
        if gpu.used + values.nbytes > gpu.memory:
            raise OutOfMemoryError(f"Out of memory allocating {values.nbytes} bytes")
        self._values, self.shape = values.copy(), values.shape
        gpu.used += values.nbytes
        weakref.finalize(self, _free, values.nbytes)

    def get(self):
        gpu.downloaded += self._values.nbytes
        return self._values.copy()

    def copy(self):
        return ndarray(self._values)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __reduce__(self):
        raise TypeError("A device array was about to leave its process.")


def asarray(values, dtype=None, order=None):
    assert isinstance(values, np.ndarray)
    gpu.uploaded += values.nbytes
    return ndarray(values)


class RawModule:
    def __init__(self, *, code, options, enable_cooperative_groups=False):
        self._cooperative = enable_cooperative_groups
        exports = "".join(
            f"EXPORT({name})\n" for name in re.findall(r"__global__ .*? (\w+)\($", code, re.M)
        )
        flags = [option for option in options if option.startswith("-D")]
        flags += ["-std=c++17", "-O1", "-ffp-contract=off", "-shared", "-fPIC", "-x", "c++", "-"]
        with tempfile.TemporaryDirectory() as folder:
            command = [
                "g++",
                "-include",
                Path(__file__).with_name("lanes.h"),
                *flags,
                "-o",
                f"{folder}/k.so",
            ]
            subprocess.run(command, input=code + exports, text=True, check=True)
            self._library = ctypes.CDLL(f"{folder}/k.so")

    def get_function(self, name):
        entry = getattr(self._library, f"launch_{name}")

        def launch(grid, block, args):
            assert self._cooperative
            assert 0 < grid[0] <= 16 * gpu.processors, "a cooperative launch must fit on the GPU"
            kinds = "".join("p" if isinstance(arg, ndarray) else _KINDS[type(arg)] for arg in args)
            cells = [np.array(a._values.ctypes.data if isinstance(a, ndarray) else a) for a in args]
            pointers = (ctypes.c_void_p * len(args))(*(cell.ctypes.data for cell in cells))
            with _one_at_a_time:
                gpu.launches += 1
                status = entry(pointers, kinds.encode(), grid[0], block[0], gpu.order)
            if status:
                raise RuntimeError(f"{name}: {('wrong arguments', 'deadlock')[status - 1]}")

        return launch


def _device_count():
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        raise RuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    return 1


def get_default_memory_pool():
    return SimpleNamespace(free_bytes=lambda: 0)


cuda = SimpleNamespace(
    Device=lambda: SimpleNamespace(attributes={"MultiProcessorCount": gpu.processors}),
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    runtime=SimpleNamespace(
        getDeviceCount=_device_count,
        getDeviceProperties=lambda _: {"name": b"Emulator", "totalGlobalMem": gpu.memory},
        memGetInfo=lambda: (gpu.memory - gpu.used, gpu.memory),
    ),
)
