"""A LocalCluster of single-thread worker processes, against local threads and Spark ALS."""

import argparse
import os
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import median

import dask
import numpy as np
import psutil
from common import header, in_child, resident, row, synthetic, timed
from distributed import Client, LocalCluster

from bsvd_dask import BlockSVD, datasets, read_ratings


def connect(workers, **options):
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        **options,
    )


def traffic(client):
    """The bytes that workers have sent to each other so far."""
    return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())


def held(client):
    """The bytes of results that the fullest worker holds."""
    return max(client.run(lambda dask_worker: dask_worker.state.nbytes).values())


def epochs(args):
    """Seconds per epoch, from the first epoch's end to the last's, so snapshots count."""

    def fit(**place):
        marks = []
        model = BlockSVD(ranking=False, verbose=False, device="cpu", **place)
        model.fit(
            ratings, callback=lambda _: marks.append((time.time(), traffic(client), held(client)))
        )
        seconds, moved, _ = np.subtract(marks[-1], marks[0]) / (len(marks) - 1)
        return seconds, moved, marks[-1][2]

    ratings = read_ratings(synthetic(args.set))
    with connect(args.workers) as cluster, Client(cluster, set_as_default=False) as client:
        turns = [(fit(n_jobs=args.workers), fit(client=client)) for _ in range(args.repeats)]
    ratios = sorted(remote[0] / local[0] for local, remote in turns)
    local, remote = np.median(turns, axis=0)
    header(
        "Set",
        "Epoch on threads",
        "On workers",
        "Ratio (range)",
        "Moved per epoch",
        "Held per worker",
    )
    spread = f"{median(ratios):.2f} ({ratios[0]:.2f}-{ratios[-1]:.2f})"
    sizes = f"{remote[1] / 1e6:.1f} MB", f"{remote[2] / 1e9:.2f} GB"
    row(args.set, f"{local[0]:.3f} s", f"{remote[0]:.3f} s", spread, *sizes)


def _spark_als(folder, cores):
    from pyspark.ml.recommendation import ALS
    from pyspark.sql import SparkSession

    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "OPENBLAS_NUM_THREADS": "1"}
    builder = SparkSession.builder.master(f"local[{cores}]").config("spark.driver.memory", "8g")
    session = (
        builder.config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .getOrCreate()
    )
    train = session.read.parquet(f"{folder}/train").cache()
    train.count()
    seconds, model = timed(ALS(rank=64, maxIter=10, regParam=0.05).fit, train)
    scored = model.transform(session.read.parquet(f"{folder}/test")).toPandas()
    session.stop()
    errors = scored.prediction.fillna(scored.rating.mean()).clip(1, 5) - scored.rating
    return seconds, float(np.sqrt(np.mean(errors**2)))


def spark(args):
    """A whole fit on each side, with the data in memory and the workers started. Needs pyspark."""
    ratings = synthetic(args.set)
    train, test = ratings[len(ratings) // 10 :], ratings[: len(ratings) // 10]
    with connect(args.workers) as cluster, Client(cluster):
        seconds, model = timed(BlockSVD(ranking=False, verbose=False).fit, train)
    with tempfile.TemporaryDirectory() as folder:
        train.to_parquet(f"{folder}/train", index=False)
        test.to_parquet(f"{folder}/test", index=False)
        peer, rmse = in_child(_spark_als, folder, args.workers, start="spawn")
    header("Set", "bsvd-dask", "RMSE", "Spark ALS", "RMSE", "Ratio")
    ours = f"{seconds:.1f} s", f"{model.evaluate(test)['rmse']:.4f}"
    row(args.set, *ours, f"{peer:.0f} s", f"{rmse:.4f}", f"{peer / seconds:.0f}")


def _write_parts(folder):
    """300 million ratings of 600,000 users and 40,000 items: one set three times, in 150 files."""
    ratings, unfinished = datasets.make_ratings(200_000, 40_000, 10**8), folder.with_suffix(".tmp")
    unfinished.mkdir(exist_ok=True)
    for copy, start in product(range(3), range(0, len(ratings), 2_000_000)):
        part = ratings[start : start + 2_000_000]
        part = part.assign(user=part.user + copy * 200_000)
        part.to_parquet(unfinished / f"{copy}-{start}.parquet", index=False)
    unfinished.rename(folder)


def _fit_spilling(folder, ranking, args):
    with (
        tempfile.TemporaryDirectory() as spill,
        dask.config.set(temporary_directory=spill),
        connect(args.workers, memory_limit=args.memory_limit) as cluster,
        Client(cluster) as client,
    ):
        before = set(client.run(os.getpid).values())
        took, _ = timed(BlockSVD(32, n_epochs=2, ranking=ranking, verbose=False).fit, folder)
        peaks = max(client.run(resident, "VmHWM").values()), resident("VmHWM")
        restarts = sum(not psutil.pid_exists(pid) for pid in before)
    return f"{took:.0f} s", *(f"{peak / 1e9:.2f} GB" for peak in peaks), restarts


def memory(args):
    """Train from a Parquet folder that is far larger than the workers' memory. Needs Linux."""
    folder = Path(tempfile.gettempdir()) / "bsvd-benchmark-300M"
    if not folder.exists():
        in_child(_write_parts, folder, start="spawn")
    header("Fit", "Time", "Worker's peak", "Client's peak", "Restarts")
    for name, ranking in ("With lists", True), ("Without lists", False):
        row(name, *in_child(_fit_spilling, folder, ranking, args, start="spawn"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["epochs", "spark", "memory"])
    parser.add_argument("--set", choices=datasets.SHAPES, default="S10M")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory-limit", default="1.5GB")
    args = parser.parse_args()
    {"epochs": epochs, "spark": spark, "memory": memory}[args.what](args)
