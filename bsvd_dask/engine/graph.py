"""A Dask graph, built one task at a time."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from dask.task_spec import TaskRef

# A value that tasks can take as an argument: the value itself on local threads, a future on a
# cluster, or a reference to another task of the same graph.
Handle: TypeAlias = Any


class Graph:
    """Calls, and the stripe beside which each would best run.

    Running a graph uses it up. An argument that nothing else holds is thus freed as soon as its
    last task is done, and one form of the ratings can turn into the next in little more room.
    """

    def __init__(self) -> None:
        self.calls: dict[Any, tuple[Callable[..., Any], tuple[Handle, ...]]] = {}
        self.placements: dict[Any, int] = {}
        self.token = uuid.uuid4().hex  # Dask merges equal keys, also across fits

    def add(
        self, function: Callable[..., Any], *args: Handle, placement: int | None = None
    ) -> Handle:
        """Add the task `function(*args)`. Tasks with the same `placement` run on the same
        worker.
        """
        name = getattr(function, "__name__", "task").strip("_").replace("_", "-")
        key = (f"bsvd-{name}-{self.token}", len(self.calls))
        self.calls[key] = function, args
        if placement is not None:
            self.placements[key] = placement
        return TaskRef(key)

    def each(self, function: Callable[..., Any], lists: Sequence[Any], *args: Any) -> list[Handle]:
        """Add `function(*row, *args)` for each row across `lists`. Row n has the home n."""
        rows = enumerate(zip(*lists, strict=True))
        return [self.add(function, *row, *args, placement=placement) for placement, row in rows]

    def merge(self, function: Callable[..., Any], handles: list[Handle]) -> Handle:
        """Reduce `handles` with `function(*values)`, as a tree so that no task holds them all."""
        while True:
            handles = [self.add(function, *handles[n : n + 8]) for n in range(0, len(handles), 8)]
            if len(handles) == 1:
                return handles[0]
