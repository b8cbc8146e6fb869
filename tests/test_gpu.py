"""The CUDA kernel and its launch code: emulated, and on a real GPU where there is one."""

import gc
import json
import os
import re
import shutil
import sys
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
from distributed import Client
from helpers import assert_same_bits, for_method, local_cluster, run_python

from bsvd_dask import BlockSVD, doctor, load
from bsvd_dask.cli import main
from bsvd_dask.datasets import make_ratings
from bsvd_dask.kernels import cuda_source, devices
from bsvd_dask.kernels.memory import RowField, RowLayout
from bsvd_dask.methods.registry import SOLVERS

EMULATOR = str(Path(__file__).parent / "emulator")
needs_gpu = pytest.mark.skipif(not devices.has_gpu(), reason="there is no GPU")
needs_compiler = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="the emulator needs Linux and g++"
)
SMALL = make_ratings(60, 40, 1300)


@pytest.fixture(scope="module")
def emulated_modules():
    """The emulator's cupy, and the launch code bound to it."""
    names = "cupy", "bsvd_dask.kernels.cuda"
    real = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EMULATOR)
        import_module(names[1])
    modules = {name: sys.modules.pop(name) for name in names}
    sys.modules.update(real)
    return modules


@pytest.fixture
def emulator(emulated_modules, monkeypatch):
    for name, module in emulated_modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    gpu = emulated_modules["cupy"].gpu
    for name in ("memory", "processors", "order", "launches"):
        monkeypatch.setattr(gpu, name, 0 if name == "launches" else getattr(gpu, name))
    devices.gpu_problem.cache_clear()
    yield gpu
    devices.gpu_problem.cache_clear()


@pytest.fixture(
    params=[pytest.param("emulated", marks=needs_compiler), pytest.param("real", marks=needs_gpu)]
)
def ratings_for_gpu(request):
    if request.param == "real":
        return make_ratings(20_000, 5000, 2_000_000)
    request.getfixturevalue("emulator")
    return SMALL


def fit(ratings, device, **options):
    model = BlockSVD(**{"n_factors": 16, "n_epochs": 2, "device": device} | options)
    return model.fit(ratings[100:], validation=ratings[:100])


def assert_cpu_bits(ratings, **options):
    model = fit(ratings, "cuda", **options)
    assert_same_bits(model, fit(ratings, "cpu", **options | {"client": None, "n_blocks": 1}))
    return model


def nvrtc_output(row_layout, arch):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    options = [o.encode() for o in (*cuda_source.options(row_layout), f"-arch={arch}", "-ftz=true")]
    _, program = nvrtc.nvrtcCreateProgram(cuda_source.source().encode(), b"sgd.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log, ptx = (  # NVRTC writes into these, and `bytes` of length 1 are shared by the whole process
        bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]),
        bytearray(nvrtc.nvrtcGetPTXSize(program)[1]),
    )
    nvrtc.nvrtcGetProgramLog(program, log)
    assert (status, log.strip(b"\0 ")) == (nvrtc.nvrtcResult.NVRTC_SUCCESS, b"")
    assert nvrtc.nvrtcGetCUBINSize(program)[1] > 0
    nvrtc.nvrtcGetPTX(program, ptx)
    assert b".entry sgd" in ptx
    return ptx.decode()


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.parametrize(
    "row_layout",
    [
        RowLayout(0),
        RowLayout(64),
        RowLayout(1024),
        RowLayout(16, RowField.PRIOR_MEAN, RowField.GRADIENT),
    ],
    ids=str,
)
def test_nvrtc_compiles_the_kernel_with_cupys_options(row_layout, arch):
    ptx = nvrtc_output(row_layout, arch)
    # Only these may flush subnormal numbers: their operands are counts and whole numbers.
    assert {name.split(".")[0] for name in re.findall(r"\S+\.ftz\S*", ptx)} <= {
        "div",
        "sqrt",
        "cvt",
    }
    assert not re.search(r"\b(atom|red)\.\S*f32", ptx)


