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

Scores: TypeAlias = dict[str, float | None]  # by name; a mean over no users is None


def ranking_metrics(top_items: np.ndarray, relevant: CSR, n: int) -> np.ndarray:
    """Return each user's metrics at the cutoff `n`, as an array (n_users, len(METRICS)).

    `top_items` has a row of at most `n` items for each user, best first and padded with -1.
    `relevant` has a row for each user too, with at least one entry.
    """
    n_users, length = top_items.shape
    users = np.repeat(np.arange(n_users), length)
    hits = relevant.contains(users, top_items.ravel()).reshape(n_users, length)
    n_hits = hits.sum(axis=1)
    max_hits = np.minimum(relevant.counts, n)

    discounts = 1 / np.log2(np.arange(max(length, max_hits.max(initial=0))) + 2)
    dcg = (hits * discounts[:length]).sum(axis=1)
    ideal_dcg = discounts.cumsum()[max_hits - 1]
    precision_at_hits = hits * hits.cumsum(axis=1) / np.arange(1, length + 1)
    average_precision = precision_at_hits.sum(axis=1) / max_hits
    columns = n_hits / n, n_hits / relevant.counts, dcg / ideal_dcg, average_precision
    return np.stack(columns, axis=1)
