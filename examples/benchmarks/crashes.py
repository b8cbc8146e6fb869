"""Concurrent updates of one model, and commands that are killed: is anything lost or half written?

Commands run as processes of their own, forked with the libraries loaded, so that the seeded moments
fall in their work and not in Python's start. The exit status is 1 if any result was wrong.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import pandas as pd
from common import header, row

from bsvd_dask import Recommender, datasets
from bsvd_dask.cli import main

# Each writes over a copy of an older result in the folder out/.
COMMANDS = {
    "train": ("train all.csv --epochs 3 --seed 1 --out out/model", "model"),
    "update": ("update out/model new.csv --out out/model", "model"),
    "recommend": ("recommend model -n 20 --out out/lists", "lists"),
}
CONTEXT = multiprocessing.get_context("forkserver")


def run_quietly(line):
    sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    sys.exit(main(line.split()))


def start(line):
    process = CONTEXT.Process(target=run_quietly, args=(line,))
    process.start()
    return process


def finish(process):
    process.join(120)
    if process.exitcode is None:
        process.kill()
        raise TimeoutError("A command hangs.")
    return process.exitcode


def restore(name):
    shutil.rmtree("out", ignore_errors=True)
    Path("out").mkdir()
    (shutil.copytree if name == "lists" else shutil.copy)(name, f"out/{name}")


def content(path):
    """Return something that is equal for equal results, or None for a damaged one."""
    try:
        if path.endswith("lists"):
            return pd.util.hash_pandas_object(pd.read_parquet(path)).to_numpy().tobytes()
        model = Recommender.load(path)
    except (OSError, ValueError):
        return None
    return model.user_factors_.tobytes() + model.item_factors_.tobytes()


def wait_for_writing(process):
    """Wait until the command has written bytes beside its target. Return whether it did."""
    while process.is_alive():
        try:
            files = [*Path("out").glob(".*.tmp"), *Path("out").glob(".*.tmp/*")]
            if any(file.is_file() and file.stat().st_size for file in files):
                return True
        except FileNotFoundError:
            pass
        time.sleep(0.0002)
    return False


def kill_at_moments(line, name, signals, n_moments, rng):
    """Yield each signal with a count of what its runs left.

    Half of the moments are spread over the whole run, and half over its writing.
    """
    restore(name)
    began = time.perf_counter()
    process = start(line)
    wait_for_writing(process)
    writing_began = time.perf_counter()
    while process.is_alive() and any(Path("out").glob(".*")):
        time.sleep(0.0002)
    writing_seconds = time.perf_counter() - writing_began
    if finish(process):
        raise RuntimeError(f"bsvd {line} fails.")
    seconds = time.perf_counter() - began
    results = {content(name): "old", content(f"out/{name}"): "new"}
    assert len(results) == 2
    for number in signals:
        counts = Counter()
        while counts["interrupted"] < n_moments:
            restore(name)
            process = start(line)
            if counts["interrupted"] % 2:
                process.join(rng.uniform(0, seconds))
            elif wait_for_writing(process):
                process.join(rng.uniform(0, 1.2 * writing_seconds))
            if process.is_alive():
                process.terminate() if number == signal.SIGTERM else process.kill()
            status = finish(process)
            result = results.get(content(f"out/{name}"), "broken")
            if status == 0 and result == "new":  # the signal came too late, so draw again
                counts["late"] += 1
                if counts["late"] > 20 * n_moments:
                    raise RuntimeError(f"bsvd {line} ignores {number.name}.")
                continue
            counts["interrupted"] += 1
            counts[result if status else "broken"] += 1
            counts["litter"] += any(Path("out").glob(".*"))
        yield number, counts


def lost_updates(n_pairs):
    """Run pairs of updates at once on one file, each with a new user. Count the missing users."""
    restore("model")
    users = range(10**9, 10**9 + 2 * n_pairs)
    items = Recommender.load("model").item_ids_[:5]
    for user in users:
        frame = pd.DataFrame({"user": user, "item": items, "rating": [1, 2, 3, 4, 5]})
        frame.to_csv(f"{user}.csv", index=False)
    failed = 0
    for first in users[::2]:
        pair = [start(f"update out/model {u}.csv --out out/model") for u in (first, first + 1)]
        failed += sum(finish(process) != 0 for process in pair)
    return failed, len(set(users) - set(Recommender.load("out/model").user_ids_))


def prepare(n_ratings):
    ratings = datasets.make_ratings(n_ratings // 20, n_ratings // 100, n_ratings)
    ratings.to_csv("all.csv", index=False)
    ratings[: n_ratings // 100].to_csv("new.csv", index=False)
    model = Recommender(n_epochs=3, verbose=False).fit(ratings[n_ratings // 100 :])
    model.save("model")
    model.recommend(n=5, out="lists")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ratings", type=int, default=200_000)
    parser.add_argument("--pairs", type=int, default=20)
    parser.add_argument("--moments", type=int, default=20, help="for each command and signal")
    args = parser.parse_args()
    CONTEXT.set_forkserver_preload(["bsvd_dask.recommender", "pyarrow.parquet"])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        prepare(args.ratings)
        failed, lost = lost_updates(args.pairs)
        header("Pairs of updates", "Failed", "Lost")
        row(args.pairs, failed, lost)
        wrong = failed + lost

        columns = "interrupted", "old", "new", "broken", "litter"
        header("Command", "Signal", "Interrupted", "Old", "New", "Broken", "With temporary files")
        rng, signals = random.Random(0), (signal.SIGTERM, signal.SIGKILL)
        for command, (line, name) in COMMANDS.items():
            for number, counts in kill_at_moments(line, name, signals, args.moments, rng):
                row(command, number.name, *(counts[column] for column in columns))
                wrong += counts["broken"] + (counts["litter"] if number == signal.SIGTERM else 0)
    sys.exit(1 if wrong else 0)
