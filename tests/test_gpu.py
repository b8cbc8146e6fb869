"""Fits on a GPU: an emulated one, and a real one where there is one."""

import gc
import json
import os
import shutil
import sys
import threading
from functools import cache
from importlib import import_module
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from dask.sizeof import sizeof
from distributed import Client, get_task_stream
from helpers import (
    assert_same_bits,
    assert_same_lists,
    for_method,
    local_cluster,
    run_python,
    with_times,
)

from bsvd_dask import BlockSVD, doctor, load, read_ratings, to_blocks
from bsvd_dask.cli import main
from bsvd_dask.datasets import make_ratings
from bsvd_dask.inference import search_device
from bsvd_dask.kernels import cuda, devices
from bsvd_dask.kernels.cpu import device as cpu_kernels
from bsvd_dask.kernels.cpu import gram
from bsvd_dask.kernels.cuda import source as cuda_source
from bsvd_dask.kernels.memory import TiledBlock
from bsvd_dask.methods.registry import SOLVERS
from bsvd_dask.training import list_matrix_gpu, setup
from bsvd_dask.training.device_choice import Workload

EMULATOR = str(Path(__file__).parent / "emulator")
needs_gpu = pytest.mark.skipif(not devices.has_gpu(), reason="there is no GPU")
needs_compiler = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="the emulator needs Linux and g++"
)
SMALL = make_ratings(60, 40, 1300)
# The modules that are bound to one CuPy, the real or the emulated.
CUDA_MODULES = "device", "gram", "runtime", "topk"
CUPY_MODULES = "cupy", "cupyx", "cupyx.scipy", "cupyx.scipy.sparse"


def forget_cuda_modules(patch):
    for name in CUDA_MODULES:
        patch.setattr(cuda, name, None, raising=False)  # so that undoing removes a new one too
        patch.delattr(cuda, name)
    for name in (*CUPY_MODULES, *(f"bsvd_dask.kernels.cuda.{name}" for name in CUDA_MODULES)):
        patch.setitem(sys.modules, name, None)
        patch.delitem(sys.modules, name)


@pytest.fixture(scope="module")
def emulated_modules():
    """The emulator's CuPy, and the package's CUDA modules bound to it."""
    names = *CUPY_MODULES, *(f"bsvd_dask.kernels.cuda.{name}" for name in CUDA_MODULES)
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
    runtime = emulated_modules["bsvd_dask.kernels.cuda.runtime"]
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
    model = BlockSVD(
        **{"n_factors": 16, "n_epochs": 2, "device": device, "ranking": False} | options
    )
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


def test_a_fine_grid_is_merged_into_one_block(ratings_for_gpu):
    ratings = with_times(ratings_for_gpu)
    options = {"n_factors": 16, "n_epochs": 3, "method": "temporal", "ranking": False}
    gpu = BlockSVD(device="cuda", **options).fit(to_blocks(ratings, 4))
    assert_same_bits(gpu, BlockSVD(device="cpu", **options).fit(ratings))


def assert_same_list_models(gpu, cpu):
    on_gpu, on_cpu = gpu._fitted().lists, cpu._fitted().lists
    assert on_gpu.settings == on_cpu.settings
    np.testing.assert_array_equal(on_gpu.neighbors.indices, on_cpu.neighbors.indices)
    np.testing.assert_allclose(on_gpu.eigenvalues, on_cpu.eigenvalues, rtol=1e-3)
    assert_same_lists(gpu.recommend(), cpu.recommend())


@pytest.mark.parametrize("method", ["biased", "implicit"])
def test_lists_agree_to_rounding(ratings_for_gpu, method):
    gpu, cpu = (
        BlockSVD(16, method=method, n_neighbors=7, device=name).fit(ratings_for_gpu)
        for name in ("cuda", "cpu")
    )
    assert gpu.device_ == "cuda"
    assert_same_list_models(gpu, cpu)


