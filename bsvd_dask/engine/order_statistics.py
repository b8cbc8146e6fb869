"""Exact order statistics of partitioned data, by most-significant-digit radix selection.

The partitions are neither sorted nor moved. Only histograms travel.
"""

from collections.abc import Callable, Sequence

import numpy as np

from bsvd_dask.engine.graph import Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.kernels.dispatch import count_digits

_DIGIT_BITS = 16


def sortable(values: np.ndarray) -> np.ndarray:
    """Map signed integers, floats or times to unsigned integers of the same size and order."""
    bits = values.view(f"i{values.itemsize}")
    flips = np.iinfo(bits.dtype).min  # the sign bit
    if values.dtype.kind == "f":  # a negative float grows as its other bits shrink, so flip all
        flips = (bits >> (8 * values.itemsize - 1)) | flips
    return (bits ^ flips).view(f"u{values.itemsize}")


def float32_of(key: int) -> float:
    """Return the float32 that `sortable` maps to `key`."""
    flips = 1 << 31 if key >> 31 else 2**32 - 1
    return float(np.uint32(key ^ flips).view(np.float32))


def _histograms(
    part: object, prefixes: list[int], shift: int, keys_of: Callable[..., np.ndarray], *args: object
) -> np.ndarray:
    """For each prefix, count the values of the next digit among the keys that start with it."""
    keys = keys_of(part, *args)
    return np.stack([count_digits(keys, prefix, shift, _DIGIT_BITS) for prefix in prefixes])


def order_statistics(
    runner: Runner,
    parts: Sequence[Handle],
    ranks: Sequence[int],
    bits: int,
    keys_of: Callable[..., np.ndarray],
    *args: object,
) -> list[int]:
    """Return the keys that would be at the positions `ranks` if all keys were sorted.

    `keys_of(part, *args)` gives a partition's keys, as unsigned integers of `bits` bits. Each pass
    over the partitions determines 16 more bits of every answer.
    """
    prefixes = [0] * len(ranks)  # the leading digits of each answer
    ranks_within = list(ranks)  # each answer's rank among the keys that share its prefix
    for shift in range(bits - _DIGIT_BITS, -1, -_DIGIT_BITS):
        distinct = sorted(set(prefixes))
        counts = runner.reduce(_histograms, parts, distinct, shift, keys_of, *args)
        for n, prefix in enumerate(prefixes):
            below = np.append(0, counts[distinct.index(prefix)].cumsum())
            digit = int(np.searchsorted(below, ranks_within[n], side="right")) - 1
            prefixes[n] = (prefix << _DIGIT_BITS) | digit
            ranks_within[n] -= int(below[digit])
    return prefixes
