"""The probe: a small sample of the training ratings that the first epochs skip.

Like the Netflix Prize's probe set, it shows how well the factors predict ratings that they have not
seen. It consists of the last waves, whose top m bits are all 1. So it is a seeded sample of about
one rating in 2^m that is the same on every grid. It also comes last in every row's sequence of
updates. It can therefore be moved to the end of each sub-block without changing any result, and be
skipped without a copy of the ratings.
"""

from dataclasses import replace
from functools import partial
from operator import getitem

import numpy as np

from bsvd_dask.blocks.grid import GridLayout
from bsvd_dask.blocks.slots import Rows, slot_bits
from bsvd_dask.blocks.sweep import Sweeper
from bsvd_dask.engine.graph import Handle
from bsvd_dask.kernels.dispatch import move_probe_last
from bsvd_dask.kernels.memory import TiledBlock
from bsvd_dask.kernels.threads import parallel_copy

# The probe aims at this share of the ratings, but at no fewer and no more than these numbers.
_SHARE, _MIN_SIZE, _MAX_SIZE = 64, 2000, 32_000
_MIN_BITS = 3  # it never takes more than an eighth


def probe_bits(layout: GridLayout) -> int | None:
    """Return m, such that the probe is one rating in 2^m. None if there are too few waves."""
    size = min(max(layout.n_ratings // _SHARE, _MIN_SIZE), _MAX_SIZE)
    wanted = max((layout.n_ratings // size).bit_length() - 1, _MIN_BITS)
    available = slot_bits(layout.shape)
    return min(wanted, available) if available >= _MIN_BITS else None


def without_probe(block: TiledBlock) -> TiledBlock:
    """Return a view of `block` whose sub-blocks leave out the probe."""
    if block.sub_blocks_without_probe is None:
        return block
    return TiledBlock(block.records, block.sub_blocks_without_probe)


def only_probe(block: TiledBlock) -> TiledBlock | None:
    """Return a view of `block` whose sub-blocks hold only the probe. None if it has no probe."""
    if block.probe_sub_blocks is None:
        return None
    return TiledBlock(block.records, block.probe_sub_blocks)


def _set_apart(
    block: TiledBlock, users: Rows, items: Rows, shift: int, bits: int, free_bits: int, copy: bool
) -> tuple[TiledBlock, int]:
    """Return a block with its probe marked, and the number of ratings in that.

    The probe's `bits` are those of a slot from `shift` on. The last `free_bits` of them vary within
    this block.
    """
    # A row's group is the top bits of its slot, inverted for items. Equal groups XOR to all 1s.
    groups = users.slots >> shift, (items.slots >> shift) ^ (2**bits - 1)
    records = parallel_copy(block.records) if copy else block.records
    last_waves = slice(-max(len(block.sub_blocks) >> free_bits, 1), None)
    starts, stops = block.sub_blocks[..., 0], block.sub_blocks[..., 1]
    probe_starts = stops.copy()
    found = move_probe_last(records, block.sub_blocks[last_waves].reshape(-1, 2), *groups)
    probe_starts[last_waves] = found.reshape(-1, len(starts))
    marked = TiledBlock(
        records,
        block.sub_blocks,
        sub_blocks_without_probe=np.stack([starts, probe_starts], axis=-1),
        probe_sub_blocks=np.stack([probe_starts, stops], axis=-1),
    )
    return marked, int((stops - probe_starts).sum())


def set_probe_apart(blocks: Sweeper) -> Sweeper:
    """Return the blocks with their probe marked. On local threads they are reordered in place."""
    layout, runner, bits = blocks.layout, blocks.runner, probe_bits(blocks.layout)
    if bits is None:
        return blocks
    n, graph = layout.n_stripes, blocks.graph()
    free_bits = max(bits - (n.bit_length() - 1), 0)
    settings = slot_bits(layout.shape) - bits, bits, free_bits, runner.remote
    numbers = []
    tasks: list[Handle] = []
    for number, (a, b) in enumerate(layout.coordinates):
        if a ^ b >= n - max(n >> bits, 1):
            add = partial(graph.add, placement=layout.placement(number))
            both = add(
                _set_apart, blocks.blocks[number], blocks.rows[0][a], blocks.rows[1][b], *settings
            )
            numbers.append(number)
            tasks += add(getitem, both, 0), add(getitem, both, 1)
    results = runner.persist(graph, tasks)
    marked = dict(zip(numbers, results[::2], strict=True))
    all_blocks = [marked.get(number, block) for number, block in enumerate(blocks.blocks)]
    return replace(blocks, blocks=all_blocks, n_probe_ratings=sum(runner.gather(results[1::2])))
