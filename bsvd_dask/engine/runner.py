"""`Runner`, the interface through which task graphs run, and `Threads`, its local implementation.

`engine.cluster.Cluster` implements it on `distributed`. The verbs follow Dask's: `persist` computes
results and leaves them where they are, and `gather` brings them into this process.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, TypeVar

import dask
import dask.threaded
from dask.delayed import Delayed
from dask.system import CPU_COUNT
from dask.task_spec import Task, TaskRef

from bsvd_dask.engine.graph import Call, Graph, Handle, TaskFunction
from bsvd_dask.kernels.threads import Team
from bsvd_dask.signals import exit_on_termination

if TYPE_CHECKING:
    from distributed import Client

Result = TypeVar("Result")

_SCORES_WORTH_A_CLUSTER = 2**22
_MOST_LOCAL_STRIPES = 16  # a finer grid would cost more in tasks than further cores could gain


def power_of_two(at_least: float) -> int:
    """Return the smallest power of two that is no less than `at_least`."""
    size = 1
    while size < at_least:
        size *= 2
    return size


def stripes_for_blocks_of(n_ratings: int, size: float) -> int:
    """Return the fewest stripes per side for which the mean block has at most `size` ratings."""
    return power_of_two((n_ratings / size) ** 0.5)


def add_up(*values: Any) -> Any:
    """Return the sum of several tasks' results."""
    return sum(values[1:], values[0])


