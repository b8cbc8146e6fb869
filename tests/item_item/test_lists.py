"""The list model: its parts against dense NumPy, and what its lists promise."""

import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import assert_same_lists, clicks
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

from bsvd_dask import BlockSVD, load
from bsvd_dask.datasets import make_ratings
from bsvd_dask.engine.blas import single_threaded_blas
from bsvd_dask.engine.runner import Threads
from bsvd_dask.errors import InputWarning
from bsvd_dask.factors.part import Factors
from bsvd_dask.item_item import fit as list_fit
from bsvd_dask.item_item import histories, validation
from bsvd_dask.item_item import matrix as list_matrix
from bsvd_dask.item_item.part import ListModel, rests_on_one_user
from bsvd_dask.item_item.weights import Audience, Matrix, Task, Weights
from bsvd_dask.kernels.cpu import gram, topk


def dense(matrix, n_columns):
    shape = len(matrix.indptr) - 1, n_columns
    return scipy.sparse.csr_array((matrix.data, matrix.indices, matrix.indptr), shape).toarray()


def triple(array):
    matrix = scipy.sparse.csr_array(array)
    return matrix.indptr.astype("i8"), matrix.indices.astype("u4"), matrix.data.astype("f4")


@pytest.fixture(scope="module")
def stars():
    """Users rate the items of their own group, and like most of them."""
    pairs = clicks()
    return pairs.assign(rating=np.random.default_rng(0).choice([1, 3, 4, 4, 5, 5], len(pairs)))


@pytest.fixture(scope="module")
def model(stars):
    return BlockSVD(4).fit(stars)


