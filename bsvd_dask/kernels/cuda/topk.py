"""Top-k maximum inner product search on a GPU, by brute force. It agrees with the CPU to rounding.

For as many queries as fit, cuBLAS forms all inner products. Two kernels of lists.cu then add the
scores' other terms, and select the largest of each row.
"""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import cupy
import numpy as np

from bsvd_dask.kernels.cpu.gram import empty_sparse
from bsvd_dask.kernels.cpu.topk import Panels, SparseTerm, TopK
from bsvd_dask.kernels.cuda.runtime import (
    explaining_errors,
    free_memory,
    kernel,
    on_gpu,
    release_memory,
)
from bsvd_dask.kernels.cuda.source import LISTS

_SCRATCH_SHARE = 16  # a dense matrix may take one in so many of the GPU's free bytes
_searching = threading.Lock()  # so that only one thread at a time holds such a matrix


class Largest(NamedTuple):
    """Some entries of each row of a matrix, in no particular order. Both have shape (n_rows, k)."""

    columns: np.ndarray  # int32
    values: np.ndarray  # float32


def dense_row_ranges(n_rows: int, n_columns: int) -> list[range]:
    """Cut the rows of a dense float32 matrix into ranges that the GPU can hold one at a time."""
    size = max(free_memory() // _SCRATCH_SHARE // (4 * n_columns), 1)
    return [range(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]


def largest(matrix: cupy.ndarray, k: int) -> Largest:
    """Return the k largest entries of each row. Among equal ones, the lower column wins.

    CuPy's own `argpartition` would sort each row in full.
    """
    n_rows, n_columns = matrix.shape
    columns, values = cupy.empty((n_rows, k), np.int32), cupy.empty((n_rows, k), np.float32)
    sizes = np.int32(n_rows), np.int32(n_columns), np.int32(k)
    kernel(LISTS, "largest").launch(n_rows, matrix, *sizes, columns, values)
    return Largest(columns.get(), values.get())


def _upload_csr(arrays: Sequence[np.ndarray]) -> list[cupy.ndarray]:
    """Upload a CSR matrix's arrays in the types that the kernel reads. `data` may be left out."""
    types = np.int64, np.uint32, np.float32
    return [on_gpu(np.asarray(array, dtype)) for array, dtype in zip(arrays, types, strict=False)]


def _search(
    queries: np.ndarray,
    panels: Panels,
    seen: tuple[np.ndarray, np.ndarray],
    n: int,
    sparse: SparseTerm,
) -> list[Largest]:
    """Return the best rows for each range of queries."""
    items = panels.rows.ravel()
    n_items = int(items.max()) + 1
    positions = np.argsort(items[:n_items])  # of each item in the panels
    unpacked = panels.vectors.transpose(1, 0, 2).reshape(queries.shape[1], -1)
    vectors = cupy.take(on_gpu(unpacked), on_gpu(positions), axis=1)
    offsets = on_gpu(panels.offsets.ravel()[positions])
    weights_indptr, *weights = _upload_csr(sparse.weights)
    matrix = *_upload_csr(sparse.matrix), on_gpu(items), on_gpu(sparse.scales.astype(np.float32))
    seen_indptr, seen_items = _upload_csr(seen)

    found = []
    for rows in dense_row_ranges(len(queries), n_items):
        scores = on_gpu(queries[rows.start : rows.stop]) @ vectors
        kernel(LISTS, "finish_scores").launch(
            len(rows),
            scores,
            np.int32(len(rows)),
            np.int32(n_items),
            offsets,
            weights_indptr[rows.start :],
            *weights,
            *matrix,
            seen_indptr[rows.start :],
            seen_items,
        )
        found.append(largest(scores, n))
        del scores
    return found


def top_k(
    parts: list[np.ndarray],
    panels: Panels,
    seen: tuple[np.ndarray, np.ndarray],
    n: int,
    sparse: SparseTerm | None,
) -> TopK:
    """`topk.top_k` without clipping, for at least one query. n is at most the number of rows."""
    queries = np.concatenate(parts, axis=1, dtype=np.float32)
    sparse = sparse or SparseTerm(empty_sparse(len(queries)), empty_sparse(0), panels.offsets)
    with _searching, explaining_errors():
        found = _search(queries, panels, seen, n, sparse)
        release_memory()
    rows = np.concatenate([each.columns for each in found], dtype=np.int64)
    scores = np.concatenate([each.values for each in found], dtype=np.float64)
    rows[scores == -np.inf] = -1
    order = np.lexsort((rows, -scores))
    return TopK(np.take_along_axis(scores, order, 1), np.take_along_axis(rows, order, 1))
