"""The `Runner` for `distributed`.

Dask recomputes a lost result from its task, but it cannot recover scattered data. Such a loss
raises `_LostError` here, and `retrying` then starts the caller's work again.
"""

import logging
import math
import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from operator import getitem
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import List, Task
from distributed import Client, Future, KilledWorker, get_worker

from bsvd_dask.engine.graph import Call, Consumable, Graph, Handle, TaskFunction
from bsvd_dask.engine.resources import is_small
from bsvd_dask.engine.runner import (
    FitSize,
    Result,
    Runner,
    Threads,
    power_of_two,
    stripes_for_blocks_of,
)
from bsvd_dask.engine.watchdog import POLL, Watchdog, watched
from bsvd_dask.engine.workers import Worker, Workers
from bsvd_dask.errors import ClusterError, InputError
from bsvd_dask.kernels.threads import Team

logger = logging.getLogger("bsvd_dask")

_ATTEMPTS = 8  # in a row, without getting further
_LARGEST_BLOCK = 2**25  # ratings
_BYTES_PER_RATING = 160  # of a worker thread's memory, for each rating of a block: 5x a task's need
_MOST_STRIPES = 64  # an epoch on more would spend too long in the scheduler
_LARGEST_SWEPT_BLOCK = 2**28  # ratings
_TILING_BYTES = 24  # for each rating of a swept block, while a task sorts it
_SLOW_TRANSFER = 2**23  # bytes of a stripe, from which its transfer is worth overlapping with work
_LARGEST_MESSAGE = 2**31  # bytes
_BASE_MEMORY = 300e6  # bytes that a worker needs for Python, its libraries and the kernels


class _LostError(Exception):
    """Data on the workers is gone, and Dask cannot compute it again."""


class _Scattered(NamedTuple):
    value: object  # held so that its `id` is not reused
    future: Future


@contextmanager
def _detecting_loss(*also: type[Exception]) -> Iterator[None]:
    """Turn the exceptions by which Dask reports lost data into `_LostError`."""
    signs: tuple[type[Exception], ...] = CancelledError, KilledWorker, *also
    try:
        yield
    except signs as error:
        raise _LostError(str(error)) from error


def _memory_for_data(worker: Worker) -> float:
    return max(worker.memory - _BASE_MEMORY, worker.memory / 8)


def _task_memory(workers: Sequence[Worker]) -> float:
    """Return a quarter of what the smallest worker has for data."""
    return min((_memory_for_data(w) / 4 for w in workers if w.memory), default=math.inf)


def _largest_block_for(worker: Worker) -> float:
    """Return how many ratings a block may have, for its task to fit in the worker's memory."""
    return _memory_for_data(worker) / (worker.threads * _BYTES_PER_RATING)


def _can_sweep(workers: Sequence[Worker], size: FitSize, n_stripes: int) -> bool:
    """Return whether a task on one block and its stripes takes at most a quarter of any worker."""
    block_size = size.n_ratings / n_stripes**2
    task_bytes = max(_TILING_BYTES * block_size, 2 * sum(size.side_bytes) / n_stripes)
    return block_size <= _LARGEST_SWEPT_BLOCK and task_bytes <= _task_memory(workers)


def _stripes_to_share(n_workers: int) -> int:
    """Return the fewest stripes that keep so many workers busy."""
    if n_workers > 64:  # among so many, some worker is always late, so each needs a second block
        return power_of_two(2 * n_workers)
    if n_workers == power_of_two(n_workers):  # with a stripe each, no worker waits
        return n_workers
    return power_of_two(n_workers * 4 / 3)  # more stripes even out their unequal shares


def _worthwhile_stripes(n_workers: int, n_ratings: int) -> int:
    """Return `_stripes_to_share`, or fewer if the blocks would not repay their tasks."""
    fewest = 1 if is_small(n_ratings) else 2
    return min(_stripes_to_share(n_workers), max(stripes_for_blocks_of(n_ratings, 2**21), fewest))


_teams: WeakKeyDictionary[object, Team] = WeakKeyDictionary()  # on workers: the team of each


def _with_team(function: TaskFunction, *args: object) -> object:
    """On a worker: run a task of a wide graph."""
    worker = get_worker()
    with _teams.setdefault(worker, Team(worker.state.nthreads)).working():
        return function(*args)


