"""Two-dimensional partitioning: shuffling the ratings into a square grid of blocks in COO form.

Block (a, b) holds the ratings that the users of stripe a gave to the items of stripe b (slots.py).
Every list of blocks is in row-major order, so that block has the number `a * n_stripes + b`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from bsvd_dask import checks
from bsvd_dask.blocks.slots import Rows, SideLayout, locations, slot_bits
from bsvd_dask.data.distribution import RatingDistribution, measure_distribution
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.data.recent_likes import count_recent_likes
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner, power_of_two
from bsvd_dask.engine.shuffle import Columns, consume_and_shuffle, consume_targets
from bsvd_dask.kernels.dispatch import take
from bsvd_dask.kernels.memory import total_length
from bsvd_dask.kernels.threads import parallel_map

MAX_STRIPES = 256
Locations: TypeAlias = Sequence[Sequence[np.ndarray]]  # `slots.locations` of both sides


@dataclass(frozen=True)
class GridLayout:
    """A grid's metadata: everything but the ratings in its blocks."""

    sides: tuple[SideLayout, SideLayout]  # the users (axis 0) and the items (axis 1)
    n_ratings: int
    distribution: RatingDistribution
    recent_likes: np.ndarray | None = None  # by item code, if the ratings have times
    n_placements: int = 1  # see `Runner.placements`

    def with_stripes(self, n_stripes: int) -> "GridLayout":
        """Return the layout with so many stripes, or with as many as are possible."""
        bits = slot_bits(self.shape)
        n_stripes = min(n_stripes, 2**bits, MAX_STRIPES)
        users, items = (side.with_stripes(n_stripes, bits) for side in self.sides)
        return replace(self, sides=(users, items))

    @property
    def n_stripes(self) -> int:
        """The number of stripes on each side, a power of two."""
        return len(self.sides[0].boundaries) - 1

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of users and of items."""
        return len(self.sides[0].ids), len(self.sides[1].ids)

    @property
    def resident(self) -> int:
        """The axis of the longer side. On a cluster, its stripes stay on their blocks' workers."""
        return int(self.shape[1] > self.shape[0])

    def stripe_placement(self, stripe: int) -> int:
        """Return the `Graph.add` placement for a stripe.

        Neighbouring stripes share one, so merging them moves nothing between workers.
        """
        return stripe // max(self.n_stripes // self.n_placements, 1)

    def placement(self, block: int) -> int:
        """Return the placement for a block's number, which is that of its resident stripe."""
        return self.stripe_placement(divmod(block, self.n_stripes)[self.resident])

    def each_stripe(
        self,
        graph: Graph,
        function: Callable[..., object],
        lists: Sequence[Sequence[Handle]],
        *args: object,
    ) -> list[Handle]:
        """`Graph.each`, for lists with an element for each stripe of one side."""
        return [
            graph.add(function, *row, *args, placement=self.stripe_placement(n))
            for n, row in enumerate(zip(*lists, strict=True))
        ]

    @property
    def coordinates(self) -> list[tuple[int, int]]:
        """The (user stripe, item stripe) of each block."""
        return [(a, b) for a in range(self.n_stripes) for b in range(self.n_stripes)]

    def each_block(
        self,
        graph: Graph,
        function: Callable[..., object],
        blocks: Sequence[Handle],
        stripes: Sequence[Sequence[Handle]],
        *args: object,
        per_block: Sequence[Handle] | None = None,
    ) -> list[Handle]:
        """Add a task to `graph` for each block n = (a, b), and return the tasks.

        The task is `function(blocks[n], stripes[0][a], stripes[1][b], *args)`. If `per_block` is
        given, `per_block[n]` is one more argument at the end.
        """
        tasks = []
        for n, (a, b) in enumerate(self.coordinates):
            arguments = [blocks[n], stripes[0][a], stripes[1][b], *args]
            if per_block:
                arguments.append(per_block[n])
            tasks.append(graph.add(function, *arguments, placement=self.placement(n)))
        return tasks


@dataclass
class Grid:
    """A layout and its blocks."""

    layout: GridLayout
    blocks: list[Handle]  # uint32 (3, n) each: `memory.Records`, in no particular order
    times: list[Handle] | None = None  # for each block, the time of each entry


