"""The n greatest of `query . vector + offset`, for many queries, without a matrix of scores.

Vectors lie in *panels* of 32, one coordinate after the other. Four queries meet a panel in
registers, and only a product that may enter a query's heap is looked at again. A panel whose
longest vector could not enter is skipped. Scores do not depend on how queries are batched.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from bsvd_dask.kernels.csr import bisect_left
from bsvd_dask.kernels.jit import intrinsic, kernel, read_only
from bsvd_dask.kernels.memory import LANES, aligned_zeros
from bsvd_dask.kernels.simd import INT, ZEROS, fma, splat, vectors_at

PANEL = 2 * LANES
_GROUP = 4
_BATCH = 64  # queries that share a panel while it is in the nearest cache
_SPARE = 4  # candidates beyond n, among which float64 settles what float32 may have misordered
_LEAK = 2.0**-30  # of a product beyond its limits, so that it still breaks ties


class Panels(NamedTuple):
    """What to search. Coordinates come in *parts*, each of which is bounded on its own."""

    vectors: np.ndarray  # float32 (panels, coordinates, PANEL)
    rows: np.ndarray  # int64 (panels, PANEL): what each vector stands for
    offsets: np.ndarray  # float32 (panels, PANEL); -inf for a place that is empty or left out
    reach: np.ndarray  # float32 (panels, parts + 1): each part's greatest length; the top offset


@intrinsic
def _screen(
    _: Any, queries: Any, first: Any, vectors: Any, offsets: Any, panel: Any, floors: Any, out: Any
) -> Any:
    """Put a group's products with a panel in `out`. A bit marks each that reaches its floor."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        queries, vectors, offsets, floors, out = (
            context.make_array(signature.args[n])(context, builder, args[n])
            for n in (0, 2, 3, 5, 6)
        )
        first, panel, whole = args[1], args[4], args[1].type
        length = builder.extract_value(queries.shape, 1)
        members = [builder.add(first, whole(n)) for n in range(_GROUP)]
        sums = [[cgutils.alloca_once_value(builder, ZEROS) for _ in range(2)] for _ in members]

        def load(array: Any, row: Any) -> list[Any]:
            places = vectors_at(builder, array.data, builder.mul(row, whole(PANEL)), PANEL)
            return [builder.load(at, align=4) for at in places]

        def each_lane(array: Any, at: Any) -> Any:
            return splat(builder, builder.load(builder.gep(array.data, [at])))

        with cgutils.for_range(builder, length) as loop:
            halves = load(vectors, builder.add(builder.mul(panel, length), loop.index))
            for member, totals in zip(members, sums, strict=True):
                x = each_lane(queries, builder.add(builder.mul(member, length), loop.index))
                for half, total in zip(halves, totals, strict=True):
                    builder.store(fma(builder, x, half, builder.load(total)), total)

        marks, bits, added = [whole(0), whole(0)], ir.IntType(LANES), load(offsets, panel)
        for n, (member, totals) in enumerate(zip(members, sums, strict=True)):
            places, floor = (
                vectors_at(builder, out.data, INT(n * PANEL), PANEL),
                each_lane(floors, member),
            )
            for half, (total, offset, at) in enumerate(zip(totals, added, places, strict=True)):
                builder.store(product := builder.load(total), at, align=4)
                above = builder.fcmp_ordered(">=", builder.fadd(product, offset), floor)
                mask = builder.zext(builder.bitcast(above, bits), whole)
                mask = builder.shl(mask, whole(n % 2 * PANEL + half * LANES))
                marks[n // 2] = builder.or_(marks[n // 2], mask)
        return context.make_tuple(builder, signature.return_type, marks)

    arguments = queries, types.int64, vectors, offsets, types.int64, floors, out
    return types.UniTuple(types.int64, 2)(*arguments), emit


@intrinsic
def _lowest_bit(_: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return types.int64(types.int64), emit


@kernel
def _replace_worst(
    scores: np.ndarray, places: np.ndarray, heap: int, score: float, place: int
) -> None:
    """Sift down a heap whose root has the lowest score and, of equal ones, the highest place."""
    at, size = 0, scores.shape[1]
    while 2 * at + 1 < size:
        left, right = 2 * at + 1, min(2 * at + 2, size - 1)
        tied = scores[heap, right] == scores[heap, left]
        later = places[heap, right] > places[heap, left]
        child = left + ((scores[heap, right] < scores[heap, left]) | tied & later)
        below = scores[heap, child]
        if score < below or (score == below and place > places[heap, child]):
            break
        scores[heap, at], places[heap, at] = below, places[heap, child]
        at = child
    scores[heap, at], places[heap, at] = score, place


@kernel
def _bounded(product: float, most: float) -> float:
    clipped = product if most == np.inf else min(max(product, 0.0), most)
    return clipped + _LEAK * (product - clipped)


@kernel
def _scan(
    queries: np.ndarray,
    lengths: np.ndarray,
    panels: tuple[np.ndarray, ...],
    seen: tuple[np.ndarray, np.ndarray],
    most: float,
    heaps: tuple[np.ndarray, np.ndarray],
    scratch: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> None:
    """Fill each query's heap. A place is a vector's row, with its position in the low 32 bits."""
    (vectors, rows, offsets, reach), (indptr, indices), (scores, places) = panels, seen, heaps
    (floors, ceilings, products), parts = scratch, len(lengths)
    highest = -np.inf
    for panel in range(len(vectors)):
        highest = max(highest, reach[panel, parts])
    for query in range(_BATCH):
        floors[query] = -np.inf if query < len(scores) else np.inf
    for panel in range(len(vectors)):
        top = reach[panel, parts]
        for query in range(_BATCH):
            ceilings[query] = 0
        for part in range(parts):
            longest = np.float32(1.001) * reach[panel, part]
            for query in range(_BATCH):
                ceilings[query] += lengths[part, query] * longest
        for first in range(0, len(scores) if top > -np.inf else 0, _GROUP):
            hopeful = False
            for n in range(_GROUP):
                hopeful |= ceilings[np.uint64(first + n)] + top >= floors[np.uint64(first + n)]
            marks = (
                _screen(queries, first, vectors, offsets, panel, floors, products)
                if hopeful
                else (0, 0)
            )
            for pair in range(2 if marks[0] | marks[1] else 0):
                left = marks[pair]
                while left:
                    bit = _lowest_bit(left)
                    left &= left - 1
                    member, lane = 2 * pair + (bit >> 5), bit & 31
                    query, row = first + member, rows[panel, lane]
                    score = _bounded(products[member, lane], most) + offsets[panel, lane]
                    place, worst = row << 32 | panel * PANEL + lane, scores[query, 0]
                    if score < worst or (score == worst and place > places[query, 0]):
                        continue
                    at = bisect_left(indices, indptr[query], indptr[query + 1], row)
                    if at == indptr[query + 1] or indices[at] != row:
                        _replace_worst(scores, places, query, score, place)
                        # A bounded product is raised to 0, and may then pass however low it was.
                        if most == np.inf or scores[query, 0] > highest:
                            floors[query] = scores[query, 0]


@kernel
def _settle(
    queries: np.ndarray,
    panels: tuple[np.ndarray, ...],
    most: float,
    places: np.ndarray,
    exact: tuple[np.ndarray, np.ndarray],
    out: tuple[np.ndarray, np.ndarray],
) -> None:
    """Score the candidates again in float64, and write the best in order."""
    vectors, offsets, size = panels[0], panels[2], places.shape[1]
    for query in range(len(places)):
        for n in range(size):
            exact[0][0, n], exact[1][0, n] = -np.inf, -1
        for place in places[query]:
            if place >= 0:
                panel, lane, product = (place & 0xFFFFFFFF) // PANEL, place % PANEL, 0.0
                for f in range(queries.shape[1]):
                    product += np.float64(queries[query, f]) * vectors[panel, f, lane]
                _replace_worst(*exact, 0, _bounded(product, most) + offsets[panel, lane], place)
        for rank in range(size - 1, -1, -1):
            if rank < out[0].shape[1]:
                out[0][query, rank], out[1][query, rank] = exact[0][0, 0], exact[1][0, 0] >> 32
            _replace_worst(*exact, 0, np.inf, 0)


def row_norms(part: np.ndarray) -> np.ndarray:
    """The length of each row."""
    return np.sqrt(np.einsum("nk,nk->n", part, part))


def top_k(
    parts: list[np.ndarray],
    panels: Panels,
    seen: tuple[np.ndarray, np.ndarray],
    n: int,
    most: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Each query's n best scores and their rows, with -1 where too few are left.

    Of equal scores the lower row comes first. `seen` are edges and ascending rows that each query
    passes over. Unless `most` is infinite, a product counts as from 0 to that.
    """
    count, searched = len(parts[0]), tuple(map(read_only, panels))
    lengths = np.zeros((len(parts), count + _BATCH), np.float32)
    lengths[:, :count] = [row_norms(part) for part in parts]
    queries = np.zeros((count + _GROUP, panels.vectors.shape[1]), np.float32)
    np.concatenate(parts, axis=1, out=queries[:count])
    indptr, indices = map(read_only, seen)
    scores, rows = np.empty((count, n)), np.empty((count, n), np.int64)
    scratch = *np.zeros((2, _BATCH), np.float32), aligned_zeros(_GROUP, PANEL)
    exact = np.empty((1, n + _SPARE)), np.empty((1, n + _SPARE), np.int64)
    for first in range(0, count, _BATCH):
        batch, shape = slice(first, first + _BATCH), (min(count - first, _BATCH), n + _SPARE)
        heaps, rest = (np.full(shape, -np.inf), np.full(shape, -1, np.int64)), queries[first:]
        _scan(
            rest,
            lengths[:, batch].copy(),
            searched,
            (indptr[first:], indices),
            most,
            heaps,
            scratch,
        )
        _settle(rest, searched, most, heaps[1], exact, (scores[batch], rows[batch]))
    return scores, rows
