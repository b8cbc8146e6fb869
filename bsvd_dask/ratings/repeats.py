"""Of a pair that was rated more than once, the latest rating stands."""

from dataclasses import replace

import numpy as np

from bsvd_dask.engine.graph import Graph
from bsvd_dask.engine.runner import Runner, power_of_two
from bsvd_dask.engine.shuffle import Piece, mark_rows, shuffle, to_records
from bsvd_dask.kernels.sorting import sort_by_pair
from bsvd_dask.ratings.table import Table
from bsvd_dask.ratings.times import comparable


def _by_pair(piece: Piece, n_buckets: int) -> np.ndarray:
    # Both codes count, so that one very busy user or item does not fill one bucket.
    mixed = piece[0] * np.uint32(0x9E3779B1)
    mixed += piece[1]
    mixed *= np.uint32(0x85EBCA6B)
    mixed >>= np.uint32(33 - n_buckets.bit_length())
    return mixed


def _sorted_pairs(shape: tuple[int, int], pieces: tuple[Piece, ...]) -> tuple[np.ndarray, ...]:
    """The order that puts equal pairs side by side, and which rows there equal the next."""
    users, items, order = sort_by_pair(to_records([piece[:2] for piece in pieces]), shape)
    return order, (users[1:] == users[:-1]) & (items[1:] == items[:-1])


def _count_repeats(shape: tuple[int, int], *pieces: Piece) -> int:
    return int(np.count_nonzero(_sorted_pairs(shape, pieces)[1]))


def _pairs_and_times(part: Piece) -> Piece:
    return *part[:2], *part[3:]


def _outdated(bucket: Piece, shape: tuple[int, int]) -> np.ndarray:
    """The rows that a later rating replaces. Sorting is stable, so position breaks ties."""
    order, same = _sorted_pairs(shape, (bucket,))
    if len(bucket) > 2 and same.any():
        repeated = np.flatnonzero(np.append(same, False) | np.append(False, same))
        rows, pair = order[repeated], np.append(0, np.cumsum(~same))[repeated]
        order[repeated] = rows[np.lexsort((comparable(bucket[2][rows]), pair))]
    return order[:-1][same]


def _count_all_repeats(table: Table, runner: Runner) -> int:
    n, graph = power_of_two(len(table.parts)), Graph()
    buckets = shuffle(runner, table.parts, n, _by_pair, n, columns=2)
    return sum(runner.compute(graph, [graph.add(_count_repeats, table.shape, *b) for b in buckets]))


def drop_repeats(table: Table, runner: Runner) -> Table:
    """The table with one rating for each pair, in the same row order."""
    # Most sources have no repeats, and the pairs alone are enough to show it.
    if not (repeats := _count_all_repeats(table, runner)):
        return table
    pairs = runner.map(_pairs_and_times, table.parts)
    outdated = mark_rows(runner, pairs, _by_pair, _outdated, table.shape)
    return replace(table.filter(runner, outdated, False), repeats=repeats)
