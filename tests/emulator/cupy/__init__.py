"""The part of CuPy that bsvd_dask uses, on the host."""

import os
from types import SimpleNamespace

import numpy as np

from .arrays import FUNCTIONS, ndarray, values_of
from .kernels import RawKernel, RawModule
from .state import CUDADriverError, CUDARuntimeError, Device, OutOfMemoryError, gpu

__all__ = ["RawKernel", "RawModule", "gpu", "ndarray", "values_of"]

globals().update(FUNCTIONS)
minimum = np.minimum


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
    driver=SimpleNamespace(
        occupancyMaxActiveBlocksPerMultiprocessor=lambda *_: gpu.groups,
        CUDADriverError=CUDADriverError,
    ),
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    runtime=SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        getDeviceCount=_device_count,
        getDeviceProperties=lambda _: {"name": b"Emulator", "totalGlobalMem": gpu.memory},
        memGetInfo=lambda: (gpu.memory - gpu.used, gpu.memory),
    ),
)