@pytest.mark.parametrize(("n_factors", "n_blocks"), [(0, 1), (1, 2), (16, 4), (20, 1), (64, 2)])
def test_gpu_matches_cpu_bits_for_any_rank_and_grid(ratings_for_gpu, n_factors, n_blocks):
    assert_cpu_bits(ratings_for_gpu, n_factors=n_factors, n_blocks=n_blocks)


@pytest.mark.parametrize("method", [name for name in SOLVERS if name != "biased"])
def test_gpu_matches_cpu_bits_for_every_method(ratings_for_gpu, method):
    assert_cpu_bits(
        for_method(method, ratings_for_gpu), method=method, learning_rate=1e-5, n_blocks=2
    )


def test_more_items_than_users_and_skewed_ratings(ratings_for_gpu):
    swapped = ratings_for_gpu.rename(columns={"user": "item", "item": "user"})
    assert_cpu_bits(swapped.assign(rating=swapped.rating**6))


def test_subnormal_factors(ratings_for_gpu):
    ratings, settings = ratings_for_gpu.assign(rating=3), {"regularization": 1e3, "n_epochs": 6}
    gpu, cpu = (BlockSVD(16, device=name, **settings).fit(ratings) for name in ("cuda", "cpu"))
    assert_same_bits(gpu, cpu)
    assert ((gpu.item_factors_ != 0) & (abs(gpu.item_factors_) < 1e-38)).any()


@needs_compiler
@pytest.mark.parametrize("order", range(6))
def test_any_scheduling_of_gpu_threads_gives_the_same_bits(emulator, order):
    emulator.order = order
    assert_cpu_bits(SMALL)
    assert emulator.launches


@needs_compiler
def test_fewer_thread_blocks_than_stripes(emulator, emulated_modules, monkeypatch):
    monkeypatch.setattr(emulated_modules["bsvd_dask.kernels.cuda"], "_GROUPS_PER_PROCESSOR", 3)
    emulator.order = 7
    assert_cpu_bits(SMALL)


@needs_compiler
@pytest.mark.parametrize("wait", ["wait_for(waves_done + shared, wave);", "__syncwarp(GROUP);"])
def test_the_emulator_notices_a_missing_wait(emulator, emulated_modules, monkeypatch, wait):
    launcher, source = emulated_modules["bsvd_dask.kernels.cuda"], cuda_source.source()
    assert source.count(wait) == 1
    monkeypatch.setattr(cuda_source, "source", lambda: source.replace(wait, ""))
    for name in ("_module", "_kernel"):  # give them empty caches
        monkeypatch.setattr(launcher, name, cache(getattr(launcher, name).__wrapped__))

    def try_many_orders():
        for emulator.order in range(4, 40):
            assert_cpu_bits(SMALL)

    with pytest.raises((AssertionError, RuntimeError), match=r"_factors_|deadlock"):
        try_many_orders()


def traffic_per_epoch(gpu, **options):
    marks = []
    model = BlockSVD(16, n_epochs=3, device="cuda", n_blocks=4, n_jobs=1, **options)
    model.fit(SMALL, callback=lambda _: marks.append(gpu.uploaded + gpu.downloaded))
    assert_same_bits(model, BlockSVD(16, n_epochs=3, device="cpu").fit(SMALL))
    return marks[2] - marks[1]


@needs_compiler
def test_ratings_and_factors_stay_on_the_device_if_they_fit(emulator):
    gc.collect()
    assert traffic_per_epoch(emulator) < 1000  # counters and sums
    emulator.memory = 12_000  # less than the ratings, and than the factors
    assert traffic_per_epoch(emulator) > 12 * len(SMALL) / 2
    emulator.memory = 1000
    with pytest.raises(MemoryError, match="Raise n_blocks"):
        traffic_per_epoch(emulator)


