"""Running graphs on `distributed`, and surviving the loss of what they keep there."""

import logging
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task
from distributed import Client, Future, KilledWorker

from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Result, Runner, Threads, power_of_two, stripes_for_blocks_of
from bsvd_dask.engine.workers import Workers
from bsvd_dask.errors import ClusterError

logger = logging.getLogger("bsvd_dask")

_ATTEMPTS = 8  # in a row, without getting further
_POLL = 1.0  # seconds between looks at the workers while tasks run
_LARGEST_BLOCK = 2**25
_BYTES_PER_RATING = 160  # of a worker thread's memory, for each rating of a block: 5x a task's need


class _LostError(Exception):
    """Something that we kept on the workers is gone, and Dask cannot compute it again."""


@contextmanager
def _losses(*also: type[Exception]) -> Iterator[None]:
    signs: tuple[type[Exception], ...] = CancelledError, KilledWorker, *also
    try:
        yield
    except signs as error:
        raise _LostError(str(error)) from error


class Cluster(Runner):
    """A client's workers. A handle is a future."""

    remote = True

    def __init__(self, client: Client, local: Threads) -> None:
        if not isinstance(client, Client) or client.asynchronous:
            raise ValueError(f"client must be a synchronous distributed.Client, not {client!r}.")
        self.client, self.local = client, local
        self.workers = Workers(client)
        self._futures: WeakSet[Future] = WeakSet()
        self._sent_once: dict[int, tuple[Any, Future]] = {}
        self._failures = 0

    def _finish(self, futures: list[Future]) -> list[Future]:
        """Wait for every future. `distributed.wait` would need ours to be the default client."""
        with _losses():
            for future in futures:
                while future.status in ("pending", "lost"):
                    try:
                        future.exception(timeout=_POLL)
                    except TimeoutError:
                        self.workers.refresh()
                if future.status != "finished":
                    future.result()
        return futures

    def _own(self, futures: list[Future]) -> list[Future]:
        self._futures.update(futures)
        return self._finish(futures)

    def _submit(self, graph: Graph, wanted: Sequence[Handle]) -> list[Future]:
        tasks = {key: Task(key, function, *args) for key, (function, args) in graph.calls.items()}
        graph.calls.clear()
        placements = {
            key: [self.workers.placement(number)] for key, number in graph.placements.items()
        }
        # A strict pin would wait for ever for a worker that has gone.
        pins = {"workers": placements.get, "allow_other_workers": True}
        layers = {graph.token: MaterializedLayer(tasks, annotations=pins)}
        keys = [handle.key for handle in wanted]
        return list(self.client.get(HighLevelGraph(layers, {graph.token: set()}), keys, sync=False))

    def persist(
        self, graph: Graph, wanted: Sequence[Handle], *, block_threads: int = 1
    ) -> list[Handle]:
        self.workers.refresh()
        with _losses():
            return self._own(self._submit(graph, wanted)) if wanted else []

    def gather(self, handles: Sequence[Handle]) -> list[Any]:
        # `Client.gather` would wait with no limit for a result that has to be computed again.
        self._finish(list(handles))
        with _losses(OSError):
            return self.client.gather(list(handles))

    def _scatter(self, value: Any, placement: int) -> Future:
        key = f"bsvd-sent-{uuid.uuid4().hex}"
        with _losses(OSError, KeyError):  # the worker has gone, or is paused
            try:
                return self.client.scatter(
                    {key: value}, [self.workers.placement(placement)], timeout=0.2
                )[key]
            except TimeoutError:
                return self.client.scatter({key: value})[key]

    def send(self, values: Iterable[Any], *, once: bool = False) -> list[Handle]:
        self.workers.refresh()
        futures = []
        for n, value in enumerate(values):
            future = self._sent_once.get(id(value), (None, None))[1]
            if future is None or future.status != "finished":
                future = self._scatter(value, n)
                if once:
                    self._sent_once[id(value)] = value, future
                else:
                    self._futures.add(future)
            futures.append(future)
        return futures

    def adopt(self, parts: Sequence[Delayed]) -> list[Handle]:
        self.workers.refresh()
        with _losses():
            return self._own(self.client.compute(list(parts)))

    def stripes(self, n_ratings: int) -> int:
        workers = self.workers.refresh()
        count = len(workers)
        # With a stripe each, no worker waits. Uneven counts need spare blocks to even out.
        spare = 2 if count > 64 else 1 if count == power_of_two(count) else 4 / 3
        worth_a_hop = max(stripes_for_blocks_of(n_ratings, 2**21), 2)
        room = [w.memory // (w.threads * _BYTES_PER_RATING) for w in workers if w.memory]
        fitting = stripes_for_blocks_of(n_ratings, min([_LARGEST_BLOCK, *room]))
        return max(min(power_of_two(count * spare), worth_a_hop), fitting)

    def block_threads(self, n_stripes: int) -> int:
        workers = self.workers.refresh()
        return max(min(worker.threads for worker in workers) // -(-n_stripes // len(workers)), 1)

    def threads(self) -> int:
        return sum(worker.threads for worker in self.workers.refresh())

    def retrying(self, attempt: Callable[[], Result]) -> Result:
        while True:
            try:
                return attempt()
            except _LostError as error:
                self._release()
                self._failures += 1
                if self._failures == _ATTEMPTS:
                    raise ClusterError(
                        f"The cluster lost work {_ATTEMPTS} times in a row: {error} If workers run "
                        "out of memory, give them more or raise n_blocks; their logs will say.",
                        "n_blocks",
                    ) from error
                logger.warning("Data was lost on the cluster; going on from the last snapshot.")

    def made_progress(self) -> None:
        self._failures = 0

    def everywhere(self, function: Callable[[], Result]) -> list[Result]:
        addresses = [worker.address for worker in self.workers.refresh()]
        return list(self.client.run(function, workers=addresses, on_error="ignore").values())

    def keep_to_gpus(self, has_gpu: Callable[[], bool]) -> bool:
        if super().keep_to_gpus(has_gpu):
            self.workers.require(has_gpu)
        return self.on_gpus

    def leave(self, handles: Sequence[Handle]) -> None:
        self._futures.difference_update(handles)

    def holds(self, handles: Sequence[Handle]) -> bool:
        return all(f.client is self.client and f.status == "finished" for f in handles)

    def _release(self) -> None:
        # A traceback can keep futures alive, and their data with them, long after Ctrl-C.
        for future in list(self._futures):
            future.release()
        self._futures.clear()

    def close(self) -> None:
        self._futures.update(future for _, future in self._sent_once.values())
        self._sent_once.clear()
        self._release()
        self.local.close()
