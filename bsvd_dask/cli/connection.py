"""The Dask client that `--workers`, `--gpus` or `--scheduler` asks for."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from bsvd_dask import checks
from bsvd_dask.errors import ClusterError, InputError

if TYPE_CHECKING:
    from distributed import Client, LocalCluster

# By default, a cluster's dashboard would listen on every network interface.
_LOOPBACK_ONLY = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def _cpu_cluster(n_workers: int) -> "LocalCluster":
    from dask.system import CPU_COUNT
    from distributed import LocalCluster

    count = checks.whole("--workers", n_workers, 1)
    threads = max(CPU_COUNT // count, 1)
    return LocalCluster(n_workers=count, threads_per_worker=threads, **_LOOPBACK_ONLY)


def _gpu_cluster(n_gpus: int) -> "LocalCluster":
    from dask.system import CPU_COUNT

    from bsvd_dask.kernels.devices import describe_gpus, gpu_problem

    if problem := gpu_problem():
        raise InputError(f"--gpus finds no GPU: {problem}.")
    count = checks.whole("--gpus", n_gpus, 1, len(describe_gpus()))
    try:
        from dask_cuda import LocalCUDACluster
    except ImportError as error:
        raise InputError(f'--gpus needs dask-cuda ({error}). Run pip install ".[gpu]".') from error
    # Its default of one thread would leave reading and blocking to one core for each GPU.
    threads = max(CPU_COUNT // count, 1)
    return LocalCUDACluster(n_workers=count, threads_per_worker=threads, **_LOOPBACK_ONLY)


@contextmanager
def connected(args: argparse.Namespace) -> Iterator["Client | None"]:
    """Yield the client that the options ask for, as the active one, or None for local threads."""
    if args.workers is None and args.scheduler is None and args.gpus is None:
        yield None
        return
    from distributed import Client

    if args.scheduler is None:
        cluster = _gpu_cluster(args.gpus) if args.workers is None else _cpu_cluster(args.workers)
        with cluster, Client(cluster) as client:
            yield client
        return
    try:
        client = Client(args.scheduler)
    except (OSError, TypeError, RuntimeError) as error:
        raise ClusterError(
            f"The scheduler at {args.scheduler} cannot be reached: {error}. Check the address, "
            "that `dask scheduler` runs there, and Dask's TLS settings."
        ) from error
    with client:
        yield client
