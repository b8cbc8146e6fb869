"""The CPU that numba compiles for, and whether it has a fused multiply-add (FMA) instruction.

Every kernel uses FMA, so that all devices round alike. Without the instruction, LLVM calls the C
library's `fmaf` instead, which gives the same bits far more slowly.
"""

from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numba

config: Any = numba.config  # whose settings are made at run time, from the environment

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


class Target(NamedTuple):
    """A CPU, in LLVM's terms."""

    name: str
    features: str  # such as "+avx2,-avx512f"


@cache
def cpu_target() -> Target:
    """Return this CPU, as changed by NUMBA_CPU_NAME, NUMBA_CPU_FEATURES and NUMBA_ENABLE_AVX."""
    name, features = config.CPU_NAME, config.CPU_FEATURES
    if features is None:
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot list them on every platform
            features = ""
        if not config.ENABLE_AVX:
            features += ",-avx"
    return Target(name or llvm.get_host_cpu_name(), features)


@cache
def has_fma() -> bool:
    """Compile one multiply-add for numba's target, and see whether it became a library call."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(*cpu_target())
    return "fmaf" not in machine.emit_assembly(llvm.parse_assembly(_PROBE))
