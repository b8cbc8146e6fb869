"""Files as people really have them: each is read rightly, or refused with the way in."""

import datetime
import io
import json
import re
import sqlite3
from contextlib import closing
from decimal import Decimal

import dask.dataframe
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from helpers import run_python, triples
from hypothesis import given
from hypothesis import strategies as st

from bsvd_dask import BlockSVD, read_ratings
from bsvd_dask.errors import InputError
from bsvd_dask.io.write.writers import write_table

ROWS = [("1", "7", 4), ("1", "8", 2), ("2", "7", 5), ("3", "9", 1)]
BODY = "".join(f"{user},{item},{rating}\n" for user, item, rating in ROWS)
HEADER = "user,item,rating\n"


@pytest.fixture(scope="module")
def table(train):
    frame = train[:400].astype(int).reset_index(drop=True)
    return frame.assign(n=frame.index, time=1_600_000_000 + 977 * frame.item, day="2024-01-31")


@pytest.mark.parametrize("text_ids", [False, True])
@pytest.mark.parametrize(
    "order",
    [
        "n user item rating",
        "user rating item",
        "rating user item",
        "user rating item time",
        "user item time rating",
        "user item day rating",
        "time user item rating",
    ],
)
def test_misplaced_columns_are_refused_with_the_options_that_read_them(
    read, table, order, text_ids
):
    if text_ids:
        table = table.assign(user="u" + table.user.astype(str), item="i" + table.item.astype(str))
    shuffled = table[order.split()].set_axis(range(len(order.split())), axis=1)
    for open_source in (
        lambda **options: read(shuffled.to_csv(index=False, header=False), **options),
        lambda **options: read(shuffled[:30].to_csv(index=False), **options),
        lambda **options: read(shuffled.rename(columns=str).to_parquet(), "r.parquet", **options),
        lambda **options: read_ratings(shuffled.to_numpy(), **options),
        lambda **options: read_ratings(dask.dataframe.from_pandas(shuffled, 2), **options),
    ):
        with pytest.raises(InputError, match="likely read with") as error:
            len(open_source())
        assert {"user", "item", "rating"} <= set(error.value.options)
        advised = re.findall(r"(\w+)=(\w+)", str(error.value))
        found = triples(open_source(**{role: json.loads(at.lower()) for role, at in advised}))
        assert found == triples(table[: len(found)])


def test_row_numbers_before_four_columns(read, table):
    with pytest.raises(InputError, match="user=1, item=2, rating=3, timestamp=4"):
        read(table[["user", "item", "rating", "time"]].to_csv(header=False))


