"""Explanations: the share of a list score that comes from each item of the user's history.

The personal part of a score is linear in the history (model/list_model.py). So the history's item j
adds exactly this to the score of item i::

    gain x_j (V_j diag(spectrum) V_i' + sparse R_ji) output_scale_i

The rest of the score is popularity, the user's features and, in a blend, the predicted rating.
"""

from typing import NamedTuple

import numpy as np

from bsvd_dask.data.batches import Batches
from bsvd_dask.data.csr import CSR
from bsvd_dask.inference.batches import UserBatch
from bsvd_dask.inference.score_terms import score_pairs
from bsvd_dask.inference.top_n import TopNQuery
from bsvd_dask.kernels.cpu.csr import find_entries
from bsvd_dask.kernels.cpu.sddmm import sampled_dots
from bsvd_dask.model.model import Model

_TERMS_AT_A_TIME = 2**19  # bounds the memory of `main_reasons`


def _scaled_histories(model: Model, rows: np.ndarray, history: CSR) -> CSR:
    """Return each user's history weights x, times their gain. An unknown user gets zeros."""
    assert model.scoring_lists is not None
    profiles = model.profiles(rows, history)
    gain = np.where(rows >= 0, model.scoring_lists.coefficients(profiles).gain, 0)
    x = profiles.weights
    return CSR(x.indptr, x.indices, x.data * np.repeat(gain, x.counts))


def _contributions(model: Model, histories: CSR, items: np.ndarray) -> np.ndarray:
    """Return what each entry of row n of the scaled `histories` adds to the score of `items[n]`."""
    lists = model.scoring_lists
    assert lists is not None
    targets = lists.vectors[items] * lists.spectrum
    links = sampled_dots(histories.indptr, histories.indices, targets, lists.input_vectors)
    neighbors, columns = lists.neighbors, np.repeat(items, histories.counts)
    positions, found = find_entries(neighbors.indptr, neighbors.indices, histories.indices, columns)
    links[found] += lists.settings.sparse * neighbors.data[positions[found]]
    links *= histories.data
    links *= lists.output_scales.take(columns)
    return links


class Explanation(NamedTuple):
    """One score, decomposed into the contributions of the items in the user's history."""

    items: np.ndarray  # the rows of the user's items, by falling contribution
    contributions: np.ndarray  # float64
    rest: float  # the score minus the sum of the contributions


def explain(model: Model, user: UserBatch, item: int, query: TopNQuery) -> Explanation:
    """Take apart the score of the item at row `item`, for a batch of one user."""
    pair = CSR(np.array([0, 1]), np.array([item], np.uint32), np.ones(1, np.float32))
    (score,) = score_pairs(model, user.rows, user.history, pair, query)
    history = _scaled_histories(model, user.rows, user.history)
    contributions = _contributions(model, history, np.array([item])).astype(np.float64)
    order = np.argsort(-contributions, kind="stable")
    return Explanation(history.indices[order], contributions[order], score - contributions.sum())


def _best_columns(matrix: CSR) -> np.ndarray:
    """Return the first column with each row's greatest value, or -1 if that is not positive."""
    matrix, best = matrix.where(matrix.data > 0), np.full(len(matrix), -1)
    filled = matrix.counts > 0
    maxima = np.maximum.reduceat(matrix.data, matrix.indptr[:-1][filled])
    tied = matrix.where(matrix.data == np.repeat(maxima, matrix.counts[filled]))
    best[filled] = tied.indices[tied.indptr[:-1][filled]]
    return best


def main_reasons(
    model: Model, batch: UserBatch, owners: np.ndarray, items: np.ndarray
) -> np.ndarray:
    """Return the row of the liked item that adds most to each pair's score, or -1 if none adds.

    Pair n is of the user at position `owners[n]` in the batch, and the item at row `items[n]`,
    which is -1 for an unknown item.
    """
    assert model.lists is not None
    liked = _scaled_histories(model, batch.rows, batch.history)
    liked = liked.where(model.lists.confidence.liked(batch.history))
    n_terms = int(liked.counts[owners].sum()) + len(owners) * model.lists.vectors.shape[1]
    reasons = np.empty(len(owners), np.int64)
    for part in Batches(len(owners), n_terms // _TERMS_AT_A_TIME + 1).slices:
        histories = liked.take(owners[part])
        values = _contributions(model, histories, items[part].clip(0))
        reasons[part] = _best_columns(CSR(histories.indptr, histories.indices, values))
    return np.where(items >= 0, reasons, -1)
