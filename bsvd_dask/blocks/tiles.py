"""Cache blocking (loop tiling): sorting each block's ratings into the order that kernels visit.

A block is split into 2 x 2 quadrants, of which the two on the diagonal come first. Each quadrant is
split in the same way, down to *tiles* whose users and items fit in the CPU's cache. Inside a tile,
ratings are in order of wave (slots.py). However deep the splits go, each user and item meets its
ratings by ascending wave. The depth therefore changes the speed, and never the model.
"""

from typing import NamedTuple

import numpy as np
import sparse

from bsvd_dask.blocks.grid import Grid, GridLayout
from bsvd_dask.blocks.slots import slot_bits
from bsvd_dask.data.distribution import RatingDistribution
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.kernels.memory import TiledBlock
from bsvd_dask.kernels.sorting import find_keys, sort_by_keys, to_records

_TILE_BITS = 8  # a tile has about 2**7 to 2**8 rows of the shorter side
_MAX_GPU_LEVELS = 10  # a large GPU runs about 2**10 thread blocks at once
_GPU_RATINGS_PER_SUB_BLOCK = 16  # far fewer would not repay the synchronisation


class Tiling(NamedTuple):
    """How each block of a grid is split."""

    bits: int  # the low bits of a slot, which vary within a stripe
    levels: int  # the number of nested 2 x 2 splits from a block down to a tile
    parallel_levels: int  # the first of those, which make the sub-blocks of kernels/threads.py

    @classmethod
    def for_cpu(cls, layout: GridLayout, block_threads: int) -> "Tiling":
        """Choose tiles that fit in the cache, and two sub-blocks in a wave for each thread."""
        stripe_bits = layout.n_stripes.bit_length() - 1
        bits = slot_bits(layout.shape) - stripe_bits
        parallel_levels = 0
        if block_threads > 1:
            parallel_levels = min((block_threads - 1).bit_length() + 1, bits)
        cache_levels = (min(layout.shape) - 1).bit_length() - _TILE_BITS - stripe_bits
        return cls(bits, max(cache_levels, parallel_levels), parallel_levels)

    @classmethod
    def for_gpu(cls, layout: GridLayout) -> "Tiling":
        """Choose as many sub-blocks as the GPU can use, and as there are rows and ratings for."""
        n = layout.n_stripes
        bits = slot_bits(layout.shape) - (n.bit_length() - 1)
        ratings_per_block = layout.n_ratings // n**2
        levels_for_ratings = (ratings_per_block // _GPU_RATINGS_PER_SUB_BLOCK).bit_length() // 2
        levels_for_rows = (min(layout.shape) // n).bit_length()
        levels = min(bits, _MAX_GPU_LEVELS, levels_for_ratings, levels_for_rows)
        return cls(bits, levels, levels)

    def keys(self, slots: np.ndarray, axis: int) -> np.ndarray:
        """Return a uint64 key for each slot of one side. Ratings sort by `user key ^ item key`.

        From the top, that XOR has two bits for each split: the wave's bit, which is 0 on the
        diagonal, and then the user's. The wave's remaining bits follow, and order a tile.
        """
        tile_bits = self.bits - self.levels
        slots = slots.astype(np.uint64)
        keys = slots & np.uint64(2**tile_bits - 1)
        pattern = 0b11 if axis == 0 else 0b10  # where this side's bit goes in a split's two
        for level in range(self.levels):
            bit = slots >> np.uint64(tile_bits + level) & np.uint64(1)
            keys |= bit * np.uint64(pattern << (tile_bits + 2 * level))
        return keys

    def sub_blocks(
        self, records: np.ndarray, user_keys: np.ndarray, item_keys: np.ndarray
    ) -> np.ndarray:
        """Return `TiledBlock.sub_blocks` for records that are sorted by these keys."""
        depth = self.parallel_levels
        # The top 2 * depth bits of a sort key are the position of its sub-block in the order.
        shift = self.bits + self.levels - 2 * depth
        first_keys = np.arange(4**depth + 1, dtype=np.uint64) << shift
        starts = find_keys(records, user_keys, item_keys, first_keys)
        # Those bits for each [wave, user stripe].
        user_stripes = np.arange(2**depth)
        item_stripes = user_stripes[:, None] ^ user_stripes
        top = Tiling(depth, depth, 0)
        positions = top.keys(user_stripes, 0) ^ top.keys(item_stripes, 1)
        return np.stack([starts[positions], starts[positions + 1]], axis=-1)


def standardise(records: np.ndarray, distribution: RatingDistribution) -> None:
    """Replace each rating in `records` by `(rating - centre) / scale`, in place."""
    ratings = records[2].view(np.float32)
    ratings -= np.float32(distribution.centre)
    ratings /= np.float32(distribution.scale)


def _tile(
    block: sparse.COO,
    user_keys: np.ndarray,
    item_keys: np.ndarray,
    tiling: Tiling,
    distribution: RatingDistribution,
    offsets: np.ndarray | None = None,
) -> TiledBlock:
    """Clip a block's outliers, subtract any `offsets`, standardise, and sort into tiles."""
    rows, columns = block.coords.astype(np.int32, copy=False)
    records = to_records([(rows, columns, block.data)])
    ratings = records[2].view(np.float32)
    ratings.clip(*np.array(distribution.clip_bounds, np.float32), out=ratings)
    if offsets is not None:
        ratings -= offsets
    standardise(records, distribution)
    records = sort_by_keys(records, user_keys, item_keys, tiling.bits + tiling.levels)
    return TiledBlock(records, tiling.sub_blocks(records, user_keys, item_keys))


def consume_grid_into_tiles(
    grid: Grid, runner: Runner, tiling: Tiling, offsets: list[Handle] | None = None
) -> list[Handle]:
    """Return a `TiledBlock` for each block. This empties `grid.blocks`, to free each one early.

    `offsets` has an array for each block, which is subtracted from its `data`.
    """
    layout, graph = grid.layout, Graph()
    keys = [
        runner.send(side.cut(tiling.keys(side.slots, axis)))
        for axis, side in enumerate(layout.sides)
    ]
    tasks = layout.each_block(
        graph, _tile, grid.blocks, keys, tiling, layout.distribution, per_block=offsets
    )
    grid.blocks.clear()
    return runner.persist(graph, tasks)
