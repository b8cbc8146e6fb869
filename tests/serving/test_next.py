"""Lists for the next event, after a session and with repeats, in every call that takes them."""

import copy
import json
from dataclasses import replace
from functools import cache

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from helpers import FORMATS, clicks

from bsvd_dask import BlockSVD, load, read_ratings
from bsvd_dask.errors import InputError

N_ITEMS = 120
TASKS = [{"by": by, "exclude_seen": seen} for by in ("blend", "next") for seen in (True, False)]
READING = {
    "times": {},
    "positions": {"position": "position"},
    "types": {"event_weights": {"view": 1, "buy": 4}, "seen_events": ["buy"]},
}


@cache
def log_of(kind):
    """Users mostly go on from item i to i + 1, and now and then take their first item again."""
    rng, n_users, length = np.random.default_rng(0), 500, 12
    steps = np.where(
        rng.random((n_users, length)) < 0.8, 1, rng.integers(N_ITEMS, size=(n_users, length))
    )
    items = (rng.integers(N_ITEMS, size=(n_users, 1)) + steps.cumsum(axis=1)) % N_ITEMS
    items = np.where(rng.random(items.shape) < 0.2, items[:, :1], items)
    users, positions = np.indices(items.shape).reshape(2, -1)
    log = pd.DataFrame({"user": users, "item": items.ravel()})
    if kind == "positions":
        return log.assign(position=positions)
    log["timestamp"] = 10**9 + np.sort(rng.integers(10**7, size=items.shape)).ravel()
    return log.assign(event=rng.choice(["view", "buy"], len(log))) if kind == "types" else log


def events_of(kind, log=None):
    return read_ratings(log_of(kind) if log is None else log, **READING[kind])


@cache
def model_of(kind, **parameters):
    return BlockSVD(16, **parameters).fit(events_of(kind))


def later_events(kind, user, items):
    rows, steps = pd.DataFrame({"user": user, "item": items}), np.arange(len(items))
    if kind == "positions":
        return rows.assign(position=100 + steps)
    rows["timestamp"] = 10**9 + 10**7 + steps
    return rows.assign(event="buy") if kind == "types" else rows


def assert_equal_lists(one, other):
    pd.testing.assert_frame_equal(one, other, rtol=1e-5, atol=1e-5)


def assert_exact(model, user, task):
    """Explanations add up to the scores, and the search finds the best of those sums."""
    recommend = model.recommend_for if isinstance(user, list | dict) else model.recommend
    everything, best = recommend(user, 1000, **task), recommend(user, 5, **task)
    assert everything.score.is_monotonic_decreasing
    assert_equal_lists(best, everything[:5])
    for row in everything[::25].itertuples():
        total = model.explain(user, row.item, None, **task).contribution.sum()
        assert total == pytest.approx(row.score, abs=1e-4)
    if not isinstance(user, list | dict) and task["exclude_seen"]:
        pairs = [(user, item) for item in model.item_ids_]
        assert_equal_lists(model.rerank(pairs, **task), everything)


@pytest.mark.parametrize("kind", READING)
def test_every_task_is_exact_in_a_model_and_its_files(kind, tmp_path):
    model = model_of(kind)
    model.save(tmp_path / "m", overwrite=True)
    copies, scores = [load(tmp_path / "m", mmap=mmap) for mmap in (False, True)], set()
    for task in TASKS:
        for user in (3, [7, 50, 7, 20], {7: 2, 50: 1}):
            assert_exact(model, user, task)
        lists = model.recommend(range(8), **task)
        scores.add(lists.score.sum())
        for loaded in copies:
            assert_equal_lists(loaded.recommend(range(8), **task), lists)
    assert len(scores) == len(TASKS)


@pytest.mark.parametrize("change", ["update", "fold_in"])
@pytest.mark.parametrize("kind", ["times", "positions"])
def test_every_task_is_exact_after_a_change(kind, change):
    model = copy.copy(model_of(kind))
    getattr(model, change)(
        pd.concat([later_events(kind, 900, [500, 70, 30]), later_events(kind, 3, [500])])
    )
    for task in TASKS:
        assert_exact(model, 900, task)
        assert_exact(model, [30, 500], task)
    assert model.recommend(900, 1, by="next").item[0] == 31


