"""Steering, explaining, re-ranking and exporting lists, and serving them from a mapped file."""

import io
import json
import logging
import pickle
import runpy
import subprocess
import sys
import threading
import zipfile
from functools import cache
from urllib.error import HTTPError
from urllib.request import urlopen

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from helpers import FORMATS, ROOT, clicks, with_tastes, with_times
from hypothesis import given
from hypothesis import strategies as st
from werkzeug.serving import make_server

from bsvd_dask import BlockSVD, load
from bsvd_dask.data import batches
from bsvd_dask.datasets import make_events, make_ratings
from bsvd_dask.errors import InputError, InputWarning
from bsvd_dask.factors.part import Factors
from bsvd_dask.io.archive import is_mapped
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.kernels.cpu.sorting import best_first
from bsvd_dask.scores.index import TopKIndex

EXAMPLES = ROOT / "examples"
RATINGS = make_ratings(120, 150, 3000)
CLICKS = clicks(150, 150)
WORDS = CLICKS.assign(user="u" + CLICKS.user.astype(str), item="i" + CLICKS.item.astype(str))
KINDS = {
    "ratings": (RATINGS, {}),
    "events": (CLICKS, {"n_factors": 16}),
    "text ids": (WORDS, {"n_factors": 16}),
    "temporal": (with_times(RATINGS), {"method": "temporal"}),
    "no list model": (RATINGS, {"ranking": False}),
}
WITH_LISTS = [kind for kind in KINDS if kind != "no list model"]


@cache
def model_of(kind, **changes):
    data, parameters = KINDS[kind]
    return BlockSVD(**parameters | changes).fit(data)


def all_pairs(model, users):
    pairs = pd.MultiIndex.from_product([users, model.item_ids_], names=["user", "item"])
    return pairs.to_frame(index=False).sample(frac=1, random_state=0, ignore_index=True)


def assert_equal_lists(one, other):
    pd.testing.assert_frame_equal(one, other, rtol=1e-6, atol=1e-6)


# Steering


@pytest.mark.parametrize("kind", ["ratings", "events"])
def test_popularity_moves_lists_from_the_tail_to_the_head(kind):
    # In `RATINGS` users choose items by popularity alone, so its lists are at the head already.
    pairs = CLICKS.drop_duplicates(["user", "item"])
    data = pairs.assign(rating=(pairs.user + pairs.item) % 3 + 3) if kind == "ratings" else CLICKS
    model, counts = BlockSVD(16).fit(data), data.item.value_counts()
    default = model.recommend()
    means = [counts[model.recommend(popularity=p).item].mean() for p in (-1, -0.5, 0, 0.5, 1)]
    assert (np.diff(means) > 0).all()
    pd.testing.assert_frame_equal(model.recommend(popularity=0), default)
    assert model.recommend(-5, popularity=-1).score.nunique() > 1
    assert len(pickle.loads(pickle.dumps(model)).recommend(popularity=-1)) == len(default)


def test_diversity_is_maximal_marginal_relevance():
    model, counts = model_of("events"), CLICKS.item.value_counts()
    near = model.similar_items(n=1000)
    shrinkage = (counts / (counts + 20))[near.neighbor].to_numpy()
    cosine = near.assign(score=near.score / shrinkage).set_index(["item", "neighbor"]).score
    for user in model.user_ids_[:3]:
        pool = model.recommend(user, 100).set_index("item").score
        relevance, chosen = (pool - pool.min()) / (pool.max() - pool.min()), [pool.index[0]]
        while len(chosen) < 6:
            rest = relevance.drop(chosen)
            redundancy = [max(0, *(cosine[old, new] for old in chosen)) for new in rest.index]
            chosen.append((0.4 * rest / 3 - 0.6 * np.array(redundancy)).idxmax())
        found = model.recommend(user, 6, diversity=0.6)
        assert found.item.tolist() == chosen != pool.index[:6].tolist()
        assert found.score.tolist() == pool[chosen].tolist()
        assert found["rank"].tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("kind", KINDS)
