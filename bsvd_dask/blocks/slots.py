"""Where each user and item stands in the grid.

Every user and item gets a distinct *slot* below 2**bits, and a rating's *wave* is the XOR of its
two slots. Ratings of one wave share no user and no item, so ascending waves are a serial SGD, and
any order that keeps each row's own sequence gives the same bits. With 2**g stripes, a row's
stripe is the top g bits of its slot, and every such grid keeps those sequences.
"""

from dataclasses import dataclass

import numpy as np

from bsvd_dask.io.ids import Ids
from bsvd_dask.kernels.hashing import Stream, random_bits


def slot_bits(shape: tuple[int, int]) -> int:
    """How many bits cover the longer side."""
    return (max(shape) - 1).bit_length()


def assign_slots(counts: np.ndarray, bits: int, seed: int, axis: int) -> np.ndarray:
    """A slot for each row, such that the stripes of every grid get like numbers of ratings.

    Rows are ranked by count, ties by position. Each pair of neighbouring ranks is parted between
    the two halves of the grid by a coin, and so on within each half. An aligned run of 2**g ranks
    thus puts one row in each of the 2**g stripes, and no stripe always draws the busiest.
    """
    slots = np.zeros(1, np.uint32)  # by rank, for the ranks above `level` bits
    for level in reversed(range(bits)):
        nodes = np.arange(len(slots), dtype=np.uint64) << np.uint64(6) | np.uint64(level)
        coins = (random_bits(nodes, seed, Stream.SLOTS + axis) >> np.uint64(63)).astype(np.uint32)
        halves = np.stack([coins, coins ^ 1], axis=1) << np.uint32(bits - 1 - level)
        slots = (slots[:, None] | halves).ravel()[: ((len(counts) - 1) >> level) + 1]
    by_row = np.empty(len(counts), np.uint32)
    by_row[np.argsort(-counts, kind="stable")] = slots
    return by_row


@dataclass(frozen=True)
class SideLayout:
    """The users or the items, numbered in slot order, so that a stripe is a range of rows."""

    ids: Ids
    codes: np.ndarray  # for each row, its position in `ids`
    slots: np.ndarray  # for each row, ascending
    counts: np.ndarray  # for each row, its number of ratings
    edges: np.ndarray  # the first row of each stripe, and the number of rows

    @classmethod
    def deal(
        cls, ids: Ids, counts: np.ndarray, bits: int, n_stripes: int, seed: int, axis: int
    ) -> "SideLayout":
        """Lay a side out from its `counts`, which are in the order of `ids`."""
        slots = assign_slots(counts, bits, seed, axis)
        packed = np.sort(slots.astype(np.int64) << 32 | np.arange(len(slots)))
        codes, slots = packed.astype(np.uint32), (packed >> 32).astype(np.uint32)
        edges = np.searchsorted(slots, np.arange(n_stripes + 1) * (2**bits // n_stripes))
        return cls(ids, codes, slots, counts[codes], edges)

    @property
    def sizes(self) -> list[int]:
        """The number of rows in each stripe."""
        return np.diff(self.edges).tolist()

    def cut(self, by_row: np.ndarray) -> list[np.ndarray]:
        """An array over all rows, as one for each stripe."""
        return np.split(by_row, self.edges[1:-1])

    def in_id_order(self, by_row: np.ndarray) -> np.ndarray:
        """An array over all rows, in the order of `ids`."""
        ordered = np.empty_like(by_row)
        ordered[self.codes] = by_row
        return ordered

    def places(self) -> np.ndarray:
        """For each of `ids`, its stripe and its row within the stripe: uint32 (2, n)."""
        stripes = np.repeat(np.arange(len(self.sizes)), self.sizes)
        within = np.arange(len(stripes)) - self.edges[stripes]
        return np.stack(
            [self.in_id_order(by_row.astype(np.uint32)) for by_row in (stripes, within)]
        )


def waves(n_stripes: int) -> list[list[tuple[int, int]]]:
    """The blocks of each wave, as (user stripe, item stripe)."""
    return [[(a, a ^ wave) for a in range(n_stripes)] for wave in range(n_stripes)]
