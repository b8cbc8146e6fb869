"""Cache blocking (loop tiling): sorting each block's ratings into the order that kernels visit.

A block is split into 2 x 2 quadrants, of which the two on the diagonal come first. Each quadrant is
split in the same way, down to *tiles* whose users and items fit in the CPU's cache. Inside a tile,
ratings are in order of wave (slots.py). However deep the splits go, each user and item meets its
ratings by ascending wave. The depth therefore changes the speed, and never the model.

The set-up's grid has many small blocks, so that every core has some. Training is fastest on few
large ones: a single block on local threads or on one GPU, and about one for each pair of workers on
a cluster. So the small blocks are sorted straight into their places in a large one. By the nesting
of the waves, they are its top levels of sub-blocks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bsvd_dask.blocks.grid import Grid, GridLayout
from bsvd_dask.blocks.slots import Rows, slot_bits, waves
from bsvd_dask.data.distribution import RatingDistribution
from bsvd_dask.engine.allocator import trim_after
from bsvd_dask.engine.graph import Consumable, Graph, Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.kernels.dispatch import divide, sort_by_keys, subtract
from bsvd_dask.kernels.memory import SortKeys, TiledBlock
from bsvd_dask.kernels.threads import in_slices, parallel_map

_TILE_BITS = 7  # a tile has about 2**6 to 2**7 rows of the shorter side
_MAX_GPU_LEVELS = 10  # a large GPU runs about 2**10 warps of the SGD kernel at once
_GPU_RATINGS_PER_SUB_BLOCK = 16  # far fewer would not repay the synchronisation


class Tiling(NamedTuple):
    """How each block of the set-up's grid is split."""

    bits: int  # the low bits of a slot, which vary within a stripe
    levels: int  # the number of nested 2 x 2 splits from a block down to a tile
    parallel_levels: int  # the first of those, which make the sub-blocks of kernels/cpu/waves.py

    @classmethod
    def for_cpu(cls, layout: GridLayout, n_merged: int, threads: int) -> "Tiling":
        """Choose tiles that fit in the cache, and two sub-blocks in a wave for each thread.

        `n_merged` stripes of `layout` become one in training.
        """
        stripe_bits = layout.n_stripes.bit_length() - 1
        bits = slot_bits(layout.shape) - stripe_bits
        wanted = (threads - 1).bit_length() + 1 if threads > 1 else 0
        parallel_levels = min(max(wanted - (n_merged.bit_length() - 1), 0), bits)
        cache_levels = (min(layout.shape) - 1).bit_length() - _TILE_BITS - stripe_bits
        return cls(bits, max(cache_levels, parallel_levels), parallel_levels)

    @classmethod
    def for_gpu(cls, layout: GridLayout, n_merged: int) -> "Tiling":
        """Choose as many sub-blocks as the GPU can use, and as there are rows and ratings for."""
        n = layout.n_stripes
        bits = slot_bits(layout.shape) - (n.bit_length() - 1)
        for_warps = _MAX_GPU_LEVELS - (n_merged.bit_length() - 1)
        for_ratings = (layout.n_ratings // n**2 // _GPU_RATINGS_PER_SUB_BLOCK).bit_length() // 2
        for_rows = (min(layout.shape) // n).bit_length()
        levels = min(bits, for_warps, for_ratings, for_rows)
        return cls(bits, levels, levels)

    def keys(self, slots: np.ndarray, axis: int) -> np.ndarray:
        """Return a uint64 key for each slot of one side. Ratings sort by `user key ^ item key`.

        From the top, that XOR has two bits for each split: the wave's bit, which is 0 on the
        diagonal, and then the user's. The wave's remaining bits follow, and order a tile.
        """
        tile_bits = self.bits - self.levels
        tiles = np.arange(2**self.levels, dtype=np.uint64, like=slots)
        tile_keys = np.zeros_like(tiles)
        pattern = 0b11 if axis == 0 else 0b10  # where this side's bit goes in a split's two
        for level in range(self.levels):
            tile_keys |= (tiles >> level & 1) * np.uint64(pattern << (tile_bits + 2 * level))

        def fill(keys: np.ndarray, slots: np.ndarray) -> None:
            keys[...] = tile_keys[slots >> tile_bits & (len(tiles) - 1)] | slots & (
                2**tile_bits - 1
            )

        keys = np.empty(len(slots), np.uint64, like=slots)
        in_slices(fill, keys, slots)
        return keys

    def sort_keys(self, user_keys: np.ndarray, item_keys: np.ndarray) -> SortKeys:
        """Return a block's order, with a boundary before each sub-block and after the last."""
        # The top 2 * parallel_levels bits of a key are the position of its sub-block in the order.
        bits, depth = self.bits + self.levels, self.parallel_levels
        boundaries = np.arange(4**depth + 1, dtype=np.uint64, like=user_keys) << (bits - 2 * depth)
        return SortKeys(user_keys, item_keys, bits, boundaries)

    def sub_block_order(self, like: np.ndarray) -> np.ndarray:
        """Return the position in the order of each sub-block, by [wave, user stripe]."""
        depth = self.parallel_levels
        stripes, top = np.arange(2**depth, dtype=np.uint32, like=like), Tiling(depth, depth, 0)
        item_stripes = stripes[:, None] ^ stripes
        return (top.keys(stripes, 0) ^ top.keys(stripes, 1)[item_stripes]).astype(np.int64)


def standardise(ratings: np.ndarray, distribution: RatingDistribution) -> None:
    """Replace each float32 rating by `(rating - centre) / scale`, in place."""
    subtract(ratings, np.float32(distribution.centre), out=ratings)
    divide(ratings, np.float32(distribution.scale), out=ratings)


class _Merge(NamedTuple):
    """How some small blocks become one large one."""

    tiling: Tiling
    units: RatingDistribution
    # For the users and the items: where each small stripe starts in the large one, and its end.
    boundaries: tuple[list[int], ...]


def _tile(
    merge: _Merge,
    users: Rows,
    items: Rows,
    blocks: list[np.ndarray | None],
    offsets: Sequence[np.ndarray],
) -> TiledBlock:
    """Sort small `blocks`, given in order of wave, into a large one. This takes them off the list.

    The ratings' outliers are clipped, any `offsets` are subtracted, and they are standardised.
    """
    tiling, units, boundaries = merge
    coordinates = [at for wave in waves(len(boundaries[0]) - 1) for at in wave]
    starts = np.cumsum([0, *(block.shape[1] for block in blocks if block is not None)]).tolist()
    keys = [tiling.keys(rows.slots, axis) for axis, rows in enumerate((users, items))]
    order, like = tiling.sub_block_order(like=users.slots), users.slots
    n_stripes = len(order) * (len(boundaries[0]) - 1)
    records = np.empty((3, starts[-1]), np.uint32, like=like)
    sub_blocks = np.empty((n_stripes, n_stripes, 2), np.int64, like=like)

    def sort(n: int) -> None:
        block, blocks[n] = blocks[n], None
        assert block is not None
        ratings = block[2].view(np.float32).clip(*map(np.float32, units.clip_bounds))
        if offsets:
            subtract(ratings, offsets[n], out=ratings)
        standardise(ratings, units)
        rows = [
            slice(*side[at : at + 2]) for side, at in zip(boundaries, coordinates[n], strict=True)
        ]
        out = records[:, starts[n] : starts[n + 1]]
        sort_keys = tiling.sort_keys(keys[0][rows[0]], keys[1][rows[1]])
        positions = sort_by_keys((block[0], block[1], ratings.view(np.uint32)), sort_keys, out)
        for axis in range(2):
            if rows[axis].start:
                out[axis] += np.uint32(rows[axis].start)
        a, b = coordinates[n]
        own = sub_blocks[(a ^ b) * len(order) :, a * len(order) :][: len(order), : len(order)]
        own[..., 0], own[..., 1] = positions[order] + starts[n], positions[order + 1] + starts[n]
        if a == 0:  # once in each wave, so that the small blocks go as the large one grows
            trim_after(starts[-1])

    parallel_map(sort, range(len(blocks)))
    return TiledBlock(records, sub_blocks)


def consume_grid_into_tiles(
    grid: Grid,
    layout: GridLayout,
    rows: Sequence[Sequence[Handle]],
    runner: Runner,
    tiling: Tiling,
    offsets: list[Handle] | None = None,
) -> list[Handle]:
    """Return a `TiledBlock` for each block of `layout`, which has at most the grid's stripes.

    `rows` has the `Rows` of each side's stripes in `layout`. `offsets` has an array for each of
    the grid's blocks, which is subtracted from its ratings. This empties `grid.blocks`, to free
    each one early.
    """
    graph, n_small = Graph(wide=True), grid.layout.n_stripes
    step, tasks = n_small // layout.n_stripes, []
    for number, at in enumerate(layout.coordinates):
        a, b = (stripe * step for stripe in at)
        small = [(a + i) * n_small + b + j for wave in waves(step) for i, j in wave]
        boundaries = tuple(
            (side.boundaries[first : first + step + 1] - side.boundaries[first]).tolist()
            for side, first in zip(grid.layout.sides, (a, b), strict=True)
        )
        tasks.append(
            graph.add(
                _tile,
                _Merge(tiling, layout.distribution, boundaries),
                rows[0][at[0]],
                rows[1][at[1]],
                Consumable(grid.blocks[n] for n in small),
                Consumable(offsets[n] for n in small) if offsets else (),
                placement=layout.placement(number),
            )
        )
    grid.blocks.clear()
    return runner.persist(graph, tasks)
