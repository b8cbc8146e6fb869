"""Where work may run: on the given client, else on the active one, else on local threads."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from bsvd_dask import checks
from bsvd_dask.engine.runner import Runner, Threads

if TYPE_CHECKING:
    from distributed import Client

# With fewer, passing stripes between workers takes longer than an epoch does.
RATINGS_WORTH_TWO_WORKERS = 2**20

_only_threads = ContextVar("only_threads", default=False)


@contextmanager
def only_threads() -> Iterator[None]:
    """Run the calls in this block on local threads, even if there is a client."""
    token = _only_threads.set(True)
    try:
        yield
    finally:
        _only_threads.reset(token)


def is_small(n_ratings: int) -> bool:
    """Return whether a fit on so many ratings is quickest in one process."""
    return n_ratings < RATINGS_WORTH_TWO_WORKERS


def _active_client() -> "Client | None":
    """Return the current `distributed.Client`, unless there is none or this is one of its tasks."""
    if "distributed" not in sys.modules:
        return None
    from distributed import Client, get_worker

    with suppress(ValueError):
        get_worker()
        return None  # waiting for tasks from inside a task can take a cluster's last thread
    with suppress(ValueError):
        return Client.current()
    return None


class Resources(NamedTuple):
    """The user's `client` and `n_jobs`. Every runner is opened from these."""

    client: "Client | None" = None
    n_jobs: int | None = None  # threads in this process; None or -1 is every core

    def open(self) -> Runner:
        """Return a runner, to be used as a context manager."""
        n_jobs = None if self.n_jobs in (None, -1) else checks.whole("n_jobs", self.n_jobs, 1)
        client = self.client or _active_client()
        if client is None or _only_threads.get():
            return Threads(n_jobs)
        from bsvd_dask.engine.cluster import Cluster

        return Cluster(client, Threads(n_jobs))