def partition_size(n_rows: int) -> int:
    """Return the rows of a partition on the CPU: enough for every core, each worth a task."""
    return min(max(-(-n_rows // 16), 2**18), 2**21)


class FitSize(NamedTuple):
    """What is known of the size of a fit of ratings. The zeros stand until the ids are counted."""

    n_ratings: int
    longest_row: int = 0  # the most ratings of one user or item
    side_bytes: tuple[int, int] = (0, 0)  # of all users' and of all items' rows in training


class Readable(Protocol):
    """A source of ratings or pairs."""

    def readable_on(self, runner: "Runner") -> bool:
        """Whether the runner's tasks can read it themselves."""


class Runner(ABC):
    """Runs task graphs. Use it as a context manager: on exit it frees its threads and futures.

    That includes an exit by Ctrl-C or SIGTERM.
    """

    remote: bool  # whether tasks run in other processes, and may run twice
    local: "Threads"  # for work on what this process holds
    client: "Client | None" = None
    on_gpus = False  # whether it is restricted to the workers that have a GPU
    uses_gpu = False  # whether its tasks get their arrays there (gpu.py)

    @property
    def host(self) -> "Runner":
        """The runner whose tasks get their arrays in main memory."""
        return self

    @property
    def device_name(self) -> str:
        """The name of the device on which its tasks run (kernels/devices.py)."""
        return "cpu"

    def plan(self, size: FitSize) -> None:  # noqa: B027
        """Learn how large the fit is. This may change `uses_gpu`."""

    def download(self, handles: Sequence[Handle]) -> list[Handle]:
        """Return handles to the same values, which the tasks of `host` can take."""
        return list(handles)

    def partition_size(self, n_rows: int) -> int:
        """Return how many rows a partition of ratings should have."""
        return partition_size(n_rows)

    def task_memory(self) -> float:
        """Return the bytes that one task may hold, where the data need not fit in memory."""
        return math.inf

    def buckets(self, n_rows: int) -> int:
        """Return into how many buckets a shuffle by hash should go, a power of two."""
        return power_of_two(n_rows / self.partition_size(n_rows))

    @abstractmethod
    def persist(self, graph: Graph, wanted: Sequence[Handle]) -> list[Handle]:
        """Run `graph`, wait for the `wanted` tasks, and return handles to their results.

        The graph is left empty.
        """

    @abstractmethod
    def gather(self, handles: Sequence[Handle]) -> list[Any]:
        """Bring the values behind `handles` into this process."""

    @abstractmethod
    def send(self, values: Iterable[Any], *, once: bool = False) -> list[Handle]:
        """Scatter values from this process, and return handles that tasks can take.

        Value n gets the placement n. With `once`, a value that an earlier call sent, and that
        the workers still hold, is not sent again.
        """

    @abstractmethod
    def persist_delayed(self, parts: Sequence[Delayed]) -> list[Handle]:
        """Persist partitions of the user's own Dask collection, and return handles to them."""

    @abstractmethod
    def stripes(self, n_ratings: int) -> int:
        """Return the stripes per side of the grid that suits these threads or workers in set-up."""

    @abstractmethod
    def sweep_stripes(self, size: FitSize, n_stripes: int | None) -> int:
        """Return the stripes per side for training. `n_stripes` is the caller's wish, if any."""

    @abstractmethod
    def placements(self) -> int:
        """Return among how many placements a grid's stripes are shared, a power of two."""

    @abstractmethod
    def team_size(self) -> int:
        """Return how many threads each task of a wide graph has."""

    @abstractmethod
    def threads(self) -> int:
        """Return how many tasks can run at once."""

    @abstractmethod
    def close(self) -> None:
        """Cancel the tasks that have not run, and release all results."""

    def for_job(self, *sources: Readable | None, n_scores: int = 0) -> "Runner":
        """Decide where a job runs: on this runner, or on threads in this process.

        A cluster takes the job if its workers can read one of the `sources` themselves, or if the
        job computes so many scores that sending the model pays. Only a fit never asks: it always
        runs on the cluster.
        """
        if not self.remote or n_scores >= _SCORES_WORTH_A_CLUSTER:
            return self
        on_workers = any(source is not None and source.readable_on(self) for source in sources)
        return self if on_workers else self.local

    def retrying(self, attempt: Callable[[], Result]) -> Result:
        """Call `attempt`, and call it again if data that it had put on the workers is lost."""
        return attempt()

    def made_progress(self) -> None:  # noqa: B027
        """Reset `retrying`'s count of failures, because this attempt got further than the last."""

    def everywhere(self, function: Callable[[], Result]) -> list[Result]:
        """Call `function` once in each process that runs tasks, and return the results.

        A worker on which it fails is left out.
        """
        return [function()]

    def true_everywhere(self, condition: Callable[[], bool]) -> bool:
        """Return whether `condition()` is true in each of those. An error counts as false."""
        return condition()

    def restrict_to_gpus(self, has_gpu: Callable[[], bool] | None) -> bool:
        """Return whether any process has a GPU. If so, tasks are placed only on those from now on.

        None lifts the restriction.
        """
        self.on_gpus = has_gpu is not None and any(self.everywhere(has_gpu))
        return self.on_gpus

    def keep_after_close(self, handles: Sequence[Handle]) -> None:  # noqa: B027
        """Keep the results behind `handles` when this runner closes."""

    def holds(self, handles: Sequence[Handle]) -> bool:
        """Return whether futures that an earlier runner kept with `leave` can be used here."""
        return False

    def __enter__(self) -> Self:
        self._on_exit = ExitStack()
        self._on_exit.enter_context(exit_on_termination())
        self._on_exit.callback(self.close)
        return self

    def __exit__(self, *_: object) -> None:
        self._on_exit.close()

    def compute(self, graph: Graph, wanted: Sequence[Handle]) -> list[Any]:
        """Run `graph`, and bring the results of the `wanted` tasks into this process."""
        return self.gather(self.persist(graph, wanted))

    def call(self, function: TaskFunction, *args: Handle) -> Any:
        """Run one wide task, and bring its result into this process."""
        graph = Graph(wide=True)
        return self.compute(graph, [graph.add(function, *args, placement=0)])[0]

    def map(self, function: TaskFunction, parts: Sequence[Handle], *args: Handle) -> list[Handle]:
        """Persist `function(part, *args)` for each partition."""
        graph = Graph()
        return self.persist(graph, [graph.add(function, part, *args) for part in parts])

    def reduce(
        self,
        function: TaskFunction,
        parts: Sequence[Handle],
        *args: Handle,
        merge: TaskFunction = add_up,
    ) -> Any:
        """Map `function(part, *args)` over the partitions, and reduce with `merge(*results)`."""
        if len(parts) == 1 and not (self.remote or self.uses_gpu):
            return merge(function(parts[0], *args))
        graph = Graph()
        total = graph.merge(merge, [graph.add(function, part, *args) for part in parts])
        return self.compute(graph, [total])[0]


def _run_once(holder: list[Call], *dependencies: object) -> object:
    """Take the call out of `holder` and make it, with `dependencies` in place of its `TaskRef`s."""
    function, args = holder.pop()
    results = iter(dependencies)
    return function(*[next(results) if isinstance(arg, TaskRef) else arg for arg in args])


def _single_use_task(key: Hashable, call: Call) -> Task:
    """Return a task that drops its arguments when it has run, which a plain `Task` does not.

    This is safe because the threaded scheduler never runs a task twice.
    """
    return Task(key, _run_once, [call], *[arg for arg in call.args if isinstance(arg, TaskRef)])


def _pop_and_call(calls: dict[Hashable, Call], key: Hashable) -> object:
    function, args = calls.pop(key)
    return function(*args)


def _run_in_order(graph: Graph, wanted: Sequence[Handle]) -> list[Handle]:
    """Run a graph's tasks in this thread, and drop each result after its last use."""
    arguments = chain(wanted, *(call.args for call in graph.calls.values()))
    uses_left = Counter(arg.key for arg in arguments if isinstance(arg, TaskRef))
    results: dict[Hashable, object] = {}

    def use(arg: Handle) -> object:
        if not isinstance(arg, TaskRef):
            return arg
        uses_left[arg.key] -= 1
        return results[arg.key] if uses_left[arg.key] else results.pop(arg.key)

    del arguments
    for key in list(graph.calls):
        call = graph.calls.pop(key)
        results[key] = call.function(*map(use, call.args))
    return list(map(use, wanted))


class Threads(Runner):
    """Dask's threaded scheduler. A handle is the value itself."""

    remote = False

    def __init__(self, n_jobs: int | None = None) -> None:
        self.n_jobs = n_jobs or CPU_COUNT
        # These are made on first use, because a request for one list needs neither.
        self._teams: dict[int, Team] = {}  # by size
        self._background: ThreadPoolExecutor | None = None
        self._is_stopping = False

    @property
    def local(self) -> "Threads":  # type: ignore[override]
        return self

    def _team(self, size: int) -> Team:
        return self._teams.get(size) or self._teams.setdefault(size, Team(size))

    def _pool(self, n_tasks: int) -> ThreadPoolExecutor:
        """Return a thread pool for a graph of `n_tasks`."""
        # Each running task needs scratch memory, so only a share of them run at once.
        size = min(self.n_jobs, max(power_of_two(n_tasks / 4), _MOST_LOCAL_STRIPES))
        return self._team(size).pool

    def persist(self, graph: Graph, wanted: Sequence[Handle]) -> list[Handle]:
        if self._is_stopping:
            raise CancelledError
        if graph.wide:
            with nullcontext() if graph.needs_gpu else self._team(self.n_jobs).working():
                return _run_in_order(graph, wanted)
        if len(graph.calls) == 1 or graph.is_quick:  # a lone task should not wait for a thread
            return _run_in_order(graph, wanted)
        if not any(isinstance(arg, TaskRef) for call in graph.calls.values() for arg in call.args):
            # Independent tasks need no scheduler, whose own thread would compete for the GIL.
            keys = list(graph.calls)
            results = self._pool(len(keys)).map(partial(_pop_and_call, graph.calls), keys)
            by_key = dict(zip(keys, results, strict=True))
            return [by_key[handle.key] for handle in wanted]
        tasks = {key: _single_use_task(key, graph.calls.pop(key)) for key in list(graph.calls)}
        outputs = [handle.key for handle in wanted]
        return list(dask.threaded.get(tasks, outputs, pool=self._pool(len(tasks))))

    def gather(self, handles: Sequence[Handle]) -> list[Any]:
        return list(handles)

    def send(self, values: Iterable[Any], *, once: bool = False) -> list[Handle]:
        return list(values)

    def persist_delayed(self, parts: Sequence[Delayed]) -> list[Handle]:
        return list(dask.compute(*parts, scheduler="threads", pool=self._pool(len(parts))))

    def stripes(self, n_ratings: int) -> int:
        # Twice the threads leaves a ready stripe for whichever thread finishes first.
        to_fill_threads = (
            min(power_of_two(2 * self.n_jobs), _MOST_LOCAL_STRIPES) if self.n_jobs > 1 else 1
        )
        worth_the_overhead = stripes_for_blocks_of(n_ratings, 2**19)
        # Small blocks keep the sort's scratch memory low and Ctrl-C prompt.
        small = min(stripes_for_blocks_of(n_ratings, 2**21), 8)
        within_size_limit = stripes_for_blocks_of(n_ratings, 2**24)
        return max(min(to_fill_threads, worth_the_overhead), small, within_size_limit)

    def sweep_stripes(self, size: FitSize, n_stripes: int | None) -> int:
        return 1  # all threads share one block, and pass its stripes on without Python

    def placements(self) -> int:
        return 1

    def team_size(self) -> int:
        return self.n_jobs

    def threads(self) -> int:
        return self.n_jobs

    def in_background(self, function: Callable[[], Result]) -> Future[Result]:
        """Start a function that runs graphs here. Closing stops it before its next graph."""
        self._background = self._background or ThreadPoolExecutor(1, "bsvd-background")
        return self._background.submit(function)

    def stop_background(self) -> None:
        """Stop any function of `in_background` before its next graph, and wait for that."""
        if self._background is not None:
            self._is_stopping = True
            self._background.shutdown()
            self._background, self._is_stopping = None, False

    def close(self) -> None:
        self.stop_background()
        teams, self._teams = self._teams, {}  # it can be used again
        for team in teams.values():
            team.pool.shutdown(cancel_futures=True)
