"""Kernels on the arrays of a compressed sparse row (CSR) matrix.

As in SciPy, row r has the columns `indices[indptr[r]:indptr[r + 1]]`, in ascending order, and the
values at the same positions of `data`.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from bsvd_dask.kernels.cpu.jit import kernel, read_only
from bsvd_dask.kernels.cpu.sorting import bincount
from bsvd_dask.kernels.memory import indptr_from_counts


def _as_words(array: np.ndarray) -> np.ndarray:
    """View an array as flat 32-bit words, so that one compiled kernel copies every dtype."""
    return array.reshape(-1).view(np.uint32)


@kernel
def _copy_segments(
    source: np.ndarray,
    starts: np.ndarray,
    out: np.ndarray,
    out_starts: np.ndarray,
    lengths: np.ndarray,
) -> None:
    for n in range(len(lengths)):
        start, out_start = np.uint64(starts[n]), np.uint64(out_starts[n])
        for word in range(np.uint64(lengths[n])):
            out[out_start + word] = source[start + word]


def copy_segments(
    source: np.ndarray,
    starts: np.ndarray,
    out: np.ndarray,
    out_starts: np.ndarray,
    lengths: np.ndarray,
) -> None:
    """For each n, copy `lengths[n]` entries from `source[starts[n]:]` to `out[out_starts[n]:]`.

    `source` and `out` have the same dtype, and an entry takes a multiple of 4 bytes.
    """
    words_per_entry = out[:1].nbytes // 4
    _copy_segments(
        read_only(_as_words(source)),
        starts * words_per_entry,
        _as_words(out),
        out_starts * words_per_entry,
        lengths * words_per_entry,
    )


def reduce_segments(
    values: np.ndarray, starts: np.ndarray, ufunc: np.ufunc, dtype: DTypeLike | None = None
) -> np.ndarray:
    """Reduce `values` from each of the strictly ascending `starts` to the next, or to the end.

    A GPU knows only `np.add`, `np.fmax` and `np.bitwise_or`.
    """
    return ufunc.reduceat(values, starts, dtype=dtype)


@kernel
def bisect_left(keys: np.ndarray, start: int, stop: int, key: int) -> int:
    """Binary search: return the first position in `[start, stop)` with `keys[position] >= key`.

    The keys in that range are ascending. If all are smaller, the result is `stop`.
    """
    while start < stop:
        middle = (start + stop) >> 1
        # Arithmetic takes the place of a branch, which the CPU would mispredict half the time.
        below = keys[np.uint64(middle)] < key
        start = start + below * (middle + 1 - start)
        stop = middle + below * (stop - middle)
    return start


class EntrySearch(NamedTuple):
    """The result of looking up (row, column) pairs. Both arrays have one element per pair."""

    positions: np.ndarray  # int64: where in `indices` the entry is, or would be inserted
    found: np.ndarray  # bool: whether the matrix has the entry


@kernel
def _find_entries(
    indptr: np.ndarray,
    indices: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    positions: np.ndarray,
    found: np.ndarray,
) -> None:
    for n in range(len(rows)):
        stop = indptr[rows[n] + 1]
        positions[n] = bisect_left(indices, indptr[rows[n]], stop, columns[n])
        found[n] = positions[n] < stop and indices[positions[n]] == columns[n]


def find_entries(
    indptr: np.ndarray, indices: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> EntrySearch:
    """Look up each pair `(rows[n], columns[n])` by binary search within its row."""
    result = EntrySearch(np.empty(len(rows), np.int64), np.empty(len(rows), bool))
    rows = read_only(rows.astype(np.int64, copy=False))
    columns = read_only(columns.astype(np.int64, copy=False))
    _find_entries(read_only(indptr), read_only(indices), rows, columns, *result)
    return result


@kernel
def _scatter_by_column(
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
    first_row: int = 0,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indptr, indices and data of `matrix[:, columns].T`, for distinct `columns`.

    It is a counting sort. The matrix has `n_columns`, and its rows are numbered from `first_row`.
    """
    out_indptr = indptr_from_counts(bincount(indices, n_columns)[columns])
    cursors = np.full(n_columns, -1, np.int64)
    cursors[columns] = out_indptr[:-1]
    out_indices = np.empty(out_indptr[-1], indices.dtype)
    out_data = np.empty(out_indptr[-1], data.dtype)
    _scatter_by_column(
        *map(read_only, (indptr, indices, data)), first_row, cursors, out_indices, out_data
    )
    return out_indptr, out_indices, out_data


@kernel
def _residual_row_sums(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    column_bias: np.ndarray,
    sums: np.ndarray,
) -> None:
    for row in range(len(sums)):
        total = 0.0
        for n in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            total += data[n] - column_bias[indices[n]]
        sums[row] = total


def residual_row_sums(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, column_bias: np.ndarray
) -> np.ndarray:
    """Return for each row the float64 sum of `value - column_bias[column]` over its entries."""
    sums = np.empty(len(indptr) - 1)
    _residual_row_sums(*map(read_only, (indptr, indices, data, column_bias)), sums)
    return sums