def test_diversity_keeps_to_the_filters(kind):
    model = model_of(kind)
    allowed, users = model.item_ids_[:3], [*model.user_ids_[:20], "stranger"]
    plain, diverse = (model.recommend(users, items=allowed, diversity=d) for d in (0, 1))
    assert set(zip(plain.user, plain.item, strict=True)) == set(
        zip(diverse.user, diverse.item, strict=True)
    )
    assert model.recommend([], diversity=0.5).empty


def test_a_visitor_is_steered_as_a_user_is():
    model, options = model_of("events"), {"popularity": -0.5, "diversity": 0.3, "reasons": True}
    visitor = model.recommend_for(CLICKS.item[CLICKS.user == 3].tolist(), **options)
    assert_equal_lists(visitor.assign(user=3), model.recommend(3, **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"popularity": 1.5}, "from -1 to 1"),
        ({"popularity": float("nan")}, "from -1 to 1"),
        ({"diversity": -0.1}, "from 0 to 1"),
        ({"diversity": "high"}, "from 0 to 1"),
        ({"popularity": -1, "by": "rating"}, "needs the list model"),
        ({"reasons": True, "by": "rating"}, "needs the list model"),
        ({"items": {1: [2, 3]}}, "rerank"),
        ({"exclude_items": {1: [2, 3]}}, "rerank"),
    ],
)
def test_bad_steering_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        model_of("ratings").recommend(1, **options)


@pytest.mark.parametrize("name", ["items", "exclude_items"])
def test_a_filter_warns_of_its_unknown_ids(name):
    with pytest.warns(InputWarning, match=f"2 of the ids in {name}") as caught:
        model_of("ratings").recommend(1, **{name: [1, 7001, 7002, 7001]})
    assert caught[0].filename == __file__


# Explaining


@pytest.mark.parametrize("popularity", [None, -0.6])
@pytest.mark.parametrize("kind", WITH_LISTS)
def test_an_explanation_sums_to_the_score(kind, popularity):
    model, data = model_of(kind), KINDS[kind][0]
    users = [*model.user_ids_[:4], "stranger"]
    for row in model.recommend(users, 2, popularity=popularity).itertuples():
        rows = model.explain(row.user, row.item, None, popularity=popularity)
        assert rows.contribution.sum() == pytest.approx(row.score, abs=1e-6)
        assert rows.item.iloc[-1] is None
        assert sorted(rows.item[:-1]) == sorted(data.item[data.user == row.user])
        assert rows.contribution[:-1].is_monotonic_decreasing
        top = model.explain(row.user, row.item, 3, popularity=popularity)
        assert top.item.tolist() == rows.item[:-1][:3].tolist()


def test_the_rest_of_a_score_is_only_popularity():
    model = model_of("events")
    assert len(model._model[ListModel].neighbors.data)
    popular = model.recommend_for(n=1000).set_index("item").score
    items = model.recommend(5, 20).item
    rests = np.array([model.explain(5, item, None).contribution.iloc[-1] for item in items])
    weight = np.linalg.lstsq(popular[items].to_numpy()[:, None], rests)[0]
    np.testing.assert_allclose(rests, weight * popular[items], atol=1e-5)


def test_the_reason_is_an_item_of_the_same_group():
    model = model_of("events")
    for item in model.recommend_for([0, 1], 6).item:
        assert model.explain([0, 1], item, 1).item[0] == item % 5


def test_a_visitors_explanation_sums_to_their_score():
    model, visitor = model_of("ratings"), {3: 5, 8: 1, 20: 4, "unknown": 5}
    best = model.recommend_for(visitor, 1)
    rows = model.explain(visitor, best.item[0], None)
    assert len(rows) == 4
    assert rows.contribution.sum() == pytest.approx(best.score[0], abs=1e-6)


