"""`to_blocks`: the rating matrix as a Dask array."""

import uuid
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import sparse
from dask.task_spec import DataNode

from bsvd_dask import checks
from bsvd_dask.blocks.grid import Grid, build_grid, check_stripes
from bsvd_dask.blocks.slots import waves
from bsvd_dask.data.ratings import Ratings, as_ratings
from bsvd_dask.engine.resources import Resources
from bsvd_dask.engine.runner import Runner

if TYPE_CHECKING:
    from distributed import Client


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
        For each block's coordinates, the times beside its `data`; None without times. On a
        cluster they are futures.
    """

    def __init__(self, ratings: Ratings, grid: Grid, seed: int, client: Any) -> None:
        self.ratings, self.random_state = ratings, seed
        self._grid, self._client = grid, client
        layout = grid.layout
        self.user_ids, self.item_ids = (side.ids.to_numpy()[side.codes] for side in layout.sides)
        self.waves = waves(layout.n_stripes)
        self.times = grid.times and dict(zip(layout.coordinates, grid.times, strict=True))

    def __repr__(self) -> str:
        n = len(self.waves)
        return f"<Blocks: {self._grid.layout.n_ratings:,} ratings in {n} x {n} blocks>"

    @cached_property
    def array(self) -> Any:
        import dask.array  # slow to import, and training takes the blocks directly

        name, layout = f"bsvd-blocks-{uuid.uuid4().hex}", self._grid.layout
        graph = {
            (name, *at): block if self._client else DataNode((name, *at), block)
            for at, block in zip(layout.coordinates, self._grid.blocks, strict=True)
        }
        chunks = tuple(tuple(side.sizes) for side in layout.sides)
        return dask.array.Array(graph, name, chunks, meta=sparse.zeros((0, 0), np.float32))

    def grid(self, runner: Runner, n_stripes: int | None, seed: int, *, times: bool) -> Grid:
        """These blocks if they suit a fit, or else the same ratings blocked anew."""
        grid, stripes = self._grid, len(self.waves)
        if seed == self.random_state and n_stripes in (None, stripes):
            beside = (times and grid.times) or []
            if self._client is None:
                return Grid(grid.layout, runner.send(grid.blocks), runner.send(beside) or None)
            if runner.holds(grid.blocks + beside):
                return Grid(grid.layout, list(grid.blocks), list(beside) or None)
        return build_grid(self.ratings, runner, n_stripes or stripes, seed, times=times)


def to_blocks(
    ratings: Any,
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
    with Resources(client, n_jobs).open() as runner:
        if not ratings.lazy:
            ratings.load(runner)
        grid = runner.retrying(lambda: build_grid(ratings, runner, n_stripes, seed, times=True))
        runner.leave([*grid.blocks, *(grid.times or [])])
        return Blocks(ratings, grid, seed, runner.client)
