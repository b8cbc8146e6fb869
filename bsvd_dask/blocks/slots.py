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

from dataclasses import dataclass

import numpy as np

from bsvd_dask.io.ids import Ids
from bsvd_dask.kernels.hashing import Stream, random_bits


def slot_bits(shape: tuple[int, int]) -> int:
    """Return the number of bits in a slot: enough to number the longer side of the matrix."""
    return (max(shape) - 1).bit_length()


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """Return `np.argsort(keys, kind="stable")` as uint32, for keys from 0 to 2**31 - 1."""
    # Sorting (key, position) pairs, each packed into one integer, is several times quicker.
    return np.sort(keys.astype(np.int64) << 32 | np.arange(len(keys))).astype(np.uint32)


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
    slots = np.zeros(1, np.uint32)
    for level in reversed(range(bits)):
        # The hash key packs a node's number and its level.
        nodes = np.arange(len(slots), dtype=np.uint64) << np.uint64(6) | np.uint64(level)
        flips = (random_bits(nodes, seed, Stream.SLOTS + axis) >> np.uint64(63)).astype(np.uint32)
        child_bits = np.stack([flips, flips ^ 1], axis=1) << np.uint32(bits - 1 - level)
        n_children = ((len(counts) - 1) >> level) + 1
        slots = (slots[:, None] | child_bits).ravel()[:n_children]
    by_code = np.empty(len(counts), np.uint32)
    by_code[_stable_order(counts.max() - counts)] = slots
    return by_code


@dataclass(frozen=True)
class SideLayout:
    """The users or the items, sorted by slot.

    A row here is a row of the permuted rating matrix, and a stripe is a range of such rows.
    """

    ids: Ids
    codes: np.ndarray  # (n_rows,): each row's position in `ids`
    slots: np.ndarray  # (n_rows,), ascending
    counts: np.ndarray  # (n_rows,): each row's number of ratings
    boundaries: np.ndarray  # (n_stripes + 1,): the first row of each stripe, and then n_rows

    @classmethod
    def from_counts(
        cls, ids: Ids, counts: np.ndarray, bits: int, n_stripes: int, seed: int, axis: int
    ) -> "SideLayout":
        """Assign slots and sort by them. `counts` has the number of ratings of each of `ids`."""
        slots = assign_slots(counts, bits, seed, axis)
        codes = _stable_order(slots)
        slots = slots[codes]
        boundaries = np.searchsorted(slots, np.arange(n_stripes + 1) * (2**bits // n_stripes))
        return cls(ids, codes, slots, counts[codes], boundaries)

    @property
    def sizes(self) -> list[int]:
        """The number of rows in each stripe."""
        return np.diff(self.boundaries).tolist()

    def cut(self, by_row: np.ndarray) -> list[np.ndarray]:
        """Split an array over all rows into a view for each stripe."""
        return np.split(by_row, self.boundaries[1:-1])

    def in_id_order(self, by_row: np.ndarray) -> np.ndarray:
        """Return an array over all rows, rearranged from the order of slots to that of `ids`."""
        ordered = np.empty_like(by_row)
        ordered[self.codes] = by_row
        return ordered

    def locations(self) -> np.ndarray:
        """Return uint32 (2, n_rows): for each of `ids`, its stripe and its row in that stripe."""
        stripes = np.repeat(np.arange(len(self.sizes)), self.sizes)
        local_rows = np.arange(len(stripes)) - self.boundaries[stripes]
        return np.stack(
            [self.in_id_order(by_row.astype(np.uint32)) for by_row in (stripes, local_rows)]
        )


def waves(n_stripes: int) -> list[list[tuple[int, int]]]:
    """Return the blocks of each wave, as (user stripe, item stripe). They share no stripe."""
    return [[(a, a ^ wave) for a in range(n_stripes)] for wave in range(n_stripes)]
