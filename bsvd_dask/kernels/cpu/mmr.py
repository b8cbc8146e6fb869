"""Greedy re-ranking by maximal marginal relevance (MMR; Carbonell and Goldstein 1998)."""

from functools import partial
from typing import NamedTuple

import numpy as np

from bsvd_dask.kernels.cpu.caps import Limits, add_room, has_room
from bsvd_dask.kernels.cpu.csr import bisect_left
from bsvd_dask.kernels.cpu.gram import Sparse, read_only_sparse
from bsvd_dask.kernels.cpu.jit import kernel, read_only


class Similarity(NamedTuple):
    """sim(a, b) = vectors[a] . vectors[b] + scales[a] scales[b] matrix[rows[a], rows[b]]"""

    vectors: np.ndarray  # float32 (n, k)
    scales: np.ndarray  # float32 (n,)
    rows: np.ndarray  # int64 (n,)
    matrix: Sparse


@partial(kernel, fastmath={"reassoc", "contract"})
def _similarity(similarity: tuple[np.ndarray, ...], matrix: Sparse, a: int, b: int) -> float:
    vectors, scales, rows = similarity
    indptr, indices, data = matrix
    total = np.float32(0)
    for f in range(vectors.shape[1]):
        total += vectors[a, f] * vectors[b, f]
    stop = indptr[rows[a] + 1]
    found = bisect_left(indices, indptr[rows[a]], stop, rows[b])
    if found < stop and indices[found] == rows[b]:
        total += scales[a] * scales[b] * data[found]
    return float(total)


@kernel
def _select(
    pools: np.ndarray,
    relevance: np.ndarray,
    similarity: tuple[np.ndarray, ...],
    matrix: Sparse,
    diversity: float,
    limits: tuple[np.ndarray, ...],
    out: np.ndarray,
) -> None:
    indptr, values, most = limits
    size, room = pools.shape[1], most.copy()
    redundancy, is_free = np.empty(size), np.empty(size, np.bool_)
    n_compared = np.empty(size, np.int64)  # how many of the chosen items `redundancy` covers
    for owner in range(len(pools)):
        pool, chosen = pools[owner], out[owner]
        for n in range(size):
            redundancy[n], is_free[n], n_compared[n] = 0, pool[n] >= 0, 0
        for rank in range(len(chosen)):
            best, best_value = chosen[rank], -np.inf
            for n in range(size if best < 0 else 0):
                # Lazy greedy (Minoux 1978): further comparisons can only lower a candidate's value,
                # so they are made only while it could still win.
                while is_free[n]:
                    value = (1 - diversity) * relevance[owner, n] - diversity * redundancy[n]
                    if not value > best_value:
                        break
                    if len(values) and not has_room(indptr, values, room, pool[n]):
                        is_free[n] = False
                        break
                    if n_compared[n] == rank:
                        best, best_value = n, value
                        break
                    found = _similarity(similarity, matrix, pool[chosen[n_compared[n]]], pool[n])
                    redundancy[n] = max(redundancy[n], found)
                    n_compared[n] += 1
            if best < 0:
                break
            chosen[rank], is_free[best] = best, False
            add_room(indptr, values, room, pool[best], -1)
        for position in chosen:
            if position >= 0:
                add_room(indptr, values, room, pool[position], 1)


def select(
    pools: np.ndarray,
    relevance: np.ndarray,
    similarity: Similarity,
    diversity: float,
    limits: Limits,
    chosen: np.ndarray,
) -> None:
    """Choose candidates from each pool, and write their positions in it to the rows of `chosen`.

    `pools` (n_pools, size) holds indices into `similarity` and `limits`, padded with -1, and
    `relevance` has the same shape. A row of `chosen` has any positions that are already taken, and
    then -1. Of the candidates within `limits`, each step takes the first with the greatest::

        (1 - diversity) relevance - diversity max(0, its similarity to each that was taken)
    """
    arrays, caps = tuple(map(read_only, similarity[:3])), tuple(map(read_only, limits))
    matrix = read_only_sparse(similarity.matrix)
    _select(read_only(pools), read_only(relevance), arrays, matrix, diversity, caps, chosen)
