"""Splits by date, baselines, standard errors, and known and new ids apart, against pandas."""

import json
import re

import numpy as np
import pandas as pd
import pytest

from bsvd_dask import BlockSVD, cross_validate, load, read_ratings

DAY = 86400
CUT = "2024-06-01"


@pytest.fixture(scope="module")
def log():
    """Half a year of ratings, with repeated pairs. What is popular moves through the catalogue."""
    rng, n = np.random.default_rng(0), 12_000
    days = rng.uniform(0, 182, n)
    return pd.DataFrame(
        {
            "user": rng.integers(0, 200 + days.astype(int) // 4),
            "item": (days / 2 + rng.exponential(12, n)).astype(int),
            "rating": rng.integers(1, 6, n).astype(float),
            "timestamp": pd.Timestamp("2024-01-01") + pd.to_timedelta((days * DAY).round(), "s"),
        }
    )


def as_seconds(log):
    return log.assign(timestamp=(log.timestamp - pd.Timestamp(0)).dt.total_seconds().astype(int))


def ndcg_by_user(lists, relevant, n=10):
    """`lists` maps each user to their items, best first."""
    gains = 1 / np.log2(np.arange(n) + 2)
    return pd.Series(
        {
            user: np.isin(lists[user][:n], own) @ gains / gains[: own.nunique()].sum()
            for user, own in relevant[relevant.user.isin(list(lists))].groupby("user").item
        }
    )


def lists_of(model, **options):
    return model.recommend(**options).groupby("user").item.agg(list).to_dict()


def recent_lists(train, liked, exclude_seen=True):
    likes = train[liked].drop_duplicates(["user", "item"])
    is_recent = train.timestamp > train.timestamp.max() - pd.Timedelta(days=28)
    counts = pd.DataFrame(
        {
            "recent": train[liked & is_recent].groupby("item").user.nunique(),
            "all": likes.groupby("item").size(),
        }
    ).fillna(0)
    order = counts.sort_values(["recent", "all"], ascending=False, kind="stable").index
    seen = train.groupby("user").item
    return {user: list(order[~(order.isin(own) & exclude_seen)]) for user, own in seen}


@pytest.mark.parametrize("at", [CUT, pd.Timestamp(CUT).date(), np.datetime64(CUT), 1717200000])
@pytest.mark.parametrize("spell", [lambda log: log, as_seconds])
def test_a_split_at_a_date(log, spell, at):
    train, test = read_ratings(spell(log), rating=False).split(by="time", at=at)
    assert (len(train), len(test)) == ((log.timestamp < CUT).sum(), (log.timestamp >= CUT).sum())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": "2030-01-01"}, "No row lies at or after"),
        ({"at": 2024}, "No row lies before"),
        ({"at": "01/02/2024"}, "not one clear time"),
        ({"at": CUT, "per_user": 1}, "per_user"),
    ],
)
def test_a_bad_date_is_explained(log, options, message):
    with pytest.raises(ValueError, match=message):
        read_ratings(log).split(**options)
    with pytest.raises(ValueError, match="no times"):
        read_ratings(log.drop(columns="timestamp")).split(at=CUT)


