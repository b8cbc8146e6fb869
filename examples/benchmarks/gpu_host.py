"""How much work a GPU leaves to the CPU, and what is transferred. This needs no GPU.

The calls run on the tests' emulator, which counts the time within every call to CuPy, transfers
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
from threadpoolctl import threadpool_limits

from bsvd_dask import BlockSVD, datasets
from bsvd_dask.item_item import self_test as list_self_test
from bsvd_dask.kernels.cpu.gram import add_row_product
from bsvd_dask.kernels.transfer import map_arrays
from bsvd_dask.serving import search_device
from bsvd_dask.training import self_test

sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "emulator"))
cupy = import_module("cupy")

REPLACED = {
    "baseline": ["add_residual_sums", "leave_one_out_sums"],
    "csr": ["reduce_segments", "transpose_columns"],
    "gram": ["gram_product", "keep_largest_cooccurrences", "sample_rows", "sampled_product"],
    "probe": ["calibration_sums", "move_probe_last"],
    "rows": ["add_noise", "divide", "multiply", "scatter_scaled", "set_steps", "subtract"],
    "score": ["score_block"],
    "sddmm": ["sampled_dots"],
    "sequences": ["latest_baskets"],
    "sgd": ["sgd_block"],
    "sorting": ["bincount", "sort_by_keys", "sort_by_pair"],
    "spmm": ["spmm_csr"],
}


def as_gpu_call(function):
    @cupy.state.gpu_call
    def call(*args, **options):
        args, options = map_arrays(cupy.values_of, (args, options), cupy.ndarray)
        return map_arrays(cupy.ndarray, function(*args, **options), np.ndarray)

    return call


def largest(products, k, rest):
    """What topk.cu finds for a search without bars or clipping."""
    _, offsets, *arrays = rest
    weights, matrix, seen = (tuple(arrays[part]) for part in np.s_[:3, 3:6, 6:8])
    columns = np.empty((len(products), k), np.uint32)
    for user, scores in enumerate(products):
        scores += offsets
        if len(weights[1]):
            add_row_product(weights, user, matrix, scores)
        scores[seen[1][seen[0][user] : seen[0][user + 1]]] = -np.inf
        best = np.argpartition(scores, -k)[-k:]
        columns[user] = best[np.argsort(-scores[best])]
    cuda_topk = import_module("bsvd_dask.kernels.cuda.topk")
    return cuda_topk.Largest(columns, np.take_along_axis(products, columns, 1))


def stand_in_for_gpu():
    cupy.gpu.memory = 80 * 10**9
    cupy.arrays._flushed = lambda values: values  # Finding subnormal numbers would take minutes.
    # The self-tests run once in a process, and on a few thousand ratings.
    self_test._training_problem = self_test.lists_problem = lambda *_: None
    list_self_test.lists_problem = lambda _: None
    search_device._MIN_GPU_SCORES = 0
    for module, names in REPLACED.items():
        on_cpu, on_gpu = (import_module(f"bsvd_dask.kernels.{d}.{module}") for d in ("cpu", "cuda"))
        for name in names:
            setattr(on_gpu, name, as_gpu_call(getattr(on_cpu, name)))
    cuda = {
        name: import_module(f"bsvd_dask.kernels.cuda.{name}") for name in ("topk", "weightings")
    }
    cuda["topk"].largest = as_gpu_call(largest)
    cuda["topk"].free_memory = lambda: 16 * 10**9  # The host holds these scores, in more ranges.
    cuda["weightings"].reduce_segments = import_module("bsvd_dask.kernels.cuda.csr").reduce_segments


def measure(call):
    gpu = cupy.gpu
    gpu.seconds = gpu.calls = gpu.uploaded = gpu.downloaded = 0
    began = time.process_time()
    with threadpool_limits(1):  # Only the calling thread's time in a call is left out.
        call()
    host_seconds = time.process_time() - began - gpu.seconds
    moved = (f"{n_bytes / 1e6:,.0f}" for n_bytes in (gpu.uploaded, gpu.downloaded))
    return f"{host_seconds:.2f}", f"{gpu.calls:,}", *moved


def calls(ratings):
    """Each call with its name. The lists are those of the model that was fitted last."""
    plain, events, model = (
        BlockSVD(device="cuda", verbose=False, **options)
        for options in ({"ranking": False}, {"method": "implicit"}, {})
    )
    yield "fit without lists", lambda: plain.fit(ratings)
    yield "fit of events", lambda: events.fit(ratings)
    yield "default fit", lambda: model.fit(ratings)
    yield "all lists, with `history=`", lambda: model.recommend(history=ratings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=datasets.SHAPES, default=["S100M"])
    names = parser.parse_args().sets
    stand_in_for_gpu()
    for _, call in calls(datasets.make_ratings(3000, 1000, 200_000)):  # load the kernels
        call()
    header("Set", "Call", "CPU seconds", "Calls to the GPU", "MB up", "MB down")
    for name in names:
        for title, call in calls(synthetic(name)):
            row(name, title, *measure(call))
