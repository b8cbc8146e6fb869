"""Train on a SLURM cluster: python deploy/slurm.py RATINGS MODEL

Needs dask-jobqueue and cryptography. RATINGS is best a Parquet folder on the shared file system.
Set your site's queue and account in Dask's jobqueue configuration.
"""

import sys

from dask_jobqueue import SLURMCluster
from distributed import Client

from bsvd_dask import BlockSVD

JOBS = 4


def make_cluster(**options):
    """A cluster whose jobs each run one worker. It has no jobs until it is scaled."""
    scheduler = {"dashboard_address": "127.0.0.1:0"} | options.pop("scheduler_options", {})
    return SLURMCluster(
        cores=16,
        processes=1,
        memory="64GB",
        walltime="02:00:00",
        security=True,  # TLS, with a certificate made for this cluster
        scheduler_options=scheduler,
        worker_extra_args=["--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
        **options,
    )


if __name__ == "__main__":
    ratings, out = sys.argv[1:]
    with make_cluster(shared_temp_directory=".") as cluster, Client(cluster) as client:
        cluster.scale(jobs=JOBS)
        client.wait_for_workers(JOBS)
        BlockSVD(checkpoint_dir=f"{out}.checkpoint").fit(ratings).save(out)
