"""Seeded randomness that depends on a key alone.

A NumPy stream cannot be cut by partition and may change between versions. A hash can and does not.
"""

from enum import IntEnum

import numpy as np

_BATCH = 2**16  # values drawn at a time
_KEYS_PER_ROW = 1024


class Stream(IntEnum):
    """One independent stream for each use of a seed. A side adds its axis (0 or 1)."""

    SLOTS = 0
    FACTORS = 2
    SPLIT = 4
    SVD = 5


def mix(keys: np.ndarray) -> np.ndarray:
    """Scramble uint64 keys in place with SplitMix64's finaliser, which is one-to-one."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    keys ^= keys >> np.uint64(31)
    return keys


def random_bits(keys: np.ndarray, seed: int, stream: int) -> np.ndarray:
    """64 random bits for each non-negative integer key. Distinct keys get distinct bits."""
    salt = mix(mix(np.array([seed], np.uint64)) + np.uint64(stream + 1))
    spread = keys.astype(np.uint64)
    spread *= np.uint64(0x9E3779B97F4A7C15)
    spread += salt
    return mix(spread)


def add_noise(table: np.ndarray, keys: np.ndarray, reach: float, seed: int, stream: int) -> None:
    """Add uniform noise from -`reach` to `reach` that depends only on each row's key."""
    k = table.shape[1]
    draws, batch = np.arange(-(-k // 4)), _BATCH // k
    for start in range(0, len(keys), batch):
        cells = keys[start : start + batch, None].astype(np.int64) * _KEYS_PER_ROW + draws
        noise = random_bits(cells, seed, stream).astype("<u8", copy=False).view("<i2")
        table[start : start + len(cells)] += noise[:, :k] * np.float32(reach / 2**15)
