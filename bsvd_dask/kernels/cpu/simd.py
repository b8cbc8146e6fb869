"""Building blocks for explicit SIMD code: functions that emit LLVM IR on vectors of 16 floats.

They run while numba compiles a kernel, and their arguments and results are IR values. The number of
lanes, the order of each sum and every fused multiply-add are explicit. Results therefore have the
same bits on every CPU, whatever the width of its vector registers.
"""

from functools import reduce

from llvmlite import ir
from numba.core import cgutils

from bsvd_dask.kernels.memory import LANES

FLOAT = ir.FloatType()
INT = ir.IntType(32)
VECTOR = ir.VectorType(FLOAT, LANES)
ZEROS = VECTOR([0.0] * LANES)


def vectors_at(
    builder: ir.IRBuilder, floats: ir.Value, offset: ir.Value, n_floats: int
) -> list[ir.Value]:
    """Return pointers to the vectors that cover `floats[offset : offset + n_floats]`."""
    first = builder.bitcast(builder.gep(floats, [offset]), VECTOR.as_pointer())
    return [builder.gep(first, [INT(n)]) for n in range(n_floats // LANES)]


def load_vectors(builder: ir.IRBuilder, pointers: list[ir.Value]) -> list[ir.Value]:
    """Load the vector at each pointer, which need only be aligned as a float is."""
    return [builder.load(pointer, align=4) for pointer in pointers]


def fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """Return the fused multiply-add `a * b + c`, rounded once, of three floats or vectors."""
    name = "llvm.fma.f32" if a.type == FLOAT else "llvm.fma.v16f32"
    function_type = ir.FunctionType(a.type, [a.type] * 3)
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, name), [a, b, c]
    )


def _shuffle(builder: ir.IRBuilder, vector: ir.Value, lanes: list[int]) -> ir.Value:
    """Return `vector[lanes]`."""
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT, LANES)(lanes))


def splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    """Broadcast a float to every lane of a vector."""
    return _shuffle(builder, builder.insert_element(VECTOR(None), scalar, INT(0)), [0] * LANES)


def sum_lanes(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """Return the sum of a vector's lanes, by a butterfly reduction."""
    for distance in (8, 4, 2, 1):
        partners = [lane ^ distance for lane in range(LANES)]
        vector = builder.fadd(vector, _shuffle(builder, vector, partners))
    return builder.extract_element(vector, INT(0))


def dot(builder: ir.IRBuilder, left: list[ir.Value], right: list[ir.Value]) -> ir.Value:
    """Return the dot product of two rows, each given as a list of vectors.

    Each lane sums its own products, and then the lanes are added.
    """
    total = ZEROS
    for p, q in zip(left, right, strict=True):
        total = fma(builder, p, q, total)
    return sum_lanes(builder, total)


def greatest(builder: ir.IRBuilder, vectors: list[ir.Value]) -> ir.Value:
    """Return the greatest float in some vectors."""

    def larger(a: ir.Value, b: ir.Value) -> ir.Value:
        return builder.select(builder.fcmp_ordered(">", a, b), a, b)

    top = reduce(larger, vectors)
    for distance in (8, 4, 2, 1):
        top = larger(top, _shuffle(builder, top, [lane ^ distance for lane in range(LANES)]))
    return builder.extract_element(top, INT(0))


def prefetch(builder: ir.IRBuilder, pointers: list[ir.Value]) -> None:
    """Ask the CPU to start loading the cache line at each pointer.

    This is a prefetch for reading. One for writing would take the line away from every other core,
    which slows the threads that share a table.
    """
    byte_pointer = ir.IntType(8).as_pointer()
    function_type = ir.FunctionType(ir.VoidType(), [byte_pointer, INT, INT, INT])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    options = INT(0), INT(3), INT(1)  # for reading; keep in all cache levels; data, not code
    for pointer in pointers:
        builder.call(function, [builder.bitcast(pointer, byte_pointer), *options])
