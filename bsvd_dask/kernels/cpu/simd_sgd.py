"""The prediction and the SGD update for one rating, as numba intrinsics in explicit SIMD.

Each intrinsic begins with the arguments `(layout, users, u, items, i)`: a `RowLayout.code` that is
a compile-time constant, the user stripe and a row of it, and the item stripe and a row of it.
"""

from typing import NamedTuple

from llvmlite import ir
from numba import types

from bsvd_dask.kernels.cpu.jit import Arguments, Context, Intrinsic, Signature, intrinsic
from bsvd_dask.kernels.cpu.simd import (
    INT,
    ZEROS,
    fma,
    prefetch,
    splat,
    sum_lanes,
    vectors_at,
)
from bsvd_dask.kernels.memory import (
    BIAS,
    BIAS_DECAY,
    BIAS_PRIOR_MEAN,
    BIAS_STEP,
    DECAY,
    LANES,
    STEP,
    RowField,
    RowLayout,
)

_TWO_FLOATS = types.UniTuple(types.float32, 2)


class _Scalars(NamedTuple):
    """The loaded scalars of one row."""

    bias: ir.Value
    bias_step: ir.Value
    bias_decay: ir.Value
    step: ir.Value
    decay: ir.Value


class _Coefficients(NamedTuple):
    """The multipliers in one row's update, each broadcast to a vector."""

    step_times_error: ir.Value
    minus_decay: ir.Value


class _Row:
    """Emits the instructions that read and write the user's row (axis 0) or the item's (axis 1)."""

    def __init__(
        self, builder: ir.IRBuilder, layout: RowLayout, axis: int, stripe: ir.Value, row: ir.Value
    ) -> None:
        self.builder, self.layout, self.axis = builder, layout, axis
        row_length = row.type(layout.floats(axis) + LANES)
        self.start = builder.gep(stripe, [builder.mul(row, row_length)])

    def has(self, field: RowField) -> bool:
        return field in self.layout.extra_fields(self.axis)

    def pointers(self, field: RowField = RowField.NONE) -> list[ir.Value]:
        """Return pointers to the vectors of the factors, or of `field`: none if it is absent."""
        offset = self.layout.offset(self.axis, field)
        n_floats = self.layout.width if self.has(field) else 0
        return vectors_at(self.builder, self.start, INT(offset), n_floats)

    def scalar_pointer(self, column: int) -> ir.Value:
        return self.builder.gep(self.start, [INT(self.layout.floats(self.axis) + column)])

    def vector_pointer(self, n: int, field: RowField) -> ir.Value:
        offset = self.layout.offset(self.axis, field) + n * LANES
        return vectors_at(self.builder, self.start, INT(offset), LANES)[0]

    def load(self, n: int, field: RowField = RowField.NONE) -> ir.Value:
        """Load vector number `n` of the factors, or of `field`."""
        return self.builder.load(self.vector_pointer(n, field), align=4)

    def load_scalar(self, column: int) -> ir.Value:
        return self.builder.load(self.scalar_pointer(column))

    def load_scalars(self) -> _Scalars:
        return _Scalars(*map(self.load_scalar, (BIAS, BIAS_STEP, BIAS_DECAY, STEP, DECAY)))

    def store(self, vector: ir.Value, n: int, field: RowField = RowField.NONE) -> None:
        self.builder.store(vector, self.vector_pointer(n, field), align=4)

    def update_bias(self, scalars: _Scalars, error: ir.Value) -> None:
        """Do `bias += bias_step * error - bias_decay * (bias - prior mean)`."""
        builder, deviation = self.builder, scalars.bias
        if self.has(RowField.PRIOR_MEAN):
            deviation = builder.fsub(scalars.bias, self.load_scalar(BIAS_PRIOR_MEAN))
        decayed = fma(builder, builder.fneg(scalars.bias_decay), deviation, scalars.bias)
        builder.store(fma(builder, scalars.bias_step, error, decayed), self.scalar_pointer(BIAS))

    def coefficients(self, scalars: _Scalars, error: ir.Value) -> _Coefficients:
        builder = self.builder
        step_times_error = builder.fmul(scalars.step, error)
        minus_decay = builder.fneg(scalars.decay)
        return _Coefficients(splat(builder, step_times_error), splat(builder, minus_decay))

    def update_factors(self, n: int, own: ir.Value, other: ir.Value, by: _Coefficients) -> None:
        """Do `own += step * error * other - decay * (own - prior mean)` on vector number `n`."""
        builder, deviation = self.builder, own
        if self.has(RowField.PRIOR_MEAN):
            deviation = builder.fsub(own, self.load(n, RowField.PRIOR_MEAN))
        decayed = fma(builder, by.minus_decay, deviation, own)
        self.store(fma(builder, by.step_times_error, other, decayed), n)

    def add_gradient(self, n: int, other: ir.Value, error: ir.Value) -> None:
        """Do `gradient += error * other` on vector number `n`."""
        builder, gradient = self.builder, self.load(n, RowField.GRADIENT)
        self.store(fma(builder, splat(builder, error), other, gradient), n, RowField.GRADIENT)


