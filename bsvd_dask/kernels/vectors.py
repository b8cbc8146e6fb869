"""Vector instructions on the rows of a stripe, written as LLVM IR.

The 16 lanes, the order of the sum and every fused multiply-add are spelled out, so no compiler
flag and no vector width changes a bit. `width` must be a compile-time constant.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function

from bsvd_dask.kernels.jit import intrinsic
from bsvd_dask.kernels.rows import BIAS, BIAS_DECAY, BIAS_STEP, DECAY, LANES, STEP

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, LANES)


class _Row:
    """The addresses in one row."""

    def __init__(self, context: Any, builder: Any, kind: Any, stripe: Any, row: Any, width: Any):
        self.builder, floats = builder, width.literal_value
        data = context.make_array(kind)(context, builder, stripe).data
        start = builder.gep(data, [builder.mul(row, row.type(floats + LANES))])
        self.scalars = builder.gep(start, [_INT(floats)])
        first = builder.bitcast(start, _VECTOR.as_pointer())
        self.vectors = [builder.gep(first, [_INT(n)]) for n in range(floats // LANES)]

    def factors(self) -> list[Any]:
        return [self.builder.load(at, align=4) for at in self.vectors]

    def scalar(self, column: int) -> Any:
        return self.builder.load(self.builder.gep(self.scalars, [_INT(column)]))


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    name = "llvm.fma.f32" if a.type == _FLOAT else "llvm.fma.v16f32"
    kind = ir.FunctionType(a.type, [a.type] * 3)
    return builder.call(get_or_insert_function(builder.module, kind, name), [a, b, c])


def _shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT, LANES)(lanes))


def _splat(builder: Any, scalar: Any) -> Any:
    return _shuffle(builder, builder.insert_element(_VECTOR(None), scalar, _INT(0)), [0] * LANES)


def _both(context: Any, builder: Any, signature: Any, args: Any) -> tuple[_Row, _Row]:
    """The user's and the item's row, from arguments (width, users, u, items, i, ...)."""
    kinds = signature.args
    user, item = (_Row(context, builder, kinds[n], args[n], args[n + 1], kinds[0]) for n in (1, 3))
    return user, item


@intrinsic
def prefetch(_: Any, width: Any, users: Any, u: Any, items: Any, i: Any) -> Any:
    """Start to bring two rows into the cache, for writing."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        byte = ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [byte, _INT, _INT, _INT])
        hint = get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for row in _both(context, builder, signature, args):
            for line in [*row.vectors, row.scalars]:
                builder.call(hint, [builder.bitcast(line, byte), _INT(1), _INT(3), _INT(1)])

    return types.void(width, users, types.int64, items, types.int64), emit


@intrinsic
def estimate(_: Any, width: Any, users: Any, u: Any, items: Any, i: Any) -> Any:
    """(b_u + b_i) + p . q. Each lane sums its own products; then lanes 8, 4, 2 and 1 apart add."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        user, item = _both(context, builder, signature, args)
        biases = builder.fadd(user.scalar(BIAS), item.scalar(BIAS))
        if not user.vectors:
            return biases
        total = _VECTOR([0.0] * LANES)
        for p, q in zip(user.factors(), item.factors(), strict=True):
            total = _fma(builder, p, q, total)
        for apart in (8, 4, 2, 1):
            total = builder.fadd(total, _shuffle(builder, total, [n ^ apart for n in range(LANES)]))
        return builder.fadd(biases, builder.extract_element(total, _INT(0)))

    return types.float32(width, users, types.int64, items, types.int64), emit


@intrinsic
def descend(_: Any, width: Any, users: Any, u: Any, items: Any, i: Any, error: Any) -> Any:
    """Update both rows from their old values: x = fma(step * error, other, fma(-decay, x, x))."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows, error = _both(context, builder, signature, args), args[5]
        # Every load comes before the first store, so that LLVM can reuse those of `estimate`.
        factors = [row.factors() for row in rows]
        columns = BIAS, BIAS_STEP, BIAS_DECAY, STEP, DECAY
        scalars = [[row.scalar(column) for column in columns] for row in rows]
        for row, own, other, values in zip(rows, factors, factors[::-1], scalars, strict=True):
            bias, bias_step, bias_decay, step, decay = values
            kept = _fma(builder, builder.fneg(bias_decay), bias, bias)
            at = builder.gep(row.scalars, [_INT(BIAS)])
            builder.store(_fma(builder, bias_step, error, kept), at)
            gain = _splat(builder, builder.fmul(step, error))
            loss = builder.fneg(_splat(builder, decay))
            for at, x, y in zip(row.vectors, own, other, strict=True):
                builder.store(_fma(builder, gain, y, _fma(builder, loss, x, x)), at, align=4)

    return types.void(width, users, types.int64, items, types.int64, types.float32), emit
