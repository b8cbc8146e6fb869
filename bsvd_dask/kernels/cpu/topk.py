"""Exact top-k maximum inner product search (MIPS), pruned by norm bounds.

For each query, this finds the n rows with the greatest `query . vector + offset`, and never forms
the matrix of all scores.

1. The vectors are packed in *panels* of 32, as in a BLAS matrix product. A SIMD micro-kernel
   multiplies a *group* of four queries by a panel, in registers.
2. Each query keeps its best candidates in a min-heap. The heap's lowest score is the threshold that
   a new candidate must reach.
3. By the Cauchy-Schwarz inequality, no score in a panel exceeds |query| * its greatest norm + its
   greatest offset. If that is below the threshold, the panel is skipped (as in LEMP; Teflioudi,
   Gemulla and Mykytiuk 2015). A vector may be several *parts* end to end, and bounding each part by
   itself is tighter.
4. The candidates are scored again in float64, and sorted.

Scores may have a `SparseTerm` too. It is added to the offsets, of which each query of a batch then
has a row of its own.

The results do not depend on how queries are batched.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from bsvd_dask.kernels.cpu.csr import bisect_left
from bsvd_dask.kernels.cpu.gram import Sparse, add_row_product, read_only_sparse
from bsvd_dask.kernels.cpu.jit import (
    Arguments,
    Context,
    Intrinsic,
    Signature,
    intrinsic,
    kernel,
    read_only,
)
from bsvd_dask.kernels.cpu.simd import INT, ZEROS, fma, greatest, load_vectors, splat, vectors_at
from bsvd_dask.kernels.memory import LANES, aligned_zeros, indptr_from_counts

PANEL = 2 * LANES  # vectors in a panel
_GROUP = 4  # queries in one call of the micro-kernel
_BATCH = 64  # queries that use a panel while it is in the L1 cache
_MAX_OWN_OFFSETS = 2**23  # of a batch, which is smaller if it would need more
_EXTRA_CANDIDATES = 4  # beyond n, in case rounding to float32 has misordered the last few
_TIE_BREAK = 2.0**-30  # a clipped product keeps this share of what was cut off, to break ties


class Panels(NamedTuple):
    """The vectors to search, packed. Vector j of a panel is `vectors[panel, :, j]`."""

    vectors: np.ndarray  # float32 (n_panels, n_coordinates, PANEL)
    rows: np.ndarray  # int64 (n_panels, PANEL): the row number to report for each vector
    offsets: np.ndarray  # float32 (n_panels, PANEL); -inf for padding and for excluded rows
    # float32 (n_panels, n_parts + 1): each part's greatest norm, and then the greatest offset
    bounds: np.ndarray


class SparseTerm(NamedTuple):
    """`(weights @ matrix) * scales`: a term of the scores, with a row for each query."""

    weights: Sparse
    matrix: Sparse  # its columns are positions in the panels
    scales: np.ndarray  # float32 (n_panels, PANEL)


class Barred(NamedTuple):
    """Rows that a query must not find, because they have a value that it bars.

    These are the `indptr` and `indices` of two CSR matrices.
    """

    row_indptr: np.ndarray
    row_values: np.ndarray
    query_indptr: np.ndarray
    query_values: np.ndarray

    def of_queries(self, queries: np.ndarray) -> "Barred":
        """Return the bars of the queries at these ascending positions."""
        counts = np.diff(self.query_indptr)
        values = self.query_values[np.repeat(np.isin(np.arange(len(counts)), queries), counts)]
        return Barred(*self[:2], indptr_from_counts(counts[queries]), values)


_NOTHING_BARRED = Barred(*(np.empty(0, kind) for kind in (np.int64, np.uint32) * 2))


class TopK(NamedTuple):
    """The best rows for each query, best first. Both arrays have shape (n_queries, n)."""

    scores: np.ndarray  # float64; -inf where too few rows were left
    rows: np.ndarray  # int64; -1 where too few rows were left


@intrinsic
def _multiply_panel(
    _: object,
    queries: types.Type,
    first: types.Type,
    vectors: types.Type,
    offsets: types.Type,
    panel: types.Type,
    thresholds: types.Type,
    out: types.Type,
) -> Intrinsic:
    """The micro-kernel: `out[:] = queries[first : first + _GROUP] @ vectors[panel]`.

    Returns two 64-bit masks, with 32 bits for each query of the group. A bit is set where the
    product plus the vector's offset reaches the query's threshold. `offsets` has the shape
    (n, n_panels, PANEL), with one row for each query or one for all.
    """

    def codegen(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Arguments
    ) -> ir.Value:
        def array(position: int) -> Any:
            return context.make_array(signature.args[position])(context, builder, args[position])

        queries, vectors, offsets, thresholds, out = map(array, (0, 2, 3, 5, 6))
        first, panel = args[1], args[4]
        int64 = first.type
        n_coordinates = builder.extract_value(queries.shape, 1)
        group = [builder.add(first, int64(n)) for n in range(_GROUP)]
        # A panel is two SIMD vectors wide, so each query has two accumulators.
        accumulators = [
            [cgutils.alloca_once_value(builder, ZEROS) for _ in range(2)] for _ in group
        ]

        def load_panel_row(data: ir.Value, row: ir.Value) -> list[ir.Value]:
            start = builder.mul(row, int64(PANEL))
            return load_vectors(builder, vectors_at(builder, data, start, PANEL))

        def broadcast(data: ir.Value, index: ir.Value) -> ir.Value:
            return splat(builder, builder.load(builder.gep(data, [index])))

        with cgutils.for_range(builder, n_coordinates) as loop:
            row = builder.add(builder.mul(panel, n_coordinates), loop.index)
            halves = load_panel_row(vectors.data, row)
            for query, totals in zip(group, accumulators, strict=True):
                index = builder.add(builder.mul(query, n_coordinates), loop.index)
                x = broadcast(queries.data, index)
                for half, total in zip(halves, totals, strict=True):
                    builder.store(fma(builder, x, half, builder.load(total)), total)

        masks = [int64(0), int64(0)]
        n_rows, n_panels = (builder.extract_value(offsets.shape, axis) for axis in range(2))
        stride = builder.select(builder.icmp_signed("==", n_rows, int64(1)), int64(0), n_panels)
        for n, query in enumerate(group):
            offset_row = builder.add(builder.mul(query, stride), panel)
            panel_offsets = load_panel_row(offsets.data, offset_row)
            out_pointers = vectors_at(builder, out.data, INT(n * PANEL), PANEL)
            threshold = broadcast(thresholds.data, query)
            for half in range(2):
                products = builder.load(accumulators[n][half])
                builder.store(products, out_pointers[half], align=4)
                scores = builder.fadd(products, panel_offsets[half])
                reached = builder.fcmp_ordered(">=", scores, threshold)
                bits = builder.zext(builder.bitcast(reached, ir.IntType(LANES)), int64)
                bits = builder.shl(bits, int64(n % 2 * PANEL + half * LANES))
                masks[n // 2] = builder.or_(masks[n // 2], bits)
        return context.make_tuple(builder, signature.return_type, masks)

    arguments = queries, types.int64, vectors, offsets, types.int64, thresholds, out
    return types.UniTuple(types.int64, 2)(*arguments), codegen


@intrinsic
def _trailing_zeros(_: object, word: types.Type) -> Intrinsic:
    """Return the position of the lowest set bit of an int64 that is not 0."""

    def codegen(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Arguments
    ) -> ir.Value:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return types.int64(types.int64), codegen


@kernel
def heap_replace(scores: np.ndarray, keys: np.ndarray, heap: int, score: float, key: int) -> None:
    """Replace the root of the binary min-heap `(scores[heap], keys[heap])`, and sift down.

    The root is the worst candidate: the lowest score and, among equal scores, the highest key.
    """
    at, size = 0, scores.shape[1]
    while 2 * at + 1 < size:
        left, right = 2 * at + 1, min(2 * at + 2, size - 1)
        tied = scores[heap, right] == scores[heap, left]
        higher_key = keys[heap, right] > keys[heap, left]
        child = left + ((scores[heap, right] < scores[heap, left]) | tied & higher_key)
        child_score = scores[heap, child]
        if score < child_score or (score == child_score and key > keys[heap, child]):
            break
        scores[heap, at], keys[heap, at] = child_score, keys[heap, child]
        at = child
    scores[heap, at], keys[heap, at] = score, key


@kernel
def clip_product(product: float, max_product: float) -> float:
    """Clip a product to [0, max_product], unless that is infinite, but keep products in order."""
    clipped = product if max_product == np.inf else min(max(product, 0.0), max_product)
    return clipped + _TIE_BREAK * (product - clipped)


@kernel
def _collect_candidates(
    queries: np.ndarray,
    query_norms: np.ndarray,
    panels: tuple[np.ndarray, ...],
    own: tuple[np.ndarray, np.ndarray],
    seen: tuple[np.ndarray, np.ndarray],
    barred: tuple[np.ndarray, ...],
    max_product: float,
    heaps: tuple[np.ndarray, np.ndarray],
    scratch: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> None:
    """Scan the panels for one batch of queries, and fill each query's heap in place.

    `query_norms` has shape (n_parts, _BATCH). A candidate's key has its row number in the high 32
    bits, which breaks ties, and its position in the panels in the low 32. `own` holds the offsets
    as `_multiply_panel` takes them and, if each query has a row, their maxima (n_panels, _BATCH).
    """
    vectors, rows, _, bounds = panels
    offsets, offset_maxima = own
    per_query = len(offsets) > 1
    indptr, indices = seen
    row_indptr, row_values, bar_indptr, bars = barred
    scores, keys = heaps
    thresholds, score_bounds, products = scratch
    n_parts = len(query_norms)
    max_offset = -np.inf
    for panel in range(len(vectors)):
        max_offset = max(max_offset, bounds[panel, n_parts])
    for query in range(_BATCH):  # nothing can reach the threshold of a query that is only padding
        thresholds[query] = -np.inf if query < len(scores) else np.inf
    for panel in range(len(vectors)):
        offset_bound = bounds[panel, n_parts]
        for query in range(_BATCH):
            score_bounds[query] = offset_maxima[panel, query] if per_query else offset_bound
        for part in range(n_parts):
            max_norm = np.float32(1.001) * bounds[panel, part]  # with a margin for rounding
            for query in range(_BATCH):
                score_bounds[query] += query_norms[part, query] * max_norm
        for first in range(0, len(scores) if offset_bound > -np.inf else 0, _GROUP):
            may_qualify = False
            for n in range(_GROUP):
                at = np.uint64(first + n)
                may_qualify |= score_bounds[at] >= thresholds[at]
            masks = (
                _multiply_panel(queries, first, vectors, offsets, panel, thresholds, products)
                if may_qualify
                else (0, 0)
            )
            for word in range(2 if masks[0] | masks[1] else 0):
                mask = masks[word]
                while mask:
                    bit = _trailing_zeros(mask)
                    mask &= mask - 1
                    member, lane = 2 * word + (bit >> 5), bit & 31
                    query, row = first + member, rows[panel, lane]
                    product = clip_product(products[member, lane], max_product)
                    score = product + offsets[query * per_query, panel, lane]
                    key, worst = row << 32 | panel * PANEL + lane, scores[query, 0]
                    if score < worst or (score == worst and key > keys[query, 0]):
                        continue
                    if len(bars):
                        is_barred = False
                        for entry in range(row_indptr[row], row_indptr[row + 1]):
                            for bar in range(bar_indptr[query], bar_indptr[query + 1]):
                                is_barred |= bars[bar] == row_values[entry]
                        if is_barred:
                            continue
                    found = bisect_left(indices, indptr[query], indptr[query + 1], row)
                    if found == indptr[query + 1] or indices[found] != row:  # the row is not seen
                        heap_replace(scores, keys, query, score, key)
                        # Thresholds apply before clipping, which can raise a negative product to
                        # 0. They are safe only once no offset by itself could enter the heap.
                        if max_product == np.inf or scores[query, 0] > max_offset:
                            thresholds[query] = scores[query, 0]


@kernel
def _rescore_and_sort(
    queries: np.ndarray,
    vectors: np.ndarray,
    offsets: np.ndarray,
    max_product: float,
    keys: np.ndarray,
    heap: tuple[np.ndarray, np.ndarray],
    out: tuple[np.ndarray, np.ndarray],
) -> None:
    """Score the candidates `keys` in float64, and write the best to `out` by heapsort.

    `heap` is scratch space for the scores and keys of one query.
    """
    per_query = len(offsets) > 1
    heap_scores, heap_keys = heap
    out_scores, out_rows = out
    size = keys.shape[1]
    for query in range(len(keys)):
        for n in range(size):
            heap_scores[0, n], heap_keys[0, n] = -np.inf, -1
        for key in keys[query]:
            if key >= 0:
                panel, lane = (key & 0xFFFFFFFF) // PANEL, key % PANEL
                product = 0.0
                for f in range(queries.shape[1]):
                    product += np.float64(queries[query, f]) * vectors[panel, f, lane]
                offset = offsets[query * per_query, panel, lane]
                score = clip_product(product, max_product) + offset
                heap_replace(heap_scores, heap_keys, 0, score, key)
        for rank in range(size - 1, -1, -1):  # the worst comes off the heap first
            if rank < out_scores.shape[1]:
                out_scores[query, rank] = heap_scores[0, 0]
                out_rows[query, rank] = heap_keys[0, 0] >> 32
            heap_replace(heap_scores, heap_keys, 0, np.inf, 0)


@intrinsic
def _move_panel(
    _: object,
    sums: types.Type,
    scales: types.Type,
    offsets: types.Type,
    out: types.Type,
    panel: types.Type,
) -> Intrinsic:
    """In one panel, set `out = sums * scales + offsets` and `sums = 0`. Returns `out`'s maximum."""

    def codegen(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Arguments
    ) -> ir.Value:
        def pointers(position: int) -> list[ir.Value]:
            array = context.make_array(signature.args[position])(context, builder, args[position])
            return vectors_at(builder, array.data, builder.mul(args[4], args[4].type(PANEL)), PANEL)

        operands = [load_vectors(builder, pointers(position)) for position in range(3)]
        results = [fma(builder, *half) for half in zip(*operands, strict=True)]
        for result, source, target in zip(results, pointers(0), pointers(3), strict=True):
            builder.store(result, target, align=4)
            builder.store(ZEROS, source, align=4)
        return greatest(builder, results)

    return types.float32(sums, scales, offsets, out, types.int64), codegen


