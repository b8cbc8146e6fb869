"""The schedule of distributed SGD (DSGD; Gemulla and others 2011), as Dask graphs.

A *sweep* runs a kernel once on every block, in the order of the waves (slots.py). A block's task
takes the parameters of its user stripe and its item stripe, and passes them on to the next wave.
The blocks of a wave share no stripe, so they can run in parallel. An SGD epoch is one sweep, and so
is a product of the rating matrix with a dense matrix.

On local threads, tasks update the stripes in place. On a cluster they work on copies, because Dask
may run a task again after losing a worker, and would then apply the same ratings twice.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import getitem
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from bsvd_dask.blocks.grid import Grid, GridLayout
from bsvd_dask.blocks.slots import waves
from bsvd_dask.blocks.tiles import Tiling, consume_grid_into_tiles
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner, add_up
from bsvd_dask.kernels.cpu import device as cpu
from bsvd_dask.kernels.devices import Device, Stripe, device
from bsvd_dask.kernels.memory import TiledBlock, aligned_zeros

# The model in training: a `Stripe` for each stripe of users, and one for each stripe of items. It
# is indexed by axis.
Stripes: TypeAlias = tuple[list[Handle], list[Handle]]

Sum = TypeVar("Sum")


class Step(Protocol):
    """The work of a sweep. Its stripes are on `device`, unless the sweep keeps them on the CPU."""

    def begin(self, device: Device, stripe: Stripe, axis: int) -> None:
        """Prepare a stripe for its first block of the sweep, in place."""

    def run(
        self, device: Device, block: TiledBlock, users: Stripe, items: Stripe, threads: int
    ) -> int:
        """Process a block, updating its stripes in place. The sweep adds up the results."""


class SweepResult(NamedTuple):
    """The outcome of a sweep."""

    stripes: Stripes
    total: int  # the sum of `Step.run` over all blocks


class _BlockResult(NamedTuple):
    """The outcome of one block's task. An axis indexes the first two fields."""

    users: Stripe
    items: Stripe
    total: int  # the sum of `Step.run` over the resident stripe's blocks so far


_TOTAL = _BlockResult._fields.index("total")


class _SweepSettings(NamedTuple):
    """What every block task of a sweep shares."""

    step: Step
    device: str
    threads: int
    resident: int  # `GridLayout.resident`
    copy: bool  # whether to leave the input stripes unchanged
    stripes_on_cpu: bool


def _block(
    settings: _SweepSettings, block: TiledBlock, *sources: Stripe | _BlockResult
) -> _BlockResult:
    """Run the step on one block.

    `sources` are the user stripe and the item stripe. Each comes either by itself, or in the result
    of its previous block. The resident one comes by itself only in the first wave.
    """
    step, kernels = settings.step, device(settings.device)
    holder = device("cpu") if settings.stripes_on_cpu else kernels
    stripes = []
    for axis, source in enumerate(sources):
        stripe = source[axis] if isinstance(source, _BlockResult) else source
        stripes.append(holder.put(stripe, copy=settings.copy))
    previous = sources[settings.resident]
    if isinstance(previous, _BlockResult):
        total = previous.total
    else:
        total = 0
        for axis, stripe in enumerate(stripes):
            step.begin(kernels, stripe, axis)
    users, items = stripes
    total += step.run(kernels, block, users, items, settings.threads)
    return _BlockResult(holder.spill_if_low(users), holder.spill_if_low(items), total)


def _cache_block(device_name: str, block: TiledBlock) -> TiledBlock:
    return device(device_name).cache_block(block)


def _measure(
    block: TiledBlock,
    users: Stripe,
    items: Stripe,
    measure: Callable[..., Sum],
    device_name: str,
    *args: object,
) -> Sum:
    return measure(device(device_name), block, users, items, *args)


class _ProductSettings(NamedTuple):
    """What every block task of a product shares."""

    axis: int
    device: str
    threads: int
    copy: bool  # whether to leave the input sums unchanged


def _product(
    settings: _ProductSettings, block: TiledBlock, sums: np.ndarray | int, dense: np.ndarray
) -> np.ndarray:
    """Return `sums + block @ dense`. In the first wave, `sums` is only its number of rows."""
    if isinstance(sums, int):
        out = aligned_zeros(sums, dense.shape[1])
    else:
        out = cpu.put(sums, copy=settings.copy)
    device(settings.device).spmm_block(block, settings.axis, out, dense, settings.threads)
    return out


