"""Fits on a GPU: an emulated one, and a real one where there is one."""

import gc
import os
import sys
import threading
import warnings
from importlib import import_module
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from dask.sizeof import sizeof
from distributed import Client, get_task_stream
from gpus import (
    EMULATOR,
    SMALL,
    assert_cpu_bits,
    fit,
    needs_compiler,
    needs_gpu,
)
from helpers import (
    assert_same_bits,
    for_method,
    local_cluster,
    small_ratings,
    with_times,
)
from hypothesis import given
from hypothesis import strategies as st

from bsvd_dask import BlockSVD, read_ratings, to_blocks
from bsvd_dask.datasets import make_ratings
from bsvd_dask.engine.gpu import Gpus
from bsvd_dask.factors.methods.hyperparameters import MAX_FACTORS
from bsvd_dask.factors.methods.registry import SOLVERS
from bsvd_dask.factors.part import Factors
from bsvd_dask.kernels import devices
from bsvd_dask.kernels.memory import TiledBlock
from bsvd_dask.kernels.transfer import DeviceArray


@pytest.mark.parametrize(
    ("n_factors", "n_blocks"), [(0, 1), (1, 2), (16, 4), (20, 1), (64, 2), (MAX_FACTORS, "auto")]
)
def test_gpu_matches_cpu_bits_for_any_rank_and_grid(ratings_for_gpu, n_factors, n_blocks):
    assert_cpu_bits(ratings_for_gpu, n_factors=n_factors, n_blocks=n_blocks)


@pytest.mark.parametrize("n_blocks", ["auto", 2, 8])
@pytest.mark.parametrize("method", SOLVERS)
def test_gpu_matches_cpu_bits_for_every_method(ratings_for_gpu, method, n_blocks):
    ratings = for_method(method, ratings_for_gpu)
    assert_cpu_bits(ratings, method=method, learning_rate=1e-5, n_blocks=n_blocks)


def assert_same_set_up(ratings, **options):
    """The models also agree in all that the set-up gives them."""
    with warnings.catch_warnings(action="ignore"):
        gpu, cpu = (
            BlockSVD(4, n_epochs=2, ranking=False, device=name, **options).fit(ratings)
            for name in ("cuda", "cpu")
        )
    assert_same_bits(gpu, cpu)
    assert gpu.input_report_ == cpu.input_report_
    for one, other in zip(*((m._model.users, m._model.items) for m in (gpu, cpu)), strict=True):
        assert one.ids.values == other.ids.values
        for name in "counts", "recent_likes":
            np.testing.assert_array_equal(getattr(one, name), getattr(other, name))
    for one, other in zip(*(m._model[Factors].sides for m in (gpu, cpu)), strict=True):
        np.testing.assert_array_equal(one.baseline_bias, other.baseline_bias)
    for kept in zip(gpu._model.users.rated.triple, cpu._model.users.rated.triple, strict=True):
        np.testing.assert_array_equal(*kept)


IDS = {
    "plain": lambda ids: ids,
    "with gaps": lambda ids: 3 * ids - 50,
    "far apart": lambda ids: ids.astype("i8") * 10**15 - 7,
    "text": lambda ids: "id" + ids.astype(str),
}
TIMES = {
    "none": lambda days: {},
    "numbers": lambda days: {"timestamp": 10**9 + 86400 * days},
    "floats": lambda days: {"timestamp": days.where(days % 7 > 0) / 3},
    "dates": lambda days: {"timestamp": pd.to_datetime(days.where(days % 7 > 0), unit="D")},
}


@needs_compiler
@given(
    small_ratings(),
    *map(st.sampled_from, ([*IDS], [*IDS], [*TIMES], [100, 10**6], ["biased", "svd"])),
)
def test_any_small_table_with_repeats(emulator, ratings, users, items, times, task_size, method):
    ratings = pd.concat([ratings, ratings[::3].assign(rating=1.5)], ignore_index=True)
    days = pd.Series(np.arange(len(ratings)) ** 2 % 61)
    ids = {"user": IDS[users](ratings.user), "item": IDS[items](ratings.item)}
    with patch.object(Gpus, "task_size", task_size):  # in several partitions and blocks, or in one
        assert_same_set_up(ratings.assign(**ids, **TIMES[times](days)), method=method)


def test_continuous_ratings_with_outliers_that_were_read_before(ratings_for_gpu):
    values = np.random.default_rng(0).standard_t(3, len(ratings_for_gpu))
    values[:2] = 999, -0.0
    assert_same_set_up(read_ratings(ratings_for_gpu.assign(rating=values)))


