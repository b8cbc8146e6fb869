import csv
import gzip
import io
import json
import re
import zipfile

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, triples
from hypothesis import given
from hypothesis import strategies as st

from bsvd_dask import BlockSVD, read_ratings
from bsvd_dask.io.read import file_sets, files, text

INPUTS = ROOT / "tests" / "inputs"
CASES = json.loads((INPUTS / "cases.json").read_text(encoding="utf-8"))
# These cases allow the right ratings or an error, and get the error.
REFUSED = {"sentence_above.csv", "wide_with_average.csv"}


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Makes a small file cross as many borders between blocks and parts as a large one."""
    monkeypatch.setattr(text, "PART_BYTES", 100)
    monkeypatch.setattr(text, "BLOCK_BYTES", 40)


@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["path"])
def test_sample_files(case, in_pieces, request):
    if in_pieces:
        request.getfixturevalue("tiny_blocks")
    path, options = INPUTS / case["path"], case.get("options", {})
    if "ratings" in case and path.name not in REFUSED:
        assert triples(read_ratings(path, **options)) == sorted(map(tuple, case["ratings"]))
        return
    with pytest.raises(ValueError, match="|".join(case["error"])) as error:
        read_ratings(path, **options)
    assert path.name in str(error.value)


text_ids = st.text("ab7é€ ,;|\"#='", min_size=1, max_size=5).map(str.strip).filter(bool)
text_ids = text_ids.filter(lambda id_: not re.match(r"'+\s*=", id_))  # that is an escaped formula
tables = st.dictionaries(
    st.tuples(text_ids, st.integers(0, 10**20).map(str)),
    st.integers(-20, 20).map(lambda n: n / 4),
    min_size=1,
)


@given(
    tables,
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from([[], [["Ratings of May"], []]]),
    st.permutations(range(3)),
    st.booleans(),
)
def test_a_table_survives_any_way_of_saving_it(
    read, table, separator, newline, encoding, title, order, packed
):
    rows = [(*pair, rating) for pair, rating in table.items()]
    text = io.StringIO()
    cells = [[row[n] for n in order] for row in [("User ID", "ITEM", "stars"), *rows]]
    csv.writer(text, delimiter=separator, lineterminator=newline).writerows(title + cells)
    data = text.getvalue().encode(encoding)
    assert triples(read(gzip.compress(data), "r.csv.gz") if packed else read(data)) == sorted(rows)


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d",
        "%d/%m/%Y",
        "%m/%d/%y",
        "%d.%m.%Y %H:%M",
        "%d %b %Y",
        "%B %d, %Y",
        "%Y-%m-%dT%H:%M:%SZ",
        "%m/%d/%Y %I:%M %p",
    ],
)
def test_dates_in_any_spelling(read, tiny_blocks, spelling):
    dates = pd.to_datetime(["2021-02-01", "2021-01-02"] * 20 + ["2020-12-25"])
    frame = pd.DataFrame(
        {"user": range(41), "item": 1, "rating": 3, "date": dates.strftime(spelling)}
    )
    assert read(frame.to_csv(index=False)).to_pandas().timestamp.tolist() == dates.tolist()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("user,item,rating,date\n1,1,3,01/02/2024\n", "day or the month"),
        ("user,item,rating,date\n1,1,3,2024-01-01\n1,2,3,soon\n", "line 3: the time"),
        ('user,item,rating\n1,1,"1,250"\n', "line 2.*thousands"),
        ("user;item;plays\n1;1;83\n1;2;1.250\n1;3;\n", "line 3.*thousands"),
        ("user,item,rating\n1,1,3,5\n", "line 2: 4 cell"),
        ('user,item,rating,note\n1,1,3,"open\n2,2,4,ok\n', "line 2: a quote"),
        ('user,item,rating,note\n1,1,3,"open\n2,2,4,"too\n3,3,3,ok\n', "line 2: a quote"),
        ("user,item,rating\n1.23457E+11,1,3\n", "line 2.*rounded"),
        ("user,item,rating\n1,1,3\nTotal,1,3\n", "line 3.*totals"),
        ("user;item;rating\n1;5;3\n1;1.200;3\n", "line 3.*thousands"),
        ("1,1\n1,2,3\n2,2,3\n3,1,4\n", "line 1"),
        ("1,1,x\n1,2,3\n2,2,3\n", "line 1"),
        ('{"user":1,"item":2,"rating":3}\n\n{"user":1,"item":', "line 3"),
        ("%%MatrixMarket matrix coordinate real general\n9 9 99999999999\n1 1 1\n", "claims"),
        ("%%MatrixMarket matrix coordinate real general\n9 9 2\n1 1 1\n2 2 inf\n", "line 4"),
        ("%%MatrixMarket matrix coordinate pattern general\n9 9 1\n1 1\n", "pattern"),
        ('[{"user":1,"item":2,"rating":3},\n{"user":1,', "line 2 is not valid JSON"),
        ('{"user":[1],"item":2,"rating":3}', "line 1: the user is a list"),
        ("PAR1 and no more", "cannot be read"),
        ("a\0b\0c", "not text"),
    ],
)
def test_what_cannot_be_read_without_a_guess_is_refused(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_a_byte_that_is_not_in_the_named_encoding_is_refused_with_its_line(read):
    content = b"user,item,rating\n" + b"1,1,1\n" * 200_000 + b"1,\xe9,1\n"
    with pytest.raises(ValueError, match=r"line 200002.*encoding="):
        read(content, encoding="utf-8")
    for encoding in (None, "cp1252"):
        assert triples(read(content, encoding=encoding)) == [("1", "1", 1), ("1", "é", 1)]


def test_whole_numbers_in_other_formats(read):
    for form in ("%.18e", "%.3f"):
        text = io.StringIO()
        np.savetxt(text, [[196, 7, 3.5], [0, 120, 1]], form)
        assert triples(read(text.getvalue())) == [("0", "120", 1), ("196", "7", 3.5)]


def test_a_point_is_decimal_unless_large_whole_numbers_put_it_in_doubt(read):
    for cells in (["3", "4.125"], ["83", "1.250", "0.5"], ["10.000", "1.250"]):
        found = triples(read("".join(f"1,{n},{cell}\n" for n, cell in enumerate(cells, 3))))
        assert [rating for _, _, rating in found] == list(map(float, cells))


def test_ids_that_were_saved_as_floats_with_a_decimal_comma(read):
    frame = pd.DataFrame({"user": [17850, None, 13047], "item": 1, "rating": 3.5})
    assert triples(read(frame.to_csv(sep=";", decimal=","))) == triples(read_ratings(frame))


def test_unusual_names_above_text_ids_are_no_pair(read, tmp_path):
    rows = "u1,B00X\nu2,B00Y\n"
    events = read("who,what\n" + rows, rating=False)
    assert events.to_pandas().user.tolist() == ["u1", "u2"]
    model = BlockSVD(2, ranking=False).fit([("u1", "B00X", 1), ("u2", "B00Y", 5)])
    assert len(model.predict(tmp_path / "r.csv")) == 2
    assert len(read("guest,B00X\n" + rows)) == len(read("ann,heat\nbob,se7en\nu2,up\n")) == 3


@pytest.mark.parametrize("key", ["rating", "timestamp"])
def test_a_key_that_json_lines_gain_on_the_way_is_not_lost(read, key):
    rows = [{"user": n % 70, "item": n // 70} for n in range(3000)]
    rows[2500:] = [row | {key: 1 + n % 5} for n, row in enumerate(rows[2500:])]
    text = "".join(json.dumps(row) + "\n" for row in rows)
    with pytest.raises(ValueError, match=f"Pass {key}='{key}'"):
        read(text, "r.jsonl")
    assert read(text, "r.jsonl", **{key: key}).to_pandas()[key].count() == 500
    assert len(read(text, "r.jsonl", **{key: False})) == 3000


def test_a_header_written_as_a_comment(read):
    assert triples(read("# made today\n# item user rating\n1 2 3\n")) == [("2", "1", 3)]


@pytest.mark.parametrize("odd", ["007", "0x7", "+7", "-0", "-7", "0", "9" * 30, "x"])
def test_an_odd_id_far_below_plain_ones_stays_itself(read, odd):
    ratings = read("7,1,1\n" * 300 + f"{odd},1,2\n")
    assert triples(ratings) == sorted([("7", "1", 1), (odd, "1", 2)])


def test_a_first_row_that_looks_like_a_comment_or_a_header_is_kept(read, tmp_path):
    assert len(read("%ann,Up,5\nBob,Up,4\n")) == len(read("0,1,2\n0,6,3\n")) == 2
    (tmp_path / "p.csv").write_text("ann,B00X\nbob,1234\ncy,2345\n")
    assert len(BlockSVD().fit([(1, 1, 1)]).predict(tmp_path / "p.csv")) == 3


@pytest.mark.parametrize(
    "time",
    [
        "Mon Jan 06 2020 10:00:00 GMT+0200 (EET)",
        "2020-01-06 10:00:00 UTC+02:00",
        "2020-01-06T08:00Z",
    ],
)
def test_time_zones(read, time):
    times = read(f"user,item,rating,date\n1,2,3,{time}\n").to_pandas().timestamp
    assert times.tolist() == [pd.Timestamp("2020-01-06 08:00")]


def test_what_pandas_saves_of_an_index(read):
    frame = pd.DataFrame({"user": [2, 4, 6], "item": 7, "rating": 3.0})
    indexed = frame.drop(columns="user").set_axis(pd.RangeIndex(2, 8, 2, name="user"))
    assert triples(read(indexed.to_parquet(), "r.parquet")) == triples(frame)
    with pytest.raises(ValueError, match="without its index"):
        read(frame.to_csv(), layout="wide")
    with pytest.raises(ValueError, match="cannot tell whole numbers"):
        read(frame.assign(user=np.float32(20_000_001)).to_parquet(), "r.parquet")


def test_a_cut_archive(read):
    with pytest.raises(ValueError, match="cut short"):
        read(gzip.compress(b"1,2,3\n" * 999)[:-9], "r.csv.gz")


def zipped(**members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(f"set/{name}.csv", content)
    return stream.getvalue()


def test_a_zip_of_several_tables(read):
    assert triples(read(zipped(movies="1,Up", ratings="1,2,3"), "r.zip")) == [("1", "2", 3)]
    with pytest.raises(ValueError, match=r"set/a\.csv, set/b\.csv"):
        read(zipped(a="1,2,3", b="1,2,4"), "r.zip")


def test_limits(read, monkeypatch):
    with pytest.raises(ValueError, match="line 2 is longer than 16 MiB"):
        read(b"1,2,3\n1,2," + b"3" * 2**24 + b"\n")
    monkeypatch.setattr(files, "FREE_BYTES", 2**20)
    for name, content in {
        "r.gz": gzip.compress(b"\n" * 2**22),
        "r.zip": zipped(a="\n" * 2**22),
    }.items():
        with pytest.raises(ValueError, match="unpacks to over"):
            read(content, name)


def test_folders_globs_and_odd_names(tmp_path):
    folder = tmp_path / "day [1]"
    folder.mkdir()
    parts = {
        "a.csv": "item,user,rating\n1,2,3",
        "b.csv": "4,5,1",
        "c.csv": "",
        "_log": "x",
        ".d": "x",
    }
    for name, content in parts.items():
        (folder / name).write_text(content)
    assert triples(read_ratings(folder)) == [("2", "1", 3), ("5", "4", 1)]
    assert triples(read_ratings(tmp_path / "*" / "*.csv")) == [("2", "1", 3), ("5", "4", 1)]
    assert triples(read_ratings(folder / "b.csv")) == [("4", "5", 1)]


def test_hive_folders_supply_columns(tmp_path, train):
    train[:99].to_parquet(tmp_path / "hive", partition_cols=["rating"], index=False)
    assert triples(read_ratings(tmp_path / "hive")) == triples(train[:99])


def test_a_lazy_source_keeps_its_list_of_files(tmp_path, monkeypatch):
    monkeypatch.setattr(file_sets, "LAZY_BYTES", 1)
    (tmp_path / "a.csv").write_text("1,2,3\n")
    ratings = read_ratings(tmp_path)
    (tmp_path / "b.csv").write_text("4,5,1\n")
    assert triples(ratings) == [("1", "2", 3)]
    (tmp_path / "a.csv").write_text("1,2,3\n7,8,9\n")
    with pytest.raises(ValueError, match="has changed"):
        ratings.to_pandas()
