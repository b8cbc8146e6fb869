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


FITS = {"without lists": {"ranking": False}, "default": {}, "events": {"method": "implicit"}}


def timed_fit(source, kind, **place):
    """A fit's seconds, and its CPU seconds in this process."""
    model, began = BlockSVD(device="cpu", verbose=False, **FITS[kind], **place), time.process_time()
    return timed(model.fit, source)[0], time.process_time() - began


def serial_share(name, turns):
    """The time in which one of two threads is idle is twice the fit's time less its CPU time."""
    ratings = synthetic(name)
    for kind in FITS:
        timed_fit(ratings[:3_000_000], kind, n_jobs=2)  # load the kernels
        runs = [[timed_fit(ratings, kind, n_jobs=n) for n in (1, 2)] for _ in range(turns)]
        (one, _), (two, cpu) = np.transpose(runs, (1, 2, 0))
        times = (f"{median(each):.2f} s" for each in (one, two, 2 * two - cpu))
        row(name, kind, *times, f"{median((2 * two - cpu) / one):.1%}", ratios(one / two))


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
            for kind in FITS:
                for side in sides:  # load the kernels
                    timed_fit(few, kind, **side)
                pairs = [[timed_fit(path, kind, **side)[0] for side in sides] for _ in range(turns)]
                medians = (f"{median(side):.1f} s" for side in zip(*pairs, strict=True))
                row(name, kind, *medians, ratios([ours / threads for threads, ours in pairs]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "serial", "workers"])
    parser.add_argument("--sets", nargs="+", choices=datasets.SHAPES, default=["S10M", "S100M"])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if args.what == "serial":
        header("Set", "Fit", "One thread", "Two threads", "Serial", "Its share", "Speed-up (range)")
        for name in args.sets:
            serial_share(name, args.repeats)
    elif args.what == "workers":
        header("Set", "Fit", "Two threads", "Two workers", "Ratio (range)")
        for name in args.sets:
            two_workers(name, args.repeats)
    else:
        header("Set", "Peak bytes per rating, beyond input and vectors", "Seconds", "ns per rating")
        for name in args.sets:
            row(name, *in_child(measure, name, args.threads, start="spawn"))
