"""Check and time one real GPU against this machine's cores, and print tables for docs/gpu.md.

The exit status is 1 if the GPU's results differ from the CPU's. `make test-gpu` runs this last.
"""

import argparse
import sys
from typing import NamedTuple

import numpy as np
import pandas as pd
from common import header, row, seconds, synthetic, timed
from dask.system import CPU_COUNT

from bsvd_dask import BlockSVD, datasets, read_ratings
from bsvd_dask.kernels.devices import describe_gpus, gpu_problem

PARAMETERS = "user_factors_", "item_factors_", "user_bias_", "item_bias_"
# The aims for the default method on S100M.
WANTED_UPDATES, WANTED_SECONDS, WANTED_SPEED_UP = 2e9, 3, 3


class Run(NamedTuple):
    model: BlockSVD
    lists: pd.DataFrame  # every user's top 10
    fit_seconds: float
    list_seconds: float
    updates_per_second: float  # in the median epoch; NaN for events, which have no epochs


def run(ratings, method, device):
    model = BlockSVD(method=method, device=device, verbose=False)
    fit_seconds, _ = timed(model.fit, ratings)
    list_seconds, lists = timed(model.recommend, history=ratings)
    epoch_seconds = model.history_.seconds.median() if len(model.history_) else np.nan
    return Run(model, lists, fit_seconds, list_seconds, len(ratings) / epoch_seconds)


def has_same_bits(gpu, cpu):
    return all(getattr(gpu, name).tobytes() == getattr(cpu, name).tobytes() for name in PARAMETERS)


def has_same_lists(gpu, cpu):
    """Rounding may swap items whose scores are as close."""
    if len(gpu) != len(cpu):
        return False
    same_items = (gpu.item.to_numpy() == cpu.item.to_numpy()).mean() > 0.99
    return same_items and np.allclose(gpu.score, cpu.score, rtol=1e-3, atol=1e-3)


def both(gpu_seconds, cpu_seconds):
    return f"{seconds(gpu_seconds)} ({seconds(cpu_seconds)})"


def print_aims(gpu, cpu):
    header("Default fit of S100M", "Aim", "Measured", "Met")
    rate, speed_up = gpu.updates_per_second, cpu.fit_seconds / gpu.fit_seconds
    row("Updates a second", f"{WANTED_UPDATES:.1e}", f"{rate:.1e}", rate >= WANTED_UPDATES)
    row("Seconds", WANTED_SECONDS, f"{gpu.fit_seconds:.1f}", gpu.fit_seconds < WANTED_SECONDS)
    row("Times the CPU's speed", WANTED_SPEED_UP, f"{speed_up:.1f}", speed_up >= WANTED_SPEED_UP)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=datasets.SHAPES, default=list(datasets.SHAPES))
    parser.add_argument("--methods", nargs="+", default=["biased", "compound", "implicit"])
    args = parser.parse_args()
    if problem := gpu_problem():
        sys.exit(f"This needs a GPU, but {problem}.")

    few = read_ratings(datasets.make_ratings(200, 100, 4000))
    for method in args.methods:  # so that no timing includes the compilation of a kernel
        run(few, method, "cuda")
        run(few, method, "cpu")

    print(f"{describe_gpus()[0]}. In brackets, the same on {CPU_COUNT} CPU threads.")
    header("Set", "Method", "M updates/s", "Fit", "All users' top 10", "Same bits", "Same lists")
    passed, for_aims = True, None
    for name in args.sets:
        ratings = read_ratings(synthetic(name))
        for method in args.methods:
            gpu, cpu = run(ratings, method, "cuda"), run(ratings, method, "cpu")
            checks = has_same_bits(gpu.model, cpu.model), has_same_lists(gpu.lists, cpu.lists)
            rates = f"{gpu.updates_per_second / 1e6:.0f} ({cpu.updates_per_second / 1e6:.0f})"
            row(
                name,
                method,
                rates if len(gpu.model.history_) else "",
                both(gpu.fit_seconds, cpu.fit_seconds),
                both(gpu.list_seconds, cpu.list_seconds),
                *checks,
            )
            passed &= all(checks)
            if (name, method) == ("S100M", "biased"):
                for_aims = gpu, cpu
    if for_aims is not None:
        print_aims(*for_aims)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