@pytest.mark.parametrize("kind", ["ratings", "text ids"])
def test_a_reason_is_the_first_liked_item_of_the_explanation(kind, monkeypatch, tmp_path):
    monkeypatch.setattr("bsvd_dask.serving.explain._TERMS_AT_A_TIME", 500)
    data = with_tastes(RATINGS, 150) if kind == "ratings" else WORDS
    model = BlockSVD(16).fit(data)
    liked = data[data.rating >= data.rating.mean()] if "rating" in data else data
    titles = pd.DataFrame({"item": model.item_ids_, "title": [f"<{i}>" for i in model.item_ids_]})
    titles.to_csv(tmp_path / "t.csv", index=False)
    users, options = [*model.user_ids_[:6], "x"], {"reasons": True, "titles": tmp_path / "t.csv"}
    lists = model.recommend(users, 3, **options)
    for row in lists.itertuples():
        rows = model.explain(row.user, row.item, 1000)
        rows = rows[rows.item.isin(liked.item[liked.user == row.user]) & (rows.contribution > 0)]
        if row.because is None:
            assert pd.isna(row.because_title)
        else:
            assert (row.because, row.because_title) == (rows.item.iloc[0], f"<{row.because}>")
    assert lists.because.notna().any()
    model.recommend(users, 3, out=tmp_path / "l.parquet", **options)
    assert pd.read_parquet(tmp_path / "l.parquet").because_title.equals(lists.because_title)


def test_a_reason_adds_more_than_popularity_does():
    best_seller = [(user, 0) for user in range(0, 150, 2)]
    model, seen = BlockSVD(16).fit([*CLICKS.itertuples(index=False), *best_seller]), set()
    for visitor in ([1], [1, 2], [3, 8, 13, 4]):
        for row in model.recommend_for(visitor, 150, reasons=True).itertuples():
            rows = model.explain(visitor, row.item, None)
            lifts = rows.contribution.iloc[0] > max(rows.contribution.iloc[-1], 0)
            assert row.because == (rows.item[0] if lifts else None)
            seen.add((lifts, rows.contribution.iloc[0] > 0))
    assert {(True, True), (False, True)} <= seen


def test_cartoons_are_no_reason_for_pulp_fiction(real_data):
    model = BlockSVD().fit(real_data / "ml-latest-small.csv.gz")
    toy_story, finding_nemo, lion_king, pulp_fiction, aladdin, toy_story_2 = (
        1,
        6377,
        364,
        296,
        588,
        3114,
    )
    lists = model.recommend_for({toy_story: 5, finding_nemo: 5, lion_king: 5}, 100, reasons=True)
    reasons = lists.set_index("item").because[[pulp_fiction, aladdin, toy_story_2]]
    assert reasons.tolist() == [None, lion_king, toy_story]


@pytest.mark.parametrize("kind", ["ratings", "text ids"])
def test_a_repeat_is_called_one(kind, tmp_path):
    model, data = model_of(kind), KINDS[kind][0]
    options, own = (
        {"reasons": True, "exclude_seen": False},
        set(zip(data.user, data.item, strict=True)),
    )
    lists = model.recommend(**options)
    assert lists["repeat"].tolist() == [
        pair in own for pair in zip(lists.user, lists.item, strict=True)
    ]
    assert lists["repeat"].any()
    assert lists.because[lists["repeat"]].isna().all()
    model.recommend(out=tmp_path / "l.csv", **options)
    assert pd.read_csv(tmp_path / "l.csv")["repeat"].equals(lists["repeat"])
    assert "repeat" not in model.recommend(reasons=True)


def test_explain_refuses_what_it_cannot_explain():
    with pytest.raises(InputError, match="has not seen the item"):
        model_of("ratings").explain(1, 7001)
    with pytest.raises(InputError, match="one id"):
        model_of("ratings").explain(1, [1, 2])
    with pytest.raises(InputError, match="ranking=True"):
        model_of("no list model").explain(1, 1)


