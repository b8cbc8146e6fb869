"""The rating matrix as CSR partitions by user, made from the grid's rows of blocks."""

import numpy as np

from bsvd_dask.blocks.grid import Grid
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.time_units import count_magnitudes, to_seconds, unit_for
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.graph import Graph
from bsvd_dask.engine.runner import Runner
from bsvd_dask.kernels.dispatch import take


def grid_time_unit(grid: Grid, runner: Runner) -> float:
    """Return the seconds per unit of the grid's timestamps, or 1 if it has no times."""
    if grid.times is None:
        return 1
    return unit_for(runner.reduce(count_magnitudes, grid.times))


def _stripe_to_csr(
    n_users: int,
    user_codes: np.ndarray | None,
    item_codes: list[np.ndarray],
    unit: float,
    *blocks_then_times: np.ndarray,
) -> CSR:
    """Join one user stripe's blocks. `item_codes` has each row's code, for each item stripe.

    With `user_codes`, the result's rows are in the order of those.
    """
    n = len(item_codes)
    blocks, times, pieces = blocks_then_times[:n], blocks_then_times[n:], []
    for index, ((rows, columns, ratings), codes) in enumerate(zip(blocks, item_codes, strict=True)):
        rows = rows if user_codes is None else take(user_codes, rows)
        seconds = [to_seconds(times[index], unit)] if times else []
        pieces.append((rows, take(codes, columns), ratings.view(np.float32), *seconds))
    return CSR.from_coo((n_users, sum(map(len, item_codes))), *pieces)


def group_by_user(grid: Grid, runner: Runner, unit: float) -> UserMatrix:
    """Make one CSR partition from each user stripe.

    Times become seconds, by their `unit`.
    """
    graph, layout = Graph(), grid.layout
    n, (users, items) = layout.n_stripes, layout.sides
    user_codes, item_codes = runner.send([users.codes if n == 1 else None, items.cut(items.codes)])
    tasks = []
    for stripe, n_users in enumerate(users.sizes):
        row = slice(stripe * n, (stripe + 1) * n)
        inputs = n_users, user_codes, item_codes, unit, *grid.blocks[row], *(grid.times or [])[row]
        tasks.append(graph.add(_stripe_to_csr, *inputs, placement=layout.stripe_placement(stripe)))
    parts = runner.persist(graph, tasks)
    bounds = np.cumsum([0, *users.sizes]).tolist()
    return UserMatrix(runner, parts, bounds, layout.shape[1], None if n == 1 else users.codes)
