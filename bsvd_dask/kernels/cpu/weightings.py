"""Kernels on several weightings of the same histories.

`weightings` is float32 (n_weightings, nnz). Each of its rows has a value for every entry of one CSR
pattern, which has a row for each user.
"""

from functools import partial

import numpy as np

from bsvd_dask.kernels.cpu.jit import kernel, read_only


@partial(kernel, fastmath={"reassoc"})
def _row_sums(indptr: np.ndarray, weightings: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(indptr) - 1):
        for k in range(len(weightings)):
            values = weightings[k, indptr[row] : indptr[row + 1]]
            absolute = positive = squares = 0.0
            for n in range(len(values)):
                absolute += abs(values[n])
                positive += max(values[n], 0)
                squares += values[n] * values[n]
            out[0, row, k], out[1, row, k], out[2, row, k] = absolute, positive, squares


def row_sums(indptr: np.ndarray, weightings: np.ndarray) -> np.ndarray:
    """Return each row's sums of absolute values, of positive values and of squares.

    The result is float32 (3, n_rows, n_weightings).
    """
    out = np.empty((3, len(indptr) - 1, len(weightings)), np.float32)
    _row_sums(read_only(indptr), read_only(weightings), out)
    return out


@kernel
def _mix(indptr: np.ndarray, weightings: np.ndarray, shares: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(indptr) - 1):
        for k in range(len(weightings)):
            share = shares[row, k]
            if share != 0:
                for n in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                    out[n] += share * weightings[k, n]


def mix_weightings(indptr: np.ndarray, weightings: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return the sum of the weightings, by the float32 `shares` (n_rows, n_weightings)."""
    out = np.zeros(weightings.shape[1], np.float32)
    _mix(*map(read_only, (indptr, weightings, shares)), out)
    return out


@kernel
def _column_sums(indices: np.ndarray, weightings: np.ndarray, out: np.ndarray) -> None:
    for n in range(len(indices)):
        for k in range(len(weightings)):
            out[indices[n], k] += weightings[k, n]


def column_sums(indices: np.ndarray, weightings: np.ndarray, n_columns: int) -> np.ndarray:
    """Return the sum of each column under each weighting, as float64 (n_columns, n_weightings)."""
    out = np.zeros((n_columns, len(weightings)))
    _column_sums(read_only(indices), read_only(weightings), out)
    return out
