"""Work on the arrays of a CSR matrix, on a GPU."""

import cupy
import numpy as np
from numpy.typing import DTypeLike

from bsvd_dask.kernels.cpu.csr import EntrySearch
from bsvd_dask.kernels.cuda.runtime import kernel
from bsvd_dask.kernels.cuda.sorting import bincount, lexsort, pair_keys
from bsvd_dask.kernels.cuda.source import CSR
from bsvd_dask.kernels.memory import indptr_from_counts, rows_of_entries

_OPERATIONS: list[np.ufunc] = [np.add, np.fmax, np.bitwise_or]  # as in csr.cu


def copy_segments(
    source: cupy.ndarray,
    starts: cupy.ndarray,
    out: cupy.ndarray,
    out_starts: cupy.ndarray,
    lengths: cupy.ndarray,
) -> None:
    """For each n, copy `lengths[n]` entries from `source[starts[n]:]` to `out[out_starts[n]:]`."""
    indptr = indptr_from_counts(lengths)
    positions = cupy.arange(int(indptr[-1]))
    values = source[positions + cupy.repeat(starts - indptr[:-1], lengths)]
    out[positions + cupy.repeat(out_starts - indptr[:-1], lengths)] = values


def reduce_segments(
    values: cupy.ndarray, starts: cupy.ndarray, ufunc: np.ufunc, dtype: DTypeLike | None = None
) -> cupy.ndarray:
    """Return `ufunc.reduceat(values, starts, dtype=dtype)`, for strictly ascending `starts`."""
    out = cupy.empty(len(starts), np.float64)
    numbers, operation = values.astype(np.float64), np.int32(_OPERATIONS.index(ufunc))
    arguments = operation, numbers, len(numbers), cupy.ascontiguousarray(starts), len(starts), out
    kernel(CSR, "reduce_segments").for_each(len(starts), *arguments)
    return out.astype(dtype or values.dtype)


def find_entries(
    indptr: cupy.ndarray, indices: cupy.ndarray, rows: cupy.ndarray, columns: cupy.ndarray
) -> EntrySearch:
    """Look up each pair `(rows[n], columns[n])` by binary search."""
    if not len(rows) or not len(indices):
        return EntrySearch(cupy.zeros(len(rows), np.int64), cupy.zeros(len(rows), bool))
    keys, wanted = pair_keys(rows_of_entries(indptr), indices), pair_keys(rows, columns)
    positions = cupy.searchsorted(keys, wanted)
    return EntrySearch(positions, keys[cupy.minimum(positions, len(keys) - 1)] == wanted)


def transpose_columns(
    indptr: cupy.ndarray,
    indices: cupy.ndarray,
    data: cupy.ndarray,
    columns: cupy.ndarray,
    n_columns: int,
    first_row: int = 0,
) -> tuple[cupy.ndarray, ...]:
    """Return the indptr, indices and data of `matrix[:, columns].T`, for distinct `columns`."""
    new_rows = cupy.full(n_columns, len(columns), np.uint32)  # the other columns come last
    new_rows[columns] = cupy.arange(len(columns), dtype=np.uint32)
    keys = new_rows[indices]
    out_indptr = indptr_from_counts(bincount(keys, len(columns)))
    order = lexsort([keys])[: int(out_indptr[-1])]
    return out_indptr, rows_of_entries(indptr)[order] + np.uint32(first_row), data[order]