def test_more_items_than_users_and_skewed_ratings(ratings_for_gpu):
    swapped = ratings_for_gpu.rename(columns={"user": "item", "item": "user"})
    assert_cpu_bits(swapped.assign(rating=swapped.rating**6))


def test_a_fine_grid_is_merged_into_one_block(ratings_for_gpu):
    ratings = with_times(ratings_for_gpu)
    options = {"n_factors": 16, "n_epochs": 3, "method": "temporal", "ranking": False}
    gpu = BlockSVD(device="cuda", **options).fit(to_blocks(ratings, 4))
    assert_same_bits(gpu, BlockSVD(device="cpu", **options).fit(ratings))


def test_subnormal_factors(ratings_for_gpu):
    ratings, settings = (
        ratings_for_gpu.assign(rating=3),
        {"regularization": 1e3, "n_epochs": 6},
    )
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
def test_every_task_uses_the_callers_gpu(emulator, monkeypatch):
    cupy, used = sys.modules["cupy"], set()
    launch = cupy.RawKernel.__call__

    def record(*args):
        used.add((threading.get_ident(), cupy.Device().id))
        launch(*args)

    monkeypatch.setattr(cupy.RawKernel, "__call__", record)
    monkeypatch.setattr(cupy.state.thread, "device", 1, raising=False)
    for n_blocks in 1, 4:  # With one block, another thread fits the lists.
        assert_cpu_bits(SMALL, n_blocks=n_blocks, n_jobs=2, ranking=True)
    assert len(used) > 1
    assert {index for _, index in used} == {1}


@needs_compiler
def test_dask_knows_the_size_of_arrays_on_the_device(emulator):
    block = TiledBlock(np.zeros((3, 10**5), np.uint32), np.zeros((1, 1, 2), np.int64))
    moved = devices.use_gpu("cuda").run(TiledBlock._make, [block], reserve=0)
    assert isinstance(moved.records, DeviceArray)
    assert sizeof(moved) == pytest.approx(block.records.nbytes, rel=0.01)
    assert hasattr(moved.records, "__cuda_array_interface__")  # by which dask-cuda knows them


@needs_compiler
@pytest.mark.parametrize("keep_ratings", [False, True])
@pytest.mark.parametrize("method", ["biased", "compound", "csvd", "svdbatch"])
def test_the_input_goes_up_once_and_the_model_comes_down_once(
    emulator, monkeypatch, method, keep_ratings
):
    monkeypatch.setattr("bsvd_dask.data.input_report._SAMPLE_SIZE", 100)  # a small share, as usual
    ratings = make_ratings(700, 300, 30_000)
    options = {"method": method, "ranking": False, "keep_ratings": keep_ratings, "device": "cuda"}
    model = BlockSVD(64, n_epochs=3, learning_rate=1e-5, **options).fit(ratings)._model
    sides = model[Factors].sides
    arrays = [a for side in sides for a in (side.factors, side.bias, *side.solver_arrays.values())]
    arrays += model.users.rated.triple if keep_ratings else ()
    little = 64 * sum(model.shape)  # ids, slots, counts and the baseline, and some sums
    assert 0 <= emulator.uploaded - 12 * len(ratings) < little
    assert 0 <= emulator.downloaded - sum(array.nbytes for array in arrays) < little + 50_000
    assert emulator.pools_freed == {"device": 1, "pinned": 1}


@needs_compiler
@pytest.mark.parametrize("method", ["biased", "compound", "temporal", "csvd", "svduser"])
def test_data_streams_between_epochs_only_if_it_does_not_fit(emulator, monkeypatch, method):
    monkeypatch.setattr("bsvd_dask.data.input_report._SAMPLE_SIZE", 100)
    ratings = for_method(method, make_ratings(200, 100, 6000))
    options = {"method": method, "n_epochs": 3, "learning_rate": 1e-3, "ranking": False}

    def traffic_per_epoch():
        marks = []
        model = BlockSVD(16, device="cuda", **options)
        model.fit(ratings, callback=lambda _: marks.append(emulator.uploaded + emulator.downloaded))
        assert_same_bits(model, BlockSVD(16, device="cpu", **options).fit(ratings))
        return marks[2] - marks[1]

    assert traffic_per_epoch() < 200  # some sums
    gc.collect()
    emulator.memory = emulator.used + 100_000  # less than the ratings and the factors together
    assert traffic_per_epoch() > 12 * len(ratings) / 2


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
                stripe = task["key"][1] // 3 % 4  # each block's task is followed by two others
                workers_of_stripes.setdefault(stripe, set()).add(task["worker"])
        assert workers_of_stripes == {n: {equipped[n // 2]} for n in range(4)}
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
