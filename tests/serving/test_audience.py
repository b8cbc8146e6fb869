"""`recommend_users`: the users who are likeliest to take an item."""

import io
from functools import cache

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from helpers import FORMATS, clicks

from bsvd_dask import BlockSVD, load, read_ratings
from bsvd_dask.data import batches
from bsvd_dask.errors import InputError
from bsvd_dask.serving import audience

CLICKS = clicks(200, 100, 12)  # A user's kind, like an item's, is the id modulo 5.
LOGS = {"events": CLICKS, "ratings": CLICKS.assign(rating=3 + (CLICKS.item + CLICKS.user) % 3)}
CATALOGUE = pd.DataFrame({"item": range(105), "kind": [f"k{i % 5}" for i in range(105)]})
ITEMS = [102, 7, 3]  # The first has only features.


@cache
def model_of(kind):
    return BlockSVD(8).fit(LOGS[kind], item_features=CATALOGUE)


@pytest.mark.parametrize("kind", LOGS)
def test_an_audience_has_the_items_taste_and_has_not_seen_it(kind):
    found, everyone = (model_of(kind).recommend_users(ITEMS, n) for n in (10, 999))
    assert list(found) == ["item", "user", "rank", "score"]
    assert found.item.tolist() == np.repeat(ITEMS, 10).tolist()
    pd.testing.assert_frame_equal(found, everyone[everyone["rank"] <= 10].reset_index(drop=True))
    for item, own in everyone.groupby("item"):
        is_fan = (own.user % 5 == item % 5).to_numpy()
        assert is_fan[: min(10, is_fan.sum())].all()
        assert own.score.is_monotonic_decreasing
        assert set(own.user) == set(CLICKS.user) - set(CLICKS.user[CLICKS.item == item])
    assert list(model_of(kind).recommend_users([])) == list(found)


def test_marks_and_returns_keep_users_out_and_views_do_not():
    rows = [(900, 7, "view"), (901, 7, "dislike"), (902, 12, "buy"), (903, 12, "buy")]
    log = pd.concat(
        [CLICKS.assign(event="buy"), pd.DataFrame(rows, None, ["user", "item", "event"])]
    )
    weights = {"view": 1, "buy": 5, "dislike": -5}
    model = BlockSVD(8).fit(read_ratings(log, event_weights=weights, seen_events=["buy"]))
    model.mark_seen(pd.DataFrame({"user": [902], "item": [7]}))
    assert {user for user in model.recommend_users(7, 999).user if user >= 900} == {900, 903}


def test_of_two_users_with_the_same_items_the_recent_one_leads():
    days = np.random.default_rng(0).integers(0, 300, len(CLICKS))
    twins = pd.DataFrame(
        {"user": [900, 900, 901, 901], "item": [12, 17] * 2, "day": [1, 1, 299, 299]}
    )
    log = pd.concat([CLICKS.assign(day=days), twins])
    log["timestamp"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(log.pop("day"), "D")
    scores = BlockSVD(8).fit(log).recommend_users(7, 999).set_index("user").score
    assert scores[901] > 1.5 * scores[900] > 0


@pytest.mark.parametrize("kind", LOGS)
def test_batches_history_and_a_cluster_change_nothing(kind, two_workers, monkeypatch, tmp_path):
    expected = model_of(kind).recommend_users(ITEMS)
    model_of(kind).save(tmp_path / "m.bsvd", keep_ratings=False)
    bare = load(tmp_path / "m.bsvd")
    with pytest.raises(InputError, match="history="):
        bare.recommend_users(7)
    from_history = bare.recommend_users(ITEMS, history=LOGS[kind])
    assert len(from_history.merge(expected, on=["item", "user"])) >= 27
    monkeypatch.setattr(batches, "_ENTRIES", 2**9)
    monkeypatch.setattr(audience, "_MAX_PAIRS", 2 * len(CATALOGUE))
    pd.testing.assert_frame_equal(model_of(kind).recommend_users(ITEMS), expected)
    with two_workers.as_current():
        history = dd.from_pandas(LOGS[kind], npartitions=3)
        pd.testing.assert_frame_equal(bare.recommend_users(ITEMS, history=history), from_history)


@pytest.mark.parametrize("name", ["0.2.0/biased-with-ratings", "0.3.0/implicit-with-ratings"])
def test_released_files_give_audiences(name):
    model = load(FORMATS / f"{name}.bsvd")
    assert model.recommend_users(model.item_ids_[-1], 3).score.nunique() == 3


def test_the_command_lists_an_audience(bsvd, fitted):
    found = pd.read_csv(io.StringIO(bsvd("recommend m.bsvd --for-item 3 --for-item 1 -n 4").out))
    pd.testing.assert_frame_equal(found, fitted.recommend_users([3, 1], 4))
    bsvd("recommend m.bsvd --for-item 3 --for-item 1 -n 4 --out a.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("a.parquet"), found)
    assert "has not seen the item" in bsvd("recommend m.bsvd --for-item nothing", 2).err
    assert "lists users" in bsvd("recommend m.bsvd --for-item 3 --user 1", 2).err