def test_a_cluster_gives_the_same_lists(two_workers):
    log, model = log_of("times"), model_of("times", keep_ratings=False)
    calls = [
        {"by": "next", "exclude_seen": False, "reasons": True},
        {"users": 3, "session": [5, 9]},
    ]
    expected = [model.recommend(history=log, **options) for options in calls]
    test = log[::7].assign(item=(log.item + 50) % N_ITEMS)
    scores = [model.evaluate(test, history=log, by=by) for by in (None, "next")]
    with two_workers.as_current():
        history = dd.from_pandas(log, 3)
        for options, lists in zip(calls, expected, strict=True):
            assert_equal_lists(model.recommend(history=history, **options), lists)
        for by, own in zip((None, "next"), scores, strict=True):
            assert model.evaluate(test, history=history, by=by) == pytest.approx(own)


def test_rerank_and_predict_keep_the_default_weights():
    model, pairs = model_of("times"), [(3, item) for item in range(N_ITEMS)]
    for by in (None, "next"):
        unseen = model.recommend(3, 1000, by=by)
        ranked = model.rerank(pairs, by=by).set_index("item").score
        np.testing.assert_allclose(ranked[unseen.item], unseen.score, atol=1e-5)
    np.testing.assert_allclose(
        model.predict(pairs), model.rerank(pairs).sort_values("item").score, atol=1e-5
    )


@pytest.mark.filterwarnings("ignore:.*who rated what")
@pytest.mark.parametrize("kind", ["times", "positions"])
def test_an_export_without_neighbours_has_the_whole_default_score(kind, tmp_path):
    model = model_of(kind, n_neighbors=0)
    model.export(tmp_path / "e.npz", lists=True)
    export, lists = np.load(tmp_path / "e.npz"), model.recommend()
    scores = export["user_vectors"] @ export["item_vectors"].T
    np.testing.assert_allclose(scores[lists.user, lists.item], lists.score, atol=1e-5)


# Visitors and sessions


@pytest.mark.parametrize("kind", READING)
def test_a_list_is_in_order_and_a_mapping_is_not(kind):
    model = model_of(kind)
    for visit in (
        [10, 40, 70],
        (70, 10, 40),
        np.array([40, 70, 10]),
        iter([70, 10, 70, "unknown"]),
    ):
        last = 70 if not hasattr(visit, "__len__") else visit[-1]
        assert model.recommend_for(visit, 1).item[0] == last + 1
    assert_equal_lists(model.recommend_for([10, 40]), model.recommend_for([10, 40], by="next"))
    unordered = model.recommend_for({40: 1, 10: 1}, by="blend")
    for visit in ({10: 1, 40: 1}, {10, 40}):
        assert_equal_lists(model.recommend_for(visit), unordered)
    best = model.recommend_for([10, 40], 1)
    assert model.explain([10, 40], 41, None).contribution.sum() == pytest.approx(
        best.score[0], abs=1e-4
    )


@pytest.mark.parametrize("kind", READING)
def test_a_session_is_as_if_the_history_went_on(kind):
    model, bare, log = model_of(kind), model_of(kind, keep_ratings=False), log_of(kind)
    before, session = model.recommend(3), [60, log.item[log.user == 3].iloc[0], 90]
    history, longer = (
        events_of(kind, rows) for rows in (log, pd.concat([log, later_events(kind, 3, session)]))
    )
    for task in TASKS:
        expected = bare.recommend(3, history=longer, reasons=True, **task)
        assert_equal_lists(model.recommend(3, session=session, reasons=True, **task), expected)
        found = bare.recommend(3, session=session, history=history, reasons=True, **task)
        assert_equal_lists(found, expected)
    found = model.recommend(3, session=[*session, "unknown"])
    assert_equal_lists(found, model.recommend(3, session=session, by="next"))
    assert found.item[0] == 91
    assert_equal_lists(model.recommend(3, session=[]), before)


@pytest.mark.parametrize("time", [4 * 10**9, np.nan, None])
def test_a_session_is_later_than_any_time_of_the_history(time):
    own = log_of("times").query("user == 3")
    own = (
        own.drop(columns="timestamp")
        if time is None
        else own.assign(timestamp=[*own.timestamp[:-1], time])
    )
    lists = model_of("times", keep_ratings=False).recommend(3, session=[90], history=own)
    assert lists.item[0] == 91


