"""The schedule of distributed SGD (DSGD; Gemulla and others 2011), as Dask graphs.

A *sweep* runs a kernel once on every block, in the order of the waves (slots.py). A block's task
takes the parameters of its user stripe and its item stripe, and passes them on to the next wave.
The blocks of a wave share no stripe, so they can run in parallel. An SGD epoch is one sweep, and so
is a product of the rating matrix with a dense matrix.

All graphs here are wide: a task has all threads of its process, which share the block by the same
rule (kernels/cpu/waves.py). On local threads and on one GPU there is a single block, so a sweep is
a single task.

On local threads, tasks update the stripes in place. On a cluster they work on copies, because Dask
may run a task again after losing a worker, and would then apply the same ratings twice.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import getitem
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from bsvd_dask.blocks.grid import Grid, GridLayout
from bsvd_dask.blocks.slots import waves
from bsvd_dask.blocks.tiles import Tiling, consume_grid_into_tiles
from bsvd_dask.engine.graph import Graph, Handle, unchanged
from bsvd_dask.engine.runner import Runner, add_up
from bsvd_dask.kernels.dispatch import spmm_block
from bsvd_dask.kernels.memory import TiledBlock
from bsvd_dask.kernels.threads import in_slices, parallel_copy, parallel_zeros

# The model in training: a stripe (kernels/memory.py) for each stripe of users, and one for each
# stripe of items. It is indexed by axis.
Stripes: TypeAlias = tuple[list[Handle], list[Handle]]

Sum = TypeVar("Sum")


class Step(Protocol):
    """The work of a sweep."""

    def begin(self, stripe: np.ndarray, axis: int) -> None:
        """Prepare a stripe for its first block of the sweep, in place."""

    def run(self, block: TiledBlock, users: np.ndarray, items: np.ndarray) -> int:
        """Process a block, updating its stripes in place. The sweep adds up the results."""


class SweepResult(NamedTuple):
    """The outcome of a sweep."""

    stripes: Stripes
    total: int  # the sum of `Step.run` over all blocks


class _BlockResult(NamedTuple):
    """The outcome of one block's task."""

    resident: np.ndarray  # the stripe of the side `GridLayout.resident`
    total: int  # the sum of `Step.run` over that stripe's blocks so far
    moving: np.ndarray  # the other side's stripe


_RESIDENT, _TOTAL, _MOVING = range(3)


def _block(
    step: Step,
    copy: bool,
    resident_axis: int,
    block: TiledBlock,
    last: tuple[Any, ...] | np.ndarray,
    moving: np.ndarray,
) -> _BlockResult:
    """Run the step on one block.

    `last` is the result of the resident stripe's previous block or, in the first wave, that stripe.
    """
    resident, total = last[:_MOVING] if isinstance(last, tuple) else (last, None)
    if copy:
        resident, moving = parallel_copy(resident), parallel_copy(moving)
    users, items = (moving, resident) if resident_axis else (resident, moving)
    if total is None:
        step.begin(users, 0)
        step.begin(items, 1)
    return _BlockResult(resident, (total or 0) + step.run(block, users, items), moving)


def _product(
    axis: int, copy: bool, block: TiledBlock, sums: np.ndarray | int, dense: np.ndarray
) -> np.ndarray:
    """Return `sums + block @ dense`. In the first wave, `sums` is only its number of rows."""
    if isinstance(sums, int):
        out = parallel_zeros(sums, dense.shape[1], like=dense)
    else:
        out = parallel_copy(sums) if copy else sums
    spmm_block(block, axis, out, dense)
    return out


def _change(
    change: Callable[..., None], copy: bool, stripe: np.ndarray, *args: object
) -> np.ndarray:
    stripe = parallel_copy(stripe) if copy else stripe
    with np.errstate(all="ignore"):  # the epoch loop reports divergence, with a clearer message
        change(stripe, *args)
    return stripe


def _scatter(codes: Sequence[np.ndarray], *values: np.ndarray) -> np.ndarray:
    out = np.empty(sum(map(len, codes)), values[0].dtype, like=values[0])
    for stripe_codes, stripe_values in zip(codes, values, strict=True):
        in_slices(out.__setitem__, stripe_codes, stripe_values)
    return out


