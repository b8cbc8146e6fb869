"""Dot products of chosen pairs of rows, for prediction."""

from functools import partial

import numpy as np

from bsvd_dask.kernels.jit import kernel, read_only


# Reassociation lets the sum use vectors. Training never comes here, so its bits are not at stake.
@partial(kernel, fastmath={"reassoc", "contract"})
def _add_dots(
    left: np.ndarray, rows: np.ndarray, right: np.ndarray, columns: np.ndarray, out: np.ndarray
) -> None:
    for n in range(len(out)):
        if rows[n] >= 0 and columns[n] >= 0:
            p, q, total = left[rows[n]], right[columns[n]], 0.0
            for f in range(len(p)):
                total += np.float64(p[f]) * np.float64(q[f])
            out[n] += total


def add_dots(
    left: np.ndarray, rows: np.ndarray, right: np.ndarray, columns: np.ndarray, out: np.ndarray
) -> None:
    """Add `left[row] @ right[column]` to `out`, for the pairs where neither index is negative."""
    _add_dots(read_only(left), read_only(rows), read_only(right), read_only(columns), out)
