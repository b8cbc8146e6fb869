"""Setting a block's probe ratings apart, and predicting them (blocks/probe.py), on the CPU.

`ranges` is int64 (n, 2): the start and the stop of some sub-blocks in the block's `records`.
"""

import numpy as np

from bsvd_dask.kernels.cpu.jit import kernel, read_only
from bsvd_dask.kernels.memory import BIAS, COUNT, LANES
from bsvd_dask.kernels.threads import parallel_map


@kernel
def _move_probe_last(
    records: np.ndarray, start: int, stop: int, user_groups: np.ndarray, item_groups: np.ndarray
) -> int:
    waiting = np.empty((stop - start, 3), np.uint32)  # only the part in use is ever touched
    free, n_waiting = start, 0
    for n in range(start, stop):
        user, item, rating = records[0, n], records[1, n], records[2, n]
        if user_groups[user] == item_groups[item]:
            waiting[n_waiting, 0] = user
            waiting[n_waiting, 1] = item
            waiting[n_waiting, 2] = rating
            n_waiting += 1
        else:
            records[0, free] = user
            records[1, free] = item
            records[2, free] = rating
            free += 1
    for n in range(n_waiting):
        for field in range(3):
            records[field, free + n] = waiting[n, field]
    return free


def move_probe_last(
    records: np.ndarray, ranges: np.ndarray, user_groups: np.ndarray, item_groups: np.ndarray
) -> np.ndarray:
    """Partition each range in place, stably, so that its probe ratings come last.

    A rating is in the probe if its user's group equals its item's. Returns where each range's
    probe ratings start.
    """
    groups = read_only(user_groups), read_only(item_groups)
    starts = parallel_map(lambda each: _move_probe_last(records, *each, *groups), ranges.tolist())
    return np.array(starts, np.int64)


@kernel
def _calibration_sums(
    records: np.ndarray,
    ranges: np.ndarray,
    users: np.ndarray,
    items: np.ndarray,
    n_factors: int,
    max_error: float,
    unit: float,
) -> tuple[float, float, float]:
    xx = xe = xexe = 0.0
    ratings = records[2].view(np.float32)
    for part in range(len(ranges)):
        for n in range(ranges[part, 0], ranges[part, 1]):
            user, item = users[records[0, n]], items[records[1, n]]
            if user[COUNT - LANES] == 1 or item[COUNT - LANES] == 1:
                continue
            x = 0.0
            for f in range(n_factors):
                x += np.float64(user[f]) * item[f]
            e = ratings[n] - x - user[BIAS - LANES] - item[BIAS - LANES]
            e = max_error if e > max_error else -max_error if e < -max_error else e
            xx += np.rint(x * x * unit)
            xe += np.rint(x * e * unit)
            xexe += np.rint((x * e) * (x * e) * unit)
    return xx, xe, xexe


def calibration_sums(
    records: np.ndarray,
    ranges: np.ndarray,
    users: np.ndarray,
    items: np.ndarray,
    n_factors: int,
    max_error: float,
    unit: float,
) -> np.ndarray:
    """Return the sums of x^2, x e and x^2 e^2, for x = p . q and the clipped error e.

    Each term is multiplied by `unit` and rounded. A user's or an item's only rating is left out,
    because that row has not been trained at all.
    """
    arrays = map(read_only, (records, ranges, users, items))
    return np.array(_calibration_sums(*arrays, n_factors, float(max_error), unit))
