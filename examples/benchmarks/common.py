"""What the benchmarks share: synthetic sets, a stopwatch, child processes and tables."""

import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import pandas as pd

from bsvd_dask import datasets


def cached(name, make):
    """Generated ratings. They take a while, so a copy stays in the temporary folder."""
    path = Path(tempfile.gettempdir()) / f"bsvd-benchmark-{name}.parquet"
    if not path.exists():
        make().to_parquet(path.with_suffix(".tmp"))
        path.with_suffix(".tmp").rename(path)
    return pd.read_parquet(path)


def synthetic(name):
    """S10M or S100M."""
    return cached(name, lambda: datasets.make_ratings(*datasets.SHAPES[name]))


def timed(function, *args, **kwargs):
    """The seconds that a call takes, and its result."""
    began = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - began, result


def best_of(function, *args):
    """The least seconds that a call takes in three tries, or in as many as fit in a second."""
    times = [timed(function, *args)[0]]
    while len(times) < 3 and sum(times) < 1:
        times.append(timed(function, *args)[0])
    return min(times)


def seconds(value):
    """A time with two or three digits."""
    return f"{value * 1000:.2g} ms" if value < 0.0995 else f"{value:.{2 if value < 10 else 0}f} s"


def in_child(function, *args, start="fork", timeout=1800):
    """The result of a call in a process of its own. A forked one sees our data without a copy."""
    context = multiprocessing.get_context(start)
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(theirs, function, args))
    child.start()
    theirs.close()
    try:
        if not ours.poll(timeout):
            raise TimeoutError(f"{function.__name__} gave no answer in {timeout} s")
        return ours.recv()
    finally:
        child.join(10)
        child.kill()


def _answer(pipe, function, args):
    pipe.send(function(*args))


def resident(field):
    """This process's memory in bytes: "VmRSS" now, or "VmHWM" at its peak. Needs Linux."""
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def row(*cells):
    """Print a row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    """Start a Markdown table."""
    print()
    row(*cells)
    row(*["---"] * len(cells))