@needs_compiler
@pytest.mark.parametrize("order", [0, 3, 4])
def test_equal_cooccurrences_are_chosen_as_on_the_cpu(emulator, order):
    """Most items here have one user, so most co-occurrences tie. Rows outnumber the threads."""
    emulator.order, emulator.memory = order, 2**20  # room for a part of the dense rows at a time
    events = read_ratings(make_ratings(12, 300, 420), rating=False)
    gpu, cpu = (BlockSVD(n_neighbors=5, device=name).fit(events) for name in ("cuda", "cpu"))
    assert emulator.launches["cooccurrences"] > 1
    on_gpu, on_cpu = gpu._fitted().lists.neighbors, cpu._fitted().lists.neighbors
    np.testing.assert_array_equal(on_gpu.indices, on_cpu.indices)
    np.testing.assert_array_equal(on_gpu.data.view("u4") & 1, on_cpu.data.view("u4") & 1)
    # Scores tie too, and rounding orders those items.
    np.testing.assert_allclose(gpu.recommend().score, cpu.recommend().score, atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [{}, {"by": "rating"}, {"exclude_seen": False}, {"items": range(12), "n": 15}, {"n": 1}],
    ids=str,
)
def test_top_n_on_the_gpu_agrees_to_rounding(ratings_for_gpu, monkeypatch, options):
    model = BlockSVD(16, n_epochs=3, device="cpu").fit(ratings_for_gpu)
    users = [*ratings_for_gpu.user.unique(), 10**9]  # the last is unknown
    expected = model.recommend(users, **options)

    cuda_topk = import_module("bsvd_dask.kernels.cuda.topk")
    search = Mock(wraps=cuda_topk.top_k)
    monkeypatch.setattr(cuda_topk, "top_k", search)
    monkeypatch.setattr(cuda_topk, "total_memory", lambda: 16 * 4 * 25 * len(model.item_ids_))
    monkeypatch.setattr(search_device, "_MIN_GPU_SCORES", 0)
    assert_same_lists(model.set_params(device="auto").recommend(users, **options), expected)
    assert not search.called
    assert_same_lists(model.set_params(device="cuda").recommend(users, **options), expected)
    assert search.called


@needs_compiler
@pytest.mark.parametrize("order", [0, 1, 5])
def test_selection_against_sorting(emulator, order):
    emulator.order, rng = order, np.random.default_rng(order)
    matrix = rng.choice([-np.inf, -2.5, -1e-3, 0, 1, 1 + 2**-23, 7], (4, 700)).astype("f4")
    matrix[0] = rng.normal(size=700)
    cuda_topk = import_module("bsvd_dask.kernels.cuda.topk")
    for k in 1, 130, 700:
        columns, values = cuda_topk.largest(cuda_topk.on_gpu(matrix), k)
        expected = np.argsort(-matrix, kind="stable")[:, :k]
        np.testing.assert_array_equal(np.sort(columns), np.sort(expected))
        np.testing.assert_array_equal(values, np.take_along_axis(matrix, columns, 1))


@needs_compiler
def test_the_emulator_notices_a_missing_barrier(emulator, monkeypatch):
    events = read_ratings(SMALL, rating=False)
    expected = BlockSVD(n_neighbors=5, device="cpu").fit(events)
    remove_from_source(monkeypatch, "rows.cu", "__syncthreads();  // this user is added")
    emulator.order = 4
    with pytest.raises(AssertionError):
        assert_same_list_models(BlockSVD(n_neighbors=5, device="cuda").fit(events), expected)


@needs_compiler
def test_the_cpu_takes_the_lists_that_do_not_suit_the_gpu(emulator, monkeypatch):
    def fit_events(device):
        return BlockSVD(method="implicit", device=device).fit(SMALL)

    monkeypatch.setattr(list_matrix_gpu, "_FEW_CELLS", 0)
    monkeypatch.setattr(list_matrix_gpu, "_MAX_CELLS_PER_ENTRY", 1)
    assert_same_list_models(fit_events("cuda"), fit_events("cpu"))
    assert set(emulator.launches) == {"cusparse"}

    emulator.launches.clear()
    emulator.memory = 10_000
    assert_same_list_models(fit_events("cuda"), fit_events("cpu"))
    assert not emulator.launches


@needs_compiler
@pytest.mark.parametrize("method", ["biased", "compound", "csvd", "avgb"])
def test_every_pass_over_the_ratings_runs_on_the_gpu(emulator, monkeypatch, method):
    for name in cpu_kernels.__all__:
        if name not in ("put", "spill_if_low"):
            monkeypatch.setattr(cpu_kernels, name, None)
    for name in ("gram_product", "keep_largest_cooccurrences"):
        monkeypatch.setattr(gram, name, None)
    downloads = []
    download = sys.modules["cupy"].ndarray.get

    def record(array, **options):
        downloads.append(array.shape)
        return download(array, **options)

    monkeypatch.setattr(sys.modules["cupy"].ndarray, "get", record)
    fit(SMALL, "cuda", method=method, ranking=True)
    assert all(shape[1] < len(SMALL) / 4 for shape in downloads if shape[0] == 3 and shape[1:])
    assert emulator.launches["residual_sums"]
    assert emulator.launches["cooccurrences"]
    assert emulator.pools_freed == {"device": 1, "pinned": 1}


