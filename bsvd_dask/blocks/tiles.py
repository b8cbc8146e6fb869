"""Cache blocking (loop tiling): sorting each block's ratings into the order that kernels visit.

A block is split into 2 x 2 quadrants, of which the two on the diagonal come first. Each quadrant is
split in the same way, down to *tiles* whose users and items fit in the CPU's cache. Inside a tile,
ratings are in order of wave (slots.py). However deep the splits go, each user and item meets its
ratings by ascending wave. The depth therefore changes the speed, and never the model.

A GPU runs one block at a time, and each takes as long as its busiest row. It is therefore fastest
on few large blocks, which it sorts itself. They are merged from the grid's many small ones, which
keep all of the CPU's cores busy until then.
"""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from bsvd_dask.blocks.grid import Grid, GridLayout
from bsvd_dask.blocks.slots import slot_bits
from bsvd_dask.data.distribution import RatingDistribution
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner, power_of_two
from bsvd_dask.kernels.cpu.sorting import Records
from bsvd_dask.kernels.devices import GPU_SORT_BYTES, MAX_GPU_STRIPES, device
from bsvd_dask.kernels.memory import LANES, RowLayout, SortKeys, TiledBlock

_TILE_BITS = 7  # a tile has about 2**6 to 2**7 rows of the shorter side
_MAX_GPU_LEVELS = MAX_GPU_STRIPES.bit_length() - 1
_MAX_GPU_BLOCK = 2**28  # ratings, so that Ctrl-C is prompt and no kernel runs for seconds
_GPU_RATINGS_PER_SUB_BLOCK = 16  # far fewer would not repay the synchronisation


class Tiling(NamedTuple):
    """How each block of a grid is split."""

    bits: int  # the low bits of a slot, which vary within a stripe
    levels: int  # the number of nested 2 x 2 splits from a block down to a tile
    parallel_levels: int  # the first of those, which make the sub-blocks of kernels/cpu/threads.py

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

    def sort_keys(self, user_keys: np.ndarray, item_keys: np.ndarray) -> SortKeys:
        """Return a block's order, with a boundary before each sub-block and after the last."""
        # The top 2 * parallel_levels bits of a key are the position of its sub-block in the order.
        bits, depth = self.bits + self.levels, self.parallel_levels
        boundaries = np.arange(4**depth + 1, dtype=np.uint64) << (bits - 2 * depth)
        return SortKeys(user_keys, item_keys, bits, boundaries)

    def sub_blocks(self, starts: np.ndarray) -> np.ndarray:
        """Return `TiledBlock.sub_blocks`, given the positions of the boundaries of `sort_keys`."""
        depth = self.parallel_levels
        stripes, top = np.arange(2**depth), Tiling(depth, depth, 0)
        item_stripes = stripes[:, None] ^ stripes  # for each [wave, user stripe]
        positions = top.keys(stripes, 0) ^ top.keys(stripes, 1)[item_stripes]
        return np.stack([starts[positions], starts[positions + 1]], axis=-1)


