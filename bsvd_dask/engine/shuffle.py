"""A task-based shuffle: moving rows between partitions by a key.

On a cluster, a large shuffle runs in stages, as Dask's own does, to limit the number of tasks.
"""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import NamedTuple, TypeAlias

import numpy as np

from bsvd_dask.engine.allocator import trim_after
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner, power_of_two
from bsvd_dask.kernels.dispatch import partition

Columns: TypeAlias = tuple[np.ndarray, ...]  # a table, as arrays of equal length
Route: TypeAlias = Callable[..., np.ndarray]  # gives each row's output partition, as a uint32
AddTarget: TypeAlias = Callable[[Graph, int, list[Handle]], Handle]  # see `add_targets`

_MOST_PIECES = 4096  # that one stage may create; beyond that, there are several stages
_FAN_OUT = 16  # of a stage that is not the last
_TRIMS = 4  # Memory is returned after each quarter of a shuffle's outputs.


def concatenate(*pieces: Columns) -> Columns:
    """Return one table with the rows of all the `pieces`. A single piece is not copied."""
    if len(pieces) == 1:
        return tuple(pieces[0])
    return tuple(np.concatenate(columns) for columns in zip(*pieces, strict=True))


class _Split(NamedTuple):
    """How a stage splits a table: into `n_ranges` consecutive ranges of output partitions."""

    first: int  # the first output partition of the first range
    range_size: int
    n_ranges: int
    n_columns: int | None  # only so many leading columns are kept


def _split(piece: Columns, split: _Split, route: Route, *args: object) -> list[Columns]:
    if split.n_ranges == 1:
        return [tuple(piece[: split.n_columns])]
    targets = route(piece, *args)
    if split.first or split.range_size > 1:
        targets = (targets - np.uint32(split.first)) // np.uint32(split.range_size)
    return partition(piece[: split.n_columns], targets, split.n_ranges)


def _concatenate_some(graph: Graph, pieces: list[Handle]) -> list[Handle]:
    """Join small pieces between stages, so that their number does not grow."""
    starts = range(0, len(pieces), _FAN_OUT)
    return [graph.add(concatenate, *pieces[n : n + _FAN_OUT]) for n in starts]


def _persist_groups(runner: Runner, graph: Graph, groups: list[list[Handle]]) -> list[list[Handle]]:
    # Popping leaves the result with the only reference to each future.
    futures = runner.persist(graph, [piece for group in groups for piece in group])[::-1]
    return [[futures.pop() for _ in group] for group in groups]


def _by_target(graph: Graph, splits: list[Handle], n_targets: int) -> list[list[Handle]]:
    return [[graph.add(getitem, pieces, n) for pieces in splits] for n in range(n_targets)]


def exchange(
    runner: Runner, graph: Graph, splits: list[Handle], n_targets: int
) -> list[list[Handle]]:
    """Run the tasks `splits`, which return a piece for each target. Return each target's pieces.

    On a cluster each piece becomes a result of its own, so that a worker can spill it by itself.
    """
    if runner.remote:
        return _persist_groups(runner, graph, _by_target(graph, splits, n_targets))
    # Handles are values here, so they can be indexed without tasks.
    return [list(pieces) for pieces in zip(*runner.persist(graph, splits), strict=True)]


def consume_and_shuffle(
    runner: Runner,
    parts: list[Handle],
    n_targets: int,
    route: Route,
    *args: object,
    columns: int | None = None,
) -> list[list[Handle]]:
    """Move each row of `parts` to the output partition that `route(part, *args)` gives for it.

    Returns, for each of the `n_targets` outputs, its pieces in the order of `parts`. `n_targets`
    is a power of two. With `columns`, only so many leading columns are moved.

    The list `parts` is emptied, so that each partition is freed as soon as it has been split.
    """
    # Group n holds the rows for the n-th range of `range_size` outputs. Each stage narrows these.
    groups, range_size = [parts], n_targets
    while True:
        few_pieces = len(groups[0]) * range_size <= _MOST_PIECES
        is_last = range_size <= _FAN_OUT or few_pieces or not runner.remote
        n_ranges = range_size if is_last else _FAN_OUT
        range_size //= n_ranges
        graph = Graph()
        splits = []
        for n, group in enumerate(groups):
            split = _Split(n * n_ranges * range_size, range_size, n_ranges, columns)
            splits.append([graph.add(_split, piece, split, route, *args) for piece in group])
            group.clear()
        if not runner.remote:
            return exchange(runner, graph, splits[0], n_ranges)
        groups = [pieces for group in splits for pieces in _by_target(graph, group, n_ranges)]
        # The pieces come first. Joining them in this graph would make a worker that spills read the
        # result of a split again for each of its pieces.
        groups = _persist_groups(runner, graph, groups)
        if is_last:
            return groups
        graph = Graph()
        groups = [_concatenate_some(graph, group) for group in groups]
        groups = _persist_groups(runner, graph, groups)


