"""The probe: a small sample of the training ratings that the first epochs skip.

Like the Netflix Prize's probe set, it shows how well the factors predict ratings that they have not
seen. It consists of the last waves, whose top m bits are all 1. So it is a seeded sample of about
one rating in 2^m that is the same on every grid. It also comes last in every row's sequence of
updates. It can therefore be moved to the end of each sub-block without changing any result, and be
skipped without a copy of the ratings.
"""

from dataclasses import replace

import numpy as np

from bsvd_dask.blocks.grid import GridLayout
from bsvd_dask.blocks.slots import slot_bits
from bsvd_dask.blocks.sweep import Sweeper
from bsvd_dask.engine.graph import Graph
from bsvd_dask.kernels.devices import device
from bsvd_dask.kernels.memory import TiledBlock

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
    block: TiledBlock,
    user_groups: np.ndarray,
    item_groups: np.ndarray,
    device_name: str,
    copy: bool,
) -> TiledBlock:
    kernels = device(device_name)
    records, probe_starts = kernels.find_probe(block, user_groups, item_groups, copy)
    starts, stops = np.moveaxis(np.asarray(block.sub_blocks), -1, 0)
    probe_starts = probe_starts.reshape(starts.shape)
    marked = TiledBlock(
        records,
        block.sub_blocks,
        sub_blocks_without_probe=np.stack([starts, probe_starts], axis=-1),
        probe_sub_blocks=np.stack([probe_starts, stops], axis=-1),
    )
    return kernels.cache_block(marked)


def _probe_size(block: TiledBlock) -> int:
    assert block.probe_sub_blocks is not None
    return int(np.diff(np.asarray(block.probe_sub_blocks)).sum())


def set_probe_apart(blocks: Sweeper) -> tuple[Sweeper, int]:
    """Return the blocks with their probe marked, and the number of ratings in the probe.

    On local threads their ratings may be reordered in place.
    """
    layout, runner, bits = blocks.layout, blocks.runner, probe_bits(blocks.layout)
    if bits is None:
        return blocks, 0
    # A row's group is the top bits of its slot, inverted for items. Equal groups XOR to all 1s.
    shift, all_ones = slot_bits(layout.shape) - bits, 2**bits - 1
    users, items = layout.sides
    user_groups = runner.send(users.cut(users.slots >> shift))
    item_groups = runner.send(items.cut((items.slots >> shift) ^ all_ones))

    first_wave = layout.n_stripes - max(layout.n_stripes >> bits, 1)
    graph = Graph()
    tasks = {
        number: graph.add(
            _set_apart,
            blocks.blocks[number],
            user_groups[a],
            item_groups[b],
            blocks.device,
            runner.remote,
            placement=layout.placement(number),
        )
        for number, (a, b) in enumerate(layout.coordinates)
        if a ^ b >= first_wave
    }
    marked = dict(zip(tasks, runner.persist(graph, list(tasks.values())), strict=True))
    all_blocks = [marked.get(number, block) for number, block in enumerate(blocks.blocks)]
    graph = Graph()
    sizes = [
        graph.add(_probe_size, block, placement=layout.placement(n)) for n, block in marked.items()
    ]
    return replace(blocks, blocks=all_blocks), sum(runner.compute(graph, sizes))