def _change(change: Callable[..., None], copy: bool, stripe: Stripe, *args: object) -> np.ndarray:
    stripe = cpu.put(stripe, copy=copy)
    with np.errstate(all="ignore"):  # the epoch loop reports divergence, with a clearer message
        change(stripe, *args)
    return stripe


def _start(
    make: Callable[..., np.ndarray], slots_and_counts: tuple[np.ndarray, ...], *args: object
) -> np.ndarray:
    return make(*slots_and_counts, *args)


@dataclass(frozen=True)
class Sweeper:
    """A grid's tiled blocks, with the operations that training runs on them and on the stripes."""

    runner: Runner
    layout: GridLayout
    blocks: list[Handle]  # a `TiledBlock` each
    n_ratings: int
    block_threads: int = 1  # the threads that each block's task uses
    device: str = "cpu"

    @classmethod
    def consume_grid(
        cls,
        grid: Grid,
        layout: GridLayout,
        runner: Runner,
        device_name: str,
        offsets: list[Handle] | None = None,
    ) -> "Sweeper":
        """Tile a grid's blocks as suits a device, and put them there.

        `tiles.consume_grid_into_tiles` describes the arguments. This empties `grid.blocks`.
        """
        if device_name == "cpu":
            threads = runner.block_threads(layout.n_stripes)
            tiling = Tiling.for_cpu(layout, threads)
        else:
            threads, tiling = 1, Tiling.for_gpu(layout)
        blocks = consume_grid_into_tiles(grid, runner, tiling, offsets, layout, device_name)
        return cls(runner, layout, blocks, layout.n_ratings, threads, device_name)

    def on(self, name: str) -> "Sweeper":
        """Return a sweeper for the device `name`, with the blocks moved there if they fit."""
        if name == self.device:
            return self
        graph = Graph()
        tasks = [
            graph.add(_cache_block, name, block, placement=self.layout.placement(n))
            for n, block in enumerate(self.blocks)
        ]
        return replace(self, blocks=self.runner.persist(graph, tasks), device=name)

    def start(self, make: Callable[..., np.ndarray], *args: object) -> Stripes:
        """Create each stripe as `make(slots, counts, axis, *args)`, from its rows' `SideLayout`."""
        graph, n = Graph(), self.layout.n_stripes
        tasks = []
        for axis, side in enumerate(self.layout.sides):
            slots_and_counts = list(zip(side.cut(side.slots), side.cut(side.counts), strict=True))
            sent = self.runner.send(slots_and_counts)
            tasks += graph.each(partial(_start, make), [sent], axis, *args)
        stripes = self.runner.persist(graph, tasks)
        return stripes[:n], stripes[n:]

    def preserved(self, stripes: Stripes) -> Stripes:
        """Return a snapshot of the stripes, which later sweeps do not change."""
        if self.runner.remote:  # on a cluster, no task changes its input
            return stripes
        kernels = device(self.device)

        def copy(stripe: Stripe) -> Stripe:
            return kernels.spill_if_low(kernels.put(stripe, copy=True))

        return list(map(copy, stripes[0])), list(map(copy, stripes[1]))

    def changing(self, change: Callable[..., None]) -> Callable[..., np.ndarray]:
        """Turn `change(stripe, *args)`, which works in place, into a task that returns the stripe.

        The task first moves the stripe to the CPU, and on a cluster it copies it.
        """
        return partial(_change, change, self.runner.remote)

    def persist_stripes(self, graph: Graph, tasks: list[Handle]) -> Stripes:
        """Compute `tasks`, which give each user stripe and then each item stripe."""
        n = self.layout.n_stripes
        stripes = self.runner.persist(graph, tasks, block_threads=self.block_threads)
        return stripes[:n], stripes[n:]

    def change(
        self, change: Callable[..., None], stripes: Stripes, axes: list[int], *args: object
    ) -> Stripes:
        """Run `change(stripe, axis, *args)` on the CPU for the sides in `axes`. Return both sides.

        On local threads, the given stripes change in place.
        """
        graph, n = Graph(), self.layout.n_stripes
        tasks = []
        for axis in axes:
            tasks += graph.each(self.changing(change), [stripes[axis]], axis, *args)
        results = self.runner.persist(graph, tasks)
        changed = list(stripes)
        for position, axis in enumerate(axes):
            changed[axis] = results[position * n : (position + 1) * n]
        return changed[0], changed[1]

    def sweep(self, step: Step, stripes: Stripes, *, stripes_on_cpu: bool = False) -> SweepResult:
        """Run `step` on every block. On local threads, the given stripes change in place.

        A block waits only for the previous blocks of its own two stripes, so there is no barrier
        between waves. On a cluster it runs on the worker that holds its resident stripe, and only
        the stripe of the shorter side is transferred.

        With `stripes_on_cpu`, the step gets NumPy arrays even if the blocks are on a GPU.
        """
        graph, n, remote = Graph(), self.layout.n_stripes, self.runner.remote
        resident = self.layout.resident
        moving = 1 - resident
        settings = _SweepSettings(
            step, self.device, self.block_threads, resident, remote, stripes_on_cpu
        )
        latest = [list(stripes[0]), list(stripes[1])]  # where each stripe's next block gets it
        for wave in waves(n):
            for at in wave:
                a, b = at
                inputs = self.blocks[a * n + b], latest[0][a], latest[1][b]
                result = graph.add(_block, settings, *inputs, placement=at[resident])
                latest[0][a] = latest[1][b] = result
                if remote:  # extract the moving stripe here, so that only it is transferred
                    stripe = graph.add(getitem, result, moving, placement=at[resident])
                    latest[moving][at[moving]] = stripe
        if remote:
            return self._finish_on_cluster(graph, latest)
        last = self.runner.persist(graph, latest[0] + latest[1], block_threads=self.block_threads)
        users = [result.users for result in last[:n]]
        items = [result.items for result in last[n:]]
        return SweepResult((users, items), sum(result.total for result in last[:n]))

    def _finish_on_cluster(self, graph: Graph, latest: list[list[Handle]]) -> SweepResult:
        """Compute a sweep's graph. The stripes stay on the workers, and only the totals come back.

        `latest` has the last `_BlockResult` of each resident stripe, and the other side's stripes.
        """
        n, resident = self.layout.n_stripes, self.layout.resident
        totals = graph.each(getitem, [latest[resident]], _TOTAL)
        stripes = list(latest)
        stripes[resident] = graph.each(getitem, [latest[resident]], resident)
        results = self.runner.persist(graph, stripes[0] + stripes[1] + totals)
        users, items, totals = results[:n], results[n : 2 * n], results[2 * n :]
        return SweepResult((users, items), sum(self.runner.gather(totals)))

    def product(
        self,
        graph: Graph,
        axis: int,
        dense: list[Handle],
    ) -> list[Handle]:
        """Add a sparse times dense product to `graph`: `C @ dense`, or for axis 1, `C.T @ dense`.

        C is users x items, and has a one for each rating. `dense` has
        a matrix for each stripe of the side `1 - axis`. Returns a task for each stripe of the side
        `axis`. The sums are made in wave order, so their bits do not depend on the grid.
        """
        n = self.layout.n_stripes
        settings = _ProductSettings(axis, self.device, self.block_threads, copy=self.runner.remote)
        sums: list[Handle] = list(self.layout.sides[axis].sizes)
        for wave in waves(n):
            for at in wave:
                number = at[0] * n + at[1]
                inputs = self.blocks[number], sums[at[axis]], dense[at[1 - axis]]
                placement = self.layout.placement(number)
                sums[at[axis]] = graph.add(_product, settings, *inputs, placement=placement)
        return sums

    def total(self, measure: Callable[..., Sum], stripes: Stripes, *args: object) -> Sum:
        """Return the sum of `measure(device, block, users, items, *args)` over all blocks.

        The blocks run in any order, so `measure` must not change its arguments.
        """
        graph = Graph()
        sums = self.layout.each_block(
            graph, _measure, self.blocks, stripes, measure, self.device, *args
        )
        return self.runner.compute(graph, [graph.merge(add_up, sums)])[0]
