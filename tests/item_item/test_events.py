"""Clicks, plays and purchases: reading them, and every call on a model of them."""

import copy
import json
import pickle
from datetime import timedelta

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import assert_same_lists, clicks
from hypothesis import given, settings
from hypothesis import strategies as st

from bsvd_dask import BlockSVD, cross_validate, load, read_ratings, tune, write_report
from bsvd_dask.engine.cluster import Cluster
from bsvd_dask.errors import InputWarning
from bsvd_dask.item_item import histories

DAY = 86400
PAIRS = clicks()


@pytest.fixture(scope="module")
def model():
    return BlockSVD().fit(PAIRS[800:])


def kept(model):
    """The count of each pair that a model holds."""
    rated = model._model.users.rated
    pairs = zip(model.user_ids_[rated.rows], model.item_ids_[rated.indices], strict=True)
    return dict(zip(pairs, rated.data.tolist(), strict=True))


def shop(seed=0):
    """A year of purchases. The items from 100 on sell only in its last seven weeks."""
    pairs = clicks(500, 200, 20, seed=seed)
    rng, late = np.random.default_rng(seed), pairs.item.between(100, 129)
    day = np.where(late, rng.uniform(315, 365, len(pairs)), rng.uniform(0, 365, len(pairs)))
    return pairs.assign(timestamp=(1e9 + day * DAY).astype(int))


@pytest.mark.parametrize(
    ("text", "options", "columns"),
    [
        ("user,item\na,x\na,x\nb,y\n", {}, 2),
        ("a\tx\na\tx\nb\ty\n", {}, 2),
        ("time,item,user\n5,x,a\n6,x,a\n7,y,b\n", {}, 3),
        ("who,what\na,x\na,x\nb,y\n,z\n", {"user": "who", "item": "what"}, 2),
        ("user,item,price\na,x,3\na,x,\nb,y,0\n", {"rating": False}, 2),
        ("a,x,1700000000\na,x,1700000001\nb,y,1700000002\n", {"rating": False}, 3),
    ],
)
def test_rows_without_ratings_are_events(read, text, options, columns):
    events = read(text, **options)
    frame = events.to_pandas()
    assert list(frame) == ["user", "item", "timestamp"][:columns]
    assert (events.events, len(events), frame.item.tolist()) == (True, 3, ["x", "x", "y"])


def test_other_columns_are_never_passed_over_in_silence(read, fitted):
    with pytest.raises(ValueError, match=r"rating= a name.*rating=False"):
        read("user,item,Quantity,UnitPrice\n1,2,3,4.5\n")
    with pytest.raises(ValueError, match="has no ratings"):
        BlockSVD(method="biased").fit(PAIRS)
    with pytest.raises(ValueError, match="this is a model of ratings"):
        copy.copy(fitted).update(PAIRS)
    assert fitted.method_ == "biased"


@pytest.mark.parametrize("read_first", [False, True])
def test_counts_add_up_and_a_row_with_zero_is_only_seen(read_first):
    rows = [(1, 1, 2), (1, 1, 3), (1, 1, -2), (2, 1, 1), (2, 2, 4), (3, 3, 0), (2, 2, 0.5)]
    model = BlockSVD(method="implicit").fit(read_ratings(rows) if read_first else rows)
    assert kept(model) == {(1, 1): 3, (2, 1): 1, (2, 2): 4.5, (3, 3): 0}
    assert model.recommend(3).item.tolist() == [1, 2]
    model.update([(1, 2, 0)])
    assert 2 not in model.recommend(1).item.tolist()
    assert 2 in model.recommend(1, exclude_seen=False).item.tolist()
    with pytest.raises(ValueError, match="no event has a positive count"):
        BlockSVD(method="implicit").fit([(1, 1, 0)])


def test_a_zero_in_a_matrix_is_not_even_seen():
    matrix = scipy.sparse.coo_array(([2, 0, 1, 4], ([0, 0, 1, 1], [0, 1, 0, 1])))
    wide = read_ratings(pd.DataFrame(matrix.toarray()).rename_axis("user"), layout="wide")
    for source in matrix, wide:
        with pytest.warns(InputWarning, match="1 of 4 cells were left out"):
            model = BlockSVD(method="implicit").fit(source)
        assert model.recommend(0).item.tolist() == [1]


