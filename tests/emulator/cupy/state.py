"""The emulated GPU's settings and counters, and each thread's current device."""

import threading
import time
from collections import Counter
from functools import wraps
from types import SimpleNamespace

gpu = SimpleNamespace(memory=2**30, groups=16, order=0)  # see lanes.h for `order`
vars(gpu).update(used=0, peak=0, uploaded=0, downloaded=0, calls=0, seconds=0.0)
vars(gpu).update(launches=Counter(), pools_freed=Counter())
thread = threading.local()


class OutOfMemoryError(MemoryError):
    pass


class CUDARuntimeError(RuntimeError):
    pass


class CUDADriverError(RuntimeError):
    pass


class Device:
    """There are two. As in CUDA, every thread starts on the first."""

    def __init__(self, index=None):
        self.id = getattr(thread, "device", 0) if index is None else index
        self.attributes = {"MultiProcessorCount": 1}

    def use(self):
        thread.device = self.id

    def synchronize(self):
        pass


def allocate(n_bytes):
    if gpu.used + n_bytes > gpu.memory:
        raise OutOfMemoryError(f"Out of memory allocating {n_bytes} bytes")
    gpu.used += n_bytes
    gpu.peak = max(gpu.peak, gpu.used)


def free(n_bytes):
    gpu.used -= n_bytes


def gpu_call(function):
    """Count a function's calls and its CPU time as the GPU's."""

    @wraps(function)
    def call(*args, **options):
        if getattr(thread, "is_in_call", False):
            return function(*args, **options)
        thread.is_in_call, began = True, time.thread_time()
        try:
            return function(*args, **options)
        finally:
            thread.is_in_call = False
            gpu.calls += 1
            gpu.seconds += time.thread_time() - began

    return call
