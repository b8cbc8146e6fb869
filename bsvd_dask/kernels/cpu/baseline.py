"""The sums over ratings behind one turn of the bias-only baseline (methods/baseline.py).

baseline.cu does the same arithmetic on a GPU, so the two change together.

The baseline's stripes are float64 tables with the columns below. A row is one cache line.
"""

import numpy as np

from bsvd_dask.kernels.cpu.jit import kernel
from bsvd_dask.kernels.memory import TiledBlock, columns_of

BIAS = 0
COUNT = 1
COUNT_RANK = 2  # the position of COUNT among the side's distinct counts
INFLATION = 3  # 1 / (1 - leverage): what turns a residual into a leave-one-out residual
TARGET_SUM = 4  # of the row's ratings, less the mean and the other side's biases
LOO_SUM = 5  # the same, if each of the other side's biases had been fitted without that rating
LOO_SQUARES = 6  # the sum of the squares of those terms
ERROR_SQUARES = 7  # the sum of the squared errors of mean + b_u + b_i
N_COLUMNS = 8


@kernel
def _add_residual_sums(
    rows: np.ndarray,
    other_rows: np.ndarray,
    ratings: np.ndarray,
    mean: float,
    own: np.ndarray,
    other: np.ndarray,
) -> None:
    for n in range(len(ratings)):
        row, other_row = rows[n], other_rows[n]
        uncentred_target = ratings[n] - other[other_row, BIAS]
        error = uncentred_target - mean - own[row, BIAS]
        loo_target = own[row, BIAS] + error * other[other_row, INFLATION]
        own[row, TARGET_SUM] += uncentred_target
        own[row, LOO_SUM] += loo_target
        own[row, LOO_SQUARES] += loo_target * loo_target
        own[row, ERROR_SQUARES] += error * error


def add_residual_sums(
    block: TiledBlock, axis: int, mean: float, own: np.ndarray, other: np.ndarray
) -> None:
    """Add a block's ratings to the four sums of `own`, a stripe of the side `axis`.

    `TARGET_SUM` must start at `-mean * COUNT`, and the other sums at zero.
    """
    columns = columns_of(block)
    _add_residual_sums(columns[axis], columns[1 - axis], columns[2], mean, own, other)


@kernel
def add_leave_one_out_sums(stripe: np.ndarray, unit: float, sums: np.ndarray) -> None:
    """Add each row's terms of methods/leave_one_out.py to the row COUNT_RANK of `sums`.

    Each term is multiplied by `unit` and rounded.
    The four columns of `sums` are for y^2, y m, m^2 and the squared training errors.
    """
    for row in range(len(stripe)):
        n, total, squares = stripe[row, COUNT], stripe[row, LOO_SUM], stripe[row, LOO_SQUARES]
        n_others, rank = max(n - 1, 1), int(stripe[row, COUNT_RANK])
        cross_products = (total * total - squares) / n_others
        mean_squares = ((n - 2) * total * total + squares) / (n_others * n_others)
        sums[rank, 0] += np.rint(squares * unit)
        sums[rank, 1] += np.rint(cross_products * unit)
        sums[rank, 2] += np.rint(mean_squares * unit)
        sums[rank, 3] += np.rint(stripe[row, ERROR_SQUARES] * unit)