@pytest.mark.parametrize(
    "options", [{"by": "random"}, {"by": "random", "per_user": 2}, {"per_user": 1}]
)
def test_a_split_keeps_the_events_of_a_pair_together(options):
    events = pd.concat([shop()[:3000], shop()[:900].eval("timestamp = timestamp + 999")])
    train, test = (part.to_pandas() for part in read_ratings(events).split(**options))
    assert len(train) + len(test) == 3900
    assert train.merge(test, on=["user", "item"]).empty
    per_user = test.drop_duplicates(["user", "item"]).user.value_counts()
    assert (
        set(per_user) == {options["per_user"]} if "per_user" in options else per_user.sum() == 600
    )


def test_counts_that_were_read_as_ratings_are_cut_in_time_as_events():
    rows = pd.DataFrame({"user": [1, 2, 2, 1], "item": [1, 1, 2, 1], "rating": [2, 1, 1, 3]})
    train, test = read_ratings(rows.assign(timestamp=[1, 2, 3, 4])).split(1, by="time")
    model = BlockSVD(method="implicit").fit(pickle.loads(pickle.dumps(train)))
    assert kept(model) == {(1, 1): 2, (2, 1): 1, (2, 2): 1}
    assert test.as_events().to_pandas().rating.tolist() == [3]


def test_every_call_works_on_a_model_of_events(model, tmp_path):
    lists = model.recommend()
    assert (model.method_, list(lists)) == ("implicit", ["user", "item", "rank", "score", "known"])
    assert (lists.user % 5 == lists.item % 5).mean() > 0.95
    assert lists.merge(PAIRS[800:]).empty
    np.testing.assert_allclose(model.predict(lists[["user", "item"]]), lists.score, atol=1e-4)
    unknown = model.recommend(-1)
    np.testing.assert_allclose(model.predict(unknown[["user", "item"]]), unknown.score, atol=1e-5)

    own = PAIRS[800:].query("user == 9").item.tolist()
    np.testing.assert_allclose(model.recommend_for(own).score, model.recommend(9).score, 1e-6)
    assert model.recommend_for([3, 3, 8, "new"]).equals(model.recommend_for({3: 2, 8: 1, 4: 0}))
    assert (model.similar_items(6, 5).neighbor % 5 == 1).all()
    assert (model.similar_users(6, 5).neighbor % 5 == 1).all()

    scores = model.evaluate(PAIRS[:800])
    assert "rmse" not in scores
    assert model.score(PAIRS[:800]) == scores["ndcg"] > 3 * scores["baseline_ndcg"]
    assert model.evaluate(PAIRS)["ndcg"] == scores["ndcg"]  # what a user had before is no target

    model.save(tmp_path / "m.bsvd")
    assert load(tmp_path / "m.bsvd").recommend().equals(lists)
    assert pickle.loads(pickle.dumps(model)).recommend().equals(lists)
    write_report(model, tmp_path / "r.html", PAIRS[:800])
    page = (tmp_path / "r.html").read_text()
    assert (f"{scores['ndcg']:#.4g}" in page, "RMSE" in page) == (True, False)
    assert "Pairs" in model._repr_html_()
    with pytest.raises(ValueError, match="predicts no ratings"):
        model.recommend(by="rating")


def test_counts_have_diminishing_returns(model):
    shares = [(model.recommend_for({0: n, 1: 1, 6: 1}, 20).item % 5 == 0).mean() for n in (1, 50)]
    assert shares[0] < shares[1] < 1


