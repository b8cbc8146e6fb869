"""Kernels for the Gram matrix G = B'B of a sparse users x items matrix B, without ever forming G.

`gram_product` multiplies by G, for subspace iteration. `largest_cooccurrences` finds the largest
entries of some of G's rows by Gustavson's row-wise sparse product (1978). Sums run in the order of
B's entries, so the results do not depend on how the work is shared out.
"""

from collections.abc import Callable
from functools import cache
from typing import TypeAlias

import numpy as np
from llvmlite import ir
from numba import types

from bsvd_dask.kernels.cpu.csr import bisect_left, copy_segments
from bsvd_dask.kernels.cpu.jit import (
    Arguments,
    Context,
    Intrinsic,
    Signature,
    intrinsic,
    kernel,
    read_only,
)
from bsvd_dask.kernels.cpu.simd import prefetch, vectors_at
from bsvd_dask.kernels.cpu.simd_rows import add_row, fetch_row
from bsvd_dask.kernels.memory import PREFETCH_DISTANCE, aligned_zeros, indptr_from_counts

# A CSR matrix as kernels take it: int64 indptr, uint32 indices and float32 data.
Sparse: TypeAlias = tuple[np.ndarray, np.ndarray, np.ndarray]

NO_ENTRY = np.uint64(2**64 - 1)  # see `keep_largest_cooccurrences`
_PREFETCHED = 32
_ROWS_AHEAD = 8  # A row of B is prefetched so many rows before its turn.
HISTOGRAM_BINS = 2**12  # one for each value of a float32's exponent and first four bits of mantissa
_BIN_SHIFT = 19


def empty_sparse(n_rows: int) -> Sparse:
    """Return a matrix without entries."""
    return np.zeros(n_rows + 1, np.int64), np.empty(0, np.uint32), np.empty(0, np.float32)


def read_only_sparse(matrix: Sparse) -> Sparse:
    """Apply `read_only` to each array of a matrix."""
    return read_only(matrix[0]), read_only(matrix[1]), read_only(matrix[2])


@intrinsic
def _prefetch(_: object, array: types.Type, start: types.Type) -> Intrinsic:
    """Prefetch the `_PREFETCHED` four-byte values from `array[start]` on."""

    def codegen(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Arguments
    ) -> None:
        data = context.make_array(array)(context, builder, args[0]).data
        prefetch(builder, vectors_at(builder, data, args[1], _PREFETCHED))

    return types.void(array, types.int64), codegen


