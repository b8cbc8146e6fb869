"""The dense parts of one step of the implicit-feedback prior, on a GPU."""

import cupy
import numpy as np

from bsvd_dask.kernels.cuda import source
from bsvd_dask.kernels.cuda.runtime import kernel
from bsvd_dask.kernels.memory import LANES, FieldColumns, as_float32


def _launch(name: str, n_runs: int, rows: cupy.ndarray, work: cupy.ndarray, *args: object) -> None:
    """Start a kernel with a thread for each factor and the bias, in each of some runs of rows."""
    width = work.shape[1] - LANES
    arguments = rows, *rows.shape, width, *args
    kernel(source.IMPLICIT_PRIOR, name).for_each(n_runs * (width + 1), *arguments)


def weighted_residuals(
    rows: cupy.ndarray, weights: cupy.ndarray, out: cupy.ndarray, x: FieldColumns, z: FieldColumns
) -> None:
    """Write `weights * (X - Z)` into the work matrix `out`."""
    _launch("weighted_residuals", len(rows), rows, out, *x, *z, weights, out)


def search_direction(
    rows: cupy.ndarray,
    products: cupy.ndarray,
    direction: cupy.ndarray,
    w: FieldColumns,
    ridges: tuple[float, float],
    unit: float,
) -> cupy.ndarray:
    """Write D into `direction`, and return sum(G D) and ridge sum(D^2) in fixed point."""
    sums = cupy.zeros((2, products.shape[1]), np.int64)
    arguments = *w, products, *as_float32((*ridges, unit)), direction, sums
    _launch("search_direction", -(-len(rows) // source.RUN), rows, products, *arguments)
    return sums


def weighted_squares(matrix: cupy.ndarray, weights: cupy.ndarray, unit: float) -> cupy.ndarray:
    """Return each column's sum of `weights * matrix^2`, in fixed point."""
    sums = cupy.zeros(matrix.shape[1], np.int64)
    arguments = matrix, *matrix.shape, weights, np.float32(unit), sums
    n_threads = -(-len(matrix) // source.RUN) * len(sums)
    kernel(source.IMPLICIT_PRIOR, "weighted_squares").for_each(n_threads, *arguments)
    return sums


def take_step(
    rows: cupy.ndarray,
    direction: cupy.ndarray,
    row_scales: cupy.ndarray,
    step_sizes: cupy.ndarray,
    field: FieldColumns,
) -> None:
    """Add the work matrix `direction`, scaled by row and by column, to one field of `rows`."""
    _launch("take_step", len(rows), rows, direction, *field, direction, row_scales, step_sizes)
