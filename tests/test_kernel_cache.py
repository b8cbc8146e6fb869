"""Kernels run whatever has happened to their cache, and on any CPU."""

import errno
import os
import platform
import runpy

import pytest
from helpers import run_python
from numba.core.caching import IndexDataCacheFile

from bsvd_dask import BlockSVD, doctor
from bsvd_dask.training import device_choice

SOURCE = """
from bsvd_dask.kernels.jit import kernel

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


def test_a_full_disk_neither_stops_a_kernel_nor_brings_back_an_old_one(source, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    call(source)
    source.write_text(SOURCE.format(10))
    monkeypatch.setattr(IndexDataCacheFile, "_save_data", no_room)
    assert [call(source), call(source)] == [(11, False), (11, False)]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 CPUs")
@pytest.mark.parametrize(("cpu", "expected"), [("nehalem", "False"), ("haswell", "True")])
def test_fused_multiply_add_is_detected(cpu, expected):
    code = "from bsvd_dask.kernels.fma import has_fma; print(has_fma())"
    env = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": ""}
    assert run_python(code, env=env).strip() == expected


def test_fit_and_doctor_say_when_it_is_missing(train, monkeypatch):
    for module in (device_choice, doctor):
        monkeypatch.setattr(module, "has_fma", lambda: False)
    with pytest.warns(RuntimeWarning, match="no fused multiply-add"):
        BlockSVD(n_epochs=1, device="cpu").fit(train)
    assert doctor.examine(2000, 0)["fused_multiply_add"].startswith("no")
