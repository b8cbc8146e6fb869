"""The option `diversity`: lists whose items are less alike, by maximal marginal relevance (MMR).

MMR re-ranks a pool of each user's best items. An item's relevance is its score, min-max scaled
within the pool. The similarity of two items is the cosine of neighbours.py, without its shrinkage.
"""

import numpy as np

from bsvd_dask.kernels.cpu import mmr
from bsvd_dask.kernels.cpu.caps import Limits
from bsvd_dask.kernels.cpu.topk import TopK
from bsvd_dask.serving.neighbours import Similarity
from bsvd_dask.serving.top_n import TopNQuery

_MIN_POOL = 100
_POOL_PER_RESULT = 5
# About the range of the cosines in a pool, so that both terms count alike at a `diversity` of 0.5.
_RELEVANCE_RANGE = 1 / 3


def pool_size(n: int) -> int:
    """Return how many of a user's best items a list of `n` is chosen from."""
    return max(_MIN_POOL, _POOL_PER_RESULT * n)


def _relevance(pools: TopK) -> np.ndarray:
    """Min-max scale the scores of each pool to between 0 and `_RELEVANCE_RANGE`."""
    filled = pools.rows >= 0
    scores = np.where(filled, pools.scores, 0)
    lowest = scores.min(axis=1, where=filled, initial=np.inf, keepdims=True)
    span = (scores[:, :1] - lowest) / _RELEVANCE_RANGE
    relevance: np.ndarray = np.divide(
        scores - lowest, span, out=np.zeros_like(scores), where=span > 0
    )
    return relevance


def select(pools: TopK, n_begun: int, n: int, query: TopNQuery, alike: Similarity) -> np.ndarray:
    """Return the positions in each pool of a list of `n`, within any caps and padded with -1.

    The first `n_begun` columns of `pools` hold what each list has already taken.
    """
    filled = pools.rows >= 0
    items, codes = np.unique(pools.rows[filled], return_inverse=True)
    coded, chosen = np.full(filled.shape, -1), np.full((len(filled), n), -1)
    coded[filled] = codes
    chosen[:, :n_begun] = np.where(filled[:, :n_begun], np.arange(n_begun), -1)
    relevance = np.zeros(filled.shape)
    relevance[:, n_begun:] = _relevance(TopK(pools.scores[:, n_begun:], pools.rows[:, n_begun:]))

    units, scales = alike.unit_vectors(items)
    vectors = np.concatenate(units, axis=1, dtype=np.float32)
    similarity = mmr.Similarity(vectors, scales.astype(np.float32), items, alike.links.triple)
    limits = Limits(
        np.zeros(len(items) + 1, np.int64), np.empty(0, np.uint32), np.empty(0, np.int64)
    )
    if query.caps is not None:
        limits = query.caps.limits(items)
    mmr.select(coded, relevance, similarity, query.diversity, limits, chosen)
    return chosen
