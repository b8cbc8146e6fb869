"""All users' histories as the list model takes them: their partitions, and statistics of items."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.batches import Batches
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.runner import power_of_two
from bsvd_dask.item_item.confidence import Confidence, decay
from bsvd_dask.kernels.cpu.sorting import bincount

_PARTITION_ENTRIES = 2**21
# A partition's tasks return a row for every item, so it has at least this many entries for each.
_MIN_ENTRIES_PER_ITEM = 32
_MAX_PARTITIONS = 2**10
_TREND_PRIOR = 3  # Each item counts as having this many more users, with no trend.


def partitions_for(shape: tuple[int, int], n_entries: int) -> Batches:
    """Choose the partitions from the data alone, so that sums have one order on any cluster."""
    size = max(_PARTITION_ENTRIES, _MIN_ENTRIES_PER_ITEM * shape[1])
    return Batches(shape[0], power_of_two(min(n_entries / size, shape[0], _MAX_PARTITIONS)))


class ItemCounts(NamedTuple):
    """Two float32 numbers for each item."""

    users: np.ndarray
    likes: np.ndarray  # the users who like it


def count_items(pairs: CSR, n_items: int, confidence: Confidence) -> np.ndarray:
    """Return the fields of `ItemCounts` for one matrix, as the rows of an integer array."""
    users = bincount(pairs.indices, n_items)
    if confidence.events:
        return np.stack([users, users])
    # One count over twice the columns is quicker than selecting the likes first.
    by_liking = bincount(2 * pairs.indices + confidence.liked(pairs), 2 * n_items)
    return np.stack([users, by_liking[1::2]])


def _decayed_counts(
    part: CSR, n_items: int, now: float, half_lives: Sequence[float], between: tuple[float, float]
) -> np.ndarray:
    """Return each item's number of users, and below that the same under each half-life."""
    assert part.times is not None
    counted = ~((part.times < between[0]) | (part.times >= between[1]))
    items, times = part.indices[counted].astype(np.intp), part.times[counted]
    decayed = [np.bincount(items, decay(times, now, each), n_items) for each in half_lives]
    return np.stack([np.bincount(items, minlength=n_items), *decayed])


def item_counts(histories: UserMatrix, confidence: Confidence) -> ItemCounts:
    """Count each item's users and likes."""
    counts = histories.reduce(count_items, histories.n_items, confidence)
    return ItemCounts(*counts.astype(np.float32))


def item_trends(
    histories: UserMatrix, now: float, half_lives: Sequence[float], between: tuple[float, float]
) -> np.ndarray:
    """Return `ListModel.trend` for each half-life, as (half-lives, items).

    A trend is an item's exponentially decayed number of users over its plain number, with
    additive smoothing. It is 1 for an item that keeps pace with all items. Only the pairs
    `between` two times count, the second excluded. A user counts once for an item, at their latest
    time, so that nobody can push one by repeating an event.
    """
    sums = histories.reduce(_decayed_counts, histories.n_items, now, half_lives, between)
    counts, decayed = sums[0], sums[1:]
    recent = decayed * (counts.sum() / decayed.sum(axis=1, keepdims=True))
    trends: np.ndarray = (recent + _TREND_PRIOR) / (counts + _TREND_PRIOR)
    return trends.astype(np.float32)
