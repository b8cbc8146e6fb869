"""F, the matrix of forward transitions: how often one item follows another in a user's history.

It is a first-order Markov chain between baskets that also counts later baskets, with less weight
(the sequential rules of Ludewig and Jannach 2018). Like G, it is normalized by the items' numbers
of users, and each row keeps its largest entries. A pair counts once, at its latest time.
"""

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.runner import Runner
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.kernels.cpu.gram import unpack_largest
from bsvd_dask.kernels.cpu.sequences import Sequences, largest_transitions
from bsvd_dask.kernels.dispatch import best_first
from bsvd_dask.kernels.memory import indptr_from_counts

_GAP_WEIGHTS = np.append(0, 1 / np.arange(1, 11)).astype(np.float32)  # by baskets in between
_REACH = 128  # At most this many later items count for each event.
_ROW_ENTRIES = 96
_POWER = 0.3  # An entry is divided by this power of each of its two items' numbers of users.
# F is counted in one process, from so many of the latest events in all, or for each item.
_MIN_EVENTS, _EVENTS_PER_ITEM = 2**20, 64


def sequence_limit(counts: np.ndarray, n_items: int) -> int:
    """Return how many of each user's latest pairs F can afford, given the users' `counts`."""
    with_more = len(counts) - np.bincount(counts).cumsum()  # the users with more than each count
    budget = max(_MIN_EVENTS, _EVENTS_PER_ITEM * n_items)
    return max(int(np.searchsorted(with_more.cumsum(), budget, "right")), 2)


def latest_first(pairs: CSR, limit: int, confidence: Confidence) -> CSR:
    """Return each row's latest `limit` events, latest first, with their strengths."""
    assert pairs.times is not None
    weighted = CSR(pairs.indptr, pairs.indices, confidence.all_strengths(pairs), pairs.times)
    if not (counted := (weighted.data > 0) & np.isfinite(pairs.times)).all():
        weighted = weighted.where(counted)
    assert weighted.times is not None
    order, lengths = best_first(weighted.counts, weighted.times), np.minimum(weighted.counts, limit)
    indptr = indptr_from_counts(lengths)
    if (n_kept := int(indptr[-1])) < len(order):
        skipped = np.repeat(weighted.indptr[:-1] - indptr[:-1], lengths)
        order = order[np.arange(n_kept, like=order) + skipped]
    return CSR(indptr, *(array.take(order) for array in weighted.arrays))


def gather_sequences(histories: UserMatrix, limit: int, confidence: Confidence) -> CSR:
    """Bring the result of `latest_first` for all users into this process."""
    return CSR.stack(*histories.compute(latest_first, limit, confidence))


def transitions(
    latest: CSR, counts: np.ndarray, items: np.ndarray, runner: Runner, *, backward: bool = False
) -> CSR:
    """Return the rows `items` of F or, if `backward`, of its transpose.

    `latest` comes from `latest_first`, and `counts` are all items' numbers of users.
    """
    assert latest.times is not None
    steps = np.ones(len(latest.times), np.int64)
    steps[1:] = latest.times[1:] != latest.times[:-1]
    steps[latest.indptr[:-1][latest.counts > 0]] = len(_GAP_WEIGHTS)
    baskets, flip = steps.cumsum(), slice(None, None, 1 if backward else -1)
    sizes = np.diff(np.flatnonzero(steps), append=len(steps))[flip]
    # The items of a basket share its weight, as they do in a history.
    weights = latest.data[flip] * np.repeat(sizes.astype(np.float32) ** -0.5, sizes)
    sequences = Sequences(
        latest.indices[flip].copy(), weights, baskets if backward else -baskets[flip]
    )
    follows = np.repeat(sizes.cumsum().astype(np.uint32), sizes)

    scales = np.maximum(counts, 1) ** np.float32(-_POWER)
    events = CSR.one_per_row(sequences.items, weights).transposed(len(counts), items)
    values = events.data * np.repeat(scales[items], events.counts)
    occurrences = CSR(events.indptr, follows[events.indices], values)

    def rows(some: CSR) -> CSR:
        k = min(_ROW_ENTRIES, len(counts))
        best = largest_transitions(some.triple, sequences, _GAP_WEIGHTS, _REACH, scales, k)
        return CSR(*unpack_largest(best))

    n_tasks = max(runner.threads(), len(items) >> 14)
    bounds = np.linspace(0, len(items), n_tasks + 1).astype(int).tolist()
    return CSR.stack(*runner.map(rows, occurrences.split(bounds)))
