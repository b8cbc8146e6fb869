"""Event logs: types of event, positions, missing ids, and which column is which."""

import io
import re

import dask.dataframe
import pandas as pd
import pytest

from bsvd_dask import BlockSVD, load, read_ratings
from bsvd_dask.engine.resources import Resources
from bsvd_dask.errors import InputError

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
    assert len(read_ratings(log, event=False, rating=False)) == 6


def test_the_command_offers_weights_that_can_be_pasted(bsvd):
    LOG.to_csv("log.csv", index=False)
    error = bsvd("inspect log.csv", status=2).err
    assert "event_weights" not in error
    assert "--event-column none" in error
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
        ({"event_weights": {"view": 1}, "event": False}, "leave it or"),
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


def test_a_model_remembers_the_options(tmp_path):
    options = {"event_weights": {"view": 1, "share": 2}, "seen_events": "share"}
    events = read_ratings(LOG, **options, position="order", missing_ids="NA")
    BlockSVD(2).fit(events).save(tmp_path / "m.bsvd")
    again = load(tmp_path / "m.bsvd").read_ratings(LOG)
    assert again.origin.reading == events.origin.reading
    assert len(again) == 4
