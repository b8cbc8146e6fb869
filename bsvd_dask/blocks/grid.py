"""Ratings dealt into a grid of sparse blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import sparse

from bsvd_dask import checks
from bsvd_dask.blocks.slots import SideLayout, slot_bits
from bsvd_dask.data.distribution import RatingDistribution, measure_distribution
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner, power_of_two
from bsvd_dask.engine.shuffle import Columns, consume_and_shuffle, consume_targets
from bsvd_dask.kernels.sorting import sort_by_pair, take, to_records

MOST_STRIPES = 256


@dataclass(frozen=True)
class GridLayout:
    """What is known of a grid, apart from the ratings in its blocks."""

    sides: tuple[SideLayout, SideLayout]
    n_ratings: int
    distribution: RatingDistribution

    @property
    def n_stripes(self) -> int:
        return len(self.sides[0].edges) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.sides[0].ids), len(self.sides[1].ids)

    @property
    def resident(self) -> int:
        """The axis of the longer side, whose stripes stay with their blocks."""
        return int(self.shape[1] > self.shape[0])

    def placement(self, block: int) -> int:
        """The resident stripe of the block at this position in `coordinates`."""
        return divmod(block, self.n_stripes)[self.resident]

    @property
    def coordinates(self) -> list[tuple[int, int]]:
        """(user stripe, item stripe) of each block, in the order of every list of blocks."""
        return [(a, b) for a in range(self.n_stripes) for b in range(self.n_stripes)]

    def each_block(
        self,
        graph: Graph,
        function: Callable[..., Any],
        blocks: Sequence[Handle],
        stripes: Sequence[Sequence[Handle]],
        *args: Any,
        beside: Sequence[Handle] | None = None,
    ) -> list[Handle]:
        """Add `function(block, its two stripes, *args)` for each block, and last its `beside`."""
        return [
            graph.add(
                function,
                blocks[n],
                stripes[0][a],
                stripes[1][b],
                *args,
                *([beside[n]] if beside else []),
                placement=self.placement(n),
            )
            for n, (a, b) in enumerate(self.coordinates)
        ]


@dataclass
class Grid:
    """A layout and its blocks."""

    layout: GridLayout
    blocks: list[Handle]  # canonical `sparse.COO`
    times: list[Handle] | None = None  # beside each block's `data`


def check_stripes(n_blocks: Any) -> int | None:
    """The parameter `n_blocks` as a power of two, or None for "auto"."""
    if isinstance(n_blocks, str) and n_blocks == "auto":
        return None
    return power_of_two(checks.whole("n_blocks, unless it is 'auto',", n_blocks, 1, MOST_STRIPES))


def by_block(piece: Columns, places: list[np.ndarray], n_stripes: int) -> np.ndarray:
    """The route of each rating to its block."""
    targets = take(places[0][0], piece[0])
    targets *= np.uint32(n_stripes)
    targets += take(places[1][0], piece[1])
    return targets


def local_records(places: list[np.ndarray], *pieces: Columns) -> np.ndarray:
    """A block's pieces as records, with rows and columns counted within the block."""
    records = to_records(pieces)
    for axis in range(2):
        take(places[axis][1], records[axis], records[axis])
    return records


def _sorted_block(places: list[np.ndarray], shape: tuple[int, int], *pieces: Columns) -> sparse.COO:
    records = sort_by_pair(local_records(places, *[piece[:3] for piece in pieces]), shape)
    coords, data = records[:2].view(np.int32), records[2].view(np.float32)
    return sparse.COO(coords, data, shape, has_duplicates=False, sorted=True)


def _sorted_times(places: list[np.ndarray], shape: tuple[int, int], *pieces: Columns) -> np.ndarray:
    order = sort_by_pair(local_records(places, *[piece[:2] for piece in pieces]), shape)[2]
    return np.concatenate([piece[3] for piece in pieces])[order]


def build_grid(
    ratings: Ratings, runner: Runner, n_stripes: int | None, seed: int, *, times: bool = False
) -> Grid:
    """Block `ratings`. Without `n_stripes`, the runner chooses. It is capped by the longer side."""
    table = ratings.encoded(runner)
    bits = slot_bits(table.shape)
    n = min(n_stripes or runner.stripes(len(table)), 2**bits)
    users, items = (
        SideLayout.deal(table.ids[axis], table.counts(runner, axis), bits, n, seed, axis)
        for axis in range(2)
    )
    layout = GridLayout((users, items), len(table), measure_distribution(table, runner))
    times = times and table.timed
    (places,) = runner.send([[users.places(), items.places()]])
    targets = consume_and_shuffle(
        runner, table.parts, n * n, by_block, places, n, columns=3 + times
    )
    sizes = users.sizes, items.sizes

    def sort(function: Any, graph: Graph, number: int, pieces: list[Handle]) -> Handle:
        a, b = divmod(number, n)
        return graph.add(
            function,
            places,
            (sizes[0][a], sizes[1][b]),
            *pieces,
            placement=layout.placement(number),
        )

    beside = consume_targets(runner, list(targets), partial(sort, _sorted_times)) if times else None
    return Grid(layout, consume_targets(runner, targets, partial(sort, _sorted_block)), beside)
