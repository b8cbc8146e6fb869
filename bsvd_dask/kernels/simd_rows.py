"""Vector instructions on the rows of a `rows.new_table` whose width is known when compiling."""

from typing import Any

from numba import types

from bsvd_dask.kernels.jit import intrinsic
from bsvd_dask.kernels.simd import dot, fma, hint, splat, vectors_at


def _row(context: Any, builder: Any, signature: Any, args: Any, at: int) -> list[Any]:
    """The vectors of the row that the arguments `at` and `at + 1` name."""
    width, row = signature.args[0].literal_value, args[at + 1]
    data = context.make_array(signature.args[at])(context, builder, args[at]).data
    return vectors_at(builder, data, builder.mul(row, row.type(width)), width)


def _load(builder: Any, vectors: list[Any]) -> list[Any]:
    return [builder.load(at, align=4) for at in vectors]


@intrinsic
def fetch_row(_: Any, width: Any, table: Any, row: Any) -> Any:
    """Start to bring a row into the cache."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        hint(builder, _row(context, builder, signature, args, 1))

    return types.void(width, table, types.int64), emit


@intrinsic
def dot_rows(_: Any, width: Any, left: Any, i: Any, right: Any, j: Any) -> Any:
    """left[i] . right[j]"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = (_load(builder, _row(context, builder, signature, args, at)) for at in (1, 3))
        return dot(builder, *rows)

    return types.float32(width, left, types.int64, right, types.int64), emit


@intrinsic
def add_row(_: Any, width: Any, target: Any, i: Any, source: Any, j: Any, weight: Any) -> Any:
    """target[i] += weight * source[j]"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        own, other = (_row(context, builder, signature, args, at) for at in (1, 3))
        weights = splat(builder, args[5])
        for at, x, y in zip(own, _load(builder, own), _load(builder, other), strict=True):
            builder.store(fma(builder, weights, y, x), at, align=4)

    return types.void(width, target, types.int64, source, types.int64, types.float32), emit
