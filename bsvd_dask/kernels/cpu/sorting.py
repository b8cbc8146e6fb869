"""Counting sort and radix sort of ratings, and helpers for uint32 keys that release the GIL."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from bsvd_dask.kernels.cpu.jit import kernel, read_only
from bsvd_dask.kernels.memory import Records, SortKeys, indptr_from_counts, total_length

# (row_keys, column_keys, column_bits). A record's key is `row_keys[row] ^ column_keys[column]`, or
# if those arrays are empty, `row << column_bits | column`.
_SortKey: TypeAlias = tuple[np.ndarray, np.ndarray, int]

_BUCKET_BITS = 13  # a bucket has about 2**13 records, so that its sort stays in the L2 cache
_MAX_DIGIT_BITS = 13
_MAX_TOP_BITS = 10
_NO_KEYS = read_only(np.empty(0, np.uint64))


@kernel
def _bincount(keys: np.ndarray, counts: np.ndarray) -> None:
    for key in keys:
        counts[key] += 1


def bincount(keys: np.ndarray, size: int, dtype: DTypeLike = np.int64) -> np.ndarray:
    """Return `np.bincount(keys, minlength=size)` for uint32 keys, which must be below `size`.

    Unlike NumPy, this makes no 64-bit copy of the keys.
    """
    counts = np.zeros(size, dtype)
    _bincount(read_only(keys), counts)
    return counts


@kernel
def _mark(keys: np.ndarray, marks: np.ndarray) -> None:
    for key in keys:
        marks[key] = True


def presence(keys: np.ndarray, size: int) -> np.ndarray:
    """Return `bincount(keys, size) > 0`, without the counts."""
    marks = np.zeros(size, bool)
    _mark(read_only(keys), marks)
    return marks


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
def _counting_sort(targets: np.ndarray, cursors: np.ndarray, order: np.ndarray) -> None:
    for n in range(len(targets)):
        order[cursors[targets[n]]] = n
        cursors[targets[n]] += np.uint32(1)


def partition(
    columns: Sequence[np.ndarray], targets: np.ndarray, n_targets: int
) -> list[tuple[np.ndarray, ...]]:
    """Split a table by a stable counting sort: row n goes to the part `targets[n]`.

    The columns have 4- or 8-byte types. Returns a tuple of columns for each of the `n_targets`.
    Each has its own memory, so that it is freed without waiting for the others.
    """
    starts = indptr_from_counts(bincount(targets, n_targets))
    order = np.empty(len(targets), np.uint32)
    _counting_sort(read_only(targets), starts.astype(np.uint32), order)
    parts = np.split(read_only(order), starts[1:-1])
    split_columns = []
    for column in columns:
        bits = read_only(column).view(f"u{column.itemsize}")  # one kernel for all types of a size
        pieces = [np.empty(len(rows), bits.dtype) for rows in parts]
        for rows, piece in zip(parts, pieces, strict=True):
            _take(bits, rows, piece)
        split_columns.append([piece.view(column.dtype) for piece in pieces])
    return list(zip(*split_columns, strict=True))


@kernel
def _key_of(key: _SortKey, row: np.uint32, column: np.uint32) -> np.uint64:
    row_keys, column_keys, column_bits = key
    if len(row_keys):
        return row_keys[row] ^ column_keys[column]
    return np.uint64(row) << np.uint64(column_bits) | np.uint64(column)


@kernel
def _count_buckets(piece: Records, key: _SortKey, low_bits: int, counts: np.ndarray) -> None:
    rows, columns, _ = piece
    for n in range(len(rows)):
        counts[_key_of(key, rows[n], columns[n]) >> np.uint64(low_bits)] += 1


@kernel
def _fill_buckets(
    piece: Records, key: _SortKey, low_bits: int, cursors: np.ndarray, out: Records
) -> None:
    rows, columns, payload = piece
    for n in range(len(rows)):
        bucket = _key_of(key, rows[n], columns[n]) >> np.uint64(low_bits)
        to = np.uint64(cursors[bucket])
        cursors[bucket] += 1
        out[0][to], out[1][to], out[2][to] = rows[n], columns[n], payload[n]


@kernel
def _sort_buckets(
    records: Records,
    bucket_starts: np.ndarray,
    key: _SortKey,
    n_passes: int,
    cursors: np.ndarray,
    digit_bits: int,
    keys: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Sort each bucket in place by LSD radix sort. The passes move only the records' positions.

    `cursors` has a number for each value of a digit. `keys` (uint64) and both rows of `scratch`
    (uint32) have room for the largest bucket.
    """
    mask = np.uint64(len(cursors) - 1)
    for bucket in range(len(bucket_starts) - 1):
        start, stop = bucket_starts[bucket], bucket_starts[bucket + 1]
        rows, columns, size = records[0][start:stop], records[1][start:stop], stop - start
        order, spare = scratch[0], scratch[1]
        for n in range(size):
            keys[n], order[n] = _key_of(key, rows[n], columns[n]), n
        for step in range(n_passes if size > 1 else 0):
            shift = np.uint64(step * digit_bits)
            for digit in range(len(cursors)):
                cursors[digit] = 0
            for n in range(size):
                cursors[keys[n] >> shift & mask] += 1
            total = 0
            for digit in range(len(cursors)):  # an exclusive prefix sum turns counts into starts
                cursors[digit], total = total, total + cursors[digit]
            for n in range(size):
                value = keys[order[n]] >> shift & mask
                spare[cursors[value]] = order[n]
                cursors[value] += 1
            order, spare = spare, order
        for field in range(3):
            values = records[field][start:stop]
            for n in range(size):
                spare[n] = values[order[n]]
            for n in range(size):
                values[n] = spare[n]