@needs_compiler
def test_auto_takes_the_gpu_and_its_model_and_checkpoint_need_none(emulator, tmp_path, capsys):
    model = BlockSVD(16, n_epochs=3, verbose=True).fit(SMALL)
    assert model.device_ == "cuda"
    assert "Training on cuda" in capsys.readouterr().err
    model.set_params(device="cuda").save(tmp_path / "m")
    assert load(tmp_path / "m").device == "auto"
    code = "import sys, bsvd_dask; model = bsvd_dask.load(sys.argv[1]); "
    code += "print(model.predict([(1, 1)])[0], 'cupy' in sys.modules)"
    assert run_python(code, tmp_path / "m").split() == [str(model.predict([(1, 1)])[0]), "False"]

    resumed = BlockSVD(16, n_epochs=3, checkpoint_dir=tmp_path)
    with pytest.raises(ZeroDivisionError):
        resumed.fit(SMALL, callback=lambda report: 1 / (report.epoch - 2))
    assert_same_bits(resumed.set_params(device="cpu").fit(SMALL), model)


@needs_compiler
def test_asking_for_a_missing_gpu_is_an_error(emulator, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert BlockSVD(n_epochs=1).fit(SMALL).device_ == "cpu"
    with pytest.raises(ValueError, match=r"cudaErrorNoDevice.*nvidia-smi"):
        BlockSVD(device="cuda").fit(SMALL)
    assert main(["train", "r.csv", "--out", str(tmp_path / "m"), "--gpus", "1"]) == 2
    assert "no GPU" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "cupy", None)
    devices.gpu_problem.cache_clear()
    with pytest.raises(ValueError, match="pip install"):
        BlockSVD(device="cuda").fit(SMALL)


def test_importing_does_not_touch_cuda():
    code = "import sys; from bsvd_dask import *; print('bsvd_dask.kernels.cuda' in sys.modules)"
    assert run_python(code, env=os.environ | {"PYTHONPATH": EMULATOR}).strip() == "False"


@needs_compiler
def test_two_workers_with_gpus_and_then_mixed_workers(monkeypatch):
    def launches():
        return client.run(lambda: sys.modules["cupy"].gpu.launches)

    def hide_gpu():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        import_module("bsvd_dask.kernels.devices").gpu_problem.cache_clear()

    def emulate():
        for name in ("cupy", "bsvd_dask.kernels.cuda"):
            sys.modules.pop(name, None)
        sys.path.insert(0, folder)

    folder = EMULATOR
    with local_cluster(2) as cluster, Client(cluster, set_as_default=False) as client:
        client.run(emulate)
        assert_cpu_bits(SMALL, client=client, n_blocks=4)
        assert_cpu_bits(SMALL, client=client, method="csvd")
        before, (plain, equipped) = launches(), sorted(client.nthreads())
        assert min(before.values()) > 0

        client.run(hide_gpu, workers=[plain])
        model = fit(SMALL, "auto", client=client)
        assert_same_bits(model, fit(SMALL, "cpu"))
        assert model.device_ == "cuda"
        assert launches()[plain] == before[plain]
        assert launches()[equipped] > before[equipped]

        client.run(hide_gpu)
        with pytest.raises(ValueError, match="no GPU on any worker"):
            fit(SMALL, "cuda", client=client)


@needs_gpu
def test_local_cuda_cluster(ratings):
    cluster = import_module("dask_cuda").LocalCUDACluster(
        host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    with cluster, Client(cluster, set_as_default=False) as client:
        for method in ("biased", "csvd"):
            assert_cpu_bits(ratings, client=client, method=method, n_blocks=4)


@needs_compiler
def test_doctor_tests_each_device(emulator, monkeypatch):
    report = doctor.examine(size=1000, seconds=0)
    assert report["passed"]
    assert "Emulator" in report["gpus"]
    assert "known bits" in report["cuda_test"]
    monkeypatch.setattr(doctor, "_KNOWN_ANSWER", "another")
    assert not doctor.examine(size=1000, seconds=0)["passed"]


def test_doctor_on_a_cluster(two_workers, capsys):
    assert main(["doctor", "--json", "--scheduler", two_workers.scheduler.address]) == 0
    reports = json.loads(capsys.readouterr().out)
    assert set(reports) == {"this process", *two_workers.nthreads()}
    assert all("known bits" in report["cpu_test"] for report in reports.values())