@given(st.integers(1, 40), st.integers(1, 60), st.integers(1, 20), st.floats(0.02, 1))
def test_the_largest_cooccurrences_are_exact_over_stripes(n_users, n_items, k, density):
    rng = np.random.default_rng(n_users)
    b = rng.integers(1, 4, (n_users, n_items)) * (rng.random((n_users, n_items)) < density)
    best, items = np.full((n_items, k), gram.NO_ENTRY), np.arange(n_items)
    for first, stop in (0, n_items // 3), (n_items // 3, n_items):
        stripe = gram.columns_between(triple(b), first, stop)
        gram.keep_largest_cooccurrences(triple(b.T), items, stripe, n_items, best)
    g, support = b.T @ b * (1 - np.eye(n_items)), np.sign(b).T @ np.sign(b)
    for item, row in enumerate(best):
        columns, bits = np.divmod(row[row != gram.NO_ENTRY], np.uint64(2**32))
        expected = np.sort(g[item][g[item] > 0])[-k:]
        np.testing.assert_array_equal(np.sort(g[item, columns]), expected)
        np.testing.assert_allclose(bits.astype("u4").view("f4"), g[item, columns], 1e-6)
        np.testing.assert_array_equal(bits & 1, support[item, columns] == 1)


def test_sampled_rows_are_uniform_and_skip_zeros():
    indptr, indices, data = triple(np.ones((3000, 10)))
    data[indices == 4] = 0
    scales = np.full(3000, 2, "f4"), np.arange(10, dtype="f4") + 1
    drawn = gram.sample_rows((indptr, indices, data), np.full(3000, 3), 7, scales)
    assert (np.diff(drawn[1].astype(int).reshape(-1, 3)) > 0).all()
    np.testing.assert_array_equal(drawn[2], 2 * (drawn[1] + 1))
    np.testing.assert_allclose(np.bincount(drawn[1]), 1000 * (np.arange(10) != 4), atol=90)


def test_the_fitted_parts_are_those_of_the_gram_matrix(model, stars):
    lists, matrix = model._model[ListModel], stars.pivot(index="user", columns="item").to_numpy()
    z = (matrix - stars.rating.mean()) / stars.rating.std(ddof=0)
    a = np.nan_to_num((0.7 + 0.3 * z).clip(0.001, 1.1))
    b = a / (a > 0).sum(1, keepdims=True) ** 0.2 / (a > 0).sum(0) ** 0.3
    g, rank = b.T @ b, np.count_nonzero(lists.eigenvalues)
    v, e, exact = lists.vectors[:, :rank], lists.eigenvalues[:rank], np.linalg.eigvalsh(g)[::-1]
    np.testing.assert_allclose(v.T @ v, np.eye(rank), atol=1e-4)
    np.testing.assert_allclose(e[:5], exact[:5], rtol=0.01)
    assert np.trace(v.T @ g @ v) > 0.93 * exact[:rank].sum()

    r = dense(lists.neighbors, len(g))
    residuals = np.where(r != 0, (g - v * e @ v.T) / e[-1], 0)
    sizes = np.sqrt((residuals**2).sum(1) / (r != 0).sum(1))[:, None]
    np.testing.assert_allclose(r, residuals * np.abs(residuals / sizes) ** 0.15, atol=1e-4)
    np.fill_diagonal(g, 0)
    assert ((r != 0).sum(1) == (g > 0).sum(1).clip(max=128)).all()


@pytest.mark.parametrize("for_everyone", [0, 0.25])
def test_lists_equal_the_documented_formula(model, stars, for_everyone, monkeypatch):
    monkeypatch.setattr(topk, "_MAX_OWN_OFFSETS", 2**12)  # several small batches
    lists = model._model[ListModel]
    s, w = lists.settings, Weights.zeros()
    w.personal[0, : Matrix.TRANSITIONS], w.rating[:], w.exponents[0] = (
        (0.9, -0.2, 0.5),
        (0.3, 0.7),
        0.25,
    )
    w.popular[0, [Audience.EVERYONE, Audience.SHORT_HISTORY]] = for_everyone, 0.8
    model = copy.copy(model)._set_model(model._model.with_part(replace(lists, weights={Task(): w})))
    matrix = stars.pivot(index="user", columns="item").to_numpy()
    z = (matrix - stars.rating.mean()) / (scale := stars.rating.std(ddof=0))
    a = np.nan_to_num(np.minimum(0.7 + 0.3 * z, 1.1) + 0.3 * np.minimum(z + 1.5, 0))
    n, likes = np.isfinite(z).sum(0), (z >= 0).sum(0)
    x, v, r = a / n**0.3, lists.vectors.astype("f8"), dense(lists.neighbors, len(n))
    projections = x @ v * (lists.relative_eigenvalues) ** s.spectrum
    assumed = (projections @ v.T + s.sparse * x @ r) * n**0.25
    personal = (0.9 * projections @ v.T - 0.2 * x @ v @ v.T + 0.5 * x @ r) * n**0.25
    energy = (projections**2 @ (v**2).T + s.sparse**2 * x**2 @ r**2) @ n**0.3
    size = np.sqrt(energy * (n @ n**0.5) / (n @ n**0.3) / len(n))
    assert np.median(np.sqrt((assumed**2).mean(1)) / size) == pytest.approx(1, abs=0.2)
    t, cold = 1 / (1 + np.abs(a).sum(1)), 1 / (1 + a.clip(0).sum(1))
    cold *= 1 + 0.7 * a.clip(max=0).sum(1) * t
    popular = (likes - likes.mean()) / likes.std()
    scores = ((1 - t) / size)[:, None] * personal + 0.8 * np.outer(cold, popular)
    scores += for_everyone * popular
    scores += (0.7 * model.user_factors_ @ model.item_factors_.T + 0.3 * model.item_bias_) / scale

    scores[np.isfinite(z)] = -np.inf
    found = model.recommend(n=7)
    np.testing.assert_allclose(found.score, -np.sort(-scores)[:, :7].ravel(), atol=1e-4)
    np.testing.assert_allclose(found.score, scores[found.user, found.item], atol=1e-4)
    assert model.recommend(11, 7).equals(found[found.user == 11].reset_index(drop=True))


def test_stripes_partitions_and_threads_change_nothing(stars, monkeypatch):
    monkeypatch.setattr(histories, "_PARTITION_ENTRIES", 1000)
    monkeypatch.setattr(histories, "_MIN_ENTRIES_PER_ITEM", 1)
    whole = BlockSVD(0, n_neighbors=200).fit(stars).recommend()
    monkeypatch.setattr(Threads, "task_memory", lambda _: 18_000)
    monkeypatch.setattr(list_matrix, "_BATCH_ITEMS", 30)
    other = BlockSVD(0, n_neighbors=200, n_blocks=4, n_jobs=1, keep_ratings=False).fit(stars[::-1])
    assert_same_lists(other.recommend(history=stars), whole)


def test_a_dislike_turns_the_list_away(model):
    items = [0, 5, 10, 15, 20, 25]
    lover, hater = (model.recommend_for(dict.fromkeys(items, r)).item for r in (5, 1))
    assert (lover % 5 == 0).all()
    assert (hater % 5 == 0).sum() <= 1


def test_without_structure_the_lists_are_as_good_as_the_most_liked():
    ratings = make_ratings(3000, 300, 12_000)  # who rates what depends on popularity alone
    model = BlockSVD(0).fit(ratings[3000:])
    scores = model.evaluate(ratings[:3000], n=10)
    assert scores["ndcg"] > 0.97 * scores["baseline_ndcg"]


def test_a_bot_costs_bounded_work_and_does_no_harm():
    pairs = clicks(1500, 2500, 20)
    bot = pd.DataFrame({"user": -1, "item": np.arange(2500)})
    everyones = pd.DataFrame({"user": np.arange(1500), "item": -1})
    lists = BlockSVD(16).fit(pd.concat([pairs, bot, everyones])).recommend(range(400))
    assert (lists.user % 5 == lists.item % 5).mean() > 0.9
    counts = np.append(np.full(10**6, 3), np.full(10**4, 10**5))
    limit = list_matrix.row_limit(counts)
    assert (np.minimum(counts, limit) ** 2).sum() <= 80 * counts.sum()
    assert list_matrix.row_limit(np.full(100, 500)) >= 500


def test_without_neighbors_a_score_is_one_inner_product(stars):
    model = BlockSVD(0, n_neighbors=0).fit(stars)
    lists = model.recommend(n=200, exclude_seen=False)
    scores = lists.pivot(index="user", columns="item").score.to_numpy()
    assert np.linalg.matrix_rank(scores, tol=1e-3) <= 50 + 2  # popularity and the item's bias
    for bad in (-1, 1.5, "many"):
        with pytest.raises(ValueError, match="n_neighbors"):
            BlockSVD(n_neighbors=bad).fit(stars)


def test_a_file_without_ratings_holds_nothing_that_rests_on_one_user(stars, tmp_path):
    secret = pd.DataFrame({"user": 0, "item": [900, 901], "rating": 5})
    ratings = pd.concat([stars, secret])
    model = BlockSVD(4).fit(ratings).mark_seen(stars[:9].assign(item=7))
    assert rests_on_one_user(model._model[ListModel].neighbors).any()
    model.save(tmp_path / "m.bsvd", keep_ratings=False)
    loaded = load(tmp_path / "m.bsvd")
    lists, seen = loaded._model[ListModel], dense(model._model.users.rated, 202) != 0
    support = seen.T.astype(int) @ seen
    assert (support[dense(lists.neighbors, 202) != 0] > 1).all()
    assert not lists.vectors[-2:].any()
    assert set(loaded._model.users.arrays) == {"counts"}
    assert loaded._model.marks is None
    assert set(loaded._model[Factors].users.arrays) == {
        "factors",
        "bias",
        "baseline_bias",
        "counts",
    }

    personal = loaded.recommend(history=ratings)
    assert (personal.user % 5 == personal.item % 5).mean() > 0.9
    with pytest.warns(InputWarning, match="history="):
        loaded.recommend(3, exclude_seen=False)


def test_forgetting_a_user_removes_the_neighbors_that_they_made(stars):
    links = [(900, 0, 5), (900, 301, 5), (1, 301, 5), (901, 300, 5), (901, 2, 5), (900, 300, 5)]
    ratings = pd.concat([stars, pd.DataFrame(links, columns=stars.columns)])
    model = BlockSVD(0).fit(ratings)
    assert dense(model._model[ListModel].neighbors, 202)[200, 201] != 0
    neighbors = dense(model.forget(900)._model[ListModel].neighbors, 202)
    seen = dense(model._model.users.rated, 202) != 0
    assert (seen.T @ seen)[neighbors != 0].all()
    assert neighbors[200, 2] != 0


def test_a_history_may_hold_more_but_not_less(stars):
    train, test = stars[500:], stars[:500]
    kept, bare = BlockSVD(0).fit(train), BlockSVD(0, keep_ratings=False).fit(train)
    assert bare.recommend(history=stars).merge(stars).empty
    expected = kept.evaluate(test, n=10)["ndcg"]
    assert bare.evaluate(test, n=10, history=stars)["ndcg"] == pytest.approx(expected)
    assert kept.evaluate(test, n=10, history=stars)["ndcg"] == pytest.approx(expected)

    short = train.drop(train.index[train.user == 7][0])
    assert len(bare.recommend(8, history=short)) == len(kept.recommend(7, history=short)) == 10
    with pytest.raises(ValueError, match="of the user 7, but the model has learnt from"):
        bare.recommend([7, 8], history=short)
    with pytest.raises(ValueError, match="of the user 7"):
        bare.evaluate(test.assign(user=7), n=10, history=short)


def test_pairs_that_train_held_out_are_not_listed_but_still_count_as_hits(bsvd, stars):
    stars.to_csv("s.csv", index=False)
    bsvd("train s.csv --test-size 0.2 --factors 4 --out m.bsvd")
    model, test = load("m.bsvd"), stars.merge(load("m.bsvd").recommend(n=200), "left")
    assert test["rank"].isna().all()
    held = model.read_ratings("s.csv").split(0.2)[1]
    assert model.evaluate(held, n=10)["ndcg"] > 0.1
    assert model.update([(3, -5, 4)]).recommend(n=200).merge(stars).empty
    assert model.update(
        clicks(seed=1).eval("user = user + 999").assign(rating=4)
    ).last_update_.refitted
    assert model.recommend(n=200).merge(stars).empty


def test_similar_items_equal_the_documented_cosine(model):
    lists, q, counts = model._model[ListModel], model.item_factors_, model._model.items.counts
    v, r = lists.vectors.astype("f8"), dense(lists.neighbors, 200)
    v *= np.sqrt(lists.relative_eigenvalues)
    lengths = np.sqrt((v**2).sum(1) + r.max(1).clip(0))
    q = q / np.linalg.norm(q, axis=1, keepdims=True).clip(1e-30)
    scores = (q @ q.T + (v @ v.T + r) / np.outer(lengths, lengths)) / 2 * counts / (counts + 20)
    np.fill_diagonal(scores, -np.inf)
    found = model.similar_items(n=4)
    np.testing.assert_allclose(found.score, -np.sort(-scores)[:, :4].ravel(), atol=1e-5)
    np.testing.assert_allclose(found.score, scores[found.item, found.neighbor], atol=1e-5)


@pytest.mark.parametrize("genre", ["Horror", "Animation", "Romance", "Sci-Fi", "Western"])
def test_lovers_and_haters_of_a_genre_get_other_films(genre, real_data, movielens):
    movies = pd.read_csv(real_data / "ml-latest-small-movies.csv.gz", index_col="movieId")
    counts = pd.Series(movielens._model.items.counts, movielens.item_ids_)
    films = counts[movies.genres[counts.index].str.contains(genre)].nlargest(10).index
    lover, hater = (set(movielens.recommend_for(dict.fromkeys(films, r)).item) for r in (5, 1))
    assert len(lover & hater) <= 3


@pytest.fixture(scope="module")
def movielens(real_split):
    return BlockSVD().fit(real_split("ml-latest-small")[0])


def test_a_large_catalogue_is_factorized_once_on_a_thinner_sample(monkeypatch):
    pairs, factorize, omitted = clicks(12_000, 400, 10), list_fit._with_matrices, []

    def spy(*args):
        omitted.append(args[2:])
        return factorize(*args)

    monkeypatch.setattr(list_fit, "_with_matrices", spy)
    BlockSVD(16).fit(pairs)
    assert len(omitted) == 2
    monkeypatch.setattr(validation, "_COSTLY_NEIGHBORS", 0)
    lists = BlockSVD(16).fit(pairs).recommend()
    assert len(omitted) == 3
    assert 0 < len(omitted[2][0].indices) <= 0.015 * len(pairs.drop_duplicates())
    assert (lists.user % 5 == lists.item % 5).mean() > 0.9


def test_overlapping_fits_give_blas_its_threads_back():
    def limits():
        return {each["num_threads"] for each in threadpool_info() if "numpy" in each["filepath"]}

    with threadpool_limits(2, "blas"):
        first, second = single_threaded_blas(), single_threaded_blas()
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            assert limits() == {1}
        assert limits() == {2}
