"""Types of event, returns and the scale of weights, through every call on a model."""

import copy
import json
import os
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_lists, clicks
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import KFold

from bsvd_dask import BlockSVD, cross_validate, load, read_ratings, tune, write_report
from bsvd_dask.item_item import matrix as list_matrix

DAY = 86400
WEIGHTS = {"view": 1, "buy": 100, "dislike": -100}
OPTIONS = {"event_weights": WEIGHTS, "seen_events": ["buy"]}
FLAGS = " ".join(f"--event-weight {name}={w}" for name, w in WEIGHTS.items()) + " --seen-event buy"
PAIRS = clicks()  # A user's items mostly have the user's id modulo 5.
BUYS = PAIRS.assign(event="buy")


def rows(user, event, items):
    return pd.DataFrame({"user": user, "item": items, "event": event})


def with_views(buys, each=5):
    """Add views of random items, at the times of the purchases."""
    views = pd.concat([buys] * each).assign(event="view")
    views["item"] = np.random.default_rng(0).choice(buys.item.unique(), len(views))
    return pd.concat([buys, views], ignore_index=True)


LOG = pd.concat(
    [
        with_views(BUYS[800:]),
        rows(900, "buy", [1, 6]),
        rows(900, "dislike", [2, 7, 12, 17, 22]),
        rows(901, "buy", [1, 6]),
        rows(902, "view", [3, 8, 13]),
    ],
    ignore_index=True,
)


@pytest.fixture(scope="module")
def model():
    return BlockSVD(16).fit(read_ratings(LOG, **OPTIONS))


def listed(model, user, **options):
    return set(model.recommend(user, 1000, **options).item)


def kept(model):
    """The total, the types and any time of each pair that a model holds."""
    rated = model._model.users.rated
    pairs = zip(model.user_ids_[rated.rows], model.item_ids_[rated.indices], strict=True)
    values = zip(rated.data.round(4), *rated.arrays[2:], strict=True)
    return dict(zip(pairs, values, strict=True))


def test_a_dislike_is_never_listed_and_pushes_its_kind_down(model):
    everything = model.recommend(900, 1000, exclude_seen=False)
    assert set(model.item_ids_) - set(everything.item) == {2, 7, 12, 17, 22}
    assert (everything.item[-10:] % 5 == 2).all()
    assert model.rerank([(900, 2), (900, 1)]).item.tolist() == [1]
    shares = model.explain(900, 27, None).set_index("item").contribution
    assert (shares[[2, 7, 12, 17, 22]] < 0).all()


def test_only_some_types_count_as_seen_also_in_the_file_and_the_export(model, tmp_path):
    model.save(tmp_path / "m.bsvd")
    loaded = load(tmp_path / "m.bsvd")
    assert listed(loaded, 902) == set(model.item_ids_)
    assert set(model.item_ids_) - listed(loaded, 901) == {1, 6}
    assert loaded.recommend().equals(model.recommend())
    with pytest.warns(UserWarning, match="reveals"):
        loaded.export(tmp_path / "e.npz", lists=True)
    assert np.diff(np.load(tmp_path / "e.npz")["seen_indptr"])[-3:].tolist() == [7, 2, 0]


def test_a_weight_acts_in_proportion_and_a_visitor_has_the_heaviest_type(model):
    np.testing.assert_allclose(model.recommend_for([1, 6]).score, model.recommend(901).score, 1e-6)
    light, full = (
        model.explain({1: 1, 6: n}, 11).set_index("item").contribution for n in (0.01, 1)
    )
    assert light[6] / light[1] == pytest.approx(0.01 * full[6] / full[1], rel=1e-3)


@pytest.mark.parametrize("sampled", [False, True])
def test_light_random_views_do_not_spoil_the_lists(sampled, monkeypatch):
    if sampled:
        monkeypatch.setattr(list_matrix, "_MIN_PRODUCTS", 0)
        monkeypatch.setattr(list_matrix, "_PRODUCTS_PER_PAIR", 4)
    plain = BlockSVD(16).fit(PAIRS[800:]).evaluate(PAIRS[:800])
    model = BlockSVD(16).fit(
        read_ratings(with_views(BUYS[800:]), **OPTIONS | {"event_weights": {"view": 1, "buy": 100}})
    )
    scores = model.evaluate(with_views(BUYS[:800]))
    assert scores["ranked_users"] == plain["ranked_users"]
    assert scores["ndcg"] > 0.9 * plain["ndcg"]


def test_a_view_does_not_renew_a_purchase():
    log = pd.concat([rows(1, "buy", [1]), rows(1, "view", [1, 2, 2]), rows(2, "dislike", [1])])
    log["timestamp"] = 10**9 + np.arange(5)
    held = kept(BlockSVD().fit(read_ratings(log, **OPTIONS)))
    assert [time - 10**9 for _, time, _ in held.values()] == [0, 3, 4]


