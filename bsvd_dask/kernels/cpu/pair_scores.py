"""Scores straight from the arrays of their terms, without the index that topk.py searches.

    score = sum of query . (vector * scale) + (sum of weights @ matrix) * scale + offset + constant

Each term is rounded where topk.py rounds it, so both put items in the same order.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from bsvd_dask.kernels.cpu.csr import bisect_left
from bsvd_dask.kernels.cpu.gram import Sparse, add_row_product, empty_sparse, read_only_sparse
from bsvd_dask.kernels.cpu.jit import kernel, read_only
from bsvd_dask.kernels.cpu.topk import TopK, clip_product, heap_replace, row_norms

_Dense = tuple[np.ndarray, np.ndarray, np.ndarray]  # queries, vectors, and scales or an empty array
_SparseTerm = tuple[Sequence[tuple[Sparse, Sparse]], np.ndarray]  # (weights, matrix), and scales

_BLOCK = 256  # A scan compares so many items with the heap's threshold, and then scores them.
_MARGIN = np.float32(1.001)  # A bound is raised by this factor, to allow for rounding.


class Terms(NamedTuple):
    """The terms of the module's equation, for some users. Arrays are float32."""

    dense: Sequence[_Dense]  # at least one
    sparse: _SparseTerm | None
    offsets: np.ndarray
    constants: np.ndarray  # float64
    max_product: float  # If finite, the sum of the dense terms is clipped to [0, max_product].


def _arguments(terms: Terms) -> tuple[object, ...]:
    """Return the first arguments of `_score_pairs` and `_scan`."""
    nothing = [(empty_sparse(len(terms.constants)), empty_sparse(0))], np.empty(0, np.float32)
    products, scales = terms.sparse or nothing
    return (
        tuple(tuple(map(read_only, term)) for term in terms.dense),
        (tuple(tuple(map(read_only_sparse, pair)) for pair in products), read_only(scales)),
        read_only(terms.offsets),
        terms.max_product,
    )


# Reassociation lets LLVM vectorize the sums. In float64, their order changes only the last bits.
@partial(kernel, fastmath={"reassoc", "contract"})
def _products(dense: tuple[_Dense, ...], user: int, items: np.ndarray, out: np.ndarray) -> None:
    """Write the sum of one user's dense terms for each of `items` to the start of `out`."""
    for n in range(len(items)):
        out[n] = 0
    for term in range(len(dense)):
        queries, vectors, scales = dense[term]
        for n in range(len(items)):
            item, total = items[n], 0.0
            scale = scales[item] if len(scales) else np.float32(1)
            for f in range(queries.shape[1]):
                total += np.float64(queries[user, f]) * np.float64(vectors[item, f] * scale)
            out[n] += total


@kernel
def _offset(sums: np.ndarray, scales: np.ndarray, offsets: np.ndarray, item: int) -> np.float32:
    """Return an item's offset plus its sparse term, of which `sums` has the unscaled values."""
    scale = scales[item] if len(scales) else np.float32(0)
    return np.float32(np.float64(sums[item]) * scale + offsets[item])


@kernel
def _score_pairs(
    dense: tuple[_Dense, ...],
    sparse: _SparseTerm,
    offsets: np.ndarray,
    max_product: float,
    constants: np.ndarray,
    indptr: np.ndarray,
    wanted: np.ndarray,
    out: np.ndarray,
) -> None:
    factors, scales = sparse
    sums = np.zeros(len(offsets), np.float32)
    for user in range(len(indptr) - 1):
        first, stop = np.uint64(indptr[user]), np.uint64(indptr[user + 1])
        for n in range(first, stop):  # other items hold leftovers, which nothing reads
            sums[wanted[n]] = 0
        for term in range(len(factors)):
            add_row_product(factors[term][0], user, factors[term][1], sums)
        _products(dense, user, wanted[first:stop], out[first:stop])
        for n in range(first, stop):
            offset = _offset(sums, scales, offsets, wanted[n])
            out[n] = clip_product(out[n], max_product) + offset + constants[user]


def score_pairs(terms: Terms, indptr: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the float64 score at each entry of a CSR pattern that has a row for each user."""
    out = np.empty(len(indices))
    _score_pairs(*_arguments(terms), *map(read_only, (terms.constants, indptr, indices)), out)
    return out


@kernel
def _scan(
    dense: tuple[_Dense, ...],
    sparse: _SparseTerm,
    offsets: np.ndarray,
    max_product: float,
    norms: tuple[np.ndarray, np.ndarray],
    seen: tuple[np.ndarray, np.ndarray],
    heaps: tuple[np.ndarray, np.ndarray],
) -> None:
    factors, scales = sparse
    user_norms, item_norms = norms
    indptr, indices = seen
    scores, rows = heaps
    items, products = np.empty(_BLOCK, np.uint32), np.empty(_BLOCK)
    for user in range(len(scores)):
        sums = np.zeros(len(offsets), np.float32)
        for term in range(len(factors)):
            add_row_product(factors[term][0], user, factors[term][1], sums)
        for first in range(0, len(offsets), _BLOCK):
            count = 0
            for item in range(np.uint64(first), np.uint64(min(first + _BLOCK, len(offsets)))):
                bound = np.float64(_offset(sums, scales, offsets, item))
                for term in range(len(dense)):
                    bound += user_norms[term, user] * item_norms[term, item]
                items[count] = item
                count += bound > scores[user, 0]
            _products(dense, user, items[:count], products)
            for n in range(count):
                row = np.int64(items[n])
                score = clip_product(products[n], max_product) + _offset(sums, scales, offsets, row)
                if score > scores[user, 0]:  # on a tie the lower row stays, and it came first
                    found = bisect_left(indices, indptr[user], indptr[user + 1], row)
                    if found == indptr[user + 1] or indices[found] != row:
                        heap_replace(scores, rows, user, score, row)


def scan(terms: Terms, item_norms: np.ndarray, seen: tuple[np.ndarray, np.ndarray], n: int) -> TopK:
    """Return what `topk.top_k` does, by one pass over the items for each user.

    `item_norms` (dense terms, items) has the norms of the scaled vectors. An item is scored only if
    its Cauchy-Schwarz bound could enter the user's heap. One with the offset -inf is never found.
    """
    shape = len(terms.constants), n
    heaps = np.full(shape, -np.inf), np.full(shape, -1)
    user_norms = _MARGIN * np.stack([row_norms(queries) for queries, _, _ in terms.dense])
    _scan(*_arguments(terms), (user_norms, item_norms), tuple(map(read_only, seen)), heaps)
    order = np.lexsort((heaps[1], -heaps[0]))
    scores, rows = (np.take_along_axis(heap, order, axis=1) for heap in heaps)
    return TopK(scores + terms.constants[:, None], rows)
