"""What the benchmarks share: synthetic sets, a stopwatch, child processes and tables."""

import argparse
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from bsvd_dask import datasets, read_ratings

REAL = "ml-100k", "ml-1m", "jester-1", "ml-latest-small", "movietweetings", "amazon-toys"


def cached(name, make):
    """Generated ratings. They take a while, so a copy stays in the temporary folder."""
    path = Path(tempfile.gettempdir()) / f"bsvd-benchmark-{name}.parquet"
    if not path.exists():
        make().to_parquet(path.with_suffix(".tmp"))
        path.with_suffix(".tmp").rename(path)
    return pd.read_parquet(path)


def synthetic(name):
    """One of `datasets.SHAPES`."""
    return cached(name, lambda: datasets.make_ratings(*datasets.SHAPES[name]))


def real_sets(folder, names=REAL):
    """The name, the training part and the test part of each real set that is in `folder`."""
    for name in names:
        for path in list(folder.glob(f"{name}.*"))[:1]:
            ratings = read_ratings(path).to_pandas()
            # NumPy's permutation, not `Ratings.split`, so that other libraries get the same split.
            order = np.random.default_rng(0).permutation(len(ratings))
            yield (
                name,
                ratings.iloc[order[len(order) // 5 :]],
                ratings.iloc[order[: len(order) // 5]],
            )


def data_folder(description):
    """The one argument of a benchmark on the real sets."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help=f"a folder with some of {', '.join(REAL)}")
    return parser.parse_args().data


def timed(function, *args, **kwargs):
    """The seconds that a call takes, and its result."""
    began = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - began, result


def best_of(function, *args):
    """The least seconds that a call takes in three tries. No try starts after two seconds."""
    times = [timed(function, *args)[0]]
    while len(times) < 3 and sum(times) < 2:
        times.append(timed(function, *args)[0])
    return min(times)


def median_seconds(call, arguments):
    """The median seconds of `call(argument)`, after one call that is not timed."""
    call(arguments[0])
    return float(np.median([timed(call, argument)[0] for argument in arguments]))


def seconds(value):
    """A time with two or three digits."""
    return f"{value * 1000:.2g} ms" if value < 0.0995 else f"{value:.{2 if value < 10 else 0}f} s"


def ratios(values):
    """The median of several turns' ratios, and their range."""
    spread = f" ({min(values):.2f}-{max(values):.2f})" if len(values) > 1 else ""
    return f"{np.median(values):.2f}{spread}"


def command(line, **variables):
    """The seconds that a `bsvd` command takes, as a whole process."""
    words = [sys.executable, "-m", "bsvd_dask", *map(str, line)]
    return timed(
        subprocess.run, words, check=True, capture_output=True, env=os.environ | variables
    )[0]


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
