"""The memory layout of the model and of the ratings in training, and the kernels' settings.

A *stripe* holds the parameters of a range of users or of items, as a float32 matrix with a row for
each. With a width of w floats, a row is::

    | factors (w) | optional `RowField`s (w each) | scalars (LANES) |

The factors are padded with zeros to whole SIMD vectors. All that an update needs of a user or an
item is thus contiguous, and can be prefetched together. A stripe ends with one extra row of zeros,
which stands for unknown ids.

Here and in the rest of the package, the arrays of a fit are NumPy's or, on a GPU, CuPy's. Both are
annotated as `np.ndarray`. NumPy's functions pass CuPy's arrays on to CuPy (NEP 18), and `like=`
makes a new array of the same kind as another (NEP 35), for `empty`, `zeros` and `arange`.
"""

import math
from collections.abc import Sequence
from enum import IntEnum, IntFlag
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from bsvd_dask.kernels.fixed_point import join_halves

LANES = 16  # floats in a SIMD vector
PREFETCH_DISTANCE = 24  # a kernel prefetches the rows that it will need this many ratings later
_CACHE_LINE = 64  # bytes

# The positions of a row's scalars. The steps and decays are set for each epoch (`StepSettings`).
# COUNT is the row's number of ratings. The last two are to the bias what the fields PRIOR_MEAN and
# PRIOR_WEIGHTS are to the factors.
BIAS, BIAS_STEP, BIAS_DECAY, STEP, DECAY, COUNT, BIAS_PRIOR_MEAN, BIAS_PRIOR_WEIGHT = range(8)


class RowField(IntFlag):
    """The optional vectors that follow a row's factors, in this order."""

    NONE = 0  # where one field is asked for, this means the factors themselves
    GRADIENT = 1  # each SGD update adds `error * the other side's factors` to it
    PRIOR_MEAN = 2  # SGD regularizes the factors towards it instead of towards zero
    PRIOR_WEIGHTS = 4  # the other side's prior means are sums of these; SGD does not touch them


class RowLayout(NamedTuple):
    """What the rows of both sides hold. Kernels are compiled for each layout.

    In its methods, `axis` is 0 for the users and 1 for the items.
    """

    width: int  # the number of factors, rounded up by `padded_width`
    users: RowField = RowField.NONE
    items: RowField = RowField.NONE

    @property
    def code(self) -> int:
        """The layout packed into an integer, the form in which a cached kernel can capture it."""
        return self.width << 8 | int(self.users) << 4 | int(self.items)

    @classmethod
    def decode(cls, code: int) -> "RowLayout":
        """Return the layout that has this `code`."""
        return cls(code >> 8, RowField(code >> 4 & 15), RowField(code & 15))

    def extra_fields(self, axis: int) -> RowField:
        """Return the optional fields that one side's rows have."""
        return (self.users, self.items)[axis]

    def floats(self, axis: int) -> int:
        """Return how many floats come before a row's scalars."""
        return self.width * (1 + self.extra_fields(axis).bit_count())

    def row_bytes(self, axis: int) -> int:
        """Return the size of one side's rows."""
        return 4 * (self.floats(axis) + LANES)

    def offset(self, axis: int, row_field: RowField) -> int:
        """Return the column at which a field starts, or 0 if the side does not have it."""
        fields = self.extra_fields(axis)
        if not fields & row_field:
            return 0
        earlier_fields = fields & (row_field - 1)
        return self.width * (1 + earlier_fields.bit_count())

    def view(
        self, stripe: np.ndarray, axis: int, row_field: RowField = RowField.NONE
    ) -> np.ndarray:
        """Return a view (n_rows, width) of the factors or of a field, without the row of zeros."""
        start = self.offset(axis, row_field)
        return stripe[:-1, start : start + self.width]


class ClipBounds(NamedTuple):
    """The bounds to which SGD clips the error and the dot product p . q."""

    error: float  # on its absolute value, before an update
    min_product: float = -np.inf
    max_product: float = np.inf


