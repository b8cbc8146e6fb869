"""When a fit takes a GPU, and what happens if that is missing, full or wrong."""

import json
import os
import sys
import warnings

import numpy as np
import pytest
from gpus import EMULATOR, SMALL, fit, needs_compiler, remove_from_source
from helpers import (
    assert_same_bits,
    for_method,
    run_python,
    with_times,
)

from bsvd_dask import BlockSVD, doctor, load
from bsvd_dask.cli import main
from bsvd_dask.engine.gpu import Gpus
from bsvd_dask.engine.runner import FitSize
from bsvd_dask.errors import GpuError
from bsvd_dask.factors.methods.registry import SOLVERS
from bsvd_dask.kernels import devices
from bsvd_dask.training.device_choice import Workload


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


def test_importing_does_not_touch_cuda():
    code = "import sys; from bsvd_dask import *; print('cupy' in sys.modules)"
    assert run_python(code, env=os.environ | {"PYTHONPATH": EMULATOR}).strip() == "False"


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


@pytest.fixture
def auto_wants_gpu(monkeypatch):
    monkeypatch.setattr(Workload, "suits_gpu", lambda *_: True)


S100M = FitSize(10**8, 178_000, (480_189 * 320, 17_770 * 320))


@pytest.mark.parametrize(
    ("size", "threads", "free", "expected"),
    [
        (FitSize(10**6, 3000), 2, 80e9, False),
        (FitSize(10**7, 40_000), 2, 80e9, True),
        (FitSize(10**7, 40_000), 16, 80e9, False),
        (S100M, 16, 80e9, True),
        (S100M._replace(longest_row=3_000_000), 16, 80e9, False),
        (S100M, 2, 2**31, True),
        (S100M, 2, 2**25, False),
    ],
)
def test_auto_weighs_size_skew_cores_and_free_memory(size, threads, free, expected):
    gpus = Gpus("cuda", 1, int(free), print)
    assert Workload(False, 20, 64).suits_gpu(size, threads, gpus) == expected


@needs_compiler
def test_auto_leaves_the_gpu_once_it_has_counted_a_row_that_is_too_long(emulator, monkeypatch):
    monkeypatch.setattr(Workload, "suits_gpu", lambda _, size, *__: not size.longest_row)
    monkeypatch.setattr("bsvd_dask.engine.runner.partition_size", lambda n: 300)
    ratings = with_times(SMALL)
    with warnings.catch_warnings(action="error"):
        model = BlockSVD(16, n_epochs=3).fit(ratings)
    assert emulator.launches["bincount"]
    assert (model.device_, emulator.launches["sgd"]) == ("cpu", 0)
    assert_same_bits(model, BlockSVD(16, n_epochs=3, device="cpu").fit(ratings))


@needs_compiler
def test_a_fit_plans_by_the_memory_that_another_program_leaves(emulator, auto_wants_gpu):
    taken = sys.modules["cupy"].zeros(emulator.memory - 150_000, np.uint8)
    with warnings.catch_warnings(action="error"):
        model = fit(SMALL, "auto")
    assert model.device_ == "cuda"
    assert emulator.launches["sgd"] > 3  # more than the passes, so the grid is finer
    assert_same_bits(model, fit(SMALL, "cpu"))
    del taken


@needs_compiler
def test_auto_goes_on_on_the_cpu_if_the_memory_is_taken_during_the_fit(emulator, auto_wants_gpu):
    def take_memory(report):
        epochs.append(report.epoch)
        emulator.memory = 0

    epochs = []
    with pytest.warns(RuntimeWarning, match="out of memory.*on the CPU"):
        model = BlockSVD(16, n_epochs=3).fit(SMALL, callback=take_memory)
    assert (model.device_, epochs) == ("cpu", [1, 2, 3])
    assert_same_bits(model, BlockSVD(16, n_epochs=3, device="cpu").fit(SMALL))
    emulator.memory = 1000
    with pytest.raises(MemoryError, match="raise n_blocks"):
        fit(SMALL, "cuda", n_blocks=1)


@needs_compiler
def test_a_sort_that_runs_out_of_memory_is_explained_too(emulator):
    emulator.memory = emulator.used + 10_000
    with pytest.raises(GpuError, match=r"out of memory \(std::bad_alloc"):
        devices.use_gpu("cuda").run(np.sort, [np.arange(1000)], reserve=0)


@needs_compiler
@pytest.mark.parametrize(
    ("method", "file", "text"),
    [
        ("biased", "sgd.cu", "wait_for_all_but_the_last_commit();"),
        ("biased", "sgd.cu", "if (self.t == 0) store_release(counter, wave + 1);"),
        ("compound", "spmm.cu", "out[element] = sum;"),
        ("implicit", "gram.cu", "sums[items[at]] = __float_as_uint(sum) | (old ? SIGN : 0);"),
        ("implicit", "csr.cu", "if (operation == ADD) total += values[n];"),
        ("implicit", "topk.cu", "if (n < size) tile.scores[n] = never;"),
    ],
)
def test_a_wrong_gpu_is_never_silent(
    untested_emulator, auto_wants_gpu, monkeypatch, method, file, text
):
    remove_from_source(monkeypatch, file, text)
    with pytest.raises(GpuError, match="The GPU failed"):
        BlockSVD(16, method=method, device="cuda").fit(SMALL)
    with pytest.warns(RuntimeWarning, match="The GPU failed.*on the CPU"):
        model = BlockSVD(16, method=method).fit(SMALL)
    assert model.device_ == "cpu"
    assert_same_bits(model, BlockSVD(16, method=method, device="cpu").fit(SMALL))


@needs_compiler
@pytest.mark.parametrize("method", SOLVERS)
def test_a_right_gpu_passes_once_for_each_kernel(untested_emulator, method):
    def launches(n_factors):
        untested_emulator.launches.clear()
        ratings = for_method(method, SMALL)
        assert (
            fit(ratings, "cuda", method=method, n_factors=n_factors, ranking=True).device_ == "cuda"
        )
        return untested_emulator.launches["residual_sums"]

    first, second = launches(16), launches(16)
    assert first > second
    assert launches(20) > second or method == "avgb"  # which never has factors


@needs_compiler
def test_a_method_that_is_not_written_for_gpus_stays_on_the_cpu(
    emulator, auto_wants_gpu, monkeypatch
):
    monkeypatch.setattr(SOLVERS["biased"], "runs_on_gpu", False)
    assert fit(SMALL, "auto").device_ == "cpu"
    with pytest.raises(ValueError, match="does not run on a GPU"):
        fit(SMALL, "cuda")