def check_stripes(n_blocks: object) -> int | None:
    """Return the stripes per side that `n_blocks` asks for, as a power of two. None is "auto"."""
    if isinstance(n_blocks, str) and n_blocks == "auto":
        return None
    return power_of_two(checks.whole("n_blocks, unless it is 'auto',", n_blocks, 1, MAX_STRIPES))


def block_numbers(piece: Columns, located: Locations, n_stripes: int) -> np.ndarray:
    """Return the number of each rating's block, which is its target in the shuffle.

    `piece` begins with user codes and item codes.
    """
    user_stripes, item_stripes = located[0][0], located[1][0]
    numbers = take(user_stripes, piece[0])
    numbers *= np.uint32(n_stripes)
    numbers += take(item_stripes, piece[1])
    return numbers


def local_records(located: Locations, *pieces: Columns) -> np.ndarray:
    """Join a block's pieces into `memory.Records`, with rows local to its stripes."""
    records, start = np.empty((3, total_length(pieces)), np.uint32, like=pieces[0][0]), 0
    for piece in pieces:
        out = records[:, start : start + len(piece[0])]
        for axis, (_, local_rows) in enumerate(located):
            take(local_rows, piece[axis], out=out[axis])
        out[2] = piece[2].view(np.uint32)
        start += len(piece[0])
    return records


def _join_times(*pieces: Columns) -> np.ndarray:
    return np.concatenate([piece[3] for piece in pieces])


def measure_layout(ratings: EncodedRatings, runner: Runner, seed: int) -> GridLayout:
    """Assign the slots and measure the ratings. Returns a layout of one stripe."""
    graph, bits = Graph(), slot_bits(ratings.shape)
    tasks = [
        graph.add(Rows.from_counts, ratings.add_counting(graph, axis), bits, seed, axis)
        for axis in range(2)
    ]
    users, items = (
        SideLayout(ids, rows.codes, rows.slots, rows.counts, np.array([0, len(ids)]))
        for ids, rows in zip(ratings.ids, runner.compute(graph, tasks), strict=True)
    )
    distribution = measure_distribution(ratings, runner)
    recent_likes = count_recent_likes(ratings, distribution.mean, runner)
    return GridLayout((users, items), len(ratings), distribution, recent_likes)


def _locate(bits: int, *sides: tuple[Rows, np.ndarray]) -> Locations:
    return parallel_map(lambda side: locations(*side, bits), sides)


def consume_into_grid(
    ratings: EncodedRatings, layout: GridLayout, runner: Runner, *, times: bool
) -> Grid:
    """Shuffle `ratings` into a grid. With `times`, the grid keeps any times that they have.

    This empties `ratings.parts`.
    """
    layout = replace(layout, n_placements=runner.placements())
    graph, n, times = Graph(wide=True), layout.n_stripes, times and ratings.timed
    sides = runner.send((side.rows, side.boundaries) for side in layout.sides)
    (located,) = runner.persist(graph, [graph.add(_locate, slot_bits(layout.shape), *sides)])
    pieces_by_block = consume_and_shuffle(
        runner, ratings.parts, n * n, block_numbers, located, n, columns=4 if times else 3
    )

    def add_times(graph: Graph, number: int, pieces: list[Handle]) -> Handle:
        return graph.add(_join_times, *pieces, placement=layout.placement(number))

    def add_block(graph: Graph, number: int, pieces: list[Handle]) -> Handle:
        return graph.add(local_records, located, *pieces, placement=layout.placement(number))

    # The times take a copy of the list, because the blocks need the same pieces.
    block_times = consume_targets(runner, list(pieces_by_block), add_times) if times else None
    blocks = consume_targets(runner, pieces_by_block, add_block, layout.n_ratings)
    return Grid(layout, blocks, block_times)


def build_grid(
    ratings: Ratings, runner: Runner, n_stripes: int | None, seed: int, *, times: bool = False
) -> Grid:
    """Read `ratings` into a grid. If `n_stripes` is None, the runner chooses it."""
    encoded = ratings.encoded(runner)
    layout = measure_layout(encoded, runner, seed)
    n_stripes = n_stripes or runner.stripes(len(encoded))
    return consume_into_grid(encoded, layout.with_stripes(n_stripes), runner, times=times)
