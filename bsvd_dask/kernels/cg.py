"""A ridge regression for each list of ratings, by preconditioned conjugate gradients."""

from functools import cache
from typing import Any

import numpy as np

from bsvd_dask.kernels.jit import kernel, read_only
from bsvd_dask.kernels.memory import PREFETCH_DISTANCE, aligned_zeros
from bsvd_dask.kernels.simd_rows import add_row, dot_rows, fetch_row

_SLOPE, _SCALED, _PATH, _BEND = range(4)  # the rows of the scratch table
_SAMPLE = 512
_CONVERGED = 1e-9  # the squared slope, as a share of the first


@cache
def _ridge_kernel(width: int) -> Any:
    def solve(
        lists: tuple[np.ndarray, np.ndarray],
        fresh: tuple[np.ndarray, np.ndarray],
        targets: np.ndarray,
        features: np.ndarray,
        anchors: np.ndarray,
        columns: np.ndarray,
        shape: np.ndarray,
        steps: np.ndarray,
        x: np.ndarray,
        work: np.ndarray,
    ) -> None:
        for row in range(len(x)):
            count = np.float32(lists[0][row + 1] - lists[0][row])
            first = before = np.float32(0)
            # Pass 0 finds the slope at x, and each later one the bend along the next path.
            for step in range(steps[row] + 1):
                into = _BEND if step else _SLOPE
                for f in range(width):
                    work[into, f] = 0
                    if not step:
                        work[_PATH, f] = anchors[row, f] - x[row, f]
                for f in range(len(shape)):
                    penalty = columns[0, f] + columns[1, f] * count
                    add_row(width, work, into, shape, f, penalty * work[_PATH, f])
                indptr, indices = lists if step else fresh
                last = len(indices) - 1
                # A lone step needs only its length, which a sample of a long list gives.
                stride = int(count) // _SAMPLE + 1 if step and steps[row] == 1 else 1
                for n in range(indptr[row], indptr[row + 1], stride):
                    fetch_row(
                        width,
                        features,
                        indices[np.uint64(min(n + PREFETCH_DISTANCE * stride, last))],
                    )
                    other = indices[np.uint64(n)]
                    if step:
                        pull = np.float32(stride) * dot_rows(width, work, _PATH, features, other)
                    else:
                        pull = targets[np.uint64(n)] - dot_rows(width, x, row, features, other)
                    add_row(width, work, into, features, other, pull)
                if step:
                    bend = dot_rows(width, work, _PATH, work, _BEND)
                    if not bend > 0:
                        break
                    add_row(width, x, row, work, _PATH, before / bend)
                    add_row(width, work, _SLOPE, work, _BEND, -before / bend)

                for f in range(width):
                    diagonal = columns[2, f] + columns[3, f] * count
                    work[_SCALED, f] = work[_SLOPE, f] / diagonal
                steepness = dot_rows(width, work, _SLOPE, work, _SCALED)
                first = first if step else steepness
                if not steepness > _CONVERGED * first:
                    break
                turn = steepness / before if step else np.float32(0)
                for f in range(width):
                    work[_PATH, f] = work[_SCALED, f] + turn * work[_PATH, f]
                before = steepness

    return kernel(solve, width)


def solve_ridge_rows(
    lists: tuple[np.ndarray, np.ndarray],
    fresh: tuple[np.ndarray, np.ndarray, np.ndarray],
    features: np.ndarray,
    x: np.ndarray,
    anchors: np.ndarray,
    columns: np.ndarray,
    shape: np.ndarray,
    steps: np.ndarray,
) -> None:
    """Move each row of `x`, in place and by up to its `steps`, towards the least of::

        sum over its list of (target - x . features[other])^2 + d' penalty shape d,  d = x - anchor

    `lists` are edges and others. The `fresh` among them come with targets, and the target of any
    other is what x predicts at first. `columns` has each column's penalty for a row and for each
    rating, and then the same two for the preconditioner. Where that is infinite, x stays.
    """
    inputs = map(read_only, (fresh[2], features, anchors, columns, shape, steps))
    pairs = ((read_only(each[0]), read_only(each[1])) for each in (lists, fresh))
    _ridge_kernel(x.shape[1])(*pairs, *inputs, x, aligned_zeros(4, x.shape[1]))
