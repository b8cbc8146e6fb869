"""Finding a block's probe ratings, and predicting them (blocks/probe.py), on a GPU."""

import cupy
import numpy as np

from bsvd_dask.kernels.cuda import source
from bsvd_dask.kernels.cuda.runtime import kernel


def move_probe_last(
    records: cupy.ndarray,
    ranges: cupy.ndarray,
    user_groups: cupy.ndarray,
    item_groups: cupy.ndarray,
) -> cupy.ndarray:
    """Return where each range's probe ratings start. In a GPU's tiles, none has to move."""
    starts = cupy.empty(len(ranges), np.int64)
    arguments = records, records.shape[1], ranges, len(ranges), user_groups, item_groups, starts
    kernel(source.PROBE, "find_probe").for_each(len(ranges), *arguments)
    return starts


def calibration_sums(
    records: cupy.ndarray,
    ranges: cupy.ndarray,
    users: cupy.ndarray,
    items: cupy.ndarray,
    n_factors: int,
    max_error: float,
    unit: float,
) -> cupy.ndarray:
    """Return the sums of x^2, x e and x^2 e^2, for x = p . q and the clipped error e."""
    sums = cupy.zeros(3, np.float64)
    kernel(source.PROBE, "calibration_sums").for_each(
        len(ranges),
        *(records, records.shape[1], ranges, len(ranges)),
        *(users, users.shape[1], items, items.shape[1]),
        *(n_factors, float(max_error), float(unit), sums),
    )
    return sums
