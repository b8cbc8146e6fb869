"""Event logs: types of event, positions, missing ids, and which column is which."""

import ast
import io
import re
from itertools import permutations

import dask.dataframe
import pandas as pd
import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

from bsvd_dask import BlockSVD, load, read_ratings
from bsvd_dask.engine.resources import Resources
from bsvd_dask.errors import InputError
from bsvd_dask.io.read import text

LOGS = ROOT / "tests" / "inputs" / "logs"
LOG = pd.DataFrame(
    {
        "user": ["a", "a", "NA", "b", "b", "c"],
        "item": [1, 2, 2, 1, 3, 3],
        "event_type": ["view", "view", "view", "view", "share", "it's sold"],
        "order": [20240102, 20240101, 5, 7, 8, 9],
    }
)


def columns_of(ratings):
    with Resources().open() as runner:
        return ratings.collect(runner).columns


@pytest.fixture(params=["frame", "dask", "csv", "jsonl", "json", "parquet", "xlsx"])
def log(request, tmp_path):
    path = tmp_path / f"log.{request.param}"
    if request.param in ("frame", "dask"):
        return LOG if request.param == "frame" else dask.dataframe.from_pandas(LOG, 3)
    if "json" in request.param:
        LOG.to_json(path, orient="records", lines=request.param == "jsonl")
    else:
        getattr(LOG, f"to_{request.param.replace('xlsx', 'excel')}")(path, index=False)
    return path


def test_every_reader_gives_types_and_positions(log):
    weights = {"view": 1, "it's sold": 5, "share": 0, "veiw": 2}
    events = read_ratings(log, event_weights=weights, position="order", missing_ids=["NA"])
    reading, columns, summary = events.origin.reading, columns_of(events), events.describe()
    assert [reading.event_weights[n][0] for n in columns.types] == [*["view"] * 3, "it's sold"]
    assert columns.times.tolist() == [20240102, 20240101, 7, 9]
    assert (events.events, reading.positions, summary["skipped"]) == (True, True, 2)
    assert summary["event_types"] == {"view": 4, "share": 1, "it's sold": 1}
    assert ["'veiw'" in warning for warning in summary["warnings"]] == [True]


def test_several_types_need_weights(log):
    with pytest.raises(InputError, match=r"'view' \(4\).*event_weights=\{'view': 1, "):
        len(read_ratings(log))
    assert len(read_ratings(log, event=False)) == 6


def test_the_command_offers_weights_that_can_be_pasted(bsvd):
    LOG.to_csv("log.csv", index=False)
    error = bsvd("inspect log.csv", status=2).err
    assert "event_weights" not in error
    assert "--event-column none" in error
    assert re.search(r"events +6", bsvd("inspect log.csv --event-column none").out)
    pasted = re.search("editing (.*) or count", error)[1]
    assert "view: 4" in bsvd(f"inspect log.csv {pasted}").out


def test_types_and_ids_are_compared_as_text():
    frame = pd.DataFrame({"user": [1, -1, 2], "item": 1, "type": [1.0, 2.0, None]})
    assert len(read_ratings(frame, event_weights={"1": 1, 2: 3}, missing_ids="-1")) == 1


def test_one_type_needs_no_weights_and_ratings_have_no_types():
    assert len(read_ratings(LOG[:4])) == 4
    for name in ("type", "Action", "event_type"):
        assert not read_ratings(LOG.rename(columns={"event_type": name}).assign(stars=3)).events
    counted = read_ratings(LOG, rating="order", event_weights={"share": 3})
    assert (counted.events, columns_of(counted).ratings.tolist()) == (True, [8])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"event_weights": {"view": float("nan")}}, "finite"),
        ({"event_weights": {"view": "1"}}, "finite"),
        ({"event_weights": ["view"]}, "each type a number"),
        ({"event_weights": {"view": -1, "share": 0}}, "no weight above 0"),
        ({"event_weights": {1: 1, "1": 2}}, "two ways"),
        ({"event_weights": dict.fromkeys(range(33), 1)}, "limit is 32"),
        ({"event_weights": {"buy": 1}}, "6 with a type.*'view'"),
        ({"event_weights": {"view": 1}, "seen_events": ["share"]}, "have a weight"),
        ({"seen_events": ["view"]}, "have a weight"),
        ({"event_weights": {"view": 1}, "event": False}, "no type of event"),
        ({"position": "order", "timestamp": "order"}, "not both"),
        ({"position": "event_type"}, "row 0: the position 'view' is not a number"),
    ],
)
def test_options_that_cannot_hold_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        read_ratings(LOG, **options)


