"""`update` and `forget` against a fit from scratch on the same final ratings."""

import copy
import json
import logging
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import FORMATS, assert_same_bits, for_method, triples

from bsvd_dask import BlockSVD, load
from bsvd_dask.datasets import make_ratings
from bsvd_dask.factors.part import Factors

PAIR = ["user", "item"]


def latest(*frames):
    return pd.concat(frames).drop_duplicates(PAIR, keep="last")


def kept(model):
    rated = model._model.users.rated
    users, items = model.user_ids_[rated.rows], model.item_ids_[rated.indices]
    return triples(pd.DataFrame({"user": users, "item": items, "rating": rated.data}))


def rmse(model, ratings):
    return -model.score(ratings)


@pytest.mark.parametrize(("seed", "refits"), [(0, True), (1, True), (2, False), (3, False)])
def test_any_sequence_of_changes_ends_like_a_refit(
    seed, refits, train, held_out, request, tmp_path
):
    if not refits:
        request.getfixturevalue("no_refit_for_size")
    rng, is_late = (
        np.random.default_rng(seed),
        (train.user % 15 == seed) | (train.item % 40 == seed),
    )
    now, waiting = train[~is_late][500:], pd.concat([train[is_late], train[~is_late][:500]])
    model = BlockSVD().fit(now)
    for step in rng.choice(["new", "new", "changed", "repeated", "forget", "fold", "save"], 20):
        size = int(rng.integers(1, 150))
        if step == "new":
            batch, waiting = waiting[:size], waiting[size:]
        elif step in ("changed", "repeated"):
            batch = now.sample(size, random_state=rng)
            if step == "changed":
                batch = batch.assign(rating=(batch.rating + rng.choice([-1, 1], size)).clip(1, 5))
        elif step == "fold":
            user = -int(rng.integers(1, 10**9))
            batch = now[now.user == rng.choice(now.user)].assign(user=user)
        elif step == "forget":
            users, items = rng.choice(now.user.unique(), 2), rng.choice(now.item.unique(), size % 2)
            now = now[~now.user.isin(users) & ~now.item.isin(items)]
            model.forget(users, items)
            continue
        else:
            model.save(tmp_path / "m")
            model = load(tmp_path / "m")
            continue
        (model.fold_in if step == "fold" else model.update)(batch)
        now = latest(now, batch)

    refit = BlockSVD().fit(now)
    assert kept(model) == kept(refit) == triples(now)
    assert model.user_ids_.tolist() == refit.user_ids_.tolist()
    assert model.item_ids_.tolist() == refit.item_ids_.tolist()
    ours, theirs = model.evaluate(held_out, n=10), refit.evaluate(held_out, n=10)
    assert ours["rmse"] < theirs["rmse"] + 0.003
    assert ours["baseline_rmse"] < theirs["baseline_rmse"] + 0.003
    assert ours["ndcg"] > 0.98 * theirs["ndcg"]
    assert model.recommend().merge(now, on=PAIR).empty


def test_a_solved_row_is_the_variational_solution(fitted, train):
    """The item is solved after the user, so the model's final users are those that it saw."""
    new = train[train.item == train.item.value_counts().index[100]]
    model = copy.copy(fitted).update(new[:1].assign(rating=0.5))
    own, inner = latest(new, new[:1].assign(rating=0.5)), model._model[Factors]
    prior, scale = inner.factor_prior, inner.scale
    users = pd.Index(model.user_ids_).get_indexer(own.user)
    features = np.c_[model.user_factors_[users] / scale**0.5, np.ones(len(own))]
    targets = (own.rating - model.global_mean_ - model.user_bias_[users]) / scale
    variances = prior.posterior_variances(0, inner.users.counts[users]).sum(axis=0)
    penalty = np.zeros((65, 65))
    penalty[:64, :64] = prior.basis.T * (prior.penalties[1] + variances) @ prior.basis
    penalty[64, 64] = inner.penalties[1].bias_per_row
    solution = np.linalg.solve(features.T @ features + penalty, features.T @ targets)
    row = pd.Index(model.item_ids_).get_loc(own.item.iloc[0])
    found = np.r_[model.item_factors_[row] / scale**0.5, model.item_bias_[row] / scale]
    np.testing.assert_allclose(found, solution, atol=2e-3)