@pytest.mark.parametrize("n", [3, 40])
def test_the_repeat_baseline_lists_a_users_most_frequent_items_and_then_popular_ones(log, n):
    events = log[["user", "item"]].assign(item=log.item // 3)
    train, test = events[:3000], events[3000:4000]
    model = BlockSVD().fit(train)
    counts = pd.crosstab(train.user, train.item)
    merits = counts * len(train) + (counts > 0).sum()
    lists = {user: list((-row).sort_values(kind="stable").index) for user, row in merits.iterrows()}
    scores = model.evaluate(test, n=n, exclude_seen=False)
    assert scores["repeat_baseline_ndcg"] == pytest.approx(ndcg_by_user(lists, test, n).mean())
    assert "repeat_baseline_ndcg" not in model.evaluate(test)


def test_rolling_folds_train_on_the_past_alone(log):
    events = log.drop(columns="rating").sort_values("timestamp")
    folds = cross_validate(BlockSVD(), events.sample(frac=1, random_state=0), cv="time")
    assert folds.n_ratings.tolist() == [1200] * 5
    for fold, end in (0, 6000), (4, 10_800):
        expected = BlockSVD().fit(events[:end]).evaluate(events[end : end + 1200])
        assert folds.ndcg[fold] == pytest.approx(expected["ndcg"], abs=1e-3)


@pytest.mark.parametrize("spell", [lambda log: log, as_seconds])
def test_scores_of_ratings_on_a_split_by_time(log, spell, tmp_path):
    train, test = (part.to_pandas() for part in read_ratings(log).split(at=CUT))
    BlockSVD(8).fit(spell(train)).save(tmp_path / "m")
    model = load(tmp_path / "m")
    scores = model.evaluate(test, n=10)
    assert all(type(value) in (int, float) for value in scores.values())
    assert all(re.fullmatch(r"\w+", name) for name in scores)

    squared = (model.predict(test) - test.rating) ** 2
    new_user, new_item = ~test.user.isin(train.user), ~test.item.isin(train.item)
    mean, lists = train.rating.mean(), lists_of(model)
    liked = test[test.rating >= mean]
    ndcg = ndcg_by_user(lists, liked)
    recent = ndcg_by_user(recent_lists(train, train.rating >= mean), liked)
    percentiles = train.groupby("item").size().rank().sub(0.5) / train.item.nunique()
    expected = {
        "mean_rmse": ((test.rating - mean) ** 2).mean() ** 0.5,
        "known_rmse": squared[~new_user & ~new_item].mean() ** 0.5,
        "new_user_rmse": squared[new_user].mean() ** 0.5,
        "new_item_rmse": squared[new_item].mean() ** 0.5,
        "new_item_ratings": new_item.sum(),
        "rmse_error": squared.sem() / (2 * squared.mean() ** 0.5),
        "ndcg": ndcg.mean(),
        "ndcg_error": ndcg.sem(),
        "recent_baseline_ndcg": recent.mean(),
        "ndcg_gain_error": (ndcg - recent).sem(),
        "known_item_ndcg": ndcg_by_user(lists, liked[liked.item.isin(train.item)]).mean(),
        "popularity": percentiles[np.concatenate([lists[user] for user in ndcg.index])].mean(),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert scores["recent_baseline_ndcg"] > 2 * scores["baseline_ndcg"]
    assert "recent_baseline_ndcg" not in model.update(test[:5]).evaluate(test, n=10)


def test_the_standard_error_of_the_gain_agrees_with_a_bootstrap(fitted, held_out):
    rng = np.random.default_rng(0)
    halves = (held_out.sample(frac=0.5, random_state=rng) for _ in range(60))
    gains = [half["baseline_rmse"] - half["rmse"] for half in map(fitted.evaluate, halves)]
    # Halves drawn without replacement vary as much as whole sets drawn with it.
    assert fitted.evaluate(held_out)["rmse_gain_error"] == pytest.approx(np.std(gains), rel=0.25)


@pytest.mark.parametrize("exclude_seen", [True, False])
@pytest.mark.parametrize("keep", [True, False])
def test_repeat_purchases_count_only_where_seen_items_are_listed(log, exclude_seen, keep):
    events = log.drop(columns="rating")
    train, test = events[events.timestamp < CUT], events[events.timestamp >= CUT]
    model, history = BlockSVD(keep_ratings=keep).fit(train), None if keep else train
    scores = model.evaluate(test, exclude_seen=exclude_seen, history=history)
    if exclude_seen:
        pairs = [part.set_index(["user", "item"]).index for part in (test, train)]
        test = test[~pairs[0].isin(pairs[1])]
    lists = lists_of(model, exclude_seen=exclude_seen, history=history)
    recent = recent_lists(train, train.user >= 0, exclude_seen)
    assert scores["ndcg"] == pytest.approx(ndcg_by_user(lists, test).mean())
    assert scores["recent_baseline_ndcg"] == pytest.approx(ndcg_by_user(recent, test).mean())
    assert "rmse" not in scores


@pytest.mark.parametrize("steering", [{"popularity": -0.7}, {"diversity": 0.6}])
def test_steered_lists_are_scored_as_recommend_gives_them(fitted, held_out, steering):
    expected = ndcg_by_user(lists_of(fitted, **steering), held_out[held_out.rating >= 4]).mean()
    assert fitted.evaluate(held_out, n=10, liked=4, **steering)["ndcg"] == pytest.approx(expected)
    assert fitted.evaluate(held_out, n=10, liked=4)["ndcg"] != pytest.approx(expected)


def test_keys_that_do_not_apply_are_left_out(fitted, train):
    scores = fitted.evaluate(train[:1], n=10, liked=99)
    assert [name for name, value in scores.items() if value is None] == [
        *("precision", "recall", "ndcg", "map", "baseline_ndcg"),
        *("new_user_ndcg", "new_user_baseline_ndcg"),
    ]
    assert not {"ndcg_error", "popularity", "recent_baseline_ndcg", "known_rmse"} & set(scores)
    with pytest.raises(ValueError, match=r"exclude_seen= is for .* n="):
        fitted.evaluate(train, exclude_seen=False)


def test_the_commands(bsvd, log):
    def strict(output):
        return json.loads(output.out, parse_constant=pytest.fail)

    log.drop(columns="rating").to_csv("log.csv", index=False)
    sizes = strict(bsvd(f"split log.csv --at {CUT} --train a.csv --test b.csv --json"))
    assert sizes["test_ratings"] == (log.timestamp >= CUT).sum()
    bsvd("train a.csv --out e.bsvd")
    scores = strict(bsvd("evaluate e.bsvd b.csv --include-seen --popularity -0.5 --json"))
    assert scores == load("e.bsvd").evaluate("b.csv", exclude_seen=False, popularity=-0.5)
    folds = strict(bsvd("cross-validate log.csv --cv time --json"))
    assert [fold["n_ratings"] for fold in folds] == [1200] * 5
