"""A default fit's peak memory, in a fresh process, and its gain from threads. Needs Linux."""

import argparse
import ctypes
from pathlib import Path
from statistics import median

import pyarrow as pa
from common import header, in_child, ratios, resident, row, synthetic, timed

from bsvd_dask import BlockSVD, datasets


def measure(name, threads):
    ratings, model = synthetic(name), BlockSVD(n_jobs=threads, device="cpu", verbose=False)
    model.fit(ratings[:10_000])  # load the kernels
    # Memory that is free but still resident would hide some of the fit's.
    pa.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = resident("VmRSS")
    seconds, _ = timed(model.fit, ratings)
    vectors = model.user_factors_.nbytes + model.item_factors_.nbytes
    vectors += model._model.lists.__sizeof__()
    extra = resident("VmHWM") - before - vectors
    return f"{extra / len(ratings):.1f}", f"{seconds:.1f}", f"{seconds / len(ratings) * 1e9:.0f}"


def second_thread(turns):
    ratings = synthetic("S10M")

    def fit(threads):
        return timed(BlockSVD(n_jobs=threads, device="cpu", verbose=False).fit, ratings)[0]

    fit(2)  # load the kernels
    pairs = [(fit(1), fit(2)) for _ in range(turns)]
    header("Set", "One thread", "Two threads", "Speed-up (range)")
    medians = (f"{median(side):.2f} s" for side in zip(*pairs, strict=True))
    row("S10M", *medians, ratios([one / two for one, two in pairs]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "threads"])
    parser.add_argument("--sets", nargs="+", choices=datasets.SHAPES, default=list(datasets.SHAPES))
    parser.add_argument("--threads", type=int)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if args.what == "threads":
        second_thread(args.repeats)
    else:
        header("Set", "Peak bytes per rating, beyond input and vectors", "Seconds", "ns per rating")
        for name in args.sets:
            row(name, *in_child(measure, name, args.threads, start="spawn"))
