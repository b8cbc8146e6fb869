"""Ranking metrics, cross-validation and the search for settings."""

import numpy as np
import pandas as pd
import polars
import pytest
import pytrec_eval
from helpers import assert_same_bits
from sklearn.model_selection import KFold, StratifiedKFold

from bsvd_dask import BlockSVD, cross_validate, read_ratings, to_blocks, tune
from bsvd_dask.data import batches
from bsvd_dask.experiments import rating_search, search


def judged(lists, liked, n):
    """trec_eval's means. It divides a user's precisions by all liked items, and we by at most n."""
    truth = {str(u): dict.fromkeys(map(str, own.item), 1) for u, own in liked.groupby("user")}
    runs = {
        str(u): dict(zip(map(str, own.item), -own["rank"] * 1.0, strict=True))
        for u, own in lists.groupby("user")
    }
    names = {
        f"P_{n}": "precision",
        f"recall_{n}": "recall",
        f"ndcg_cut_{n}": "ndcg",
        f"map_cut_{n}": "map",
    }
    table = pd.DataFrame(pytrec_eval.RelevanceEvaluator(truth, names).evaluate(runs)).T
    table[f"map_cut_{n}"] *= [max(len(truth[user]) / n, 1) for user in table.index]
    return table.rename(columns=names).mean().to_dict()


