"""Explanations: the share of a list score that comes from each item of the user's history.

The personal terms of a score are linear in the history, so each of its items adds an exact amount.
The rest of the score is popularity, the user's features, the predicted rating in a blend, and any
other dense term that has no `Projection`.
"""

from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.factors.part import lowest_liked
from bsvd_dask.model.model import Model
from bsvd_dask.serving.batches import UserBatch
from bsvd_dask.serving.top_n import TopNQuery

_TERMS_AT_A_TIME = 2**19  # bounds the memory of `main_reasons`


def _numbered(history: CSR) -> CSR:
    """Return the entries of `history` as `Score.contributions` takes them."""
    return CSR(history.indptr, history.indices, np.arange(len(history.indices), dtype=np.uint32))


class Explanation(NamedTuple):
    """One score, decomposed into the contributions of the items in the user's history."""

    items: np.ndarray  # the rows of the user's items, by falling contribution
    contributions: np.ndarray  # float64
    rest: float  # the score minus the sum of the contributions


def explain(model: Model, user: UserBatch, item: int, query: TopNQuery) -> Explanation:
    """Take apart the score of the item at row `item`, for a batch of one user."""
    pair = CSR.one_per_row(np.array([item]))
    score = model.score(query.spec(known=bool(user.rows[0] >= 0)), user.rows, user.history)
    entries = _numbered(user.history)
    contributions = score.contributions(entries, np.array([item])).astype(np.float64)
    order, rest = np.argsort(-contributions, kind="stable"), score.at(pair)[0] - contributions.sum()
    return Explanation(entries.indices[order], contributions[order], rest)


def _best_columns(matrix: CSR, floors: np.ndarray) -> np.ndarray:
    """Return the first column with each row's greatest value, or -1 if none exceeds its floor."""
    matrix = matrix.where(matrix.data > np.repeat(floors, matrix.counts))
    best, filled = np.full(len(matrix), -1), matrix.counts > 0
    maxima = matrix.reduce_rows(np.maximum, matrix.data, 0)
    tied = matrix.where(matrix.data == np.repeat(maxima, matrix.counts))
    best[filled] = tied.indices[tied.indptr[:-1][filled]]
    return best


def main_reasons(
    model: Model, batch: UserBatch, query: TopNQuery, owners: np.ndarray, items: np.ndarray
) -> np.ndarray:
    """Return the row of the liked item that adds most to each pair's score, or else -1.

    That item must add more than popularity does. Nearly any item adds a little to a best-seller,
    which would be listed without it too.

    Pair n is of the user at position `owners[n]` in the batch, and the item at row `items[n]`,
    which is -1 where no reason is wanted.
    """
    is_known, reasons = batch.rows >= 0, np.full(len(owners), -1)
    pairs = np.flatnonzero(is_known[owners] & (items >= 0))
    if not len(pairs):
        return reasons
    history = batch.history.take(np.flatnonzero(is_known))
    score = model.score(query.spec(known=True), batch.rows[is_known], history)
    liked = _numbered(history).where(history.data >= np.float32(lowest_liked(model)))
    users = (is_known.cumsum() - 1)[owners[pairs]]  # their positions among the known ones
    n_terms = int(liked.counts[users].sum()) + len(pairs) * score.width
    for at in np.array_split(np.arange(len(pairs)), n_terms // _TERMS_AT_A_TIME + 1):
        entries = liked.take(users[at])
        values = score.contributions(entries, items[pairs[at]])
        floors = score.popularity(users[at], items[pairs[at]]).clip(0)
        reasons[pairs[at]] = _best_columns(CSR(entries.indptr, entries.indices, values), floors)
    return reasons