def test_hits_are_of_the_heaviest_type_unless_others_are_named(model):
    test = pd.concat([rows(901, "view", [11]), rows(902, "buy", [3]), rows(900, "dislike", [27])])
    n_ranked = [
        model.evaluate(test, liked=liked)["ranked_users"]
        for liked in (None, "view", ["view", "buy"])
    ]
    assert n_ranked == [1, 1, 2]
    assert model.evaluate(test, n=1000)["recall"] == 1  # a viewed item is still a target
    for liked in ("dislike", ["cart"], [], 3):
        with pytest.raises(ValueError, match="The model has 'buy', 'view'"):
            model.evaluate(test, liked=liked)


def test_a_return_cancels_its_purchase_and_pushes_nothing_down():
    own = [(900, 1, 0.1), (900, 1, 0.2), (900, 1, -0.3), (901, 2, -5), (901, 3, 1), (902, 3, 1)]
    log = pd.concat([PAIRS.assign(count=1), pd.DataFrame(own, columns=["user", "item", "count"])])
    model = BlockSVD(16, method="implicit").fit(log)
    popular = model.recommend_for(None, exclude_items=[1])
    assert model.recommend(900, reasons=True).because.isna().all()
    assert model.recommend(900).item.tolist() == popular.item.tolist()
    assert (1 in listed(model, 900), 1 in listed(model, 900, exclude_seen=False)) == (False, True)
    assert 2 not in listed(model, 901, exclude_seen=False)
    assert 2 not in set(model.recommend_for({2: -1}, 1000, exclude_seen=False).item)
    np.testing.assert_allclose(*(model.recommend(u, exclude_items=[2]).score for u in (901, 902)))
    with pytest.raises(ValueError, match="nothing to learn from"):
        BlockSVD(method="implicit").fit([(1, 1, -1), (2, 1, -2)])


@pytest.mark.parametrize("scale", [2.0**-10, 2.0**20])
def test_the_scale_of_counts_changes_no_list(scale):
    def lists(scale):
        log = PAIRS.assign(count=(1 + PAIRS.item % 3) * scale)
        model = BlockSVD(16, method="implicit").fit(log[50:]).update(log[:50])
        before = [
            model.recommend(),
            model.recommend_for([1, 1, 7]),
            model.recommend_for({1: scale}),
        ]
        return pd.concat([*before, model.forget(3).recommend()])

    assert lists(scale).equals(lists(1))


def test_the_scale_of_weights_changes_no_list_and_other_ratios_are_refused(model):
    scaled = OPTIONS | {"event_weights": {name: w / 1000 for name, w in WEIGHTS.items()}}
    assert BlockSVD(16).fit(read_ratings(LOG, **scaled)).recommend().equals(model.recommend())
    batch = LOG[-20:]
    updated = [copy.copy(model).update(each) for each in (batch, read_ratings(batch, **scaled))]
    assert kept(updated[0]) == kept(updated[1]) != kept(model)
    others = read_ratings(batch, event_weights=WEIGHTS | {"view": 2}), read_ratings(LOG[-3:])
    for other in others:
        with pytest.raises(ValueError, match="other weights than the model's"):
            copy.copy(model).update(other)


EVENTS = st.tuples(
    st.integers(0, 2), st.integers(0, 2), st.sampled_from([*WEIGHTS]), st.sampled_from([1, 2, -1])
)


@pytest.mark.filterwarnings("ignore:No row has the type")
@pytest.mark.parametrize("clock", ["timestamp", "position"])
@settings(max_examples=10)
@given(st.lists(st.lists(EVENTS, min_size=1), min_size=1, max_size=3))
def test_updates_and_replays_hold_what_one_fit_would(clock, nights):
    step = 10 * DAY if clock == "timestamp" else 10**11
    tables = [
        pd.DataFrame(night, columns=["user", "item", "event", "count"]).assign(
            **{clock: 10**9 + n * step}
        )
        for n, night in enumerate([[(0, 0, "buy", 1)], *nights])
    ]
    options = OPTIONS | {clock: clock}
    model = BlockSVD().fit(read_ratings(tables[0], **options))
    for table in tables[1:]:
        model.update(table).update(tables[1])
    assert kept(model) == kept(BlockSVD().fit(read_ratings(pd.concat(tables), **options)))
    assert np.isfinite(model.recommend(exclude_seen=False).score).all()


@pytest.mark.parametrize("holds_batch", [False, True])
def test_a_later_return_counts_once_with_a_history(holds_batch):
    log = LOG.assign(count=1)
    batch = pd.concat(
        [rows(901, "buy", [1]).assign(count=-1), rows(901, "view", [6]).assign(count=1)]
    )
    whole = pd.concat([log, batch])
    model = BlockSVD(16, keep_ratings=False).fit(read_ratings(log, **OPTIONS))
    before = model._model.parts[0].likes.copy()
    model.update(batch, history=whole if holds_batch else log)
    assert (model._model.parts[0].likes - before)[[1, 6]] == pytest.approx([-1, 0], abs=1e-4)
    assert model.explain(901, 11, history=whole).set_index("item").contribution[1] == 0


def test_types_last_through_fold_in_forget_and_marks(model):
    changed = copy.copy(model).fold_in(pd.concat([rows(950, "view", [3]), rows(950, "buy", [8])]))
    assert set(model.item_ids_) - listed(changed, 950) == {8}
    expected = BlockSVD(16).fit(read_ratings(LOG.query("user != 5"), **OPTIONS))
    assert_same_lists(changed.forget([5, 950]).recommend(), expected.recommend())
    assert 4 not in listed(changed.mark_seen([(902, 4)]), 902)


