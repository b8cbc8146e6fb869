"""List scores straight from a model's arrays, without the index that topk.py searches.

    score = dense . (vector * scale) + popularity_weight * popularity + factors . item factors
            + (weights @ neighbors) * scale + offset + constant

Each term is rounded where topk.py rounds it, so both put items in the same order.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from bsvd_dask.kernels.cpu.csr import bisect_left
from bsvd_dask.kernels.cpu.gram import Sparse, add_row_product, read_only_sparse
from bsvd_dask.kernels.cpu.jit import kernel, read_only
from bsvd_dask.kernels.cpu.topk import TopK, clip_product, heap_replace, row_norms

_Arrays = tuple[np.ndarray, ...]


class ItemTerms(NamedTuple):
    """The items' side of a score. Arrays are float32, with a row for each item.

    A score that lacks a product has a matrix without columns in its place.
    """

    vectors: np.ndarray
    factors: np.ndarray
    scales: np.ndarray
    popularity: np.ndarray
    offsets: np.ndarray
    neighbors: Sparse
    max_product: float  # if finite, the sum of the dense products is clipped to [0, max_product]


class UserTerms(NamedTuple):
    """Some users' side of a score, with a row for each."""

    dense: np.ndarray  # float32
    factors: np.ndarray  # float32
    popularity_weight: np.ndarray  # float32
    constants: np.ndarray  # float64
    weights: Sparse


def _arguments(users: UserTerms, items: ItemTerms) -> tuple[object, ...]:
    """Return the first arguments of `_score_pairs` and `_scan`."""
    return (
        tuple(map(read_only, users[:4])),
        tuple(map(read_only, items[:5])),
        read_only_sparse(users.weights),
        read_only_sparse(items.neighbors),
        items.max_product,
    )


# Reassociation lets LLVM vectorize the sums. In float64, their order changes only the last bits.
@partial(kernel, fastmath={"reassoc", "contract"})
def _product(users: _Arrays, user: int, items: _Arrays, item: int) -> float:
    dense, user_factors, popularity_weight, _ = users
    vectors, item_factors, scales, popularity, _ = items
    total, scale = np.float64(popularity_weight[user]) * popularity[item], scales[item]
    for f in range(dense.shape[1]):
        total += np.float64(dense[user, f]) * np.float64(vectors[item, f] * scale)
    for f in range(user_factors.shape[1]):
        total += np.float64(user_factors[user, f]) * np.float64(item_factors[item, f])
    return float(total)


@kernel
def _score_pairs(
    users: _Arrays,
    items: _Arrays,
    weights: Sparse,
    neighbors: Sparse,
    max_product: float,
    indptr: np.ndarray,
    wanted: np.ndarray,
    out: np.ndarray,
) -> None:
    constants, scales, offsets = users[3], items[2], items[4]
    sums = np.zeros(len(scales), np.float32)
    for user in range(len(indptr) - 1):
        first, stop = np.uint64(indptr[user]), np.uint64(indptr[user + 1])
        for n in range(first, stop):  # other items hold leftovers, which nothing reads
            sums[wanted[n]] = 0
        add_row_product(weights, user, neighbors, sums)
        for n in range(first, stop):
            item = wanted[n]
            product = clip_product(_product(users, user, items, item), max_product)
            offset = np.float32(np.float64(sums[item]) * scales[item] + offsets[item])
            out[n] = product + offset + constants[user]


def score_pairs(
    users: UserTerms, items: ItemTerms, indptr: np.ndarray, indices: np.ndarray
) -> np.ndarray:
    """Return the float64 score at each entry of a CSR pattern that has a row for each user."""
    out = np.empty(len(indices))
    _score_pairs(*_arguments(users, items), read_only(indptr), read_only(indices), out)
    return out


def product_norms(vectors: np.ndarray, scales: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return the norms (2, n) of both dense products' vectors, with a margin for rounding."""
    return np.float32(1.001) * np.stack([row_norms(vectors) * scales, row_norms(factors)])


@kernel
def _scan(
    users: _Arrays,
    items: _Arrays,
    weights: Sparse,
    neighbors: Sparse,
    max_product: float,
    norms: tuple[np.ndarray, np.ndarray],
    seen: tuple[np.ndarray, np.ndarray],
    heaps: tuple[np.ndarray, np.ndarray],
) -> None:
    user_norms, item_norms = norms
    popularity_weight, scales, popularity, offsets = users[2], items[2], items[3], items[4]
    indptr, indices = seen
    scores, rows = heaps
    for user in range(len(scores)):
        sums = np.zeros(len(scales), np.float32)
        add_row_product(weights, user, neighbors, sums)
        for item in range(len(scales)):
            offset = np.float32(np.float64(sums[item]) * scales[item] + offsets[item])
            bound = np.float64(popularity_weight[user]) * popularity[item]
            bound += user_norms[0, user] * item_norms[0, item]
            bound += user_norms[1, user] * item_norms[1, item]
            if bound + offset <= scores[user, 0]:
                continue
            score = clip_product(_product(users, user, items, item), max_product) + offset
            if score > scores[user, 0]:  # on a tie the lower row stays, and it came first
                found = bisect_left(indices, indptr[user], indptr[user + 1], item)
                if found == indptr[user + 1] or indices[found] != item:
                    heap_replace(scores, rows, user, score, item)


def scan(
    users: UserTerms,
    items: ItemTerms,
    item_norms: np.ndarray,
    seen: tuple[np.ndarray, np.ndarray],
    n: int,
) -> TopK:
    """Return what `topk.top_k` does, by one pass over the items for each user.

    An item is scored only if its Cauchy-Schwarz bound, from its `product_norms`, could enter the
    user's heap. One with the offset -inf is never found.
    """
    shape = len(users.dense), n
    heaps = np.full(shape, -np.inf), np.full(shape, -1)
    norms = product_norms(users.dense, np.ones(shape[0], np.float32), users.factors), item_norms
    _scan(*_arguments(users, items), norms, tuple(map(read_only, seen)), heaps)
    order = np.lexsort((heaps[1], -heaps[0]))
    scores, rows = (np.take_along_axis(heap, order, axis=1) for heap in heaps)
    return TopK(scores + users.constants[:, None], rows)