@dataclass(frozen=True)
class Sweeper:
    """A grid's tiled blocks, with the operations that training runs on them and on the stripes."""

    runner: Runner
    layout: GridLayout
    rows: Stripes  # the `slots.Rows` of each stripe
    blocks: list[Handle]  # a `TiledBlock` each
    n_ratings: int
    n_probe_ratings: int = 0  # see probe.py

    @classmethod
    def consume_grid(
        cls, grid: Grid, layout: GridLayout, runner: Runner, offsets: list[Handle] | None = None
    ) -> "Sweeper":
        """Tile a grid's blocks as suits the runner's device, and put them there.

        `tiles.consume_grid_into_tiles` describes the arguments. This empties `grid.blocks`.
        """
        graph, n = Graph(wide=True), layout.n_stripes
        tasks = [
            task
            for side in layout.sides
            for task in layout.each_stripe(graph, unchanged, [runner.send(side.stripes)])
        ]
        placed = runner.persist(graph, tasks)
        rows, n_merged = (placed[:n], placed[n:]), grid.layout.n_stripes // n
        if runner.uses_gpu:
            tiling = Tiling.for_gpu(grid.layout, n_merged)
        else:
            tiling = Tiling.for_cpu(grid.layout, n_merged, runner.team_size())
        blocks = consume_grid_into_tiles(grid, layout, rows, runner, tiling, offsets)
        return cls(runner, layout, rows, blocks, layout.n_ratings)

    def graph(self) -> Graph:
        """Return an empty graph for `each`, `product` and `persist_stripes`."""
        return Graph(wide=True)

    def each(
        self,
        graph: Graph,
        function: Callable[..., object],
        lists: Sequence[Sequence[Handle]],
        *args: object,
    ) -> list[Handle]:
        """Add `function(lists[0][n], lists[1][n], ..., *args)` for each stripe n of one side."""
        return self.layout.each_stripe(graph, function, lists, *args)

    def persist_stripes(self, graph: Graph, tasks: list[Handle]) -> Stripes:
        """Compute `tasks`, which give each user stripe and then each item stripe."""
        stripes, n = self.runner.persist(graph, tasks), self.layout.n_stripes
        return stripes[:n], stripes[n:]

    def map(self, function: Callable[..., object], stripes: Stripes, *args: object) -> Stripes:
        """Compute `function(stripe, axis, *args)` for each stripe of both sides."""
        graph = self.graph()
        users, items = (self.each(graph, function, [stripes[a]], a, *args) for a in range(2))
        return self.persist_stripes(graph, users + items)

    def in_id_order(self, axis: int, values: list[Handle]) -> np.ndarray:
        """Bring a number for each row of one side's stripes into this process, in order of code."""
        side = self.layout.sides[axis]
        ordered: np.ndarray = self.runner.local.call(
            _scatter, side.cut(side.codes), *self.runner.gather(values)
        )
        return ordered

    def preserved(self, stripes: Stripes) -> Stripes:
        """Return a snapshot of the stripes, which later sweeps do not change."""
        if self.runner.remote:  # on a cluster, no task changes its input
            return stripes
        return self.map(lambda stripe, _: parallel_copy(stripe), stripes)

    def changing(self, change: Callable[..., None]) -> Callable[..., np.ndarray]:
        """Turn `change(stripe, *args)`, which works in place, into a task that returns the stripe.

        On a cluster, the task first copies it.
        """
        return partial(_change, change, self.runner.remote)

    def change(
        self, change: Callable[..., None], stripes: Stripes, axes: list[int], *args: object
    ) -> Stripes:
        """Run `change(stripe, axis, *args)` for the sides in `axes`. Return both sides.

        On local threads, the given stripes change in place.
        """
        graph, n = self.graph(), self.layout.n_stripes
        tasks = []
        for axis in axes:
            tasks += self.each(graph, self.changing(change), [stripes[axis]], axis, *args)
        results = self.runner.persist(graph, tasks)
        changed = list(stripes)
        for position, axis in enumerate(axes):
            changed[axis] = results[position * n : (position + 1) * n]
        return changed[0], changed[1]

    def sweep(self, step: Step, stripes: Stripes) -> SweepResult:
        """Run `step` on every block. On local threads, the given stripes change in place.

        A block waits only for the previous blocks of its own two stripes, so there is no barrier
        between waves. On a cluster it runs on the worker that holds its resident stripe, and only
        the stripe of the shorter side is transferred.
        """
        graph, layout, copy = self.graph(), self.layout, self.runner.remote
        n, resident = layout.n_stripes, layout.resident
        last, moving = list(stripes[resident]), list(stripes[1 - resident])
        for wave in waves(n):
            for at in wave:
                number, own, other = at[0] * n + at[1], at[resident], at[1 - resident]
                add = partial(graph.add, placement=layout.placement(number))
                inputs = self.blocks[number], last[own], moving[other]
                last[own] = add(_block, step, copy, resident, *inputs)
                moving[other] = add(getitem, last[own], _MOVING)  # so that only it travels
                if self.runner.uses_gpu:  # which would otherwise upload the old moving stripe too
                    last[own] = add(getitem, last[own], slice(_MOVING))
        staying, totals = (self.each(graph, getitem, [last], at) for at in (_RESIDENT, _TOTAL))
        users, items = (moving, staying) if resident else (staying, moving)
        results = self.runner.persist(graph, users + items + totals)
        total = sum(self.runner.gather(results[2 * n :]))
        return SweepResult((results[:n], results[n : 2 * n]), total)

    def product(self, graph: Graph, axis: int, dense: list[Handle]) -> list[Handle]:
        """Add a sparse times dense product to `graph`: `C @ dense`, or for axis 1, `C.T @ dense`.

        C is users x items, and has a one for each rating. `dense` has a matrix for each stripe of
        the side `1 - axis`. Returns a task for each stripe of the side `axis`. The sums are made in
        wave order, so their bits do not depend on the grid.
        """
        n, copy = self.layout.n_stripes, self.runner.remote
        sums: list[Handle] = list(self.layout.sides[axis].sizes)
        for wave in waves(n):
            for at in wave:
                number = at[0] * n + at[1]
                inputs = self.blocks[number], sums[at[axis]], dense[at[1 - axis]]
                placement = self.layout.placement(number)
                sums[at[axis]] = graph.add(_product, axis, copy, *inputs, placement=placement)
        return sums

    def total(self, measure: Callable[..., Sum], stripes: Stripes, *args: object) -> Sum:
        """Return the sum of `measure(block, users, items, *args)` over all blocks.

        The blocks run in any order, so `measure` must not change its arguments.
        """
        graph = self.graph()
        sums = self.layout.each_block(graph, measure, self.blocks, stripes, *args)
        total: Sum = self.runner.compute(graph, [graph.merge(add_up, sums)])[0]
        return total
