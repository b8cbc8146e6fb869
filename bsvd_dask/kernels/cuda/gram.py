"""The Gram matrix G = B'B of a sparse users x items matrix B, on a GPU.

Products with G go through cuSPARSE, and agree with the CPU's to rounding. G's largest entries come
from lists.cu and have the CPU's bits, so that both choose the same among nearly equal ones.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cupy
import numpy as np
from cupyx.scipy.sparse import csr_matrix

from bsvd_dask.kernels.cpu.gram import NO_ENTRY, Sparse
from bsvd_dask.kernels.cuda.runtime import (
    explaining_errors,
    free_memory,
    kernel,
    on_gpu,
)
from bsvd_dask.kernels.cuda.source import LISTS
from bsvd_dask.kernels.cuda.topk import dense_row_ranges, largest
from bsvd_dask.kernels.memory import indptr_from_counts
from bsvd_dask.kernels.transfer import DeviceArray

_BYTES_PER_ENTRY = 48  # of B: for B, its transpose, and the scratch space that makes the transpose
_FREE_SHARE = 1 / 8  # of the GPU's free memory is left, for dense rows of G


class _DeviceCSR(NamedTuple):
    """A CSR matrix with int32 indices. Dask can measure, move and spill it."""

    indptr: DeviceArray
    indices: DeviceArray
    data: DeviceArray
    shape: tuple[int, int]

    @classmethod
    def of(cls, matrix: csr_matrix) -> "_DeviceCSR":
        indptr, indices, data = map(DeviceArray, (matrix.indptr, matrix.indices, matrix.data))
        return cls(indptr, indices, data, matrix.shape)

    def arrays(self) -> list[cupy.ndarray]:
        return [on_gpu(self.indptr), on_gpu(self.indices), on_gpu(self.data)]

    def to_cupy(self) -> csr_matrix:
        indptr, indices, data = self.arrays()
        return csr_matrix((data, indices, indptr), shape=self.shape)


class GramFactors(NamedTuple):
    """B and B' in GPU memory."""

    by_user: _DeviceCSR
    by_item: _DeviceCSR


@explaining_errors()
def upload(parts: Sequence[Sparse], n_items: int, width: int) -> GramFactors | None:
    """Stack the `parts` of B on the GPU, and transpose it.

    Returns None if B is empty, or if it does not fit beside products of `width` columns.
    """
    indptr = indptr_from_counts(np.concatenate([np.diff(part[0]) for part in parts]))
    n_users, n_entries = len(indptr) - 1, int(indptr[-1])
    needed = n_entries * _BYTES_PER_ENTRY + 2 * 4 * width * (n_users + n_items)
    if not 0 < n_entries < 2**31 or needed > (1 - _FREE_SHARE) * free_memory():
        return None
    indices, data, start = cupy.empty(n_entries, np.int32), cupy.empty(n_entries, np.float32), 0
    for _, part_indices, part_data in parts:
        stop = start + len(part_indices)
        indices[start:stop].set(part_indices.view(np.int32))
        data[start:stop].set(part_data)
        start = stop
    by_user = csr_matrix((data, indices, on_gpu(indptr.astype(np.int32))), shape=(n_users, n_items))
    by_item = by_user.T.tocsr()
    by_item.sort_indices()  # cuSPARSE does not promise ascending users
    return GramFactors(_DeviceCSR.of(by_user), _DeviceCSR.of(by_item))


@explaining_errors()
def gram_product(factors: GramFactors, table: np.ndarray) -> np.ndarray:
    """Return B'(B table). `table` is float32, with a row for each item."""
    by_user, by_item = factors.by_user.to_cupy(), factors.by_item.to_cupy()
    return np.asarray((by_item @ (by_user @ on_gpu(table))).get())


@explaining_errors()
def largest_cooccurrences(factors: GramFactors, k: int) -> np.ndarray:
    """Return `best` of `gram.keep_largest_cooccurrences` for every item. k is at most n_items."""
    n_items = factors.by_item.shape[0]
    matrices = *factors.by_item.arrays(), *factors.by_user.arrays()
    best = np.empty((n_items, k), np.uint64)
    for items in dense_row_ranges(n_items, n_items):
        rows = cupy.zeros((len(items), n_items), np.float32)
        sizes = np.int32(items.start), np.int32(len(items)), np.int32(n_items)
        kernel(LISTS, "cooccurrences").launch(len(items), *matrices, *sizes, rows)
        columns, values = largest(rows, k)
        del rows
        bits = values.view(np.uint32)
        entries = columns.astype(np.uint64) << np.uint64(32) | bits
        best[items.start : items.stop] = np.where(bits > 1, entries, NO_ENTRY)  # 0 and 1 are zero
    return best