def test_weights_need_a_column_of_types():
    for source in (LOG[["user", "item"]], io.StringIO("12:\n1,3,2005-01-01\n")):
        with pytest.raises(InputError, match="event="):
            read_ratings(source, event_weights={"view": 1})


def test_a_model_of_an_earlier_release_counts_all_rows_alike():
    model = load(ROOT / "tests" / "formats" / "0.3.0" / "implicit-with-ratings.bsvd")
    assert len(model.read_ratings(LOG, rating="order")) == 6


def test_a_model_remembers_the_options(tmp_path):
    options = {"event_weights": {"view": 1, "share": 2}, "seen_events": "share"}
    events = read_ratings(LOG, **options, position="order", missing_ids="NA")
    BlockSVD(2).fit(events).save(tmp_path / "m.bsvd")
    again = load(tmp_path / "m.bsvd").read_ratings(LOG)
    assert again.origin.reading == events.origin.reading
    assert len(again) == 4


def read_as_advised(source, **options):
    """The columns that are taken with the options which a refusal offers."""
    with pytest.raises(InputError, match="likely read with") as error:
        read_ratings(io.StringIO(source), **options)
    advice = re.search(r"likely read with ([^.]*)", str(error.value))[1]
    advised = {role: ast.literal_eval(at) for role, at in re.findall(r"(\w+)=(\w+)", advice)}
    return read_ratings(io.StringIO(source), **advised).origin.reading.columns


@pytest.mark.parametrize(
    ("name", "options", "n_rows", "time"),
    [
        ("quotes.tsv", {"user": 0, "item": 5, "rating": False}, 300, "column 1"),
        ("quotes_refused.tsv", {"user": 0, "item": 5, "rating": False}, 300, "column 1"),
        ("time_ignored.csv", {"event": False, "rating": False}, 299, "event_time"),
        ("spare_column.tsv", {"user": 0, "item": 2, "rating": 3}, 300, None),
        ("anonymous.csv", {"rating": False}, 299, "eventdate"),
    ],
)
def test_logs_keep_their_rows_and_their_times(name, options, n_rows, time):
    summary = read_ratings(LOGS / name, **options).describe()
    assert (summary["ratings"], summary["columns"].get("timestamp")) == (n_rows, time)
    assert summary["unused_columns"]
    assert not set(summary["unused_columns"]) & set(summary["columns"].values())


titles = st.text('ab "', min_size=1, max_size=4).map(lambda title: f"{title}x{title[::2]}".strip())


@given(st.lists(titles, min_size=1, max_size=9), st.sampled_from([30, 2**24]))
def test_quotes_in_a_log_without_quoting_swallow_no_row(read, monkeypatch, titles, block_bytes):
    monkeypatch.setattr(text, "BLOCK_BYTES", block_bytes)
    rows = [f"u{n}\t{title}\t2024-01-31\n" for n, title in enumerate(["x", "x", *titles])]
    found = read("user\titem\tday\n" + "".join(rows)).to_pandas()
    assert found.user.tolist() == [f"u{n}" for n in range(len(rows))]
    for title, item in zip(titles, found.item[2:], strict=True):
        assert item == title or title[0] == title[-1] == '"'


def test_quotes_that_would_swallow_rows_of_a_csv_are_refused(read):
    with pytest.raises(InputError, match="line 3: a quote"):
        read('user,item\n1,x\n2,"Slow\n3,y\n4,Remix 12"\n')
    assert len(read('user,item,rating,note\n1,1,3,"a\nb, c, d, e"\n2,1,3,"Hi" there\n')) == 2


@pytest.mark.parametrize("days", ["%Y-%m-%d", "%m/%d/%Y %H:%M", "%d.%m.%y", "%d %b %Y", None])
def test_a_lone_column_of_dates_is_the_time(read, days):
    when = pd.date_range("2024-01-10", periods=6)
    frame = LOG[["user", "item", "order"]].assign(wann=when.strftime(days) if days else when)
    for events in (
        read_ratings(frame, rating=False),
        read_ratings(dask.dataframe.from_pandas(frame, 2), rating=False),
        read(frame.to_csv(), rating=False),
        read(frame.to_parquet(), "r.parquet", rating=False),
        read(frame.to_json(orient="records", lines=True, date_format="iso"), rating=False),
    ):
        assert events.to_pandas().timestamp.tolist() == when.tolist()
    summary = read_ratings(frame.assign(shipped=when), rating=False).describe()
    assert not summary["has_times"]
    assert "timestamp='wann' or timestamp='shipped'" in summary["warnings"][0]