def test_what_is_in_season_rises_and_old_events_fade(tmp_path):
    events = shop()
    timeless, timed = (BlockSVD(half_life=h).fit(events) for h in (None, "auto"))
    in_season = [m.recommend().item.between(100, 129).mean() for m in (timeless, timed)]
    assert in_season[1] > 3 * in_season[0]
    assert timeless.recommend().equals(BlockSVD().fit(events[["user", "item"]]).recommend())

    end = events.timestamp.max()
    moved = [(-1, i, end - 300 * DAY) for i in (0, 5, 10, 15)] + [(-1, 1, end), (-1, 6, end)]
    events = pd.concat([events, pd.DataFrame(moved, columns=events.columns)])
    BlockSVD(half_life=timedelta(days=30)).fit(events).save(tmp_path / "m.bsvd")
    fading = load(tmp_path / "m.bsvd")
    assert fading.half_life == 30
    assert (fading.recommend(-1, 5).item % 5 == 1).all()
    assert (BlockSVD(half_life=None).fit(events).recommend(-1, 5).item % 5 == 0).mean() > 0.5


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"half_life": 0}, "half_life"),
        ({"half_life": "soon"}, "half_life"),
        ({"half_life": 7}, "needs the events' times"),
        ({"n_factors": 0}, "n_factors"),
        ({"ranking": False}, "ranking cannot be off"),
    ],
)
def test_parameters_that_cannot_apply_are_refused(parameters, message):
    with pytest.raises(ValueError, match=message):
        BlockSVD(**parameters).fit(PAIRS)


@pytest.mark.parametrize("timed", [False, True])
def test_a_night_that_is_run_again_counts_once(timed, tmp_path):
    events = shop().sort_values("timestamp").iloc[:, : 2 + timed]
    night = pd.concat([events[-40:], events[:5].assign(**({"timestamp": 1.04e9} if timed else {}))])
    night.to_csv(tmp_path / "night.csv", index=False)
    model = BlockSVD().fit(events[:-40]).update(tmp_path / "night.csv")
    counts = kept(model)
    assert sum(counts.values()) == len(events) + 5
    model.save(tmp_path / "m.bsvd")
    night[::-1].to_csv(tmp_path / "night.csv", index=False)
    again = load(tmp_path / "m.bsvd").update(tmp_path / "night.csv")
    assert (kept(again), again.last_update_.changed_ratings) == (counts, 0)
    if timed:  # exports that overlap
        assert kept(again.update(events[-100:])) == counts


@settings(max_examples=10)
@given(st.lists(st.lists(st.tuples(*[st.integers(0, 6)] * 2), min_size=1), min_size=1, max_size=4))
def test_updates_hold_what_one_fit_would(nights):
    tables = [
        pd.DataFrame(night, columns=["user", "item"]).assign(timestamp=10**9 + day * DAY)
        for day, night in enumerate(nights)
    ]
    model = BlockSVD().fit(tables[0])
    for table in tables[1:]:
        model.update(table).update(table[:1])
    assert kept(model) == kept(BlockSVD().fit(pd.concat(tables)))
    assert np.isfinite(model.recommend(exclude_seen=False).score).all()


@pytest.mark.parametrize("call", ["fold_in", "update"])
def test_new_users_and_items_are_listed_at_once(model, call):
    new = [(user, -7) for user in range(2, 200, 5)] + [(900, item) for item in (3, 8, 13)]
    changed = getattr(copy.copy(model), call)(new)
    assert not getattr(changed, "last_update_", None) or not changed.last_update_.refitted
    assert (changed.recommend(900, 5).item % 5 == 3).all()
    listed_for = changed.recommend(range(200, 400)).query("item == -7").user
    assert len(listed_for) > 20
    assert (listed_for % 5 == 2).mean() > 0.9
    assert not changed.forget(900, -7).recommend(900).known.any()
    assert -7 not in changed.recommend(n=300).item.tolist()


def test_a_growing_community_is_fitted_anew():
    small = clicks(90, 20, 12, groups=1).eval("user = user + 9000").eval("item = item + 9000")
    first = small.user < 9060
    model = BlockSVD(8).fit(pd.concat([clicks(1500), small[first]]))
    assert "established items" in model.update(small[~first]).last_update_.refit_reason


