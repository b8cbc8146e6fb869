"""Blocks in the form that the kernels read: standardised, and in the order of visits.

A block is split 2 x 2, the diagonal pair first, and so on down to tiles that fit in a cache.
Inside a tile, ratings go by wave. Each row meets its ratings by ascending wave however deep the
splits go, so their depth changes speed and never the model.
"""

from typing import NamedTuple

import numpy as np
import sparse

from bsvd_dask.blocks.grid import Grid, Layout, by_block, local_records
from bsvd_dask.blocks.slots import Side, slot_bits
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.engine.shuffle import Piece, for_each_target, shuffle, to_records
from bsvd_dask.kernels.cpu import Tiled
from bsvd_dask.kernels.sorting import find_keys, sort_by_keys
from bsvd_dask.ratings.collection import Ratings
from bsvd_dask.ratings.ids import Ids
from bsvd_dask.ratings.spread import Spread

_TILE_BITS = 8  # a tile spans from half of 2**_TILE_BITS rows of the shorter side to all of them


class Tiling(NamedTuple):
    """How a block is split."""

    bits: int  # of a slot, below those that choose the stripe
    levels: int  # nested splits down to a tile
    cell_levels: int  # the first splits, whose cells threads may run side by side

    @classmethod
    def choose(cls, layout: Layout, crew: int) -> "Tiling":
        """The tiling for block tasks with `crew` threads each."""
        outer = layout.n_stripes.bit_length() - 1
        bits = slot_bits(layout.shape) - outer
        cell_levels = min((crew - 1).bit_length() + 1, bits) if crew > 1 else 0
        cached = (min(layout.shape) - 1).bit_length() - _TILE_BITS - outer
        return cls(bits, max(cached, cell_levels), cell_levels)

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


def _standardise(records: np.ndarray, spread: Spread) -> None:
    values = records[2].view(np.float32)
    values -= np.float32(spread.centre)
    values /= np.float32(spread.scale)


def _tile(
    block: sparse.COO, row_keys: np.ndarray, column_keys: np.ndarray, tiling: Tiling, spread: Spread
) -> Tiled:
    rows, columns = block.coords.astype(np.int32, copy=False)
    records = to_records([(rows, columns, block.data)])
    values = records[2].view(np.float32)
    values.clip(*np.array(spread.fences, np.float32), out=values)
    _standardise(records, spread)
    records = sort_by_keys(records, row_keys, column_keys, tiling.bits + tiling.levels)
    return Tiled(records, tiling.cells(records, (row_keys, column_keys)))


def tile_grid(grid: Grid, runner: Runner, tiling: Tiling) -> list[Handle]:
    """The training ratings as `Tiled` blocks. Empties the grid's list of blocks."""
    layout, graph = grid.layout, Graph()
    users, items = (
        runner.send(side.cut(tiling.keys(side.slots, axis)))
        for axis, side in enumerate(layout.sides)
    )
    tasks = [
        graph.add(
            _tile, block, users[a], items[b], tiling, layout.spread, home=(a, b)[layout.resident]
        )
        for (a, b), block in zip(layout.coordinates, grid.blocks, strict=True)
    ]
    grid.blocks.clear()
    return runner.persist(graph, tasks)


def _held_out_places(side: Side, ids: Ids) -> np.ndarray:
    """Like `Side.places`, for other ids. The unknown get the row of zeros that ends a stripe."""
    found = side.ids.locate(ids.values)
    stripes = np.arange(len(ids)) % len(side.sizes)
    spare = np.stack([stripes, np.array(side.sizes)[stripes]]).astype(np.uint32)
    return np.where(found >= 0, side.places()[:, found], spare)


def _held_out_block(places: list[np.ndarray], spread: Spread, *pieces: Piece) -> Tiled:
    records = local_records(places, *pieces)
    _standardise(records, spread)
    return Tiled(records, np.array([[[0, records.shape[1]]]]))


def tile_held_out(ratings: Ratings, layout: Layout, runner: Runner) -> tuple[list[Handle], int]:
    """Validation ratings on the training grid, in no order, and their number."""
    table, n = ratings.table(runner), layout.n_stripes
    (places,) = runner.send([list(map(_held_out_places, layout.sides, table.ids))])
    targets = shuffle(runner, table.parts, n * n, by_block, places, n, columns=3)

    def add(graph: Graph, number: int, pieces: list[Handle]) -> Handle:
        return graph.add(_held_out_block, places, layout.spread, *pieces, home=layout.home(number))

    return for_each_target(runner, targets, add), len(table)
