"""Check and time one real GPU against this machine's cores, and print tables of results.

The exit status is 1 if the GPU's results differ from the CPU's. `make test-gpu` runs this last.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import best_of, header, row, seconds, synthetic, timed
from dask.system import CPU_COUNT

from bsvd_dask import BlockSVD, datasets
from bsvd_dask.kernels.devices import describe_gpus, gpu_problem

PARAMETERS = "user_factors_", "item_factors_", "user_bias_", "item_bias_"
# The aims on an H100, at 64 factors and without lists: million updates a second, and seconds.
AIMS = {
    ("S10M", "biased"): (None, None),
    ("S10M", "compound"): (228, None),
    ("S100M", "biased"): (2000, 1.5),
    ("W50M", "biased"): (None, 2.5),
}
# Likewise, the seconds of a default fit and of all users' lists.
LIST_AIMS = {("S100M", "biased"): (2.2, 0.6), ("S100M", "implicit"): (1.3, 0.6)}


class Run(NamedTuple):
    model: BlockSVD
    seconds: float


def fit(ratings, device, **options):
    model = BlockSVD(device=device, verbose=False, **options)
    return Run(model, timed(model.fit, ratings)[0])


def hogwild_rate(ratings):
    """Million updates a second by hogwild.cu, whose result differs from run to run."""
    import cupy

    kernel = cupy.RawKernel(Path(__file__).with_name("hogwild.cu").read_text("utf-8"), "hogwild")
    columns = [cupy.asarray(ratings[name].to_numpy()) for name in ("user", "item", "rating")]
    factors = [cupy.full((int(ids.max()) + 1, 64), 0.2, np.float32) for ids in columns[:2]]
    arguments = *columns, np.int64(len(ratings)), *factors, np.float32(0.005), np.float32(0.02)
    n_blocks = 16 * cupy.cuda.Device().attributes["MultiProcessorCount"]

    def epoch():
        kernel((n_blocks,), (128,), arguments)
        cupy.cuda.Device().synchronize()

    epoch()
    return len(ratings) / best_of(epoch) / 1e6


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


def without_lists(name, method):
    """Print a row of the first table, and return whether the bits agree."""
    ratings, options = synthetic(name), {"method": method, "ranking": False, "keep_ratings": False}
    for device in "cuda", "cpu":  # so that no timing includes compilation or the self-test
        fit(ratings[:100_000], device, **options)
    gpu, cpu = fit(ratings, "cuda", **options), fit(ratings, "cpu", **options)
    rate, cpu_rate = (len(ratings) / r.model.history_.seconds.median() / 1e6 for r in (gpu, cpu))
    (wanted_rate, wanted_seconds), aims = AIMS[name, method], []
    if wanted_rate:
        aims.append(f"{wanted_rate} M/s: {'met' if rate >= wanted_rate else 'MISSED'}")
    if wanted_seconds:
        aims.append(f"{wanted_seconds} s: {'met' if gpu.seconds <= wanted_seconds else 'MISSED'}")
    rates = f"{rate:.0f} ({cpu_rate:.0f})", f"{hogwild_rate(ratings):.0f}"
    is_same = has_same_bits(gpu.model, cpu.model)
    row(name, method, *rates, both(gpu.seconds, cpu.seconds), is_same, "; ".join(aims))
    return is_same


def with_lists(name, method):
    """Print a row of the second table, and return whether the lists agree."""
    ratings, fits, searches, lists = synthetic(name), [], [], []
    for device in "cuda", "cpu":
        fit(ratings[:1_000_000], device, method=method).model.recommend()
        model, took = fit(ratings, device, method=method)
        fits.append(took)
        took, found = timed(model.recommend, history=ratings)
        searches.append(took)
        lists.append(found)
    aims = LIST_AIMS.get((name, method), ())
    met = (
        f"{aim} s: {'met' if took <= aim else 'MISSED'}"
        for aim, took in zip(aims, (fits[0], searches[0]), strict=False)
    )
    is_same = has_same_lists(*lists)
    row(name, method, both(*fits), both(*searches), is_same, "; ".join(met))
    return is_same


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=datasets.SHAPES, default=list(datasets.SHAPES))
    names = parser.parse_args().sets
    if problem := gpu_problem():
        sys.exit(f"This needs a GPU, but {problem}.")
    print(f"{describe_gpus()[0]}. In brackets, the same on {CPU_COUNT} CPU threads.")
    header("Set", "Method", "M updates/s", "Hogwild", "Fit without lists", "Same bits", "Aims")
    checks = [without_lists(name, method) for name, method in AIMS if name in names]
    header("Set", "Method", "Default fit", "All users' top 10", "Same lists", "Aims")
    for name in [name for name in names if name != "W50M"]:
        checks += [with_lists(name, method) for method in ("biased", "implicit")]
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
