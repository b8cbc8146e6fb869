"""Bloom filters (Bloom 1970) with one hash function, which narrow a search for repeated pairs."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from bsvd_dask.kernels.cpu.jit import kernel, read_only
from bsvd_dask.kernels.cpu.sorting import take
from bsvd_dask.kernels.memory import total_length

Pairs: TypeAlias = tuple[np.ndarray, ...]  # uint32 users and items

_BITS_PER_PAIR = 16  # or up to twice as many. At most one pair in 16 is then a false positive


@kernel
def _find(
    users: np.ndarray,
    items: np.ndarray,
    words: np.ndarray,
    shift: np.uint64,
    insert: bool,
    out: np.ndarray,
) -> int:
    count = 0
    for n in range(len(users)):
        key = (np.uint64(users[n]) << np.uint64(32) | items[n]) * np.uint64(0x9E3779B97F4A7C15)
        bit = (key ^ key >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9) >> shift
        word, mask = bit >> np.uint64(5), np.uint32(1) << np.uint32(bit & np.uint64(31))
        if words[word] & mask:
            out[np.uint64(count)] = n
            count += 1
        if insert:
            words[word] |= mask
    return count


class _Filter:
    """A set of pairs that may also claim to hold a few others."""

    def __init__(self, n_pairs: int) -> None:
        self._hash_bits = max((_BITS_PER_PAIR * n_pairs).bit_length(), 5)
        self._words = np.zeros(2 ** (self._hash_bits - 5), np.uint32)

    def find(self, pairs: Pairs, *, insert: bool) -> Pairs:
        """Return the `pairs` that the filter holds. With `insert`, add each after its look-up."""
        rows, shift = np.empty(len(pairs[0]), np.uint32), np.uint64(64 - self._hash_bits)
        count = _find(*map(read_only, pairs), self._words, shift, insert, rows)
        return tuple(take(codes, rows[:count]) for codes in pairs)


def possibly_repeated(pieces: Sequence[Pairs]) -> list[Pairs]:
    """Return a small subset of each piece. Together they have all rows of each repeated pair."""
    seen = _Filter(total_length(pieces))
    seen_before = [seen.find(piece, insert=True) for piece in pieces]
    suspects = _Filter(2 * total_length(seen_before))
    for piece in seen_before:
        suspects.find(piece, insert=True)
    return [suspects.find(piece, insert=False) for piece in pieces]