class StepSettings(NamedTuple):
    """One side's learning rates and L2 penalties in one epoch.

    A row with n ratings gets these step sizes and weight decays, all in float32::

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


class ScoreSettings(NamedTuple):
    """How `score_block` predicts a rating::

    raw        = b_u + b_i + shift + clip(p . q, min_product, max_product) + any time term
    prediction = clip(raw, min_prediction, max_prediction)
    """

    min_product: float
    max_product: float
    shift: float
    min_prediction: float
    max_prediction: float


class ScoreSums(NamedTuple):
    """Sums over the ratings of a block. The first two are in fixed point."""

    squared_errors: int
    above_minimum: int  # of `prediction - min_prediction`, which is never negative
    unclipped: int  # the number of predictions that equal their raw value

    @classmethod
    def from_halves(cls, *totals: int) -> "ScoreSums":
        """Convert a kernel's five totals, in which each fixed-point sum has two halves."""
        return cls(join_halves(*totals[:2]), join_halves(*totals[2:4]), int(totals[4]))


def as_float32(numbers: tuple[float, ...]) -> np.ndarray:
    """Return settings as the float32 array that kernels take. Too large a one becomes infinite."""
    with np.errstate(over="ignore"):
        return np.array(numbers, np.float32)


def padded_width(n_factors: int) -> int:
    """Round a number of floats up to whole SIMD vectors."""
    return -(-n_factors // LANES) * LANES


def scalars(stripe: np.ndarray) -> np.ndarray:
    """Return a view (n_rows, LANES) of a stripe's scalars, without the row of zeros."""
    return stripe[:-1, -LANES:]


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike, like: np.ndarray | None) -> np.ndarray:
    """Return an uninitialised array that starts on a cache line, on the device of `like`."""
    if like is not None and not isinstance(like, np.ndarray):
        return np.empty(shape, dtype, like=like)  # CuPy aligns every array
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(n_bytes + _CACHE_LINE, np.uint8)
    start = -buffer.ctypes.data % _CACHE_LINE
    return buffer[start : start + n_bytes].view(dtype).reshape(shape)


