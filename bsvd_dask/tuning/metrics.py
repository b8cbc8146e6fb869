"""Top-N ranking metrics with binary relevance: precision, recall, NDCG and average precision.

NDCG is normalised discounted cumulative gain (Järvelin and Kekäläinen 2002). Let a user have R
relevant items, and let hit_k be 1 if the item at rank k = 1..n is one of them. Then::

    precision = sum(hit_k) / n
    recall    = sum(hit_k) / R
    ndcg      = sum(hit_k / log2(k + 1)) / (the same sum for min(R, n) hits at the top)
    map       = sum(hit_k * precision at k) / min(R, n)

The last is the user's average precision, whose mean over users is MAP.
"""

from typing import TypeAlias

import numpy as np

from bsvd_dask.data.csr import CSR

METRICS = "precision", "recall", "ndcg", "map"
LIST_LENGTH = 10  # Lists of this length are scored, unless the user asks for another.
STANDARD_ERRORS = 2  # A gain is significant if it exceeds this many standard errors.

Scores: TypeAlias = dict[str, float | None]  # by name; a mean over no users is None


def ndcg(users: np.ndarray, ranks: np.ndarray, n_relevant: np.ndarray, n: int) -> np.ndarray:
    """Return each user's NDCG at the cutoff `n`, or NaN for one who has no relevant item.

    The list of `users[k]` has a relevant item at `ranks[k]`, counted from 0. `n_relevant` has each
    user's number of relevant items, listed or not.
    """
    max_hits, is_listed = np.minimum(n_relevant, n), ranks < n
    users, ranks = users[is_listed], ranks[is_listed]
    discounts = 1 / np.log2(np.arange(max(ranks.max(initial=0) + 1, max_hits.max(initial=0))) + 2)
    ideal_dcg = np.append(np.nan, discounts.cumsum())[max_hits]
    values: np.ndarray = np.bincount(users, discounts[ranks], len(n_relevant)) / ideal_dcg
    return values


def find_hits(top_items: np.ndarray, relevant: CSR) -> np.ndarray:
    """Return which of `top_items` are `relevant`. Both have a row for each user. A gap is -1."""
    n_users, length = top_items.shape
    users = np.repeat(np.arange(n_users), length)
    return relevant.contains(users, top_items.ravel()).reshape(n_users, length)


def ndcg_of_lists(top_items: np.ndarray, relevant: CSR, n: int) -> np.ndarray:
    """Return `ndcg` for the lists `top_items`, which are as for `ranking_metrics`."""
    users, ranks = np.nonzero(find_hits(top_items, relevant))
    return ndcg(users, ranks, relevant.counts, n)


def ranking_metrics(top_items: np.ndarray, relevant: CSR, n: int) -> dict[str, np.ndarray]:
    """Return each user's `METRICS` at the cutoff `n`, by name.

    `top_items` has a row of at most `n` items for each user, best first and padded with -1.
    `relevant` has a row for each user too, with at least one entry.
    """
    hits = find_hits(top_items, relevant)
    n_hits, (users, ranks) = hits.sum(axis=1), np.nonzero(hits)
    precision_at_hits = hits * hits.cumsum(axis=1) / np.arange(1, hits.shape[1] + 1)
    return {
        "precision": n_hits / n,
        "recall": n_hits / relevant.counts,
        "ndcg": ndcg(users, ranks, relevant.counts, n),
        "map": precision_at_hits.sum(axis=1) / np.minimum(relevant.counts, n),
    }


def standard_error(values: np.ndarray, ddof: int = 0) -> float:
    """Return the standard error of the mean of independent `values`. `ddof` is as in NumPy."""
    return float(values.std(ddof=ddof) / np.sqrt(len(values)))
