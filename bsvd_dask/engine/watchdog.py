"""A watchdog for work on a cluster, so that waiting for it always ends.

Dask waits without limit for a worker that is paused for memory or frozen, and for a task that no
worker may run. The watchdog asks the scheduler how the awaited tasks stand, and raises an error
when that has not changed for too long. There are two limits, both in Dask's configuration:

- `bsvd.stall-timeout`, while no worker is running anything that the tasks wait for;
- `bsvd.task-timeout`, while tasks run but none of ours finishes.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import dask
from dask.utils import format_bytes, parse_timedelta
from distributed import Client

from bsvd_dask.errors import ClusterError

if TYPE_CHECKING:
    from distributed import Scheduler
    from distributed.scheduler import WorkerState

Result = TypeVar("Result")

POLL = 1.0  # seconds between checks
_SILENT_AFTER = 10  # seconds without a heartbeat
_DEFAULTS = {"bsvd.stall-timeout": "30s", "bsvd.task-timeout": "30m"}


def _timeout(setting: str) -> float:
    return float(parse_timedelta(dask.config.get(setting, _DEFAULTS[setting])))


def in_background(call: Callable[[], Result]) -> Future[Result]:
    """Start a call that may never return, on a thread that does not keep the process alive."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="bsvd-call", daemon=True).start()
    return outcome


def ask_scheduler(call: Callable[[], Result]) -> Result:
    """Return the result of a quick call to the scheduler, or raise an error if it is gone."""
    limit = 2 * _timeout("bsvd.stall-timeout")  # it is silent while it takes in a large graph
    outcome = in_background(call)
    try:
        if not wait([outcome], limit).done:
            raise TimeoutError(f"it has not answered for {limit:g} s")
        return outcome.result()
    except OSError as error:
        raise ClusterError(
            f"The scheduler cannot be reached: {error}. Check that it runs, and connect a new "
            "Client. A fit with checkpoint_dir resumes when it is started again.",
            "checkpoint_dir",
        ) from error


def describe_limit(memory_limit: int) -> str:
    """Format a memory limit in decimal units and in Dask's binary ones."""
    return f"{memory_limit / 1e6:,.0f} MB ({format_bytes(memory_limit)})"


class _WorkerHealth(NamedTuple):
    address: str
    is_paused: bool  # for lack of memory
    is_silent: bool
    is_executing: bool
    is_receiving: bool  # data from another worker
    is_awaited: bool  # whether our tasks are assigned to it, or queued for any worker
    memory: int  # bytes
    memory_limit: int


class _Survey(NamedTuple):
    """How some tasks stand."""

    states: dict[str, int]  # how many of them and their unfinished dependencies are in each state
    spilled: int  # bytes on the disks of paused workers
    workers: list[_WorkerHealth]

    @property
    def is_active(self) -> bool:
        """Whether anything is happening that could finish the tasks."""
        healthy = not any(worker.is_paused or worker.is_silent for worker in self.workers)
        if not self.states:  # the wait is for a transfer to or from the client
            return healthy
        return any(
            (worker.is_executing and not worker.is_silent) or (worker.is_receiving and healthy)
            for worker in self.workers
            if worker.is_awaited
        )


def _health(worker: "WorkerState", is_awaited: bool) -> _WorkerHealth:
    counts = worker.metrics.get("task_counts", {})
    return _WorkerHealth(
        address=worker.address,
        is_paused=worker.status.name == "paused",
        is_silent=time.time() - worker.last_seen > _SILENT_AFTER,
        is_executing=bool(counts.get("executing") or counts.get("long-running")),
        is_receiving=bool(worker.metrics.get("transfer", {}).get("incoming_bytes")),
        is_awaited=is_awaited,
        memory=worker.memory.process,
        memory_limit=worker.memory_limit or 0,
    )


def _survey(keys: Sequence[Hashable], dask_scheduler: "Scheduler") -> _Survey:
    """On the scheduler: report on the tasks `keys` and on all that they wait for."""
    known = [dask_scheduler.tasks[key] for key in keys if key in dask_scheduler.tasks]
    stack = [task for task in known if task.state != "memory"]
    unfinished = set(stack)
    while stack:
        dependencies = set(stack.pop().waiting_on or ()) - unfinished
        unfinished |= dependencies
        stack += dependencies
    states = Counter(str(task.state) for task in unfinished)
    assigned = {task.processing_on for task in unfinished}
    workers = list(dask_scheduler.workers.values())
    return _Survey(
        dict(states),
        sum(worker.memory.spilled for worker in workers if worker.status.name == "paused"),
        [_health(worker, worker in assigned or "queued" in states) for worker in workers],
    )


def _explain(survey: _Survey, seconds: float, setting: str) -> ClusterError:
    stalled = f"The cluster has made no progress for {seconds:.0f} s"
    wait_longer = f"To wait longer, raise Dask's setting {setting}."
    for worker in survey.workers:
        if worker.is_paused:
            return ClusterError(
                f"{stalled}: the worker {worker.address} is paused for lack of memory. It uses "
                f"{worker.memory / 1e6:,.0f} MB of its memory limit of "
                f"{describe_limit(worker.memory_limit)}. Raise the workers' memory_limit, or "
                "raise n_blocks so that each task needs less.",
                "n_blocks",
            )
    if silent := [worker.address for worker in survey.workers if worker.is_silent]:
        cause = f"the worker {silent[0]} does not answer. Restart it, or remove it."
    elif "no-worker" in survey.states:
        cause = "no worker may run its tasks. Check their resources and worker restrictions."
    else:
        cause = "its tasks do not finish. The workers' logs and client.call_stack() show why."
    return ClusterError(f"{stalled}: {cause} {wait_longer}")


class Watchdog:
    """Watches one wait: for the tasks `keys` or, without any, for a call to the workers."""

    def __init__(self, client: Client, keys: Sequence[Hashable] = ()) -> None:
        self._client, self._keys = client, keys
        self._last: _Survey | None = None
        self._last_checked = time.monotonic()
        self._without_progress = self._without_activity = 0.0  # seconds

    def check(self) -> None:
        """Raise `ClusterError` if the wait has stalled. Call this about every `POLL` seconds."""
        survey = ask_scheduler(lambda: self._client.run_on_scheduler(_survey, self._keys))
        now = time.monotonic()
        # A longer gap means that this process was suspended, which is no fault of the cluster's.
        elapsed = min(now - self._last_checked, 5 * POLL)
        last, self._last, self._last_checked = self._last, survey, now
        if last is None or (last.states, last.spilled) != (survey.states, survey.spilled):
            self._without_progress = self._without_activity = 0.0
            return
        self._without_progress += elapsed
        self._without_activity += 0 if survey.is_active else elapsed
        if self._without_activity > _timeout("bsvd.stall-timeout"):
            raise _explain(survey, self._without_progress, "bsvd.stall-timeout")
        if self._without_progress > _timeout("bsvd.task-timeout"):
            raise _explain(survey, self._without_progress, "bsvd.task-timeout")


def watched(client: Client, call: Callable[[], Result], keys: Sequence[Hashable] = ()) -> Result:
    """Return the result of a blocking call that involves the workers, unless they stall."""
    outcome, watchdog = in_background(call), Watchdog(client, keys)
    while not wait([outcome], POLL).done:
        watchdog.check()
    return outcome.result()
