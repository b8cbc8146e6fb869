"""How much work a GPU fit without lists leaves to the CPU, and what it transfers. It needs no GPU.

The fit runs on the tests' emulator, which counts the time within every call to CuPy, transfers
included. That time is left out. The emulator would take hours for the package's own kernels, so the
CPU's take their place, within such calls.
"""

import argparse
import sys
import time
from importlib import import_module
from pathlib import Path

import numpy as np
from common import header, row, synthetic

from bsvd_dask import BlockSVD, datasets
from bsvd_dask.factors.part import Factors
from bsvd_dask.kernels.transfer import map_arrays
from bsvd_dask.training import self_test

sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "emulator"))
cupy = import_module("cupy")

REPLACED = {
    "baseline": ["add_residual_sums", "leave_one_out_sums"],
    "probe": ["calibration_sums", "move_probe_last"],
    "rows": ["add_noise", "divide", "multiply", "scatter_scaled", "set_steps", "subtract"],
    "score": ["score_block"],
    "sgd": ["sgd_block"],
    "sorting": ["bincount", "sort_by_keys", "sort_by_pair"],
}


def as_gpu_call(function):
    @cupy.state.gpu_call
    def call(*args, **options):
        args, options = map_arrays(cupy.values_of, (args, options), cupy.ndarray)
        return map_arrays(cupy.ndarray, function(*args, **options), np.ndarray)

    return call


def stand_in_for_gpu():
    cupy.gpu.memory = 80 * 10**9
    self_test._training_problem = lambda *_: None  # it runs once in a process, and on 1,500 ratings
    for module, names in REPLACED.items():
        on_cpu, on_gpu = (import_module(f"bsvd_dask.kernels.{d}.{module}") for d in ("cpu", "cuda"))
        for name in names:
            setattr(on_gpu, name, as_gpu_call(getattr(on_cpu, name)))


def measure(ratings):
    gpu = cupy.gpu
    gpu.seconds = gpu.calls = gpu.uploaded = gpu.downloaded = 0
    began = time.process_time()
    model = BlockSVD(device="cuda", ranking=False, verbose=False).fit(ratings)._model
    host_seconds = time.process_time() - began - gpu.seconds
    arrays = [array for side in model[Factors].sides for array in (side.factors, side.bias)]
    arrays += model.users.rated.triple if model.users.rated else ()
    up = f"{gpu.uploaded / 1e6:,.0f} ({ratings.memory_usage(index=False).sum() / 1e6:,.0f})"
    down = f"{gpu.downloaded / 1e6:,.0f} ({sum(array.nbytes for array in arrays) / 1e6:,.0f})"
    return f"{host_seconds:.2f}", f"{gpu.calls:,}", up, down


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=datasets.SHAPES, default=["S100M", "W50M"])
    names = parser.parse_args().sets
    stand_in_for_gpu()
    measure(datasets.make_ratings(3000, 1000, 200_000))  # load the kernels
    header("Set", "CPU seconds", "Calls to the GPU", "MB up (the input)", "MB down (the model)")
    for name in names:
        row(name, *measure(synthetic(name)))
