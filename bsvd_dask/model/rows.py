"""Rows of users and items. A row is a position among the sorted ids, and -1 is an unknown id."""

import numpy as np

from bsvd_dask.data.csr import CSR


def take_or_zero(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `values[rows]`, with zeros for row -1."""
    if not len(values):
        return np.zeros((len(rows), *values.shape[1:]), values.dtype)
    taken = values.take(rows, axis=0)
    taken[rows < 0] = 0
    return taken


def renumber_columns(matrix: CSR, new_rows: np.ndarray) -> CSR:
    """Return `matrix` with its column c as `new_rows[c]`, and without those that become -1."""
    if not (stays := new_rows >= 0).all():
        matrix = matrix.where(stays[matrix.indices])
    return matrix.remap_columns(new_rows.clip(0))


def inverse_rows(rows: np.ndarray, size: int) -> np.ndarray:
    """Return the position in `rows` of each of the rows 0 to `size` - 1, or -1 if it is absent."""
    inverse, present = np.full(size, -1), np.flatnonzero(rows >= 0)
    inverse[rows[present]] = present
    return inverse