def test_a_change_that_is_taken_back_leaves_little_trace(fitted, train):
    own = train[train.user == 3][:8]
    direct = copy.copy(fitted).update(own.assign(rating=3.5))
    detour = copy.copy(fitted).update(own.assign(rating=1)).update(own.assign(rating=3.5))
    np.testing.assert_allclose(detour.predict(own), direct.predict(own), atol=0.03)


@pytest.mark.usefixtures("no_refit_for_size")
def test_ratings_sent_again_with_a_slight_change_cause_no_drift(real_split):
    train, test = real_split("ml-100k")
    model = BlockSVD(ranking=False).fit(train)
    before = model.evaluate(test)
    for day in range(30):
        again = train.sample(frac=0.1, random_state=day)
        model.update(again.assign(rating=again.rating + np.where(again.rating < 3, 0.01, -0.01)))
        assert not model.last_update_.refitted
    after = model.evaluate(test)
    assert after["rmse"] < before["rmse"] + 0.001
    assert after["baseline_rmse"] < before["baseline_rmse"] + 0.001


@pytest.mark.parametrize("method", ["biased", "temporal", "svd"])
def test_a_refit_is_the_ordinary_fit_with_the_fitted_parameters(method, train, tmp_path, caplog):
    train, rates = for_method(method, train), {"user_factors": 0.02}
    parameters = {"method": method, "n_epochs": 3, "learning_rate": rates, "random_state": 5}
    expected = BlockSVD(4, **parameters).fit(train)
    model = BlockSVD(4, **parameters).fit(train[400:])
    model.set_params(n_factors=9, method="pmf", random_state=1)
    rates["user_factors"] = 0.05
    assert not model.update(train[:200]).last_update_.refitted
    model.save(tmp_path / "m")
    for each in (model, load(tmp_path / "m")):
        with caplog.at_level(logging.INFO, "bsvd_dask"):
            each.update(train[200:400])
        assert_same_bits(each, expected)
        assert each.last_update_.refitted
        assert each.last_update_.refit_reason in caplog.text
        assert not each.update(train[:1].assign(item=-1)).last_update_.refitted


@pytest.mark.usefixtures("no_refit_for_size")
@pytest.mark.parametrize("days", [1, 8])
def test_a_new_catalogue_is_refitted(days, fitted, train):
    other = make_ratings(20, 15, 200, random_state=1)
    other = other.assign(user=other.user + 10_000, item=other.item + 10_000)
    model, reasons = copy.copy(fitted), []
    for rows in np.array_split(np.arange(len(other)), days):
        reasons.append(model.update(other.iloc[rows]).last_update_.refit_reason)
    assert any("new catalogue" in reason for reason in filter(None, reasons))
    refit, users = BlockSVD().fit(pd.concat([train, other])), other.user.unique()
    ours, theirs = ((each.recommend(users, 3).item >= 10_000).sum() for each in (model, refit))
    assert ours >= 0.9 * theirs > 0
    if days == 1:
        assert_same_bits(model, refit)


@pytest.mark.usefixtures("no_refit_for_size")
def test_a_small_catalogue_is_refitted_when_it_grows_and_even_growth_is_not(train):
    other = make_ratings(40, 30, 600, random_state=1)
    other = other.assign(user=other.user + 10_000, item=other.item + 10_000)
    model = BlockSVD(4, n_epochs=2).fit(pd.concat([train[1500:], other[100:]]))
    assert not copy.copy(model).update(train[:1500]).last_update_.refitted
    assert "new catalogue" in model.update(other[:100]).last_update_.refit_reason


def test_a_wider_scale_is_refitted(fitted, train):
    wide = train[train.user.isin([3, 4, 5])][:100]
    wide = wide.assign(user=-wide.user, rating=wide.rating * 20)
    model = copy.copy(fitted).update(wide)
    assert "outside the fitted range" in model.last_update_.refit_reason
    assert_same_bits(model, BlockSVD().fit(pd.concat([train, wide])))
    assert model.predict(wide).max() > 5


def test_changes_are_learnt_when_the_history_folder_already_holds_them(bsvd, fitted, train):
    today = train[(train.user == 3) & (train.rating >= 4)].assign(rating=1)
    Path("days").mkdir()
    train.to_csv("days/1.csv", index=False)
    today.to_csv("days/2.csv", index=False)
    fitted.save("lean", keep_ratings=False)
    results = json.loads(bsvd("update lean days/2.csv --history days --out lean --json").out)
    assert (results["refitted"], results["refit_reason"]) == (False, None)
    assert_same_bits(load("lean"), copy.copy(fitted).update(today))
    assert load("lean").predict(today).mean() < fitted.predict(today).mean() - 0.5


