"""The one primitive of training: a kernel passed over every block, in wave order."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import getitem
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from bsvd_dask.blocks.grid import Layout
from bsvd_dask.blocks.slots import waves
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner, add_up
from bsvd_dask.kernels.cpu import Tiled
from bsvd_dask.kernels.rows import copy_stripe

Stripes: TypeAlias = tuple[list[Handle], list[Handle]]  # an array for each user and item stripe


class Step(Protocol):
    """What a sweep does."""

    def begin(self, stripe: np.ndarray, axis: int) -> None:
        """Get a stripe ready for its first block, in place."""

    def run(self, block: Tiled, users: np.ndarray, items: np.ndarray, threads: int) -> int:
        """Pass over a block, changing its stripes in place. The results are summed."""


class _Visit(NamedTuple):
    """The stripes after a block, and the sum so far along the resident one."""

    users: Any
    items: Any
    total: int


def _block(
    step: Step, threads: int, resident: int, copy: bool, block: Tiled, *sources: _Visit | np.ndarray
) -> _Visit:
    stripes: list[Any] = [s[axis] if isinstance(s, _Visit) else s for axis, s in enumerate(sources)]
    if copy:
        # Dask may run this task again after losing a worker. Had we changed the inputs
        # themselves, the same ratings would then count twice.
        stripes = [copy_stripe(stripe) for stripe in stripes]
    before = sources[resident]
    if not isinstance(before, _Visit):
        for axis, stripe in enumerate(stripes):
            step.begin(stripe, axis)
    total = step.run(block, stripes[0], stripes[1], threads)
    return _Visit(
        stripes[0], stripes[1], total + before.total if isinstance(before, _Visit) else total
    )


@dataclass(frozen=True)
class Sweeper:
    """Blocks that are ready for sweeps."""

    runner: Runner
    layout: Layout
    blocks: list[Handle]  # `Tiled`
    n_ratings: int
    crew: int = 1  # threads for each block

    def sweep(self, step: Step, stripes: Stripes) -> tuple[Stripes, int]:
        """The stripes after `step`, and the sum of its results. Local threads work in place.

        A block waits only for the last blocks of its own two stripes, so no barrier parts the
        waves. It runs at the home of its longer side's stripe, and only the other stripe travels.
        """
        graph, remote = Graph(), self.runner.remote
        n, resident = self.layout.n_stripes, self.layout.resident
        latest = [list(stripes[0]), list(stripes[1])]
        for wave in waves(n):
            for a, b in wave:
                home, inputs = (
                    (a, b)[resident],
                    (self.blocks[a * n + b], latest[0][a], latest[1][b]),
                )
                visit = graph.add(_block, step, self.crew, resident, remote, *inputs, home=home)
                latest[0][a] = latest[1][b] = visit
                if remote:
                    travelling = graph.add(getitem, visit, 1 - resident, home=home)
                    latest[1 - resident][(a, b)[1 - resident]] = travelling
        if not remote:
            ends = self.runner.persist(graph, latest[0] + latest[1], crew=self.crew)
            users, items = [end.users for end in ends[:n]], [end.items for end in ends[n:]]
            return (users, items), sum(end.total for end in ends[:n])
        visits = list(enumerate(latest[resident]))
        totals = [graph.add(getitem, visit, 2, home=home) for home, visit in visits]
        latest[resident] = [
            graph.add(getitem, visit, resident, home=home) for home, visit in visits
        ]
        ends = self.runner.persist(graph, latest[0] + latest[1] + totals)
        return (ends[:n], ends[n : 2 * n]), sum(self.runner.gather(ends[2 * n :]))

    def total(self, measure: Callable[..., Any], stripes: Stripes, *args: Any) -> Any:
        """The sum of `measure(block, users, items, *args)`, which changes nothing, in any order."""
        graph, resident = Graph(), self.layout.resident
        sums = [
            graph.add(measure, block, stripes[0][a], stripes[1][b], *args, home=(a, b)[resident])
            for (a, b), block in zip(self.layout.coordinates, self.blocks, strict=True)
        ]
        return self.runner.compute(graph, [graph.merge(add_up, sums)])[0]

    def start(self, make: Callable[..., np.ndarray], *args: Any) -> Stripes:
        """New stripes: `make(slots, counts, axis, *args)` for each."""
        graph, tasks, n = Graph(), [], self.layout.n_stripes
        for axis, side in enumerate(self.layout.sides):
            rows = self.runner.send(
                list(zip(side.cut(side.slots), side.cut(side.counts), strict=True))
            )
            tasks += [graph.add(_start, make, r, axis, *args, home=h) for h, r in enumerate(rows)]
        made = self.runner.persist(graph, tasks)
        return made[:n], made[n:]


def _start(make: Callable[..., np.ndarray], rows: tuple[np.ndarray, ...], *args: Any) -> np.ndarray:
    return make(*rows, *args)
