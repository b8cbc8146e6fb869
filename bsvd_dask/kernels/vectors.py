"""Vector instructions on the rows of a stripe, written as LLVM IR.

The 16 lanes, the order of the sum and every fused multiply-add are spelled out, so no compiler
flag and no vector width changes a bit. Each function begins with the arguments
(form, users, u, items, i), where `form` is a `Form.code` that is known when compiling.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function

from bsvd_dask.kernels.jit import intrinsic
from bsvd_dask.kernels.rows import BIAS, BIAS_DECAY, BIAS_STEP, DECAY, LANES, STEP, Form, Plane

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, LANES)


class _Row:
    """The addresses in the user's row (axis 0) or the item's."""

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any, axis: int) -> None:
        self.builder, self.axis = builder, axis
        self.form = Form.decode(signature.args[0].literal_value)
        stripe, row = args[1 + 2 * axis], args[2 + 2 * axis]
        data = context.make_array(signature.args[1 + 2 * axis])(context, builder, stripe).data
        self.start = builder.gep(data, [builder.mul(row, row.type(self.form.floats(axis) + LANES))])

    def vectors(self, plane: Plane = Plane.NONE) -> list[Any]:
        """Those of the factors, or of a plane if the row has it."""
        offset = self.form.offset(self.axis, plane)
        first = self.builder.bitcast(
            self.builder.gep(self.start, [_INT(offset)]), _VECTOR.as_pointer()
        )
        count = self.form.width // LANES if offset or not plane else 0
        return [self.builder.gep(first, [_INT(n)]) for n in range(count)]

    def load(self, plane: Plane = Plane.NONE) -> list[Any]:
        return [self.builder.load(at, align=4) for at in self.vectors(plane)]

    def store(self, values: list[Any], plane: Plane = Plane.NONE) -> None:
        for at, value in zip(self.vectors(plane), values, strict=True):
            self.builder.store(value, at, align=4)

    def scalar(self, column: int) -> Any:
        return self.builder.gep(self.start, [_INT(self.form.floats(self.axis) + column)])


def _rows(*emitting: Any) -> list[_Row]:
    context, builder, signature, args = emitting
    return [_Row(context, builder, signature, args, axis) for axis in range(2)]


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    name = "llvm.fma.f32" if a.type == _FLOAT else "llvm.fma.v16f32"
    kind = ir.FunctionType(a.type, [a.type] * 3)
    return builder.call(get_or_insert_function(builder.module, kind, name), [a, b, c])


def _shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT, LANES)(lanes))


def _splat(builder: Any, scalar: Any) -> Any:
    return _shuffle(builder, builder.insert_element(_VECTOR(None), scalar, _INT(0)), [0] * LANES)


@intrinsic
def prefetch(_: Any, form: Any, users: Any, u: Any, items: Any, i: Any, only: Any) -> Any:
    """Start to bring into the cache the planes `only` of two rows or, for 0, what SGD needs."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        byte = ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [byte, _INT, _INT, _INT])
        hint = get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for row in _rows(context, builder, signature, args):
            planes = list(Plane(only.literal_value)) or [Plane.NONE, Plane.SUM, Plane.ANCHOR]
            lines = [at for plane in planes for at in row.vectors(plane)]
            for line in lines if only.literal_value else [*lines, row.scalar(BIAS)]:
                builder.call(hint, [builder.bitcast(line, byte), _INT(1), _INT(3), _INT(1)])

    return types.void(form, users, types.int64, items, types.int64, only), emit


@intrinsic
def terms(_: Any, form: Any, users: Any, u: Any, items: Any, i: Any) -> Any:
    """b_u + b_i, and p . q. Each lane sums its own products; then lanes 8, 4, 2 and 1 apart add."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        user, item = _rows(context, builder, signature, args)
        biases = builder.fadd(builder.load(user.scalar(BIAS)), builder.load(item.scalar(BIAS)))
        total = _VECTOR([0.0] * LANES)
        for p, q in zip(user.load(), item.load(), strict=True):
            total = _fma(builder, p, q, total)
        for apart in (8, 4, 2, 1):
            total = builder.fadd(total, _shuffle(builder, total, [n ^ apart for n in range(LANES)]))
        product = builder.extract_element(total, _INT(0))
        return context.make_tuple(builder, signature.return_type, [biases, product])

    return types.UniTuple(types.float32, 2)(form, users, types.int64, items, types.int64), emit


@intrinsic
def descend(_: Any, form: Any, users: Any, u: Any, items: Any, i: Any, error: Any) -> Any:
    """Update both rows from their old values.

    x = fma(step * error, other, fma(-decay, x - anchor, x)), and sum = fma(error, other, sum).
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows, error = _rows(context, builder, signature, args), args[5]
        # These loads come before the first store, so that LLVM can reuse those of `terms`.
        factors = [row.load() for row in rows]
        columns = BIAS, BIAS_STEP, BIAS_DECAY, STEP, DECAY
        scalars = [[builder.load(row.scalar(column)) for column in columns] for row in rows]
        for row, own, other, values in zip(rows, factors, factors[::-1], scalars, strict=True):
            bias, bias_step, bias_decay, step, decay = values
            kept = _fma(builder, builder.fneg(bias_decay), bias, bias)
            builder.store(_fma(builder, bias_step, error, kept), row.scalar(BIAS))
            gain = _splat(builder, builder.fmul(step, error))
            loss = builder.fneg(_splat(builder, decay))
            strays = list(map(builder.fsub, own, row.load(Plane.ANCHOR))) or own
            triples = zip(own, strays, other, strict=True)
            row.store([_fma(builder, gain, y, _fma(builder, loss, d, x)) for x, d, y in triples])
            pairs = zip(other, row.load(Plane.SUM), strict=False)
            row.store([_fma(builder, _splat(builder, error), y, s) for y, s in pairs], Plane.SUM)

    return types.void(form, users, types.int64, items, types.int64, types.float32), emit


@intrinsic
def add_plane(
    _: Any, form: Any, users: Any, u: Any, items: Any, i: Any, axis: Any, target: Any, source: Any
) -> Any:
    """Add the other row's plane `source` to the plane `target` of the row on `axis`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows, plane = _rows(context, builder, signature, args), Plane(target.literal_value)
        own, other = rows[axis.literal_value], rows[1 - axis.literal_value]
        sums = map(builder.fadd, own.load(plane), other.load(Plane(source.literal_value)))
        own.store(list(sums), plane)

    return types.void(form, users, types.int64, items, types.int64, axis, target, source), emit