@pytest.mark.parametrize("kind", ["ratings", "events"])
def test_history_takes_the_place_of_kept_ratings(kind, tmp_path):
    model, data = model_of(kind, keep_ratings=False, n_neighbors=0), KINDS[kind][0]
    with pytest.raises(InputError, match="history="):
        model.explain(1, 1)
    with pytest.raises(InputError, match="history="):
        model.export(tmp_path / "e.npz", lists=True)
    lists = model.recommend(history=data)
    rows = model.explain(lists.user[0], lists.item[0], None, history=data)
    assert rows.contribution.sum() == pytest.approx(lists.score[0], abs=1e-6)
    assert_equal_lists(model.rerank(lists[["user", "item"]], history=data), lists)
    with pytest.warns(UserWarning, match="who rated what"):
        model.export(tmp_path / "e.npz", lists=True, history=data)
    assert_export_gives(tmp_path / "e.npz", lists)


# Re-ranking


@pytest.mark.parametrize("kind", KINDS)
def test_reranking_all_items_is_recommending(kind):
    model = model_of(kind)
    users = [*model.user_ids_[:30], "z" if kind == "text ids" else 10**6]
    pairs = all_pairs(model, users)
    choices = {"temporal": [{"at": 10**9 + 10**7}], "ratings": [{"by": "rating"}]}.get(kind, [])
    choices += [{"popularity": -0.7, "reasons": True}] if kind in WITH_LISTS else []
    for options in [{}, *choices]:
        found = model.rerank(pairs, 7, exclude_seen=True, **options)
        assert_equal_lists(found, model.recommend(users, 7, **options))
    assert_equal_lists(model.rerank(pairs), model.recommend(users, 1000, exclude_seen=False))
    known = pd.concat([pairs[pairs.user.isin(users[:2])]] * 2)  # these need no tasks
    assert_equal_lists(model.rerank(known, 10, exclude_seen=True), model.recommend(users[:2]))


def test_unknown_candidates_stay_and_repeated_ones_count_once():
    model, pairs = model_of("events"), [(2, 7), (1, 5), (1, 9000), (1, 5), (8000, 9000), (8000, 0)]
    with pytest.warns(InputWarning, match="1 of the 4 candidate items"):
        found = model.rerank(pairs, reasons=True)
    assert sorted(zip(found.user, found.item, strict=True)) == sorted(set(pairs))
    assert found.known.tolist() == ((found.user != 8000) & (found.item != 9000)).tolist()
    np.testing.assert_allclose(found.score, model.predict(found[["user", "item"]]), atol=1e-5)
    with pytest.warns(InputWarning):
        mixed = model_of("ratings").rerank([("1", "new"), ("1", "5")])
    assert set(mixed.item) == {"new", 5}
    assert mixed.user.tolist() == [1, 1]


def test_no_candidates_give_no_lists():
    model = model_of("ratings")
    found = model.rerank(RATINGS[["user", "item"]][:0])
    assert found.empty
    assert list(found) == list(model.recommend(1))


def test_rerank_in_batches_on_a_cluster_and_to_files(two_workers, tmp_path, monkeypatch):
    model = model_of("ratings")
    pairs = all_pairs(model, model.user_ids_)[:4000]
    expected = model.rerank(pairs, 5)
    monkeypatch.setattr(batches, "_ENTRIES", 10_000)
    assert_equal_lists(model.rerank(pairs, 5), expected)
    pairs.to_csv(tmp_path / "p.csv", index=False)
    with pytest.raises(ValueError, match=r"p\.csv"):
        model.rerank(tmp_path / "p.csv", out=tmp_path / "p.csv")
    with two_workers.as_current():
        assert_equal_lists(model.rerank(dd.from_pandas(pairs, 3), 5), expected)
        for out in (tmp_path / "folder", tmp_path / "file.parquet"):
            model.rerank(tmp_path / "p.csv", 5, out=out)
            assert_equal_lists(pd.read_parquet(out), expected)


