"""The strata of DSGD (Gemulla and others 2011), chosen so that the grid does not change the model.

Every user has a distinct *slot*, an integer below 2**bits, and so does every item. A rating's
*wave* is the XOR of its user's and its item's slots. The ratings of one wave share no user and no
item, so their SGD updates commute. The reference order of an epoch is by ascending wave. Any other
order gives bitwise identical factors, if each user and item meets its own ratings in that order.

A grid has 2**g *stripes* on each side. A row's stripe is the top g bits of its slot. The block of
user stripe a and item stripe b then holds the ratings whose waves begin with the bits `a ^ b`, and
that is the block's wave (a stratum, in the paper). Running the blocks by ascending wave thus keeps
each row's order, for every g.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bsvd_dask.io.ids import Ids
from bsvd_dask.kernels.dispatch import take
from bsvd_dask.kernels.hashing import Stream, random_bits


def slot_bits(shape: tuple[int, int]) -> int:
    """Return the number of bits in a slot: enough to number the longer side of the matrix."""
    return (max(shape) - 1).bit_length()


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """Return `np.argsort(keys, kind="stable")` as uint32, for keys from 0 to 2**31 - 1."""
    # Sorting (key, position) pairs, each packed into one integer, is several times quicker.
    packed = keys.astype(np.int64) << 32 | np.arange(len(keys), like=keys)
    packed.sort()
    return packed.astype(np.uint32)


def assign_slots(counts: np.ndarray, bits: int, seed: int, axis: int) -> np.ndarray:
    """Return a uint32 slot for each code, so that all stripes get similar numbers of ratings.

    `counts` has each code's number of ratings. Codes are ranked by it, with ties in code order. The
    slot is the rank with its bits reversed and randomly flipped (Owen scrambling). So ranks 0 and 1
    go to different halves of the grid, ranks 0 to 3 to different quarters, and in general each
    aligned run of 2**g ranks puts one row in each of 2**g stripes. The flips keep any one stripe
    from always getting the busiest row of a run.
    """
    # This descends a binary tree over the ranks. After each level, `slots[n]` has the bits that are
    # settled for all ranks with `rank >> level == n`.
    slots = np.zeros(1, np.uint32, like=counts)
    for level in reversed(range(bits)):
        # The hash key packs a node's number and its level.
        nodes = np.arange(len(slots), dtype=np.uint64, like=counts) << np.uint64(6) | np.uint64(
            level
        )
        flips = (random_bits(nodes, seed, Stream.SLOTS + axis) >> np.uint64(63)).astype(np.uint32)
        child_bits = np.stack([flips, flips ^ 1], axis=1) << np.uint32(bits - 1 - level)
        n_children = ((len(counts) - 1) >> level) + 1
        slots = (slots[:, None] | child_bits).ravel()[:n_children]
    by_code = np.empty(len(counts), np.uint32, like=counts)
    by_code[_stable_order(counts.max() - counts)] = slots
    return by_code


class Rows(NamedTuple):
    """Some users or items, sorted by slot. Each array has an element for each of them.

    A row here is a row of the permuted rating matrix, and a stripe is a range of such rows.
    """

    codes: np.ndarray  # uint32: positions among the side's ids
    slots: np.ndarray  # uint32, ascending
    counts: np.ndarray  # numbers of ratings

    @classmethod
    def from_counts(cls, counts: np.ndarray, bits: int, seed: int, axis: int) -> "Rows":
        """Assign a whole side's slots and sort by them. `counts` is in the order of codes."""
        slots = assign_slots(counts, bits, seed, axis)
        codes = _stable_order(slots)
        return cls(codes, take(slots, codes), counts[codes])


def locations(rows: Rows, boundaries: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Return two uint32 for each code of a whole side: its stripe, and its row in that stripe."""
    stripe_bits = (len(boundaries) - 1).bit_length() - 1
    by_code = np.empty_like(rows.codes)
    by_code[rows.codes] = np.arange(len(by_code), dtype=np.uint32, like=by_code)
    stripes = take(rows.slots, by_code) >> np.uint32(bits - stripe_bits)
    return stripes, by_code - take(boundaries.astype(np.uint32), stripes)


@dataclass(frozen=True)
class SideLayout:
    """The users or the items, sorted by slot and cut into stripes."""

    ids: Ids
    codes: np.ndarray  # these three are the fields of `Rows`
    slots: np.ndarray
    counts: np.ndarray
    boundaries: np.ndarray  # (n_stripes + 1,): the first row of each stripe, and then n_rows

    def with_stripes(self, n_stripes: int, bits: int) -> "SideLayout":
        """Return this side in `n_stripes` stripes. A slot has so many `bits`."""
        first_slots = (np.arange(n_stripes + 1) * (2**bits // n_stripes)).astype(np.uint32)
        return replace(self, boundaries=np.searchsorted(self.slots, first_slots))

    @property
    def rows(self) -> Rows:
        """All rows."""
        return Rows(self.codes, self.slots, self.counts)

    @property
    def stripes(self) -> list[Rows]:
        """The rows of each stripe."""
        return list(map(Rows, *map(self.cut, self.rows)))

    @property
    def sizes(self) -> list[int]:
        """The number of rows in each stripe."""
        return np.diff(self.boundaries).tolist()

    def cut(self, by_row: np.ndarray) -> list[np.ndarray]:
        """Split an array over all rows into a view for each stripe."""
        return np.split(by_row, self.boundaries[1:-1])


def waves(n_stripes: int) -> list[list[tuple[int, int]]]:
    """Return the blocks of each wave, as (user stripe, item stripe). They share no stripe."""
    return [[(a, a ^ wave) for a in range(n_stripes)] for wave in range(n_stripes)]
