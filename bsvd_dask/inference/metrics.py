"""How well lists of items match what users went on to like."""

import numpy as np

from bsvd_dask.data.csr import CSR

METRICS = "precision", "recall", "ndcg", "map"


def measure(listed: np.ndarray, liked: CSR, n: int) -> np.ndarray:
    """Each user's `METRICS` at n. `listed` has their items, best first, and -1 for none."""
    users = np.repeat(np.arange(len(listed)), listed.shape[1])
    hits = liked.contains(users, listed.ravel()).reshape(listed.shape)
    ranks, possible = np.arange(1, listed.shape[1] + 1), np.minimum(liked.counts, n)
    gains = 1 / np.log2(np.arange(max(len(ranks), possible.max(initial=0))) + 2)
    found = hits.sum(axis=1)
    columns = (
        found / n,
        found / liked.counts,
        (hits * gains[: len(ranks)]).sum(axis=1) / gains.cumsum()[possible - 1],
        (hits * hits.cumsum(axis=1) / ranks).sum(axis=1) / possible,
    )
    return np.stack(columns, axis=1)
