"""A Dask task graph, built one task at a time."""

import uuid
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from dask.task_spec import TaskRef

# A reference to a value that tasks can take as an argument. On local threads it is the value
# itself, on a cluster it is a future, and within a graph it is a `TaskRef` to another task.
Handle: TypeAlias = Any
TaskFunction: TypeAlias = Callable[..., object]
Value = TypeVar("Value")

_SPLIT_EVERY = 8  # results that one task of a tree reduction combines


def unchanged(value: Value) -> Value:
    """Return `value`. As a task, this moves it to a worker and to that worker's device."""
    return value


class Call(NamedTuple):
    """The task `function(*args)`."""

    function: TaskFunction
    args: tuple[Handle, ...]


class Consumable(list[Handle]):
    """Results of earlier graphs, as one argument. A task gets a list of them, which it may empty.

    On local threads, that frees each value while the task still runs.
    """


class Graph:
    """Tasks, and the worker on which each would best run.

    A graph runs once: a runner removes the tasks as it starts them. An argument that nothing else
    refers to is therefore freed as soon as its last task is done. That lets one form of the
    ratings turn into the next without both being in memory.

    The tasks of a `wide` graph are parallel inside (kernels/threads.py). A process runs one of them
    at a time, and lends it all of its threads.
    """

    def __init__(self, *, wide: bool = False) -> None:
        self.wide = wide
        self.needs_gpu = False  # whether even a task without a placement must run on a GPU worker
        self.is_quick = False  # whether its tasks take less time than handing them to threads
        self.calls: dict[Hashable, Call] = {}
        self.placements: dict[Hashable, int] = {}
        self.token = uuid.uuid4().hex  # Dask would merge equal keys, even those of two fits

    def add(self, function: TaskFunction, *args: Handle, placement: int | None = None) -> Handle:
        """Add the task `function(*args)`, and return a reference to its result.

        On a cluster, a task with the `placement` n prefers worker n modulo the number of workers.
        In a fit on GPUs it must run there.
        """
        name = getattr(function, "__name__", "task").strip("_").replace("_", "-")
        key = (f"bsvd-{name}-{self.token}", len(self.calls))
        self.calls[key] = Call(function, args)
        if placement is not None:
            self.placements[key] = placement
        return TaskRef(key)

    def each(
        self, function: TaskFunction, lists: Sequence[Sequence[Handle]], *args: Handle
    ) -> list[Handle]:
        """Add `function(lists[0][n], lists[1][n], ..., *args)` with the placement n, for each n."""
        rows = enumerate(zip(*lists, strict=True))
        return [self.add(function, *row, *args, placement=n) for n, row in rows]

    def merge(self, function: TaskFunction, handles: list[Handle]) -> Handle:
        """Add a tree reduction of `handles` by `function(*values)`, and return its root."""
        assert handles, "there is nothing to reduce"
        while True:
            starts = range(0, len(handles), _SPLIT_EVERY)
            handles = [self.add(function, *handles[n : n + _SPLIT_EVERY]) for n in starts]
            if len(handles) == 1:
                return handles[0]
