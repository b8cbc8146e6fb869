"""What NVIDIA's compiler makes of the CUDA kernels. This needs no GPU."""

import re
from typing import NamedTuple

import pytest

from bsvd_dask.kernels.cuda import source as cuda_source
from bsvd_dask.kernels.memory import RowField, RowLayout
from bsvd_dask.methods.hyperparameters import MAX_FACTORS

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")

PRIOR = RowField.PRIOR_MEAN | RowField.PRIOR_WEIGHTS
PROGRAMS = {
    "biased": cuda_source.sgd_program(RowLayout(64)),
    "compound": cuda_source.sgd_program(RowLayout(64, PRIOR, PRIOR)),
    "csvd": cuda_source.sgd_program(RowLayout(64, RowField.PRIOR_MEAN, RowField.GRADIENT)),
    "spmm": cuda_source.spmm_program(80),
    "baseline": cuda_source.BASELINE_PROGRAM,
    "probe": cuda_source.PROBE_PROGRAM,
    "rows": cuda_source.ROWS_PROGRAM,
}


class Compiled(NamedTuple):
    ptx: str
    log: str


def compile_as_cupy_does(program, arch):
    # Without its cache, NVRTC always runs the assembler, which then reports each kernel's needs.
    more = f"-arch={arch}", "-std=c++17", "-ftz=true", "--ptxas-options=-v", "--no-cache"
    options = [text.encode() for text in program.options(cuda_source.MAX_CACHE_BYTES) + more]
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


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_kernels_keep_to_registers_and_round_as_the_cpu_does(name, arch):
    ptx, log = compile_as_cupy_does(PROGRAMS[name], arch)
    local_memory = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
    assert local_memory == ["0"] * 3 * ptx.count(".entry ")
    assert local_memory
    if name == "rows":  # the lists need agree only to rounding
        return

    # Only these may flush subnormal numbers: their operands are counts and whole numbers.
    flushing = {word.split(".")[0] for word in re.findall(r"\S+\.ftz\S*", ptx)}
    assert flushing <= {"div", "sqrt", "cvt"}
    assert not re.search(r"\b(atom|red)\.\S*f(32|64)|fma\.\S*f64", ptx)


def test_a_stripe_is_passed_on_with_one_release_and_one_acquire():
    ptx = compile_as_cupy_does(PROGRAMS["biased"], "sm_80").ptx
    # The schedule is there once for each side that can be the owned one. It waits in either of
    # two branches, for a sub-block with ratings or without.
    assert ptx.count("st.release.gpu") == 2
    assert ptx.count("ld.acquire.gpu") == 2 * 2
    assert not re.search(r"membar|fence", ptx)


@pytest.mark.parametrize("width", [0, MAX_FACTORS])
def test_the_narrowest_and_the_widest_rows_compile(width):
    program = cuda_source.sgd_program(RowLayout(width))
    assert ".entry sgd" in compile_as_cupy_does(program, "sm_75").ptx
