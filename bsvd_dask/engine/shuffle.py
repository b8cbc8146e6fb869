"""Moving rows between partitions."""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner, power_of_two
from bsvd_dask.kernels.sorting import deal

Piece: TypeAlias = tuple[np.ndarray, ...]  # columns of equal length
Route: TypeAlias = Callable[..., np.ndarray]

_MOST_PIECES = 4096  # in one round; beyond that, rows travel in several rounds
_FAN_OUT = 16


def concatenate(*pieces: Piece) -> Piece:
    """One piece with the rows of all."""
    return tuple(np.concatenate(columns) for columns in zip(*pieces, strict=True))


class _Cut(NamedTuple):
    """One round's share of the targets: `runs` runs of `stride`, starting at `first`."""

    first: int
    stride: int
    runs: int
    columns: int | None
    own_memory: bool


def _deal(piece: Piece, cut: _Cut, route: Route, *args: Any) -> list[Piece]:
    first, stride, count, columns, own_memory = cut
    targets = route(piece, *args)
    if first or stride > 1:
        targets = (targets - np.uint32(first)) // np.uint32(stride)
    pieces = deal(piece[:columns], targets, count)
    # A view would keep the whole partition in memory after a worker has spilled its siblings.
    return [concatenate(piece) for piece in pieces] if own_memory else pieces


def shuffle(
    runner: Runner,
    parts: Sequence[Handle],
    n_targets: int,
    route: Route,
    *args: Any,
    columns: int | None = None,
) -> list[list[Handle]]:
    """Send each row to the target that `route(piece, *args)` gives for it, as a uint32.

    Returns the pieces of each target, in the order of `parts`. `n_targets` is a power of two.
    Only the first `columns` travel.
    """
    groups, span = [list(parts)], n_targets
    while True:
        last = span <= _FAN_OUT or len(groups[0]) * span <= _MOST_PIECES or not runner.remote
        count = span if last else _FAN_OUT
        span //= count
        graph, dealt = Graph(), []
        for n, group in enumerate(groups):
            cut = _Cut(n * count * span, span, count, columns, runner.remote)
            dealt.append([graph.add(_deal, piece, cut, route, *args) for piece in group])
        if not runner.remote:  # here the pieces need no task each to be told apart
            return [list(pieces) for pieces in zip(*runner.persist(graph, dealt[0]), strict=True)]
        groups = [[graph.add(getitem, d, t) for d in group] for group in dealt for t in range(count)]
        if not last:
            starts = range(0, len(groups[0]), _FAN_OUT)
            groups = [[graph.add(concatenate, *g[n : n + _FAN_OUT]) for n in starts] for g in groups]
        kept = iter(runner.persist(graph, [piece for group in groups for piece in group]))
        groups = [[next(kept) for _ in group] for group in groups]
        if last:
            return groups


def to_records(pieces: Sequence[Piece]) -> np.ndarray:
    """Pieces as one array for sorting. Pieces of two columns get each row's position as a third."""
    records = np.empty((3, sum(len(piece[0]) for piece in pieces)), np.uint32)
    for out, columns in zip(records, zip(*pieces, strict=True), strict=False):
        np.concatenate([column.view(np.uint32) for column in columns], out=out)
    if len(pieces[0]) == 2:
        records[2] = np.arange(records.shape[1], dtype=np.uint32)
    return records


def _with_places(part: Piece, number: int) -> Piece:
    size = len(part[0])
    return *part, np.full(size, number, np.uint32), np.arange(size, dtype=np.uint32)


def _choose(choose: Callable[..., np.ndarray], argument: Any, *pieces: Piece) -> Piece:
    *bucket, numbers, positions = concatenate(*pieces)
    rows = choose(tuple(bucket), argument)
    return numbers[rows], positions[rows]


def _by_number(places: Piece) -> np.ndarray:
    return places[0]


def _marks(part: Piece, *places: Piece) -> np.ndarray:
    marks = np.zeros(len(part[0]), bool)
    marks[concatenate(*places)[1]] = True
    return marks


def mark_rows(
    runner: Runner,
    parts: Sequence[Handle],
    route: Route,
    choose: Callable[..., np.ndarray],
    argument: Any,
) -> list[Handle]:
    """A mask for each part, of rows that can be chosen only in view of rows in other parts.

    `route(piece, n_buckets)` brings such rows together, in the order of `parts`, and
    `choose(bucket, argument)` returns the positions of the chosen.
    """
    n, graph = power_of_two(len(parts)), Graph()
    placed = [graph.add(_with_places, part, number) for number, part in enumerate(parts)]
    buckets = shuffle(runner, runner.persist(graph, placed), n, route, n)
    graph = Graph()
    chosen = [graph.add(_choose, choose, argument, *pieces) for pieces in buckets]
    buckets = shuffle(runner, runner.persist(graph, chosen), n, _by_number)
    graph = Graph()
    return runner.persist(graph, [graph.add(_marks, p, *buckets[m]) for m, p in enumerate(parts)])
