import uuid

import dask.dataframe
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import triples
from hypothesis import given
from hypothesis import strategies as st

from bsvd_dask import BlockSVD, read_ratings
from bsvd_dask.data import encoding
from bsvd_dask.engine import runner
from bsvd_dask.io.read import frames

COLUMNS = ["user", "item", "rating", "timestamp"]
few = st.integers(0, 5)
events = st.lists(st.tuples(few, few, few, few), min_size=1, max_size=60)


@pytest.fixture(autouse=True)
def small_partitions(monkeypatch):
    for module in (frames, encoding, runner):
        monkeypatch.setattr(module, "partition_size", lambda n: max(n // 5, 4))


@given(events, st.booleans())
def test_the_latest_of_a_repeated_pair_stands(rows, timed):
    frame = pd.DataFrame(rows, columns=COLUMNS)[COLUMNS[: 3 + timed]]
    ordered = frame.sort_values("timestamp", kind="stable") if timed else frame
    expected = ordered.drop_duplicates(["user", "item"], keep="last").sort_index()
    ratings = read_ratings(frame)
    np.testing.assert_array_equal(ratings.to_pandas(), expected)
    assert (len(ratings), ratings.describe()["repeats"]) == (
        len(expected),
        len(frame) - len(expected),
    )


@pytest.mark.parametrize(
    "ids",
    [
        [-(2**63), 0, 2**63 - 1],
        [-5, 3, 10**12],
        [1, 2**63, 2**64 - 1],
        [-1, 2, 10**30],
        ["-1", "9", "10"],
        ["007", "7", "NA"],
        ["Z", "a", "é"],
    ],
)
def test_ids_come_back_as_they_went_in_and_sorted(ids):
    frame = pd.DataFrame(
        {"user": pd.Series(ids[::-1], dtype=object), "item": 1, "rating": [1, 2, 3]}
    )
    assert read_ratings(frame).to_pandas().user.tolist() == ids[::-1]
    model = BlockSVD().fit(frame)
    assert model.user_ids_.tolist() == ids
    assert not np.isnan(model.predict(frame.astype({"user": str}), unknown="nan")).any()


def test_ids_of_other_types_become_text():
    ids = [uuid.UUID(int=1), uuid.UUID(int=2)]
    frame = pd.DataFrame({"user": ids, "item": [1.5, 2.0], "rating": [True, False]})
    assert triples(read_ratings(frame)) == [(str(ids[0]), "1.5", 1), (str(ids[1]), "2", 0)]
    assert len(read_ratings([(196, 1, 3), ("196", 1.0, 4)])) == 1


def test_values():
    frame = pd.DataFrame({"user": range(5), "item": 1, "rating": [0, -2, None, np.nan, 4]})
    assert triples(read_ratings(frame)) == [("0", "1", 0), ("1", "1", -2), ("4", "1", 4)]
    assert read_ratings(frame, missing=0).describe()["skipped"] == 3
    assert len(read_ratings(np.ma.masked_equal([[1, 2, 3], [1, 3, -1]], -1))) == 1
    matrix = scipy.sparse.coo_array(([0, 2, 5], ([0, 3, 3], [1, 1, 1])))
    assert triples(read_ratings(matrix)) == [("0", "1", 0), ("3", "1", 5)]


def test_times_beside_y_choose_the_latest():
    pairs = pd.DataFrame({"user": [1, 1], "item": [2, 2], "timestamp": [9, 1]})
    assert BlockSVD().fit(pairs, [5, 1]).global_mean_ == 5
    lazy = dask.dataframe.from_pandas(pairs.assign(y=[5, 1]), 2)
    assert BlockSVD().fit(lazy.drop(columns="y"), lazy.y).global_mean_ == 5


def test_a_pivot_table_and_a_series():
    frame = pd.DataFrame({"user": ["a", "a", "b"], "item": [1, 2, 2], "rating": [3.0, 0, 4]})
    wide = frame.pivot(index="user", columns="item", values="rating")
    assert triples(read_ratings(wide, layout="wide")) == triples(frame)
    assert triples(read_ratings(wide.reset_index(), layout="wide")) == triples(frame)
    assert triples(read_ratings(wide.reset_index()[1:], layout="wide")) == triples(frame[2:])
    with pytest.raises(ValueError, match="index or its first column"):
        read_ratings(wide.set_axis([5, 9]), layout="wide")
    assert triples(read_ratings(frame.set_index(["user", "item"]).rating)) == triples(frame)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (pd.DataFrame(columns=COLUMNS), "no ratings"),
        ([], "no ratings"),
        ([(1, 1, np.nan)], "no ratings"),
        ([(1, 1, 1), (1, 2, np.inf)], "row 1: the rating inf"),
        ([(1, 1, 1), (1, 2, 1e39)], "row 1"),
        ([(None, 1, 1), (1, " ", 1)], "no ratings"),
        ([(1, 1, "good")], "'good' is not a finite number"),
        (pd.DataFrame({"a": [1], "b": [1], "c": [1]}), "user=, item=, rating="),
        (
            pd.DataFrame({"user": [1], "item": [1], "rating": pd.to_datetime(["2020"])}),
            "not numbers",
        ),
        (np.array([[2**25, 1, 1]], "f4"), "cannot tell whole numbers"),
        (np.ones((3, 9)), "layout"),
        (np.ones(3), "shape"),
        (([1, 2, 3], [4, 5, 6]), "rows or columns"),
        (None, "NoneType"),
    ],
)
def test_bad_input_is_explained(source, message):
    with pytest.raises(ValueError, match=message):
        BlockSVD().fit(source)


