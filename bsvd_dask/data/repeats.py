"""Of a pair that was rated more than once, the latest rating stands."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.engine.graph import Graph
from bsvd_dask.engine.runner import Runner, power_of_two
from bsvd_dask.engine.shuffle import Columns, mark_rows, shuffle
from bsvd_dask.io.times import comparable
from bsvd_dask.kernels.sorting import sort_by_pair, to_records

_BUCKET = 2**22
_HASHES = 2**24


class _Repeats(NamedTuple):
    """What the pairs alone show."""

    total: int
    hashes: np.ndarray  # of the repeated pairs
    shape: tuple[int, int]


def _by_pair(piece: Columns, n_buckets: int) -> np.ndarray:
    # Both codes count, so that one very busy user or item does not fill one bucket.
    mixed = piece[0] * np.uint32(0x9E3779B1)
    mixed += piece[1]
    mixed *= np.uint32(0x85EBCA6B)
    mixed >>= np.uint32(33 - n_buckets.bit_length())
    return mixed


def _sorted_pairs(shape: tuple[int, int], *pieces: Columns) -> tuple[np.ndarray, np.ndarray]:
    """Records that put equal pairs side by side, and which of them equal the next."""
    users, items, _ = records = sort_by_pair(to_records([piece[:2] for piece in pieces]), shape)
    return records, (users[1:] == users[:-1]) & (items[1:] == items[:-1])


def _find_repeats(shape: tuple[int, int], *pieces: Columns) -> _Repeats:
    records, same = _sorted_pairs(shape, *pieces)
    repeated = records[:2, np.flatnonzero(same)]
    return _Repeats(repeated.shape[1], np.unique(_by_pair(tuple(repeated), _HASHES)), shape)


def _merge(*found: _Repeats) -> _Repeats:
    hashes = np.unique(np.concatenate([repeats.hashes for repeats in found]))
    return _Repeats(sum(repeats.total for repeats in found), hashes, found[0].shape)


def _suspects(part: RatingColumns, repeats: _Repeats) -> Columns:
    """The pairs, times and positions of the rows that may be repeated."""
    rows = np.flatnonzero(np.isin(_by_pair(part.arrays, _HASHES), repeats.hashes, kind="table"))
    return *(column[rows] for column in (part.users, part.items, *part.arrays[3:])), rows


def _outdated(bucket: Columns, repeats: _Repeats) -> np.ndarray:
    """The rows that a later rating replaces. Sorting is stable, so position breaks ties."""
    (*_, order), same = _sorted_pairs(repeats.shape, bucket)
    if len(bucket) > 2 and same.any():
        order = order[np.lexsort((comparable(bucket[2][order]), np.append(0, np.cumsum(~same))))]
    return order[:-1][same]


def consume_dropping_repeats(table: EncodedRatings, runner: Runner) -> EncodedRatings:
    """The table with one rating for each pair, in the same row order. Uses `table` up."""
    n, graph = power_of_two(max(min(2 * len(table.parts), 32), len(table) / _BUCKET)), Graph()
    found = [
        graph.add(_find_repeats, table.shape, *pieces)
        for pieces in shuffle(runner, list(table.parts), n, _by_pair, n, columns=2)
    ]
    (repeats,) = runner.persist(graph, [graph.merge(_merge, found)])
    if not (total := runner.gather([repeats])[0].total):
        return table
    outdated = mark_rows(runner, table.parts, _suspects, _by_pair, _outdated, repeats)
    return replace(table.filter(runner, outdated, False), repeats=total)
