"""The prediction and the SGD update for one rating, as numba intrinsics in explicit SIMD.

Each intrinsic begins with the arguments `(layout, users, u, items, i)`: a `RowLayout.code` that is
a compile-time constant, the user stripe and a row of it, and the item stripe and a row of it.
"""

from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature

from bsvd_dask.kernels.jit import Arguments, Intrinsic, intrinsic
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
from bsvd_dask.kernels.simd import INT, dot, fma, load_vectors, prefetch, splat, vectors_at

_CHUNK = 8  # vectors of each row that are updated at a time; more would not fit in the registers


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
        self,
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        args: Arguments,
        axis: int,
    ) -> None:
        self.builder = builder
        self.axis = axis
        self.layout = RowLayout.decode(signature.args[0].literal_value)
        stripe, row = args[1 + 2 * axis], args[2 + 2 * axis]
        data = context.make_array(signature.args[1 + 2 * axis])(context, builder, stripe).data
        row_length = row.type(self.layout.floats(axis) + LANES)
        self.start = builder.gep(data, [builder.mul(row, row_length)])

    def has(self, field: RowField) -> bool:
        return field in self.layout.extra_fields(self.axis)

    def pointers(self, field: RowField = RowField.NONE) -> list[ir.Value]:
        """Return pointers to the vectors of the factors, or of `field`: none if it is absent."""
        offset = self.layout.offset(self.axis, field)
        n_floats = self.layout.width if self.has(field) else 0
        return vectors_at(self.builder, self.start, INT(offset), n_floats)

    def scalar_pointer(self, column: int) -> ir.Value:
        return self.builder.gep(self.start, [INT(self.layout.floats(self.axis) + column)])

    def load(self, field: RowField = RowField.NONE, chunk: slice = slice(None)) -> list[ir.Value]:
        return load_vectors(self.builder, self.pointers(field)[chunk])

    def load_scalar(self, column: int) -> ir.Value:
        return self.builder.load(self.scalar_pointer(column))

    def load_scalars(self) -> _Scalars:
        return _Scalars(*map(self.load_scalar, (BIAS, BIAS_STEP, BIAS_DECAY, STEP, DECAY)))

    def store(self, vectors: list[ir.Value], field: RowField, chunk: slice) -> None:
        for pointer, vector in zip(self.pointers(field)[chunk], vectors, strict=True):
            self.builder.store(vector, pointer, align=4)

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

    def update_factors(
        self, chunk: slice, own: list[ir.Value], other: list[ir.Value], by: _Coefficients
    ) -> None:
        """Do `own += step * error * other - decay * (own - prior mean)` on one chunk."""
        builder, deviations = self.builder, own
        if self.has(RowField.PRIOR_MEAN):
            deviations = list(map(builder.fsub, own, self.load(RowField.PRIOR_MEAN, chunk)))
        updated = []
        for x, deviation, y in zip(own, deviations, other, strict=True):
            decayed = fma(builder, by.minus_decay, deviation, x)
            updated.append(fma(builder, by.step_times_error, y, decayed))
        self.store(updated, RowField.NONE, chunk)

    def add_gradient(self, chunk: slice, other: list[ir.Value], error: ir.Value) -> None:
        """Do `gradient += error * other` on one chunk."""
        builder = self.builder
        pairs = zip(other, self.load(RowField.GRADIENT, chunk), strict=True)
        sums = [fma(builder, splat(builder, error), y, gradient) for y, gradient in pairs]
        self.store(sums, RowField.GRADIENT, chunk)


def _user_and_item(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Arguments
) -> list[_Row]:
    return [_Row(context, builder, signature, args, axis) for axis in range(2)]


@intrinsic
def prefetch_rows(
    _: object,
    layout: types.Type,
    users: types.Type,
    u: types.Type,
    items: types.Type,
    i: types.Type,
) -> Intrinsic:
    """Prefetch into the cache all that `update_rows` reads of the two rows."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Arguments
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
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Arguments
    ) -> ir.Value:
        user, item = _user_and_item(context, builder, signature, args)
        biases = builder.fadd(user.load_scalar(BIAS), item.load_scalar(BIAS))
        product = dot(builder, user.load(), item.load())
        return context.make_tuple(builder, signature.return_type, [biases, product])

    two_floats = types.UniTuple(types.float32, 2)
    return two_floats(layout, users, types.int64, items, types.int64), codegen


@intrinsic
def update_rows(
    _: object,
    layout: types.Type,
    users: types.Type,
    u: types.Type,
    items: types.Type,
    i: types.Type,
    error: types.Type,
) -> Intrinsic:
    """Apply the update of `sgd.sgd_block` to both rows in place, each from the other's old values.

    A row with a GRADIENT field also adds to it `error` times the other row's factors.
    """

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Arguments
    ) -> None:
        rows, error = _user_and_item(context, builder, signature, args), args[5]
        # These loads come before any store, so that LLVM can reuse those of `prediction_terms`.
        factors = [row.load(chunk=slice(_CHUNK)) for row in rows]
        scalars = [row.load_scalars() for row in rows]
        coefficients = []
        for row, own_scalars in zip(rows, scalars, strict=True):
            row.update_bias(own_scalars, error)
            coefficients.append(row.coefficients(own_scalars, error))
        for start in range(0, rows[0].layout.width // LANES, _CHUNK):
            chunk = slice(start, start + _CHUNK)
            if start > 0:
                factors = [row.load(chunk=chunk) for row in rows]
            for axis, row in enumerate(rows):
                row.update_factors(chunk, factors[axis], factors[1 - axis], coefficients[axis])
                if row.has(RowField.GRADIENT):
                    row.add_gradient(chunk, factors[1 - axis], error)

    return types.void(layout, users, types.int64, items, types.int64, types.float32), codegen
