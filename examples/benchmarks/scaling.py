"""A fit's peak memory, its gain from threads, and what limits that gain. Needs Linux."""

import argparse
import ctypes
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
from common import header, in_child, ratios, resident, row, synthetic, timed
from distributed import Client, LocalCluster

from bsvd_dask import BlockSVD, datasets
from bsvd_dask.item_item.part import ListModel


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
    vectors += model._model[ListModel].__sizeof__()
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


def without_lists(source, **options):
    """A fit's seconds, its CPU seconds in this process, and its seconds in the epochs."""
    model, began = (
        BlockSVD(ranking=False, device="cpu", verbose=False, **options),
        time.process_time(),
    )
    took, _ = timed(model.fit, source)
    return np.array([took, time.process_time() - began, model.history_.seconds.sum()])


def serial_share(name, turns):
    """The time in which one of two threads is idle is twice the fit's time less its CPU time."""
    ratings = synthetic(name)
    without_lists(ratings[:3_000_000], n_jobs=2)  # load the kernels
    runs = [[without_lists(ratings, n_jobs=threads) for threads in (1, 2)] for _ in range(turns)]
    (one, _, _), (two, cpu, epochs) = np.transpose(runs, (1, 2, 0))
    times = (f"{median(each):.2f} s" for each in (one, two, two - epochs, 2 * two - cpu))
    row(name, *times, f"{median((2 * two - cpu) / one):.1%}")


def two_workers(name, turns):
    """A fit from Parquet on two worker processes of one thread, and on two threads."""
    with tempfile.TemporaryDirectory() as folder:
        path, few = Path(folder, "ratings.parquet"), synthetic("S10M")
        synthetic(name).to_parquet(path)
        options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
        with (
            LocalCluster(n_workers=2, **options) as cluster,
            Client(cluster, set_as_default=False) as client,
        ):
            sides = {"n_jobs": 2}, {"client": client}
            for side in sides:  # load the kernels
                without_lists(few, **side)
            pairs = [[without_lists(path, **side)[0] for side in sides] for _ in range(turns)]
    medians = (f"{median(side):.1f} s" for side in zip(*pairs, strict=True))
    row(name, *medians, ratios([workers / threads for threads, workers in pairs]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "threads", "serial", "workers"])
    parser.add_argument("--sets", nargs="+", choices=datasets.SHAPES, default=["S10M", "S100M"])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if args.what == "threads":
        second_thread(args.repeats)
    elif args.what == "serial":
        header("Set", "One thread", "Two threads", "Outside the epochs", "Serial", "Its share")
        for name in args.sets:
            serial_share(name, args.repeats)
    elif args.what == "workers":
        header("Set", "Two threads", "Two workers", "Ratio (range)")
        for name in args.sets:
            two_workers(name, args.repeats)
    else:
        header("Set", "Peak bytes per rating, beyond input and vectors", "Seconds", "ns per rating")
        for name in args.sets:
            row(name, *in_child(measure, name, args.threads, start="spawn"))
