"""Fits on a GPU: an emulated one, and a real one where there is one."""

import gc
import json
import os
import shutil
import sys
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from dask.sizeof import sizeof
from distributed import Client, get_task_stream
from helpers import assert_same_bits, for_method, local_cluster, run_python

from bsvd_dask import BlockSVD, doctor, kernels, load
from bsvd_dask.cli import main
from bsvd_dask.datasets import make_ratings
from bsvd_dask.kernels import cuda_source, devices
from bsvd_dask.kernels.memory import TiledBlock
from bsvd_dask.methods.registry import SOLVERS

EMULATOR = str(Path(__file__).parent / "emulator")
needs_gpu = pytest.mark.skipif(not devices.has_gpu(), reason="there is no GPU")
needs_compiler = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="the emulator needs Linux and g++"
)
SMALL = make_ratings(60, 40, 1300)
# The modules that are bound to one CuPy, the real or the emulated.
CUDA_MODULES = "cuda", "cuda_runtime"
CUPY_MODULES = ("cupy",)


def forget_cuda_modules(patch):
    for name in CUDA_MODULES:
        patch.setattr(kernels, name, None, raising=False)  # so that undoing removes a new one too
        patch.delattr(kernels, name)
    for name in (*CUPY_MODULES, *(f"bsvd_dask.kernels.{name}" for name in CUDA_MODULES)):
        patch.setitem(sys.modules, name, None)
        patch.delitem(sys.modules, name)


@pytest.fixture(scope="module")
def emulated_modules():
    """The emulator's CuPy, and the package's CUDA modules bound to it."""
    names = *CUPY_MODULES, *(f"bsvd_dask.kernels.{name}" for name in CUDA_MODULES)
    with pytest.MonkeyPatch.context() as patch:
        forget_cuda_modules(patch)
        patch.syspath_prepend(EMULATOR)
        return {name: import_module(name) for name in names}


@pytest.fixture
def emulator(emulated_modules, monkeypatch):
    """Put the emulator in CuPy's place, and give its settings and counters."""
    forget_cuda_modules(monkeypatch)
    for name, module in emulated_modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    runtime = emulated_modules["bsvd_dask.kernels.cuda_runtime"]
    for name in ("_module", "_kernel"):  # give them empty caches, since settings may change
        monkeypatch.setattr(runtime, name, cache(getattr(runtime, name).__wrapped__))
    gpu = emulated_modules["cupy"].gpu
    for name in ("memory", "groups", "shared_memory", "order"):
        monkeypatch.setattr(gpu, name, getattr(gpu, name))
    gpu.launches.clear()
    gpu.pools_freed.clear()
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
    assert emulator.launches["sgd"]


@needs_compiler
def test_fewer_thread_blocks_than_stripes_and_fewer_cached_rows_than_owned(emulator):
    emulator.groups, emulator.order = 3, 7
    emulator.shared_memory = 16 * (1024 + 400)  # two rows for each group
    assert_cpu_bits(SMALL)


def remove_from_source(monkeypatch, file, text):
    whole = cuda_source.source(file)
    assert whole.count(text) == 1
    original = cuda_source.source
    changed = whole.replace(text, ";")
    monkeypatch.setattr(cuda_source, "source", lambda f: changed if f == file else original(f))


@needs_compiler
@pytest.mark.parametrize(
    "text",
    [
        "wait_for(block.waves_done + passed_stripe, wave);",
        "__syncwarp(GROUP);",
        "next.passed = now.passed;",
    ],
)
def test_the_emulator_notices_a_missing_wait(emulator, monkeypatch, text):
    remove_from_source(monkeypatch, "sgd.cu", text)

    def try_many_orders():
        for emulator.order in range(4, 40):
            assert_cpu_bits(SMALL)

    with pytest.raises((AssertionError, RuntimeError), match=r"_factors_|deadlock"):
        try_many_orders()


@needs_compiler
def test_dask_knows_the_size_of_arrays_on_the_device(emulator):
    block = TiledBlock(np.zeros((3, 10**5), np.uint32), np.zeros((1, 1, 2), np.int64))
    cached = devices.device("cuda").cache_block(block)
    assert not isinstance(cached.records, np.ndarray)
    assert sizeof(cached) == pytest.approx(block.records.nbytes, rel=0.01)
    assert hasattr(cached.records, "__cuda_array_interface__")  # by which dask-cuda knows them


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
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("BSVD_GPU", "0")
    devices.gpu_problem.cache_clear()
    with pytest.raises(ValueError, match="BSVD_GPU=0 turns GPUs off"):
        BlockSVD(device="cuda").fit(SMALL)
    monkeypatch.delenv("BSVD_GPU")
    monkeypatch.setitem(sys.modules, "cupy", None)
    devices.gpu_problem.cache_clear()
    with pytest.raises(ValueError, match="pip install"):
        BlockSVD(device="cuda").fit(SMALL)


def test_importing_does_not_touch_cuda():
    code = "import sys; from bsvd_dask import *; print('cupy' in sys.modules)"
    assert run_python(code, env=os.environ | {"PYTHONPATH": EMULATOR}).strip() == "False"


@needs_compiler
def test_gpu_workers_beside_a_cpu_worker():
    def emulate(folder):
        sys.path.insert(0, folder)

    def hide_gpu():
        os.environ["BSVD_GPU"] = "0"
        import_module("bsvd_dask.kernels.devices").gpu_problem.cache_clear()

    def count_launches():
        return sys.modules["cupy"].gpu.launches["sgd"]

    with local_cluster(3) as cluster, Client(cluster, set_as_default=False) as client:
        plain, *equipped = sorted(client.nthreads())
        client.run(emulate, EMULATOR)
        client.run(hide_gpu, workers=[plain])
        with get_task_stream(client) as stream:
            assert_cpu_bits(SMALL, client=client, n_blocks=8)
        # A stripe's blocks are one chain of tasks in each sweep: wave after wave, 8 tasks apart.
        workers_of_stripes = {}
        for task in stream.data:
            if task["key"][0].startswith("bsvd-block-"):
                stripe = task["key"][1] // 2 % 8  # each block's task is followed by a getitem
                workers_of_stripes.setdefault(stripe, set()).add(task["worker"])
        assert workers_of_stripes == {n: {equipped[n % 2]} for n in range(8)}
        assert min(client.run(count_launches, workers=equipped).values()) > 0

        # Tasks are strictly restricted to their workers, so they must not wait for a lost one.
        def lose_a_worker(report):
            if report.epoch == 1:
                client.retire_workers(equipped[:1])

        model = BlockSVD(16, n_epochs=3, device="cuda", client=client, n_blocks=2)
        model.fit(SMALL, callback=lose_a_worker)
        assert_same_bits(model, BlockSVD(16, n_epochs=3, device="cpu").fit(SMALL))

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
