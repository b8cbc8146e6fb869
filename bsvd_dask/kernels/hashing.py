"""Counter-based random numbers: the SplitMix64 hash (Steele, Lea and Flood 2014) of a key.

Each number depends only on its key, the seed and the stream, so any partition of the work draws the
same numbers. NumPy's generators are sequential, and their output may change between versions.
"""

from enum import IntEnum

import numpy as np

_BATCH = 2**16  # values drawn at a time, which bounds the temporary arrays
_KEYS_PER_ROW = 1024  # `add_noise` reserves this many hash keys for each row
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15  # SplitMix64's increment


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


def mix(keys: np.ndarray) -> np.ndarray:
    """Hash uint64 keys in place with SplitMix64's finaliser, a bijection, and return them."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(multiplier)
    keys ^= keys >> np.uint64(31)
    return keys


def random_bits(keys: np.ndarray, seed: int, stream: int) -> np.ndarray:
    """Return a random uint64 for each non-negative integer key. Distinct keys never collide."""
    salt = mix(mix(np.array([seed], np.uint64)) + np.uint64(stream + 1))
    states = keys.astype(np.uint64)
    states *= np.uint64(_GOLDEN_GAMMA)
    states += salt
    return mix(states)


def add_noise(
    matrix: np.ndarray, keys: np.ndarray, amplitude: float, seed: int, stream: int
) -> None:
    """Add uniform noise from `-amplitude` to `amplitude` to a float32 (n, k) matrix, in place.

    `keys` has shape (n,). A row's noise depends on its key, and not on its position.
    """
    k = matrix.shape[1]
    counters = np.arange(-(-k // 4))  # each 64-bit hash gives four 16-bit numbers
    batch = _BATCH // k
    for start in range(0, len(keys), batch):
        rows = slice(start, start + batch)
        hash_keys = keys[rows, None].astype(np.int64) * _KEYS_PER_ROW + counters
        noise = random_bits(hash_keys, seed, stream).astype("<u8", copy=False).view("<i2")
        matrix[start : start + len(noise)] += noise[:, :k] * np.float32(amplitude / 2**15)
