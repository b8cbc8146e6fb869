"""The pieces of LLVM IR that the vector instructions are made of.

The 16 lanes, the order of a sum and every fused multiply-add are spelled out, so no compiler flag
and no vector width changes a bit.
"""

from typing import Any

from llvmlite import ir
from numba.core.cgutils import get_or_insert_function

from bsvd_dask.kernels.memory import LANES

FLOAT, INT = ir.FloatType(), ir.IntType(32)
VECTOR = ir.VectorType(FLOAT, LANES)
ZEROS = VECTOR([0.0] * LANES)


def vectors_at(builder: Any, floats: Any, offset: Any, n_floats: int) -> list[Any]:
    """The addresses of the vectors that cover `floats[offset : offset + n_floats]`."""
    first = builder.bitcast(builder.gep(floats, [offset]), VECTOR.as_pointer())
    return [builder.gep(first, [INT(n)]) for n in range(n_floats // LANES)]


def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c with one rounding, for floats or vectors."""
    name = "llvm.fma.f32" if a.type == FLOAT else "llvm.fma.v16f32"
    kind = ir.FunctionType(a.type, [a.type] * 3)
    return builder.call(get_or_insert_function(builder.module, kind, name), [a, b, c])


def _shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT, LANES)(lanes))


def splat(builder: Any, scalar: Any) -> Any:
    """A float in every lane."""
    return _shuffle(builder, builder.insert_element(VECTOR(None), scalar, INT(0)), [0] * LANES)


def dot(builder: Any, left: list[Any], right: list[Any]) -> Any:
    """Each lane sums its own products; then lanes 8, 4, 2 and 1 apart add."""
    total = ZEROS
    for p, q in zip(left, right, strict=True):
        total = fma(builder, p, q, total)
    for apart in (8, 4, 2, 1):
        total = builder.fadd(total, _shuffle(builder, total, [n ^ apart for n in range(LANES)]))
    return builder.extract_element(total, INT(0))


def hint(builder: Any, addresses: list[Any]) -> None:
    """Start to bring the lines at `addresses` into the cache."""
    byte = ir.IntType(8).as_pointer()
    kind = ir.FunctionType(ir.VoidType(), [byte, INT, INT, INT])
    function = get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    for address in addresses:
        builder.call(function, [builder.bitcast(address, byte), INT(1), INT(3), INT(1)])
