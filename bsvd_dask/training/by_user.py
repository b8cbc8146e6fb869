"""The blocks of each user stripe as its users' lists of ratings."""

from typing import Any

import numpy as np
import sparse

from bsvd_dask.blocks.grid import Grid
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.kernels.sorting import look_up
from bsvd_dask.model.lists import Lists
from bsvd_dask.model.timeline import NO_TIMES, Timeline, to_seconds, unit_for


def _largest(times: np.ndarray) -> float:
    if times.dtype.kind == "M":
        return 1e9  # with dates, a number in a query counts seconds
    return float(np.abs(times, dtype=np.float64).max(initial=0, where=np.isfinite(times)))


def time_unit(grid: Grid, runner: Runner) -> float:
    """The seconds in 1 of the grid's times."""
    if grid.times is None:
        raise ValueError(NO_TIMES)
    return unit_for(runner.reduce(_largest, grid.times, merge=lambda *found: max(found)))


def _lists(items: list[np.ndarray], unit: float, *blocks: Any) -> Lists:
    """`blocks` are a user stripe's and then, if there are any, their times."""
    pieces = []
    for n, codes in enumerate(items):
        rows, columns = blocks[n].coords.astype(np.int32, copy=False).view(np.uint32)
        times = [to_seconds(times, unit) for times in blocks[len(items) + n :][:1]]
        pieces.append((rows, look_up(codes, columns), blocks[n].data, *times))
    return Lists.group((blocks[0].shape[0], sum(map(len, items))), *pieces)


def list_by_user(grid: Grid, runner: Runner, unit: float) -> list[Handle]:
    """`Lists` for each user stripe. Items count in the order of their ids."""
    graph, n, side = Graph(), grid.layout.n_stripes, grid.layout.sides[1]
    (items,) = runner.send([side.cut(side.codes)])
    rows = [grid.blocks[a * n :][:n] + (grid.times or [])[a * n :][:n] for a in range(n)]
    tasks = [graph.add(_lists, items, unit, *row, home=a) for a, row in enumerate(rows)]
    return runner.persist(graph, tasks)


def gather_lists(runner: Runner, parts: list[Handle], rows: list[Any]) -> Lists:
    """All `parts`, whose users are their `rows`, as one."""
    lists = runner.gather(parts)
    return Lists.join(sum(map(len, lists)), lists, rows)


def _time_terms(
    block: sparse.COO, users: np.ndarray, items: np.ndarray, timeline: Timeline, times: np.ndarray
) -> np.ndarray:
    pairs = users[block.coords[0]], items[block.coords[1]]
    return timeline(pairs[0].astype(np.int64), pairs[1].astype(np.int64), times)


def time_terms_of_blocks(grid: Grid, runner: Runner, timeline: Handle) -> list[Handle]:
    """What time adds to each rating, beside each block's `data`. Takes the grid's times."""
    graph, layout = Graph(), grid.layout
    codes = [runner.send(side.cut(side.codes)) for side in layout.sides]
    tasks = layout.each_block(graph, _time_terms, grid.blocks, codes, timeline, beside=grid.times)
    grid.times = None
    return runner.persist(graph, tasks)
