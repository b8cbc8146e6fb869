"""How much work a default GPU fit leaves to the CPU, beside a fit on the CPU. This needs no GPU.

Every call to the GPU, its transfers included, is replaced by the CPU's kernel for the same job, and
that kernel's time is left out. The SGD passes are skipped, since no host work depends on them.
"""

import argparse
import sys
import time
from types import SimpleNamespace

import numpy as np
from common import header, row, synthetic

from bsvd_dask import BlockSVD, datasets, kernels, read_ratings
from bsvd_dask.data.csr import CSR
from bsvd_dask.kernels import cpu, devices, gram
from bsvd_dask.kernels.cpu.fixed_point import FIXED_POINT_ONE

device_seconds = []


def left_out(function):
    """Wrap a function that runs in one thread, so that its CPU time counts as the GPU's."""

    def call(*args, **options):
        began = time.thread_time()
        result = function(*args, **options)
        device_seconds.append(time.thread_time() - began)
        return result

    return call


def skip_sgd(block, *_):
    return block.records.shape[1] * FIXED_POINT_ONE // 2  # a mean squared error of 1/2


def upload(parts, n_items, width):
    by_user = CSR.stack(*(CSR(*part) for part in parts))
    return SimpleNamespace(by_user=by_user.triple, by_item=by_user.transposed(n_items).triple)


def gram_product(factors, table):
    return gram.gram_product(factors.by_user, table)


def largest_cooccurrences(factors, k):
    n_items = len(factors.by_item[0]) - 1
    best, items = np.full((n_items, k), gram.NO_ENTRY), np.arange(n_items)
    gram.keep_largest_cooccurrences(factors.by_item, items, factors.by_user, n_items, best)
    return best


def replace_module(name, **functions):
    module = SimpleNamespace(**{key: left_out(value) for key, value in functions.items()})
    sys.modules[f"{kernels.__name__}.{name}"] = module
    setattr(kernels, name, module)


def stand_in_for_gpu():
    devices.gpu_problem = lambda: None
    replace_module(
        "cuda_runtime",
        current_index=lambda: 0,
        select=lambda index: None,
        total_memory=lambda: 40 * 2**30,
        release_memory=lambda: None,
    )
    on_cpu = {name: getattr(cpu, name) for name in cpu.__all__}
    replace_module("cuda", **on_cpu | {"sgd_block": skip_sgd})
    replace_module(
        "cuda_gram",
        upload=upload,
        gram_product=gram_product,
        largest_cooccurrences=largest_cooccurrences,
    )


def host_seconds(ratings, device):
    """The CPU time of a fit, over all threads."""
    device_seconds.clear()
    began = time.process_time()
    BlockSVD(device=device, verbose=False).fit(ratings)
    return time.process_time() - began - sum(device_seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=datasets.SHAPES, default=["S100M"])
    names = parser.parse_args().sets
    stand_in_for_gpu()
    for device in "cpu", "cuda":  # load the kernels
        host_seconds(datasets.make_ratings(3000, 1000, 200_000), device)
    header("Set", "CPU fit, CPU seconds", "GPU fit, CPU seconds", "Share")
    for name in names:
        ratings = read_ratings(synthetic(name))
        # A virtual machine is slow to touch memory for the first time, which would count against
        # whichever fit came first.
        np.ones(64 * len(ratings), np.uint8)
        on_gpu, on_cpu = host_seconds(ratings, "cuda"), host_seconds(ratings, "cpu")
        row(name, f"{on_cpu:.1f}", f"{on_gpu:.1f}", f"{on_gpu / on_cpu:.0%}")
