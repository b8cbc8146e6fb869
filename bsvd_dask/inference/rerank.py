"""Re-ranking: ordering each user's own candidates by the scores that `recommend` gives them.

The pairs are grouped by user, into the batches that `Recommendations` runs. A batch's candidates
are a CSR matrix whose columns are positions in the `Selection` of all candidate items.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import EncodedRatings, encode_source
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.graph import Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputWarning, NoRatingsError
from bsvd_dask.inference.batches import (
    ENTRIES_PER_RESULT,
    Batches,
    Selection,
    UserBatch,
    ratings_by_batch,
)
from bsvd_dask.inference.listing import ListColumns, with_details
from bsvd_dask.inference.popularity import steered
from bsvd_dask.inference.queries import select_ids
from bsvd_dask.inference.recommend import Recommendations
from bsvd_dask.inference.score_terms import score_pairs
from bsvd_dask.inference.top_n import TopNQuery
from bsvd_dask.io.chunk import Source
from bsvd_dask.io.ids import Ids
from bsvd_dask.kernels.csr import indptr_from_counts
from bsvd_dask.kernels.sorting import take
from bsvd_dask.model.model import Model, Side

_SCORES_PER_PAIR = 128  # a pair takes about as long as so many scores in a search


def best_first(counts: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the stable order by falling score within each run of `counts[n]` consecutive scores.

    This is `np.lexsort`, but many times quicker, because NumPy sorts plain integers with SIMD. Each
    key holds the run's number, then the score rounded to the bits that are left, then its position.
    """
    if not len(scores):
        return np.empty(0, np.int64)
    position_bits = len(scores).bit_length()
    score_bits = min(63 - position_bits - len(counts).bit_length(), 50)
    distances = scores.max() - scores
    distances *= (2**score_bits - 1) / max(distances.max(), 1e-100)
    keys = distances.astype(np.int64)
    keys |= np.repeat(np.arange(len(counts)) << score_bits, counts)
    keys <<= position_bits
    keys |= np.arange(len(keys))
    keys.sort()
    order = keys & (2**position_bits - 1)

    # Scores that were rounded to the same key are in the order of their positions. Sort them again.
    keys >>= position_bits
    ties = np.flatnonzero(keys[1:] == keys[:-1])
    if (scores[order[ties]] < scores[order[ties + 1]]).any():
        tied = np.union1d(ties, ties + 1)
        order[tied] = order[tied][np.lexsort((-scores[order[tied]], keys[tied]))]
    return order


def rerank_rows(
    model: Model, batch: UserBatch, query: TopNQuery, candidates: CSR, item_rows: np.ndarray
) -> ListColumns:
    """Return the lists of a batch of users. Column c of `candidates` is the item `item_rows[c]`."""
    model = steered(model, query.popularity)
    columns = np.where(item_rows >= 0, item_rows, model.shape[1]).astype(np.uint32)
    if query.exclude_seen:
        seen = batch.seen().contains(candidates.rows, take(columns, candidates.indices))
        candidates = candidates.where(~seen)
    pairs = CSR(candidates.indptr, take(columns, candidates.indices), candidates.data)
    scores = score_pairs(model, batch.rows, batch.history, pairs, query)

    lengths = np.minimum(pairs.counts, query.n)
    kept = indptr_from_counts(lengths)
    ranks = np.arange(1, kept[-1] + 1)
    ranks -= np.repeat(kept[:-1], lengths)
    order = best_first(pairs.counts, scores)
    if len(ranks) < len(order):
        order = order.take(np.repeat(pairs.indptr[:-1] - 1, lengths) + ranks)
    listed = candidates.indices.take(order)
    owners = np.repeat(np.arange(len(lengths)), lengths)
    lists = ListColumns(owners, listed, ranks, scores.take(order))
    return with_details(model, batch, query, lists, item_rows.take(listed))


class _Selected(NamedTuple):
    """The users, or the items, of the candidates."""

    selection: Selection  # in the model's order, and then those that it has not seen
    positions: np.ndarray  # of each code of the source, in `selection`

    @classmethod
    def of(cls, side: Side, ids: Ids, name: str) -> "_Selected":
        rows = side.ids.locate(ids.values)
        keys = np.where(rows >= 0, rows, len(side.ids) + np.arange(len(rows)))
        _, firsts, positions = np.unique(keys, return_index=True, return_inverse=True)
        if rows.min(initial=0) >= 0:
            return cls(Selection(side.ids.values.take(rows[firsts]), rows[firsts]), positions)
        return cls(select_ids(side, ids.values.take(firsts), name), positions)


class Reranking(Recommendations):
    """The lists of the users of `source`, each made of that user's items there."""

    make_lists = staticmethod(rerank_rows)

    def __init__(
        self,
        model: Model,
        source: Source,
        query: TopNQuery,
        history: Ratings | None,
        runner: Runner,
    ) -> None:
        self.model, self.source, self.runner = model, source, runner.for_job(source)
        pairs = self.runner.retrying(self._read)
        self._unused_pairs: EncodedRatings | None = pairs
        users = _Selected.of(model.users, pairs.ids[0], "users")
        items = _Selected.of(model.items, pairs.ids[1], "items")
        self._positions = [users.positions, items.positions]
        self.items = items.selection
        if n_unknown := np.count_nonzero(self.items.rows < 0):
            message = (
                f"The model has not seen {n_unknown:,} of the {len(self.items):,} candidate items. "
                "They are scored as items that nobody has, and their rows have known = false."
            )
            warnings.warn(InputWarning(message), stacklevel=3)
        self._set_users(users.selection, query, history)
        self.inputs += source.paths
        entries = model.users.counts[self.selection.rows].sum() + ENTRIES_PER_RESULT * len(pairs)
        work = _SCORES_PER_PAIR * len(pairs)
        self.batches = Batches.of(len(self.selection), entries, work, self.runner)

    def _read(self) -> EncodedRatings:
        ids = self.model.users.ids, self.model.items.ids
        try:
            return encode_source(self.source, self.runner, ids)
        except NoRatingsError:  # no candidates give no lists
            users, items = (Ids(each.values[:0], each.numeric) for each in ids)
            return EncodedRatings((users, items), [], [], timed=False)

    def _batch_inputs(self) -> Sequence[Sequence[Handle]]:
        assert self.items is not None
        # A second call comes after a worker was lost, and perhaps some of the pairs with it.
        pairs, self._unused_pairs = self._unused_pairs, None
        pairs = self._read() if pairs is None else pairs
        if len(pairs):
            candidates = ratings_by_batch(pairs, self._positions, self.batches, self.runner)
        else:
            candidates = self.runner.send([CSR.empty(0)])
        (item_rows,) = self.runner.send([self.items.rows])
        return [(matrix, item_rows) for matrix in candidates]
