"""The option `diversity`: lists whose items are less alike, by maximal marginal relevance (MMR).

MMR re-ranks a pool of each user's best items. An item's relevance is its score, min-max scaled
within the pool. The similarity of two items is the cosine of neighbours.py, without its shrinkage.
"""

import numpy as np

from bsvd_dask.kernels.cpu import mmr
from bsvd_dask.kernels.cpu.topk import TopK
from bsvd_dask.model.model import Model
from bsvd_dask.serving.neighbours import similarity
from bsvd_dask.serving.top_n import TopNQuery

_MIN_POOL = 100
_POOL_PER_RESULT = 5
# About the range of the cosines in a pool, so that both terms count alike at a `diversity` of 0.5.
_RELEVANCE_RANGE = 1 / 3


def pool_size(query: TopNQuery) -> int:
    """Return how many of each user's best items it takes to make their list."""
    return max(_MIN_POOL, _POOL_PER_RESULT * query.n) if query.diversity else query.n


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


def _similarity(model: Model, by: str, items: np.ndarray) -> mmr.Similarity:
    of_all = similarity(model, 1, by)
    units, scales = of_all.unit_vectors(items)
    vectors = np.concatenate(units, axis=1, dtype=np.float32)
    return mmr.Similarity(vectors, scales.astype(np.float32), items, of_all.links.triple)


def diversify(model: Model, pools: TopK, query: TopNQuery) -> TopK:
    """Choose each user's list from their `pool_size` best items. The items keep their scores."""
    filled = pools.rows >= 0
    items, codes = np.unique(pools.rows[filled], return_inverse=True)
    coded = np.full(filled.shape, -1)
    coded[filled] = codes
    alike, n = _similarity(model, query.by, items), min(query.n, filled.shape[1])
    chosen = mmr.select(coded, _relevance(pools), alike, query.diversity, n)
    scores, rows = (np.take_along_axis(array, chosen, axis=1) for array in pools)
    return TopK(np.where(chosen >= 0, scores, -np.inf), np.where(chosen >= 0, rows, -1))
