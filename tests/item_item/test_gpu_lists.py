"""The fit of the list model on a GPU."""

import threading
from functools import partial

import numpy as np
import pandas as pd
import pytest
from gpus import SMALL, needs_compiler, remove_from_source
from helpers import (
    assert_same_lists,
)

from bsvd_dask import BlockSVD, read_ratings
from bsvd_dask.datasets import make_events, make_ratings
from bsvd_dask.engine import gpu as gpu_engine
from bsvd_dask.item_item import matrix
from bsvd_dask.item_item.candidates import CandidateSearch
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.item_item.tasks import tasks_of
from bsvd_dask.training import setup

TASKS = tasks_of(ordered=True, repeats=True)
pytestmark = pytest.mark.filterwarnings("ignore:The user '999' has")


def assert_same_list_models(gpu, cpu, tasks=None):
    on_gpu, on_cpu = gpu._fitted()[ListModel], cpu._fitted()[ListModel]
    for task in tasks or on_cpu.weights:
        found, expected = (each.weights[task].to_vector() for each in (on_gpu, on_cpu))
        np.testing.assert_allclose(found, expected, atol=0.01)
    # A real GPU rounds logarithms differently, which may decide between two nearly equal entries.
    is_shared = on_gpu.neighbors.contains(on_cpu.neighbors.rows, on_cpu.neighbors.indices)
    assert np.count_nonzero(~is_shared) <= len(is_shared) // 10_000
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


def shop(**options):
    """A log with dates, types, repeats, refunds, a missing time and a crawler."""
    log = make_events(250, 75, 5000)
    rng = np.random.default_rng(0)
    log["event"] = rng.choice(["view", "buy", "return"], len(log), p=[0.6, 0.37, 0.03])
    log.loc[7, "timestamp"] = pd.NaT
    crawler = log.sample(4000, random_state=0).assign(user=999, event="buy")
    weights = {"view": 1, "buy": 4, "return": -4}
    return read_ratings(pd.concat([log, crawler]), event="event", event_weights=weights, **options)


def in_order():
    log = make_events(250, 75, 4000)[["user", "item"]]
    return read_ratings(log.assign(step=log.groupby("user").cumcount()), position="step")


@pytest.mark.parametrize(
    "source", [shop, partial(shop, seen_events="buy"), in_order], ids=["shop", "seen", "order"]
)
def test_logs_give_the_same_model(any_gpu, monkeypatch, source):
    run, samples = CandidateSearch.run, []
    monkeypatch.setattr(CandidateSearch, "run", lambda *a: samples.append(run(*a)) or samples[-1])
    gpu, cpu = (BlockSVD(8, n_neighbors=75, device=name).fit(source()) for name in ("cuda", "cpu"))
    for found, expected in zip(*samples[-2:], strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    # The optimizer does not converge on the two dozen weights of "next", so it magnifies rounding.
    assert_same_list_models(gpu, cpu, [task for task in TASKS if task.horizon != "next"])
    for task in TASKS:
        found, expected = (each._fitted()[ListModel].weights[task] for each in (gpu, cpu))
        np.testing.assert_allclose(found.to_vector(), expected.to_vector(), atol=0.05)
    on_gpu, on_cpu = gpu._fitted(), cpu._fitted()
    assert on_gpu[ListModel].confidence == on_cpu[ListModel].confidence
    np.testing.assert_allclose(on_gpu[ListModel].trends, on_cpu[ListModel].trends, rtol=1e-4)
    for name in "rated", "recent_events":
        found, expected = (getattr(each.users, name) for each in (on_gpu, on_cpu))
        np.testing.assert_equal((found.indptr, *found.arrays), (expected.indptr, *expected.arrays))


@needs_compiler
@pytest.mark.parametrize(
    "source", [shop, lambda: make_ratings(250, 75, 6000)], ids=["log", "rated"]
)
def test_data_that_does_not_fit_passes_through_in_partitions(emulator, monkeypatch, source):
    """Heavy users are sampled too, and the neighbours are searched in several panels."""
    monkeypatch.setattr(matrix, "_MAX_ROW_LIMIT", 16)
    monkeypatch.setattr(gpu_engine, "_LARGEST_TASK", 1500)
    gpu, cpu = (BlockSVD(8, n_neighbors=9, device=name).fit(source()) for name in ("cuda", "cpu"))
    assert emulator.launches["sample_rows"] >= 4
    assert emulator.launches["cooccurrences"] >= 4
    assert_same_list_models(gpu, cpu)


@needs_compiler
def test_the_emulator_notices_a_missing_barrier(emulator, monkeypatch):
    events = read_ratings(SMALL, rating=False)
    expected = BlockSVD(n_neighbors=5, device="cpu").fit(events)
    remove_from_source(monkeypatch, "gram.cu", "__syncthreads();  // this user is added")
    emulator.order = 4
    with pytest.raises(AssertionError):
        assert_same_list_models(BlockSVD(n_neighbors=5, device="cuda").fit(events), expected)


@needs_compiler
def test_the_cpu_searches_a_gram_matrix_that_is_large_and_sparse(emulator, monkeypatch):
    monkeypatch.setattr(matrix, "_FEW_CELLS", 0)
    monkeypatch.setattr(matrix, "_CELLS_PER_ENTRY", 1)
    gpu, cpu = (BlockSVD(method="implicit", device=name).fit(SMALL) for name in ("cuda", "cpu"))
    assert_same_list_models(gpu, cpu)
    assert emulator.launches["gram_product"]
    assert not emulator.launches["cooccurrences"]


@needs_compiler
def test_the_lists_are_fitted_while_the_epochs_run(emulator, monkeypatch):
    fit_lists, first_epoch = setup.fit_lists, threading.Event()

    def wait_for_an_epoch(*args):
        assert first_epoch.wait(20)
        return fit_lists(*args)

    monkeypatch.setattr(setup, "fit_lists", wait_for_an_epoch)
    model = BlockSVD(16, n_epochs=2, device="cuda")
    assert model.fit(SMALL, callback=lambda _: first_epoch.set())._fitted()[ListModel] is not None

    n_freed = emulator.pools_freed["pinned"]
    with pytest.raises(ZeroDivisionError):
        model.fit(SMALL, callback=lambda _: 1 / 0)
    assert not [thread for thread in threading.enumerate() if "background" in thread.name]
    assert emulator.pools_freed["pinned"] > n_freed
