"""Several threads on one block: the waves of the Dask grid, one level down and without the GIL.

The block is an S x S grid of cells. Threads draw cells in wave order from a shared counter, and
start one once both of its stripes have finished the wave before. Every cell that a thread waits
for is thus in the hands of a running thread, so waiting cannot deadlock.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numba import types

from bsvd_dask.kernels.jit import intrinsic, kernel

NO_CELL, FINISHED = -1, -2
_RATINGS_PER_THREAD = 2**14  # fewer do not repay starting a thread
_SPINS = 20_000


@intrinsic
def _fetch_add(_: Any, board: Any, index: Any, amount: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(board)(context, builder, args[0]).data
        return builder.atomic_rmw("add", builder.gep(data, [args[1]]), args[2], "acq_rel")

    return types.int64(board, types.int64, types.int64), emit


@intrinsic
def _acquire(_: Any, board: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(board)(context, builder, args[0]).data
        return builder.load_atomic(builder.gep(data, [args[1]]), "acquire", 8)

    return types.int64(board, types.int64), emit


@kernel
def claim(board: np.ndarray, cell: int) -> tuple[int, bool]:
    """Draw a cell, unless one is held already, and say whether it may start.

    `board` counts the waves done by each user stripe, then by each item stripe, then the cells
    drawn. Cell `wave * S + a` joins user stripe `a` and item stripe `a ^ wave`.
    """
    side = len(board) // 2
    if cell == NO_CELL:
        cell = _fetch_add(board, 2 * side, 1)
    if cell >= side * side:
        return FINISHED, False
    wave, a = cell // side, cell % side
    for _ in range(_SPINS):
        if _acquire(board, a) == wave and _acquire(board, side + (a ^ wave)) == wave:
            return cell, True
    return cell, False


@kernel
def release(board: np.ndarray, cell: int) -> None:
    """Hand a finished cell's stripes on to the next wave."""
    side = len(board) // 2
    wave, a = cell // side, cell % side
    _fetch_add(board, a, 1)
    _fetch_add(board, side + (a ^ wave), 1)


def run_cells(work: Callable[[np.ndarray, int], int], cells: np.ndarray, threads: int) -> None:
    """Call `work(board, cell)` on up to `threads` threads until no cell is left.

    `work` goes on for as long as `claim` lets it, and returns the cell that it still holds.
    """
    board = np.zeros(2 * len(cells) + 1, np.int64)

    def member() -> None:
        cell = NO_CELL
        while (cell := work(board, cell)) != FINISHED:
            time.sleep(1e-5)  # the thread that we wait for may need this core

    helpers = min(threads, len(cells), int(cells.max()) // _RATINGS_PER_THREAD) - 1
    if helpers <= 0:
        return member()
    # Load the kernel first: a failure to do so must not leave other threads waiting.
    work(board, cells.size)
    with ThreadPoolExecutor(helpers, "bsvd-crew") as pool:
        block_threads = [pool.submit(member) for _ in range(helpers)]
        member()
        for helper in block_threads:
            helper.result()
