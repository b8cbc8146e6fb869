"""Moving rows between partitions."""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner, power_of_two
from bsvd_dask.kernels.sorting import partition

Columns: TypeAlias = tuple[np.ndarray, ...]  # columns of equal length
Route: TypeAlias = Callable[..., np.ndarray]

_MOST_PIECES = 4096  # in one round; beyond that, rows travel in several rounds
_FAN_OUT = 16


def concatenate(*pieces: Columns) -> Columns:
    """One piece with the rows of all."""
    return tuple(np.concatenate(columns) for columns in zip(*pieces, strict=True))


class _Cut(NamedTuple):
    """One round's share of the targets: `runs` runs of `stride`, starting at `first`."""

    first: int
    stride: int
    runs: int
    columns: int | None


def _deal(piece: Columns, cut: _Cut, route: Route, *args: Any) -> list[Columns]:
    targets = route(piece, *args)
    if cut.first or cut.stride > 1:
        targets = (targets - np.uint32(cut.first)) // np.uint32(cut.stride)
    return partition(piece[: cut.columns], targets, cut.runs)


def shuffle(
    runner: Runner,
    parts: list[Handle],
    n_targets: int,
    route: Route,
    *args: Any,
    columns: int | None = None,
) -> list[list[Handle]]:
    """Send each row to the target that `route(piece, *args)` gives for it, as a uint32.

    Returns the pieces of each target, in the order of `parts`, and empties that list so that
    their memory can go. `n_targets` is a power of two. Only the first `columns` travel.
    """
    groups, span = [parts], n_targets
    while True:
        last = span <= _FAN_OUT or len(groups[0]) * span <= _MOST_PIECES or not runner.remote
        runs = span if last else _FAN_OUT
        span //= runs
        graph, dealt = Graph(), []
        for n, group in enumerate(groups):
            cut = _Cut(n * runs * span, span, runs, columns)
            dealt.append([graph.add(_deal, piece, cut, route, *args) for piece in group])
            group.clear()
        if not runner.remote:  # here the pieces need no task each to be told apart
            return [list(pieces) for pieces in zip(*runner.persist(graph, dealt[0]), strict=True)]
        groups = [[graph.add(getitem, d, t) for d in group] for group in dealt for t in range(runs)]
        if not last:
            starts = range(0, len(groups[0]), _FAN_OUT)
            groups = [
                [graph.add(concatenate, *g[n : n + _FAN_OUT]) for n in starts] for g in groups
            ]
        kept = runner.persist(graph, [piece for group in groups for piece in group])[::-1]
        groups = [[kept.pop() for _ in group] for group in groups]
        if last:
            return groups


def consume_targets(
    runner: Runner, targets: list[list[Handle]], add: Callable[[Graph, int, list[Handle]], Handle]
) -> list[Handle]:
    """Keep the task that `add(graph, number, pieces)` adds for each target. Empties `targets`."""
    graph = Graph()
    tasks = [add(graph, number, pieces) for number, pieces in enumerate(targets)]
    targets.clear()
    return runner.persist(graph, tasks)


def _with_places(part: Columns, number: int, show: Callable[..., Columns], *args: Any) -> Columns:
    *columns, rows = show(part, *args)
    return *columns, np.full(len(rows), number, np.uint32), rows.astype(np.uint32)


def _choose(choose: Callable[..., np.ndarray], argument: Any, *pieces: Columns) -> Columns:
    *bucket, numbers, positions = concatenate(*pieces)
    rows = choose(tuple(bucket), argument)
    return numbers[rows], positions[rows]


def _by_number(places: Columns) -> np.ndarray:
    return places[0]


def _marks(part: Columns, *places: Columns) -> np.ndarray:
    marks = np.zeros(len(part[0]), bool)
    marks[concatenate(*places)[1]] = True
    return marks


def mark_rows(
    runner: Runner,
    parts: Sequence[Handle],
    show: Callable[..., Columns],
    route: Route,
    choose: Callable[..., np.ndarray],
    argument: Any,
) -> list[Handle]:
    """A mask for each part, of rows that can be chosen only in view of rows in other parts.

    `show(part, argument)` gives the columns that the choice needs, and last the positions of the
    rows that they are for. `route(piece, n_buckets)` brings rivals together, in the order of
    `parts`, and `choose(bucket, argument)` returns the positions of the chosen in their bucket.
    """
    n, graph = power_of_two(len(parts)), Graph()
    shown = [graph.add(_with_places, part, m, show, argument) for m, part in enumerate(parts)]
    buckets = shuffle(runner, runner.persist(graph, shown), n, route, n)
    chosen = consume_targets(
        runner, buckets, lambda g, _, ps: g.add(_choose, choose, argument, *ps)
    )
    places = shuffle(runner, chosen, n, _by_number)[: len(parts)]
    return consume_targets(runner, places, lambda g, m, pieces: g.add(_marks, parts[m], *pieces))