@kernel
def _add_sparse_term(
    term: tuple[Sparse, Sparse, np.ndarray],
    queries: tuple[int, int],
    shared_offsets: np.ndarray,
    sums: np.ndarray,
    own: tuple[np.ndarray, np.ndarray],
) -> None:
    """Fill `own` for a range of `queries`. `sums` is scratch space, all zeros before and after."""
    weights, matrix, scales = term
    offsets, maxima = own
    first, stop = queries
    for query in range(stop - first):
        add_row_product(weights, first + query, matrix, sums)
        out = offsets[query]
        for panel in range(len(shared_offsets)):
            maxima[panel, query] = _move_panel(sums, scales, shared_offsets, out, panel)


def row_norms(matrix: np.ndarray) -> np.ndarray:
    """Return the Euclidean norm of each row."""
    return np.sqrt(np.einsum("nk,nk->n", matrix, matrix))


def top_k(
    parts: list[np.ndarray],
    panels: Panels,
    seen: tuple[np.ndarray, np.ndarray],
    n: int,
    max_product: float,
    sparse: SparseTerm | None = None,
    barred: Barred | None = None,
) -> TopK:
    """Return each query's n best rows. Among equal scores, the lower row comes first.

    `parts` are the queries, as one array (n_queries, k) for each part of the vectors. `seen` is the
    `indptr` and `indices` of a CSR matrix with the rows to leave out for each query. If
    `max_product` is finite, each dot product is clipped to [0, max_product].
    """
    n_queries, heap_size = len(parts[0]), n + _EXTRA_CANDIDATES
    # Both are padded with zeros, so that the kernel can read a whole last batch or group.
    query_norms = np.zeros((len(parts), n_queries + _BATCH), np.float32)
    query_norms[:, :n_queries] = [row_norms(part) for part in parts]
    queries = np.zeros((n_queries + _GROUP, panels.vectors.shape[1]), np.float32)
    np.concatenate(parts, axis=1, out=queries[:n_queries])

    packed = tuple(map(read_only, panels))
    indptr, indices = map(read_only, seen)
    row_indptr, row_values, bar_indptr, bars = map(read_only, barred or _NOTHING_BARRED)
    best = TopK(np.empty((n_queries, n)), np.empty((n_queries, n), np.int64))
    thresholds, score_bounds = np.zeros((2, _BATCH), np.float32)
    scratch = thresholds, score_bounds, aligned_zeros(_GROUP, PANEL)
    final_heap = np.empty((1, heap_size)), np.empty((1, heap_size), np.int64)
    batch_size, n_panels = _BATCH, len(panels.vectors)
    offsets, offset_maxima = panels.offsets[None], np.empty((0, _BATCH), np.float32)
    if sparse is not None:
        affordable = max(_MAX_OWN_OFFSETS // panels.offsets.size // _GROUP, 1)
        batch_size = min(_GROUP * min(affordable, n_queries // _GROUP + 1), _BATCH)
        # What a padding query reads of these is never used, since its threshold is infinite.
        offsets = np.zeros((batch_size, n_panels, PANEL), np.float32)
        offset_maxima = np.zeros((n_panels, _BATCH), np.float32)
        sums = np.zeros(panels.offsets.size, np.float32)
        term = *map(read_only_sparse, sparse[:2]), read_only(sparse.scales)
    own = read_only(offsets), offset_maxima

    for first in range(0, n_queries, batch_size):
        stop = min(first + batch_size, n_queries)
        if sparse is not None:
            _add_sparse_term(term, (first, stop), packed[2], sums, (offsets, offset_maxima))
        shape = stop - first, heap_size
        heaps = np.full(shape, -np.inf), np.full(shape, -1, np.int64)
        norms = query_norms[:, first : first + _BATCH].copy()
        rest, batch_seen = queries[first:], (indptr[first:], indices)
        batch_bars = row_indptr, row_values, bar_indptr[first:], bars
        _collect_candidates(
            rest, norms, packed, own, batch_seen, batch_bars, max_product, heaps, scratch
        )
        out = best.scores[first:stop], best.rows[first:stop]
        _rescore_and_sort(rest, packed[0], own[0], max_product, heaps[1], final_heap, out)
    return best
