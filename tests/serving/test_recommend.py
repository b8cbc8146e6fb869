"""Lists of items and of neighbours, against brute force."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_lists, for_method, small_ratings
from hypothesis import given
from hypothesis import strategies as st

from bsvd_dask import BlockSVD, read_ratings, to_blocks, write_report
from bsvd_dask.data import batches
from bsvd_dask.data.csr import CSR
from bsvd_dask.datasets import make_ratings
from bsvd_dask.engine import runner
from bsvd_dask.factors.methods.registry import SOLVERS
from bsvd_dask.factors.part import Factors
from bsvd_dask.scores.index import TopKIndex

COLUMNS = ["user", "item", "rank", "score", "predicted_rating", "known"]


def best(scores, n):
    """Each row's best columns that are not -inf, the lower of two equals first."""
    order = np.argsort(-scores, axis=1, kind="stable")[:, :n]
    rows, ranks = np.nonzero(np.take_along_axis(scores, order, 1) > -np.inf)
    return rows, order[rows, ranks]


def ratings_matrix(model):
    p, q = model.user_factors_.astype("f8"), model.item_factors_.astype("f8")
    return p @ q.T + model.item_bias_ + model.user_bias_.astype("f8")[:, None] + model.global_mean_


def hide_seen(scores, model, ratings):
    users = pd.Index(model.user_ids_).get_indexer(ratings.user)
    scores[users, pd.Index(model.item_ids_).get_indexer(ratings.item)] = -np.inf
    return scores


def assert_lists(found, scores, model, n, rtol=1e-9):
    users, items = best(scores, n)
    assert found.user.tolist() == model.user_ids_[users].tolist()
    assert found.item.tolist() == model.item_ids_[items].tolist()
    np.testing.assert_allclose(found.score, scores[users, items], rtol=rtol, atol=rtol)


