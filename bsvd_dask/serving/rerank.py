"""Re-ranking: ordering each user's own candidates by the scores that `recommend` gives them.

The pairs are grouped by user, into the batches that `Recommendations` runs. A batch's candidates
are a CSR matrix whose columns are positions in the `Selection` of all candidate items.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bsvd_dask.data.batches import Batches
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.encoding import encode_source
from bsvd_dask.data.grouping import ratings_by_batch
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.graph import Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputWarning, NoRatingsError, warn
from bsvd_dask.io.chunk import Chunk, Source
from bsvd_dask.io.ids import Ids
from bsvd_dask.kernels.cpu.caps import admit
from bsvd_dask.kernels.cpu.sorting import best_first, take
from bsvd_dask.kernels.memory import indptr_from_counts
from bsvd_dask.model.model import Model, Side
from bsvd_dask.model.rows import take_or_zero
from bsvd_dask.serving.batches import ENTRIES_PER_RESULT, Selection, UserBatch
from bsvd_dask.serving.listing import ListColumns, with_details
from bsvd_dask.serving.lookup import select_ids
from bsvd_dask.serving.recommend import Recommendations
from bsvd_dask.serving.top_n import TopNQuery, score_pairs

_FEW_PAIRS = 2**15
_SCORES_PER_PAIR = 128  # a pair takes about as long as so many scores in a search


def rerank_rows(
    model: Model,
    batch: UserBatch,
    query: TopNQuery,
    candidates: CSR,
    item_rows: np.ndarray,
    passes: np.ndarray,
    marks: tuple[CSR, np.ndarray] | None = None,
) -> ListColumns:
    """Return the lists of a batch of users. Column c of `candidates` is the item `item_rows[c]`.

    `passes` marks the columns that pass the filters. `batch` has no column for a marked item that
    the model lacks. Where that matters, `marks` has all of the users' marks, and each candidate's
    column among them or -1.
    """
    columns = np.where(item_rows >= 0, item_rows, model.shape[1]).astype(np.uint32)
    if not passes.all():
        candidates = candidates.where(passes.take(candidates.indices))
    if not query.exclude_seen:  # The caller chose these pairs, and may well rank held-out ones.
        batch = batch._replace(marked=CSR.empty(len(candidates)))
    excluded = batch.excluded(model, exclude_seen=query.exclude_seen)
    if query.exclude_seen or len(excluded.indices):
        seen = excluded.contains(candidates.rows, take(columns, candidates.indices))
        if marks is not None and query.exclude_seen:
            marked, own = marks[0], marks[1][candidates.indices]
            seen |= (own >= 0) & marked.contains(candidates.rows, own.clip(0).astype(np.uint32))
        candidates = candidates.where(~seen)
    pairs = CSR(candidates.indptr, take(columns, candidates.indices), candidates.data)
    scores = score_pairs(model, batch.rows, batch.history, pairs, query)

    order = best_first(pairs.counts, scores)
    if query.caps is not None:
        ranked = candidates.indices.take(order)
        fits = admit(pairs.indptr, ranked, query.caps.limits(item_rows), query.n) > 0
        order, pairs = order[fits], pairs.where(fits)
    lengths = np.minimum(pairs.counts, query.n)
    kept = indptr_from_counts(lengths)
    ranks = np.arange(1, kept[-1] + 1)
    ranks -= np.repeat(kept[:-1], lengths)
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
    def of(cls, side: Side, ids: pa.Array, name: str) -> "_Selected":
        rows = side.ids.locate(ids)
        if rows.min(initial=0) >= 0:
            rows, positions = np.unique(rows, return_inverse=True)
            return cls(Selection(side.ids.values.take(rows), rows), positions)
        keys = np.where(rows >= 0, rows, len(side.ids) + np.arange(len(rows)))
        _, firsts, positions = np.unique(keys, return_index=True, return_inverse=True)
        return cls(select_ids(side, ids.take(firsts), name), positions)


def _one_small_chunk(source: Source, runner: Runner) -> tuple[Source, Chunk | None]:
    """Read a local source eagerly if it has only one part, to see whether it is small.

    Returns a source with the same data, and its chunk if it is a single one of at most `_FEW_PAIRS`
    pairs. Otherwise the chunk is None.
    """
    if runner.remote or len(source.parts) != 1 or not callable(read := source.parts[0]):
        return source, None
    chunks = read()
    is_small = len(chunks) == 1 and 0 < chunks[0].size <= _FEW_PAIRS
    return replace(source, parts=[chunks.copy]), chunks[0] if is_small else None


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
        self.model, self.runner = model, runner.for_job(source)
        self.source, chunk = _one_small_chunk(source, self.runner)
        self._prefetched_pairs: EncodedRatings | None = None
        self._one_batch: CSR | None = None
        if chunk is None or not self._plan_one_batch(chunk):
            self._plan_batches()
        # Seen candidates stay by default, which does not ask for repeats to be ranked first.
        self._set_users(self.selection, query._replace(repeats=False), history)
        self.inputs += source.paths

    def _select(self, user_ids: pa.Array, item_ids: pa.Array) -> Selection:
        """Look up the distinct ids of the source, and return the items."""
        users = _Selected.of(self.model.users, user_ids, "users")
        items = _Selected.of(self.model.items, item_ids, "items")
        self.selection, self.items = users.selection, items.selection
        self._positions = [users.positions, items.positions]
        return items.selection

    def _plan_one_batch(self, chunk: Chunk) -> bool:
        """Group a few pairs without tasks, whose overhead would dominate a request.

        Returns False if an id is unknown, since only `encode_source` brings those to one form.
        """
        user_ids, item_ids = chunk.column(0), chunk.column(1)
        items = self._select(user_ids.ids, item_ids.ids)
        if min(self.selection.rows.min(), items.rows.min()) < 0:
            return False
        rows = self._positions[0].astype(np.uint32).take(user_ids.codes)
        columns = self._positions[1].astype(np.uint32).take(item_ids.codes)
        shape, ones = (len(self.selection), len(items)), np.ones(len(rows), np.float32)
        self._one_batch = CSR.from_coo(shape, (rows, columns, ones)).distinct()
        self.batches = Batches(len(self.selection), 1)
        return True

    def _plan_batches(self) -> None:
        """Read and encode all the pairs, warn of unknown items, and choose the batches."""
        self._prefetched_pairs = pairs = self.runner.retrying(self._read)
        items = self._select(pairs.ids[0].values, pairs.ids[1].values)
        if n_unknown := np.count_nonzero(items.rows < 0):
            message = (
                f"The model has not seen {n_unknown:,} of the {len(items):,} candidate items. "
                "They are scored as items that nobody has, and their rows have known = false."
            )
            warn(InputWarning(message))
        if not len(pairs):
            self._one_batch = CSR.empty(0)
        n_seen = take_or_zero(self.model.users.counts, self.selection.rows).sum()
        entries, work = n_seen + ENTRIES_PER_RESULT * len(pairs), _SCORES_PER_PAIR * len(pairs)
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
        of_items = self.items.rows, self.query.filter.passes(self.items.ids, self.items.rows)
        if self._one_batch is not None:
            return [self.runner.send([self._one_batch, *of_items])]
        # The first call uses the pairs that planning has read. A later call is a retry after a
        # worker was lost, perhaps with some of those pairs, so it reads them again.
        pairs, self._prefetched_pairs = self._prefetched_pairs, None
        pairs = self._read() if pairs is None else pairs
        candidates = ratings_by_batch(pairs, self._positions, self.batches, self.runner).parts
        shared = self.runner.send(of_items)
        if (marks := self.model.marks) is None or self.items.rows.min() >= 0:
            return [(matrix, *shared) for matrix in candidates]
        columns, users = marks.items.locate(self.items.ids), self.selection.ids
        sent = self.runner.send((marks.of_users(users[s]), columns) for s in self.batches.slices)
        return [(matrix, *shared, own) for matrix, own in zip(candidates, sent, strict=True)]
