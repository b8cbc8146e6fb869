"""CuPy's raw kernels. The CUDA source is compiled for the host, and runs through lanes.h."""

import ctypes
import hashlib
import os
import re
import subprocess
import threading
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from .arrays import ndarray, values_of
from .state import CUDARuntimeError, gpu, gpu_call

_one_at_a_time = threading.Lock()
# The C type of each kind of argument, in the letters of lanes.h. A uint64 is an address.
_KINDS = {np.float32: "f", float: "d", np.int32: "i", np.int64: "l", int: "l", np.uint64: "p"}


@cache
def _compile(code, flags):
    exports = "".join(
        f"EXPORT({name})\n" for name in re.findall(r"__global__ .*? (\w+)\($", code, re.M)
    )
    # Fortified `_longjmp` refuses to change stacks.
    flags += "-std=c++17", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"
    header = Path(__file__).parent.with_name("lanes.h")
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

    @gpu_call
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
        assert status != 1, f"{self._name} got arguments of the wrong types: {kinds}"
        if status:
            raise CUDARuntimeError(f"{self._name}: {('deadlock', 'trap')[status - 2]}")


class RawModule:
    def __init__(self, *, code, options, enable_cooperative_groups=False):
        with _one_at_a_time:
            self._library = _compile(code, tuple(o for o in options if o.startswith("-D")))
        self._cooperative = enable_cooperative_groups

    def get_function(self, name):
        return RawKernel(self._library, name, self._cooperative)
