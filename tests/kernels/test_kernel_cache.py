"""Kernels run whatever has happened to their cache, and on any CPU."""

import os
import platform
import re
import resource
import runpy
import shutil
import signal
from pathlib import Path

import pytest
from helpers import run_python

import bsvd_dask
from bsvd_dask import BlockSVD, doctor
from bsvd_dask.training import device_choice

SOURCE = """
from bsvd_dask.kernels.cpu.jit import kernel

@kernel
def shifted(x):
    return x + {}
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "a_kernel.py").write_text(SOURCE.format(1))
    return tmp_path / "a_kernel.py"


def call(source):
    """Define the kernel anew, and return its result for 1 and whether the cache had it."""
    shifted = runpy.run_path(str(source), run_name=__name__)["shifted"]
    return shifted(1), bool(shifted.stats.cache_hits)


def flip_machine_code(content):
    at = content.index(b"\x7fELF") + 100 if b"\x7fELF" in content else len(content) // 2
    return content[:at] + bytes([content[at] ^ 0xFF]) + content[at + 1 :]


@pytest.mark.parametrize("ending", ["nbi", "nbc"])
@pytest.mark.parametrize("spoil", [lambda _: b"", lambda old: old[:-9], flip_machine_code])
def test_a_damaged_cache_is_replaced(source, ending, spoil):
    assert [call(source), call(source)] == [(2, False), (2, True)]
    (path,) = source.parent.rglob(f"*.{ending}")
    path.write_bytes(spoil(path.read_bytes()))
    assert [call(source), call(source)] == [(2, False), (2, True)]


def test_a_full_disk_neither_stops_a_kernel_nor_brings_back_an_old_one(source):
    def fill_the_disk():  # there is room for numba's index, and none for the machine code
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    call(source)
    source.write_text(SOURCE.format(10))
    code = (
        "import runpy, sys; print(runpy.run_path(sys.argv[1], run_name=sys.argv[2])['shifted'](1))"
    )
    env = os.environ | {"NUMBA_CACHE_DIR": str(source.with_name("cache"))}
    assert run_python(code, source, __name__, env=env, preexec_fn=fill_the_disk).strip() == "11"
    assert [call(source), call(source)] == [(11, False), (11, True)]


def test_an_upgrade_that_changes_only_a_callee_compiles_its_callers_again(tmp_path):
    package = shutil.copytree(
        Path(bsvd_dask.__file__).parent,
        tmp_path / "bsvd_dask",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    folder = package / "kernels" / "cpu"
    (folder / "caller.py").write_text(
        "from bsvd_dask.kernels.cpu.callee import kernel, shifted\n"
        "doubled = kernel(lambda x: 2 * shifted(x))\n"
    )
    code = "from bsvd_dask.kernels.cpu.caller import doubled as f; "
    code += "print(f(1), len(f.stats.cache_hits))"
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    answers = []
    for shift in 1, 1, 2:
        (folder / "callee.py").write_text(SOURCE.format(shift))
        answers.append(run_python(code, cwd=tmp_path, env=env).strip())
    assert answers == ["4 0", "4 1", "6 0"]


def test_only_the_documented_parts_of_numba_are_imported():
    sources = (path.read_text("utf-8") for path in Path(bsvd_dask.__file__).parent.rglob("*.py"))
    lines = {line for text in sources for line in re.findall(r"(?:from|import) numba\..*", text)}
    assert lines == {"import numba.extending", "from numba.core import cgutils"}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 CPUs")
@pytest.mark.parametrize(("cpu", "expected"), [("nehalem", "False"), ("haswell", "True")])
def test_fused_multiply_add_is_detected(cpu, expected):
    code = "from bsvd_dask.kernels.cpu.target import has_fma; print(has_fma())"
    env = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": ""}
    assert run_python(code, env=env).strip() == expected


def test_fit_and_doctor_say_when_it_is_missing(train, monkeypatch):
    for module in (device_choice, doctor):
        monkeypatch.setattr(module, "has_fma", lambda: False)
    with pytest.warns(RuntimeWarning, match="no fused multiply-add"):
        BlockSVD(n_epochs=1, device="cpu").fit(train)
    assert doctor.examine(2000, 0)["fused_multiply_add"].startswith("no")
