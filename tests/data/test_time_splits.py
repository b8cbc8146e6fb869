"""Events are tested on their future: by the clock, or on the end of each user's history."""

import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from helpers import clicks

from bsvd_dask import BlockSVD, cross_validate, load, read_ratings, tune
from bsvd_dask.errors import InputWarning
from bsvd_dask.experiments.folds import rolling_folds


@pytest.fixture(scope="module")
def visits():
    """Users with 1 to 15 events, which the column `visit` numbers in baskets of one or two."""
    pairs = clicks(300, 60, 16).sample(frac=1, random_state=0).reset_index(drop=True)
    order = pairs.groupby("user").cumcount()
    return pairs.assign(visit=order // (1 + pairs.user % 2))[order <= pairs.user % 15]


@pytest.fixture(scope="module")
def timed(visits):
    return visits[["user", "item"]].assign(timestamp=10**9 + 3600 * visits.index)


def rows(part):
    return sorted(part.to_pandas().itertuples(index=False, name=None))


def test_only_events_with_times_are_cut_by_time_by_default(timed):
    events = read_ratings(timed)
    assert rows(events.split()[1]) == rows(events.split(by="time")[1])
    assert rows(events.split()[1]) != rows(events.split(by="random")[1])
    rated = timed.assign(rating=1 + timed.item % 5)
    useless = [timed.assign(timestamp=value) for value in (np.nan, 10**9)]
    for table in rated, timed.drop(columns="timestamp"), *useless:
        source = read_ratings(table)
        assert rows(source.split()[1]) == rows(source.split(by="random")[1])


@pytest.mark.parametrize("size", [0.1, 0.3, 400])
def test_positions_are_cut_at_the_end_of_each_history(visits, size):
    parts = read_ratings(visits, position="visit").split(size)
    train, test = (part.to_pandas() for part in parts)
    assert (test.position > test.user.map(train.groupby("user").position.max())).all()
    assert len(train) + len(test) == len(visits)
    assert len(test) == pytest.approx(size * len(visits) if size < 1 else size, rel=0.1)
    lazy = read_ratings(dd.from_pandas(visits[::-1], 3, sort=False), position="visit")
    assert rows(lazy.split(size)[1]) == rows(parts[1])


def test_each_fold_of_positions_trains_on_all_that_earlier_folds_had(visits):
    folds = list(rolling_folds(read_ratings(visits, position="visit"), 3))
    so_far = rows(folds[0].train)
    for train, test in folds:
        assert rows(train) == so_far
        so_far = sorted(so_far + rows(test))
    assert len(so_far) == len(visits)


def test_cross_validation_and_tuning_go_forward_in_time_unless_told(timed):
    model = BlockSVD(8)
    by_time, shuffled = (cross_validate(model, timed, 2, by=by) for by in (None, "random"))
    assert by_time.n_ratings.tolist() == pytest.approx([len(timed) / 4] * 2, abs=1)
    assert shuffled.n_ratings.sum() == len(timed)
    train, test = read_ratings(timed).split(1 / 8)
    own, other = (tune(model, timed, n_trials=1, by=by).trials for by in (None, "random"))
    assert own.validation_ndcg[0] == model.fit(train).evaluate(test)["ndcg"]
    assert own.validation_ndcg[0] != other.validation_ndcg[0]
    with pytest.raises(ValueError, match="only with a number of folds"):
        cross_validate(model, timed, "time", by="random")


def test_the_commands_cut_counts_by_time_too(bsvd, timed):
    timed.assign(plays=1 + timed.item % 3).to_csv("log.csv", index=False)
    options = "--events --rating-column plays --json"
    expected = json.loads(bsvd(f"demo log.csv {options}").out)["ndcg"]
    for by, is_same in ("", True), ("--by time", True), ("--by random", False):
        out = bsvd(f"train log.csv --out m --test-size 0.2 {by} {options}").out
        assert (json.loads(out)["ndcg"] == expected) is is_same


def test_short_sessions_get_advice_that_works(visits):
    log = visits.assign(timestamp=10**9 + 600 * visits.user + visits.visit)
    sessions = read_ratings(log, rating=False)
    with pytest.warns(InputWarning, match="short sessions.*per_user=1"):
        sessions.split()
    train, test = sessions.split(per_user=1)
    assert BlockSVD(8).fit(train).evaluate(test)["ranked_users"] > 250


@pytest.mark.parametrize(("first", "lazy"), [(0, False), (1, True)])
def test_positions_that_are_given_as_times_are_taken_for_positions(visits, first, lazy, tmp_path):
    log = visits.assign(visit=visits.visit + first)
    source = dd.from_pandas(log, 3) if lazy else log
    train, test = read_ratings(source, timestamp="visit").split()
    named_train, named_test = read_ratings(log, position="visit").split()
    with pytest.warns(InputWarning, match="taken for positions.*position="):
        BlockSVD(8).fit(train).save(tmp_path / "m")
    model, named = load(tmp_path / "m"), BlockSVD(8).fit(named_train)
    assert model.evaluate(test) == named.evaluate(named_test)
    model.update(test)
    named.update(named_test)
    pd.testing.assert_frame_equal(model.recommend(), named.recommend())


@pytest.mark.parametrize(
    ("n_days", "chance", "join", "leave"),
    [(8, 0.95, 0, 0), (52, 0.8, 0, 0), (30, 0.9, 1, 1), (30, 0.2, 0, 1), (3, 0.7, 0, 0)],
)
def test_day_numbers_stay_times(n_days, chance, join, leave):
    rng = np.random.default_rng(0)
    firsts, lasts = np.sort(rng.integers(0, n_days, (2, 200, 1)), axis=0)
    days = np.arange(n_days)
    active = (days >= firsts * join) & (days <= (lasts if leave else n_days))
    users, times = np.nonzero(active & ((rng.random(active.shape) < chance) | (days == 0)))
    log = pd.DataFrame({"user": users, "item": rng.integers(0, 50, len(users)), "timestamp": times})
    train, test = (part.to_pandas() for part in read_ratings(log).split())
    assert train.timestamp.max() < test.timestamp.min()
