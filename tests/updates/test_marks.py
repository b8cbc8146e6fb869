"""The pairs of `mark_seen` stay out of lists, whatever the model knows of their ids."""

import pandas as pd
import pytest
from helpers import clicks

from bsvd_dask import BlockSVD, load, read_ratings

CATALOGUE = pd.DataFrame({"item": range(41)}).assign(kind=lambda f: "k" + (f.item % 5).astype(str))
NEW_ITEM = 40  # has only features


def log(kind):
    pairs = clicks(80, 40, 8)
    return pairs if kind == "events" else pairs.assign(rating=1 + pairs.item % 5)


def rows(kind, *pairs):
    frame = pd.DataFrame(pairs, columns=["user", "item"])
    return frame if kind == "events" else frame.assign(rating=4)


def listed(model, user, **options):
    return set(model.recommend(user, 100, **options).item)


@pytest.mark.parametrize("kind", ["events", "ratings"])
def test_a_mark_holds_through_files_updates_and_refits(kind, tmp_path):
    model = BlockSVD(4).fit(log(kind), item_features=CATALOGUE)
    before = listed(model, 3), listed(model, 900)
    assert NEW_ITEM in before[0]
    model.mark_seen(rows(kind, (3, NEW_ITEM), (900, 7))).mark_seen(rows(kind, (3, 77), ("x", 8)))
    assert 900 not in model.user_ids_
    model.save(tmp_path / "m.bsvd")
    model = load(tmp_path / "m.bsvd")
    assert (listed(model, 3), listed(model, 900)) == (before[0] - {NEW_ITEM}, before[1] - {7})
    assert listed(model, "x") == before[1] - {8}
    with pytest.warns(UserWarning, match="candidate items"):
        ranked = model.rerank(
            rows("events", (3, 77), (3, 78), (4, 77), (900, 7)), exclude_seen=True
        )
    assert list(zip(ranked.user, ranked.item, strict=True)) == [(3, 78), (4, 77)]

    model.update(rows(kind, (900, 1), (5, 77)))
    more = log(kind)
    for batch in (None, more.assign(user=more.user + 1000)):
        if batch is not None:
            assert model.update(batch).last_update_.refitted
        assert {NEW_ITEM, 77} <= listed(model, 4)
        assert not {NEW_ITEM, 77} & listed(model, 3)
        assert 7 not in listed(model, 900)


@pytest.mark.parametrize("kind", ["events", "ratings"])
def test_forget_removes_marks_and_their_ids(kind, tmp_path):
    model = BlockSVD(4).fit(log(kind), item_features=CATALOGUE)
    model.mark_seen(rows(kind, (3, NEW_ITEM), ("ann@example", 7), (4, "a secret"), (900, 8)))
    model.forget(users=[3, "ann@example"], items="a secret").save(tmp_path / "m.bsvd")
    assert b"ann@example" not in (tmp_path / "m.bsvd").read_bytes()
    assert b"a secret" not in (tmp_path / "m.bsvd").read_bytes()
    assert NEW_ITEM in listed(model, 3)
    assert 7 in listed(model, "ann@example")
    assert 8 not in listed(model, 900)


@pytest.mark.parametrize("names", [("user", "item", "rating"), ("reader", "book", "stars")])
def test_a_model_of_ratings_takes_marks_without_ratings(names, tmp_path):
    log("ratings").set_axis(names, axis=1).to_csv(tmp_path / "r.csv", index=False)
    roles = dict(zip(("user", "item", "rating"), names, strict=True))
    model = BlockSVD(4).fit(read_ratings(tmp_path / "r.csv", **roles))
    before = model.recommend(3, 100).item.tolist()
    pd.DataFrame([(3, before[0])], columns=names[:2]).to_csv(tmp_path / "p.csv", index=False)
    model.mark_seen(tmp_path / "p.csv").mark_seen([(3, before[1])])
    assert listed(model, 3) == set(before[2:])


def test_a_model_without_ratings_keeps_marks(tmp_path):
    events = log("events")
    model = BlockSVD(keep_ratings=False).fit(events)
    before = model.recommend(3, 100, history=events).item
    model.mark_seen(rows("events", (3, before[0]))).save(tmp_path / "m.bsvd")
    assert listed(load(tmp_path / "m.bsvd"), 3, history=events) == set(before[1:])
