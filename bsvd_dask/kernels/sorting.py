"""Counting sorts, for the two things that set-up does most: dealing ratings out and ordering them.

*Records* are a uint32 array of shape (3, n): rows, columns, and 32 bits that travel with them.
"""

from collections.abc import Sequence

import numpy as np

from bsvd_dask.kernels.jit import kernel, read_only

_BUCKET_BITS = 14  # about this many bits of records are sorted at a time, inside the L2 cache
_DIGIT_BITS = 11
_NO_TABLE = read_only(np.empty(0, np.uint64))


def to_records(pieces: Sequence[tuple[np.ndarray, ...]]) -> np.ndarray:
    """Pieces as one array for sorting. Pieces of two columns get each row's position as a third."""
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
    """`np.bincount` for uint32 keys below `size`, without its 64-bit copy and without the GIL."""
    counts = np.zeros(size, np.int64)
    _bincount(read_only(keys), counts)
    return counts


@kernel
def _take(table: np.ndarray, keys: np.ndarray, out: np.ndarray) -> None:
    for n in range(len(keys)):
        out[n] = table[keys[n]]


def take(table: np.ndarray, keys: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """`table[keys]` for uint32 on both sides, without NumPy's 64-bit copy of the keys."""
    out = np.empty(len(keys), np.uint32) if out is None else out
    _take(read_only(table), read_only(keys), out)
    return out


@kernel
def _count_digits(keys: np.ndarray, first: np.uint64, shift: np.uint64, counts: np.ndarray) -> None:
    for key in keys:
        digit = (np.uint64(key) >> shift) - first  # wraps round for a key below the prefix
        if digit < np.uint64(len(counts)):
            counts[digit] += 1


def count_digits(keys: np.ndarray, prefix: int, shift: int, bits: int) -> np.ndarray:
    """Count the digits of `bits` bits at `shift`, among unsigned keys that start with `prefix`."""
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
    """Cut a table of 4- and 8-byte columns into one table per target, keeping the row order."""
    edges = np.append(0, bincount(targets, n_targets).cumsum())
    dealt = []
    for column in columns:
        bits, out = f"u{column.itemsize}", np.empty(len(column), column.dtype)
        _scatter(
            read_only(column).view(bits), read_only(targets), edges.astype("u8"), out.view(bits)
        )
        # Views would keep the whole column in memory until the last of them had gone.
        dealt.append([piece.copy() for piece in np.split(out, edges[1:-1])])
    return list(zip(*dealt, strict=True))


@kernel
def _sort_digit(
    source: np.ndarray,
    target: np.ndarray,
    start: int,
    stop: int,
    key: tuple[np.ndarray, np.ndarray, int],
    shift: int,
    ends: np.ndarray,
) -> None:
    """Move records [start, stop) in stable order of one digit. `ends` gets each digit's end."""
    row_keys, column_keys, column_bits = key
    rows, columns, cargo = source[0], source[1], source[2]
    mask = np.uint64(len(ends) - 1)

    def digit(n: np.uint64) -> np.uint64:
        if len(row_keys):
            full = row_keys[rows[n]] ^ column_keys[columns[n]]
        else:
            full = np.uint64(rows[n]) << np.uint64(column_bits) | np.uint64(columns[n])
        return full >> np.uint64(shift) & mask

    for d in range(len(ends)):
        ends[d] = 0
    for n in range(start, stop):
        ends[digit(np.uint64(n))] += 1
    total = start
    for d in range(len(ends)):
        ends[d], total = total, total + ends[d]
    for n in range(start, stop):
        at = np.uint64(n)
        value = digit(at)
        to = np.uint64(ends[value])
        ends[value] += 1
        target[0, to], target[1, to], target[2, to] = rows[at], columns[at], cargo[at]


@kernel
def _sort_buckets(
    first: np.ndarray,
    second: np.ndarray,
    edges: np.ndarray,
    key: tuple[np.ndarray, np.ndarray, int],
    passes: int,
    digit_bits: int,
    ends: np.ndarray,
) -> None:
    for bucket in range(len(edges) - 1):
        source, target = first, second
        for step in range(passes):
            start, stop = edges[bucket], edges[bucket + 1]
            _sort_digit(source, target, start, stop, key, step * digit_bits, ends)
            source, target = target, source


def _sort(records: np.ndarray, key: tuple[np.ndarray, np.ndarray, int], bits: int) -> np.ndarray:
    """Bucket by the key's top bits, then radix-sort each bucket. Overwrites `records`."""
    n = records.shape[1]
    top = min(max(n.bit_length() - _BUCKET_BITS, 0), _DIGIT_BITS, bits)
    rest = bits - top
    passes = -(-rest // _DIGIT_BITS)
    digit_bits = -(-rest // max(passes, 1))
    other, edges = np.empty_like(records), np.zeros(2**top + 1, np.int64)
    _sort_digit(records, other, 0, n, key, rest, edges[1:])
    _sort_buckets(other, records, edges, key, passes, digit_bits, np.empty(2**digit_bits, np.int64))
    return records if passes % 2 else other


def sort_by_pair(records: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Records in stable order of (row, column). Overwrites its input."""
    row_bits, column_bits = (max(int(size) - 1, 0).bit_length() for size in shape)
    return _sort(records, (_NO_TABLE, _NO_TABLE, column_bits), row_bits + column_bits)


def sort_by_keys(
    records: np.ndarray, row_keys: np.ndarray, column_keys: np.ndarray, bits: int
) -> np.ndarray:
    """Records in stable order of `row_keys[row] ^ column_keys[column]`. Overwrites its input."""
    return _sort(records, (read_only(row_keys), read_only(column_keys), 0), bits)


def find_keys(
    records: np.ndarray, row_keys: np.ndarray, column_keys: np.ndarray, keys: np.ndarray
) -> np.ndarray:
    """`np.searchsorted` in the result of `sort_by_keys`, without working out every key."""
    n = records.shape[1]
    found = np.zeros(len(keys), np.int64)
    for step in reversed(range(n.bit_length())):
        probe = np.minimum(found + 2**step, n)
        below = row_keys[records[0, probe - 1]] ^ column_keys[records[1, probe - 1]] < keys
        found[below] = probe[below]
    return found
