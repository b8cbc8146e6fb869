"""What NVIDIA's compiler makes of the CUDA kernels. This needs no GPU."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest

from bsvd_dask.factors.methods.hyperparameters import MAX_FACTORS
from bsvd_dask.factors.methods.registry import SOLVERS
from bsvd_dask.kernels.cuda import source as cuda_source
from bsvd_dask.kernels.memory import RowLayout

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")

LAYOUTS = {solver.configure({}).row_layout._replace(width=64) for solver in SOLVERS.values()}
PROGRAMS = [value for value in vars(cuda_source).values() if isinstance(value, cuda_source.Program)]
PROGRAMS += [cuda_source.for_layout("sgd.cu", layout) for layout in sorted(LAYOUTS)]
PROGRAMS += [cuda_source.for_layout("score.cu", RowLayout(64))]
ARCHITECTURES = "sm_75", "sm_80", "sm_90"


class Compiled(NamedTuple):
    ptx: str
    log: str


def compile_as_cupy_does(program, arch):
    # Without its cache, NVRTC always runs the assembler, which then reports each kernel's needs.
    more = f"-arch={arch}", "-std=c++17", "-ftz=true", "--ptxas-options=-v", "--no-cache"
    options = [text.encode() for text in program.options + more]
    code = cuda_source.source(program.file).encode()
    _, handle = nvrtc.nvrtcCreateProgram(code, program.file.encode(), 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(handle)[1])
    nvrtc.nvrtcGetProgramLog(handle, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    assert b"warning" not in log
    assert nvrtc.nvrtcGetCUBINSize(handle)[1] > 0
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(handle)[1])
    nvrtc.nvrtcGetPTX(handle, ptx)
    return Compiled(ptx.decode(), log.decode())


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.file)
def test_kernels_keep_to_registers_and_round_as_the_cpu_does(program, arch):
    ptx, log = compile_as_cupy_does(program, arch)
    local_memory = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
    assert local_memory == ["0"] * 3 * ptx.count(".entry ")
    assert local_memory
    if program.file in ("gram.cu", "topk.cu"):  # the lists need agree only to rounding
        return

    # Only these may flush subnormal numbers: their operands are counts, or become whole numbers.
    flushing = {word.split(".")[0] for word in re.findall(r"\S+\.ftz\S*", ptx)}
    assert flushing <= {"min", "sqrt", "cvt"}
    # Atomic sums of float64 are of whole numbers, and so the same in any order.
    assert not re.search(r"\b(atom|red)\.\S*f32|fma\.\S*f64", ptx)


def test_every_file_is_compiled():
    files = {path.name for path in Path(cuda_source.__file__).parent.glob("*.cu")}
    assert files == {program.file for program in PROGRAMS}


def test_a_stripe_is_passed_on_with_one_release_and_one_acquire():
    ptx = compile_as_cupy_does(cuda_source.for_layout("sgd.cu", RowLayout(64)), "sm_80").ptx
    assert ptx.count("st.release.gpu") == ptx.count("cp.async.wait_group 1") == 1
    assert "ld.acquire.gpu" in ptx
    assert "trap" in ptx
    assert not re.search(r"membar|fence", ptx)


# The widest rows of each size of batch take the most shared memory.
@pytest.mark.parametrize("width", [0, 32, 160, 320, 640, MAX_FACTORS])
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_layout_compiles_within_shared_memory(width, arch):
    for layout in LAYOUTS:
        program = cuda_source.for_layout("sgd.cu", layout._replace(width=width))
        (shared,) = re.findall(r"(\d+) bytes smem", compile_as_cupy_does(program, arch).log)
        assert int(shared) <= 48 * 1024