def pooled_empty(
    shape: tuple[int, ...], dtype: DTypeLike, like: np.ndarray | None = None
) -> np.ndarray:
    """`aligned_empty` for an array that is soon freed, and followed by another of its size.

    It comes from Arrow's memory pool, which reuses such memory. `malloc` would return it to the
    system, as Dask's workers are set up to do, and fresh memory is slow to touch.
    """
    if like is not None and not isinstance(like, np.ndarray):
        return aligned_empty(shape, dtype, like)
    buffer = pa.allocate_buffer(math.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(buffer, dtype).reshape(shape)


def aligned_zeros(n_rows: int, n_columns: int, like: np.ndarray | None = None) -> np.ndarray:
    """Return float32 zeros of shape (n_rows, padded_width(n_columns)), aligned to cache lines."""
    matrix = aligned_empty((n_rows, padded_width(n_columns)), np.float32, like)
    matrix[:] = 0
    return matrix


def aligned_columns(*columns: np.ndarray | float) -> np.ndarray:
    """Stack the arguments side by side, in a matrix padded and aligned as by `aligned_zeros`.

    The first has shape (n, k). Each other one has such a shape, or (n,), or is a number to repeat.
    """
    widths = [np.shape(part)[1] if np.ndim(part) == 2 else 1 for part in columns]
    matrix = aligned_zeros(np.shape(columns[0])[0], sum(widths))
    start = 0
    for part, width in zip(columns, widths, strict=True):
        if np.ndim(part) == 2:
            matrix[:, start : start + width] = part
        else:
            matrix[:, start] = part
        start += width
    return matrix


def new_stripe(n_rows: int, floats: int, like: np.ndarray | None = None) -> np.ndarray:
    """Return a stripe of zeros, of shape (n_rows + 1, floats + LANES). See `RowLayout.floats`."""
    return aligned_zeros(n_rows + 1, floats + LANES, like)


class BaselineColumn(IntEnum):
    """The columns of a stripe of the baseline (methods/baseline.py), which is a float64 table.

    A row is one cache line.
    """

    BIAS = 0
    COUNT = 1
    COUNT_RANK = 2  # the position of COUNT among the side's distinct counts
    INFLATION = 3  # 1 / (1 - leverage): what turns a residual into a leave-one-out residual
    TARGET_SUM = 4  # of the row's ratings, less the mean and the other side's biases
    LOO_SUM = 5  # the same, if each of the other side's biases had been fitted without that rating
    LOO_SQUARES = 6  # the sum of the squares of those terms
    ERROR_SQUARES = 7  # the sum of the squared errors of mean + b_u + b_i


class FieldColumns(NamedTuple):
    """Where one field of a row lies in a stripe."""

    factors: int  # the first of its `RowLayout.width` columns
    bias: int  # its column among the scalars, counted from the start of the row


# Three uint32 columns of one length: each entry's row, its column, and a payload. They are a tuple
# of arrays, or one array of shape (3, n). The payload is the bits of a float32 rating, or the
# entry's position before sorting.
Records: TypeAlias = np.ndarray | tuple[np.ndarray, ...]


def indptr_from_counts(counts: np.ndarray) -> np.ndarray:
    """Return a CSR matrix's int64 `indptr` (n + 1,), for n rows with these numbers of entries."""
    indptr = np.zeros(len(counts) + 1, np.int64, like=counts)
    counts.cumsum(out=indptr[1:])
    return indptr


def full(
    shape: int | tuple[int, ...], value: Any, dtype: DTypeLike, like: np.ndarray
) -> np.ndarray:
    """Return `np.full` on the device of `like`. NumPy's own would pass CuPy an unknown keyword."""
    array = np.empty(shape, dtype, like=like)
    array.fill(value)
    return array


def rows_of_entries(indptr: np.ndarray) -> np.ndarray:
    """Return the uint32 row of each entry of a CSR matrix."""
    rows = np.arange(len(indptr) - 1, dtype=np.uint32, like=indptr)
    return np.repeat(rows, indptr[1:] - indptr[:-1])


def total_length(pieces: Sequence[Records]) -> int:
    """Return the number of entries in all `pieces`."""
    return sum(len(piece[0]) for piece in pieces)


class SortKeys(NamedTuple):
    """The order of a block's ratings, which is by `users[user row] ^ items[item row]`."""

    users: np.ndarray  # uint64
    items: np.ndarray  # uint64
    bits: int  # all keys are below 2**bits
    boundaries: np.ndarray  # ascending uint64 keys, whose positions are wanted


class TiledBlock(NamedTuple):
    """A block's n ratings in coordinate (COO) form, in the order in which kernels visit them."""

    # uint32 (3, n): the row in the user stripe, the row in the item stripe, and the bits of the
    # float32 rating. Validation blocks may have a fourth: the float32 time term of each prediction.
    records: np.ndarray
    # int64 (S, S, 2): `sub_blocks[wave, a]` is the start and the stop, in `records`, of that wave's
    # sub-block for user stripe a. A wave's sub-blocks can run in parallel (cpu/waves.py).
    sub_blocks: np.ndarray
    # In a block with probe ratings (blocks/probe.py), the two parts of each sub-block. Either may
    # stand in for `sub_blocks`, so an SGD kernel must not assume that those cover all `records`.
    sub_blocks_without_probe: np.ndarray | None = None
    probe_sub_blocks: np.ndarray | None = None

    @property
    def ranges(self) -> np.ndarray:
        """`sub_blocks` as (S * S, 2)."""
        return self.sub_blocks.reshape(-1, 2)

    def columns(self, axis: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return views of each rating's row on the side `axis`, its other row, and its value."""
        return self.records[axis], self.records[1 - axis], self.records[2].view(np.float32)
