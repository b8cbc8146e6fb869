"""A fit on S10M under each worker memory limit: it must finish, or fail and name the limit."""

import argparse
import logging
import tempfile
import time

import dask.dataframe
from common import header, row, synthetic
from distributed import Client, LocalCluster

from bsvd_dask import BlockSVD
from bsvd_dask.errors import ClusterError


def outcome(source, megabytes):
    """Fit on two workers of one thread. Return what happened, and after how many seconds."""
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        memory_limit=f"{megabytes}MB",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=logging.CRITICAL,
    )
    with cluster, Client(cluster):
        began = time.perf_counter()
        try:
            BlockSVD().fit(source)
            result = "finishes"
        except ClusterError as error:
            if f"{megabytes:,} MB" not in str(error):
                raise
            result = "fails: a worker is " + ("paused" if "paused" in str(error) else "killed")
        return result, time.perf_counter() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("limits", nargs="*", type=int, default=range(200, 1001, 100), help="MB")
    parser.add_argument("--parquet", action="store_true", help="let the workers read the ratings")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        source = synthetic("S10M")
        if args.parquet:
            dask.dataframe.from_pandas(source, npartitions=8).to_parquet(folder, write_index=False)
            source = folder
        header("Limit", "The fit", "Seconds")
        for limit in args.limits:
            result, seconds = outcome(source, limit)
            row(f"{limit:,} MB", result, f"{seconds:.0f}")
