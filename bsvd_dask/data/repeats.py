"""Deduplication over partitions: of a (user, item) pair's ratings, keep only the latest.

It takes up to two hash shuffles. The first moves only the pairs, and finds those that repeat
in each bucket. Most data has none, and is then done. Otherwise the second shuffle moves only the
rows whose hash is that of a repeated pair, with their times, to decide which to drop.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.engine.graph import Graph
from bsvd_dask.engine.runner import Runner, power_of_two
from bsvd_dask.engine.shuffle import Columns, consume_and_shuffle, mark_rows
from bsvd_dask.io.times import comparable
from bsvd_dask.kernels.dispatch import lexsort, possibly_repeated, presence, sort_by_pair
from bsvd_dask.kernels.memory import indptr_from_counts

_FILTER_SIZE = 2**24  # the number of different hashes
_FILTER_ENTRIES_PER_REPEAT = 128  # of the table that finds the rows with those hashes again


class _Repeats(NamedTuple):
    """The result of the first shuffle."""

    total: int  # the number of rows to drop
    hashes: np.ndarray  # of the repeated pairs, each below `_FILTER_SIZE`
    shape: tuple[int, int]  # the number of users and of items


def _hash_pairs(columns: Columns, n_buckets: int) -> np.ndarray:
    """Return each row's bucket, by multiplicative hashing. `n_buckets` is a power of two."""
    users, items = columns[:2]
    # Both codes count, so that one very active user or popular item does not fill a bucket.
    hashes = users * np.uint32(0x9E3779B1)
    hashes += items
    hashes *= np.uint32(0x85EBCA6B)
    hashes >>= np.uint32(33 - n_buckets.bit_length())
    return hashes


def _sort_pairs(shape: tuple[int, int], pieces: Sequence[Columns]) -> tuple[Columns, np.ndarray]:
    """Sort n rows stably by (user, item).

    Returns the users, items and former positions, and a mask (n - 1,) of the
    rows that have the same pair as the next.
    """
    records = sort_by_pair([piece[:2] for piece in pieces], shape)
    users, items, _ = records
    return records, (users[1:] == users[:-1]) & (items[1:] == items[:-1])


def _find_repeats(shape: tuple[int, int], *bucket_parts: Columns) -> _Repeats:
    """Find the repeated pairs in one bucket."""
    records, same_as_next = _sort_pairs(shape, possibly_repeated(bucket_parts))
    users, items = (codes[:-1][same_as_next] for codes in records[:2])
    return _Repeats(len(users), np.unique(_hash_pairs((users, items), _FILTER_SIZE)), shape)


def _merge_repeats(*found: _Repeats) -> _Repeats:
    hashes = np.unique(np.concatenate([repeats.hashes for repeats in found]))
    return _Repeats(sum(repeats.total for repeats in found), hashes, found[0].shape)


def _candidates(part: RatingColumns, repeats: _Repeats) -> Columns:
    """Return the users, items, times (if any) and positions of the rows that pass the filter."""
    size = min(power_of_two(_FILTER_ENTRIES_PER_REPEAT * repeats.total), _FILTER_SIZE)
    is_suspect = presence(repeats.hashes // np.uint32(_FILTER_SIZE // size), size)
    rows = np.flatnonzero(is_suspect[_hash_pairs((part.users, part.items), size)])
    if part.times is None:
        return part.users[rows], part.items[rows], rows
    return part.users[rows], part.items[rows], part.times[rows], rows


def _superseded(bucket: Columns, repeats: _Repeats) -> np.ndarray:
    """Return the positions, in a bucket of candidates, of all rows but each pair's latest."""
    records, same_as_next = _sort_pairs(repeats.shape, [bucket])
    order = records[2]
    has_times = len(bucket) > 2
    if has_times and same_as_next.any():
        pair_numbers = indptr_from_counts(~same_as_next)
        # Both sorts are stable, so of equal times the later row in the source comes last.
        order = order[lexsort((comparable(bucket[2][order]), pair_numbers))]
    return order[:-1][same_as_next]


def consume_dropping_repeats(ratings: EncodedRatings, runner: Runner) -> EncodedRatings:
    """Return one rating for each pair, in the same row order. This may empty `ratings.parts`.

    The latest rating is kept: by time if there are times, and otherwise by position in the source.
    """
    n_buckets = runner.buckets(len(ratings))
    graph = Graph()
    found = [
        graph.add(_find_repeats, ratings.shape, *bucket_parts)
        for bucket_parts in consume_and_shuffle(
            runner, list(ratings.parts), n_buckets, _hash_pairs, n_buckets, columns=2
        )
    ]
    (repeats,) = runner.persist(graph, [graph.merge(_merge_repeats, found)])
    n_repeats = runner.gather([repeats])[0].total
    if not n_repeats:
        return ratings
    superseded = mark_rows(runner, ratings.parts, _candidates, _hash_pairs, _superseded, repeats)
    dropped = replace(ratings, parts=list(ratings.parts))
    dropped = dropped.consume_filtering(runner, superseded, keep=True)
    latest = ratings.consume_filtering(runner, superseded, keep=False)
    return replace(latest, repeats=n_repeats, superseded=dropped.parts)