def test_ordinary_tables_without_a_header_are_not_refused(read, table):
    rng = np.random.default_rng(0)
    ordinary = table[["user", "item", "rating", "time"]]
    for frame in (
        ordinary.assign(user=range(400)),  # each user once, in order
        ordinary.assign(user=range(400)).drop(columns="time"),
        ordinary.assign(time=range(400)),
        ordinary.assign(item=rng.integers(1, 6, 400), rating=rng.integers(0, 101, 400)),
        ordinary.assign(item=np.arange(400) // 70, rating=rng.integers(1, 9999, 400)),
        ordinary.assign(rating=ordinary.rating * 200_000),
    ):
        expected = len(frame.drop_duplicates(["user", "item"]))
        assert len(read(frame.to_csv(index=False, header=False))) == expected
    named = table[["user", "rating", "item"]].set_axis(["user", "item", "rating"], axis=1)
    assert read_ratings(named).describe()["items"] == 5


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("4\n" + BODY, {}),
        ("These are the ratings of our spring survey, all branches\n" + BODY, {}),
        ("Ratings from the spring survey of 2024\n" + BODY.replace(",", " "), {}),
        ("3,3,4\n" + BODY, {"skip_rows": 1}),
        ('a "broken\n\n1,1,1\n' + HEADER + BODY, {"skip_rows": 3}),
        ("0,1,2\n" + BODY, {}),
        ("V1,V2,V3\n" + BODY, {}),
        (pd.DataFrame(ROWS).to_csv(), {}),
        (pd.DataFrame(ROWS, columns=["customer", "kettle", "stars"]).to_csv(), {}),
        ("item,who,rating\n" + "".join(f"{i},{u},{r}\n" for u, i, r in ROWS), {}),
        (HEADER + "".join(f"{n},{line}\n" for n, line in enumerate(BODY.split(), 1)), {}),
        (HEADER + BODY + "4,7,?\n4,8,-\n,7,3\n4, ,3\n", {}),
        (HEADER + BODY + "4,7,Skipped\n4,8,-1.0\n4,9,0\n", {"missing": ["skipped", "-1", 0]}),
        (json.dumps([dict(zip(["user", "item", "rating"], r, strict=True)) for r in ROWS]), {}),
        (json.dumps(ROWS, indent=1), {}),
        (
            pd.DataFrame(ROWS, columns=["user", "item", "rating"]).to_json(
                orient="table", indent=1
            ),
            {},
        ),
    ],
)
def test_ways_of_writing_one_table(read, content, options):
    assert triples(read(content, **options)) == ROWS
    assert triples(read_ratings(io.StringIO(content), **options)) == ROWS
    assert triples(read_ratings(io.BytesIO(content.encode("utf-16")), **options)) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("3,3\n" + BODY, "line 1.*skip_rows=1"),
        ("3,3,20\n" + BODY * 5, "line 1.*skip_rows=1"),
        ("Spring survey, 3, 2024\n" + BODY, "line 1.*skip_rows=1"),
        ("user,item,price\n" + BODY, "no rating column"),
        ("user,rating,a,b\n1,2,3,4\n", "no item column"),
        ("user,item,rank,score\n1,2,1,7.5\n", "recommendations"),
        ("user,101,102,103\n1,5,3,4\n2,1,2,4\n", 'layout="wide"'),
        (",101,102,103\nann,5,3,4\nbo,1,2,4\n", 'layout="wide"'),
        (",1,2,3\n7,5,3,4\n8,1,2,4\n", 'layout="wide"'),
        ("name,Pier,Mill,Fort\nann,5,3,4\n", 'layout="wide"'),
        ("<!DOCTYPE html>\n<html>", "web page"),
        (b"\x1f\x8b\x08\0", "gzip"),
        ("%%MatrixMarket matrix coordinate real general\n3 3 1\n1 1 4,5\n", "line 3"),
    ],
)
def test_what_is_unclear_is_refused_with_the_way_in(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_other_formats_are_named(tmp_path):
    scipy.sparse.save_npz(tmp_path / "r.npz", scipy.sparse.eye_array(3).tocsr())
    with closing(sqlite3.connect(tmp_path / "r.db")) as database:
        database.execute("create table ratings (user, item, rating)")
    for source, message in {
        tmp_path / "r.npz": r"\.npz archive.*load_npz",
        tmp_path / "r.db": "SQLite.*read_sql",
        "postgresql://ann:secret@127.0.0.1/shop": r"^postgresql:// is .* database.*read_sql",
    }.items():
        with pytest.raises(InputError, match=message):
            read_ratings(source)


def test_rows_without_an_id_are_skipped_but_pairs_keep_their_rows(fitted):
    frame = pd.DataFrame({"user": [1, np.nan, 2, 2], "item": ["a", "a", None, "b"], "rating": 3})
    for source in (frame, frame.astype({"item": "category"}), pl.from_pandas(frame)):
        assert triples(read_ratings(source)) == [("1", "a", 3), ("2", "b", 3)]
        assert read_ratings(source).describe()["skipped"] == 2
        with pytest.raises(InputError, match="row 1: the user id is empty"):
            fitted.predict(source)


def test_a_folder_holds_one_kind_of_table(tmp_path):
    (tmp_path / "a.csv").write_text("user,item,score\n" + BODY)
    (tmp_path / "b.csv").write_text("Item,User,Score,note\n7,4,3,fine\n")
    assert triples(read_ratings(tmp_path)) == [*ROWS, ("4", "7", 3)]
    for other in ("user,item,rank,score\n1,9,1,7.5\n", "user,item,count\n1,9,700\n"):
        (tmp_path / "other.csv").write_text(other)
        for options in ({}, {"rating": 2}):
            with pytest.raises(InputError, match=r"other\.csv"):
                read_ratings(tmp_path, **options)


def test_only_folders_below_the_path_are_columns(tmp_path):
    folder = tmp_path / "date=2024-01-31" / "rating=3"
    folder.mkdir(parents=True)
    pd.DataFrame({"user": [1], "item": [2]}).to_parquet(folder / "a.parquet")
    assert list(read_ratings(tmp_path).to_pandas()) == ["user", "item", "rating", "timestamp"]
    for source in (folder.parent, folder.parent / "*" / "*.parquet"):
        assert list(read_ratings(source).to_pandas()) == ["user", "item", "rating"]


@given(st.text("aéß€–ж映😀", min_size=1), st.sampled_from([b"\xe9", b"\x81", b"\xc3", b"\xff"]))  # noqa: RUF001
def test_a_stray_byte_changes_no_other_id(read, id_, stray):
    for template in (
        b"user,item,rating,note\n1,ID,3,caf%s\n",
        b'{"note":"%s","user":1,"item":"ID","rating":3}\n',
    ):
        assert triples(read((template % stray).replace(b"ID", id_.encode()))) == [("1", id_, 3)]


DAY = datetime.date(2024, 1, 31)
SPELLINGS = {
    "2": [2, 2.0, "2.0", " 2 ", b"2", Decimal("2.000"), np.float32(2)],
    "0": [0, Decimal("0E-10"), "0E-10", -0.0],
    "1.5": [1.5, Decimal("1.500")],
    "é": ["é", "é".encode()],
    "2024-01-31": [DAY, pd.Timestamp(DAY), np.datetime64(DAY, "ns"), "2024-01-31 00:00:00"],
    "2024-01-31 10:00:00": [pd.Timestamp("2024-01-31 10:00").as_unit(u) for u in ("s", "ns")],
}


@pytest.mark.parametrize("expected", SPELLINGS)
def test_an_id_has_one_spelling_whatever_is_beside_it(expected):
    model = BlockSVD(0, ranking=False).fit([(expected, 1, 1), ("other", 1, 5)])
    for value in SPELLINGS[expected]:
        for beside in ([], ["x"], [b"\xff"], [0.25], [10**30]):
            users = pd.Series([value, *beside], dtype=object if beside else None)
            frame = pd.DataFrame({"user": users, "item": 1, "rating": 3})
            assert str(read_ratings(frame).to_pandas().user[0]) == expected, (value, beside)
            assert not np.isnan(model.predict(frame, unknown="nan")[0])
        assert model.count_unknown([value]) == 0
        assert model.update([(value, 1, 2)]).user_ids_.tolist() == sorted([expected, "other"])


@pytest.mark.parametrize("variant", ["e\N{COMBINING ACUTE ACCENT}", "é  "])
def test_text_matches_in_any_form_and_comes_back_as_it_went_in(read, variant):
    for other in ("é", " é"):
        assert triples(read_ratings([(other, 1, 1), (variant, 2, 2)])) == [
            ("é", "1", 1),
            ("é", "2", 2),
        ]
    model = BlockSVD(0, ranking=False).fit([(variant, 1, 1)]).update([("é", 1, 2)])
    assert model.user_ids_.tolist() == [variant]
    model.update([(" new", 1, 2), ("new ", 1, 3)])
    assert model.user_ids_.tolist() == sorted([variant, "new"])
    for padded in ('{"user": " a ", "item": 1, "rating": 3}', '[[" a ", 1, 3]]'):
        assert triples(read(padded)) == [("a", "1", 3)]


def test_stored_ids_never_change_and_an_exact_match_wins(monkeypatch, tmp_path):
    stored = [" a", "2", "2.0", "2024-01-31 00:00:00.000000", "3.0"]
    with monkeypatch.context() as patch:  # as version 0.2.0 kept them
        patch.setattr("bsvd_dask.io.ids.canonical", lambda text: text)
        patch.setattr("bsvd_dask.io.ids.match_key", lambda text: text)
        rows = [(user, item, n) for n, user in enumerate(stored) for item in range(9)]
        BlockSVD(0, ranking=False).fit(rows).save(tmp_path / "m.bsvd")
    model = BlockSVD.load(tmp_path / "m.bsvd")
    exact = model.predict([(user, 1) for user in stored])
    assert len(set(exact)) == len(stored)
    others = [(user, 1) for user in ("a", 2, "2.0", DAY, 3)]
    for pairs in (others, others * 9):
        np.testing.assert_array_equal(model.predict(pairs, unknown="raise")[:5], exact)

    for change in (model.fold_in, model.update):
        change([("a", 20, 1), ("2.0", 21, 1)])
        change([(3, 22, 1)])
        assert model.user_ids_.tolist() == stored
    assert 21 in model.recommend("2", n=99, by="rating").item.tolist()
    assert 21 not in model.recommend("2.0", n=99, by="rating").item.tolist()


def test_polars_types_that_arrow_lacks():
    frame = pl.DataFrame({"user": pl.Series([2**100, 7], dtype=pl.Int128), "item": [b"a", b"b"]})
    found = read_ratings(frame.with_columns(rating=3)).to_pandas()
    assert (found.user.tolist(), found.item.tolist()) == ([2**100, 7], ["a", "b"])


def test_a_number_as_r_writes_it(read):
    assert triples(read("1e+05,1,3\n")) == [("100000", "1", 3)]


@pytest.mark.parametrize(("form", "unit"), [("%Y%m%d", "D"), ("%Y%m%d%H%M%S", "s")])
def test_digits_of_a_date_are_a_date(read, form, unit):
    times = pd.to_datetime(["2024-01-31 10:20:30", "1999-12-01 00:00:01"]).floor(unit)
    frame = pd.DataFrame({"user": [1, 2], "item": 1, "rating": 3, "date": times.strftime(form)})
    for ratings in (read(frame.to_csv()), read_ratings(frame.astype({"date": int}))):
        assert ratings.to_pandas().timestamp.tolist() == times.tolist()
    counters = frame.assign(date=[20240131, 20240132])
    assert read_ratings(counters).to_pandas().timestamp.tolist() == [20240131, 20240132]


def test_wide_tables(read):
    long = pd.DataFrame(ROWS, columns=["user", "item", "rating"])
    wide = long.pivot(index="user", columns="item", values="rating")
    moved = wide.reset_index(names="who")[["7", "who", "8", "9"]]
    two_levels = long.pivot_table(index="user", columns="item", values=["rating"])
    for ratings in (
        read_ratings(moved, layout="wide", user="who"),
        read_ratings(pa.table(moved), layout="wide", user=1),
        read(moved.to_csv(), layout="wide", user="who"),
        read(moved.to_parquet(), "r.parquet", layout="wide", user="who"),
        read_ratings(two_levels, layout="wide"),
    ):
        assert triples(ratings) == ROWS
    for frame, message in (
        (wide.assign(Average=3), "column 'Average'"),
        (pd.concat([wide.mean().to_frame("Mean").T, wide]), "row 'Mean'"),
        (long.pivot_table("rating", "user", "item", margins=True), "'All'"),
        (pd.concat({"a": wide, "b": wide}, axis=1), "level"),
    ):
        with pytest.raises(InputError, match=message):
            read_ratings(frame, layout="wide")
        with pytest.raises(InputError, match=message):
            read(frame.to_csv(), layout="wide")
    with pytest.raises(InputError, match="item= has no meaning"):
        read_ratings(wide, layout="wide", item="7")


def test_long_numbers_in_a_workbook(read):
    def workbook(*users):
        book, stream = openpyxl.Workbook(), io.BytesIO()
        for row in [("user", "item", "rating"), *((user, 1, 3) for user in users)]:
            book.active.append(row)
        book.save(stream)
        return stream.getvalue()

    exact = [1234567890123450, 1234567890123451, "712345678901234567"]
    assert triples(read(workbook(*exact), "r.xlsx")) == [(str(user), "1", 3) for user in exact]
    for rounded in (1234567890123450, 7.12345678901234e17):
        with pytest.raises(InputError, match=r"line 3.*rounded"):
            read(workbook(5, rounded), "r.xlsx")


@pytest.mark.parametrize(
    "entries",
    [
        "1 1 4.5 964982703\n2 3 2 964982704",
        "1 1 4.5 good\n2 3 2 so so\n",
        "1 1 45d-1\r\n2 3 2D0\r\n",
    ],
)
@pytest.mark.parametrize("field", ["real", "integer"])
def test_matrix_market_as_other_programs_write_it(read, entries, field):
    content = f"%%MatrixMarket matrix coordinate {field} general\n% 1D, 2D\n3 3 2\n{entries}"
    assert triples(read(content)) == [("1", "1", 4.5), ("2", "3", 2)]


LIVE = ["=1+1", '=HYPERLINK("http://a.example")', "+SUM(A1)", "-2+cmd|' /C calc'!A0", "@SUM(1)"]
HARMLESS = ["-a3_x", "@ann", "+49 30 1234", "-7", "+1 (2013)", "'tis", "a=b"]


def test_csv_output_holds_no_live_formula(tmp_path):
    path = str(tmp_path / "out.csv")
    write_table(pa.table({"user": LIVE + HARMLESS, "title": LIVE + HARMLESS}), path)
    written = pd.read_csv(path, dtype=str)
    assert list(written.user) == list(written.title) == [f"'{id_}" for id_ in LIVE] + HARMLESS


@given(st.sets(st.text("'=+-@a(|!", min_size=1, max_size=5), min_size=1), st.booleans())
def test_written_ids_read_back_the_same(tmp_path, ids, as_workbook):
    path = str(tmp_path / ("out.xlsx" if as_workbook else "out.csv"))
    frame = pd.DataFrame({"user": sorted(ids), "item": 1, "rating": 3})
    write_table(pa.table(frame), path)
    assert triples(read_ratings(path)) == triples(frame)


def test_a_long_cell_is_read_and_the_process_keeps_its_csv_limit(tmp_path):
    (tmp_path / "r.csv").write_text(f'user,item,rating,note\n1,2,3,"{"word " * 10**5}\nend"\n')
    code = (
        "import csv, sys; before = csv.field_size_limit(); from bsvd_dask import read_ratings;"
        "print(len(read_ratings(sys.argv[1])), csv.field_size_limit() == before)"
    )
    assert run_python(code, tmp_path / "r.csv").split() == ["1", "True"]


def test_a_comment_does_not_change_the_type_of_a_matrix_market_file(tmp_path):
    lines = "%%MatrixMarket matrix coordinate integer general", "% real ratings", "1 1 1", "1 1 4.5"
    (tmp_path / "r.mtx").write_text("\n".join(lines))
    assert read_ratings(tmp_path / "r.mtx").to_pandas().rating.tolist() == [4.5]
