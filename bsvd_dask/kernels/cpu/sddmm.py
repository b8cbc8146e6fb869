"""Sampled dense-dense matrix multiplication (SDDMM): chosen entries of `left @ right.T`.

Prediction uses it to compute p . q for a list of (user, item) pairs.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from bsvd_dask.kernels.cpu.jit import kernel, read_only
from bsvd_dask.kernels.cpu.simd_rows import dot_rows, fetch_row
from bsvd_dask.kernels.memory import PREFETCH_DISTANCE


# Reassociation lets LLVM vectorize the sum, but the last bits may then differ between CPUs. That is
# acceptable because training does not use this kernel.
@partial(kernel, fastmath={"reassoc", "contract"})
def _add_dots(
    left: np.ndarray, rows: np.ndarray, right: np.ndarray, columns: np.ndarray, out: np.ndarray
) -> None:
    for n in range(len(out)):
        if rows[n] >= 0 and columns[n] >= 0:
            p, q = left[rows[n]], right[columns[n]]
            total = 0.0
            for f in range(len(p)):
                total += np.float64(p[f]) * np.float64(q[f])
            out[n] += total


def add_dots(
    left: np.ndarray, rows: np.ndarray, right: np.ndarray, columns: np.ndarray, out: np.ndarray
) -> None:
    """Do `out[n] += left[rows[n]] @ right[columns[n]]` in place, summing in float64.

    `left` and `right` have k columns each. A pair with a negative index (an unknown id) is skipped.
    """
    _add_dots(read_only(left), read_only(rows), read_only(right), read_only(columns), out)


@cache
def _sampled_dots_kernel(width: int) -> Callable[..., None]:
    """Return the loop of `sampled_dots` for one width."""

    def multiply(
        indptr: np.ndarray,
        indices: np.ndarray,
        left: np.ndarray,
        right: np.ndarray,
        out: np.ndarray,
    ) -> None:
        last = len(indices) - 1
        for row in range(len(indptr) - 1):
            for n in range(indptr[row], indptr[row + 1]):
                fetch_row(width, right, indices[np.uint64(min(n + PREFETCH_DISTANCE, last))])
                out[np.uint64(n)] = dot_rows(width, left, row, right, indices[np.uint64(n)])

    return kernel(multiply, width)


def sampled_dots(
    indptr: np.ndarray, indices: np.ndarray, left: np.ndarray, right: np.ndarray
) -> np.ndarray:
    """Return `left[row] @ right[column]`, in float32, for each entry of a CSR pattern.

    Both matrices have the same width, padded to whole SIMD vectors.
    """
    out = np.empty(len(indices), np.float32)
    _sampled_dots_kernel(left.shape[1])(*map(read_only, (indptr, indices, left, right)), out)
    return out
