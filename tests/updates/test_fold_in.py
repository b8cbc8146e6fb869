"""`fold_in` and `update`, and the lists of ratings that they work on."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_bits, assert_same_lists, for_method, small_ratings
from hypothesis import given
from scipy.linalg import block_diag

from bsvd_dask import BlockSVD, load
from bsvd_dask.data import batches
from bsvd_dask.data.csr import CSR
from bsvd_dask.factors.methods.registry import SOLVERS
from bsvd_dask.factors.part import Factors


def kept(model):
    lists = model._model.users.rated
    pairs = zip(model.user_ids_[lists.rows], model.item_ids_[lists.indices], strict=True)
    assert (np.diff(lists.rows.astype("i8") << 32 | lists.indices) > 0).all()
    return dict(zip(pairs, lists.data, strict=True))


def as_dict(*frames):
    return {(u, i): r for f in frames for u, i, r in zip(f.user, f.item, f.rating, strict=True)}


@given(small_ratings(), small_ratings())
def test_the_kept_ratings_are_the_latest_of_each_pair(old, new):
    model = BlockSVD(2, n_epochs=1).fit(old)
    assert kept(model) == as_dict(old)
    assert kept(model.update(new)) == as_dict(old, new)
    assert np.isfinite(model.recommend().score).all()
    lists = model._model.users.rated
    turned = CSR.from_coo(model._model.shape[::-1], (lists.indices, lists.rows, lists.data))
    assert lists.transposed(len(turned)).indices.tolist() == turned.indices.tolist()


def test_a_folded_user_is_the_ridge_solution(fitted, train):
    own, model = train[train.user == 3].assign(user=-1), copy.copy(fitted)
    items, scale = pd.Index(model.item_ids_).get_indexer(own.item), model._model[Factors].scale
    features = np.c_[model.item_factors_[items] / scale**0.5, np.ones(len(own))]
    targets = (own.rating - model.global_mean_ - model.item_bias_[items]) / scale
    prior = model._model[Factors].factor_prior
    on_factors = prior.basis.T * (1.5 * prior.penalties[0]) @ prior.basis
    penalty = block_diag(on_factors, model._model[Factors].penalties[0].bias_per_row)
    solution = np.linalg.solve(features.T @ features + penalty, features.T @ targets)
    model.fold_in(own)
    found = np.r_[model.user_factors_[0] / scale**0.5, model.user_bias_[0] / scale]
    np.testing.assert_allclose(found, solution, atol=2e-4)


def test_fold_in_changes_no_row_and_counts_what_it_cannot_use(fitted):
    model, item = copy.copy(fitted), fitted.item_ids_[0]
    rows = [(1, item, 1), ("a", item, 5), ("a", "x", 4), (2, "y", 2), ("b", "y", 3), ("c", "z", 1)]
    with pytest.warns(match="ids now are"), pytest.warns(match="could not use 2 of 6"):
        assert model.fold_in(rows) is model
    assert model.unused_ratings_ == 2
    for side, added in (("user", ["a", "b"]), ("item", ["x", "y"])):
        old, ids = getattr(fitted, f"{side}_ids_").astype(str), getattr(model, f"{side}_ids_")
        assert ids.tolist() == sorted([*old, *added])  # text ids are in another order
        for name in (f"{side}_factors_", f"{side}_bias_"):
            places = pd.Index(ids).get_indexer(old)
            np.testing.assert_array_equal(getattr(model, name)[places], getattr(fitted, name))
    added = {(str(u), str(i)): r for u, i, r in rows[1:5]}
    assert kept(model) == {(str(u), str(i)): r for (u, i), r in kept(fitted).items()} | added


@pytest.mark.parametrize("method", SOLVERS)
@pytest.mark.parametrize("call", ["fold_in", "update"])
@pytest.mark.usefixtures("no_refit_for_size")
def test_every_method_learns_new_users_and_items(method, call, train, held_out, tmp_path):
    train, held_out = for_method(method, train), for_method(method, held_out)

    def is_new(ratings):
        return (ratings.user % 8 == 0) ^ (ratings.item % 8 == 0)

    model = BlockSVD(method=method, n_epochs=20).fit(
        train[(train.user % 8 > 0) & (train.item % 8 > 0)]
    )
    model.save(tmp_path / "m")
    test, before = held_out[is_new(held_out)], model.score(held_out[is_new(held_out)])
    getattr(model, call)(train[is_new(train)])
    assert model.score(test) > before + 0.02
    assert model.evaluate(test)["baseline_rmse"] < -before
    assert model.recommend().merge(train[is_new(train)]).empty
    assert_same_bits(getattr(load(tmp_path / "m"), call)(train[is_new(train)]), model)


@pytest.mark.parametrize("call", ["fold_in", "update"])
def test_the_lists_stay_current(call):
    rows = [(u, i, 4) for u in range(200) for i in range(40) if i % 4 == u % 4 and (u + i) % 7]
    model = BlockSVD(0).fit(rows)  # the factors of equal ratings would only add noise
    new = [(u, 41, 4) for u in range(1, 100, 4)] + [(900, i, 4) for i in (2, 6, 10)]
    getattr(model, call)(new)
    assert (model.recommend(900, 5).item % 4 == 2).all()
    assert 41 in model.recommend(101, 3).item.tolist()
    assert (model.similar_items(41, 5).neighbor % 4 == 1).all()


def test_a_changed_rating_moves_its_prediction_and_a_stray_does_no_harm(fitted, train, held_out):
    liked = train[(train.user == 3) & (train.rating >= 4)]
    model = copy.copy(fitted).update(liked.assign(rating=1))
    assert model.predict(liked).mean() < fitted.predict(liked).mean() - 0.5
    untouched = fitted.user_ids_ != 3
    np.testing.assert_array_equal(model.user_factors_[untouched], fitted.user_factors_[untouched])
    model = copy.copy(fitted).update(liked[:1].assign(rating=1e20))
    assert model.score(held_out) == pytest.approx(fitted.score(held_out), abs=0.002)
    assert model.predict(liked).max() <= 5


@pytest.mark.parametrize("n_new", [200, 2000])
@pytest.mark.parametrize("method", ["biased", "temporal"])
def test_history_on_a_cluster_gives_the_same_update(
    method, n_new, train, two_workers, tmp_path, monkeypatch
):
    train = for_method(method, train)
    old, new = train[n_new:], train[:n_new]
    expected = BlockSVD(method=method, n_epochs=3).fit(old).update(new)
    assert expected.last_update_.refitted == (n_new == 2000)
    old.to_parquet(tmp_path / "old.parquet")
    monkeypatch.setattr(batches, "_ENTRIES", 2**13)
    model = BlockSVD(method=method, n_epochs=3, keep_ratings=False).fit(old)
    with pytest.raises(ValueError, match="history="):
        model.update(new)
    with pytest.raises(ValueError, match="Pass all ratings so far"):
        model.update(new, history=old[:9000])
    with two_workers.as_current():
        model.update(new[::-1], history=tmp_path)
    assert_same_bits(model, expected)
    np.testing.assert_array_equal(model.predict(new), expected.predict(new))
    assert_same_lists(model.recommend(history=train), expected.recommend())


def test_ratings_that_are_sent_again_change_nothing(fitted, train, held_out):
    expected = copy.copy(fitted).update(held_out)
    everything = pd.concat([train, held_out])
    assert_same_bits(copy.copy(fitted).update(train), fitted)
    assert_same_bits(copy.copy(fitted).update(everything).update(everything), expected)

    without_ratings = BlockSVD(keep_ratings=False).fit(train)
    assert_same_bits(copy.copy(without_ratings).update(everything, history=train), expected)
    assert_same_bits(copy.copy(without_ratings).update(held_out, history=everything), expected)
    assert_same_bits(copy.copy(without_ratings).update(everything, history=everything), expected)
    with pytest.warns(match="history has 1 users or items"):
        without_ratings.update(held_out, history=pd.concat([train, train[:1].assign(user=-1)]))


def test_neither_an_older_rating_nor_history_replaces_a_later_one(train):
    timed = for_method("temporal", train)
    model, first = BlockSVD(2, method="temporal", n_epochs=1).fit(timed), timed[:1]
    assert kept(model.update(first.assign(rating=0, timestamp=10**9 - 1))) == as_dict(timed)
    model.update(later := first.assign(rating=0, timestamp=2 * 10**9))
    assert kept(model.update(timed[1:2].assign(rating=0), history=timed)) == as_dict(
        timed, later, timed[1:2].assign(rating=0)
    )


@pytest.mark.parametrize("call", ["fold_in", "update"])
def test_a_known_id_in_another_spelling_beside_a_text_id(fitted, call):
    with pytest.warns(match="all user ids now are"):
        model = getattr(copy.copy(fitted), call)([("5", -1, 1), ("5.0", -1, 2), ("guest", 1, 3)])
    added = {pair: r for pair, r in kept(model).items() if pair[1] < 0 or pair[0] == "guest"}
    assert added == {("5", -1): 2, ("guest", 1): 3}


@pytest.mark.parametrize("kind", ["long-tailed", "timed"])
def test_other_ratings_fold_in_about_as_well_as_they_train(ratings, kind):
    method = "temporal" if kind == "timed" else "biased"
    sizes = np.exp(np.random.default_rng(0).normal(0, 1.2, 600))[ratings.user]
    ratings = (
        for_method(method, ratings)
        if kind == "timed"
        else ratings.assign(rating=ratings.rating * sizes)
    )
    train, test = ratings[4000:], ratings[:4000].query("user % 5 == 0")
    model = (
        BlockSVD(method=method)
        .fit(train.query("user % 5 > 0"))
        .fold_in(train.query("user % 5 == 0"))
    )
    assert model.score(test) > 1.04 * BlockSVD(method=method).fit(train).score(test)


def test_a_failed_call_leaves_the_model_as_it_was(fitted, held_out, monkeypatch):
    model, before = copy.deepcopy(fitted), fitted.recommend()
    monkeypatch.setattr("bsvd_dask.item_item.update.fold_into_lists", None)
    monkeypatch.setattr("bsvd_dask.item_item.update.update_lists", None)
    monkeypatch.setattr("bsvd_dask.training.setup.fit_lists", None)
    for call in (model.fold_in, model.update):
        with pytest.raises(TypeError):
            call(held_out.assign(user=held_out.user + 1000))
        with pytest.raises(ValueError, match="not a finite number"):
            call([(1, 2, "five")])
    assert_same_bits(model, fitted)
    assert model.recommend().equals(before)


def test_threads_read_while_others_add_and_no_rating_is_lost(fitted):
    model, items = pickle.loads(pickle.dumps(fitted)), fitted.item_ids_[:3]

    def work(n):
        if n % 2:
            (model.update if n % 4 == 1 else model.fold_in)([(-n, item, 5) for item in items])
        return model.recommend([1, 2]).known.all() and np.isfinite(model.predict([(1, items[0])]))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(40)))
    assert len(model.user_ids_) == len(fitted.user_ids_) + 20


@pytest.mark.parametrize("method", ["biased", "compound"])
@pytest.mark.usefixtures("no_refit_for_size")
def test_on_movielens_both_come_near_a_new_fit(real_split, method):
    train, test = real_split("ml-1m")
    rng, full = np.random.default_rng(0), BlockSVD(method=method).fit(train)
    late = rng.permutation(train.user.unique())[:604]
    is_late, parts = (
        train.user.isin(late),
        [test[test.user.isin(late)], test[~test.user.isin(late)]],
    )
    model = BlockSVD(method=method).fit(train[~is_late]).fold_in(train[is_late])
    assert model.score(parts[0]) > full.score(parts[0]) - 0.005

    # A fifth of the ratings comes in ten days: all those of the late users, and some of others'.
    lots = np.where(is_late, rng.uniform(0, 1 / 9, len(train)), rng.random(len(train)))
    days = np.argsort(np.argsort(lots)) * 50 // len(train)
    model = BlockSVD(method=method).fit(train[days >= 10])
    for day in range(10):
        model.update(train[days == day])
    for part in parts:
        assert model.score(part) > full.score(part) - 0.005
