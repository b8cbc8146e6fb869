"""Products of a block with a table of one side's rows, summed into the other's. CPU only."""

from functools import cache
from typing import Any

import numpy as np

from bsvd_dask.kernels.cpu import AHEAD, columns_of
from bsvd_dask.kernels.jit import kernel
from bsvd_dask.kernels.rows import Form, Plane, Tiled
from bsvd_dask.kernels.vectors import add_plane, prefetch


@kernel
def _add_residuals(
    rows: np.ndarray, others: np.ndarray, values: np.ndarray, own: np.ndarray, other: np.ndarray
) -> None:
    for n in range(len(values)):
        own[rows[n], 0] += values[n] - other[others[n], 0]


def add_residuals(block: Tiled, axis: int, own: np.ndarray, other: np.ndarray) -> None:
    """Add to column 0 of each row of `own` its ratings less column 0 of their `other` rows."""
    columns = columns_of(block)
    _add_residuals(columns[axis], columns[1 - axis], columns[2], own, other)


@cache
def _planes_kernel(form: int, axis: int, target: int, source: int) -> Any:
    only = target | source

    def add(rows: np.ndarray, columns: np.ndarray, users: np.ndarray, items: np.ndarray) -> None:
        last = len(rows) - 1
        for n in range(len(rows)):
            at, ahead = np.uint64(n), np.uint64(min(n + AHEAD, last))
            prefetch(form, users, rows[ahead], items, columns[ahead], only)
            add_plane(form, users, rows[at], items, columns[at], axis, target, source)

    return kernel(add, form, axis, target, source)


def add_planes(
    block: Tiled,
    stripes: tuple[np.ndarray, np.ndarray],
    form: Form,
    axis: int,
    target: Plane,
    source: Plane,
) -> None:
    """For each rating, add to the `target` plane of its `axis` row the other's `source`."""
    _planes_kernel(form.code, axis, int(target), int(source))(*columns_of(block)[:2], *stripes)
