"""A ridge regression for each list of ratings, by preconditioned conjugate gradients."""

from functools import cache
from typing import Any

import numpy as np

from bsvd_dask.kernels.cpu import AHEAD
from bsvd_dask.kernels.jit import frozen, kernel
from bsvd_dask.kernels.rows import new_table
from bsvd_dask.kernels.tables import add_row, dot_rows, fetch_row

_SLOPE, _SCALED, _PATH, _BEND = range(4)  # the rows of the scratch table
_CONVERGED = 1e-9  # the squared slope, as a share of the first


@cache
def _ridge_kernel(width: int) -> Any:
    def solve(
        edges: np.ndarray,
        others: np.ndarray,
        targets: np.ndarray,
        features: np.ndarray,
        x: np.ndarray,
        anchors: np.ndarray,
        columns: np.ndarray,
        steps: np.ndarray,
        work: np.ndarray,
    ) -> None:
        last = len(others) - 1
        for row in range(len(x)):
            if not steps[row]:
                continue
            count = np.float32(edges[row + 1] - edges[row])
            for f in range(width):
                penalty = columns[0, f] + columns[1, f] * count
                work[_SLOPE, f], work[_PATH, f] = penalty * (anchors[row, f] - x[row, f]), 0
            for n in range(edges[row], edges[row + 1]):
                fetch_row(width, features, others[np.uint64(min(n + AHEAD, last))])
                other = others[np.uint64(n)]
                error = targets[np.uint64(n)] - dot_rows(width, x, row, features, other)
                add_row(width, work, _SLOPE, features, other, error)

            first = before = np.float32(1)
            for step in range(steps[row]):
                for f in range(width):
                    diagonal = columns[0, f] + (columns[1, f] + columns[2, f]) * count
                    work[_SCALED, f] = work[_SLOPE, f] / diagonal if diagonal > 0 else np.float32(0)
                steepness = dot_rows(width, work, _SLOPE, work, _SCALED)
                first = first if step else steepness
                if not steepness > _CONVERGED * first:
                    break
                turn, before = steepness / before, steepness
                for f in range(width):
                    work[_PATH, f] = work[_SCALED, f] + turn * work[_PATH, f]
                    work[_BEND, f] = (columns[0, f] + columns[1, f] * count) * work[_PATH, f]
                for n in range(edges[row], edges[row + 1]):
                    fetch_row(width, features, others[np.uint64(min(n + AHEAD, last))])
                    other = others[np.uint64(n)]
                    along = dot_rows(width, work, _PATH, features, other)
                    add_row(width, work, _BEND, features, other, along)
                bend = dot_rows(width, work, _PATH, work, _BEND)
                if not bend > 0:
                    break
                add_row(width, x, row, work, _PATH, steepness / bend)
                add_row(width, work, _SLOPE, work, _BEND, -steepness / bend)

    return kernel(solve, width)


def solve_ridges(
    lists: tuple[np.ndarray, np.ndarray, np.ndarray],
    features: np.ndarray,
    x: np.ndarray,
    anchors: np.ndarray,
    columns: np.ndarray,
    steps: np.ndarray,
) -> None:
    """Move each row of `x`, in place and by up to its `steps`, towards the least of::

        sum over its list of (target - x . features[other])^2 + sum(penalty * (x - anchor)^2)

    `lists` are edges, others and targets. `columns` has three rows: each column's penalty for a
    row, that for each rating, and its typical squared feature. A column with none stays as it is.
    """
    inputs = *map(frozen, (*lists, features)), x, *map(frozen, (anchors, columns, steps))
    _ridge_kernel(x.shape[1])(*inputs, new_table(4, x.shape[1]))
