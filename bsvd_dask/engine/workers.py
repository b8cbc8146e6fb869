"""The list of a cluster's workers, and the checks that they can run this package's tasks."""

import platform
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import dask
from dask.utils import parse_timedelta
from distributed import Client

from bsvd_dask import __version__
from bsvd_dask.engine.watchdog import Result, ask_scheduler, describe_limit, watched
from bsvd_dask.errors import ClusterError

if TYPE_CHECKING:
    from distributed import Scheduler

_TURNOVERS = 3  # how often the equivalent of all workers may be lost without any progress
# Calls a function in the processes at some addresses, and returns the results of those that answer.
_Ask = Callable[[Callable[[], str], list[str]], dict[str, str]]


class Worker(NamedTuple):
    """A worker's address and resources."""

    address: str
    threads: int
    memory: int  # bytes; 0 if there is no limit


def _list_workers(dask_scheduler: "Scheduler") -> dict[str, Worker]:
    """On the scheduler: return its workers, by address."""
    return {
        address: Worker(address, state.nthreads, state.memory_limit or 0)
        for address, state in dask_scheduler.workers.items()
    }


def _version_probe() -> Callable[[], str]:
    # A nested function is pickled by value, so it also runs where the package is missing.
    def probe() -> str:
        try:
            import bsvd_dask
        except ImportError:
            return "no bsvd-dask"
        return f"bsvd-dask {bsvd_dask.__version__}"

    return probe


def _check_versions(ask: _Ask, who: str, addresses: list[str]) -> list[str]:
    """Refuse processes with another Python or version of this package. Return those that pass."""

    def compare(address: str, found: str, own: str) -> None:
        if found != own:
            raise ClusterError(
                f"{who} {address} has {found}, and this process has {own}. Install the same "
                "version on the scheduler and on every worker."
            )

    # Bytecode can crash another Python, so the first function is one that is sent by its name.
    # `client.get_versions` would do too, but it waits for every worker, even for a frozen one.
    own_python = "Python {}.{}".format(*platform.python_version_tuple())
    pythons = ask(platform.python_version, addresses)
    for address, version in pythons.items():
        compare(address, f"Python {version.rpartition('.')[0]}", own_python)
    versions = ask(_version_probe(), list(pythons)) if pythons else {}
    for address, found in versions.items():
        compare(address, found, f"bsvd-dask {__version__}")
    return list(versions)


class Workers:
    """The workers that tasks may use, in an order that stays the same as others join or leave."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.workers: list[Worker] = []
        self._scheduler_checked = False
        self._usable: dict[str, bool] = {}  # for each worker that has been checked
        self._has_gpu: Callable[[], bool] | None = None
        self._present: dict[str, Worker] = {}  # at the last look, whether usable or not
        self._memory_limit = 0  # the lowest among the workers that were last seen
        self._most_present = 1
        self.n_lost = 0  # workers that have gone since the work last got further

    def _connected(self) -> dict[str, Worker]:
        """Ask the scheduler for its workers, by address."""
        if self.client.status != "running":
            raise OSError(f"the client is {self.client.status}")
        if not self._scheduler_checked:
            _check_versions(self._on_scheduler, "The scheduler", [self.client.scheduler.address])
            self._scheduler_checked = True
        # `client.scheduler_info` may return a cached answer, which lists no workers.
        return self.client.run_on_scheduler(_list_workers)

    def _on_scheduler(self, function: Callable[[], str], addresses: list[str]) -> dict[str, str]:
        return dict.fromkeys(addresses, self.client.run_on_scheduler(function))

    def run(self, function: Callable[[], Result], addresses: list[str]) -> dict[str, Result]:
        """Call `function` on some workers, and return the results of those where it succeeds."""
        call = partial(self.client.run, function, workers=addresses, on_error="ignore")
        return watched(self.client, call)

    def memory_advice(self) -> str:
        """Return what to tell a user whose workers keep dying."""
        limit = "the machine's memory"
        if self._memory_limit:
            limit = f"their memory limit of {describe_limit(self._memory_limit)}"
        return (
            f"Workers are killed when they exceed {limit}; their logs say if that was the cause. "
            "Then raise the workers' memory_limit, or raise n_blocks so that each task needs less."
        )

    def _count_losses(self, present: dict[str, Worker]) -> None:
        """Give up on workers that die again and again. Nannies would restart them for ever."""
        self.n_lost += len(self._present.keys() - present.keys())
        self._present = present
        self._most_present = max(self._most_present, len(present))
        if limits := [worker.memory for worker in present.values() if worker.memory]:
            self._memory_limit = min(limits)
        if self.n_lost >= _TURNOVERS * self._most_present:
            raise ClusterError(
                f"{self.n_lost} workers were lost before the work got any further. "
                + self.memory_advice(),
                "n_blocks",
            )

    def require_gpu(self, has_gpu: Callable[[], bool] | None) -> None:
        """From now on, count only the workers on which `has_gpu()` holds, or with None, all."""
        if has_gpu is not self._has_gpu:
            self._has_gpu, self._usable = has_gpu, {}

    def _usable_now(self) -> dict[str, Worker]:
        """Return the workers that tasks may use. Each is checked when it is first seen."""
        present = ask_scheduler(self._connected)
        self._count_losses(present)
        if new := sorted(present.keys() - self._usable.keys()):
            passed = _check_versions(self.run, "The worker", new)
            if self._has_gpu is None:
                self._usable |= dict.fromkeys(passed, True)
            elif passed:
                self._usable |= self.run(self._has_gpu, passed)
        return {address: worker for address, worker in present.items() if self._usable.get(address)}

    def refresh(self) -> list[Worker]:
        """Update the list from the scheduler, and return it. If it is empty, wait for a worker."""
        timeout = parse_timedelta(dask.config.get("bsvd.worker-timeout", "30s"))
        deadline = time.monotonic() + timeout
        while not (present := self._usable_now()):
            if time.monotonic() > deadline:
                wanted = "workers" if self._has_gpu is None else "workers with a GPU"
                raise ClusterError(
                    f"The cluster has had no {wanted} for "
                    f"{timeout:g} s. Start some, or wait for queued ones with "
                    "client.wait_for_workers() first. "
                    f"{self.memory_advice() if self.n_lost else ''}".rstrip()
                )
            time.sleep(0.1)
        order = {worker.address: n for n, worker in enumerate(self.workers)}
        self.workers = sorted(
            present.values(),
            key=lambda worker: (order.get(worker.address, len(order)), worker.address),
        )
        return self.workers

    def placement(self, number: int) -> str:
        """Return the address of the worker for the placement `number`."""
        return self.workers[number % len(self.workers)].address
