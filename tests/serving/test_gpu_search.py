"""Top-N search on a GPU, against the CPU."""

from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gpus import KERNELS, needs_compiler, remove_from_source
from helpers import assert_same_lists
from toy_part import OwnKind

from bsvd_dask import BlockSVD, load, read_ratings
from bsvd_dask.data.csr import CSR
from bsvd_dask.datasets import make_events, make_ratings
from bsvd_dask.errors import GpuError
from bsvd_dask.kernels.cpu.topk import Barred
from bsvd_dask.kernels.devices import call_on
from bsvd_dask.model.part import PARTS
from bsvd_dask.scores.score import Score
from bsvd_dask.scores.terms import Dense, Offsets, Sparse
from bsvd_dask.serving import search_device

RATINGS = make_ratings(60, 40, 1300).assign(timestamp=lambda rows: 10**9 + 9000 * rows.index)
LOG = make_events(150, 50, 3000).assign(
    event=np.random.default_rng(0).choice(["view", "buy", "return"], 3000, p=[0.6, 0.37, 0.03])
)
ITEMS = pd.DataFrame({"item": range(60), "brand": [f"b{n // 25}" for n in range(60)]})
USERS = pd.DataFrame({"user": range(160), "town": [f"t{n % 3}" for n in range(160)]})
FORMATS = Path(__file__).parents[1] / "formats"


def events():
    weights = {"view": 1, "buy": 4, "return": -4}
    return read_ratings(LOG, event="event", event_weights=weights, seen_events="buy")


@cache
def fitted(name):
    if name == "events":
        return BlockSVD(8, device="cpu").fit(events(), item_features=ITEMS, user_features=USERS)
    if name == "unkept":
        return BlockSVD(8, device="cpu", keep_ratings=False).fit(events())
    return BlockSVD(16, method=name, n_epochs=3, device="cpu").fit(RATINGS)


@pytest.fixture
def assert_agrees(any_gpu, request, monkeypatch):
    """Compare the lists of a model's users, and of an unknown one, on both devices."""
    monkeypatch.setattr(search_device, "_MIN_GPU_SCORES", 0)
    cuda_topk, calls = import_module(f"{KERNELS}.topk"), []
    # The scores of about 25 users fit at a time.
    monkeypatch.setattr(cuda_topk, "free_memory", lambda: calls.append(1) or 16 * 25 * 700)

    def check(model, **options):
        users = [*model.user_ids_, 10**9]
        expected = model.set_params(device="auto").recommend(users, **options)
        assert not calls
        found = model.set_params(device="cuda").recommend(users, **options)
        assert calls
        assert_same_lists(found, expected)
        np.testing.assert_allclose(found.score, expected.score, rtol=1e-5, atol=2e-5)

    return check


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("biased", {}),
        ("biased", {"by": "rating"}),
        ("biased", {"exclude_seen": False}),
        ("biased", {"items": range(12), "n": 15}),
        ("biased", {"exclude_items": range(12), "min_ratings": 25, "n": 1}),
        ("biased", {"popularity": -0.5, "diversity": 0.3, "reasons": True}),
        ("temporal", {"at": 10**9 + 10**6}),
        ("pmf", {"by": "rating"}),
        ("svd", {"by": "rating"}),
        ("events", {}),
        ("events", {"by": "next"}),
        ("events", {"exclude_seen": False}),
        ("events", {"max_per": {"brand": 2}, "n": 6}),
        ("unkept", {"history": events()}),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(value),
)
def test_lists_agree_to_rounding(assert_agrees, name, options):
    assert_agrees(fitted(name), **options)


def test_marks_hold(assert_agrees):
    model = BlockSVD(16, n_epochs=3, device="cpu").fit(RATINGS)
    model.mark_seen(model.recommend(n=2)[["user", "item"]])
    assert_agrees(model)


def test_the_queries_that_an_older_file_stored_are_used(assert_agrees):
    assert_agrees(load(FORMATS / "0.2.0" / "biased-with-ratings.bsvd"))


def test_a_part_that_knows_only_numpy_gets_numpy(assert_agrees, monkeypatch):
    monkeypatch.setitem(PARTS, OwnKind.name, OwnKind)
    model = BlockSVD(16, n_epochs=3, device="cpu").fit(RATINGS)
    assert OwnKind in model._model
    assert_agrees(model)


def random_matrix(rng, n_rows, n_columns, per_row):
    rows = np.repeat(np.arange(n_rows, dtype="u4"), per_row)
    entries = rows, rng.integers(n_columns, size=len(rows), dtype="u4"), rng.random(len(rows), "f4")
    return CSR.from_coo((n_rows, n_columns), entries).distinct()


