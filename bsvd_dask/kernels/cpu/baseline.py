"""The sums behind one turn of the bias-only baseline (methods/baseline.py), on the CPU.

A stripe here is a table with the columns of `memory.BaselineColumn`.
"""

from functools import partial

import numpy as np

from bsvd_dask.kernels.cpu.jit import kernel, read_only
from bsvd_dask.kernels.cpu.simd_rows import fetch_line
from bsvd_dask.kernels.cpu.waves import NO_SUB_BLOCK, claim, release, run_sub_blocks
from bsvd_dask.kernels.memory import PREFETCH_DISTANCE, BaselineColumn, TiledBlock

_BIAS, _COUNT, _COUNT_RANK, _INFLATION = map(int, list(BaselineColumn)[:4])
_TARGET_SUM, _LOO_SUM, _LOO_SQUARES, _ERROR_SQUARES = map(int, list(BaselineColumn)[4:])


@kernel
def _add_residual_sums(
    rows: np.ndarray,
    other_rows: np.ndarray,
    ratings: np.ndarray,
    ranges: np.ndarray,
    mean: float,
    own: np.ndarray,
    other: np.ndarray,
    progress: np.ndarray,
    sub_block: int,
) -> int:
    last, distance = np.uint64(len(rows) - 1), np.uint64(PREFETCH_DISTANCE)
    while True:
        sub_block, ready = claim(progress, sub_block)
        if not ready:
            return sub_block
        for n in range(np.uint64(ranges[sub_block, 0]), np.uint64(ranges[sub_block, 1])):
            ahead = min(n + distance, last)
            fetch_line(own, rows[ahead], 0)
            fetch_line(other, other_rows[ahead], 0)
            row, other_row = rows[n], other_rows[n]
            uncentred_target = ratings[n] - other[other_row, _BIAS]
            error = uncentred_target - mean - own[row, _BIAS]
            loo_target = own[row, _BIAS] + error * other[other_row, _INFLATION]
            own[row, _TARGET_SUM] += uncentred_target
            own[row, _LOO_SUM] += loo_target
            own[row, _LOO_SQUARES] += loo_target * loo_target
            own[row, _ERROR_SQUARES] += error * error
        release(progress, sub_block)
        sub_block = NO_SUB_BLOCK


def add_residual_sums(
    block: TiledBlock, axis: int, mean: float, own: np.ndarray, other: np.ndarray
) -> None:
    """Add a block's ratings to the four sums of `own`, a stripe of the side `axis`.

    `TARGET_SUM` must start at `-mean * COUNT`, and the other sums at zero.
    """
    ratings = map(read_only, (*block.columns(axis), block.ranges))
    run_sub_blocks(partial(_add_residual_sums, *ratings, mean, own, other), block.sub_blocks)


@kernel
def _leave_one_out_sums(table: np.ndarray, unit: float, sums: np.ndarray) -> None:
    for row in range(len(table)):
        n, total, squares = table[row, _COUNT], table[row, _LOO_SUM], table[row, _LOO_SQUARES]
        n_others, rank = max(n - 1, 1), int(table[row, _COUNT_RANK])
        cross_products = (total * total - squares) / n_others
        mean_squares = ((n - 2) * total * total + squares) / (n_others * n_others)
        sums[rank, 0] += np.rint(squares * unit)
        sums[rank, 1] += np.rint(cross_products * unit)
        sums[rank, 2] += np.rint(mean_squares * unit)
        sums[rank, 3] += np.rint(table[row, _ERROR_SQUARES] * unit)


def leave_one_out_sums(table: np.ndarray, n_ranks: int, unit: float) -> np.ndarray:
    """Sum each row's terms of methods/leave_one_out.py over the rows with the same COUNT_RANK.

    Returns (n_ranks, 4), for y^2, y m, m^2 and the squared training errors. Each term is
    multiplied by `unit` and rounded.
    """
    sums = np.zeros((n_ranks, 4))
    _leave_one_out_sums(read_only(table), unit, sums)
    return sums