def merged_for_gpus(layout: GridLayout, row_layout: RowLayout, memories: list[int]) -> GridLayout:
    """Return `layout` with as few stripes as give each GPU one, and as fit in its memory.

    `memories` has each GPU's size in bytes. The result never has more stripes than `layout`.
    """
    row_bytes = [4 * (row_layout.floats(axis) + LANES) for axis in range(2)]
    model_bytes = layout.shape[0] * row_bytes[0] + layout.shape[1] * row_bytes[1]

    def fits(n_stripes: int) -> bool:
        block_size = layout.n_ratings / n_stripes**2
        # A task may hold a copy of its stripes, and validation keeps the best ones.
        needed = max(block_size * GPU_SORT_BYTES, 3 * model_bytes / n_stripes)
        return block_size <= _MAX_GPU_BLOCK and needed <= min(memories) / 2

    n_stripes = power_of_two(len(memories))
    while n_stripes < layout.n_stripes and not fits(n_stripes):
        n_stripes *= 2
    step = max(layout.n_stripes // n_stripes, 1)
    users, items = (replace(side, boundaries=side.boundaries[::step]) for side in layout.sides)
    return replace(layout, sides=(users, items))


def standardise(ratings: np.ndarray, distribution: RatingDistribution) -> None:
    """Replace each float32 rating by `(rating - centre) / scale`, in place."""
    ratings -= np.float32(distribution.centre)
    ratings /= np.float32(distribution.scale)


def _standardised_records(
    block: np.ndarray,
    first_rows: tuple[int, int],
    distribution: RatingDistribution,
    offsets: np.ndarray | None = None,
) -> Records:
    """Clip a block's outliers, subtract any `offsets`, and standardise.

    The users' and the items' rows are numbered from `first_rows`.
    """
    ratings = block[2].view(np.float32).clip(*np.array(distribution.clip_bounds, np.float32))
    if offsets is not None:
        ratings -= offsets
    standardise(ratings, distribution)
    users, items = (
        rows + np.uint32(first) if first else rows
        for rows, first in zip(block[:2], first_rows, strict=True)
    )
    return users, items, ratings.view(np.uint32)


def _sort_into_tiles(
    user_keys: np.ndarray,
    item_keys: np.ndarray,
    tiling: Tiling,
    device_name: str,
    *pieces: Records,
) -> TiledBlock:
    kernels = device(device_name)
    records, starts = kernels.sort_records(pieces, tiling.sort_keys(user_keys, item_keys))
    return kernels.cache_block(TiledBlock(records, tiling.sub_blocks(starts)))


def _tile(
    block: np.ndarray,
    user_keys: np.ndarray,
    item_keys: np.ndarray,
    tiling: Tiling,
    device_name: str,
    distribution: RatingDistribution,
    offsets: np.ndarray | None = None,
) -> TiledBlock:
    records = _standardised_records(block, (0, 0), distribution, offsets)
    return _sort_into_tiles(user_keys, item_keys, tiling, device_name, records)


def _add_pieces(
    graph: Graph, grid: Grid, layout: GridLayout, number: int, offsets: list[Handle] | None
) -> list[Handle]:
    """Add a task for each of the grid's blocks that merge into the block `number` of `layout`."""
    n_small, (users, items) = grid.layout.n_stripes, grid.layout.sides
    step = n_small // layout.n_stripes
    first_a, first_b = (stripe * step for stripe in divmod(number, layout.n_stripes))
    pieces = []
    for a, b in product(range(first_a, first_a + step), range(first_b, first_b + step)):
        small = a * n_small + b
        first_rows = (
            users.boundaries[a] - users.boundaries[first_a],
            items.boundaries[b] - items.boundaries[first_b],
        )
        arguments = [grid.blocks[small], first_rows, layout.distribution]
        if offsets is not None:
            arguments.append(offsets[small])
        placement = layout.placement(number)
        pieces.append(graph.add(_standardised_records, *arguments, placement=placement))
    return pieces


def consume_grid_into_tiles(
    grid: Grid,
    runner: Runner,
    tiling: Tiling,
    offsets: list[Handle] | None = None,
    layout: GridLayout | None = None,
    device_name: str = "cpu",
) -> list[Handle]:
    """Return a `TiledBlock` for each block. This empties `grid.blocks`, to free each one early.

    `offsets` has an array for each of the grid's blocks, which is subtracted from its ratings.
    `layout` is that of the result, if it has other units or fewer stripes than the grid. The blocks
    are sorted on the device `device_name`, and stay there if they fit.
    """
    layout, graph = layout or grid.layout, Graph()
    keys = [
        runner.send(side.cut(tiling.keys(side.slots, axis)))
        for axis, side in enumerate(layout.sides)
    ]
    if layout.n_stripes == grid.layout.n_stripes:
        settings = tiling, device_name, layout.distribution
        tasks = layout.each_block(graph, _tile, grid.blocks, keys, *settings, per_block=offsets)
    else:
        tasks = []
        for number, (a, b) in enumerate(layout.coordinates):
            pieces = _add_pieces(graph, grid, layout, number, offsets)
            arguments = keys[0][a], keys[1][b], tiling, device_name, *pieces
            placement = layout.placement(number)
            tasks.append(graph.add(_sort_into_tiles, *arguments, placement=placement))
    grid.blocks.clear()
    return runner.persist(graph, tasks)
