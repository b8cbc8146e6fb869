"""Vector instructions on the rows of a stripe.

Each function begins with the arguments (form, users, u, items, i), where `row_layout` is a
`RowLayout.code`
that is known when compiling.
"""

from typing import Any

from numba import types

from bsvd_dask.kernels.jit import intrinsic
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
from bsvd_dask.kernels.simd import INT, dot, fma, hint, splat, vectors_at

_AT_ONCE = 8  # vectors of each row


class _Row:
    """The addresses in the user's row (axis 0) or the item's."""

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any, axis: int) -> None:
        self.builder, self.axis = builder, axis
        self.row_layout = RowLayout.decode(signature.args[0].literal_value)
        stripe, row = args[1 + 2 * axis], args[2 + 2 * axis]
        data = context.make_array(signature.args[1 + 2 * axis])(context, builder, stripe).data
        self.start = builder.gep(
            data, [builder.mul(row, row.type(self.row_layout.floats(axis) + LANES))]
        )

    def vectors(self, row_field: RowField = RowField.NONE) -> list[Any]:
        """Those of the factors, or of a plane if the row has it."""
        offset = self.row_layout.offset(self.axis, row_field)
        floats = self.row_layout.width if offset or not row_field else 0
        return vectors_at(self.builder, self.start, INT(offset), floats)

    def load(self, row_field: RowField = RowField.NONE, part: slice = slice(None)) -> list[Any]:
        return [self.builder.load(at, align=4) for at in self.vectors(row_field)[part]]

    def store(self, values: list[Any], row_field: RowField, part: slice) -> None:
        for at, value in zip(self.vectors(row_field)[part], values, strict=True):
            self.builder.store(value, at, align=4)

    def scalar(self, column: int) -> Any:
        return self.builder.gep(self.start, [INT(self.row_layout.floats(self.axis) + column)])


def _rows(*emitting: Any) -> list[_Row]:
    context, builder, signature, args = emitting
    return [_Row(context, builder, signature, args, axis) for axis in range(2)]


@intrinsic
def prefetch(_: Any, row_layout: Any, users: Any, u: Any, items: Any, i: Any) -> Any:
    """Start to bring into the cache what an update needs of two rows."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for row in _rows(context, builder, signature, args):
            extra_fields = RowField.NONE, RowField.GRADIENT, RowField.PRIOR_MEAN
            hint(
                builder,
                [
                    *(at for row_field in extra_fields for at in row.vectors(row_field)),
                    row.scalar(BIAS),
                ],
            )

    return types.void(row_layout, users, types.int64, items, types.int64), emit


@intrinsic
def terms(_: Any, row_layout: Any, users: Any, u: Any, items: Any, i: Any) -> Any:
    """b_u + b_i, and p . q."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        user, item = _rows(context, builder, signature, args)
        biases = builder.fadd(builder.load(user.scalar(BIAS)), builder.load(item.scalar(BIAS)))
        product = dot(builder, user.load(), item.load())
        return context.make_tuple(builder, signature.return_type, [biases, product])

    return types.UniTuple(types.float32, 2)(
        row_layout, users, types.int64, items, types.int64
    ), emit


@intrinsic
def descend(_: Any, row_layout: Any, users: Any, u: Any, items: Any, i: Any, error: Any) -> Any:
    """Update both rows from their old values.

    x = fma(step * error, other, fma(-decay, x - anchor, x)), and sum = fma(error, other, sum).
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows, error = _rows(context, builder, signature, args), args[5]
        # These loads come before the first store, so that LLVM can reuse those of `terms`. Wider
        # rows would not fit in the registers, and go part by part.
        parts = [
            slice(n, n + _AT_ONCE) for n in range(0, rows[0].row_layout.width // LANES, _AT_ONCE)
        ]
        factors = [row.load(part=slice(_AT_ONCE)) for row in rows]
        columns = BIAS, BIAS_STEP, BIAS_DECAY, STEP, DECAY
        scalars = [[builder.load(row.scalar(column)) for column in columns] for row in rows]
        paces = []
        for row, (bias, bias_step, bias_decay, step, decay) in zip(rows, scalars, strict=True):
            stray = bias
            if RowField.PRIOR_MEAN in row.row_layout.extra_fields(row.axis):
                stray = builder.fsub(bias, builder.load(row.scalar(BIAS_PRIOR_MEAN)))
            kept = fma(builder, builder.fneg(bias_decay), stray, bias)
            builder.store(fma(builder, bias_step, error, kept), row.scalar(BIAS))
            paces.append(
                [splat(builder, x) for x in (builder.fmul(step, error), builder.fneg(decay))]
            )
        for part in parts:
            factors = [row.load(part=part) for row in rows] if part.start else factors
            for row, own, other, (gain, loss) in zip(
                rows, factors, factors[::-1], paces, strict=True
            ):
                strays = list(map(builder.fsub, own, row.load(RowField.PRIOR_MEAN, part))) or own
                triples = zip(own, strays, other, strict=True)
                moved = [fma(builder, gain, y, fma(builder, loss, d, x)) for x, d, y in triples]
                row.store(moved, RowField.NONE, part)
                pairs = zip(other, row.load(RowField.GRADIENT, part), strict=False)
                sums = [fma(builder, splat(builder, error), y, s) for y, s in pairs]
                row.store(sums, RowField.GRADIENT, part)

    return types.void(row_layout, users, types.int64, items, types.int64, types.float32), emit