def _as_records(pieces: Sequence[Records]) -> list[Records]:
    """View each piece as uint32. If it has no payload, each entry's position becomes that."""
    found: list[Records] = []
    start = 0
    for piece in pieces:
        stop = start + len(piece[0])
        payload = piece[2] if len(piece) > 2 else np.arange(start, stop, dtype=np.uint32)
        found.append(tuple(read_only(c).view(np.uint32) for c in (piece[0], piece[1], payload)))
        start = stop
    return found


def _radix_sort(pieces: Sequence[Records], key: _SortKey, bits: int, out: Records) -> None:
    """Join the pieces into `out`, in stable order of a key of `bits` bits.

    A pass on the most significant digit makes buckets that fit in the cache. Each bucket is then
    sorted from the least significant digit (LSD) up.
    """
    pieces, out, size_bits = _as_records(pieces), tuple(out), len(out[0]).bit_length()
    top_bits = min(max(size_bits - _BUCKET_BITS, 0), _MAX_TOP_BITS, bits)
    low_bits = bits - top_bits
    counts = np.zeros(2**top_bits, np.int64)
    for piece in pieces:
        _count_buckets(piece, key, low_bits, counts)
    bucket_starts = np.append(0, counts.cumsum())
    cursors = bucket_starts.copy()
    for piece in pieces:
        _fill_buckets(piece, key, low_bits, cursors, out)

    n_passes = -(-low_bits // min(max(size_bits, 8), _MAX_DIGIT_BITS))
    digit_bits = -(-low_bits // max(n_passes, 1))
    cursors, largest = np.empty(2**digit_bits, np.uint32), counts.max()
    keys, scratch = np.empty(largest, np.uint64), np.empty((2, largest), np.uint32)
    _sort_buckets(out, bucket_starts, key, n_passes, cursors, digit_bits, keys, scratch)


def sort_by_pair(pieces: Sequence[Records], shape: tuple[int, int]) -> tuple[np.ndarray, ...]:
    """Join the records of a matrix of this `shape`, in stable order of (row, column).

    The pieces' columns may have any 32-bit type. If they are only rows and columns, the payload is
    each entry's position in the pieces, end to end. The result is three separate uint32 arrays.
    """
    row_bits, column_bits = (max(int(size) - 1, 0).bit_length() for size in shape)
    out = tuple(np.empty(total_length(pieces), np.uint32) for _ in range(3))
    _radix_sort(pieces, (_NO_KEYS, _NO_KEYS, column_bits), row_bits + column_bits, out)
    return out


def sort_by_keys(records: Records, keys: SortKeys, out: Records) -> np.ndarray:
    """Write `records` into `out`, in stable order of their keys.

    Returns how many records have a key below each of `keys.boundaries`.
    """
    _radix_sort([records], (read_only(keys.users), read_only(keys.items), 0), keys.bits, out)
    # This is `np.searchsorted`, but it computes only the keys that the binary search probes.
    n, found = len(out[0]), np.zeros(len(keys.boundaries), np.int64)
    for step in reversed(range(n.bit_length())):
        probe = np.minimum(found + 2**step, n)
        below = keys.users[out[0][probe - 1]] ^ keys.items[out[1][probe - 1]] < keys.boundaries
        found[below] = probe[below]
    return found


def lexsort(keys: Sequence[np.ndarray]) -> np.ndarray:
    """Return the stable order of some rows by several columns, of which the last counts most."""
    return np.lexsort(keys)


def unique_inverse(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct integers, and each value's uint32 position among them.

    Unlike NumPy, this hashes the values, and sorts only the distinct ones.
    """
    encoded = pa.array(values).dictionary_encode()
    distinct = encoded.dictionary.to_numpy()
    order, ranks = np.argsort(distinct), np.empty(len(distinct), np.uint32)
    ranks[order] = np.arange(len(distinct), dtype=np.uint32)
    return distinct[order], take(ranks, encoded.indices.to_numpy().view(np.uint32))


def best_first(counts: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the stable order by falling score within each run of `counts[n]` consecutive scores.

    This is a segmented argsort. It gives the result of `np.lexsort` many times quicker, because
    NumPy sorts plain integers with SIMD. Each score becomes one packed int64 key. From the high
    bits to the low, the key holds the run's number, the quantised score and the score's position.
    """
    if not len(scores):
        return np.empty(0, np.int64)
    position_bits = len(scores).bit_length()
    score_bits = min(63 - position_bits - len(counts).bit_length(), 50)
    distances = scores.max() - scores
    distances *= (2**score_bits - 1) / max(distances.max(), 1e-100)
    keys = distances.astype(np.int64)
    keys |= np.repeat(np.arange(len(counts)) << score_bits, counts)
    keys <<= position_bits
    keys |= np.arange(len(keys))
    keys.sort()
    order = keys & (2**position_bits - 1)

    # Scores that were rounded to the same key are in the order of their positions. Sort them again.
    keys >>= position_bits
    ties = np.flatnonzero(keys[1:] == keys[:-1])
    if (scores[order[ties]] < scores[order[ties + 1]]).any():
        tied = np.union1d(ties, ties + 1)
        order[tied] = order[tied][np.lexsort((-scores[order[tied]], keys[tied]))]
    return order