@given(st.lists(st.lists(st.sampled_from([-3e9, 0, 1e-20, 2e-20, 1, 2]), max_size=40), max_size=5))
def test_rows_are_sorted_stably(rows):
    counts = np.array([len(row) for row in rows], int)
    scores = np.array([score for row in rows for score in row], float)
    expected = np.lexsort((-scores, np.repeat(np.arange(len(rows)), counts)))
    assert best_first(counts, scores).tolist() == expected.tolist()


# Exporting


def assert_export_gives(path, lists):
    export = np.load(path)
    scores = export["user_vectors"] @ export["item_vectors"].T
    users = np.repeat(np.arange(len(scores)), np.diff(export["seen_indptr"]))
    scores[users, export["seen_indices"]] = -np.inf
    best = np.argsort(-scores, kind="stable")[:, :10]
    best_scores = np.take_along_axis(scores, best, axis=1)
    listed = best_scores > -np.inf
    assert export["item_ids"][best[listed]].tolist() == lists.item.tolist()
    np.testing.assert_allclose(best_scores[listed], lists.score, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_numpy_reproduces_the_lists_from_an_export(kind, tmp_path):
    model = model_of(kind, n_neighbors=0)
    with pytest.warns(UserWarning, match="reveals who rated what"):
        model.export(tmp_path / "e.npz", lists=True)
    assert_export_gives(tmp_path / "e.npz", model.recommend())
    popular = np.sort(np.load(tmp_path / "e.npz")["unknown_user_scores"])[::-1]
    np.testing.assert_allclose(popular[:10], model.recommend_for().score, atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*who rated what")
def test_an_export_has_the_ids_that_only_features_brought(tmp_path):
    ids = np.arange(170)
    items = pd.DataFrame({"item": ids, "group": [f"g{n % 5}" for n in ids], "price": ids**0.5})
    users = items.rename(columns={"item": "user"})
    model = BlockSVD(16, n_neighbors=0).fit(CLICKS, item_features=items, user_features=users)
    model.export(tmp_path / "e.npz", lists=True)
    assert len(np.load(tmp_path / "e.npz")["user_vectors"]) == 170
    assert_export_gives(tmp_path / "e.npz", model.recommend())


@pytest.mark.filterwarnings("error")
def test_an_export_of_the_items_has_nothing_of_the_users(tmp_path):
    model = model_of("events")
    model.export(tmp_path / "e.npz", lists=True, side="item")
    assert not [name for name in np.load(tmp_path / "e.npz") if name.startswith(("user", "seen"))]
    with pytest.raises(InputError, match=r"\.npz"):
        model.export(tmp_path / "e.parquet", lists=True)
    with pytest.raises(InputError, match="lists=True"):
        model.export(tmp_path / "e.npz")


# Mapping


@pytest.mark.parametrize("kind", KINDS)
def test_a_mapped_model_answers_alike_without_an_index(kind, tmp_path, monkeypatch):
    model = model_of(kind)
    model.save(tmp_path / "m")
    mapped = load(tmp_path / "m", mmap=True)
    arrays = [mapped._model[ListModel].vectors] if kind in WITH_LISTS else []
    arrays += [mapped.user_factors_, mapped.item_bias_] if Factors in mapped._model else []
    assert all(map(is_mapped, arrays))
    assert mapped._model.users.rated.indices.ctypes.data % 64 == 0
    users, visitor = [*model.user_ids_[:10], "stranger"], {model.item_ids_[3]: 4}
    choices = [{}, {"n": 1000}, {"items": model.item_ids_[::9]}, {"diversity": 0.5}]
    choices += [{"popularity": -1}] * (kind in WITH_LISTS)
    expected = [model.recommend(users, **options) for options in choices]
    for_visitor = model.recommend_for(visitor)
    with monkeypatch.context() as patched:
        patched.delattr(TopKIndex, "build")
        for options, lists in zip(choices, expected, strict=True):
            assert_equal_lists(mapped.recommend(users, **options), lists)
        assert_equal_lists(mapped.recommend_for(visitor), for_visitor)
    assert_equal_lists(mapped.recommend(), model.recommend())


@pytest.mark.usefixtures("no_refit_for_size")
@pytest.mark.parametrize("kind", ["ratings", "events", "temporal"])
def test_a_mapped_model_can_learn_and_replace_its_file(kind, tmp_path):
    model_of(kind).save(tmp_path / "m", overwrite=True)
    read, mapped, server = (load(tmp_path / "m", mmap=mmap) for mmap in (False, True, True))
    before, data = server.recommend(), KINDS[kind][0]
    for model in read, mapped:
        model.update(data[:40].assign(item=data.item[40:80].to_numpy()))
        model.fold_in(data[:5].assign(user=9000)).forget(users=2)
    assert_equal_lists(mapped.recommend(), read.recommend())
    mapped.save(tmp_path / "m")
    assert_equal_lists(server.recommend(), before)


def test_a_damaged_file_is_not_mapped(tmp_path):
    model_of("ratings").save(tmp_path / "m")
    whole = (tmp_path / "m").read_bytes()
    with zipfile.ZipFile(tmp_path / "m") as archive:
        assert archive.testzip() is None
        ends = [member.header_offset for member in archive.infolist()[1:]]
    damaged = [whole[: end - 1] + bytes([whole[end - 1] ^ 1]) + whole[end:] for end in ends]
    for n, content in enumerate([*damaged, whole[:-30], whole[:5000]]):
        (tmp_path / str(n)).write_bytes(content)
        with pytest.raises(InputError, match="cut short or damaged"):
            load(tmp_path / str(n), mmap=True)
    with pytest.raises(InputError, match="local disk"):
        load("memory://m.bsvd", mmap=True)


@pytest.mark.parametrize("path", sorted(FORMATS.glob("model-*.bsvd")))
def test_files_of_older_versions_open_with_mmap(path):
    read, mapped = load(path), load(path, mmap=True)
    users, options = read.user_ids_[:5], {"exclude_seen": False}
    assert_equal_lists(mapped.recommend(users, **options), read.recommend(users, **options))


# Examples


def test_the_web_service_picks_up_a_new_model_and_new_stock(tmp_path, monkeypatch):
    path = tmp_path / "m.bsvd"
    model_of("events").save(path)
    monkeypatch.setenv("BSVD_MODEL", str(path))
    monkeypatch.setenv("BSVD_STOCK", str(stock := tmp_path / "stock.csv"))
    CLICKS.drop_duplicates("item").to_csv(stock, index=False)
    app = runpy.run_path(str(EXAMPLES / "web_service.py"))["app"]
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def items(query):
        with urlopen(f"http://127.0.0.1:{server.port}/recommend?{query}") as response:
            return [row["item"] for row in json.load(response)]

    try:
        first = items("user=7&n=5")
        assert first == model_of("events").recommend(7, 5).item.tolist()
        assert items("item=3&item=8") == model_of("events").recommend_for([3, 8]).item.tolist()
        assert items("user=nobody") == items("")
        after_clicks = model_of("events").recommend(7, session=first[:2]).item.tolist()
        assert items(f"user=7&item={first[0]}&item={first[1]}") == after_clicks
        with pytest.raises(HTTPError, match="400"):
            items("user=7&n=0")
        with BlockSVD.editing(path) as model:
            model.update(pd.DataFrame({"user": 7, "item": first}))
        second = items("user=7&n=5")
        assert second == model.recommend(7, 5).item.tolist()
        assert not set(first) & set(second)
        (tmp_path / "damaged").write_bytes(path.read_bytes()[:-100])
        (tmp_path / "damaged").replace(path)
        assert items("user=7&n=5") == second
        pd.DataFrame({"item": second[1:3]}).to_csv(tmp_path / "new.csv", index=False)
        (tmp_path / "new.csv").replace(stock)
        assert items("user=7&n=5") == second[1:3]
    finally:
        server.shutdown()
        server.server_close()


@pytest.mark.filterwarnings("ignore:.*who rated what")
def test_the_vector_index_finds_the_full_models_lists(fitted, tmp_path):
    files = tmp_path / "m.bsvd", tmp_path / "lists.npz"
    fitted.save(files[0])
    fitted.export(files[1], lists=True)
    printed = subprocess.check_output([sys.executable, EXAMPLES / "vector_index.py", *files])
    found, lists = pd.read_csv(io.BytesIO(printed)), fitted.recommend()
    assert len(found.merge(lists, on=["user", "item"])) > 0.98 * len(lists)


def test_a_generated_shop_has_tastes_and_is_seeded():
    events = make_events(300, 110, 6000)
    pd.testing.assert_frame_equal(events, make_events(300, 110, 6000))
    assert events.timestamp.is_monotonic_increasing
    assert events.item.between(0, 109).all()
    model = BlockSVD(16).fit(events[:5000])
    scores = model.evaluate(events[5000:])
    assert scores["ndcg"] > 1.2 * scores["baseline_ndcg"]


# Commands and logging


def test_the_commands(bsvd, fitted):
    titles = pd.DataFrame({"item": fitted.item_ids_, "title": "T"})
    titles.to_csv("t.csv", index=False)
    line = "recommend m.bsvd --user 3 --popularity -0.5 --diversity 0.4 --reasons --json"
    lists = pd.DataFrame(json.loads(bsvd(line).out))
    expected = fitted.recommend(3, popularity=-0.5, diversity=0.4, reasons=True)
    assert lists.item.tolist() == expected.item.tolist()
    assert lists.because.tolist() == expected.because.tolist()

    line = f"explain m.bsvd --user 3 --item {lists.item[0]} --popularity -0.5 --titles t.csv"
    rows = json.loads(bsvd(f"{line} --all --json").out)
    assert sum(row["contribution"] for row in rows) == pytest.approx(lists.score[0])
    assert (rows[0]["title"], rows[-1]["item"], rows[-1]["title"]) == ("T", None, None)
    assert bsvd(f"{line} -n 2").out.count("\n") == 3

    lists[["user", "item"]].to_csv("p.csv", index=False)
    ranked = json.loads(bsvd("rerank m.bsvd p.csv -n 4 --popularity -0.5 --json").out)
    assert [row["item"] for row in ranked] == lists.nlargest(4, "score").item.tolist()
    assert "1 of the ids in items" in bsvd("recommend m.bsvd --user 3 --item 5 --item x").err
    assert "--diversity" in bsvd("recommend m.bsvd --diversity 2", 2).err
    with pytest.warns(UserWarning, match="who rated what"):
        bsvd("export m.bsvd --lists --out e.npz")
    assert "user_vectors" in np.load("e.npz")


def test_progress_and_decisions_are_logged(caplog, capsys, tmp_path):
    with caplog.at_level(logging.INFO, "bsvd_dask"):
        model = BlockSVD(n_epochs=3).fit(RATINGS[5:])
        model.update(RATINGS[:5]).save(tmp_path / "m")
        model.recommend(out=tmp_path / "lists")
    for text in ("Fitted", "Epoch 3 of 3", "Updated", "Saved the model", "Listed"):
        assert text in caplog.text
    assert capsys.readouterr() == ("", "")


def test_an_export_of_the_items_omits_what_a_file_without_ratings_omits(tmp_path):
    model = BlockSVD().fit(pd.concat([clicks(), pd.DataFrame({"user": 0, "item": [900, 901]})]))
    model.save(tmp_path / "lean.bsvd", keep_ratings=False)
    BlockSVD.load(tmp_path / "lean.bsvd").export(tmp_path / "lean.npz", lists=True, side="item")
    model.export(tmp_path / "e.npz", lists=True, side="item")
    with np.load(tmp_path / "e.npz") as export, np.load(tmp_path / "lean.npz") as lean:
        np.testing.assert_array_equal(export["item_vectors"], lean["item_vectors"])
        assert (np.count_nonzero(export["item_vectors"][-2:], axis=1) < 5).all()
