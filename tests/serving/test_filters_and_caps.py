"""Filters, caps, diversity and marks, against a walk down the whole ranking."""

import io
import json
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import FORMATS, clicks
from hypothesis import given, settings
from hypothesis import strategies as st

from bsvd_dask import BlockSVD, load
from bsvd_dask.data import batches
from bsvd_dask.errors import InputError, InputWarning

N_ITEMS = 260  # The last 20 have only features.
CLICKS = clicks(150, 240, 14)
LOGS = {"events": CLICKS, "ratings": CLICKS.assign(rating=1 + (CLICKS.item + CLICKS.user) % 5)}
USERS = [0, 1, 2, 3, 4, 900]  # The last is unknown.
MARKS = pd.DataFrame(
    [(u, i) for u in USERS for i in range(u % 7, N_ITEMS, 7)], None, ["user", "item"]
)


def make_catalogue():
    rng, ids = np.random.default_rng(0), np.arange(N_ITEMS)
    return pd.DataFrame(
        {
            "item": ids,
            "kind": [f"k{i % 5}" for i in ids],  # as the users' tastes go
            "brand": rng.choice(["giant", "b", "c", "d", None], N_ITEMS, p=[0.9, *[0.025] * 4]),
            "tags": [
                "|".join(rng.choice(list("abcdefgh"), rng.integers(1, 4), False)) for _ in ids
            ],
            "price": rng.choice([0.5, 9.99, 10, 1e3, 1e3 + 1, np.nan, *rng.random(40)], N_ITEMS),
            "maker": [f"{'ABCDEFG'[i % 7]}old {'HIJKLM'[i % 6]}ome" for i in ids],
            "series": [f"The long saga of volume {i % 9}" for i in ids],
        }
    )


CATALOGUE = make_catalogue()


@cache
def model_of(kind):
    return BlockSVD(8).fit(LOGS[kind], item_features=CATALOGUE)


@cache
def marked(kind):
    return (
        BlockSVD(8)
        .fit(LOGS[kind], item_features=CATALOGUE)
        .mark_seen(MARKS.assign(rating=4) if kind == "ratings" else MARKS)
    )


def greedy(ranking, n, max_per, catalogue=CATALOGUE):
    """The rule of `max_per`, on a whole ranking."""
    taken, counts = [], Counter()
    cells = {
        column: dict(zip(catalogue.item, catalogue[column], strict=True)) for column in max_per
    }
    for item in ranking:
        own = [(column, cells[column].get(item)) for column in max_per]
        values = [(c, tag) for c, cell in own if pd.notna(cell) for tag in str(cell).split("|")]
        if len(taken) < n and all(counts[value] < max_per[value[0]] for value in values):
            taken.append(item)
            counts.update(values)
    return taken


def of_owner(lists, owner):
    own = lists[lists.iloc[:, 0] == owner]
    assert own["rank"].tolist() == list(range(1, len(own) + 1))
    return own.iloc[:, 1].tolist()


