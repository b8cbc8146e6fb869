"""The rating matrix as CSR partitions by user, made from the grid's rows of blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bsvd_dask.blocks.grid import Grid
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.time_units import largest_number, to_seconds, unit_for
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.kernels.cpu.sorting import take


@dataclass(frozen=True)
class RatingsByUser:
    """A users x items matrix in partitions. Users and items count in the order of their ids."""

    runner: Runner
    parts: list[Handle]  # a `CSR` each
    users: Sequence[np.ndarray | slice]  # for each part, the users that its rows stand for
    shape: tuple[int, int]

    def gather(self) -> CSR:
        """Return the whole matrix, in this process."""
        return CSR.join(self.shape[0], self.runner.gather(self.parts), self.users, self.runner)


def grid_time_unit(grid: Grid, runner: Runner) -> float:
    """Return the seconds per unit of the grid's timestamps, or 1 if it has no times."""
    if grid.times is None:
        return 1
    return unit_for(runner.reduce(largest_number, grid.times, merge=lambda *found: max(found)))


def _stripe_to_csr(
    n_users: int, item_codes: list[np.ndarray], unit: float, *blocks_then_times: np.ndarray
) -> CSR:
    """Join one user stripe's blocks. `item_codes` has each row's code, for each item stripe."""
    n = len(item_codes)
    blocks, times, pieces = blocks_then_times[:n], blocks_then_times[n:], []
    for index, ((rows, columns, ratings), codes) in enumerate(zip(blocks, item_codes, strict=True)):
        seconds = [to_seconds(times[index], unit)] if times else []
        pieces.append((rows, take(codes, columns), ratings.view(np.float32), *seconds))
    return CSR.from_coo((n_users, sum(map(len, item_codes))), *pieces)


def group_by_user(grid: Grid, runner: Runner, unit: float) -> RatingsByUser:
    """Make one CSR partition from each user stripe. Times become seconds, by their `unit`."""
    graph, n, (users, items) = Graph(), grid.layout.n_stripes, grid.layout.sides
    (item_codes,) = runner.send([items.cut(items.codes)])
    tasks = []
    for stripe, n_users in enumerate(users.sizes):
        row = slice(stripe * n, (stripe + 1) * n)
        inputs = grid.blocks[row] + (grid.times or [])[row]
        tasks.append(
            graph.add(_stripe_to_csr, n_users, item_codes, unit, *inputs, placement=stripe)
        )
    parts = runner.persist(graph, tasks)
    return RatingsByUser(runner, parts, users.cut(users.codes), grid.layout.shape)
