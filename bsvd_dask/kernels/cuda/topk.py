"""Top-k maximum inner product search on a GPU, by brute force. It agrees with the CPU to rounding.

For as many queries as fit, cuBLAS forms all inner products. topk.cu then adds the other terms and
selects the best of each tile of items, and a sort merges those.
"""

from typing import NamedTuple

import cupy
import numpy as np

from bsvd_dask.kernels.cpu.gram import Sparse, empty_sparse
from bsvd_dask.kernels.cpu.pair_scores import Terms
from bsvd_dask.kernels.cpu.topk import Barred, TopK
from bsvd_dask.kernels.cuda import source
from bsvd_dask.kernels.cuda.runtime import free_memory, kernel, upload

_SCRATCH_SHARE = 16  # The scores of some rows may take 1/16 of the GPU's free memory.
_SORT_BYTES = 48  # for each key, while the tiles' keys are merged
_SIGN = np.uint32(2**31)


class _Rest(NamedTuple):
    """All of a score but its inner products, in the order of the kernel's arguments."""

    max_product: np.float32
    offsets: cupy.ndarray
    weights: Sparse
    matrix: Sparse
    seen: tuple[cupy.ndarray, ...]
    bars: tuple[cupy.ndarray, ...]
    values: tuple[cupy.ndarray, ...]

    @classmethod
    def of_nothing(cls, n_rows: int, n_columns: int) -> "_Rest":
        """Return the terms that leave the products as they are."""
        empty = cupy.zeros(n_rows + 1, np.int64), *upload(empty_sparse(0)[1:])
        offsets = cupy.zeros(n_columns, np.float32)
        return cls(np.float32(np.inf), offsets, empty, empty, empty[:2], empty[:2], empty[:2])

    def arguments(self, first_row: int) -> list[object]:
        """Return the kernel's arguments for the rows from `first_row` on."""
        weights, seen, bars = (
            (indptr[first_row:], *arrays)
            for indptr, *arrays in (self.weights, self.seen, self.bars)
        )
        return [self.max_product, self.offsets, *weights, *self.matrix, *seen, *bars, *self.values]


class Largest(NamedTuple):
    """The largest entries of each row of a matrix, in descending order: (n_rows, k) each."""

    columns: cupy.ndarray  # uint32
    values: cupy.ndarray  # float32


def _key_shape(n_columns: int, k: int) -> tuple[int, int]:
    """Return the number of tiles in a row, and of the entries that are selected from each."""
    return -(-n_columns // source.TILE), min(k, source.TILE)


def dense_row_ranges(n_rows: int, n_columns: int, k: int) -> list[range]:
    """Cut the rows of a float32 matrix into ranges on which the GPU can run `largest`."""
    n_tiles, per_tile = _key_shape(n_columns, k)
    row_bytes = 4 * n_columns + _SORT_BYTES * n_tiles * per_tile
    size = max(free_memory() // _SCRATCH_SHARE // row_bytes, 1)
    return [range(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]


def largest(matrix: cupy.ndarray, k: int, rest: list[object] | None = None) -> Largest:
    """Return the k largest entries of each row. Among equal ones, the lower column wins.

    k is at most the number of columns. `rest` comes from `_Rest.arguments`.
    """
    n_rows, n_columns = matrix.shape
    n_tiles, per_tile = _key_shape(n_columns, k)
    keys = cupy.zeros((n_rows, n_tiles * per_tile), np.uint64)
    rest = rest or _Rest.of_nothing(n_rows, n_columns).arguments(0)
    select = kernel(source.TOPK, "best_of_tiles", source.TILE_THREADS)
    select.launch(n_rows * n_tiles, matrix, n_rows, n_columns, *rest, np.int32(per_tile), keys)
    keys = cupy.sort(keys)[:, ::-1][:, :k]
    ordered = (keys >> np.uint64(32)).astype(np.uint32)  # This undoes `rank_key` of topk.cu.
    bits = cupy.ascontiguousarray(cupy.where(ordered >= _SIGN, ordered ^ _SIGN, ~ordered))
    return Largest(~keys.astype(np.uint32), bits.view(np.float32))


def top_k(
    terms: Terms,
    sparse: tuple[Sparse, Sparse] | None,
    seen: tuple[cupy.ndarray, cupy.ndarray],
    n: int,
    barred: Barred | None,
) -> TopK:
    """Return `pair_scores.scan`'s result in main memory.

    `sparse` stands for all sparse `terms`, as weights and a scaled matrix on the GPU.
    Any array of `terms` and `barred` may be in main memory.
    """
    n_queries, n_items = len(terms.constants), len(terms.offsets)
    rest = _Rest.of_nothing(n_queries, n_items)._replace(offsets=upload(terms.offsets), seen=seen)
    if sparse is not None:
        rest = rest._replace(weights=sparse[0], matrix=sparse[1])
    if barred is not None:
        rest = rest._replace(values=upload(barred[:2]), bars=upload(barred[2:]))
    # With equal offsets, the products that are clipped to one value stay in order if that is
    # done afterwards. float32 has no room for the CPU's way to break those ties.
    finite = terms.offsets[np.isfinite(terms.offsets)]
    clips_afterwards = terms.max_product < np.inf and len(finite) and not np.ptp(finite)
    if not clips_afterwards:
        rest = rest._replace(max_product=np.float32(terms.max_product))

    dense = upload([term for term in terms.dense if term[1].shape[1]])
    if not dense:
        dense = [(cupy.zeros((n_queries, 1), "f4"), cupy.zeros((n_items, 1), "f4"), ())]
    queries = cupy.concatenate([queries for queries, _, _ in dense], axis=1)
    vectors = cupy.concatenate([v * s[:, None] if len(s) else v for _, v, s in dense], axis=1)
    del dense
    scores, k = cupy.full((n_queries, n), -np.inf, np.float64), min(n, n_items)
    items = cupy.zeros((n_queries, n), np.int64)
    for rows in dense_row_ranges(n_queries, n_items, k) if k else ():
        at = slice(rows.start, rows.stop)
        products = cupy.ascontiguousarray(queries[at] @ vectors.T)
        items[at, :k], scores[at, :k] = largest(products, k, rest.arguments(at.start))
        del products
    is_padding = scores == -np.inf
    if clips_afterwards:
        scores = scores.clip(float(finite[0]), float(finite[0]) + terms.max_product)
    scores = cupy.where(is_padding, -np.inf, scores + upload(terms.constants)[:, None])
    return TopK(scores.get(), cupy.where(is_padding, -1, items).get())
