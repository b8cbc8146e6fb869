"""The ratings of a grid, with codes in place of the rows of its stripes."""

import numpy as np

from bsvd_dask.blocks.grid import Grid
from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.engine.graph import Graph
from bsvd_dask.engine.runner import Runner
from bsvd_dask.kernels.dispatch import take


def _columns(
    block: np.ndarray, users: np.ndarray, items: np.ndarray, times: np.ndarray | None = None
) -> RatingColumns:
    rows, columns, ratings = block
    return RatingColumns(take(users, rows), take(items, columns), ratings.view(np.float32), times)


def _describe(part: RatingColumns) -> tuple[int, bool]:
    return part.size, part.times is not None and part.times.dtype.kind == "M"


def decode(grid: Grid, runner: Runner) -> EncodedRatings:
    """Return the ratings of a grid in main memory, with a partition for each block."""
    graph, layout, (users, items) = Graph(), grid.layout, grid.layout.sides
    codes = [runner.send(side.cut(side.codes)) for side in layout.sides]
    tasks = layout.each_block(graph, _columns, grid.blocks, codes, per_block=grid.times)
    parts = runner.persist(graph, tasks)
    sizes, dated = zip(*runner.gather(runner.map(_describe, parts)), strict=True)
    timed = grid.times is not None
    return EncodedRatings((users.ids, items.ids), parts, list(sizes), timed, dated=any(dated))
