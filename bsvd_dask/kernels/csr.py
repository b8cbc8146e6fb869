"""Lists of uneven length, end to end in one array, with `indptr` where each starts."""

import numpy as np

from bsvd_dask.kernels.jit import kernel, read_only


def indptr_from_counts(counts: np.ndarray) -> np.ndarray:
    """Where lists of these lengths start, and where the last stops."""
    indptr = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=indptr[1:])
    return indptr


def _words(column: np.ndarray) -> np.ndarray:
    return column.reshape(-1).view(np.uint32)


@kernel
def _copy(
    source: np.ndarray, starts: np.ndarray, out: np.ndarray, places: np.ndarray, counts: np.ndarray
) -> None:
    for n in range(len(counts)):
        start, place = np.uint64(starts[n]), np.uint64(places[n])
        for word in range(np.uint64(counts[n])):
            out[place + word] = source[start + word]


def copy_segments(
    source: np.ndarray, starts: np.ndarray, out: np.ndarray, places: np.ndarray, counts: np.ndarray
) -> None:
    """Copy `counts[n]` entries from `source[starts[n]:]` to `out[places[n]:]`, for each n."""
    size = out[:1].nbytes // 4
    _copy(read_only(_words(source)), starts * size, _words(out), places * size, counts * size)


@kernel
def bisect_left(keys: np.ndarray, start: int, stop: int, key: int) -> int:
    """The first place in the ascending `keys[start:stop]` whose key is at least `key`."""
    while start < stop:
        middle = (start + stop) >> 1
        below = keys[np.uint64(middle)] < key  # no branch: it would be guessed wrong half the time
        start, stop = start + below * (middle + 1 - start), middle + below * (stop - middle)
    return start


@kernel
def _find(
    indptr: np.ndarray,
    keys: np.ndarray,
    rows: np.ndarray,
    wanted: np.ndarray,
    places: np.ndarray,
    found: np.ndarray,
) -> None:
    for n in range(len(rows)):
        stop = indptr[rows[n] + 1]
        places[n] = bisect_left(keys, indptr[rows[n]], stop, wanted[n])
        found[n] = places[n] < stop and keys[places[n]] == wanted[n]


def find_entries(
    indptr: np.ndarray, keys: np.ndarray, rows: np.ndarray, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where each of `wanted` belongs in the ascending list of its row, and whether it is there."""
    places, found = np.empty(len(rows), np.int64), np.empty(len(rows), bool)
    queries = (read_only(column.astype(np.int64, copy=False)) for column in (rows, wanted))
    _find(read_only(indptr), read_only(keys), *queries, places, found)
    return places, found


@kernel
def _turn(
    indptr: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    first: int,
    cursors: np.ndarray,
    out_keys: np.ndarray,
    out_values: np.ndarray,
) -> None:
    for row in range(len(indptr) - 1):
        for n in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            place = np.uint64(cursors[keys[n]])
            cursors[keys[n]] += 1
            out_keys[place], out_values[place] = first + row, values[n]


def transpose(
    indptr: np.ndarray, keys: np.ndarray, values: np.ndarray, first: int, new_edges: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The keys and values of lists by key, whose keys are the rows, counted from `first`."""
    out = np.empty_like(keys), np.empty_like(values)
    _turn(read_only(indptr), read_only(keys), read_only(values), first, new_edges.copy(), *out)
    return out


@kernel
def _sum(
    indptr: np.ndarray, keys: np.ndarray, values: np.ndarray, less: np.ndarray, sums: np.ndarray
) -> None:
    for row in range(len(sums)):
        total = 0.0
        for n in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            total += values[n] - less[keys[n]]
        sums[row] = total


def residual_row_sums(
    indptr: np.ndarray, keys: np.ndarray, values: np.ndarray, less: np.ndarray
) -> np.ndarray:
    """For each list, the sum of `value - less[key]`."""
    sums = np.empty(len(indptr) - 1)
    _sum(*map(read_only, (indptr, keys, values, less)), sums)
    return sums