def _user_and_item(
    context: Context,
    builder: ir.IRBuilder,
    signature: Signature,
    args: Arguments,
    rows: Arguments | None = None,
) -> list[_Row]:
    """Return the rows u and i of an intrinsic's arguments, or two other `rows` of their stripes."""
    layout, found = RowLayout.decode(signature.args[0].literal_value), []
    for axis, row in enumerate(rows or (args[2], args[4])):
        at = 1 + 2 * axis
        stripe = context.make_array(signature.args[at])(context, builder, args[at]).data
        found.append(_Row(builder, layout, axis, stripe, row))
    return found


class _Prediction:
    """Emits b_u + b_i and p . q, the latter one vector at a time. The sum is that of `simd.dot`."""

    def __init__(self, user: _Row, item: _Row) -> None:
        self.user, self.item, self.products = user, item, ZEROS

    def add_vector(self, n: int) -> None:
        self.products = fma(self.user.builder, self.user.load(n), self.item.load(n), self.products)

    def terms(self) -> list[ir.Value]:
        builder = self.user.builder
        biases = builder.fadd(self.user.load_scalar(BIAS), self.item.load_scalar(BIAS))
        return [biases, sum_lanes(builder, self.products)]


@intrinsic
def prefetch_rows(
    _: object,
    layout: types.Type,
    users: types.Type,
    u: types.Type,
    items: types.Type,
    i: types.Type,
) -> Intrinsic:
    """Prefetch into the cache all that `update_and_predict` reads of the two rows."""

    def codegen(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Arguments
    ) -> None:
        for row in _user_and_item(context, builder, signature, args):
            fields = RowField.NONE, RowField.GRADIENT, RowField.PRIOR_MEAN
            pointers = [pointer for field in fields for pointer in row.pointers(field)]
            prefetch(builder, [*pointers, row.scalar_pointer(BIAS)])

    return types.void(layout, users, types.int64, items, types.int64), codegen


@intrinsic
def prediction_terms(
    _: object,
    layout: types.Type,
    users: types.Type,
    u: types.Type,
    items: types.Type,
    i: types.Type,
) -> Intrinsic:
    """Return the sum of the biases, b_u + b_i, and the dot product of the factors, p . q."""

    def codegen(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Arguments
    ) -> ir.Value:
        user, item = _user_and_item(context, builder, signature, args)
        prediction = _Prediction(user, item)
        for n in range(user.layout.width // LANES):
            prediction.add_vector(n)
        return context.make_tuple(builder, signature.return_type, prediction.terms())

    return _TWO_FLOATS(layout, users, types.int64, items, types.int64), codegen


@intrinsic
def update_and_predict(
    _: object,
    layout: types.Type,
    users: types.Type,
    u: types.Type,
    items: types.Type,
    i: types.Type,
    error: types.Type,
    next_u: types.Type,
    next_i: types.Type,
) -> Intrinsic:
    """Update the rows u and i in place, and return `prediction_terms` of the next rating's rows.

    The update is that of `sgd.sgd_block`, each row from the other's old values. A row with a
    GRADIENT field also adds to it `error` times the other row's factors.

    The two jobs are interleaved vector by vector (software pipelining), so that the CPU has work
    while it waits for a dot product. The result is wrong if the two ratings share a row.
    """

    def codegen(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Arguments
    ) -> ir.Value:
        rows, error = _user_and_item(context, builder, signature, args), args[5]
        prediction = _Prediction(*_user_and_item(context, builder, signature, args, args[6:]))
        scalars = [row.load_scalars() for row in rows]
        coefficients = []
        for row, own_scalars in zip(rows, scalars, strict=True):
            row.update_bias(own_scalars, error)
            coefficients.append(row.coefficients(own_scalars, error))
        for n in range(rows[0].layout.width // LANES):
            prediction.add_vector(n)
            factors = [row.load(n) for row in rows]
            for axis, row in enumerate(rows):
                row.update_factors(n, factors[axis], factors[1 - axis], coefficients[axis])
                if row.has(RowField.GRADIENT):
                    row.add_gradient(n, factors[1 - axis], error)
        return context.make_tuple(builder, signature.return_type, prediction.terms())

    index = types.int64
    return _TWO_FLOATS(layout, users, index, items, index, types.float32, index, index), codegen