def test_a_cluster_weighs_types_as_threads_do(model, client):
    lazy = read_ratings(dd.from_pandas(LOG, 3), client=client, **OPTIONS)
    remote = BlockSVD(16, client=client).fit(lazy)
    assert_same_lists(remote.recommend(history=lazy), model.recommend())
    test = with_views(BUYS[:800])
    scores = remote.evaluate(dd.from_pandas(test, 2), history=lazy)
    assert scores["ndcg"] == pytest.approx(model.evaluate(test)["ndcg"], rel=1e-3)


def test_experiments_keep_the_types(model, tmp_path):
    events = read_ratings(LOG, **OPTIONS)
    assert events.to_pandas().astype(LOG.dtypes).equals(LOG)
    for cv in (2, KFold(2, shuffle=True, random_state=0)):
        assert (cross_validate(BlockSVD(16), events, cv).ndcg > 0.1).all()
    assert listed(tune(BlockSVD(), events, n_trials=2).model, 902) == set(model.item_ids_)
    write_report(model, tmp_path / "r.html", BUYS[:800])
    assert "buy 100, dislike -100, view 1" in (tmp_path / "r.html").read_text()


def test_positions_give_an_order_and_nothing_else():
    log = PAIRS.assign(position=PAIRS.groupby("user").cumcount() ** 9)
    events = read_ratings(log, position="position")
    _, last = events.split(per_user=1, by="time")
    assert last.to_pandas().position.sum() == log.groupby("user").position.max().sum()
    model = BlockSVD(16).fit(events)
    evenly = read_ratings(log.assign(position=log.groupby("user").cumcount()), position="position")
    assert model.recommend().equals(BlockSVD(16).fit(evenly).recommend())
    assert "recent_baseline_ndcg" not in model.evaluate(clicks(seed=1).assign(position=1))
    assert model.update(log[:100]).last_update_.skipped_ratings == 100
    with pytest.raises(ValueError, match="have positions"):
        model.update(read_ratings(PAIRS.assign(timestamp=10**9)))
    with pytest.raises(ValueError, match="needs the events' times"):
        BlockSVD(half_life=7).fit(events)


@pytest.mark.parametrize("column", ["", "--event-column kind", "--event-column 2"])
def test_the_commands_take_types(bsvd, column):
    LOG.rename(columns={"event": "kind" if column else "event"}).to_csv("log.csv", index=False)
    options = f"{FLAGS} {column}"
    assert "--event-weight" in bsvd(f"split log.csv --train a.csv --test b.csv {options}").err
    assert "--event-weight buy=" in bsvd("train a.csv --out m", 2).err
    assert "epochs" not in bsvd(f"train a.csv --out m {options}").out
    assert "ratings" not in bsvd("evaluate m b.csv").out
    plain, same, views = (
        json.loads(bsvd(f"evaluate m b.csv --json {more}").out)["ndcg"]
        for more in ("", options, "--liked view")
    )
    assert plain == same > 2 * views


def test_a_held_out_view_is_not_marked_as_seen(bsvd):
    LOG.to_csv("log.csv", index=False)
    bsvd(f"train log.csv --out m --test-size 0.5 {FLAGS}")
    model, bought = load("m"), LOG.query("user == 9 and event == 'buy'").item
    assert set(model.item_ids_) - listed(model, 9) == set(bought)


def test_a_light_view_does_not_displace_a_new_items_features():
    kinds = pd.DataFrame({"item": [*PAIRS.item.unique(), 1000, 1005]})
    kinds["kind"] = "kind " + (kinds.item % 5).astype(str)
    log = pd.concat([LOG, rows(range(10), "view", 1000)])
    model = BlockSVD(16).fit(read_ratings(log, **OPTIONS), item_features=kinds)
    viewed, new = model.predict([(100, 1000), (100, 1005)])
    assert viewed == pytest.approx(new, rel=0.2)
    assert new > model.recommend(100, 1000).score.median()


@pytest.mark.skipif("BSVD_DATA" not in os.environ, reason="needs the real data sets")
@pytest.mark.filterwarnings("ignore::bsvd_dask.errors.InputWarning")
def test_random_views_cost_online_retail_under_5_percent():
    lines = pd.read_csv(Path(os.environ["BSVD_DATA"]) / "online-retail.csv.gz")
    lines = lines.dropna(subset="CustomerID").query("Quantity > 0")
    buys = rows(lines.CustomerID, "buy", lines.StockCode)
    buys["timestamp"] = pd.to_datetime(lines.InvoiceDate)

    def ndcg(log):
        test = log.query("'2011-11-01' <= timestamp < '2011-11-29'")
        train = read_ratings(log.query("timestamp < '2011-11-01'"), **OPTIONS)
        return BlockSVD().fit(train).evaluate(test)["ndcg"]

    assert ndcg(with_views(buys)) > 0.95 * ndcg(buys)
