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
BIAS, BIAS_STEP, BIAS_DECAY, STEP, DECAY, COUNT, BIAS_ANCHOR, BIAS_WEIGHT = range(8)


class Plane(IntFlag):
    """What a row may hold beside its factors, in this order."""

    NONE = 0
    SUM = 1  # each update adds `error * other factors` to it
    ANCHOR = 2  # the factors decay towards it, and the bias towards BIAS_ANCHOR
    WEIGHTS = 4  # updates leave it alone


class Form(NamedTuple):
    """All that a kernel is compiled for."""

    width: int
    users: Plane = Plane.NONE
    items: Plane = Plane.NONE

    @property
    def code(self) -> int:
        """The form as an integer, which is all that a cached kernel may capture."""
        return self.width << 8 | int(self.users) << 4 | int(self.items)

    @classmethod
    def decode(cls, code: int) -> "Form":
        return cls(code >> 8, Plane(code >> 4 & 15), Plane(code & 15))

    def planes(self, axis: int) -> Plane:
        return (self.users, self.items)[axis]

    def floats(self, axis: int) -> int:
        """How many floats come before a row's scalars."""
        return self.width * (1 + self.planes(axis).bit_count())

    def offset(self, axis: int, plane: Plane) -> int:
        """Where a plane starts in a row, or 0 if the row has none."""
        planes = self.planes(axis)
        return self.width * (1 + (planes & plane - 1).bit_count()) if planes & plane else 0

    def view(self, stripe: np.ndarray, axis: int, plane: Plane = Plane.NONE) -> np.ndarray:
        """One plane of the real rows, or their factors."""
        return stripe[:-1, self.offset(axis, plane) :][:, : self.width]


class Limits(NamedTuple):
    """What a kernel clips."""

    error: float  # in both directions, before an update
    least_product: float = -np.inf
    most_product: float = np.inf


class Pace(NamedTuple):
    """An epoch's settings for one side. A row with n ratings gets, all in float32::

    pace      = sqrt(min(1, knee / n))
    step      = rate * pace
    bias_step = bias_rate * pace
    decay      = min(step * penalty * (1 + prior / n), 1/2)
    bias_decay = min(bias_step * bias_penalty * (bias_floor + prior / n), 1/2)
    """

    rate: float
    bias_rate: float
    penalty: float
    bias_penalty: float
    bias_floor: float
    prior: float
    knee: float


def as_float32(numbers: tuple[float, ...]) -> np.ndarray:
    """Settings as kernels take them. One that is too large becomes infinite."""
    with np.errstate(over="ignore"):
        return np.array(numbers, np.float32)


def width_for(n_factors: int) -> int:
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


def new_table(n_rows: int, n_columns: int) -> np.ndarray:
    """Rows of zeros, padded to whole vectors, that start on cache lines."""
    table = _aligned((n_rows, width_for(n_columns)), np.dtype(np.float32))
    table[:] = 0
    return table


def as_table(*columns: np.ndarray | float) -> np.ndarray:
    """A table with these columns side by side. The first has two dimensions; a number repeats."""
    ends = np.cumsum([np.shape(part)[1] if np.ndim(part) == 2 else 1 for part in columns])
    table = new_table(np.shape(columns[0])[0], int(ends[-1]))
    for part, end in zip(columns, ends, strict=True):
        table[:, slice(end - np.shape(part)[1], end) if np.ndim(part) == 2 else end - 1] = part
    return table


def new_stripe(n_rows: int, floats: int) -> np.ndarray:
    """A stripe of zeros with `floats` before each row's scalars."""
    return new_table(n_rows + 1, floats + LANES)


def copy_stripe(stripe: np.ndarray) -> np.ndarray:
    """A writable copy that starts on a cache line."""
    copy = _aligned(stripe.shape, stripe.dtype)
    copy[:] = stripe
    return copy


class Tiled(NamedTuple):
    """A block as the kernels read it."""

    # uint32 (3, n): user row, item row, float32 bits; in the order of visits. Validation ratings
    # may have a fourth row, with what time adds to each prediction.
    records: np.ndarray
    cells: np.ndarray  # int64 (S, S, 2): where the cell of each wave and user stripe starts, stops