def add_targets(
    runner: Runner, graph: Graph, targets: list[list[Handle]], add: AddTarget, n_rows: int = 0
) -> list[Handle]:
    """Add one task for each output partition of a shuffle, and empty the list `targets`.

    `add(graph, number, pieces)` adds that task. `n_rows` is the size of the shuffle. If it is
    given, local threads also call `trim_after` between those tasks, which lowers the peak memory.
    A graph whose tasks depend on one another skips these calls, since nothing needs their results.
    """
    trims = n_rows > 0 and not runner.remote and not runner.uses_gpu
    step, tasks = max(len(targets) // _TRIMS, 1), []
    for number, pieces in enumerate(targets):
        if trims and number > 0 and number % step == 0:
            graph.add(trim_after, n_rows)
        tasks.append(add(graph, number, pieces))
    targets.clear()
    return tasks


def consume_targets(
    runner: Runner, targets: list[list[Handle]], add: AddTarget, n_rows: int = 0
) -> list[Handle]:
    """Persist the tasks of `add_targets`."""
    graph = Graph()
    return runner.persist(graph, add_targets(runner, graph, targets, add, n_rows))


def _with_origin(
    part: Columns, number: int, project: Callable[..., Columns], argument: object
) -> Columns:
    """Return the projected columns, followed by each row's partition number and position."""
    *columns, positions = project(part, argument)
    positions = positions.astype(np.uint32)
    return *columns, np.zeros_like(positions) + np.uint32(number), positions


def _chosen_origins(
    choose: Callable[..., np.ndarray], argument: object, *pieces: Columns
) -> Columns:
    *bucket, numbers, positions = concatenate(*pieces)
    rows = choose(tuple(bucket), argument)
    return numbers[rows], positions[rows]


def _partition_number(origins: Columns) -> np.ndarray:
    return origins[0]


def _mask(part: Columns, *origins: Columns) -> np.ndarray:
    _, positions = concatenate(*origins)
    mask = np.zeros(len(part[0]), bool, like=positions)
    mask[positions] = True
    return mask


def mark_rows(
    runner: Runner,
    parts: Sequence[Handle],
    project: Callable[..., Columns],
    route: Route,
    choose: Callable[..., np.ndarray],
    argument: object,
) -> list[Handle]:
    """Select rows by comparing them across partitions, and return a boolean mask per partition.

    This is a group-by whose result is sent back to the rows, such as "each user's latest rating".

    Parameters
    ----------
    project
        `project(part, argument)` returns the columns that the choice needs, for some or all rows,
        and as a last column those rows' positions in `part`.
    route
        `route(piece, n_buckets)` sends rows that must be compared to the same bucket. They arrive
        in the order of `parts`.
    choose
        `choose(bucket, argument)` returns the positions of the selected rows in their bucket.
    """
    # A GPU's partitions are as large as it can sort, and a bucket has more columns than they do.
    n_buckets = power_of_two(len(parts) * (2 if runner.uses_gpu else 1))

    def add_choice(graph: Graph, _: int, pieces: list[Handle]) -> Handle:
        return graph.add(_chosen_origins, choose, argument, *pieces)

    def add_mask(graph: Graph, number: int, pieces: list[Handle]) -> Handle:
        return graph.add(_mask, parts[number], *pieces)

    graph = Graph()
    tasks = [graph.add(_with_origin, part, n, project, argument) for n, part in enumerate(parts)]
    buckets = consume_and_shuffle(runner, runner.persist(graph, tasks), n_buckets, route, n_buckets)
    chosen = consume_targets(runner, buckets, add_choice)
    origins = consume_and_shuffle(runner, chosen, n_buckets, _partition_number)[: len(parts)]
    return consume_targets(runner, origins, add_mask)
