"""SIMD dot product, axpy and prefetch on the rows of float32 matrices, as numba intrinsics.

The matrices are C-contiguous with `width` columns, as `memory.aligned_zeros` makes them. `width` is
a multiple of LANES and a compile-time constant, so every loop is unrolled.
"""

from llvmlite import ir
from numba import types

from bsvd_dask.kernels.cpu.jit import Arguments, Context, Intrinsic, Signature, intrinsic
from bsvd_dask.kernels.cpu.simd import dot, fma, load_vectors, prefetch, splat, vectors_at


def _row_pointers(
    context: Context, builder: ir.IRBuilder, signature: Signature, args: Arguments, at: int
) -> list[ir.Value]:
    """Return pointers to the vectors of row `args[at + 1]` of the matrix `args[at]`."""
    width, row = signature.args[0].literal_value, args[at + 1]
    data = context.make_array(signature.args[at])(context, builder, args[at]).data
    return vectors_at(builder, data, builder.mul(row, row.type(width)), width)


@intrinsic
def fetch_row(_: object, width: types.Type, matrix: types.Type, row: types.Type) -> Intrinsic:
    """Prefetch `matrix[row]` into the cache."""

    def codegen(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Arguments
    ) -> None:
        prefetch(builder, _row_pointers(context, builder, signature, args, 1))

    return types.void(width, matrix, types.int64), codegen


@intrinsic
def fetch_line(_: object, matrix: types.Type, row: types.Type, column: types.Type) -> Intrinsic:
    """Prefetch the cache line of `matrix[row, column]`, for a C-contiguous matrix of any type."""

    def codegen(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Arguments
    ) -> None:
        array = context.make_array(matrix)(context, builder, args[0])
        start = builder.mul(args[1], builder.extract_value(array.shape, 1))
        prefetch(builder, [builder.gep(array.data, [builder.add(start, args[2])])])

    return types.void(matrix, types.int64, types.int64), codegen


@intrinsic
def dot_rows(
    _: object, width: types.Type, left: types.Type, i: types.Type, right: types.Type, j: types.Type
) -> Intrinsic:
    """Return `left[i] @ right[j]`."""

    def codegen(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Arguments
    ) -> ir.Value:
        left_row = load_vectors(builder, _row_pointers(context, builder, signature, args, 1))
        right_row = load_vectors(builder, _row_pointers(context, builder, signature, args, 3))
        return dot(builder, left_row, right_row)

    return types.float32(width, left, types.int64, right, types.int64), codegen


@intrinsic
def add_row(
    _: object,
    width: types.Type,
    target: types.Type,
    i: types.Type,
    source: types.Type,
    j: types.Type,
    weight: types.Type,
) -> Intrinsic:
    """Do `target[i] += weight * source[j]`, in place."""

    def codegen(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Arguments
    ) -> None:
        target_pointers = _row_pointers(context, builder, signature, args, 1)
        source_pointers = _row_pointers(context, builder, signature, args, 3)
        weights = splat(builder, args[5])
        target_row = load_vectors(builder, target_pointers)
        source_row = load_vectors(builder, source_pointers)
        for pointer, y, x in zip(target_pointers, target_row, source_row, strict=True):
            builder.store(fma(builder, weights, x, y), pointer, align=4)

    return types.void(width, target, types.int64, source, types.int64, types.float32), codegen