def test_much_new_data_fits_anew_with_or_without_kept_events(model):
    refit = BlockSVD().fit(PAIRS).recommend()
    updated = copy.copy(model).update(PAIRS[:800])
    assert updated.last_update_.refitted
    assert_same_lists(updated.recommend(), refit)
    bare = BlockSVD(keep_ratings=False).fit(PAIRS[800:]).update(PAIRS[:800], history=PAIRS[800:])
    assert_same_lists(bare.recommend(history=PAIRS), refit)
    for call in (lambda: bare.recommend(exclude_seen=False), bare.similar_users):
        with pytest.raises(ValueError, match="does not keep"):
            call()


def test_a_cluster_gives_the_same_lists_and_keeps_the_events(client, monkeypatch):
    monkeypatch.setattr(histories, "_PARTITION_ENTRIES", 2000)
    monkeypatch.setattr(histories, "_MIN_ENTRIES_PER_ITEM", 1)
    monkeypatch.setattr(Cluster, "task_memory", lambda _: 48_000)
    events = shop()
    lazy = dd.from_pandas(events, 3)
    remote = BlockSVD(client=client).fit(lazy)
    assert not remote.keeps_ratings_
    assert_same_lists(remote.recommend(history=lazy), BlockSVD().fit(events).recommend())


def test_tuning_and_cross_validation_go_by_ndcg():
    model, trials = tune(BlockSVD(), PAIRS, n_trials=3)
    assert (len(trials), trials.chosen.sum(), model.method_) == (3, 1, "implicit")
    assert (trials.validation_ndcg > 0.1).all()
    assert len(trials.drop_duplicates(["n_factors", "n_neighbors"])) == 3
    assert (cross_validate(BlockSVD(), PAIRS, 2).ndcg > 0.1).all()
    with pytest.raises(ValueError, match="no ratings to predict"):
        tune(BlockSVD(), PAIRS, metric="rmse")


def test_the_commands_take_clicks(bsvd):
    shop().assign(price=2.5).to_csv("clicks.csv", index=False)
    assert "--events" in bsvd("train clicks.csv --out c.bsvd", 2).err
    result = json.loads(bsvd("train clicks.csv --events --test-size 0.1 --out c.bsvd --json").out)
    assert (result["method"], result["ndcg"] > 0) == ("implicit", True)
    assert bsvd("recommend c.bsvd --user 3").out.count("\n") == 11
    shop(1)[:50].assign(price=1).to_csv("night.csv", index=False)
    assert "NDCG" in bsvd("evaluate c.bsvd night.csv").out
    bsvd("update c.bsvd night.csv --out c.bsvd")
    assert "NDCG" in bsvd("tune clicks.csv --events --trials 2 --trials-out t.csv").out


def test_split_and_inspect_keep_every_event_of_a_file_with_counts(bsvd):
    events = pd.concat([clicks(20, 10, 2)] * 3).assign(quantity=2)
    events.to_csv("log.csv", index=False)
    options = "--events --rating-column quantity"
    printed = bsvd(f"split log.csv --train a.csv --test b.csv {options}").out
    assert "train events" in printed
    assert len(pd.read_csv("a.csv")) + len(pd.read_csv("b.csv")) == len(events)
    summary = json.loads(bsvd(f"inspect log.csv --json {options}").out)
    assert summary["ratings"] == len(events)
    n_pairs = len(events.drop_duplicates())
    assert summary["density"] == n_pairs / (summary["users"] * summary["items"])


@pytest.mark.parametrize("holds_batch", [False, True])
def test_events_without_times_count_once_whether_or_not_the_history_has_them(holds_batch):
    events = pd.concat([PAIRS, PAIRS[::3]]).sample(frac=1, random_state=0)
    new, earlier = events[:1500], events[1500:]
    model = BlockSVD(16, keep_ratings=False).fit(earlier)
    model.update(new, history=events if holds_batch else earlier)
    expected = BlockSVD(16).fit(events).recommend()
    np.testing.assert_allclose(model.recommend(history=events).score, expected.score, rtol=1e-4)


def test_a_fit_of_events_names_the_callback_and_the_checkpoints_that_it_does_not_use(tmp_path):
    with pytest.warns(UserWarning, match="does not use callback, checkpoint_dir"):
        BlockSVD(checkpoint_dir=tmp_path).fit(clicks(60, 40, 8), callback=print)