@pytest.mark.parametrize(("n", "liked"), [(10, None), (3, 5), (1000, 1)])
def test_ranking_metrics_agree_with_trec_eval(fitted, train, held_out, n, liked):
    test = held_out.assign(user=held_out.user.where(held_out.user % 9 > 0, held_out.user + 1000))
    test = test.assign(item=test.item.where(test.item % 7 > 0, test.item + 1000))
    scores, least = fitted.evaluate(test, n=n, liked=liked), liked or train.rating.mean()
    likes = test[test.rating >= least]
    lists = fitted.recommend(likes.user.unique(), n)
    known, new = lists[lists.known], lists[~lists.known]
    expected = judged(known, likes, n) | {"new_user_ndcg": judged(new, likes, n)["ndcg"]}

    counts = (
        (train.rating >= least)
        .groupby(train.item)
        .sum()
        .sort_values(ascending=False, kind="stable")
    )
    popular = pd.merge(known[["user"]].drop_duplicates(), counts.reset_index(), how="cross")
    popular = popular[
        ~popular.set_index(["user", "item"]).index.isin(train.set_index(["user", "item"]).index)
    ]
    popular = popular.assign(rank=popular.groupby("user").cumcount() + 1)
    expected |= {
        "baseline_ndcg": judged(popular[popular["rank"] <= n], likes, n)["ndcg"],
        "coverage": known.item.nunique() / len(fitted.item_ids_),
        "ranked_users": known.user.nunique(),
        "new_users": new.user.nunique(),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_lazy_ratings_and_history_give_the_same_metrics(
    fitted, train, held_out, client, tmp_path, monkeypatch
):
    expected, without_ratings = (
        fitted.evaluate(held_out, n=5),
        BlockSVD(keep_ratings=False).fit(train),
    )
    for name, part in (("train", train), ("test", held_out)):
        (tmp_path / name).mkdir()
        part.to_parquet(tmp_path / name / "a.parquet")
    monkeypatch.setattr(batches, "_ENTRIES", 2**13)
    assert without_ratings.evaluate(
        tmp_path / "test", n=5, history=tmp_path / "train"
    ) == pytest.approx(expected)
    with pytest.raises(ValueError, match="history="):
        without_ratings.evaluate(held_out, n=5)
    assert fitted.evaluate(held_out, n=5, liked=6)["ndcg"] is None


def test_shuffled_folds_test_each_rating_once_in_any_row_order(train):
    model = BlockSVD(8, n_epochs=3)
    folds = cross_validate(model, train.sort_values("user")[:19_999], 3, n=5)
    assert folds.fold.tolist() == [1, 2, 3]
    assert folds.n_ratings.tolist() == [6666, 6666, 6667]
    assert folds.unknown_users.max() < 30
    assert (folds.ndcg > 0).all()
    assert not hasattr(model, "user_ids_")
    again = cross_validate(model, train.sort_values("user")[:19_999][::-1], 3)
    np.testing.assert_allclose(again.rmse, folds.rmse)


def test_given_folds(train):
    model, splitter = BlockSVD(8, n_epochs=3), KFold(2, shuffle=True, random_state=0)
    positions = list(splitter.split(train))
    frames = [(train.iloc[a], train.iloc[b]) for a, b in positions]
    expected = [-model.fit(a).score(b) for a, b in frames]
    for cv in (splitter, positions, frames):
        assert cross_validate(model, train, cv).rmse.tolist() == pytest.approx(expected)
    repeated, fold = (
        pd.concat([train[:50], train]),
        [(range(50, 9000), pd.RangeIndex(9000, 20_050))],
    )
    errors = {
        cross_validate(model, t, fold).rmse[0] for t in (repeated, polars.from_pandas(repeated))
    }
    assert errors == {-model.fit(train[:8950]).score(train[8950:])}
    assert len(cross_validate(model, train, StratifiedKFold(2))) == 2
    for cv in (1, "five", [], [([0], [10**6])], [(1, 2, 3)]):
        with pytest.raises(ValueError, match="cv"):
            cross_validate(model, train, cv)


def test_tune_mends_poor_settings_blocks_once_and_prunes(train, held_out, monkeypatch):
    calls, poor = [], BlockSVD(8, learning_rate=0.002, n_epochs=10)
    monkeypatch.setattr(
        rating_search, "to_blocks", lambda *a, **k: calls.append(1) or to_blocks(*a, **k)
    )
    model, trials = tune(poor, train, n_trials=14)
    assert model.score(held_out) > poor.fit(train).score(held_out) + 0.005
    assert (len(calls), len(trials), trials.chosen.sum()) == (1, 14, 1)
    assert set(trials.state) == {"complete", "pruned"}
    assert (model.n_factors, model.n_epochs) == (8, 10)
    assert_same_bits(model, BlockSVD(**model.get_params()).fit(train))
    assert_same_bits(model, tune(poor, read_ratings(train), n_trials=14).model)


@pytest.mark.parametrize("verdicts", [[True, True, True], [True, True, False], [False]])
def test_a_gain_is_kept_only_if_three_other_folds_confirm_it(train, monkeypatch, verdicts):
    poor, tested = BlockSVD(8, learning_rate=0.002, n_epochs=10), []

    def confirm(model, settings, fold, metric, real=search._beats_own_settings):
        assert real(model, settings, fold, metric)
        assert not real(model, settings | {"learning_rate": 1e-5}, fold, metric)
        tested.append(fold.test.to_pandas())
        return verdicts[len(tested) - 1]

    monkeypatch.setattr(search, "_beats_own_settings", confirm)
    model, trials = tune(poor, train, n_trials=6)
    best = trials.validation_rmse[trials.state == "complete"].idxmin()
    assert best > 0  # or there would be no gain to confirm
    assert len(tested) == len(verdicts)
    assert not pd.concat(tested).duplicated().any()
    assert trials.trial[trials.chosen].tolist() == [best if all(verdicts) else 0]
    if all(verdicts):
        poor.set_params(**trials.loc[best, ["learning_rate", "regularization"]])
    assert_same_bits(model, poor.fit(train))


@pytest.mark.parametrize("method", ["compound", "pmf", "svd"])
def test_other_methods_can_be_tuned(train, method):
    model, trials = tune(BlockSVD(4, method=method, n_epochs=3), train, n_trials=3)
    assert (model.method, len(trials)) == (method, 3)
    assert trials.validation_rmse.notna().all()


@pytest.mark.parametrize("metric", ["rmse", "ndcg"])
def test_only_the_first_trial_starts_after_the_timeout(train, metric):
    _, trials = tune(BlockSVD(4, n_epochs=3), train, timeout=1e-9, metric=metric)
    assert trials[["trial", "state", "chosen"]].to_numpy().tolist() == [[0, "complete", True]]
