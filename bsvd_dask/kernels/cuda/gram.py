"""The Gram matrix G = B'B of a sparse users x items matrix B, on a GPU.

Products with G agree with the CPU's to rounding. Its largest entries have the CPU's bits, so that
both choose the same among nearly equal ones.
"""

import cupy
import numpy as np

from bsvd_dask.kernels.cpu.gram import NO_ENTRY, Sparse
from bsvd_dask.kernels.cuda import source
from bsvd_dask.kernels.cuda.runtime import kernel
from bsvd_dask.kernels.cuda.topk import dense_row_ranges, largest
from bsvd_dask.kernels.memory import indptr_from_counts, rows_of_entries


def sample_rows(
    matrix: Sparse, sizes: cupy.ndarray, first_key: int, scales: tuple[cupy.ndarray, cupy.ndarray]
) -> Sparse:
    """Draw and scale the same `sizes[n]` nonzero entries of each row n as the CPU does."""
    indptr = indptr_from_counts(sizes)
    n_entries = int(indptr[-1])
    out = indptr, cupy.empty(n_entries, np.uint32), cupy.empty(n_entries, np.float32)
    arguments = *matrix, len(sizes), np.uint64(first_key).view(np.int64), *scales, *out
    kernel(source.GRAM, "sample_rows").for_each(len(sizes), *arguments)
    return out


def columns_between(matrix: Sparse, first: int, stop: int) -> Sparse:
    """Return the entries in the columns from `first` to `stop`."""
    indptr, indices, data = matrix
    kept = cupy.flatnonzero((indices >= first) & (indices < stop))
    return cupy.searchsorted(kept, indptr), indices[kept], data[kept]


def gram_product(matrix: Sparse, table: cupy.ndarray) -> cupy.ndarray:
    """Return B'(B table) in one pass over B."""
    n_rows, width, out = len(matrix[0]) - 1, table.shape[1], cupy.zeros(table.shape, np.float64)
    kernel(source.GRAM, "gram_product").for_each(n_rows * width, *matrix, n_rows, width, table, out)
    return out.astype(np.float32)


def keep_largest_cooccurrences(
    by_item: Sparse, items: cupy.ndarray, by_user: Sparse, n_items: int, best: cupy.ndarray
) -> None:
    """Merge the largest off-diagonal entries of the rows `items` of G into `best`, in place."""
    k = best.shape[1]
    for rows in dense_row_ranges(len(items), n_items, k):
        at, sums = slice(rows.start, rows.stop), cupy.zeros((len(rows), n_items), np.float32)
        own = by_item[0][at.start :], *by_item[1:], items[at].astype(np.int64)
        arguments = *own, len(rows), *by_user, n_items, best[at], k, sums
        kernel(source.GRAM, "cooccurrences").launch(len(rows), *arguments)
        columns, values = largest(sums, k)
        del sums, arguments
        bits = values.view(np.uint32)  # 0 and 1 are zero
        best[at] = cupy.where(bits > 1, columns.astype(np.uint64) << np.uint64(32) | bits, NO_ENTRY)


def sampled_product(
    left: Sparse, right: Sparse, indptr: cupy.ndarray, indices: cupy.ndarray
) -> cupy.ndarray:
    """Return the entries of `left @ right` at a CSR pattern."""
    out = cupy.empty(len(indices), np.float32)
    arguments = *left, *right, rows_of_entries(indptr), indices, len(out), out
    kernel(source.GRAM, "sampled_product").for_each(len(out), *arguments)
    return out
