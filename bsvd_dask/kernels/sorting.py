"""Counting sort and radix sort of ratings, and helpers for uint32 keys that release the GIL.

*Records* are a uint32 array of shape (3, n): each entry's row, its column, and a 32-bit payload.
The payload is the bits of a float32 rating, or the entry's position before sorting.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from bsvd_dask.kernels.jit import kernel, read_only

# (row_keys, column_keys, column_bits). A record's key is `row_keys[row] ^ column_keys[column]`, or
# if those arrays are empty, `row << column_bits | column`.
_SortKey: TypeAlias = tuple[np.ndarray, np.ndarray, int]

_BUCKET_BITS = 14  # a bucket has about 2**14 records, so that its sort stays in the L2 cache
_MAX_DIGIT_BITS = 11
_NO_KEYS = read_only(np.empty(0, np.uint64))


def to_records(pieces: Sequence[tuple[np.ndarray, ...]]) -> np.ndarray:
    """Concatenate pieces of (rows, columns, payload), all of 32-bit types, into records.

    If the pieces have only rows and columns, the payload is each record's position.
    """
    records = np.empty((3, sum(len(piece[0]) for piece in pieces)), np.uint32)
    for out, columns in zip(records, zip(*pieces, strict=True), strict=False):
        np.concatenate([column.view(np.uint32) for column in columns], out=out)
    if len(pieces[0]) == 2:
        records[2] = np.arange(records.shape[1], dtype=np.uint32)
    return records


@kernel
def _bincount(keys: np.ndarray, counts: np.ndarray) -> None:
    for key in keys:
        counts[key] += 1


def bincount(keys: np.ndarray, size: int) -> np.ndarray:
    """Return `np.bincount(keys, minlength=size)` for uint32 keys, which must be below `size`.

    Unlike NumPy, this makes no 64-bit copy of the keys.
    """
    counts = np.zeros(size, np.int64)
    _bincount(read_only(keys), counts)
    return counts


@kernel
def _take(values: np.ndarray, indices: np.ndarray, out: np.ndarray) -> None:
    for n in range(len(indices)):
        out[n] = values[indices[n]]


def take(values: np.ndarray, indices: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Return `values[indices]` for two uint32 arrays, in `out` if given, which may be `indices`.

    Unlike NumPy, this makes no 64-bit copy of the indices, and checks no bounds.
    """
    out = np.empty(len(indices), np.uint32) if out is None else out
    _take(read_only(values), read_only(indices), out)
    return out


@kernel
def _count_digits(keys: np.ndarray, first: np.uint64, shift: np.uint64, counts: np.ndarray) -> None:
    for key in keys:
        digit = (np.uint64(key) >> shift) - first  # for a smaller prefix, wraps to a huge number
        if digit < np.uint64(len(counts)):
            counts[digit] += 1


def count_digits(keys: np.ndarray, prefix: int, shift: int, bits: int) -> np.ndarray:
    """Return the histogram, of shape (2**bits,), for one pass of a radix selection.

    It counts the digit `(key >> shift) % 2**bits` of the unsigned keys whose higher bits equal
    `prefix`.
    """
    counts = np.zeros(2**bits, np.int64)
    _count_digits(read_only(keys), np.uint64(prefix << bits), np.uint64(shift), counts)
    return counts


@kernel
def _scatter(column: np.ndarray, targets: np.ndarray, cursors: np.ndarray, out: np.ndarray) -> None:
    for n in range(len(column)):
        target = targets[n]
        out[cursors[target]] = column[n]
        cursors[target] += np.uint64(1)


def partition(
    columns: Sequence[np.ndarray], targets: np.ndarray, n_targets: int
) -> list[tuple[np.ndarray, ...]]:
    """Split a table by a stable counting sort: row n goes to the part `targets[n]`.

    The columns have 4- or 8-byte types. Returns a tuple of columns for each of the `n_targets`.
    """
    starts = np.append(0, bincount(targets, n_targets).cumsum())
    split_columns = []
    for column in columns:
        unsigned = f"u{column.itemsize}"  # one compiled kernel serves all types of a size
        out = np.empty(len(column), column.dtype)
        cursors = starts.astype(np.uint64)
        _scatter(read_only(column).view(unsigned), read_only(targets), cursors, out.view(unsigned))
        # Views would keep the whole column in memory until the last of them had gone.
        split_columns.append([piece.copy() for piece in np.split(out, starts[1:-1])])
    return list(zip(*split_columns, strict=True))