def test_an_unknown_user_with_a_session_is_a_visitor_with_marks():
    model = copy.copy(model_of("times")).mark_seen([("new", 41)])
    expected = model.recommend_for([10, 40], exclude_items=[41]).assign(user="new", known=False)
    assert model.recommend("new", session=[10, 40]).to_dict() == expected.to_dict()


def test_without_order_a_session_adds_to_the_history(fitted, train):
    log = clicks()
    model, more = (
        BlockSVD(16, keep_ratings=False).fit(log),
        pd.DataFrame({"user": 3, "item": [7, 7, 12]}),
    )
    expected = model.recommend(3, history=pd.concat([log, more]))
    for session in ([7, 12, 7], {7: 2, 12: 1}):
        assert_equal_lists(model.recommend(3, session=session, history=log), expected)
    best = fitted.recommend(3).item[0]
    expected = fitted.recommend(3, history=pd.DataFrame({"user": [3], "item": best, "rating": 5}))
    assert_equal_lists(fitted.recommend(3, session={best: 5}), expected)
    with pytest.raises(InputError, match="model of ratings"):
        fitted.recommend(3, session=[best])


# Refusals and the command


def test_next_is_refused_with_its_cause(fitted):
    for model, message in (
        (fitted, "of ratings"),
        (BlockSVD(16).fit(clicks()), "without times"),
        (model_of("times", half_life=None), "half_life="),
        (load(FORMATS / "0.3.0" / "implicit-with-ratings.bsvd"), "older version"),
    ):
        user, item = model.user_ids_[0], model.item_ids_[0]
        for call, arguments in (
            (model.recommend, [user]),
            (model.recommend_for, []),
            (model.rerank, [[(user, item)]]),
            (model.explain, [user, item]),
        ):
            with pytest.raises(InputError, match=message):
                call(*arguments, by="next")
    model = model_of("times")
    for similar in (model.similar_items, model.similar_users):
        with pytest.raises(InputError, match="no order"):
            similar(3, by="next")
    for users in (None, [1, 2]):
        with pytest.raises(InputError, match="one user"):
            model.recommend(users, session=[5])


def test_the_command_has_a_flag_for_each_option(bsvd):
    model, test = model_of("times"), later_events("times", 3, [90])
    model.save("e.bsvd", overwrite=True)
    test.to_csv("t.csv", index=False)

    def rows(line):
        return json.loads(bsvd(f"{line} --json").out)

    for line, expected in (
        ("recommend e.bsvd --user 3 --session 9 --session 5", model.recommend(3, session=[9, 5])),
        ("recommend e.bsvd --user 3 --by next", model.recommend(3, by="next")),
        ("rerank e.bsvd t.csv --by next", model.rerank(test, by="next")),
        (
            "explain e.bsvd --user 3 --item 9 --by next --include-seen",
            model.explain(3, 9, by="next", exclude_seen=False),
        ),
    ):
        assert_equal_lists(pd.DataFrame(rows(line)), expected)
    assert rows("evaluate e.bsvd t.csv -n 120 --by next")["ndcg"] == pytest.approx(
        model.evaluate(test, n=120, by="next")["ndcg"]
    )
    assert "--session holds" in bsvd("recommend e.bsvd --session 5", 2).err
    assert "--by next needs" in bsvd("evaluate m.bsvd r.csv -n 5 --by next", 2).err


# Evaluation


@pytest.mark.parametrize("kind", ["times", "positions"])
def test_evaluate_ranks_for_the_next_event_as_recommend_does(kind):
    train, test = events_of(kind).split(per_user=1)
    model, held = BlockSVD(16).fit(train), test.to_pandas()[["user", "item"]].drop_duplicates()
    scores = model.evaluate(test, by="next")
    assert scores["precision"] == pytest.approx(
        len(model.recommend(by="next").merge(held)) / 10 / held.user.nunique()
    )
    assert scores["ndcg"] != model.evaluate(test)["ndcg"]


