"""The `Runner` of a job that may use GPUs. It runs the same graphs, with CuPy's arrays.

Each task first moves the arrays among its arguments to its worker's GPU. Its result stays there
while enough memory is free, and otherwise goes back to main memory. So data that fits goes up once,
and other data streams through the GPU a task at a time.
"""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from operator import getitem
from typing import Any, NamedTuple

from dask.delayed import Delayed

from bsvd_dask.engine.graph import Call, Graph, Handle, TaskFunction
from bsvd_dask.engine.runner import FitSize, Runner, power_of_two, stripes_for_blocks_of
from bsvd_dask.kernels.devices import free_gpu_memory, use_gpu
from bsvd_dask.kernels.threads import alone
from bsvd_dask.kernels.transfer import to_host

_BYTES_PER_RATING = 80  # that a task needs to sort them: its input, output, keys and scratch space
_RESULT_BYTES = 16  # of those are its result
_MODEL_COPIES = 4  # of a block's stripes: for a retry, for the best epoch, and as work matrices
_LARGEST_TASK = 2**28  # ratings, so that Ctrl-C is prompt and no kernel runs for seconds
_LARGEST_REMOTE_PARTITION = 2**24  # ratings, which pass through a worker's main memory


class Gpus(NamedTuple):
    """The GPUs that a fit uses. A task may take half of the memory, and results the other half."""

    name: str  # see kernels/devices.py
    n_workers: int  # with one GPU each
    memory: int  # the fewest bytes that any of them had free when the fit began
    check: Callable[[str], None]  # given the name, raises if this process's GPU is wrong

    @classmethod
    def single(cls, name: str) -> "Gpus":
        """Return one GPU of this process, which is not tested before its tasks."""
        use_gpu(name)
        return cls(name, 1, free_gpu_memory(), check=lambda _: None)

    @property
    def task_size(self) -> int:
        """The most ratings that one task may have."""
        return min(max(self.memory // 2 // _BYTES_PER_RATING, 1), _LARGEST_TASK)

    def sweep_stripes(self, size: FitSize) -> int:
        """Return the fewest stripes that give each GPU one, and whose blocks fit.

        A GPU runs one block at a time, and each takes as long as its busiest row. It is therefore
        fastest on few large blocks.
        """
        for_model = _MODEL_COPIES * sum(size.side_bytes) / max(self.memory / 2, 1)
        for_ratings = stripes_for_blocks_of(size.n_ratings, self.task_size)
        return max(power_of_two(max(self.n_workers, for_model)), for_ratings)


def _on_gpu(gpus: Gpus, reserve: int, function: TaskFunction, *args: object) -> object:
    """Run one task on this process's GPU."""
    runtime = use_gpu(gpus.name)
    with alone():  # a team's threads would be on another device
        gpus.check(gpus.name)
        return runtime.run(function, args, reserve)


class DeviceRunner(Runner):
    """Runs graphs on the threads or workers of `host`: on their GPUs, once `plan` has chosen those.

    `choose` gets the fit's size, and returns the GPUs to use or None. `host` must be closed by
    whoever opened it.
    """

    def __init__(self, host: Runner, choose: Callable[[FitSize], Gpus | None]) -> None:
        self._host, self._choose = host, choose
        self.remote, self.local, self.client = host.remote, host.local, host.client
        self.gpus: Gpus | None = None
        self._has_used_gpu = False
        self._for_stripes = 0  # bytes that results must leave free, beyond a task's half

    @property
    def host(self) -> Runner:
        return self._host

    @property
    def device_name(self) -> str:
        return "cpu" if self.gpus is None else self.gpus.name

    def plan(self, size: FitSize) -> None:
        self.gpus = gpus = self._choose(size)
        self.uses_gpu = gpus is not None
        if gpus is not None:
            self._has_used_gpu = True
            self._for_stripes = min(2 * sum(size.side_bytes) // gpus.n_workers, gpus.memory // 4)

    def for_training(self) -> Runner:
        """Return a runner whose results may take the memory that the blocks had to leave free.

        A stripe that does not stay on a GPU travels in every wave, and a block only once an epoch.
        """
        training = copy.copy(self)
        training._for_stripes = 0
        return training

    def persist(self, graph: Graph, wanted: Sequence[Handle]) -> list[Handle]:
        if self.gpus is not None:
            graph.wide = graph.needs_gpu = True
            reserve = self.gpus.memory // 2 + self._for_stripes
            graph.calls = {
                key: Call(_on_gpu, (self.gpus, reserve, call.function, *call.args))
                if call.function is not getitem  # which needs no array to move
                else call
                for key, call in graph.calls.items()
            }
        return self.host.persist(graph, wanted)

    def gather(self, handles: Sequence[Handle]) -> list[Any]:
        values = self.host.gather(handles)
        return to_host(values) if self._has_used_gpu else values

    def download(self, handles: Sequence[Handle]) -> list[Handle]:
        if not self._has_used_gpu:
            return list(handles)
        graph = Graph()
        return self.host.persist(graph, graph.each(to_host, [handles]))

    def send(self, values: Iterable[Any], *, once: bool = False) -> list[Handle]:
        return self.host.send(values, once=once)

    def persist_delayed(self, parts: Sequence[Delayed]) -> list[Handle]:
        return self.host.persist_delayed(parts)

    def partition_size(self, n_rows: int) -> int:
        if self.gpus is None:
            return self.host.partition_size(n_rows)
        most = _LARGEST_REMOTE_PARTITION if self.remote else _LARGEST_TASK
        return min(math.ceil(n_rows / self.gpus.n_workers), self.gpus.task_size, most)

    def task_memory(self) -> float:
        if self.gpus is None:
            return self.host.task_memory()
        return min(self.host.task_memory(), _RESULT_BYTES * self.gpus.task_size)

    def buckets(self, n_rows: int) -> int:
        return self.host.buckets(n_rows) if self.gpus is None else super().buckets(n_rows)

    def stripes(self, n_ratings: int) -> int:
        return self.host.stripes(n_ratings) if self.gpus is None else 1

    def sweep_stripes(self, size: FitSize, n_stripes: int | None) -> int:
        if self.gpus is None:
            return self.host.sweep_stripes(size, n_stripes)
        return n_stripes or self.gpus.sweep_stripes(size)

    def placements(self) -> int:
        return self.host.placements()

    def team_size(self) -> int:
        return self.host.team_size()

    def threads(self) -> int:
        return self.host.threads() if self.gpus is None else self.gpus.n_workers

    def close(self) -> None:
        pass
