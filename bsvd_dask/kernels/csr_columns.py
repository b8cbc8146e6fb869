"""Some columns of a CSR matrix as the rows of another, by a counting sort."""

import numpy as np

from bsvd_dask.kernels.csr import indptr_from_counts, scatter_by_column
from bsvd_dask.kernels.jit import read_only
from bsvd_dask.kernels.sorting import bincount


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
    scatter_by_column(
        *map(read_only, (indptr, indices, data)), first_row, cursors, out_indices, out_data
    )
    return out_indptr, out_indices, out_data
