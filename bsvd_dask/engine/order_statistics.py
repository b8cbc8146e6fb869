"""Exact order statistics over partitions, without sorting or moving them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bsvd_dask.engine.graph import Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.kernels.sorting import count_digits

_DIGIT = 16


def sortable(values: np.ndarray) -> np.ndarray:
    """Unsigned integers in the order of signed integers, floats or times of the same size."""
    bits = values.view(f"i{values.itemsize}")
    sign = np.iinfo(bits.dtype).min
    flips = bits >> 8 * values.itemsize - 1 | sign if values.dtype.kind == "f" else sign
    return (bits ^ flips).view(f"u{values.itemsize}")


def float32_of(key: int) -> float:
    """The inverse of `sortable` for a float32."""
    return float(np.uint32(key ^ (1 << 31 if key >> 31 else 2**32 - 1)).view(np.float32))


def _count(
    part: Any, prefixes: list[int], shift: int, keys_of: Callable[..., np.ndarray], *args: Any
) -> np.ndarray:
    keys = keys_of(part, *args)
    return np.stack([count_digits(keys, prefix, shift, _DIGIT) for prefix in prefixes])


def order_statistics(
    runner: Runner,
    parts: Sequence[Handle],
    ranks: Sequence[int],
    bits: int,
    keys_of: Callable[..., np.ndarray],
    *args: Any,
) -> list[int]:
    """The keys at `ranks` (from 0) among all `keys_of(part, *args)`, unsigned and `bits` wide.

    Each pass counts the next 16 bits of the keys that agree with what is known so far.
    """
    found, left = [0] * len(ranks), list(ranks)
    for shift in range(bits - _DIGIT, -1, -_DIGIT):
        prefixes = sorted(set(found))
        counts = runner.reduce(_count, parts, prefixes, shift, keys_of, *args)
        for n, prefix in enumerate(found):
            below = np.append(0, counts[prefixes.index(prefix)].cumsum())
            digit = int(np.searchsorted(below, left[n], side="right")) - 1
            found[n], left[n] = prefix << _DIGIT | digit, left[n] - int(below[digit])
    return found
