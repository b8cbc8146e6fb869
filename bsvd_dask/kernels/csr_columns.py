"""Some columns of a CSR matrix as the rows of another, by a counting sort."""

import numpy as np

from bsvd_dask.kernels.csr import indptr_from_counts
from bsvd_dask.kernels.jit import kernel, read_only
from bsvd_dask.kernels.sorting import bincount


@kernel
def _scatter(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    first_row: int,
    cursors: np.ndarray,
    out_indices: np.ndarray,
    out_data: np.ndarray,
) -> None:
    """Write each entry at its column's cursor, unless that is negative."""
    for row in range(len(indptr) - 1):
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            position = cursors[indices[entry]]
            if position >= 0:
                cursors[indices[entry]] = position + 1
                out_indices[np.uint64(position)] = first_row + row
                out_data[np.uint64(position)] = data[entry]


def transpose_columns(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    columns: np.ndarray,
    n_columns: int,
    first_row: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indptr, indices and data of `matrix[:, columns].T`, for distinct `columns`.

    The matrix has `n_columns`, and its rows are numbered from `first_row`.
    """
    out_indptr = indptr_from_counts(bincount(indices, n_columns)[columns])
    cursors = np.full(n_columns, -1, np.int64)
    cursors[columns] = out_indptr[:-1]
    out_indices = np.empty(out_indptr[-1], indices.dtype)
    out_data = np.empty(out_indptr[-1], data.dtype)
    _scatter(*map(read_only, (indptr, indices, data)), first_row, cursors, out_indices, out_data)
    return out_indptr, out_indices, out_data