def test_the_command_reports_a_refit(bsvd, held_out):
    held_out.to_csv("new.csv", index=False)
    assert "changes since the last fit" in bsvd("update m.bsvd new.csv --out new").out


@pytest.mark.parametrize("flags", ["", "--fold-in"])
@pytest.mark.parametrize("name", ["nothing.csv", "header.csv", "folder", "headers"])
def test_a_day_without_ratings_leaves_the_model(name, flags, bsvd, fitted):
    Path("folder").mkdir()
    Path("headers").mkdir()
    Path("nothing.csv").touch()
    for path in ("header.csv", "headers/1.csv"):
        Path(path).write_text("user,item,rating\n")
    printed = bsvd(f"update m.bsvd {name} --out new --json {flags}")
    assert "has no ratings" in printed.err
    assert json.loads(printed.out)["n_ratings"] == 0
    assert_same_bits(load("new"), fitted)
    for source in (name, []):
        assert_same_bits(copy.copy(fitted).fold_in(source).update(source), fitted)


def test_a_missing_file_is_not_an_empty_day(bsvd):
    assert "mistyped.csv" in bsvd("update m.bsvd mistyped.csv --out new", 2).err


def test_fold_in_follows_the_penalties_of_the_latest_fit(train):
    visitor = train[train.user == 3].assign(user=-1)
    model = BlockSVD(regularization=0.005).fit(train)
    model.recommend_for(dict(zip(visitor.item, visitor.rating, strict=True)))
    model.set_params(regularization=0.05).fit(train).fold_in(visitor)
    assert_same_bits(model, BlockSVD(regularization=0.05).fit(train).fold_in(visitor))


def test_folding_in_users_shares_the_earlier_ratings(fitted, train):
    first, second = (train[train.user == n].assign(user=-n) for n in (3, 4))
    model = copy.copy(fitted).fold_in(first).fold_in(second)
    assert model.recommend([-3, -4], 50).merge(pd.concat([first, second]), on=PAIR).empty
    earlier = model._model.users.rated._parts[0]
    assert np.shares_memory(earlier.data, fitted._model.users.rated.data)
    for each in (pickle.loads(pickle.dumps(model)), model):
        assert kept(each) == triples(pd.concat([train, first, second]))


def test_new_text_ids_join_in_order(train):
    named = train[:3000].assign(user=lambda frame: "ü" + frame.user.astype(str))
    new = pd.DataFrame({"user": ["a", "ü55x", "ü55y", "ω", "7"], "item": 1, "rating": 4})
    model = BlockSVD(2).fit(named).update(new)
    assert not model.last_update_.refitted
    assert model.user_ids_.tolist() == sorted({*named.user, *new.user}, key=str.encode)
    assert kept(model) == triples(pd.concat([named, new]))


@pytest.mark.parametrize("path", sorted(FORMATS.glob("0.2.0/*-ratings.bsvd")), ids=lambda p: p.stem)
def test_a_model_from_0_2_0_updates(path, tmp_path):
    ratings, model = pd.read_csv(FORMATS / "0.2.0" / "ratings.csv"), load(path)
    history = ratings if "without" in path.stem else None
    new = ratings[ratings.user == ratings.user.mode()[0]][:12].assign(rating=1)
    before = rmse(model, new)
    model.update(new, history=history).save(tmp_path / "m")
    assert not model.last_update_.refitted
    assert rmse(model, new) < before
    assert_same_bits(load(tmp_path / "m"), model)

    model.update(ratings, history=history)  # takes the change back
    model.update(more := ratings.assign(rating=6 - ratings.rating), history=history)
    assert_same_bits(model, BlockSVD(**load(path).get_params()).fit(more))


def test_a_model_of_format_1_updates():
    model = load(FORMATS / "model-1.bsvd")
    counts = zip(model.user_ids_, model._model.users.counts, strict=True)
    history = pd.DataFrame(
        [(user, item) for user, count in counts for item in model.item_ids_[:count]], columns=PAIR
    )
    history["rating"] = model.predict(history)
    new = history[:2].assign(rating=model._model[Factors].bounds[0])
    before = rmse(model, new)
    assert not model.update(new, history=history).last_update_.refitted
    assert rmse(model, new) < 0.9 * before


SECRET = "zq-forget-me-7731"


