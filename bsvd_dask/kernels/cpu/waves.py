"""DSGD's schedule (Gemulla and others 2011) for the threads that share one block, without locks.

The block is divided into S x S sub-blocks, just as the matrix is divided into blocks. Sub-block
number `wave * S + a` joins user stripe `a` and item stripe `a ^ wave`, so those of one wave share
no row. Threads take these numbers in order from an atomic counter, and start a sub-block once both
of its stripes have finished the previous wave. A thread therefore waits only for sub-blocks that
another thread has already taken, and there can be no deadlock.

The threads share one int64 array, `progress`, of 2 S + 2 counters: the waves that each user stripe
has finished, the same for each item stripe, the number of sub-blocks taken, and whether a thread
should return to Python before each sub-block.
"""

import threading
import time
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types

from bsvd_dask.kernels.cpu.jit import Arguments, Context, Intrinsic, Signature, intrinsic, kernel
from bsvd_dask.kernels.threads import run_together, team_size

NO_SUB_BLOCK = -1  # the thread holds none
FINISHED = -2  # all have been taken
_MIN_RATINGS_PER_THREAD = 2**14  # fewer do not repay waking a thread
_MAX_UNINTERRUPTED = 2**24  # ratings of one thread, during which Python cannot notice Ctrl-C
_MAX_SPINS = 20_000  # of busy waiting, before the thread returns to Python and sleeps


@intrinsic
def _fetch_add(_: object, counters: types.Type, index: types.Type, amount: types.Type) -> Intrinsic:
    """Do `counters[index] += amount` atomically (acquire-release), and return the old value."""

    def codegen(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Arguments
    ) -> ir.Value:
        data = context.make_array(counters)(context, builder, args[0]).data
        return builder.atomic_rmw("add", builder.gep(data, [args[1]]), args[2], "acq_rel")

    return types.int64(counters, types.int64, types.int64), codegen


@intrinsic
def _load_acquire(_: object, counters: types.Type, index: types.Type) -> Intrinsic:
    """Return `counters[index]`, read atomically with acquire ordering."""

    def codegen(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Arguments
    ) -> ir.Value:
        data = context.make_array(counters)(context, builder, args[0]).data
        return builder.load_atomic(builder.gep(data, [args[1]]), "acquire", 8)

    return types.int64(counters, types.int64), codegen


@kernel
def claim(progress: np.ndarray, sub_block: int) -> tuple[int, bool]:
    """Wait briefly for the stripes of `sub_block`. Given NO_SUB_BLOCK, first take the next one.

    Returns the sub-block that this thread now holds, or FINISHED, and whether it may start.
    """
    n_stripes = len(progress) // 2 - 1
    if sub_block == NO_SUB_BLOCK:
        sub_block = _fetch_add(progress, 2 * n_stripes, 1)
        if progress[-1]:
            return sub_block, False
    if sub_block >= n_stripes * n_stripes:
        return FINISHED, False
    wave, user_stripe = sub_block // n_stripes, sub_block % n_stripes
    item_stripe = user_stripe ^ wave
    for _ in range(_MAX_SPINS):
        if (
            _load_acquire(progress, user_stripe) == wave
            and _load_acquire(progress, n_stripes + item_stripe) == wave
        ):
            return sub_block, True
    return sub_block, False


@kernel
def release(progress: np.ndarray, sub_block: int) -> None:
    """Record that a sub-block is finished, which frees its two stripes for the next wave."""
    n_stripes = len(progress) // 2 - 1
    wave, user_stripe = sub_block // n_stripes, sub_block % n_stripes
    _fetch_add(progress, user_stripe, 1)
    _fetch_add(progress, n_stripes + (user_stripe ^ wave), 1)


def run_sub_blocks(work: Callable[[np.ndarray, int], int], sub_blocks: np.ndarray) -> None:
    """Call `work(progress, sub_block)` on the task's threads until every sub-block is done.

    `sub_blocks` is that field of a `TiledBlock`. `work` repeats `claim`, its own computation and
    `release`. When `claim` says that it may not start, it returns the number that `claim` gave.
    """
    n_stripes, n_ratings = len(sub_blocks), int(np.diff(sub_blocks).sum())
    n_threads = max(min(team_size(), n_stripes, n_ratings // _MIN_RATINGS_PER_THREAD), 1)
    progress, stopped = np.zeros(2 * n_stripes + 2, np.int64), threading.Event()
    progress[-1] = n_ratings // n_threads > _MAX_UNINTERRUPTED

    def work_until_finished() -> None:
        held = NO_SUB_BLOCK
        while not stopped.is_set() and (now := work(progress, held)) != FINISHED:
            if now == held:
                time.sleep(1e-5)  # the thread that we wait for may need this core
            held = now

    # A number past the last sub-block does nothing but load the kernel, for which no thread
    # should wait while it holds a stripe.
    work(progress, sub_blocks.size)
    run_together(work_until_finished, n_threads, stopped.set)