@settings(max_examples=60)
@given(
    kind=st.sampled_from(list(LOGS)),
    n=st.sampled_from([1, 4, 10, 300]),
    max_per=st.dictionaries(st.sampled_from(list(CATALOGUE)[1:]), st.integers(1, 3), max_size=3),
    in_stock=st.sampled_from([1, 0.7, 0.1]),
    min_ratings=st.sampled_from([None, 1]),
    exclude_seen=st.booleans(),
    seed=st.integers(0, 99),
)
def test_lists_follow_the_greedy_rule(kind, n, max_per, in_stock, min_ratings, exclude_seen, seed):
    plain, model, draws = (
        model_of(kind),
        marked(kind),
        np.random.default_rng(seed).random((2, N_ITEMS)),
    )
    stock, banned = np.flatnonzero(draws[0] < in_stock), np.flatnonzero(draws[1] < 0.2)
    passing = (set(stock) - set(banned)) & set(CLICKS.item if min_ratings else stock)
    rules = {"exclude_items": banned, "min_ratings": min_ratings, "max_per": max_per}
    options = rules | {"items": stock, "exclude_seen": exclude_seen}

    def expected(ranking, left_out=()):
        return greedy([i for i in ranking if i in passing and i not in left_out], n, max_per)

    rankings = plain.recommend(USERS, N_ITEMS, exclude_seen=exclude_seen)
    lists, diverse = (model.recommend(USERS, n, diversity=d, **options) for d in (0, 0.7))
    pairs = pd.DataFrame([(u, i) for u in USERS for i in range(N_ITEMS)], columns=["user", "item"])
    ordered, reranked = (
        plain.rerank(pairs, exclude_seen=exclude_seen),
        model.rerank(pairs, n, **options),
    )
    for user in USERS:
        ranking, marks = of_owner(rankings, user), set(MARKS.item[MARKS.user == user])
        assert of_owner(lists, user) == expected(ranking, marks)
        assert of_owner(reranked, user) == expected(
            of_owner(ordered, user), marks if exclude_seen else ()
        )
        # A diverse list keeps to the rules, and is short only if no further item does.
        varied = of_owner(diverse, user)
        assert varied == expected(dict.fromkeys(varied + ranking), marks)
        assert set(varied) <= set(ranking)

    visitor = {1: 5, 6: 4}
    ranking = plain.recommend_for(visitor, N_ITEMS, exclude_seen=exclude_seen).item
    assert model.recommend_for(visitor, n, **options).item.tolist() == expected(ranking)
    near = model.similar_items(3, n, among=stock, **rules).neighbor.tolist()
    assert near == expected(plain.similar_items(3, N_ITEMS).neighbor)


def test_caps_that_never_bind_leave_diverse_lists_as_they_are():
    model = model_of("events")
    capped = model.recommend(diversity=0.5, max_per={"kind": 10})
    pd.testing.assert_frame_equal(capped, model.recommend(diversity=0.5))


def assert_capped(model, max_per, catalogue=CATALOGUE, **options):
    rankings = model.recommend(USERS, 1000, **options)
    lists = model.recommend(USERS, 30, max_per=max_per, **options)
    for user in USERS:
        assert of_owner(lists, user) == greedy(of_owner(rankings, user), 30, max_per, catalogue)


def test_caps_follow_changes_and_files(tmp_path):
    model = BlockSVD(8).fit(CLICKS, item_features=CATALOGUE[:250])
    model.fold_in(item_features=CATALOGUE[250:])
    prices = CATALOGUE[["item", "price"]][::2].assign(price=lambda f: 5000.0 + f.item % 3)
    model.update(pd.DataFrame({"user": [1], "item": [777]}), item_features=prices)
    model.update(item_features=prices.assign(price=prices.price + (prices.item == 0) / 2))
    changed = CATALOGUE.copy()
    changed.loc[prices.index, "price"] = prices.price + (prices.item == 0) / 2
    model.save(tmp_path / "m.bsvd")
    refitted = load(tmp_path / "m.bsvd").forget(items=5)
    for each in model, load(tmp_path / "m.bsvd", mmap=True), refitted:
        for max_per in {"price": 1}, {"series": 1}, {"brand": 2, "tags": 3}:
            assert_capped(each, max_per, changed)


def test_a_model_of_0_3_0_caps_its_categories_and_refuses_its_numbers():
    model = load(FORMATS / "0.3.0/biased-with-features.bsvd")
    report = model.feature_report_.query("side == 'item'").groupby("taken_as").column.first()
    column = report.get("category", report.get("tags"))
    assert (
        0
        < len(model.recommend_for(None, 50, max_per={column: 1}))
        < len(model.recommend_for(None, 50))
    )
    with pytest.raises(InputError, match="Fit it again"):
        model.recommend(max_per={report["number"]: 1})


