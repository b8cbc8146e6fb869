"""How a stripe of users or items lies in memory while it trains.

A row is its factors, padded with zeros to whole vectors; then any extra *planes* of that width;
then one vector of scalars. One prefetch stream thus brings all that an update needs. A stripe
ends with a row of zeros, for unknown ids.
"""

import math
from enum import IntFlag
from typing import NamedTuple

import numpy as np

LANES = 16

# The scalars. Steps and decays are set anew for each epoch.
BIAS, BIAS_STEP, BIAS_DECAY, STEP, DECAY, COUNT, BIAS_PRIOR_MEAN, BIAS_PRIOR_WEIGHT = range(8)


class RowField(IntFlag):
    """What a row may hold beside its factors, in this order."""

    NONE = 0
    GRADIENT = 1  # each update adds `error * other factors` to it
    PRIOR_MEAN = 2  # the factors decay towards it, and the bias towards BIAS_PRIOR_MEAN
    PRIOR_WEIGHTS = 4  # updates leave it alone


class RowLayout(NamedTuple):
    """All that a kernel is compiled for."""

    width: int
    users: RowField = RowField.NONE
    items: RowField = RowField.NONE

    @property
    def code(self) -> int:
        """The form as an integer, which is all that a cached kernel may capture."""
        return self.width << 8 | int(self.users) << 4 | int(self.items)

    @classmethod
    def decode(cls, code: int) -> "RowLayout":
        return cls(code >> 8, RowField(code >> 4 & 15), RowField(code & 15))

    def extra_fields(self, axis: int) -> RowField:
        return (self.users, self.items)[axis]

    def floats(self, axis: int) -> int:
        """How many floats come before a row's scalars."""
        return self.width * (1 + self.extra_fields(axis).bit_count())

    def offset(self, axis: int, row_field: RowField) -> int:
        """Where a plane starts in a row, or 0 if the row has none."""
        extra_fields = self.extra_fields(axis)
        return (
            self.width * (1 + (extra_fields & row_field - 1).bit_count())
            if extra_fields & row_field
            else 0
        )

    def view(
        self, stripe: np.ndarray, axis: int, row_field: RowField = RowField.NONE
    ) -> np.ndarray:
        """One plane of the real rows, or their factors."""
        return stripe[:-1, self.offset(axis, row_field) :][:, : self.width]


class ClipBounds(NamedTuple):
    """What a kernel clips."""

    error: float  # in both directions, before an update
    min_product: float = -np.inf
    max_product: float = np.inf


class StepSettings(NamedTuple):
    """One side's learning rates and L2 penalties in one epoch.

    A row with n ratings gets, all in float32::

        damping    = sqrt(min(1, damping_count / n))
        step       = learning_rate * damping
        bias_step  = bias_learning_rate * damping
        decay      = min(step * regularization * (1 + prior_count / n), 1/2)
        bias_decay = min(bias_step * bias_regularization * (bias_floor + prior_count / n), 1/2)
    """

    learning_rate: float
    bias_learning_rate: float
    regularization: float
    bias_regularization: float
    bias_floor: float  # 1 to penalise the bias for every rating, 0 for the prior alone
    prior_count: float  # a row with this many ratings is regularized twice as hard as a busy one
    damping_count: float  # a row with more ratings than this takes shorter steps


def as_float32(numbers: tuple[float, ...]) -> np.ndarray:
    """Settings as kernels take them. One that is too large becomes infinite."""
    with np.errstate(over="ignore"):
        return np.array(numbers, np.float32)


def padded_width(n_factors: int) -> int:
    """How many floats the factors of a row take."""
    return -(-n_factors // LANES) * LANES


def scalars(stripe: np.ndarray) -> np.ndarray:
    """A view of the scalars of the real rows."""
    return stripe[:-1, -LANES:]


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    skip = -raw.ctypes.data % 64
    return raw[skip : skip + size].view(dtype).reshape(shape)


def aligned_zeros(n_rows: int, n_columns: int) -> np.ndarray:
    """Rows of zeros, padded to whole vectors, that start on cache lines."""
    table = _aligned((n_rows, padded_width(n_columns)), np.dtype(np.float32))
    table[:] = 0
    return table


def aligned_columns(*columns: np.ndarray | float) -> np.ndarray:
    """A table with these columns side by side. The first has two dimensions; a number repeats."""
    ends = np.cumsum([np.shape(part)[1] if np.ndim(part) == 2 else 1 for part in columns])
    table = aligned_zeros(np.shape(columns[0])[0], int(ends[-1]))
    for part, end in zip(columns, ends, strict=True):
        table[:, slice(end - np.shape(part)[1], end) if np.ndim(part) == 2 else end - 1] = part
    return table


def new_stripe(n_rows: int, floats: int) -> np.ndarray:
    """A stripe of zeros with `floats` before each row's scalars."""
    return aligned_zeros(n_rows + 1, floats + LANES)


def copy_stripe(stripe: np.ndarray) -> np.ndarray:
    """A writable copy that starts on a cache line."""
    copy = _aligned(stripe.shape, stripe.dtype)
    copy[:] = stripe
    return copy


class TiledBlock(NamedTuple):
    """A block as the kernels read it."""

    # uint32 (3, n): user row, item row, float32 bits; in the order of visits. Validation ratings
    # may have a fourth row, with what time adds to each prediction.
    records: np.ndarray
    cells: np.ndarray  # int64 (S, S, 2): where the cell of each wave and user stripe starts, stops
