"""DSGD's schedule (Gemulla and others 2011) for the threads that share one block, without locks.

The block is divided into S x S sub-blocks, just as the matrix is divided into blocks. Sub-block
number `wave * S + a` joins user stripe `a` and item stripe `a ^ wave`, so those of one wave share
no row. Threads take these numbers in order from an atomic counter, and start a sub-block once both
of its stripes have finished the previous wave. A thread therefore waits only for sub-blocks that
another thread has already taken, and there can be no deadlock.

The threads share one int64 array, `progress`, of 2 S + 1 counters: the waves that each user stripe
has finished, the same for each item stripe, and the number of sub-blocks taken.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from llvmlite import ir
from numba import types

from bsvd_dask.kernels.cpu.jit import Arguments, Context, Intrinsic, Signature, intrinsic, kernel

NO_SUB_BLOCK = -1  # the thread holds none
FINISHED = -2  # all have been taken
_MIN_RATINGS_PER_THREAD = 2**14  # fewer do not repay starting a thread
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
    n_stripes = len(progress) // 2
    if sub_block == NO_SUB_BLOCK:
        sub_block = _fetch_add(progress, 2 * n_stripes, 1)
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
    n_stripes = len(progress) // 2
    wave, user_stripe = sub_block // n_stripes, sub_block % n_stripes
    _fetch_add(progress, user_stripe, 1)
    _fetch_add(progress, n_stripes + (user_stripe ^ wave), 1)


def run_sub_blocks(
    work: Callable[[np.ndarray, int], int], sub_blocks: np.ndarray, threads: int
) -> None:
    """Call `work(progress, sub_block)` on up to `threads` threads until every sub-block is done.

    `sub_blocks` is that field of a `TiledBlock`. `work` repeats `claim`, its own computation and
    `release`. When `claim` says that it may not start, it returns the number that `claim` gave.
    """
    n_stripes, n_ratings = len(sub_blocks), int(sub_blocks.max())
    progress = np.zeros(2 * n_stripes + 1, np.int64)

    def work_until_finished() -> None:
        sub_block = NO_SUB_BLOCK
        while (sub_block := work(progress, sub_block)) != FINISHED:
            time.sleep(1e-5)  # the thread that we wait for may need this core

    n_extra_threads = min(threads, n_stripes, n_ratings // _MIN_RATINGS_PER_THREAD) - 1
    if n_extra_threads <= 0:
        return work_until_finished()
    # A number past the last sub-block does nothing but load the kernel. If loading fails, it must
    # do so before any thread waits for another.
    work(progress, sub_blocks.size)
    with ThreadPoolExecutor(n_extra_threads, "bsvd-block") as pool:
        futures = [pool.submit(work_until_finished) for _ in range(n_extra_threads)]
        work_until_finished()
        for future in futures:
            future.result()
