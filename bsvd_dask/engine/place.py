"""Where work runs: on the given client, else on the active one, else on local threads."""

import sys
from contextlib import suppress
from typing import Any

from bsvd_dask import checks
from bsvd_dask.engine.runner import Runner, Threads


def active_client() -> Any:
    """The current `distributed.Client`, if there is one and we are not inside one of its tasks."""
    if "distributed" not in sys.modules:
        return None
    from distributed import Client, get_worker

    with suppress(ValueError):
        get_worker()
        return None  # waiting for tasks from inside a task can take a cluster's last thread
    with suppress(ValueError):
        return Client.current()
    return None


def open_runner(client: Any = None, n_jobs: Any = None, *, local: bool = False) -> Runner:
    """A runner, to be closed after use. `local` asks for threads even if there is a client."""
    n_jobs = None if n_jobs in (None, -1) else checks.whole("n_jobs", n_jobs, 1)
    client = None if local else client or active_client()
    if client is None:
        return Threads(n_jobs)
    from bsvd_dask.engine.cluster import Cluster

    return Cluster(client, Threads(n_jobs))
