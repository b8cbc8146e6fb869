"""The primitives that differ by device. Each runs where its first array is.

Everything else that a fit does to arrays is written once, in NumPy's functions. The docstrings are
those in `cpu/`.
"""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any, TypeVar, cast

import numpy as np

from bsvd_dask.kernels.cpu import (
    baseline,
    bloom,
    csr,
    fixed_point,
    gram,
    implicit_prior,
    probe,
    rows,
    score,
    sddmm,
    sequences,
    sgd,
    sorting,
    spmm,
    weightings,
)

Function = TypeVar("Function", bound=Callable[..., Any])


def _by_device(on_cpu: Function, module: str | None = None) -> Function:
    """Return a function that calls `on_cpu`, or for CuPy's arrays its namesake in `cuda/`."""
    twin = f"{__package__}.cuda.{module or on_cpu.__module__.rpartition('.')[2]}"

    @wraps(on_cpu)
    def call(*args: Any, **options: Any) -> Any:
        first = args[0]
        while isinstance(first, list | tuple):
            first = first[0]
        if isinstance(first, np.ndarray):
            return on_cpu(*args, **options)
        return getattr(import_module(twin), on_cpu.__name__)(*args, **options)

    return cast(Function, call)


# Integers: sorting, counting and looking up.
best_first = _by_device(sorting.best_first)
bincount = _by_device(sorting.bincount)
count_digits = _by_device(sorting.count_digits)
lexsort = _by_device(sorting.lexsort)
partition = _by_device(sorting.partition)
possibly_repeated = _by_device(bloom.possibly_repeated, "sorting")
presence = _by_device(sorting.presence)
sort_by_keys = _by_device(sorting.sort_by_keys)
sort_by_pair = _by_device(sorting.sort_by_pair)
take = _by_device(sorting.take)
unique_inverse = _by_device(sorting.unique_inverse)

# float32 arithmetic that keeps subnormal numbers, on arrays of up to two dimensions.
add = _by_device(rows.add, "rows")
divide = _by_device(rows.divide, "rows")
multiply = _by_device(rows.multiply, "rows")
subtract = _by_device(rows.subtract, "rows")

# Passes over ratings.
add_residual_sums = _by_device(baseline.add_residual_sums)
calibration_sums = _by_device(probe.calibration_sums)
move_probe_last = _by_device(probe.move_probe_last)
power_sums = _by_device(fixed_point.power_sums)
score_block = _by_device(score.score_block)
sgd_block = _by_device(sgd.sgd_block)
spmm_block = _by_device(spmm.spmm_block)

# Passes over the rows of a stripe.
add_noise = _by_device(rows.add_noise)
apply_gradient = _by_device(rows.apply_gradient)
leave_one_out_sums = _by_device(baseline.leave_one_out_sums)
scatter_scaled = _by_device(rows.scatter_scaled)
search_direction = _by_device(implicit_prior.search_direction)
set_steps = _by_device(rows.set_steps)
take_step = _by_device(implicit_prior.take_step)
weighted_residuals = _by_device(implicit_prior.weighted_residuals)
weighted_squares = _by_device(implicit_prior.weighted_squares)

# CSR matrices. On a GPU, their sums agree with the CPU's to rounding.
column_sums = _by_device(weightings.column_sums)
columns_between = _by_device(gram.columns_between)
copy_segments = _by_device(csr.copy_segments)
find_entries = _by_device(csr.find_entries)
gram_product = _by_device(gram.gram_product)
keep_largest_cooccurrences = _by_device(gram.keep_largest_cooccurrences)
latest_baskets = _by_device(sequences.latest_baskets)
mix_weightings = _by_device(weightings.mix_weightings)
reduce_segments = _by_device(csr.reduce_segments)
row_sums = _by_device(weightings.row_sums)
sample_rows = _by_device(gram.sample_rows)
sampled_dots = _by_device(sddmm.sampled_dots)
sampled_product = _by_device(gram.sampled_product)
spmm_csr = _by_device(spmm.spmm_csr)
transpose_columns = _by_device(csr.transpose_columns)