@given(
    st.integers(1, 70), st.integers(1, 150), st.integers(0, 20), st.integers(1, 160), st.booleans()
)
def test_the_search_is_exact_and_breaks_ties_by_row(n_queries, size, k, n, bounded):
    rng = np.random.default_rng(size)
    queries, vectors = (rng.integers(-2, 3, (m, k)).astype("f4") for m in (n_queries, size))
    offsets = rng.choice([0, 1, 2.5, -np.inf], size).astype("f4")
    seen, products = rng.random((n_queries, size)) < 0.3, queries.astype("f8") @ vectors.T
    if bounded:
        products = products.clip(0, 4) + (products - products.clip(0, 4)) * 2.0**-30
    pairs = [column.astype("u4") for column in np.nonzero(seen)]
    lists = CSR.from_coo(seen.shape, (*pairs, np.zeros(seen.sum(), "f4")))
    index = TopKIndex.build(
        np.split(vectors, [k // 2], 1), offsets, [1, 1], 4.0 if bounded else np.inf
    )
    rows = index.search(np.split(queries, [k // 2], 1), lists, n)[1]
    assert (
        rows[rows >= 0].tolist() == best(np.where(seen, -np.inf, products + offsets), n)[1].tolist()
    )


@given(small_ratings(), st.sampled_from([0, 1, 20]), st.integers(1, 80))
def test_lists_by_rating_equal_brute_force(ratings, k, n):
    model = BlockSVD(k, n_epochs=2).fit(ratings)
    scores = hide_seen(ratings_matrix(model), model, ratings)
    assert_lists(model.recommend(n=n, by="rating"), scores, model, n)
    assert len(model.recommend(n=n)) == len(best(scores, n)[0])


@pytest.mark.parametrize("method", SOLVERS)
def test_every_method_recommends(method, train):
    train = for_method(method, train)
    model = BlockSVD(method=method, n_epochs=3).fit(train)
    lists = model.recommend(by="rating")
    assert list(lists) == COLUMNS
    assert lists.merge(train).empty  # also of what a method holds out by itself
    np.testing.assert_allclose(lists.predicted_rating, model.predict(lists[["user", "item"]]))
    np.testing.assert_allclose(
        lists.score.clip(*model._model[Factors].bounds), lists.predicted_rating, 1e-5
    )
    assert (lists.groupby("user").score.diff().dropna() <= 0).all()
    assert model.recommend().equals(lists) == (not SOLVERS[method].defaults.ranking)
    assert len(model.recommend_for({model.item_ids_[0]: 5})) == 10
    assert model.set_params(ranking=True).fit(train).recommend(by="blend").known.all()


def test_batches_threads_grids_and_clusters_change_nothing(fitted, train, client, monkeypatch):
    monkeypatch.setattr(runner, "_SCORES_WORTH_A_CLUSTER", 1)
    whole, near = fitted.recommend(), fitted.similar_users()
    assert fitted.recommend(7).equals(whole[whole.user == 7].reset_index(drop=True))
    monkeypatch.setattr(batches, "_ENTRIES", 2**12)
    assert fitted.recommend().equals(whole)
    assert fitted.similar_users().equals(near)
    assert_same_lists(BlockSVD().fit(to_blocks(train[::-1], 4)).recommend(), whole)


def test_filters_combine_and_never_pad(fitted, train):
    counts = train.item.value_counts()[fitted.item_ids_].to_numpy()
    only, excluded = fitted.item_ids_[::15], fitted.item_ids_[::2]
    allowed = np.isin(fitted.item_ids_, np.setdiff1d(only, excluded)) & (counts >= 20)
    scores = hide_seen(np.where(allowed, ratings_matrix(fitted), -np.inf), fitted, train)
    filters = {
        "items": [*map(str, only), "none"],
        "exclude_items": set(excluded),
        "min_ratings": 20,
    }
    assert 0 < allowed.sum() < 10
    assert_lists(fitted.recommend(by="rating", **filters), scores, fitted, 10)
    assert set(fitted.recommend_for({}, **filters).item) == set(fitted.item_ids_[allowed])
    empty = fitted.recommend([])
    assert (list(empty), len(empty)) == (COLUMNS, 0)


@pytest.mark.parametrize("ranking", [True, False])
def test_an_unknown_user_gets_popular_items_and_is_marked(train, ranking):
    model = BlockSVD(ranking=ranking).fit(train)
    lists = model.recommend(["new", "3", 3, 10**6, "new"], 5)
    assert lists.user.tolist()[::5] == ["new", 3, 10**6]
    assert lists.known.tolist()[::5] == [False, True, False]
    counted = train[train.rating >= train.rating.mean()] if ranking else train
    assert set(lists.item[:5]) <= set(counted.item.value_counts().index[:15])
    assert lists.item[:5].tolist() == model.recommend_for(n=5).item.tolist()
    assert model.recommend([10**6, 3], 1).user.tolist() == [10**6, 3]


@pytest.mark.parametrize("relabel", ["{:03}".format, str, lambda n: 10**30 + n])
def test_ids_come_back_as_they_went_in(train, fitted, relabel):
    model = BlockSVD(2, n_epochs=1).fit(train.assign(user=[relabel(int(u)) for u in train.user]))
    users = [relabel(n) for n in (100, 7, 20)]
    assert model.recommend(users, 1).user.tolist() == users
    assert model.recommend(np.array(users, object), 1).known.all()
    assert model.similar_users(users[0]).neighbor.isin(model.user_ids_).all()


def test_history_stands_in_for_kept_ratings_and_adds_to_them(fitted, train, tmp_path, client):
    without_ratings, expected = (
        BlockSVD(keep_ratings=False).fit(train),
        fitted.recommend(by="rating"),
    )
    with pytest.raises(ValueError, match=r"history=.*exclude_seen=False"):
        without_ratings.recommend()
    (tmp_path / "past").mkdir()
    train.to_parquet(tmp_path / "past" / "a.parquet")
    for history in (train, tmp_path / "past"):
        assert without_ratings.recommend(history=history, by="rating").equals(expected)
    firsts = fitted.recommend([1, "new"], 2)
    today = firsts[firsts["rank"] == 1][["user", "item"]].assign(rating=1)
    assert (
        fitted.recommend([1, "new"], 1, history=today).item.tolist() == firsts.item[1::2].tolist()
    )


@pytest.mark.parametrize("name", ["lists.csv", "lists.parquet", "lists.xlsx", "folder"])
def test_lists_stream_to_files(fitted, tmp_path, client, monkeypatch, name):
    monkeypatch.setattr(batches, "_ENTRIES", 2**13)
    monkeypatch.setattr(runner, "_SCORES_WORTH_A_CLUSTER", 1)
    fitted.recommend(n=5, out=tmp_path / name)
    assert fitted.recommend(n=2, out=tmp_path / name) is None  # a nightly job replaces its output
    read = {"lists.csv": pd.read_csv, "lists.xlsx": pd.read_excel}.get(name, pd.read_parquet)
    pd.testing.assert_frame_equal(read(tmp_path / name), fitted.recommend(n=2))
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_folder_with_other_files_is_left_alone(fitted, tmp_path, client, monkeypatch):
    (tmp_path / "part.0.parquet").write_text("the user's own")
    with pytest.raises(ValueError, match="something other than recommendations"):
        fitted.recommend(out=tmp_path)
    assert len(list(tmp_path.iterdir())) == 1
    monkeypatch.setattr(runner, "_SCORES_WORTH_A_CLUSTER", 1)
    with pytest.raises(ValueError, match="Not every worker can see"):
        fitted.recommend(out="memory://only-here/lists")


def test_no_result_is_written_over_the_ratings(fitted, train, tmp_path):
    train.to_csv(path := tmp_path / "past.csv", index=False)
    for history in (path, read_ratings(tmp_path)):
        with pytest.raises(ValueError, match="is an input"):
            fitted.recommend(history=history, out=path)
    with pytest.raises(ValueError, match="must end in"):
        write_report(fitted, path)
    assert len(pd.read_csv(path)) == len(train)


def test_a_folder_keeps_its_old_lists_if_the_new_cannot_move_in(fitted, tmp_path, monkeypatch):
    fitted.recommend(n=1, out=tmp_path / "lists")
    (tmp_path / "lists" / "_SUCCESS").touch()

    def exchange(*_):
        raise OSError("no room")

    monkeypatch.setattr("bsvd_dask.io.write.parquet_folder._exchange", exchange)
    with pytest.raises(OSError, match="no room"):
        fitted.recommend(out=tmp_path / "lists")
    assert pd.read_parquet(tmp_path / "lists").equals(fitted.recommend(n=1))


def test_memory_is_bounded_by_a_batch():
    model = BlockSVD(4, n_epochs=1).fit(make_ratings(20_000, 20_000, 200_000))
    tracemalloc.start()
    assert len(model.recommend()) == 200_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < np.prod(model._model.shape) * 4 / 15


def test_a_visitor_is_a_user_folded_in_and_changes_nothing(train):
    model, own = BlockSVD().fit(train[train.user != 5]), train[train.user == 5]
    before, ratings = model.recommend(), dict(zip(own.item, own.rating, strict=True))
    with ThreadPoolExecutor(4) as pool:
        lists = list(pool.map(model.recommend_for, [ratings | {"unknown": 1}] * 8))
    assert all(each.equals(lists[0]) for each in lists)
    assert list(lists[0]) == COLUMNS
    assert model.recommend().equals(before)
    pd.testing.assert_frame_equal(lists[0].iloc[:, 1:], model.fold_in(own).recommend(5).iloc[:, 1:])


@pytest.mark.parametrize("side", ["user", "item"])
def test_neighbours_equal_brute_force(fitted, train, side):
    ids, factors = getattr(fitted, f"{side}_ids_"), getattr(fitted, f"{side}_factors_")
    unit, counts = factors / np.linalg.norm(factors, axis=1)[:, None], train[side].value_counts()
    scores = unit.astype("f8") @ unit.T * (counts / (counts + 20))[ids].to_numpy()
    np.fill_diagonal(scores, -np.inf)
    scores[:, (counts[ids] < 30) | (ids % 2 == 1)] = -np.inf
    filters = {"min_ratings": 30, f"exclude_{side}s": ids[ids % 2 == 1], "among": ids}
    found = getattr(fitted, f"similar_{side}s")(ids, 3, by="rating", **filters)
    rows, columns = best(scores, 3)
    assert list(found) == [side, "neighbor", "rank", "score"]
    assert found.neighbor.tolist() == ids[columns].tolist()
    np.testing.assert_allclose(found.score, scores[rows, columns], atol=1e-6)


def test_items_that_are_picked_together_are_neighbours():
    rows = [
        (u, i, 3 + u % 3) for u in range(200) for i in range(40) if i % 4 == u % 4 and (u + i) % 7
    ]
    model = BlockSVD().fit(rows)
    near, lists = model.similar_items(n=5), model.recommend(n=1)
    assert (near.item % 4 == near.neighbor % 4).all()
    assert (lists.item % 4 == lists.user % 4).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.recommend(n=0), "n must be"),
        (lambda m: m.recommend(by="popular"), "by must be"),
        (lambda m: m.recommend([1, None]), r"users\[1\]"),
        (lambda m: m.recommend(pd.DataFrame({"user": [1]})), "not a table"),
        (lambda m: m.recommend([(1, 2)]), "flat list"),
        (lambda m: m.recommend([True, False]), "flat list"),
        (lambda m: m.recommend(at=5), "temporal"),
        (lambda m: m.recommend(out="lists.txt"), "must end in"),
        (lambda m: m.recommend_for([1, 2]), "item: rating"),
        (lambda m: m.recommend_for({1: "good"}), "not a finite number"),
        (lambda m: m.similar_items("none"), "has not seen the item 'none'"),
        (lambda m: BlockSVD(ranking=False).fit([(1, 1, 1)]).recommend(by="blend"), "ranking=True"),
        (lambda m: BlockSVD(method="avgb").fit([(1, 1, 1)]).similar_items(1), "no factors"),
        (lambda m: BlockSVD().recommend(), "not fitted"),
    ],
)
def test_mistakes_are_explained(fitted, call, message):
    with pytest.raises(ValueError, match=message):
        call(fitted)
