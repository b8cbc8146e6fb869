"""The commands that recommend, update and tune."""

import io
import json
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from helpers import assert_same_bits, with_times

from bsvd_dask import BlockSVD, load


def test_recommend_prints_what_the_library_returns(bsvd, fitted):
    out, err = bsvd("recommend m.bsvd --user 3 --user 9999 -n 4 --min-ratings 50 --json")
    assert json.loads(out) == fitted.recommend([3, 9999], 4, min_ratings=50).to_dict("records")
    assert "has not seen 1" in err
    table = pd.read_csv(io.StringIO(bsvd("recommend m.bsvd --by rating --include-seen").out))
    pd.testing.assert_frame_equal(table, fitted.recommend(by="rating", exclude_seen=False))


TITLES = {
    "t.csv": 'movieId,genres,title\n{},Drama,"Amélie, ""2"""\n9999,,\n'.format,
    "t.dat": '{}::Amélie, "2"::Drama\n9998::b::c\n9999::b::c\n'.format,
    "t.tsv": '\ufeffName\tID\r\nold\t{0}\r\nAmélie, "2" \t{0}\r\n'.format,
    "netflix.csv": '{},2003,"Amélie, ""2"""\n9999,1999,b\n'.format,
    "books.csv": 'id,book_id,original_title,title\n0,{},a,"Amélie, ""2"""\n'.format,
    "u.item": '{}|Amélie, "2"|01-Jan-1995||0|1\n9999|b|||0|0\n'.format,
}


@pytest.mark.parametrize("name", [*TITLES, "t.parquet", "t.xlsx"])
def test_titles(bsvd, fitted, name):
    item = fitted.recommend(3).item[0]
    if name in TITLES:
        Path(name).write_bytes(TITLES[name](item).encode("cp1252" if name == "t.dat" else "utf-8"))
    else:
        frame = pd.DataFrame({"item_id": [item], "title": ['Amélie, "2"']}).set_index("item_id")
        (frame.to_parquet if name == "t.parquet" else frame.to_excel)(name)
    rows = json.loads(bsvd(f"recommend m.bsvd --user 3 -n 2 --titles {name} --json").out)
    assert [row["title"] for row in rows] == ['Amélie, "2"', None]


def test_a_title_is_never_a_formula(bsvd, fitted):
    item = fitted.similar_items(1).neighbor[0]
    Path("t.csv").write_text(f"item,title\n{item},=1+1\n")
    bsvd("similar m.bsvd --item 1 --titles t.csv --out near.xlsx")
    cell = openpyxl.load_workbook("near.xlsx").active["E2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")


def test_update_in_place_then_recommend_and_evaluate_on_a_cluster(
    bsvd, fitted, held_out, train, two_workers
):
    held_out.to_csv("new.csv", index=False)
    Path("all").mkdir()
    train.to_csv("all/old.csv", index=False)
    fitted.save("lean", keep_ratings=False)
    place = f"--history all --scheduler {two_workers.scheduler.address}"
    expected = load("m.bsvd")
    scores = json.loads(bsvd(f"evaluate lean new.csv -n 5 --json {place}").out)
    assert scores == pytest.approx(expected.evaluate(held_out, n=5))
    assert (
        json.loads(bsvd(f"update lean new.csv --out lean --json {place}").out)["n_ratings"] == 4000
    )
    assert_same_bits(load("lean"), expected.update(held_out))
    Path("new.csv").rename("all/new.csv")
    bsvd(f"recommend lean --by rating --out lists {place}")
    assert pd.read_parquet("lists").equals(expected.recommend(by="rating"))


def test_fold_in_says_what_it_could_not_use(bsvd):
    Path("new.csv").write_text("user,item,rating\n1,1,5\n9999,1,4\n")
    results = json.loads(bsvd("update m.bsvd new.csv --out new --fold-in --json").out)
    assert (results["unused_ratings"], results["new_users"]) == (1, 1)


def test_times_reach_a_temporal_model(bsvd, train):
    (timed := with_times(train)).to_csv("t.csv", index=False)
    bsvd("train t.csv --out t --method temporal --epochs 2")
    table = pd.read_csv(io.StringIO(bsvd("predict t t.csv").out))
    assert table.prediction.tolist() == pytest.approx(load("t").predict(timed).tolist())
    rows = json.loads(bsvd("recommend t --user 3 --at 2002-01-01 --json").out)
    assert rows == load("t").recommend(3, at="2002-01-01").to_dict("records")


def test_tune_scores_a_test_part_that_it_never_saw(bsvd):
    out = bsvd(
        "tune r.csv --out t --trials 3 --epochs 4 --test-size 0.25 --trials-out t.csv --json"
    ).out
    assert json.loads(out).items() >= {"trials": 3, "n_ratings": 5000}.items()
    assert load("t")._model.users.counts.sum() == 15_000
    assert len(pd.read_csv("t.csv")) == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("recommend m.bsvd -n 0", "n must be"),
        ("recommend m.bsvd --history r.csv --out r.csv", "is an input"),
        ("recommend m.bsvd --out .", "something other"),
        ("recommend lean --user 1", "--history"),
        ("recommend m.bsvd --titles none.csv", "none.csv"),
        ("similar m.bsvd --item nothing", "has not seen"),
        ("update m.bsvd r.csv --out r.csv", "is an input"),
        ("report m.bsvd --out r.csv", "must end in"),
        ("train r.csv --out t --method temporal", "--timestamp-column"),
        ("tune r.csv --method avgb", "no settings"),
    ],
)
def test_mistakes(bsvd, train, line, message):
    BlockSVD(2, n_epochs=1, keep_ratings=False).fit(train).save("lean")
    assert message in bsvd(line, 2).err


def test_python_has_the_commands_titles_and_files(bsvd, fitted, train):
    Path("t.csv").write_text("item,title\n" + "".join(f"{i},T{i}\n" for i in fitted.item_ids_))
    for frame, column in [
        (fitted.recommend([3, 9999], titles="t.csv"), "item"),
        (fitted.recommend_for({1: 5}, titles="t.csv"), "item"),
        (fitted.similar_items(1, titles=Path("t.csv")), "neighbor"),
    ]:
        assert frame.title.tolist() == [f"T{item}" for item in frame[column]]
    assert fitted.count_unknown(users=[3, 9999], items=[1, -5, "x"]) == 3
    pairs = pd.DataFrame({"user": [3, 9999], "item": [1, 1]})
    assert fitted.predict(pairs, out="p.parquet") == (2, 1)
    assert pd.read_parquet("p.parquet").prediction.tolist() == fitted.predict(pairs).tolist()
    fitted.similar_users(3, out="near.parquet")
    assert pd.read_parquet("near.parquet").equals(fitted.similar_users(3))
    fitted.export(Path("a.csv"), side="item")
    bsvd("export m.bsvd --side item --out b.csv")
    assert Path("a.csv").read_bytes() == Path("b.csv").read_bytes()
