"""`to_blocks`: the public view of the grid (grid.py), as a Dask array of sparse COO blocks.

Several fits can share one result, and so shuffle the ratings only once.
"""

import uuid
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
from dask.task_spec import Task

from bsvd_dask import checks
from bsvd_dask.blocks.grid import Grid, GridLayout, build_grid, check_stripes
from bsvd_dask.blocks.slots import waves
from bsvd_dask.data.ratings import Ratings, as_ratings
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.resources import Resources
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError
from bsvd_dask.kernels.cpu.sorting import sort_by_pair

if TYPE_CHECKING:
    import dask.array
    import sparse
    from distributed import Client


def _block_shapes(layout: GridLayout) -> list[tuple[int, int]]:
    return list(product(layout.sides[0].sizes, layout.sides[1].sizes))


def _canonical_order(block: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    return sort_by_pair([block[:2]], shape)[2]


def _reordered(entries: np.ndarray, order: np.ndarray) -> np.ndarray:
    return entries.take(order, axis=-1)


def _consume_sorting_blocks(grid: Grid, runner: Runner) -> Grid:
    """Return the grid with each block's entries by row and column, as `sparse.COO` needs them.

    This empties the lists of `grid`, to free each block early.
    """
    graph, layout, times = Graph(), grid.layout, grid.times or []
    block_tasks: list[Handle] = []
    time_tasks: list[Handle] = []
    for n, shape in enumerate(_block_shapes(layout)):
        add = partial(graph.add, placement=layout.placement(n))
        order = add(_canonical_order, grid.blocks[n], shape)
        block_tasks.append(add(_reordered, grid.blocks[n], order))
        if times:
            time_tasks.append(add(_reordered, times[n], order))
    grid.blocks.clear()
    times.clear()
    results = runner.persist(graph, block_tasks + time_tasks)
    return Grid(layout, results[: len(block_tasks)], results[len(block_tasks) :] or None)


def _as_coo(block: np.ndarray, shape: tuple[int, int]) -> "sparse.COO":
    """View a sorted block as a `sparse.COO`, without a copy."""
    import sparse

    coords, data = block[:2].view(np.int32), block[2].view(np.float32)
    return sparse.COO(coords, data, shape, has_duplicates=False, sorted=True)


class Blocks:
    """Ratings in a square grid of sparse blocks. Made by `to_blocks`, and accepted by `fit`.

    Attributes
    ----------
    array
        A Dask array of `sparse.COO` blocks. Stored zeros are ratings.
    user_ids, item_ids
        The id of each row and of each column of `array`.
    waves
        For each wave, its blocks as (row stripe, column stripe). They share no stripe.
    times
        For each block's coordinates, the time of each entry of its `data`. On a cluster these are
        futures. None if the ratings have no times.
    """

    def __init__(self, ratings: Ratings, grid: Grid, seed: int, client: "Client | None") -> None:
        self.ratings = ratings
        self.random_state = seed
        self._grid = grid
        self._client = client
        layout = grid.layout
        self.user_ids, self.item_ids = (side.ids.to_numpy()[side.codes] for side in layout.sides)
        self.waves = waves(layout.n_stripes)
        self.times = grid.times and dict(zip(layout.coordinates, grid.times, strict=True))

    def __repr__(self) -> str:
        n = len(self.waves)
        return f"<Blocks: {self._grid.layout.n_ratings:,} ratings in {n} x {n} blocks>"

    @cached_property
    def array(self) -> "dask.array.Array":
        # These are slow to import, and training takes the blocks directly.
        import dask.array
        import sparse

        name, layout = f"bsvd-blocks-{uuid.uuid4().hex}", self._grid.layout
        blocks = zip(layout.coordinates, self._grid.blocks, _block_shapes(layout), strict=True)
        # On a cluster a block is a future, which a task can take as it is.
        graph = {(name, *at): Task((name, *at), _as_coo, *block) for at, *block in blocks}
        chunks = tuple(tuple(side.sizes) for side in layout.sides)
        return dask.array.Array(graph, name, chunks, meta=sparse.zeros((0, 0), np.float32))

    def reusable_grid(
        self, runner: Runner, n_stripes: int | None, seed: int, *, times: bool
    ) -> Grid | None:
        """Return these blocks for a fit on `runner`, in lists that the fit is free to empty.

        Returns None if they do not have the seed and size that the fit asks for, or if the runner
        cannot use them where they are.
        """
        grid = self._grid
        if seed != self.random_state or n_stripes not in (None, len(self.waves)):
            return None
        block_times = (times and grid.times) or []
        if self._client is None:
            layout = replace(grid.layout, n_placements=runner.placements())
            return Grid(layout, runner.send(grid.blocks), runner.send(block_times) or None)
        if runner.holds(grid.blocks + block_times):
            return Grid(grid.layout, list(grid.blocks), list(block_times) or None)
        return None


def to_blocks(
    ratings: object,
    n_blocks: int | str = "auto",
    *,
    random_state: int = 0,
    n_jobs: int | None = None,
    client: "Client | None" = None,
) -> Blocks:
    """Cut the rating matrix into balanced sparse blocks, on the active cluster if there is one.

    Parameters
    ----------
    ratings
        Anything that `read_ratings` takes, or its result.
    n_blocks
        Stripes per side, rounded up to a power of two and capped by the longer side.
    random_state
        Seeds the order of rows and columns. A fit with another seed blocks the ratings again.
    n_jobs, client
        Where the blocks are made and kept, as for `BlockSVD`.
    """
    n_stripes, seed = check_stripes(n_blocks), checks.seed(random_state)
    ratings = as_ratings(ratings)
    if ratings.events:
        raise InputError("Blocks hold ratings, and these are events. Pass them to fit as they are.")
    with Resources(client, n_jobs).open() as runner:
        if not ratings.lazy:
            ratings.load(runner)

        def attempt() -> Grid:
            unsorted = build_grid(ratings, runner, n_stripes, seed, times=True)
            return _consume_sorting_blocks(unsorted, runner)

        grid = runner.retrying(attempt)
        runner.keep_after_close([*grid.blocks, *(grid.times or [])])
        return Blocks(ratings, grid, seed, runner.client)
