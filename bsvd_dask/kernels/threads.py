"""Parallel loops inside one task, on a team of threads that outlives the task.

A task that runs within `Team.working` may use that team's threads, through the functions here.
Anywhere else, they run in the calling thread.
"""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

import numpy as np

from bsvd_dask.kernels.memory import aligned_empty, pooled_empty

Item = TypeVar("Item")
Result = TypeVar("Result")

_SLICE_BYTES = 2**22  # that one call of `in_slices` gets, so that its temporaries stay in the cache
_MIN_SLICE_BYTES = 2**21  # less does not repay waking a thread

_team: contextvars.ContextVar["Team | None"] = contextvars.ContextVar("team", default=None)


class Team:
    """A fixed number of threads, which work for one task at a time."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.pool = ThreadPoolExecutor(size, "bsvd")
        self._is_started = False
        self._in_use = threading.Lock()

    def _start(self) -> None:
        """Start all threads now. The pool would start each only when it finds no idle one."""
        all_submitted = threading.Event()
        try:
            for _ in range(self.size):
                self.pool.submit(all_submitted.wait)
        finally:
            all_submitted.set()
        self._is_started = True

    @contextmanager
    def working(self) -> Iterator[None]:
        """Wait until the team is free, and lend it to the calling thread for this block."""
        with self._in_use:
            if not self._is_started:
                self._start()
            with _using(self):
                yield


@contextmanager
def _using(team: Team | None) -> Iterator[None]:
    token = _team.set(team)
    try:
        yield
    finally:
        _team.reset(token)


def alone() -> AbstractContextManager[None]:
    """Keep all work in the calling thread for a block."""
    return _using(None)


def team_size() -> int:
    """Return how many threads the calling task may use."""
    team = _team.get()
    return 1 if team is None else team.size


def run_together(work: Callable[[], None], n_threads: int, stop: Callable[[], None]) -> None:
    """Call `work()` on `n_threads` threads at once, and wait for all. One is the calling thread.

    After Ctrl-C, or after an error in one thread, `stop()` must make the others return soon.
    """

    def work_or_stop() -> None:
        try:
            work()
        except BaseException:
            stop()
            raise

    team, helpers = _team.get(), []
    try:
        with alone():  # each helper gets a copy of this context, with NumPy's error state
            for _ in range(n_threads - 1):
                assert team is not None
                helpers.append(team.pool.submit(contextvars.copy_context().run, work_or_stop))
            work()
        for helper in helpers:
            if not helper.cancel():  # one that has not begun would find nothing left to do
                helper.result()
    except BaseException:
        stop()
        wait(helpers)
        raise


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `function(item)` for each item. The team's threads take the items in order."""
    if min(len(items), team_size()) <= 1:
        return [function(item) for item in items]
    waiting, results = deque(enumerate(items)), {}

    def work() -> None:
        while True:
            try:
                position, item = waiting.popleft()
            except IndexError:
                return
            results[position] = function(item)

    run_together(work, min(len(items), team_size()), waiting.clear)
    return [results[position] for position in range(len(items))]


def row_slices(*arrays: np.ndarray) -> list[slice]:
    """Cut the rows of some equally long arrays into at least one slice.

    On the CPU the slices fit in the cache, and are enough for the team. A GPU gets just one.
    """
    n_rows, n_bytes = len(arrays[0]), sum(array.nbytes for array in arrays)
    to_share = min(2 * team_size(), n_bytes // _MIN_SLICE_BYTES) if team_size() > 1 else 1
    n = max(min(max(n_bytes // _SLICE_BYTES, to_share), n_rows), 1)
    n = n if isinstance(arrays[0], np.ndarray) else 1
    return [slice(k * n_rows // n, (k + 1) * n_rows // n) for k in range(n)]


def in_slices(function: Callable[..., Result], *arrays: np.ndarray) -> list[Result]:
    """Call `function` on each of the `row_slices` of some arrays, and return the results."""
    return parallel_map(lambda rows: function(*(a[rows] for a in arrays)), row_slices(*arrays))


def _assign(out: np.ndarray, values: np.ndarray) -> None:
    out[...] = values


def parallel_copy(array: np.ndarray) -> np.ndarray:
    """Return a writable copy that starts on a cache line."""
    copy = pooled_empty(array.shape, array.dtype, like=array)
    in_slices(_assign, copy, array)
    return copy


def parallel_zeros(n_rows: int, n_columns: int, like: np.ndarray) -> np.ndarray:
    """Return float32 zeros that start on a cache line, on the device of `like`."""
    matrix = aligned_empty((n_rows, n_columns), np.float32, like)
    in_slices(lambda rows: rows.fill(0), matrix)
    return matrix
