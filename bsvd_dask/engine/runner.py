"""What set-up and training ask of the place where they run, and how local threads provide it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, Self, TypeVar

import dask
import dask.threaded
from dask.delayed import Delayed
from dask.system import CPU_COUNT
from dask.task_spec import Task, TaskRef

from bsvd_dask.engine.graph import Graph, Handle

Result = TypeVar("Result")

_SCORES_WORTH_A_CLUSTER = 2**22
_MOST_LOCAL_STRIPES = 8  # further cores go to threads inside each task


def power_of_two(at_least: float) -> int:
    """The smallest power of two that is no less than `at_least`."""
    size = 1
    while size < at_least:
        size *= 2
    return size


def stripes_for_blocks_of(n_ratings: int, size: float) -> int:
    """The smallest grid whose blocks hold no more than `size` ratings on average."""
    return power_of_two((n_ratings / size) ** 0.5)


def add_up(*values: Any) -> Any:
    """The sum of several tasks' results."""
    return sum(values[1:], values[0])


class Readable(Protocol):
    """A source of ratings or pairs."""

    def readable_on(self, runner: "Runner") -> bool:
        """Whether the runner's tasks can read it themselves."""


class Runner(ABC):
    """Runs graphs. Used as a context manager, which leaves nothing behind."""

    remote: bool  # whether tasks run in other processes, and may run twice
    local: "Threads"  # for work on what this process holds
    client: Any = None
    on_gpus = False

    @abstractmethod
    def persist(
        self, graph: Graph, wanted: Sequence[Handle], *, block_threads: int = 1
    ) -> list[Handle]:
        """Compute the `wanted` tasks, each of which uses `block_threads` threads, and keep
        the results.
        """

    @abstractmethod
    def gather(self, handles: Sequence[Handle]) -> list[Any]:
        """The values behind `handles`, in this process."""

    @abstractmethod
    def send(self, values: Iterable[Any], *, once: bool = False) -> list[Handle]:
        """Make this process's values available to tasks.

        Value n goes to home n. With `once`, a value that is still there from an
        earlier call is not sent again.
        """

    @abstractmethod
    def adopt(self, parts: Sequence[Delayed]) -> list[Handle]:
        """Compute parts of the user's own Dask collection, and keep the results."""

    @abstractmethod
    def stripes(self, n_ratings: int) -> int:
        """The stripes per side that suit this place."""

    @abstractmethod
    def block_threads(self, n_stripes: int) -> int:
        """How many threads each block task should use."""

    @abstractmethod
    def threads(self) -> int:
        """How many tasks can run at once."""

    @abstractmethod
    def close(self) -> None:
        """Stop what is still running."""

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
        """Note that an attempt got further than those before it."""

    def everywhere(self, function: Callable[[], Result]) -> list[Result]:
        """Call `function` once in each process that runs tasks."""
        return [function()]

    def keep_to_gpus(self, has_gpu: Callable[[], bool]) -> bool:
        """Say whether any process has a GPU and, if so, use only those from now on."""
        self.on_gpus = any(self.everywhere(has_gpu))
        return self.on_gpus

    def leave(self, handles: Sequence[Handle]) -> None:  # noqa: B027
        """Let `handles` outlive this runner."""

    def holds(self, handles: Sequence[Handle]) -> bool:
        """Whether futures that an earlier runner left can be used here."""
        return False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def compute(self, graph: Graph, wanted: Sequence[Handle]) -> list[Any]:
        """The results of the `wanted` tasks, in this process."""
        return self.gather(self.persist(graph, wanted))

    def map(
        self, function: Callable[..., Any], parts: Sequence[Handle], *args: Any
    ) -> list[Handle]:
        """Keep `function(part, *args)` for each part."""
        graph = Graph()
        return self.persist(graph, [graph.add(function, part, *args) for part in parts])

    def reduce(
        self,
        function: Callable[..., Any],
        parts: Sequence[Handle],
        *args: Any,
        merge: Callable[..., Any] = add_up,
    ) -> Any:
        """`merge` over `function(part, *args)` of every part, in this process."""
        if len(parts) == 1 and not self.remote:
            return merge(function(parts[0], *args))
        graph = Graph()
        total = graph.merge(merge, [graph.add(function, part, *args) for part in parts])
        return self.compute(graph, [total])[0]


def _call(box: list[Any], *results: Any) -> Any:
    (function, args), filled = box.pop(), iter(results)
    return function(*[next(filled) if isinstance(arg, TaskRef) else arg for arg in args])


def _once(key: Any, call: Any) -> Task:
    """A task that lets go of its arguments. Local threads never run one twice."""
    return Task(key, _call, [call], *[arg for arg in call[1] if isinstance(arg, TaskRef)])


class Threads(Runner):
    """Dask's threaded scheduler. A handle is the value itself."""

    remote = False

    def __init__(self, n_jobs: int | None = None) -> None:
        self.n_jobs = n_jobs or CPU_COUNT
        self._pools: dict[int, ThreadPoolExecutor] = {}

    @property
    def local(self) -> "Threads":  # type: ignore[override]
        return self

    def _pool(self, n_tasks: int, block_threads: int = 1) -> ThreadPoolExecutor:
        # Each running task has scratch memory, so only a share of them run at once.
        size = min(
            max(self.n_jobs // block_threads, 1),
            max(power_of_two(n_tasks / 8), _MOST_LOCAL_STRIPES),
        )
        if size not in self._pools:
            self._pools[size] = ThreadPoolExecutor(size, "bsvd")
        return self._pools[size]

    def persist(
        self, graph: Graph, wanted: Sequence[Handle], *, block_threads: int = 1
    ) -> list[Handle]:
        if len(graph.calls) == 1:  # a lone task should not wait for a thread
            function, args = graph.calls.popitem()[1]
            return [function(*args)] * len(wanted)
        tasks = {key: _once(key, graph.calls.pop(key)) for key in list(graph.calls)}
        keys = [handle.key for handle in wanted]
        return list(dask.threaded.get(tasks, keys, pool=self._pool(len(tasks), block_threads)))

    def gather(self, handles: Sequence[Handle]) -> list[Any]:
        return list(handles)

    def send(self, values: Iterable[Any], *, once: bool = False) -> list[Handle]:
        return list(values)

    def adopt(self, parts: Sequence[Delayed]) -> list[Handle]:
        return list(dask.compute(*parts, scheduler="threads", pool=self._pool(len(parts))))

    def stripes(self, n_ratings: int) -> int:
        if self.on_gpus:  # one GPU takes blocks one by one, and each waits for its busiest row
            return stripes_for_blocks_of(n_ratings, 2**27)
        # Twice the threads leaves a ready block for whichever thread finishes first.
        busy = min(power_of_two(2 * self.n_jobs), _MOST_LOCAL_STRIPES) if self.n_jobs > 1 else 1
        worth_a_task = stripes_for_blocks_of(n_ratings, 2**19)
        # Small blocks keep the sort's scratch memory low and Ctrl-C prompt.
        small = min(stripes_for_blocks_of(n_ratings, 2**21), _MOST_LOCAL_STRIPES)
        return max(min(busy, worth_a_task), small, stripes_for_blocks_of(n_ratings, 2**24))

    def block_threads(self, n_stripes: int) -> int:
        return -(-self.n_jobs // n_stripes)

    def threads(self) -> int:
        return self.n_jobs

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].shutdown(cancel_futures=True)
