"""Wrong clocks: they move neither the present of a log, nor its length, nor its unit."""

import copy

import numpy as np
import pandas as pd
import pytest
from helpers import clicks, with_times

from bsvd_dask import BlockSVD, read_ratings
from bsvd_dask.datasets import make_ratings
from bsvd_dask.errors import InputWarning
from bsvd_dask.factors.part import time_binning
from bsvd_dask.item_item.part import ListModel, present_of

DAY, YEAR, IN_2099 = 86400, 365 * 86400, 4_080_000_000
EVENTS = clicks(600, 200, 20)
EVENTS["timestamp"] = 10**9 + np.random.default_rng(0).integers(YEAR, size=len(EVENTS))
END = EVENTS.timestamp.max()
RATINGS = with_times(make_ratings(300, 100, 6000))


@pytest.fixture(scope="module")
def model():
    return BlockSVD(8).fit(EVENTS)


def one_user(time):
    return pd.DataFrame({"user": 9999, "item": np.arange(40), "timestamp": time + np.arange(40)})


@pytest.mark.parametrize("time", [0, END + 3 * YEAR, IN_2099])
@pytest.mark.parametrize("call", ["fit", "update"])
def test_one_user_cannot_move_the_present(model, call, time):
    rows = pd.concat([EVENTS, one_user(time)]) if call == "fit" else one_user(time)
    with pytest.warns(InputWarning, match=f"^40 of {len(rows):,} times") as caught:
        spoilt = getattr(copy.copy(model), call)(rows)
    assert len(caught) == 1
    assert present_of(spoilt._model) == present_of(model._model)


def test_a_clock_that_is_weeks_ahead_moves_neither_the_present_nor_a_trend(model):
    spoilt = copy.copy(model).update(one_user(END + 20 * DAY))
    assert present_of(spoilt._model) == present_of(model._model)
    assert np.array_equal(spoilt._model[ListModel].trends, model._model[ListModel].trends)


@pytest.mark.parametrize(
    ("time", "share"), [(0, 0.03), (0, 0.6), (10**9 - 5 * YEAR, 0.03), (IN_2099, 0.03)]
)
def test_a_placeholder_of_many_users_does_not_stretch_the_period(model, time, share):
    events, n_odd = EVENTS.copy(), int(share * len(EVENTS))
    events.iloc[:n_odd, 2] = time
    with pytest.warns(InputWarning, match=f"^{n_odd:,} of"):
        spoilt = BlockSVD(8).fit(events)
    assert present_of(spoilt._model) == pytest.approx(END, abs=2 * DAY)
    assert spoilt._model[ListModel].trend_half_life < YEAR / 5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("gap", [60 * DAY, 5 * YEAR])
def test_a_gap_after_which_many_users_go_on_moves_the_present(model, gap):
    later = pd.DataFrame({"user": np.arange(30), "item": 7, "timestamp": END + gap})
    for moved in BlockSVD(8).fit(pd.concat([EVENTS, later])), copy.copy(model).update(later):
        assert present_of(moved._model) == END + gap


@pytest.mark.parametrize("unit", ["days", "seconds", "milliseconds", "dates"])
@pytest.mark.parametrize("method", ["biased", "temporal"])
def test_one_odd_rating_moves_neither_the_recent_baseline_nor_the_bins(method, unit):
    def in_unit(ratings):
        times = ratings.timestamp
        forms = {"days": times // DAY, "seconds": times, "milliseconds": times * 1000}
        return ratings.assign(timestamp=forms.get(unit, pd.to_datetime(times, unit="s")))

    train, test = RATINGS[1000:].sort_values("timestamp"), in_unit(RATINGS[:1000])
    odd = train.copy()
    odd.iloc[len(odd) // 2, 3] = IN_2099
    clean = BlockSVD(2, method=method, n_epochs=1).fit(in_unit(train))
    with pytest.warns(InputWarning, match="^1 of 5,000 times"):
        spoilt = BlockSVD(2, method=method, n_epochs=1).fit(in_unit(odd))
    scores = [each.evaluate(test, n=10)["recent_baseline_ndcg"] for each in (clean, spoilt)]
    assert scores[0] == scores[1]
    recent = train[train.timestamp > train.timestamp.max() - 28 * DAY]
    n_liked = (recent.rating >= train.rating.mean()).sum()
    assert spoilt._model.items.recent_likes.sum() == pytest.approx(n_liked, rel=0.1)
    if method == "temporal":
        assert time_binning(spoilt._model)[:4] == time_binning(clean._model)[:4]


def test_one_time_in_seconds_does_not_change_the_unit_of_days():
    events = EVENTS.assign(timestamp=EVENTS.timestamp // DAY)
    events.iloc[0, 2] = 10**9
    _, test = read_ratings(events).split(at=pd.Timestamp(END - 30 * DAY, unit="s"))
    assert len(test) == pytest.approx(len(events) / 12, rel=0.15)


@pytest.mark.parametrize("stray", [0, 99999999, 20011399])
def test_one_stray_number_leaves_dates_that_are_written_as_digits(stray):
    dates = pd.to_datetime(EVENTS.timestamp, unit="s").dt.normalize()
    events = EVENTS.assign(timestamp=dates.dt.strftime("%Y%m%d").astype(int))
    events.iloc[0, 2] = stray
    with pytest.warns(InputWarning, match="^1 of"):
        model = BlockSVD(8).fit(events)
    assert present_of(model._model) == pytest.approx(END, abs=2 * DAY)
