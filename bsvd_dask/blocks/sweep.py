"""The one primitive of training: a kernel passed over every block, in wave order."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import getitem
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from bsvd_dask.blocks.grid import GridLayout
from bsvd_dask.blocks.slots import waves
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner, add_up
from bsvd_dask.kernels import sgd
from bsvd_dask.kernels.devices import device
from bsvd_dask.kernels.memory import TiledBlock, aligned_zeros
from bsvd_dask.kernels.spmm import UNIT_CONFIDENCE, Confidence, spmm_block

Stripes: TypeAlias = tuple[list[Handle], list[Handle]]  # an array for each user and item stripe


class Step(Protocol):
    """What a sweep does. `device` is the module with the kernels, which has the stripes."""

    def begin(self, device: Any, stripe: Any, axis: int) -> None:
        """Get a stripe ready for its first block, in place."""

    def run(self, device: Any, block: TiledBlock, users: Any, items: Any, threads: int) -> int:
        """Pass over a block, changing its stripes in place. The results are summed."""


class _Visit(NamedTuple):
    """The stripes after a block, and the sum so far along the resident one."""

    users: Any
    items: Any
    total: int


class _Setting(NamedTuple):
    """What every block task of a sweep shares."""

    step: Step
    device: str
    threads: int
    resident: int
    # Dask may run a task again after losing a worker. Had it changed its inputs themselves, the
    # same ratings would then count twice.
    copy: bool


def _block(setting: _Setting, block: TiledBlock, *sources: Any) -> _Visit:
    step, kernels, before = setting.step, device(setting.device), sources[setting.resident]
    users, items = stripes = [
        kernels.put(source[axis] if isinstance(source, _Visit) else source, copy=setting.copy)
        for axis, source in enumerate(sources)
    ]
    if not isinstance(before, _Visit):
        for axis, stripe in enumerate(stripes):
            step.begin(kernels, stripe, axis)
    total = step.run(kernels, block, users, items, setting.threads)
    total += before.total if isinstance(before, _Visit) else 0
    return _Visit(kernels.park(users), kernels.park(items), total)


def _keep(name: str, block: TiledBlock) -> TiledBlock:
    return device(name).keep(block)


def _measure(block: TiledBlock, users: Any, items: Any, measure: Any, name: str, *args: Any) -> Any:
    return measure(device(name), block, users, items, *args)


class _Product(NamedTuple):
    """What every block task of a product shares."""

    axis: int
    confidence: Confidence
    threads: int
    copy: bool


def _product(setting: _Product, block: TiledBlock, sums: Any, table: np.ndarray) -> np.ndarray:
    """`sums` are those so far or, for a stripe's first block, its number of rows."""
    first = isinstance(sums, int)
    sums = aligned_zeros(sums, table.shape[1]) if first else sgd.put(sums, copy=setting.copy)
    spmm_block(block, setting.axis, sums, table, setting.confidence, setting.threads)
    return sums


def _change(change: Callable[..., None], copy: bool, stripe: Any, *args: Any) -> np.ndarray:
    stripe = sgd.put(stripe, copy=copy)
    with np.errstate(all="ignore"):  # a fit that diverges is reported as that
        change(stripe, *args)
    return stripe


