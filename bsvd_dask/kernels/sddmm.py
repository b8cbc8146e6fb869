"""Sampled dense-dense matrix multiplication (SDDMM): chosen entries of `left @ right.T`.

Prediction uses it to compute p . q for a list of (user, item) pairs.
"""

from functools import partial

import numpy as np

from bsvd_dask.kernels.jit import kernel, read_only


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