@needs_compiler
def test_a_method_from_outside_gets_its_blocks_on_the_cpu(emulator, monkeypatch):
    monkeypatch.setattr(SOLVERS["biased"], "needs_cpu_blocks", True)
    run_epoch, seen = SOLVERS["biased"].run_epoch, []

    def spy(solver, blocks, *args):
        seen.append(blocks)
        return run_epoch(solver, blocks, *args)

    monkeypatch.setattr(SOLVERS["biased"], "run_epoch", spy)
    fit(SMALL, "cuda", n_jobs=1)
    (on_cpu,), (on_gpu,) = seen[0].on_cpu.blocks, seen[0].on_device.blocks
    assert sorted(map(tuple, on_cpu.records.T)) == sorted(map(tuple, np.asarray(on_gpu.records).T))
    assert on_cpu.sub_blocks.shape[0] == 1 < on_gpu.sub_blocks.shape[0]


@needs_compiler
def test_every_thread_uses_the_callers_gpu(emulator, monkeypatch):
    cupy, used = sys.modules["cupy"], set()
    launch = cupy.RawKernel.__call__

    def record(*args):
        used.add((threading.get_ident(), cupy.Device().id))
        launch(*args)

    monkeypatch.setattr(cupy.RawKernel, "__call__", record)
    monkeypatch.setattr(cupy._thread, "device", 1, raising=False)
    assert_cpu_bits(SMALL, n_blocks=4, n_jobs=2, ranking=True)
    assert len(used) > 1
    assert {index for _, index in used} == {1}


@needs_compiler
def test_the_lists_are_fitted_while_the_epochs_run(emulator, monkeypatch):
    fit_lists, first_epoch = setup.fit_lists, threading.Event()

    def wait_for_an_epoch(*args):
        assert first_epoch.wait(20)
        return fit_lists(*args)

    monkeypatch.setattr(setup, "fit_lists", wait_for_an_epoch)
    model = BlockSVD(16, n_epochs=2, device="cuda")
    assert model.fit(SMALL, callback=lambda _: first_epoch.set())._fitted().lists is not None

    with pytest.raises(ZeroDivisionError):
        model.fit(SMALL, callback=lambda _: 1 / 0)
    assert not [thread for thread in threading.enumerate() if "background" in thread.name]
    assert emulator.pools_freed["pinned"] == 2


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
    model = BlockSVD(16, n_epochs=6, device="cuda", n_blocks=4, n_jobs=1, **options)
    model.fit(SMALL, callback=lambda _: marks.append(gpu.uploaded + gpu.downloaded))
    assert_same_bits(model, BlockSVD(16, n_epochs=6, device="cpu").fit(SMALL))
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
def test_auto_takes_the_gpu_and_its_model_and_checkpoint_need_none(
    emulator, tmp_path, capsys, monkeypatch
):
    assert BlockSVD(16, n_epochs=1).fit(SMALL).device_ == "cpu"
    assert devices.gpu_problem.cache_info().currsize == 0  # CUDA was not even started

    monkeypatch.setattr(Workload, "suits_gpu", lambda *_: True)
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
    monkeypatch.setattr(Workload, "suits_gpu", lambda *_: True)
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


@pytest.mark.parametrize(
    ("n_ratings", "longest_row", "threads", "expected"),
    [
        (10**6, 3000, 2, False),
        (10**7, 40_000, 2, True),
        (10**7, 40_000, 16, False),
        (10**8, 300_000, 16, True),
        (10**8, 3_000_000, 16, False),
        (10**8, 300_000, 128, False),
    ],
)
def test_auto_weighs_size_skew_and_cores(n_ratings, longest_row, threads, expected):
    assert Workload(n_ratings, longest_row, True, 20, 64).suits_gpu(threads) == expected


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
            assert_cpu_bits(SMALL, client=client, n_blocks=4, ranking=True)
        # A stripe's blocks are one chain of tasks in each sweep: wave after wave, 4 blocks apart.
        workers_of_stripes = {}
        for task in stream.data:
            if task["key"][0].startswith("bsvd-block-"):
                stripe = task["key"][1] // 2 % 4  # each block's task is followed by a getitem
                workers_of_stripes.setdefault(stripe, set()).add(task["worker"])
        assert workers_of_stripes == {n: {equipped[n % 2]} for n in range(4)}
        assert min(client.run(count_launches, workers=equipped).values()) > 0

        # Tasks are strictly restricted to their workers, so they must not wait for a lost one.
        def lose_a_worker(report):
            if report.epoch == 1:
                client.retire_workers(equipped[:1])

        model = BlockSVD(16, n_epochs=2, device="cuda", client=client, ranking=False)
        model.fit(to_blocks(SMALL, 4, client=client), callback=lose_a_worker)
        assert_same_bits(model, BlockSVD(16, n_epochs=2, device="cpu").fit(SMALL))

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