@kernel
def _sample_rows(
    matrix: Sparse, first_key: np.uint64, scales: tuple[np.ndarray, np.ndarray], out: Sparse
) -> None:
    indptr, indices, data = matrix
    out_indptr, out_indices, out_data = out
    row_scales, column_scales = scales
    for row in range(len(indptr) - 1):
        at, wanted = out_indptr[row], out_indptr[row + 1] - out_indptr[row]
        if wanted == 0:
            continue
        first, last = np.uint64(indptr[row]), np.uint64(indptr[row + 1])
        left = 0
        for n in range(first, last):
            left += data[n] != 0
        state = (first_key + np.uint64(row)) << np.uint64(32)
        for n in range(first, last):
            if wanted > 0 and data[n] != 0:
                out_indices[np.uint64(at)] = indices[n]
                out_data[np.uint64(at)] = data[n] * row_scales[row] * column_scales[indices[n]]
                # Selection sampling (Knuth's Algorithm S), with SplitMix64's numbers.
                state += np.uint64(0x9E3779B97F4A7C15)
                lot = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
                lot = (lot ^ lot >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
                taken = np.int64(lot >> np.uint64(32)) * left >> 32 < wanted
                at += taken
                wanted -= taken
                left -= 1


def sample_rows(
    matrix: Sparse, sizes: np.ndarray, first_key: int, scales: tuple[np.ndarray, np.ndarray]
) -> Sparse:
    """Draw `sizes[n]` of the nonzero entries of each row n, which must have that many.

    Each is multiplied by the `scales` of its row and of its column. Row n's sample depends only on
    the key `first_key + n`.
    """
    indptr = indptr_from_counts(sizes)
    out = indptr, np.empty(indptr[-1], np.uint32), np.empty(indptr[-1], np.float32)
    scales = read_only(scales[0]), read_only(scales[1])
    _sample_rows(read_only_sparse(matrix), np.uint64(first_key), scales, out)
    return out


@kernel
def _find_column(matrix: Sparse, column: int, positions: np.ndarray) -> None:
    indptr, indices, _ = matrix
    for row in range(len(positions)):
        positions[row] = bisect_left(indices, indptr[row], indptr[row + 1], column)


def columns_between(matrix: Sparse, first: int, stop: int) -> Sparse:
    """Return the entries in the columns from `first` to `stop`. Each row must be ascending."""
    starts, stops = np.empty((2, len(matrix[0]) - 1), np.int64)
    _find_column(read_only_sparse(matrix), first, starts)
    _find_column(read_only_sparse(matrix), stop, stops)
    indptr = indptr_from_counts(stops - starts)
    indices, data = np.empty(indptr[-1], np.uint32), np.empty(indptr[-1], np.float32)
    for source, target in (matrix[1], indices), (matrix[2], data):
        copy_segments(source, starts, target, indptr[:-1], stops - starts)
    return indptr, indices, data


@cache
def _gram_product_kernel(width: int) -> Callable[..., None]:
    def multiply(matrix: Sparse, table: np.ndarray, total: np.ndarray, out: np.ndarray) -> None:
        indptr, indices, data = matrix
        last = len(indices) - 1
        for row in range(len(indptr) - 1):
            for column in range(width):
                total[0, column] = 0
            for n in range(indptr[row], indptr[row + 1]):
                ahead = indices[np.uint64(min(n + PREFETCH_DISTANCE, last))]
                fetch_row(width, table, ahead)
                fetch_row(width, out, ahead)
                add_row(width, total, 0, table, indices[np.uint64(n)], data[np.uint64(n)])
            for n in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                add_row(width, out, indices[n], total, 0, data[n])

    return kernel(multiply, width)


def gram_product(matrix: Sparse, table: np.ndarray) -> np.ndarray:
    """Return B'(B table) in one pass over B. `table` has a row per item, in whole SIMD vectors."""
    width = table.shape[1]
    out = aligned_zeros(*table.shape)
    _gram_product_kernel(width)(
        read_only_sparse(matrix), read_only(table), aligned_zeros(1, width), out
    )
    return out


@kernel
def _prefetch_row(matrix: Sparse, row: int) -> None:
    indptr, indices, data = matrix
    # A row seldom starts on a cache line, so it may reach into one more.
    for place in range(indptr[row], indptr[row + 1] + _PREFETCHED // 2, _PREFETCHED):
        _prefetch(indices, place)
        _prefetch(data, place)


@kernel
def _accumulate_sparse(
    users: np.ndarray,
    weights: np.ndarray,
    by_user: Sparse,
    sums: np.ndarray,
    found: tuple[np.ndarray, np.ndarray],
    count: int,
) -> int:
    """Add the weighted rows `users` to `sums`, and return the new length of the lists in `found`.

    A column that is touched for the first time is appended to them, with its first term.
    """
    indptr, items, data = by_user
    columns, first_terms = found
    for at in range(len(users)):
        _prefetch_row(by_user, users[min(at + _ROWS_AHEAD, len(users) - 1)])
        user, weight = users[at], weights[at]
        for n in range(np.uint64(indptr[user]), np.uint64(indptr[user + 1])):
            item, term = items[n], weight * data[n]
            old = sums[item]
            sums[item] = old + term
            columns[np.uint64(count)], first_terms[np.uint64(count)] = item, term
            count += old == 0
    return count


@kernel
def _accumulate_dense(
    users: np.ndarray,
    weights: np.ndarray,
    by_user: Sparse,
    sums: np.ndarray,
    found: tuple[np.ndarray, np.ndarray],
    count: int,
) -> int:
    """`_accumulate_sparse` for so many products that a scan of all columns afterwards is cheaper.

    Each term shifts a one into its column's byte of `support`, which is thus 1 after one term.
    """
    indptr, items, data = by_user
    columns, first_terms = found
    support = np.zeros(len(sums), np.uint8)
    for at in range(len(users)):
        _prefetch_row(by_user, users[min(at + _ROWS_AHEAD, len(users) - 1)])
        user, weight = users[at], weights[at]
        for n in range(np.uint64(indptr[user]), np.uint64(indptr[user + 1])):
            item = items[n]
            sums[item] += weight * data[n]
            support[item] = 2 * support[item] + 1
    for column in range(len(sums)):
        columns[np.uint64(count)] = column
        first_terms[np.uint64(count)] = sums[column] * np.float32(support[column] == 1)
        count += support[column] != 0
    return count


@kernel
def _quickselect(keys: np.ndarray, n_keys: int, rank: int) -> np.uint64:
    """Return `sorted(keys[:n_keys])[rank]`, and reorder those keys (Hoare 1961).

    numba's own `sort` and `partition` would take seconds to compile.
    """
    low, high = 0, n_keys - 1
    while low < high:
        pivot, left, right = keys[(low + high) // 2], low, high
        while left <= right:
            while keys[left] < pivot:
                left += 1
            while keys[right] > pivot:
                right -= 1
            if left <= right:
                keys[left], keys[right] = keys[right], keys[left]
                left, right = left + 1, right - 1
        if rank <= right:
            high = right
        elif rank >= left:
            low = left
        else:
            break
    return keys[rank]


@kernel
def _sort_key(column: np.uint32, bits: np.uint32) -> np.uint64:
    """Return a key that orders entries by value, and equal ones by descending column."""
    return np.uint64(bits) << np.uint64(32) | np.uint64(0xFFFFFFFF) - np.uint64(column)


@kernel
def pack_largest(
    columns: np.ndarray, bits: np.ndarray, histogram: np.ndarray, out: np.ndarray
) -> None:
    """Pack the entries with the largest values into `out`, leaving out zeros.

    `bits` are the positive float32 values as integers, which sort the same way. Among equal ones,
    the lower column wins, as on a GPU.
    """
    size, count = len(out), len(columns)
    least, edge = np.uint32(2), 0  # zero is 0, or 1 with the mark of a single user
    if count > size:  # a radix select: the histogram narrows the threshold down to one bin
        top, bottom = np.uint32(0), np.uint32(HISTOGRAM_BINS)
        for n in range(count):
            bin_ = np.uint32(bits[n] >> _BIN_SHIFT)
            histogram[bin_] += 1
            top, bottom = max(top, bin_), min(bottom, bin_)
        edge, above = int(np.int64(top)), 0
        while above + histogram[edge] < size:
            above += histogram[edge]
            edge -= 1
        histogram[bottom : top + 1] = 0
        least = np.uint32(max(edge << _BIN_SHIFT, 2))
    kept = 0
    for n in range(count):
        columns[np.uint64(kept)], bits[np.uint64(kept)] = columns[n], bits[n]
        kept += bits[n] >= least
    least_key = np.uint64(0)
    if kept > size:  # only some entries of the lowest bin fit
        border, n_border = np.empty(kept, np.uint64), 0
        for n in range(kept):
            border[n_border] = _sort_key(columns[n], bits[n])
            n_border += bits[n] >> _BIN_SHIFT == edge
        least_key = _quickselect(border, n_border, kept - size)
    at = 0
    for n in range(kept):
        if _sort_key(columns[n], bits[n]) >= least_key:
            out[at] = np.uint64(columns[n]) << np.uint64(32) | np.uint64(bits[n])
            at += 1
    out[at:] = NO_ENTRY


@kernel
def _largest(
    by_item: Sparse, items: np.ndarray, by_user: Sparse, n_items: int, best: np.ndarray
) -> None:
    sums, first_terms = np.zeros(n_items, np.float32), np.empty(n_items + 1, np.float32)
    touched, bits = np.empty(n_items + 1, np.uint32), np.empty(n_items + 1, np.uint32)
    sum_bits, histogram = sums.view(np.uint32), np.zeros(HISTOGRAM_BINS, np.int32)
    item_indptr, all_users, all_weights = by_item
    user_indptr = by_user[0]
    for row, item in enumerate(items):
        n_earlier = 0  # entries from other panels, whose columns this one lacks
        for entry in best[row]:
            touched[n_earlier], bits[n_earlier] = entry >> np.uint64(32), entry
            n_earlier += entry != NO_ENTRY

        users = all_users[item_indptr[row] : item_indptr[row + 1]]
        weights = all_weights[item_indptr[row] : item_indptr[row + 1]]
        n_products = 0
        for user in users:
            n_products += user_indptr[user + 1] - user_indptr[user]
        found = touched, first_terms
        if n_products > 2 * n_items:
            count = _accumulate_dense(users, weights, by_user, sums, found, n_earlier)
        else:
            count = _accumulate_sparse(users, weights, by_user, sums, found, n_earlier)

        sums[item] = 0
        for n in range(np.uint64(n_earlier), np.uint64(count)):
            column = touched[n]
            bits[n] = sum_bits[column] & 0xFFFFFFFE | (sums[column] == first_terms[n])
            sums[column] = 0
        pack_largest(touched[:count], bits[:count], histogram, best[row])


def keep_largest_cooccurrences(
    by_item: Sparse, items: np.ndarray, by_user: Sparse, n_items: int, best: np.ndarray
) -> None:
    """Merge the largest off-diagonal entries of the rows `items` of G into `best`, in place.

    `by_item` has the rows `items` of B', and `by_user` is B, whose entries are positive. `by_user`
    may hold only some columns, so that B can be taken a column panel at a time.

    `best` is uint64 (len(items), k), and starts as NO_ENTRY. An entry has its column in the high
    half and its float32 value in the low half. The value's last bit is set if one user alone
    made it.
    """
    _largest(read_only_sparse(by_item), read_only(items), read_only_sparse(by_user), n_items, best)


def unpack_largest(best: np.ndarray) -> Sparse:
    """Return the matrix that `keep_largest_cooccurrences` has packed. This runs on any device."""
    best = np.sort(best)  # by column, with the gaps last
    filled = best != NO_ENTRY
    entries, indptr = best[filled], indptr_from_counts(filled.sum(axis=1))
    columns = (entries >> np.uint64(32)).astype(np.uint32)
    return indptr, columns, entries.astype(np.uint32).view(np.float32)


@kernel
def add_row_product(left: Sparse, row: int, right: Sparse, sums: np.ndarray) -> None:
    """Add one row of the sparse product `left @ right` to the dense vector `sums`."""
    left_indptr, left_indices, left_data = left
    indptr, indices, data = right
    for at in range(left_indptr[row], left_indptr[row + 1]):
        inner, weight = left_indices[at], left_data[at]
        ahead = min(at + 2, len(left_indices) - 1)
        if left_data[ahead]:
            _prefetch_row(right, left_indices[ahead])
        if not weight:
            continue
        for n in range(np.uint64(indptr[inner]), np.uint64(indptr[inner + 1])):
            sums[indices[n]] += weight * data[n]


@kernel
def _sampled_product(
    left: Sparse, right: Sparse, indptr: np.ndarray, indices: np.ndarray, out: np.ndarray
) -> None:
    sums = np.zeros(len(right[0]) - 1, np.float32)
    for row in range(len(indptr) - 1):
        wanted = indices[indptr[row] : indptr[row + 1]]
        if len(wanted):
            for column in wanted:  # other columns hold leftovers, which nothing reads
                sums[column] = 0
            add_row_product(left, row, right, sums)
            for n, column in enumerate(wanted):
                out[indptr[row] + n] = sums[column]


def sampled_product(
    left: Sparse, right: Sparse, indptr: np.ndarray, indices: np.ndarray
) -> np.ndarray:
    """Return the entries of `left @ right` at a CSR pattern. `right` is square."""
    out = np.empty(len(indices), np.float32)
    _sampled_product(
        read_only_sparse(left), read_only_sparse(right), read_only(indptr), read_only(indices), out
    )
    return out
