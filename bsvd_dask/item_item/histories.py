"""All users' histories as the list model takes them: their partitions, and statistics of items."""

from typing import NamedTuple

import numpy as np

from bsvd_dask.data.batches import Batches
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.runner import Runner, power_of_two
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.kernels.dispatch import bincount, column_sums

_PARTITION_ENTRIES = 2**21
# A partition's tasks return a row for every item, so it has at least this many entries for each.
_MIN_ENTRIES_PER_ITEM = 32
_MAX_PARTITIONS = 2**10


def partitions_for(shape: tuple[int, int], n_entries: int, runner: Runner) -> Batches:
    """Choose the partitions of users. On GPUs they are as large as a task can be.

    Otherwise they depend on the data alone, so that sums have one order on any cluster.
    """
    size = max(_PARTITION_ENTRIES, _MIN_ENTRIES_PER_ITEM * shape[1])
    size = runner.partition_size(n_entries) if runner.uses_gpu else size
    return Batches(shape[0], power_of_two(min(n_entries / size, shape[0], _MAX_PARTITIONS)))


class ItemCounts(NamedTuple):
    """Two float32 numbers for each item. A user counts by `Confidence.strengths`."""

    users: np.ndarray
    likes: np.ndarray  # the users who like it


def count_items(pairs: CSR, n_items: int, confidence: Confidence) -> np.ndarray:
    """Return the fields of `ItemCounts` for one matrix, as the rows of an array."""
    if (strengths := confidence.strengths(pairs)) is not None:
        return np.stack([column_sums(pairs.indices, strengths[None], n_items)[:, 0]] * 2)
    users = bincount(pairs.indices, n_items)
    if confidence.events:
        return np.stack([users, users]).astype(np.float64)
    # One count over twice the columns is quicker than selecting the likes first.
    by_liking = bincount(2 * pairs.indices + confidence.liked(pairs), 2 * n_items)
    return np.stack([users, by_liking[1::2]])


def rounded_sums(pairs: CSR, values: np.ndarray) -> np.ndarray:
    """Return each row's sum of float32 `values` as an integer, which is the same on any device."""
    return np.rint(pairs.row_sums(values.astype(np.float64))).astype(np.int64)


def row_degrees(pairs: CSR, confidence: Confidence) -> np.ndarray:
    """Return each user's number of items, which count by `Confidence.strengths`, rounded."""
    if (strengths := confidence.strengths(pairs)) is None:
        return pairs.counts
    return rounded_sums(pairs, strengths)


def user_degrees(histories: UserMatrix, confidence: Confidence) -> np.ndarray:
    """Return `row_degrees` for all users."""
    if not confidence.events:
        return histories.counts
    return np.concatenate(histories.compute(row_degrees, confidence))


def item_counts(histories: UserMatrix, confidence: Confidence) -> ItemCounts:
    """Count each item's users and likes."""
    counts = histories.reduce(count_items, histories.n_items, confidence)
    return ItemCounts(*counts.astype(np.float32))
