"""How a stripe of users or items lies in memory while it trains.

A row is its factors, padded with zeros to whole vectors, then one vector of scalars. One prefetch
stream thus brings all that an update needs. A stripe ends with a row of zeros, for unknown ids.
"""

import numpy as np

from bsvd_dask.kernels.jit import kernel

LANES = 16

# The scalars, counted from the end of the factors. Steps and decays are set anew for each epoch.
BIAS, BIAS_STEP, BIAS_DECAY, STEP, DECAY, COUNT = range(6)


def width_for(n_factors: int) -> int:
    """How many floats the factors of a row take."""
    return -(-n_factors // LANES) * LANES


def width_of(stripe: np.ndarray) -> int:
    """How many floats the factors take in each row of `stripe`."""
    return stripe.shape[1] - LANES


def scalars(stripe: np.ndarray) -> np.ndarray:
    """A view of the scalars of the real rows."""
    return stripe[:-1, -LANES:]


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    skip = -raw.ctypes.data % 64
    return raw[skip : skip + size].view(dtype).reshape(shape)


def new_stripe(n_rows: int, n_factors: int) -> np.ndarray:
    """A stripe of zeros whose rows start on cache lines."""
    stripe = _aligned((n_rows + 1, width_for(n_factors) + LANES), np.dtype(np.float32))
    stripe[:] = 0
    return stripe


def copy_stripe(stripe: np.ndarray) -> np.ndarray:
    """A writable copy that starts on a cache line."""
    copy = _aligned(stripe.shape, stripe.dtype)
    copy[:] = stripe
    return copy


@kernel
def _set_steps(stripe: np.ndarray, settings: np.ndarray) -> None:
    rate, bias_rate, penalty, bias_penalty, prior, knee = settings
    one, half = np.float32(1), np.float32(0.5)
    for row in range(len(stripe) - 1):
        values = stripe[row, -LANES:]
        pace, rarity = np.sqrt(min(one, knee / values[COUNT])), prior / values[COUNT]
        values[STEP], values[BIAS_STEP] = rate * pace, bias_rate * pace
        values[DECAY] = min(values[STEP] * penalty * (one + rarity), half)
        values[BIAS_DECAY] = min(values[BIAS_STEP] * bias_penalty * rarity, half)


def set_steps(stripe: np.ndarray, *settings: float) -> None:
    """Work out each row's steps from (rate, bias_rate, penalty, bias_penalty, prior, knee).

    For a row with n ratings::

        pace      = sqrt(min(1, knee / n))
        step      = rate * pace         decay      = min(step * penalty * (1 + prior / n), 1/2)
        bias_step = bias_rate * pace    bias_decay = min(bias_step * bias_penalty * prior / n, 1/2)
    """
    with np.errstate(over="ignore"):
        _set_steps(stripe, np.array(settings, np.float32))
