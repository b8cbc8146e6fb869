"""Whether kernels get the CPU's fused multiply-add (FMA) instruction.

Every kernel uses FMA, so that all devices round alike. Without the instruction, LLVM calls the C
library's `fmaf` instead, which gives the same bits far more slowly.
"""

from functools import cache

import llvmlite.binding as llvm
from numba.core.registry import cpu_target

NO_FMA = (
    "has no fused multiply-add (FMA) instruction, so training is about 30 times slower than usual. "
    "The model is the same. In a virtual machine, choose a CPU type that passes FMA through, such "
    "as 'host'. Also unset NUMBA_CPU_NAME and NUMBA_ENABLE_AVX if they are set."
)
_PROBE = """
declare float @llvm.fma.f32(float, float, float)
define float @probe(float %x) {
  %y = call float @llvm.fma.f32(float %x, float %x, float %x)
  ret float %y
}
"""


@cache
def has_fma() -> bool:
    """Compile one multiply-add for numba's target, and see whether it became a library call."""
    triple, cpu, features = cpu_target.target_context.codegen().magic_tuple()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features)
    return "fmaf" not in machine.emit_assembly(llvm.parse_assembly(_PROBE))
