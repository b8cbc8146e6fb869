"""An item's audience: the users who are likeliest to take it.

List scores are scaled for each user, so they do not compare users. An audience adds up evidence
instead. Let s_ji be the list score of the item i for someone who has only the item j, and z_ji the
same, standardized over the j of all training pairs. With w_uj the weight of j in u's history::

    score_ui = sum_j w_uj (1 + 3 z_ji)

The 1 counts the user's activity, and z how well their items lead to i. For one item, that is one
product of the sparse matrix of histories and a vector.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.batches import Batches
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.data.time_units import SECONDS_A_DAY
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.kernels.cpu.spmm import spmm_csr
from bsvd_dask.kernels.cpu.topk import TopK
from bsvd_dask.kernels.memory import aligned_columns
from bsvd_dask.model.model import Model
from bsvd_dask.model.score_spec import ScoreSpec
from bsvd_dask.scores.score import Score
from bsvd_dask.serving.batches import Selection, UserBatch, map_users, need_ratings
from bsvd_dask.serving.id_tables import select_known
from bsvd_dask.serving.listing import ListColumns, Listing, consume_concatenating

# These two were chosen on validation cuts of Online Retail and MovieLens 1M.
_TASTE = 3  # the weight of z
_HALF_LIFE = 180 * SECONDS_A_DAY  # of an event's weight, unless the model has its own
_MAX_PAIRS = 2**22  # of an item of a history and a wanted item, in one pass over the users
_ENTRIES_AT_A_TIME = 2**17  # whose weights stay in the processor's cache


def _score_of_single_items(model: Model) -> Score:
    """Return the score of a user for each item, whose whole history is a liking for that item."""
    confidence, n_items = model[ListModel].confidence, model.shape[1]
    liking = (
        (confidence.types.unit or 1) if confidence.events else confidence.mean + confidence.scale
    )
    histories = CSR.one_per_row(np.arange(n_items), np.full(n_items, liking, np.float32))
    return model.score(ScoreSpec(), np.full(n_items, -1), histories)


def _evidence(single: Score, counts: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Return 1 + 3 z, with a row for each item of the model and a column for each of `items`."""
    order = np.argsort(items)
    columns = np.tile(items[order].astype(np.uint32), len(counts))
    pairs = CSR(
        np.arange(len(counts) + 1) * len(items), columns, np.empty(len(columns), np.float32)
    )
    scores = np.empty((len(items), len(counts)))
    scores[order] = single.at(pairs).reshape(len(counts), len(items)).T
    scores -= scores[:, :1].copy()  # so that equal scores give exactly 0
    shares = counts / max(counts.sum(), 1)
    scores -= (scores * shares).sum(axis=1, keepdims=True)
    deviations = np.sqrt((scores**2 * shares).sum(axis=1, keepdims=True))
    z = scores / np.where(deviations > 0, deviations, np.inf)
    return (1 + _TASTE * z.T).astype(np.float32)


def _weights(confidence: Confidence, history: CSR) -> np.ndarray:
    """Return w for each entry. Older events count less, since their users may have left."""
    if confidence.half_life is None and not confidence.positions:
        confidence = confidence._replace(half_life=_HALF_LIFE)
    return confidence.for_scoring(history)


class _Entries(NamedTuple):
    """Users in the audiences of items."""

    items: np.ndarray  # positions among the wanted items
    users: np.ndarray  # rows of the model
    scores: np.ndarray

    def best(self, n: int) -> ListColumns:
        """Return each item's best `n`. Of equal scores, the lower user comes first."""
        order = np.lexsort((self.users, -self.scores, self.items))
        items = self.items[order]
        ranks = np.arange(1, len(items) + 1) - np.searchsorted(items, items)
        kept = order[ranks <= n]
        return ListColumns(self.items[kept], self.users[kept], ranks[ranks <= n], self.scores[kept])


def _best_of_batch(
    batch: UserBatch, model: Model, items: np.ndarray, evidence: np.ndarray, n: int
) -> ListColumns:
    history, confidence = batch.history, model[ListModel].confidence
    evidence = aligned_columns(evidence)
    scores = np.empty((len(items), len(history)), np.float32)
    pieces = Batches(len(history), len(history.indices) // _ENTRIES_AT_A_TIME + 1)
    for rows, piece in zip(pieces.slices, history.split(pieces.bounds), strict=True):
        sums = spmm_csr(piece.indptr, piece.indices, _weights(confidence, piece), evidence)
        scores[:, rows] = sums[:, : len(items)].T
    for left_out in model.excluded(history, exclude_seen=True), batch.marked:
        by_item = left_out.transposed(model.shape[1], items)
        scores[by_item.rows, by_item.indices] = -np.inf
    is_candidate = scores > -np.inf
    if n < len(history):
        is_candidate &= scores >= np.partition(scores, -n)[:, -n, None]
    owners, users = np.nonzero(is_candidate)
    return _Entries(owners, batch.rows[users], scores[owners, users].astype(np.float64)).best(n)


class Audiences:
    """A job that finds the best `n` users for each of some items."""

    def __init__(
        self, model: Model, items: object, n: int, history: Ratings | None, runner: Runner
    ) -> None:
        if ListModel not in model:
            raise InputError(
                "recommend_users needs the list model. Fit with ranking=True.", "ranking"
            )
        need_ratings(model, history)
        self.model, self.n, self.history = model, n, history
        self.items = select_known(model.items, items, "item")
        self.runner = runner.for_job(history, n_scores=model.shape[0] * len(self.items))

    def _of(self, items: Selection, single: Score) -> ListColumns:
        """Find the audiences of some of the items, in one pass over the users."""
        model, runner, n_users = self.model, self.runner, self.model.shape[0]
        evidence = _evidence(single, model.items.counts, items.rows)
        entries = int(model.users.counts.sum()) + n_users * len(items)
        batches = Batches.of(n_users, entries, entries, runner)
        everyone = Selection(model.users.ids.values, np.arange(n_users))
        results = map_users(
            _best_of_batch,
            *(model, everyone, batches, self.history, runner),
            send_inputs=lambda: [runner.send([items.rows, evidence, self.n])] * batches.count,
        )
        found = [next(results)]
        for more in results:
            found.append(more)
            if sum(len(each.owner) for each in found) > 2 * max(self.n * len(items), _MAX_PAIRS):
                found = [self._merged(found)]
        return self._merged(found)

    def _merged(self, parts: list[ListColumns]) -> ListColumns:
        joined = consume_concatenating(parts, [0] * len(parts))
        return _Entries(joined.owner, joined.listed, joined.score).best(self.n)

    def listings(self) -> Iterator[Listing]:
        """Yield the audiences, a few items at a time. Without items, that is one empty table."""
        model, size = self.model, max(_MAX_PAIRS // self.model.shape[1], 1)
        single = _score_of_single_items(model)
        for first in range(0, max(len(self.items), 1), size):
            items = self.items.cut(slice(first, first + size))
            nothing = ListColumns.of(TopK(np.empty((0, 0)), np.empty((0, 0), np.int64)))
            yield Listing(
                self._of(items, single) if len(items) else nothing,
                ("item", "user"),
                items,
                (model.items, model.users),
            )
