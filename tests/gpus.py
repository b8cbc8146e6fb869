"""Fixtures and helpers for tests on a GPU: an emulated one, and a real one where there is one."""

import gc
import shutil
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

import pytest
from helpers import (
    assert_same_bits,
)

from bsvd_dask import BlockSVD
from bsvd_dask.datasets import make_ratings
from bsvd_dask.item_item import self_test as list_self_test
from bsvd_dask.kernels import cuda, devices
from bsvd_dask.kernels.cuda import source as cuda_source
from bsvd_dask.training import self_test

EMULATOR = str(Path(__file__).parent / "emulator")
needs_gpu = pytest.mark.skipif(not devices.has_gpu(), reason="there is no GPU")
needs_compiler = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="the emulator needs Linux and g++"
)
SMALL = make_ratings(60, 40, 1300)
KERNELS = "bsvd_dask.kernels.cuda"
# The modules that are bound to one CuPy, the real or the emulated.
CUDA_MODULES = [module.name for module in iter_modules(cuda.__path__) if module.name != "source"]
BOUND_MODULES = "cupy", *(f"{KERNELS}.{name}" for name in CUDA_MODULES)


def forget_cuda_modules(patch):
    for name in CUDA_MODULES:
        patch.setattr(cuda, name, None, raising=False)  # so that undoing removes a new one too
        patch.delattr(cuda, name)
    for name in BOUND_MODULES:
        patch.setitem(sys.modules, name, None)
        patch.delitem(sys.modules, name)


def use_lists_test(patch, test):
    for module in self_test, list_self_test:
        patch.setattr(module, "lists_problem", test)


@pytest.fixture(scope="module")
def emulated_modules():
    """The emulator's CuPy, and the package's CUDA modules bound to it."""
    with pytest.MonkeyPatch.context() as patch:
        forget_cuda_modules(patch)
        patch.syspath_prepend(EMULATOR)
        return {name: import_module(name) for name in BOUND_MODULES}


@pytest.fixture
def untested_emulator(emulated_modules, monkeypatch):
    """Put the emulator in CuPy's place, and give its settings and counters."""
    forget_cuda_modules(monkeypatch)
    for name, module in emulated_modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    runtime = emulated_modules[f"{KERNELS}.runtime"]
    caches = {runtime: ["_module", "_kernel"], self_test: ["_training_problem"]}
    for module, names in caches.items():  # give them empty caches, since settings may change
        for name in names:
            monkeypatch.setattr(module, name, cache(getattr(module, name).__wrapped__))
    use_lists_test(monkeypatch, cache(list_self_test.lists_problem.__wrapped__))
    gpu = emulated_modules["cupy"].gpu
    for name in ("memory", "groups", "order"):
        monkeypatch.setattr(gpu, name, getattr(gpu, name))
    gc.collect()
    gpu.launches.clear()
    gpu.pools_freed.clear()
    gpu.uploaded = gpu.downloaded = 0
    devices.gpu_problem.cache_clear()
    yield gpu
    devices.gpu_problem.cache_clear()


@pytest.fixture
def emulator(untested_emulator, monkeypatch):
    """The emulator, as if it had passed its self-test, which would add to its counters."""
    monkeypatch.setattr(self_test, "_training_problem", lambda *_: None)
    use_lists_test(monkeypatch, lambda _: None)
    return untested_emulator


@pytest.fixture(
    params=[pytest.param("emulated", marks=needs_compiler), pytest.param("real", marks=needs_gpu)]
)
def any_gpu(request):
    """Whether the GPU is the real one."""
    if request.param == "emulated":
        request.getfixturevalue("emulator")
    return request.param == "real"


@pytest.fixture
def ratings_for_gpu(any_gpu):
    return make_ratings(20_000, 5000, 2_000_000) if any_gpu else SMALL


def fit(ratings, device, **options):
    model = BlockSVD(
        **{"n_factors": 16, "n_epochs": 2, "device": device, "ranking": False} | options
    )
    return model.fit(ratings[100:], validation=ratings[:100])


def assert_cpu_bits(ratings, **options):
    model = fit(ratings, "cuda", **options)
    assert_same_bits(model, fit(ratings, "cpu", **options | {"client": None, "n_blocks": 1}))
    return model


def remove_from_source(monkeypatch, file, text):
    whole = cuda_source.source(file)
    assert whole.count(text) == 1
    original = cuda_source.source
    changed = whole.replace(text, ";")
    monkeypatch.setattr(cuda_source, "source", lambda f: changed if f == file else original(f))