def test_a_cluster_gives_the_same_lists_and_scores(client, monkeypatch):
    model, options = marked("events"), {"max_per": {"kind": 2, "tags": 4}, "exclude_items": [1, 2]}
    test = clicks(150, 240, 3, seed=1)

    def results():
        lists = model.recommend(**options), model.similar_items(**options)
        return (
            *lists,
            model.rerank(test, **options),
            pd.DataFrame([model.evaluate(test, **options)]),
        )

    local = results()
    monkeypatch.setattr(batches, "_ENTRIES", 2**12)
    monkeypatch.setattr("bsvd_dask.engine.runner.Runner.for_job", lambda self, *_, **__: self)
    for one, other in zip(local, results(), strict=True):
        pd.testing.assert_frame_equal(one, other)


STOCK_FILES = [
    "7\n30\n112\n",
    "\ufeffArtikel\r\n7\r\n30\r\n\r\n112",
    "sku,qty\n7,1\n30,2\n112,2\n",
    "7;4\n30;4\n112;9\n",
    ",warehouse,name,product_id\n0,1,Mug,7\n1,1,Red hat,30\n2,2,Pen,112\n",
    '[{"id": 7}, {"id": 30}, {"id": 112}]',
    "7,30,112,7",
    ",0\n0,7\n1,30\n2,112\n",
]


@pytest.mark.parametrize("text", STOCK_FILES)
def test_a_filter_reads_a_stock_file(text, tmp_path):
    (path := tmp_path / "stock.txt").write_text(text, encoding="utf-8")
    model = model_of("events")
    assert set(model.recommend(900, items=path).item) == {7, 30, 112}
    assert set(model.item_ids_) - set(model.recommend(900, 999, exclude_items=path).item) == {
        7,
        30,
        112,
    }


def test_a_filter_reads_tables_and_ids_of_any_spelling(tmp_path):
    names = {0: "POST", 1: "Blue mug", 2: "Heat, The", 3: "007"}
    model = BlockSVD(4).fit(CLICKS.assign(item=[names.get(i, f"A{i}") for i in CLICKS.item]))
    table = pd.DataFrame({"code": list(names.values())})
    table.to_csv(tmp_path / "quoted.csv", index=False)
    table.assign(left=3).to_parquet(tmp_path / "stock.parquet")
    table.assign(left=3).to_csv(tmp_path / "bare.csv", index=False, header=False)
    (tmp_path / "lines.txt").write_text("\n".join(names.values()))
    for stock in table, table.assign(left=3).set_index("code"), *tmp_path.iterdir():
        assert set(model.recommend("nobody", items=stock).item) == set(names.values()), stock
    assert set(model_of("events").recommend(900, items=pd.DataFrame({"x": [50, 60]})).item) == {
        50,
        60,
    }


@pytest.mark.parametrize("text", ["", "sku\n", "sku,qty\n"])
def test_an_empty_file_excludes_nothing_and_is_no_stock(text, tmp_path):
    (path := tmp_path / "none.csv").write_text(text)
    assert len(model_of("events").recommend(1, exclude_items=path)) == 10
    with pytest.raises(InputError, match="matches no item"):
        model_of("events").recommend(1, items=path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"items": []}, "matches no item"),
        ({"items": ["A7"]}, "matches no item"),
        ({"exclude_items": "stock.csv"}, "pathlib.Path"),
        ({"exclude_items": pd.DataFrame({"sku": ["A7"], "qty": [3]})}, "no id in common"),
        ({"items": [7], "exclude_items": [7]}, "No item passes items and exclude_items"),
        ({"min_ratings": 999}, "No item passes"),
        ({"max_per": {"colour": 1}}, "no column"),
        ({"max_per": {"brand": 0}}, "max_per must be"),
        ({"max_per": "brand"}, "a number for each column"),
    ],
)
def test_rules_that_cannot_be_meant_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        model_of("events").recommend(1, **options)


