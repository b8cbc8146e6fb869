"""Kernels on the order of each user's events.

The entries of one row that share a time form a *basket*. A missing time is the earliest of all.
"""

from typing import NamedTuple

import numpy as np

from bsvd_dask.kernels.cpu.gram import HISTOGRAM_BINS, Sparse, pack_largest, read_only_sparse
from bsvd_dask.kernels.cpu.jit import kernel, read_only


@kernel
def _latest_baskets(
    indptr: np.ndarray,
    times: np.ndarray,
    counted: np.ndarray,
    depth: int,
    ranks: np.ndarray,
    sizes: np.ndarray,
) -> None:
    latest, counts = np.empty(depth + 1), np.empty(depth + 1, np.float32)
    for row in range(len(indptr) - 1):
        found, first, stop = 0, np.uint64(indptr[row]), np.uint64(indptr[row + 1])
        for n in range(first, stop):  # an insertion sort of the latest distinct times
            time = -np.inf if np.isnan(times[n]) else times[n]
            if not counted[n] or (found == depth and time < latest[depth - 1]):
                continue
            at = 0
            for earlier in range(found):
                at += latest[earlier] > time
            if at == found or latest[at] != time:
                for moved in range(found, at, -1):
                    latest[moved], counts[moved] = latest[moved - 1], counts[moved - 1]
                latest[at], counts[at], found = time, 0, min(found + 1, depth)
            counts[at] += 1
        for n in range(first, stop):
            time = -np.inf if np.isnan(times[n]) else times[n]
            ranks[n], sizes[n] = depth, 1
            if counted[n] and time >= latest[found - 1]:
                at = 0
                for earlier in range(found):
                    at += latest[earlier] > time
                ranks[n], sizes[n] = at, counts[at]


def latest_baskets(
    indptr: np.ndarray, times: np.ndarray, counted: np.ndarray, depth: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each entry, how many baskets of its row are later, and its own basket's size.

    Only entries that the mask `counted` marks are in baskets. The others, and those before a row's
    last `depth` baskets, get the rank `depth` and the size 1. `depth` is at most 255.
    """
    ranks, sizes = np.empty(len(times), np.uint8), np.empty(len(times), np.float32)
    _latest_baskets(*map(read_only, (indptr, times, counted)), depth, ranks, sizes)
    return ranks, sizes


class Sequences(NamedTuple):
    """Users' events end to end, each user's in order. An item occurs once for a user."""

    items: np.ndarray  # uint32
    weights: np.ndarray  # float32, positive
    baskets: np.ndarray  # int64, ascending. The numbers of two users lie further apart than any gap


@kernel
def _largest_transitions(
    occurrences: Sparse,
    sequences: Sequences,
    gap_weights: np.ndarray,
    reach: int,
    scales: np.ndarray,
    best: np.ndarray,
) -> None:
    indptr, starts, own_weights = occurrences
    items, weights, baskets = sequences
    sums, first_terms = np.zeros(len(scales), np.float32), np.empty(len(scales) + 1, np.float32)
    touched, bits = np.empty(len(scales) + 1, np.uint32), np.empty(len(scales) + 1, np.uint32)
    sum_bits, histogram = sums.view(np.uint32), np.zeros(HISTOGRAM_BINS, np.int32)
    for row in range(len(best)):
        count = 0
        for at in range(indptr[row], indptr[row + 1]):
            start = np.int64(starts[at])
            basket = baskets[np.uint64(start - 1)]
            stop = min(int(start) + reach, len(items))
            for n in range(np.uint64(start), np.uint64(stop)):
                gap = np.uint64(baskets[n] - basket)
                if gap >= len(gap_weights):
                    break
                item, term = items[n], own_weights[at] * weights[n] * gap_weights[gap]
                touched[np.uint64(count)], first_terms[np.uint64(count)] = item, term
                count += (sums[item] == 0) & (term > 0)
                sums[item] += term
        for n in range(np.uint64(count)):
            item = touched[n]
            is_single = sums[item] == first_terms[n]
            sums[item] *= scales[item]
            bits[n], sums[item] = sum_bits[item] & 0xFFFFFFFE | is_single, 0
        pack_largest(touched[:count], bits[:count], histogram, best[row])


def largest_transitions(
    occurrences: Sparse,
    sequences: Sequences,
    gap_weights: np.ndarray,
    reach: int,
    scales: np.ndarray,
    k: int,
) -> np.ndarray:
    """Return the `k` items that most often follow each of some items.

    Row n of `occurrences` has an entry for each event of an item: the position in `sequences` that
    follows its basket, and its weight. Up to `reach` events from there on count, each by the
    product of both weights, `gap_weights[difference of baskets]` and `scales[its item]`.

    The result is packed as `gram.keep_largest_cooccurrences` describes.
    """
    best = np.empty((len(occurrences[0]) - 1, k), np.uint64)
    inputs = Sequences(*map(read_only, sequences)), read_only(gap_weights), reach, read_only(scales)
    _largest_transitions(read_only_sparse(occurrences), *inputs, best)
    return best