@pytest.mark.parametrize(("n_items", "n"), [(60_000, 10), (10_241, 700), (5, 9)])
@pytest.mark.parametrize("max_product", [np.inf, 2.0])
def test_every_kind_of_term_and_filter_on_any_catalogue(any_gpu, n_items, n, max_product):
    rng, n_users = np.random.default_rng(n), 5

    def normal(*shape):
        return rng.normal(size=shape).astype("f4")

    def sparse():
        queries, links = (
            random_matrix(rng, *s) for s in [(n_users, n_items, 40), (n_items,) * 2 + (6,)]
        )
        return Sparse(
            CSR(queries.indptr, queries.indices, 9 * queries.data), links, normal(n_items)
        )

    terms = [
        Dense(normal(n_users, 8), normal(n_items, 8), normal(n_items), max_product=max_product),
        *[Dense(normal(n_users, 3), normal(n_items, 3))] * (max_product == np.inf),
        Offsets(normal(n_items), 0.5, rng.normal(size=n_users)),
        *(sparse() for _ in range(2 * (max_product == np.inf))),
    ]
    score, allowed = Score(terms, (n_users, n_items)), rng.random(n_items) < 0.8
    best = score.search(min(n, 3), CSR.empty(n_users)).rows.astype("u4")
    entries = np.arange(n_users, dtype="u4").repeat(best.shape[1]), best.ravel(), normal(best.size)
    seen = CSR.from_coo((n_users, n_items), entries)
    values, bars = random_matrix(rng, n_items, 9, 2), random_matrix(rng, n_users, 9, 2)
    barred = Barred(values.indptr, values.indices, bars.indptr, bars.indices)

    expected = score.search(n, seen, allowed, barred)
    found = call_on("cuda", lambda seen: score.search(n, seen, allowed, barred), seen)
    np.testing.assert_allclose(found.scores, expected.scores, rtol=1e-5, atol=1e-5)
    assert (found.rows == expected.rows).mean() > 0.99


def test_products_that_are_clipped_alike_stay_in_order(any_gpu):
    rng = np.random.default_rng(0)
    dense = Dense(rng.random((4, 8), "f4"), rng.random((300, 8), "f4"), max_product=0.5)
    score, seen = Score([dense, Offsets(np.full(300, 3, "f4"))], (4, 300)), CSR.empty(4)
    found, expected = call_on("cuda", score.search, 10, seen), score.search(10, seen)
    np.testing.assert_array_equal(found.rows, expected.rows)
    np.testing.assert_allclose(found.scores, expected.scores)


@needs_compiler
@pytest.mark.parametrize("order", [0, 1, 5])
def test_selection_against_sorting(emulator, order):
    emulator.order, rng = order, np.random.default_rng(order)
    matrix = rng.choice([-np.inf, -2.5, -1e-3, 0, 1, 1 + 2**-23, 7], (4, 10_700)).astype("f4")
    matrix[0] = rng.normal(size=10_700)
    cuda_topk = import_module(f"{KERNELS}.topk")
    for k in 1, 130, 700, 10_700:
        columns, values = call_on("cuda", cuda_topk.largest, matrix, k)
        np.testing.assert_array_equal(columns, np.argsort(-matrix, kind="stable")[:, :k])
        np.testing.assert_array_equal(values, np.take_along_axis(matrix, columns, 1))


@needs_compiler
def test_only_the_lists_come_back(emulator, monkeypatch):
    monkeypatch.setattr(search_device, "_MIN_GPU_SCORES", 0)
    lists = fitted("biased").set_params(device="cuda").recommend(n=5)
    assert 16 * len(lists) <= emulator.downloaded <= 16 * 5 * 60 + 200
    assert emulator.pools_freed["device"]


@needs_compiler
def test_a_wrong_gpu_gives_no_lists(untested_emulator, monkeypatch):
    model = fitted("biased")
    expected = model.set_params(device="cpu").recommend()
    for name in "_MIN_GPU_SCORES", "GPU_START_SECONDS", "_GPU_SCORE":
        monkeypatch.setattr(search_device, name, 0)
    remove_from_source(monkeypatch, "topk.cu", "score = plus(score, offsets[item]);")
    with pytest.raises(GpuError, match="failed its self-test"):
        model.set_params(device="cuda").recommend()
    with pytest.warns(RuntimeWarning, match="come from the CPU"):
        assert model.set_params(device="auto").recommend().equals(expected)


@needs_compiler
def test_a_full_gpu_leaves_the_search_to_the_cpu(emulator, monkeypatch):
    model, history = fitted("unkept"), events()
    expected = model.set_params(device="cpu").recommend(history=history)
    for name in "_MIN_GPU_SCORES", "GPU_START_SECONDS", "_GPU_SCORE":
        monkeypatch.setattr(search_device, name, 0)
    emulator.memory = emulator.used + 20_000
    with pytest.raises(GpuError, match="out of memory"):
        model.set_params(device="cuda").recommend(history=history)
    with pytest.warns(RuntimeWarning, match="out of memory.*come from the CPU"):
        assert model.set_params(device="auto").recommend(history=history).equals(expected)
