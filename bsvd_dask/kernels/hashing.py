"""Counter-based random numbers: the SplitMix64 hash (Steele, Lea and Flood 2014) of a key.

Each number depends only on its key, the seed and the stream, so any partition of the work draws the
same numbers. NumPy's generators are sequential, and their output may change between versions.
"""

from enum import IntEnum

import numpy as np

KEYS_PER_ROW = 1024  # `add_noise` (cpu/rows.py) reserves this many hash keys for each row
GOLDEN_GAMMA = 0x9E3779B97F4A7C15  # SplitMix64's increment


class Stream(IntEnum):
    """An independent stream of numbers for each use of a seed.

    Where users and items both draw, the stream is the value plus the axis (0 or 1).
    """

    SLOTS = 0
    FACTORS = 2
    SPLIT = 4
    SVD = 5
    ROW_SAMPLE = 16
    HOLDOUT = 17  # the users, and then their pairs
    FEATURES = 19


def mix(keys: np.ndarray) -> np.ndarray:
    """Hash uint64 keys in place with SplitMix64's finaliser, a bijection, and return them."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(multiplier)
    keys ^= keys >> np.uint64(31)
    return keys


def salt(seed: int, stream: int) -> np.uint64:
    """Return the state from which one stream of a seed starts."""
    return np.uint64(mix(mix(np.array([seed], np.uint64)) + np.uint64(stream + 1))[0])


def random_bits(keys: np.ndarray, seed: int, stream: int) -> np.ndarray:
    """Return a random uint64 for each non-negative integer key. Distinct keys never collide."""
    states = keys.astype(np.uint64)
    states *= np.uint64(GOLDEN_GAMMA)
    states += salt(seed, stream)
    return mix(states)


def random_rows(n_rows: int, limits: list[int]) -> np.ndarray:
    """Return fixed pseudo-random integers (n_rows, len(limits)), below each column's limit."""
    draws = random_bits(np.arange(n_rows * len(limits)), 0, 0) >> np.uint64(40)
    return draws.astype(np.int64).reshape(n_rows, -1) % limits
