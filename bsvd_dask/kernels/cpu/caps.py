"""Caps on how many items of a list may share a value, such as a brand."""

from typing import NamedTuple

import numpy as np

from bsvd_dask.kernels.cpu.jit import kernel, read_only


class Limits(NamedTuple):
    """Item i has `values[indptr[i]:indptr[i + 1]]`. A list may hold the value v `most[v]` times."""

    indptr: np.ndarray  # int64
    values: np.ndarray  # uint32
    most: np.ndarray  # int64


@kernel
def has_room(indptr: np.ndarray, values: np.ndarray, room: np.ndarray, item: int) -> bool:
    """Whether a list may take `item`. `room[v]` is how many more it may take with the value v."""
    fits = True
    for entry in range(indptr[item], indptr[item + 1]):
        fits &= room[values[entry]] > 0
    return fits


@kernel
def add_room(
    indptr: np.ndarray, values: np.ndarray, room: np.ndarray, item: int, step: int
) -> None:
    """Add `step` to the `room` for each value of `item`, in place."""
    for entry in range(indptr[item], indptr[item + 1]):
        room[values[entry]] += step


@kernel
def _admit(
    bounds: np.ndarray, items: np.ndarray, limits: tuple[np.ndarray, ...], out: np.ndarray, n: int
) -> None:
    indptr, values, most = limits
    room = most.copy()
    for owner in range(len(bounds) - 1):
        at, n_taken = bounds[owner], 0
        while at < bounds[owner + 1] and n_taken < n:
            if items[at] >= 0 and has_room(indptr, values, room, items[at]):
                add_room(indptr, values, room, items[at], -1)
                n_taken += 1
                out[at] = n_taken
            at += 1
        for taken in range(bounds[owner], at):
            if out[taken]:
                add_room(indptr, values, room, items[taken], 1)


def admit(bounds: np.ndarray, items: np.ndarray, limits: Limits, n: int) -> np.ndarray:
    """Walk down each ranking, and take the first `n` items that keep its list within `limits`.

    Ranking r is `items[bounds[r]:bounds[r + 1]]`, in which -1 is padding. Returns each entry's rank
    in its list, from 1, or 0 if it was not taken.
    """
    out, items = np.zeros(len(items), np.int64), items.astype(np.int64, copy=False)
    _admit(read_only(bounds), read_only(items), tuple(map(read_only, limits)), out, n)
    return out