def test_rerank_filters_candidates_that_the_model_lacks():
    pairs = pd.DataFrame({"user": 1, "item": [7, 8, 501, 502, 503]})
    for options, kept in (
        ({"items": [7, 501, 502], "exclude_items": [502]}, {7, 501}),
        ({"exclude_items": [8, 503], "max_per": {"kind": 1}}, {7, 501, 502}),
    ):
        with pytest.warns(InputWarning):
            assert set(model_of("events").rerank(pairs, **options).item) == kept


def test_evaluate_scores_the_filtered_lists_on_the_items_that_pass():
    model, test = model_of("events"), clicks(150, 240, 6, seed=1).drop_duplicates()
    options = {"items": CATALOGUE[CATALOGUE.item % 3 > 0], "max_per": {"kind": 3}}
    scores, lists = model.evaluate(test, **options), model.recommend(**options)
    assert scores == marked("events").evaluate(test, **options)
    fresh = test.merge(CLICKS.drop_duplicates(), how="left", indicator=True).query(
        "_merge != 'both'"
    )
    relevant = fresh[fresh.item % 3 > 0].groupby("user").item.agg(set)
    recalls = [len(own & set(of_owner(lists, u))) / len(own) for u, own in relevant.items()]
    assert scores["recall"] == pytest.approx(np.mean(recalls))

    popular = (
        CLICKS.drop_duplicates()
        .item.value_counts()
        .sort_index()
        .sort_values(ascending=False, kind="stable")
    )
    gains, discounts = [], 1 / np.log2(np.arange(2, 12))
    for user, own in relevant.items():
        seen = set(CLICKS.item[CLICKS.user == user])
        listed = greedy([i for i in popular.index if i % 3 and i not in seen], 10, {"kind": 3})
        gains.append(discounts[np.isin(listed, list(own))].sum() / discounts[: len(own)].sum())
    assert scores["baseline_ndcg"] == pytest.approx(np.mean(gains))


def test_the_baseline_of_repeats_keeps_to_filters_and_caps():
    own = pd.DataFrame(
        {"user": 5, "item": [i for i in range(0, 100, 5) for _ in range(3)] + [1, 1]}
    )
    model = BlockSVD(4).fit(pd.concat([CLICKS[CLICKS.user != 5], own]), item_features=CATALOGUE)
    test = pd.DataFrame({"user": [5], "item": [1]})

    def ndcg(**options):
        return model.evaluate(test, n=2, exclude_seen=False, **options)["repeat_baseline_ndcg"]

    assert (ndcg(), ndcg(items=[1, 2, 3])) == (0, 1)
    assert ndcg(max_per={"kind": 1}) == pytest.approx(1 / np.log2(3))


def test_the_commands_take_files_and_caps(bsvd):
    model = model_of("events")
    model.save("e.bsvd")
    CATALOGUE[::2].to_csv("stock.csv", index=False)
    Path("gone.txt").write_text("0\n2\n")
    CLICKS.to_csv("pairs.csv", index=False)
    flags = "--items stock.csv --exclude-items gone.txt --exclude-item 4 --max-per kind=2"
    rules = {"exclude_items": [0, 2, 4], "max_per": {"kind": 2}}
    options = rules | {"items": range(0, N_ITEMS, 2)}
    for line, expected in {
        "recommend e.bsvd": model.recommend(**options),
        "rerank e.bsvd pairs.csv": model.rerank(CLICKS, **options),
        "similar e.bsvd --item 1": model.similar_items(1, among=options["items"], **rules),
    }.items():
        found = pd.read_csv(io.StringIO(bsvd(f"{line} {flags}").out))
        assert found.iloc[:, :3].equals(expected.iloc[:, :3])
    scores = json.loads(bsvd(f"evaluate e.bsvd pairs.csv --include-seen --json {flags}").out)
    assert scores == model.evaluate(CLICKS, exclude_seen=False, **options)
    assert "matches no item" in bsvd("recommend e.bsvd --item x --out o.csv", 2).err
    assert not Path("o.csv").exists()
    bsvd("recommend e.bsvd --items stock.csv --out stock.csv", 2)
