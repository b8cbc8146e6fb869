"""Blocks in the form that the kernels read: standardised, and in the order of visits.

A block is split 2 x 2, the diagonal pair first, and so on down to tiles that fit in a cache.
Inside a tile, ratings go by wave. Each row meets its ratings by ascending wave however deep the
splits go, so their depth changes speed and never the model.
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

_TILE_BITS = 8  # a tile spans from half of 2**_TILE_BITS rows of the shorter side to all of them
_MOST_GPU_LEVELS = 10  # about as many groups of lanes as a large GPU runs at once
_RATINGS_PER_CELL = 16


class Tiling(NamedTuple):
    """How a block is split."""

    bits: int  # of a slot, below those that choose the stripe
    levels: int  # nested splits down to a tile
    cell_levels: int  # the first splits, whose cells threads may run side by side

    @classmethod
    def for_cpu(cls, layout: GridLayout, block_threads: int) -> "Tiling":
        """The tiling for block tasks with `block_threads` threads each."""
        outer = layout.n_stripes.bit_length() - 1
        bits = slot_bits(layout.shape) - outer
        cell_levels = min((block_threads - 1).bit_length() + 1, bits) if block_threads > 1 else 0
        cached = (min(layout.shape) - 1).bit_length() - _TILE_BITS - outer
        return cls(bits, max(cached, cell_levels), cell_levels)

    @classmethod
    def for_gpu(cls, layout: GridLayout) -> "Tiling":
        """As many cells as the shorter side has rows for, if each still repays a hand-over."""
        n = layout.n_stripes
        bits = slot_bits(layout.shape) - (n.bit_length() - 1)
        filled = (layout.n_ratings // n**2 // _RATINGS_PER_CELL).bit_length() // 2
        levels = min(bits, _MOST_GPU_LEVELS, filled, (min(layout.shape) // n).bit_length())
        return cls(bits, levels, levels)

    def keys(self, slots: np.ndarray, axis: int) -> np.ndarray:
        """Per row, such that a rating's place in the order is the XOR of its two keys.

        Each split gives two bits: the wave's, then the user's. The rest of the wave follows.
        """
        rest = self.bits - self.levels
        slots = slots.astype(np.uint64)
        keys = slots & np.uint64(2**rest - 1)
        for level in range(self.levels):
            bit = slots >> np.uint64(rest + level) & np.uint64(1)
            keys |= bit * np.uint64((3, 2)[axis] << rest + 2 * level)
        return keys

    def cells(self, records: np.ndarray, keys: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        """Where the cell of each wave and user stripe starts and stops in sorted `records`."""
        depth = self.cell_levels
        coarse, stripes = Tiling(depth, depth, 0), np.arange(2**depth)
        numbers = coarse.keys(stripes, 0) ^ coarse.keys(stripes[:, None] ^ stripes, 1)
        bounds = np.arange(4**depth + 1, dtype=np.uint64) << self.bits + self.levels - 2 * depth
        edges = find_keys(records, *keys, bounds)
        return np.stack([edges[numbers], edges[numbers + 1]], axis=-1)


def standardise(records: np.ndarray, distribution: RatingDistribution) -> None:
    """Put the ratings in training's units, in place."""
    values = records[2].view(np.float32)
    values -= np.float32(distribution.centre)
    values /= np.float32(distribution.scale)


def _tile(
    block: sparse.COO,
    row_keys: np.ndarray,
    column_keys: np.ndarray,
    tiling: Tiling,
    distribution: RatingDistribution,
    less: np.ndarray | None = None,
) -> TiledBlock:
    rows, columns = block.coords.astype(np.int32, copy=False)
    records = to_records([(rows, columns, block.data)])
    values = records[2].view(np.float32)
    values.clip(*np.array(distribution.clip_bounds, np.float32), out=values)
    if less is not None:
        values -= less
    standardise(records, distribution)
    records = sort_by_keys(records, row_keys, column_keys, tiling.bits + tiling.levels)
    return TiledBlock(records, tiling.cells(records, (row_keys, column_keys)))


def consume_grid_into_tiles(
    grid: Grid, runner: Runner, tiling: Tiling, less: list[Handle] | None = None
) -> list[Handle]:
    """The training ratings as `TiledBlock` blocks. Empties the grid's list of blocks.

    `less` has, for each block, what to take from its ratings.
    """
    layout, graph = grid.layout, Graph()
    keys = [runner.send(s.cut(tiling.keys(s.slots, axis))) for axis, s in enumerate(layout.sides)]
    tasks = layout.each_block(
        graph, _tile, grid.blocks, keys, tiling, layout.distribution, beside=less
    )
    grid.blocks.clear()
    return runner.persist(graph, tasks)
