"""Each job through Python, through its command as a process, and on two worker processes."""

import argparse
import os
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from common import command, header, row, seconds, timed
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster
from features import random_features
from shapes import SHAPES, shape, with_times

from bsvd_dask.cli import main

# A name that ends in a slash is a folder, which workers read or write themselves.
JOBS = {
    "inspect": "inspect {}/train/",
    "split": "split {0}/train/ --train {0}/a.parquet --test {0}/b.parquet",
    "train": "train {0}/train/ --out {0}/model --keep-ratings",
    "train compound": "train {0}/train/ --out {0}/other --method compound",
    "train temporal": "train {0}/train/ --out {0}/other --method temporal",
    "predict": "predict {0}/model {0}/test/ --out {0}/a.parquet",
    "evaluate -n 10": "evaluate {0}/model {0}/test/ -n 10",
    "recommend for all": "recommend {0}/model --out {0}/lists/",
    "similar for all": "similar {0}/model --all-items --out {0}/a.parquet",
    "update with history": "update {0}/model {0}/day/ --history {0}/train/ --out {0}/other",
    "fold in": "update {0}/model {0}/new/ --fold-in --out {0}/other",
    "tune, 4 trials": "tune {0}/train/ --trials 4 --epochs 8 --factors 32",
    "export": "export {0}/model --out {0}/a.parquet",
    "export --lists": "export {0}/model --lists --out {0}/lists.npz",
    "explain": "explain {0}/model --user 5 --item 7",
    "rerank": "rerank {0}/model {0}/test/ -n 10 --out {0}/a.parquet",
    "recommend, steered, with reasons": (
        "recommend {0}/model --popularity -0.5 --diversity 0.3 --reasons --out {0}/lists/"
    ),
    "forget": "forget {0}/model --user 5 --out {0}/other",
    "cross-validate by time": "cross-validate {0}/test/ --cv time",
    "train events": "train {0}/train/ --events --out {0}/events --keep-ratings",
    "update events": "update {0}/events {0}/day/ --out {0}/other",
    "recommend next for all": "recommend {0}/events --by next --out {0}/lists/",
    "recommend after a session": "recommend {0}/events --user 5 --session 7 --session 8",
    "recommend --for-item": "recommend {0}/events --for-item 7",
    "train with event weights": (
        "train {0}/typed/ --event-weight view=1 --event-weight buy=5 --out {0}/other"
    ),
    "tune events, 4 trials": "tune {0}/test/ --events --trials 4",
    "train with features": (
        "train {0}/train/ --item-features {0}/items.parquet --keep-ratings --out {0}/other"
    ),
    "recommend with stock and a cap": (
        "recommend {0}/other --items {0}/stock.parquet --max-per genres=2 --out {0}/lists/"
    ),
    "report": "report {0}/model {0}/test/ --out {0}/r.html",
}
LOCAL_ONLY = "split", "export"
START = 1.5  # seconds that a process may take to start


def write(name, folder):
    ratings = with_times(shape(name)[0])
    cut = len(ratings) // 10
    new = ratings[ratings.user % 100 == 0]
    parts = {
        "train": ratings[cut:],
        "test": ratings[:cut],
        "typed": ratings.assign(event=np.where(ratings.rating > 4, "buy", "view")).drop(
            columns="rating"
        ),
        "day": ratings[: cut // 10],
        "new": new.assign(user=-1 - new.user),
    }
    for part, rows in parts.items():
        (folder / part).mkdir(parents=True)
        rows.to_parquet(folder / part / "ratings.parquet", index=False)
    random_features(ratings.item.unique()).to_parquet(folder / "items.parquet", index=False)
    ratings[["item"]].drop_duplicates()[::2].to_parquet(folder / "stock.parquet", index=False)
    return folder


def warm(line):
    """The seconds that the command's work takes in this process, on the active client if any."""
    with Path(os.devnull).open("w") as sink, redirect_stdout(sink):
        took, status = timed(main, line)
    assert not status
    return took


def load_kernels(job, folder, client):
    line = [word.format(folder) for word in JOBS[job].split()]
    warm(line)
    with client.as_current():
        warm(line)


def measure(job, folder, client):
    line = [word.format(folder) for word in JOBS[job].split()]
    here, process = warm(line), command(line)
    cells = [seconds(here), f"{seconds(process)} ({process / (here + START):.2g})"]
    if job in LOCAL_ONLY:
        return [*cells, ""]
    with client.as_current():
        there = warm(line)
    return [*cells, f"{seconds(there)} ({there / (2 * here + 2):.2g})"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["small", "S10M"])
    parser.add_argument("--jobs", nargs="+", default=[""], help="those that start with these")
    args = parser.parse_args()
    private = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        tempfile.TemporaryDirectory() as scratch,
        LocalCluster(n_workers=2, threads_per_worker=max(CPU_COUNT // 2, 1), **private) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        folders = {name: write(name, Path(scratch, str(n))) for n, name in enumerate(args.shapes)}
        header(
            "Job",
            *(f"{name}: {way}" for name in folders for way in ("Python", "command", "cluster")),
        )
        first = write("small", Path(scratch, "first"))
        for job in (job for job in JOBS if job.startswith(tuple(args.jobs))):
            load_kernels(job, first, client)
            row(job, *(cell for each in folders.values() for cell in measure(job, each, client)))