def _task(key: Hashable, call: Call, *, wide: bool) -> Task:
    args = [List(*arg) if isinstance(arg, Consumable) else arg for arg in call.args]
    if wide and call.function is not getitem:  # a stripe must not wait for the team to be sent
        return Task(key, _with_team, call.function, *args)
    return Task(key, call.function, *args)


class Cluster(Runner):
    """Runs graphs on a client's workers. A handle is a future."""

    client: Client
    remote = True

    def __init__(self, client: Client, local: Threads) -> None:
        if not isinstance(client, Client) or client.asynchronous:
            raise InputError(
                f"client must be a synchronous distributed.Client, not {client!r}.", "client"
            )
        self.client, self.local = client, local
        self.workers = Workers(client)
        self._futures: WeakSet[Future] = WeakSet()  # to be released on closing
        self._sent_once: dict[int, _Scattered] = {}  # by the `id` of the value
        self._pinned: set[str] = set()  # the workers to which tasks are strictly restricted
        self._failures = 0

    def _wait(self, futures: list[Future]) -> list[Future]:
        """Wait for every future. `distributed.wait` would need ours to be the default client."""
        watchdog = Watchdog(self.client, [future.key for future in futures])
        with _detecting_loss():
            for future in futures:
                while future.status in ("pending", "lost"):
                    try:
                        future.exception(timeout=POLL)
                    except TimeoutError:
                        present = {worker.address for worker in self.workers.refresh()}
                        if gone := self._pinned - present:
                            raise _LostError(f"The worker {min(gone)} has gone.") from None
                        watchdog.check()
                if future.status != "finished":
                    future.result()
        return futures

    def _track_and_wait(self, futures: list[Future]) -> list[Future]:
        self._futures.update(futures)
        return self._wait(futures)

    def _submit(self, graph: Graph, wanted: Sequence[Handle]) -> list[Future]:
        tasks = {key: _task(key, call, wide=graph.wide) for key, call in graph.calls.items()}
        graph.calls.clear()  # see `Graph`
        placements = {
            key: [self.workers.placement(number)] for key, number in graph.placements.items()
        }
        if graph.needs_gpu:
            usable = [worker.address for worker in self.workers.workers]
            placements = dict.fromkeys(tasks, usable) | placements
        # Idle workers steal tasks with a loose restriction, even those whose data is in another
        # worker's GPU. A strict one would wait for ever for a worker that has gone, so `_wait`
        # watches for that.
        annotations = {"workers": placements.get, "allow_other_workers": not self.on_gpus}
        if self.on_gpus:
            self._pinned.update(*placements.values())
        layers = {graph.token: MaterializedLayer(tasks, annotations=annotations)}
        keys = [handle.key for handle in wanted]
        return list(self.client.get(HighLevelGraph(layers, {graph.token: set()}), keys, sync=False))

    def persist(self, graph: Graph, wanted: Sequence[Handle]) -> list[Handle]:
        self.workers.refresh()
        with _detecting_loss():
            return self._track_and_wait(self._submit(graph, wanted)) if wanted else []

    def gather(self, handles: Sequence[Handle]) -> list[Any]:
        futures = self._wait(list(handles))  # a lost result may have to be computed again
        with _detecting_loss(OSError):
            gather = partial(self.client.gather, futures)
            return watched(self.client, gather, [future.key for future in futures])

    def _scatter(self, value: object, placement: int) -> Future:
        key = f"bsvd-sent-{uuid.uuid4().hex}"
        scatter = partial(self.client.scatter, {key: value})
        with _detecting_loss(OSError, KeyError):  # the worker has gone
            try:
                preferred = [self.workers.placement(placement)]
                return watched(self.client, partial(scatter, preferred, timeout=0.2))[key]
            except TimeoutError:  # it is paused; if all are, the watchdog limits this wait
                return watched(self.client, partial(scatter, timeout=math.inf))[key]

    def send(self, values: Iterable[Any], *, once: bool = False) -> list[Handle]:
        self.workers.refresh()
        futures = []
        for n, value in enumerate(values):
            earlier = self._sent_once.get(id(value))
            if earlier is not None and earlier.future.status == "finished":
                futures.append(earlier.future)
                continue
            future = self._scatter(value, n)
            if once:
                self._sent_once[id(value)] = _Scattered(value, future)
            else:
                self._futures.add(future)
            futures.append(future)
        return futures

    def persist_delayed(self, parts: Sequence[Delayed]) -> list[Handle]:
        self.workers.refresh()
        with _detecting_loss():
            return self._track_and_wait(self.client.compute(list(parts)))

    def stripes(self, n_ratings: int) -> int:
        workers = self.workers.refresh()
        block_limits = [_largest_block_for(worker) for worker in workers if worker.memory]
        within_memory = stripes_for_blocks_of(n_ratings, min([_LARGEST_BLOCK, *block_limits]))
        # Small blocks sort faster, as long as their pieces do not keep the scheduler busy.
        quick_to_sort = min(stripes_for_blocks_of(n_ratings, 2**23), 4)
        return max(_worthwhile_stripes(len(workers), n_ratings), quick_to_sort, within_memory)

    def sweep_stripes(self, size: FitSize, n_stripes: int | None) -> int:
        if n_stripes is not None:
            return n_stripes
        workers = self.workers.refresh()
        n = _worthwhile_stripes(len(workers), size.n_ratings)
        if n == len(workers) > 1 and min(size.side_bytes) / n >= _SLOW_TRANSFER:
            n *= 2  # a worker then computes one block while the stripe for its next arrives
        most = max(self.stripes(size.n_ratings), _MOST_STRIPES)
        while n < most and not _can_sweep(workers, size, n):
            n *= 2
        return n

    def task_memory(self) -> float:
        return min(_task_memory(self.workers.refresh()), _LARGEST_MESSAGE)

    def buckets(self, n_rows: int) -> int:
        # Each piece of a shuffle is a task here, so the buckets are as large as the grid's blocks.
        for_threads = power_of_two(self.threads())
        return min(max(self.stripes(n_rows) ** 2, for_threads), super().buckets(n_rows))

    def placements(self) -> int:
        return _stripes_to_share(len(self.workers.refresh()))

    def team_size(self) -> int:
        return min(worker.threads for worker in self.workers.refresh())

    def threads(self) -> int:
        return sum(worker.threads for worker in self.workers.refresh())

    def retrying(self, attempt: Callable[[], Result]) -> Result:
        while True:
            try:
                return attempt()
            except _LostError as error:
                self._release()
                self._failures += 1
                if self._failures >= _ATTEMPTS:
                    raise ClusterError(
                        f"The cluster lost work {_ATTEMPTS} times in a row: {error} "
                        + self.workers.memory_advice(),
                        "n_blocks",
                    ) from error
                logger.warning("Data was lost on the cluster; going on from the last snapshot.")

    def made_progress(self) -> None:
        self._failures = self.workers.n_lost = 0

    def everywhere(self, function: Callable[[], Result]) -> list[Result]:
        addresses = [worker.address for worker in self.workers.refresh()]
        return list(self.workers.run(function, addresses).values())

    def true_everywhere(self, condition: Callable[[], bool]) -> bool:
        self.workers.refresh()
        answers = watched(self.client, partial(self.client.run, condition, on_error="return"))
        return all(answer and not isinstance(answer, Exception) for answer in answers.values())

    def restrict_to_gpus(self, has_gpu: Callable[[], bool] | None) -> bool:
        self.workers.require_gpu(has_gpu if super().restrict_to_gpus(has_gpu) else None)
        self._pinned.clear()
        return self.on_gpus

    def keep_after_close(self, handles: Sequence[Handle]) -> None:
        self._futures.difference_update(handles)

    def holds(self, handles: Sequence[Handle]) -> bool:
        return all(f.client is self.client and f.status == "finished" for f in handles)

    def _release(self) -> None:
        # A traceback can keep futures alive, and their data with them, long after Ctrl-C.
        for future in list(self._futures):
            future.release()
        self._futures.clear()
        self._pinned.clear()

    def close(self) -> None:
        self._futures.update(sent.future for sent in self._sent_once.values())
        self._sent_once.clear()
        self._release()
        self.local.close()