def test_a_random_split_is_scored_without_todays_trends():
    log = clicks(1500)
    days = np.random.default_rng(0).normal(log.item * 7, 30) % 200  # each item has its season
    log["timestamp"] = 10**9 + 86400 * days
    train, test = (part.to_pandas() for part in read_ratings(log).split(by="random"))
    test = pd.concat([test, test.assign(user=test.user + 10**4)])
    model = BlockSVD(16).fit(train)
    past, future = (model.evaluate(rows) for rows in (test, test.assign(timestamp=2 * 10**9)))
    assert past["ndcg"] > future["ndcg"] + 2 * past["ndcg_error"]
    assert past["new_user_ndcg"] == past["new_user_baseline_ndcg"] != future["new_user_ndcg"]


@pytest.mark.parametrize("name", ["grocery", "yoochoose"])
def test_times_cost_a_real_log_little_on_a_random_split(name, real_data):
    train, test = read_ratings(real_data / f"{name}.csv.gz", rating=False).split(by="random")
    timed, plain = (BlockSVD(half_life=h).fit(train).evaluate(test) for h in ("auto", None))
    assert timed["ndcg"] > 0.95 * plain["ndcg"]


def assert_equal_for_all_tasks(model, fitted, history):
    for task in TASKS:
        lists = model.recommend(range(5, 50), history=history, **task)
        assert_equal_lists(lists, fitted.recommend(range(5, 50), **task))


@pytest.mark.parametrize("keep", [True, False])
@pytest.mark.parametrize("kind", READING)
def test_forget_learns_repeats_as_a_fit_without_the_ids_does(kind, keep):
    log = log_of(kind)
    if keep and "timestamp" in log:  # A model keeps the single events of only a pair's last weeks.
        log = log.assign(timestamp=10**9 + log.timestamp // 3)
    rest = events_of(kind, log[(log.user != 3) & (log.item != 5)])
    model = BlockSVD(16, keep_ratings=keep).fit(events_of(kind, log))
    model.forget([3], [5], history=None if keep else events_of(kind, log))
    assert_equal_for_all_tasks(model, BlockSVD(16).fit(rest), None if keep else rest)


@pytest.mark.parametrize("history_has_batch", [True, False])
@pytest.mark.parametrize("kind", READING)
def test_a_refit_without_kept_events_learns_the_repeats_of_the_batch(kind, history_has_batch):
    log = log_of(kind)
    is_early = log.groupby("user").cumcount() < 9
    early, whole = events_of(kind, log[is_early]), events_of(kind)
    model = BlockSVD(16, keep_ratings=False).fit(early)
    model.update(events_of(kind, log[~is_early]), history=whole if history_has_batch else early)
    assert model.last_update_.refitted
    assert_equal_for_all_tasks(model, model_of(kind), whole)


@pytest.mark.parametrize("kind", ["times", "positions"])
def test_an_event_without_a_time_is_its_users_latest(kind):
    log, model = log_of(kind), copy.copy(model_of(kind))
    user = log.user[log.iloc[:, 2].idxmax()]  # whose last event is later than the model's present
    seen = set(log.item[log.user == user])
    unseen = [item for item in range(0, N_ITEMS - 1, 10) if not {item, item + 1} & seen]
    for item in unseen[:3]:
        model.update(pd.DataFrame({"user": [user], "item": [item]}))
        assert model.recommend(user, 1, by="next")["item"][0] == item + 1


@pytest.mark.parametrize("older_file", [False, True])
def test_totals_with_a_last_time_still_list_repeats(older_file):
    log = log_of("times")
    pairs = log.groupby(["user", "item"]).timestamp
    totals = pairs.agg(rating="size", timestamp="max").reset_index()
    model = BlockSVD(16, method="implicit").fit(totals)
    if older_file:  # Like a file of 0.3.0, it does not know the events behind its totals.
        fitted = model._fitted()
        model._set_model(fitted.with_side(0, replace(fitted.users, recent_events=None)))
        again = log.groupby("user").head(1)[:10].assign(timestamp=10**9 + 10**7 + 10**5)
        assert model.update(again).last_update_.refitted
    favourites = totals.loc[totals.rating >= 4, ["user", "item"]]
    assert len(model.recommend(exclude_seen=False).merge(favourites)) > 0.9 * len(favourites)