@dataclass(frozen=True)
class Sweeper:
    """Blocks that are ready for sweeps."""

    runner: Runner
    layout: GridLayout
    blocks: list[Handle]  # `TiledBlock`
    n_ratings: int
    block_threads: int = 1  # threads for each block
    device: str = "cpu"

    def on(self, name: str) -> "Sweeper":
        """These blocks on a device."""
        if name == self.device:
            return self
        graph, placement = Graph(), self.layout.placement
        kept = [
            graph.add(_keep, name, block, placement=placement(n))
            for n, block in enumerate(self.blocks)
        ]
        return replace(self, blocks=self.runner.persist(graph, kept), device=name)

    def preserved(self, stripes: Stripes) -> Stripes:
        """Stripes that later sweeps leave alone. On a cluster, no task changes its input."""
        if self.runner.remote:
            return stripes
        kernels = device(self.device)
        users, items = ([kernels.park(kernels.put(s, copy=True)) for s in side] for side in stripes)
        return users, items

    def changing(self, change: Callable[..., None]) -> Callable[..., np.ndarray]:
        """A task for the CPU that returns its first argument, a stripe, as `change` leaves it."""
        return partial(_change, change, self.runner.remote)

    def persist_stripes(self, graph: Graph, tasks: list[Handle]) -> Stripes:
        """Compute `tasks`, which give each user stripe and then each item stripe."""
        n = self.layout.n_stripes
        stripes = self.runner.persist(graph, tasks, block_threads=self.block_threads)
        return stripes[:n], stripes[n:]

    def change(
        self, change: Callable[..., None], stripes: Stripes, axes: list[int], *args: Any
    ) -> Stripes:
        """The stripes after `change(stripe, axis, *args)`, on the CPU, for the sides in `axes`."""
        graph, n, changed = Graph(), self.layout.n_stripes, list(stripes)
        task = self.changing(change)
        tasks = [t for axis in axes for t in graph.each(task, [stripes[axis]], axis, *args)]
        done = self.runner.persist(graph, tasks)
        for position, axis in enumerate(axes):
            changed[axis] = done[position * n :][:n]
        return changed[0], changed[1]

    def sweep(self, step: Step, stripes: Stripes) -> tuple[Stripes, int]:
        """The stripes after `step`, and the sum of its results. Local threads work in place.

        A block waits only for the last blocks of its own two stripes, so no barrier parts the
        waves. It runs at the home of its longer side's stripe, and only the other stripe travels.
        """
        graph, remote = Graph(), self.runner.remote
        n, resident = self.layout.n_stripes, self.layout.resident
        setting = _Setting(step, self.device, self.block_threads, resident, remote)
        latest = [list(stripes[0]), list(stripes[1])]
        for wave in waves(n):
            for a, b in wave:
                placement, inputs = (
                    (a, b)[resident],
                    (self.blocks[a * n + b], latest[0][a], latest[1][b]),
                )
                visit = graph.add(_block, setting, *inputs, placement=placement)
                latest[0][a] = latest[1][b] = visit
                if remote:
                    travelling = graph.add(getitem, visit, 1 - resident, placement=placement)
                    latest[1 - resident][(a, b)[1 - resident]] = travelling
        if not remote:
            ends = self.runner.persist(
                graph, latest[0] + latest[1], block_threads=self.block_threads
            )
            users, items = [end.users for end in ends[:n]], [end.items for end in ends[n:]]
            return (users, items), sum(end.total for end in ends[:n])
        visits = list(enumerate(latest[resident]))
        totals = [graph.add(getitem, visit, 2, placement=placement) for placement, visit in visits]
        latest[resident] = [
            graph.add(getitem, visit, resident, placement=placement) for placement, visit in visits
        ]
        ends = self.runner.persist(graph, latest[0] + latest[1] + totals)
        return (ends[:n], ends[n : 2 * n]), sum(self.runner.gather(ends[2 * n :]))

    def product(
        self,
        graph: Graph,
        axis: int,
        tables: list[Handle],
        confidence: Confidence = UNIT_CONFIDENCE,
    ) -> list[Handle]:
        """Add a sweep to `graph` that sums `tables`, one for each stripe, over who rated what.

        Its results are a table for each stripe of the side `axis`.
        """
        n, sums = self.layout.n_stripes, list(self.layout.sides[axis].sizes)
        setting = _Product(axis, confidence, self.block_threads, self.runner.remote)
        for wave in waves(n):
            for at in wave:
                number, own = at[0] * n + at[1], at[axis]
                inputs = self.blocks[number], sums[own], tables[at[1 - axis]]
                sums[own] = graph.add(
                    _product, setting, *inputs, placement=self.layout.placement(number)
                )
        return sums

    def total(self, measure: Callable[..., Any], stripes: Stripes, *args: Any) -> Any:
        """The sum of `measure(device, block, users, items, *args)`, which changes nothing."""
        graph = Graph()
        sums = self.layout.each_block(
            graph, _measure, self.blocks, stripes, measure, self.device, *args
        )
        return self.runner.compute(graph, [graph.merge(add_up, sums)])[0]

    def start(self, make: Callable[..., np.ndarray], *args: Any) -> Stripes:
        """New stripes: `make(slots, counts, axis, *args)` for each."""
        graph, tasks, n = Graph(), [], self.layout.n_stripes
        for axis, side in enumerate(self.layout.sides):
            rows = self.runner.send(
                list(zip(side.cut(side.slots), side.cut(side.counts), strict=True))
            )
            tasks += graph.each(partial(_start, make), [rows], axis, *args)
        made = self.runner.persist(graph, tasks)
        return made[:n], made[n:]


def _start(make: Callable[..., np.ndarray], rows: tuple[np.ndarray, ...], *args: Any) -> np.ndarray:
    return make(*rows, *args)