def test_ratings_do_not_follow_later_changes_to_their_source():
    rows = np.array([[1, 1, 3, 50], [2, 1, 4, 60]], order="F")
    ratings, expected = read_ratings(rows), rows.copy()
    rows[:] = 0
    np.testing.assert_array_equal(ratings.to_pandas(), expected)


def test_a_random_split_is_exact_and_ignores_order_and_partitions(ratings):
    train, test = read_ratings(ratings).split(0.25, random_state=4)
    assert (len(train), len(test)) == (18_000, 6000)
    assert sorted(triples(train) + triples(test)) == triples(ratings)
    lazy = dask.dataframe.from_pandas(ratings[::-1], npartitions=7, sort=False)
    assert triples(read_ratings(lazy).split(6000, random_state=4)[1]) == triples(test)
    assert triples(read_ratings(ratings).split(0.25)[1]) != triples(test)


@pytest.mark.parametrize("kind", ["i8", "f8", "datetime64[s]"])
def test_a_split_by_time_is_one_cut(ratings, kind):
    timed = ratings.assign(timestamp=(np.arange(len(ratings)) // 10 - 500).astype(kind))
    train, test = (part.to_pandas() for part in read_ratings(timed).split(0.2, by="time"))
    assert train.timestamp.max() < test.timestamp.min()
    assert len(test) == 4800


@pytest.mark.parametrize("by", ["random", "time"])
def test_a_split_per_user(ratings, by):
    timed = ratings.assign(timestamp=range(len(ratings)))
    test = read_ratings(timed).split(per_user=3, by=by)[1].to_pandas()
    eligible = timed[timed.groupby("user").user.transform("size") > 3]
    assert test.user.value_counts().to_dict() == dict.fromkeys(eligible.user, 3)
    assert (triples(test) == triples(eligible.groupby("user").tail(3))) == (by == "time")


@pytest.mark.parametrize(
    "options",
    [{"test_size": 0}, {"test_size": 1.0}, {"test_size": 0.01}, {"by": "user"}, {"per_user": 9}],
)
def test_a_bad_split_is_explained(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        read_ratings([(1, 1, 1), (1, 2, 1)]).split(**options)