@kernel
def _counting_sort(
    source: np.ndarray,
    target: np.ndarray,
    start: int,
    stop: int,
    key: _SortKey,
    shift: int,
    ends: np.ndarray,
) -> None:
    """Copy the records `start:stop` from `source` to `target`, in stable order of one digit.

    The digit is `(key >> shift) % len(ends)`. Afterwards, those with digit d end at `ends[d]`.
    """
    row_keys, column_keys, column_bits = key
    rows, columns, payload = source[0], source[1], source[2]
    mask = np.uint64(len(ends) - 1)

    def digit(n: np.uint64) -> np.uint64:
        if len(row_keys):
            full_key = row_keys[rows[n]] ^ column_keys[columns[n]]
        else:
            full_key = np.uint64(rows[n]) << np.uint64(column_bits) | np.uint64(columns[n])
        return full_key >> np.uint64(shift) & mask

    for d in range(len(ends)):
        ends[d] = 0
    for n in range(start, stop):
        ends[digit(np.uint64(n))] += 1
    total = start
    for d in range(len(ends)):  # an exclusive prefix sum turns the counts into starts
        ends[d], total = total, total + ends[d]
    for n in range(start, stop):
        at = np.uint64(n)
        value = digit(at)
        to = np.uint64(ends[value])
        ends[value] += 1
        target[0, to], target[1, to], target[2, to] = rows[at], columns[at], payload[at]


@kernel
def _sort_buckets(
    records: np.ndarray,
    scratch: np.ndarray,
    bucket_starts: np.ndarray,
    key: _SortKey,
    passes: int,
    digit_bits: int,
    ends: np.ndarray,
) -> None:
    """Sort each bucket by LSD radix sort. An odd number of passes ends in `scratch`."""
    for bucket in range(len(bucket_starts) - 1):
        source, target = records, scratch
        for step in range(passes):
            start, stop = bucket_starts[bucket], bucket_starts[bucket + 1]
            _counting_sort(source, target, start, stop, key, step * digit_bits, ends)
            source, target = target, source


def _radix_sort(records: np.ndarray, key: _SortKey, bits: int) -> np.ndarray:
    """Return the records in stable order of a key of `bits` bits, with `records` as scratch space.

    A pass on the most significant digit makes buckets that fit in the cache. Each bucket is then
    sorted from the least significant digit (LSD) up.
    """
    n = records.shape[1]
    top_bits = min(max(n.bit_length() - _BUCKET_BITS, 0), _MAX_DIGIT_BITS, bits)
    low_bits = bits - top_bits
    passes = -(-low_bits // _MAX_DIGIT_BITS)
    digit_bits = -(-low_bits // max(passes, 1))
    bucketed = np.empty_like(records)
    bucket_starts = np.zeros(2**top_bits + 1, np.int64)
    _counting_sort(records, bucketed, 0, n, key, low_bits, bucket_starts[1:])
    ends = np.empty(2**digit_bits, np.int64)
    _sort_buckets(bucketed, records, bucket_starts, key, passes, digit_bits, ends)
    return records if passes % 2 else bucketed


def sort_by_pair(records: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the records of a matrix of this `shape`, in stable order of (row, column).

    `records` is overwritten as scratch space, so use only the result.
    """
    row_bits, column_bits = (max(int(size) - 1, 0).bit_length() for size in shape)
    return _radix_sort(records, (_NO_KEYS, _NO_KEYS, column_bits), row_bits + column_bits)


def sort_by_keys(
    records: np.ndarray, row_keys: np.ndarray, column_keys: np.ndarray, bits: int
) -> np.ndarray:
    """Return the records in stable order of `row_keys[row] ^ column_keys[column]`.

    The keys are uint64 and below 2**bits. `records` is overwritten as scratch space, so use only
    the result.
    """
    return _radix_sort(records, (read_only(row_keys), read_only(column_keys), 0), bits)


def find_keys(
    records: np.ndarray, row_keys: np.ndarray, column_keys: np.ndarray, keys: np.ndarray
) -> np.ndarray:
    """Return how many records have a key below each of `keys`, for a result of `sort_by_keys`.

    This is `np.searchsorted`, but it computes only the keys that the binary search probes.
    """
    n = records.shape[1]
    found = np.zeros(len(keys), np.int64)
    for step in reversed(range(n.bit_length())):
        probe = np.minimum(found + 2**step, n)
        probed_keys = row_keys[records[0, probe - 1]] ^ column_keys[records[1, probe - 1]]
        below = probed_keys < keys
        found[below] = probe[below]
    return found