def test_counts_are_no_times():
    with pytest.raises(InputError, match="counts plays or purchases, pass rating=2"):
        read_ratings(LOGS / "counts_as_time.txt", rating=False)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("{u},{day},{i},0", {"user": 0, "item": 2, "timestamp": 1}),
        ("{unix},{u},{i}", {"user": 1, "item": 2, "timestamp": 0}),
        ("{u},{i},7{i},pv,{unix}", {"user": 0, "item": 1, "timestamp": 4, "event": 3}),
        ("{u},{i},view,{unix}", {"user": 0, "item": 1, "timestamp": 3, "event": 2}),
        ("{u},{day},30.{i},-97.{i},{i}", {"user": 0, "item": 4, "timestamp": 1}),
    ],
)
def test_logs_without_a_header_are_refused_with_the_options_that_read_them(row, expected):
    rows = [
        row.format(u=n // 4, i=n * 37 % 501, day="2024-01-31T10:00Z", unix=1_600_000_000 + 9 * n)
        for n in range(40)
    ]
    assert read_as_advised("\n".join(rows), rating=False) == expected | {"rating": False}


def test_an_id_that_dwarfs_the_others_is_named():
    users = [f"u{n % 40}" if n % 5 < 2 else "(not set)" for n in range(500)]
    frame = pd.DataFrame({"user": users, "item": [n % 7 for n in range(500)]})
    (warning,) = read_ratings(frame).describe()["warnings"]
    assert re.search(r"60%.*missing_ids=\['\(not set\)'\]", warning)
    summary = read_ratings(frame, missing_ids=["(not set)"]).describe()
    assert (summary["ratings"], summary["skipped"], summary["warnings"]) == (200, 300, [])


def test_several_ids_in_a_cell_are_refused():
    for column in (3, 4):
        with pytest.raises(InputError, match="list of several ids"):
            read_ratings(LOGS / "list_cell.tsv", user=1, item=column, rating=False)
    baskets = [",".join(some) for n in (1, 2) for some in permutations(["tea", "jam", "egg"], n)]
    with pytest.raises(InputError, match="list of several ids"):
        read_ratings(list(enumerate(baskets)))
    variants = [f"{kind}, {hue}{size}" for kind in "AB" for hue in "CD" for size in ("", ", L")]
    assert len(read_ratings(list(enumerate(variants)))) == 8


def test_a_key_in_the_middle_of_json_lines_is_not_lost(read):
    lines = ['{"user": 1, "item": 2}'] * 3000
    lines[2500] = '{"user": 1, "item": 2, "eventType": "return"}'
    with pytest.raises(InputError, match="Pass event='eventType'"):
        read("\n".join(lines))
    assert len(read("\n".join(lines), event="eventType", event_weights={"return": 1})) == 1


def test_a_mistake_in_the_command_names_the_flag_and_the_role(bsvd):
    pd.DataFrame({"user": [1, 2], "item": None, "rating": 3}).to_csv("e.csv", index=False)
    assert "2 with no item" in bsvd("inspect e.csv", status=2).err
    error = bsvd("inspect r.csv --user-column who", status=2).err
    assert "no column for --user-column who." in error
    assert "user=" not in error


def test_near_misses_are_not_passed_over_in_silence(read):
    content = "user,item,event,eventdate\n1,2,view,44986\n2,2,View,44987\n2,3,share,44987\n"
    times, types = read(content, event_weights={"view": 1}).describe()["warnings"]
    assert "timestamp='eventdate'" in times
    assert "1 row(s) of the type 'View'" in types


def test_a_first_row_with_an_odd_title_is_no_header(read):
    assert len(read("u1\ti1\tUp\nu2\ti2\tSong 2\n", user=0, item=2, rating=False)) == 2


def test_a_column_with_words_among_its_numbers_is_not_offered_as_the_rating():
    rows = [
        f"{n // 4},2024-01-31T10:00Z,{900 + n % 7},{'S' if n == 9 else n % 3}" for n in range(40)
    ]
    expected = {"user": 0, "item": 2, "timestamp": 1, "rating": False}
    assert read_as_advised("\n".join(rows)) == expected


def test_one_refusal_tells_all_that_a_log_with_unusual_names_needs(read):
    with pytest.raises(InputError, match=r"item=.*rating=False"):
        read("userID,artistID,tagID\n1,2,3\n")


def test_quantities_that_are_read_as_ratings_get_a_warning(read):
    summary = read("user,item,Quantity\n1,2,6\n1,3,-6\n", rating="Quantity").describe()
    assert ['method="implicit"' in warning for warning in summary["warnings"]] == [True]


def test_a_refusal_offers_the_column_of_positions():
    log = pd.DataFrame({"user": [1, 1, 2], "item": [2, 3, 2], "position": [0, 1, 0]})
    with pytest.raises(InputError, match="pass position='position'"):
        read_ratings(log)
    assert read_ratings(log, position="position").report.columns["position"] == "position"