@pytest.fixture(scope="module")
def named(train):
    """Ratings with text ids, in which one user and one item have the id `SECRET`."""
    users, items = "u" + train.user.astype(str), "i" + train.item.astype(str)
    rare = items.value_counts().index[150]
    return train.assign(user=users.replace("u3", SECRET), item=items.replace(rare, SECRET))


@pytest.mark.parametrize("keep_ratings", [True, False])
@pytest.mark.parametrize(("method", "side"), [("biased", "user"), ("compound", "item")])
def test_a_forgotten_id_is_gone_and_history_does_not_bring_it_back(
    method, side, keep_ratings, named, tmp_path
):
    other = "item" if side == "user" else "user"
    named = named.assign(**{other: named[other].replace(SECRET, "plain")})
    model = BlockSVD(8, method=method, n_epochs=4, keep_ratings=keep_ratings).fit(named)
    model.forget(**{f"{side}s": SECRET}, history=named)
    assert model.last_update_.n_ratings == (named[side] == SECRET).sum()

    def assert_gone():
        model.save(tmp_path / "m")
        with zipfile.ZipFile(tmp_path / "m") as archive:
            assert not any(SECRET.encode() in archive.read(name) for name in archive.namelist())
        assert SECRET.encode() not in (tmp_path / "m").read_bytes() + pickle.dumps(model)
        asked = named[named[side] == SECRET][PAIR]
        unknown = asked.assign(**{side: "never seen"})
        np.testing.assert_array_equal(model.predict(asked), model.predict(unknown))

    assert_gone()
    rest = named[named[side] != SECRET]
    for n_changed in (5, 2000):
        model, changed = load(tmp_path / "m"), rest[:n_changed].assign(rating=2.5)
        if keep_ratings:
            model.update(changed, history=named)
        else:
            with pytest.warns(match="has forgotten"):
                model.update(changed, history=named)
        assert model.last_update_.refitted == (n_changed == 2000)
        assert_gone()
    expected = BlockSVD(8, method=method, n_epochs=4).fit(latest(rest, changed))
    assert_same_bits(model, expected)


def test_a_forgotten_user_is_answered_as_an_unknown_one_and_can_start_again(named):
    model = BlockSVD(8, n_epochs=4).fit(named).forget(SECRET)
    forgotten, unknown = model.recommend(SECRET), model.recommend("never seen")
    assert not forgotten.known.any()
    assert forgotten.drop(columns="user").equals(unknown.drop(columns="user"))
    model.update([(SECRET, "i1", 4)], history=named)
    assert [row for row in kept(model) if row[0] == SECRET] == [(SECRET, "i1", 4)]


def test_history_may_lack_the_ratings_of_a_forgotten_item(named):
    model = BlockSVD(2, n_epochs=2, keep_ratings=False).fit(named)
    rest = named[named.item != SECRET]
    model.forget(items=SECRET, history=rest)
    assert len(model.recommend(history=rest)) == 10 * named.user.nunique()
    model.update(rest[:1], history=rest)
    with pytest.raises(ValueError, match="Pass all ratings so far"):
        model.update(rest[:1], history=rest[:-1])


def test_forgetting_a_user_removes_the_items_that_only_they_rated(train):
    timed = for_method("temporal", train)
    own = timed[:1].assign(user=3, item=10_000)
    model = BlockSVD(2, method="temporal", n_epochs=2).fit(pd.concat([timed, own])).forget([3])
    assert 10_000 not in model.item_ids_
    assert kept(model) == triples(timed[timed.user != 3])
    assert np.isfinite(model.predict(timed)).all()


def test_forget_refuses_nothing_and_everything_and_warns_of_unknown_ids(fitted):
    model = copy.copy(fitted)
    with pytest.raises(ValueError, match="Say what to forget"):
        model.forget()
    with pytest.raises(ValueError, match="forget every rating"):
        model.forget(items=fitted.item_ids_)
    with pytest.warns(match="1 of the users to forget are not in the model"):
        model.forget("never seen")
    assert_same_bits(model, fitted)


def test_the_forget_command(bsvd, fitted, train):
    results = json.loads(bsvd("forget m.bsvd --user 3 --user 4 --out m.bsvd --json").out)
    assert (results["removed_users"], results["removed_items"]) == (2, 0)
    assert results["removed_ratings"] == train.user.isin([3, 4]).sum()
    assert_same_bits(load("m.bsvd"), copy.copy(fitted).forget([3, 4]))
    assert "--user" in bsvd("forget m.bsvd --out m.bsvd", 2).err
