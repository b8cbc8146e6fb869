"""Setting a block's probe ratings apart, and predicting them (blocks/probe.py), on the CPU."""

import numpy as np

from bsvd_dask.kernels.cpu.jit import kernel
from bsvd_dask.kernels.memory import BIAS, COUNT, LANES


@kernel
def move_probe_last(
    records: np.ndarray, sub_blocks: np.ndarray, user_groups: np.ndarray, item_groups: np.ndarray
) -> np.ndarray:
    """Partition each sub-block in place, stably, so that its probe ratings come last.

    `sub_blocks` is int64 (n, 2): each one's start and stop. A rating is in the probe if its
    user's group equals its item's. Returns where each sub-block's probe ratings start.
    """
    probe_starts = np.empty(len(sub_blocks), np.int64)
    waiting = np.empty((records.shape[1], 3), np.uint32)  # only the part in use is ever touched
    for part in range(len(sub_blocks)):
        free, n_waiting = sub_blocks[part, 0], 0
        for n in range(sub_blocks[part, 0], sub_blocks[part, 1]):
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
        probe_starts[part] = free
        for n in range(n_waiting):
            for field in range(3):
                records[field, free + n] = waiting[n, field]
    return probe_starts


@kernel
def products_and_errors(
    user_rows: np.ndarray,
    item_rows: np.ndarray,
    ratings: np.ndarray,
    sub_blocks: np.ndarray,
    users: np.ndarray,
    items: np.ndarray,
    n_factors: int,
) -> np.ndarray:
    """Return float64 (2, n): p . q and `rating - b_u - b_i - p . q` for these `sub_blocks`.

    A user's or an item's only rating is left out, because that row has not been trained at all.
    """
    n_ratings = 0
    for start, stop in sub_blocks:
        n_ratings += stop - start
    found, n_found = np.empty((2, n_ratings)), 0
    for part in range(len(sub_blocks)):
        for n in range(sub_blocks[part, 0], sub_blocks[part, 1]):
            user, item = users[user_rows[n]], items[item_rows[n]]
            if user[COUNT - LANES] == 1 or item[COUNT - LANES] == 1:
                continue
            product = 0.0
            for f in range(n_factors):
                product += np.float64(user[f]) * item[f]
            found[0, n_found] = product
            found[1, n_found] = ratings[n] - product - user[BIAS - LANES] - item[BIAS - LANES]
            n_found += 1
    return found[:, :n_found]
