"""The list model and its search on a GPU."""

import threading
from importlib import import_module
from unittest.mock import Mock

import numpy as np
import pytest
from gpus import KERNELS, SMALL, needs_compiler, remove_from_source
from helpers import (
    assert_same_lists,
)

from bsvd_dask import BlockSVD, read_ratings
from bsvd_dask.datasets import make_ratings
from bsvd_dask.item_item import matrix_gpu as list_matrix_gpu
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.serving import search_device
from bsvd_dask.training import setup


def assert_same_list_models(gpu, cpu):
    on_gpu, on_cpu = gpu._fitted()[ListModel], cpu._fitted()[ListModel]
    for task, weights in on_cpu.weights.items():
        np.testing.assert_allclose(on_gpu.weights[task].to_vector(), weights.to_vector(), atol=0.01)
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
    on_gpu, on_cpu = gpu._fitted()[ListModel].neighbors, cpu._fitted()[ListModel].neighbors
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

    cuda_topk = import_module(f"{KERNELS}.topk")
    search = Mock(wraps=cuda_topk.top_k)
    monkeypatch.setattr(cuda_topk, "top_k", search)
    monkeypatch.setattr(cuda_topk, "free_memory", lambda: 16 * 4 * 25 * len(model.item_ids_))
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
    cuda_topk = import_module(f"{KERNELS}.topk")
    for k in 1, 130, 700:
        columns, values = cuda_topk.largest(cuda_topk.on_gpu(matrix), k)
        expected = np.argsort(-matrix, kind="stable")[:, :k]
        np.testing.assert_array_equal(np.sort(columns), np.sort(expected))
        np.testing.assert_array_equal(values, np.take_along_axis(matrix, columns, 1))


@needs_compiler
def test_the_emulator_notices_a_missing_barrier(emulator, monkeypatch):
    events = read_ratings(SMALL, rating=False)
    expected = BlockSVD(n_neighbors=5, device="cpu").fit(events)
    remove_from_source(monkeypatch, "lists.cu", "__syncthreads();  // this user is added")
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
def test_the_lists_are_fitted_while_the_epochs_run(emulator, monkeypatch):
    fit_lists, first_epoch = setup.fit_lists, threading.Event()

    def wait_for_an_epoch(*args):
        assert first_epoch.wait(20)
        return fit_lists(*args)

    monkeypatch.setattr(setup, "fit_lists", wait_for_an_epoch)
    model = BlockSVD(16, n_epochs=2, device="cuda")
    assert model.fit(SMALL, callback=lambda _: first_epoch.set())._fitted()[ListModel] is not None

    with pytest.raises(ZeroDivisionError):
        model.fit(SMALL, callback=lambda _: 1 / 0)
    assert not [thread for thread in threading.enumerate() if "background" in thread.name]
    assert emulator.pools_freed["pinned"] == 2
