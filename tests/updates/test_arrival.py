"""An update depends on which events happened, and not on how they arrived."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import FORMATS, assert_same_bits, assert_same_lists, clicks

from bsvd_dask import BlockSVD, load

DAY, START = 86400, 10**9
PAIR = ["user", "item"]
PAIRS = clicks(120, 60, 8)
pytestmark = pytest.mark.filterwarnings("error:.*counted as new", "ignore:history has")


def totals(model):
    rated = model._model.users.rated
    pairs = zip(model.user_ids_[rated.rows], model.item_ids_[rated.indices], strict=True)
    return dict(zip(pairs, rated.data.tolist(), strict=True))


def timed_log(rng, size=900):
    """Events of 80 days, many of them repeats. Some are identical."""
    columns = {"user": rng.integers(0, 30, size), "item": rng.integers(0, 12, size)}
    times = START + DAY * np.sort(rng.integers(0, 80, size))
    log = pd.DataFrame(columns).assign(rating=rng.integers(1, 3, size), timestamp=times)
    log.loc[(log.user < 6) & (log.timestamp < START + 50 * DAY), "user"] += 6  # these join late
    return pd.concat([log, log[::7]]).sort_index()  # a copy has the index of its original


def fit(log, **parameters):
    return BlockSVD(4, method="implicit", **parameters).fit(log)


@pytest.mark.parametrize("keep_ratings", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_any_delivery_gives_the_counts_of_one_fit(seed, keep_ratings, tmp_path):
    rng = np.random.default_rng(seed)
    log = timed_log(rng)
    # Identical rows travel together, since no model could tell them from a replay otherwise.
    log.index = log.groupby(["timestamp", *PAIR, "rating"]).ngroup().to_numpy()
    first = log.index[log.timestamp >= START + 50 * DAY].min()
    cuts = np.sort(rng.integers(first, log.index.max(), 7)).tolist()
    ends = zip([first, *cuts], [*cuts, log.index.max() + 1], strict=True)
    batches = [log[(log.index >= a - rng.integers(40)) & (log.index < b)] for a, b in ends]
    remaining = written = log[log.index < first]  # `written` keeps the rows of forgotten users
    model, forgotten = fit(remaining, keep_ratings=keep_ratings), []
    for step, number in enumerate(rng.permutation([*range(8), *rng.integers(0, 8, 4)])):
        batch = batches[number].query("user not in @forgotten")
        if step == 11:  # a forgotten user returns
            back = log[:1].assign(user=forgotten[0], timestamp=START + 81 * DAY).set_axis([-1])
            batch = pd.concat([batch, back])
        new, earlier = batch[~batch.index.isin(remaining.index)], written
        remaining, written = pd.concat([remaining, new]), pd.concat([written, new])
        model.update(batch, history=written if rng.random() < 0.5 else earlier)
        if keep_ratings:
            assert model.last_update_.skipped_ratings == len(batch) - len(new)
        if step in (3, 7):
            forgotten.append(rng.choice(remaining.user))
            remaining = remaining[remaining.user != forgotten[-1]]
            model.forget(forgotten[-1], history=written).save(tmp_path / "m")
            model = load(tmp_path / "m")
        if keep_ratings:
            assert totals(model) == remaining.groupby(PAIR).rating.sum().to_dict()
        for side, role in zip(model._model.sides, PAIR, strict=True):
            expected = remaining.drop_duplicates(PAIR)[role].value_counts().sort_index()
            assert side.counts.tolist() == expected.tolist()
    # A new fit shows the totals even of a model that does not keep them.
    user = remaining.user.iloc[0]
    model.forget(user, history=written)
    options = {"exclude_seen": False}
    assert_same_lists(
        model.recommend(history=written, **options),
        fit(remaining[remaining.user != user]).recommend(**options),
    )


@pytest.mark.filterwarnings("ignore:.*wrong clock")
def test_a_late_day_counts_whatever_one_users_clock_says(bsvd):
    log = timed_log(np.random.default_rng(0))
    wrong = pd.DataFrame({"user": 7, "item": np.arange(300) % 12, "rating": 1, "timestamp": 4.1e9})
    log = pd.concat([log, wrong.astype(int)])
    late, next_day = (log.timestamp == START + day * DAY for day in (70, 71))
    fit(log[~late]).save("events")
    log[late | next_day].to_csv("late.csv", index=False)
    results = json.loads(bsvd("update events late.csv --out events --json").out)
    assert results["skipped_ratings"] == next_day.sum()
    assert totals(load("events")) == totals(fit(log))
    assert "skipped events" in bsvd("update events late.csv --out events").out


def test_a_day_of_dates_may_come_in_two_batches():
    def day(*rows):
        return pd.DataFrame(rows, columns=[*PAIR, "rating"]).assign(timestamp="2024-03-02")

    model = fit(PAIRS.assign(rating=1, timestamp="2024-03-01"))
    model.update(day((900, 5, 1), (900, 6, 1))).update(day((900, 5, 2), (900, 6, 1), (900, 6, 1)))
    assert (totals(model)[900, 5], totals(model)[900, 6]) == (3, 2)


def test_before_the_window_a_whole_log_is_skipped_and_a_doubtful_event_is_reported():
    log = timed_log(np.random.default_rng(1))
    own = pd.DataFrame(
        {
            "user": 99,
            "item": 1,
            "rating": 1,
            "timestamp": [START, START + 9 * DAY, START + 79 * DAY],
        }
    )
    model = fit(log := pd.concat([log, own]))
    assert model.update(log).last_update_.skipped_ratings == len(log)
    with pytest.warns(match="1 events .* counted as new"):
        model.update(own[:1].assign(timestamp=START + DAY))
    assert totals(model)[99, 1] == 4


def test_untimed_events_always_count_but_a_file_counts_once(tmp_path):
    model = BlockSVD(4).fit(PAIRS)
    (tmp_path / "day.csv").write_text("user,item\n9002,5\n")
    for _ in range(5):
        model.update([(9001, 5)]).update(tmp_path / "day.csv")
    assert (totals(model)[9001, 5], totals(model)[9002, 5]) == (5, 1)
    assert model.last_update_.skipped_ratings == 1


@pytest.mark.parametrize("keep_ratings", [True, False])
@pytest.mark.parametrize("times", [{}, {"timestamp": START}])
def test_a_batch_counts_once_after_fold_in(times, keep_ratings):
    old = PAIRS.assign(**times)
    batch = pd.DataFrame({"user": 900, "item": [1, 1, 2, 7]}).assign(**times)
    whole = pd.concat([old, batch])
    model = BlockSVD(4, keep_ratings=keep_ratings).fit(old).fold_in(batch)
    model.update(batch, history=whole)
    if keep_ratings:
        assert totals(model) == whole.groupby(PAIR).size().to_dict()
    once = BlockSVD(4, keep_ratings=keep_ratings).fit(old).fold_in(batch)
    once.update(batch[:0] if keep_ratings else batch, history=old)
    assert_same_lists(model.recommend(history=whole), once.recommend(history=whole))


@pytest.mark.parametrize(("method", "keep_ratings"), [("temporal", True), ("biased", False)])
@pytest.mark.filterwarnings("ignore:.*repeat a pair")
def test_an_older_rating_does_not_replace_a_newer_one(method, keep_ratings):
    log = PAIRS.assign(rating=1 + (PAIRS.user + PAIRS.item) % 5, timestamp=START + PAIRS.index)
    older = log[:100].assign(rating=3, timestamp=START - DAY)
    batch = pd.concat([older, log[100:].assign(rating=6 - log.rating, timestamp=START + DAY)])
    model = BlockSVD(4, method=method, keep_ratings=keep_ratings).fit(log)
    assert model.update(batch, history=log).last_update_.refitted
    assert_same_bits(model, BlockSVD(4, method=method).fit(pd.concat([log, batch])))


def test_a_file_without_ratings_has_no_single_events(tmp_path):
    fit(timed_log(np.random.default_rng(0))).save(tmp_path / "m", keep_ratings=False)
    assert not [name for name in np.load(tmp_path / "m") if "events" in name or "rated" in name]


def test_a_model_of_format_3_skips_its_own_log_and_takes_a_later_one():
    model, log = load(FORMATS / "0.3.0/implicit-with-ratings.bsvd"), FORMATS / "0.2.0/ratings.csv"
    before, log = totals(model), pd.read_csv(log)
    assert totals(model.update(log)) == before
    later = log.assign(timestamp=log.timestamp + 1)
    model.update(later).forget(log.user[0]).update(later[later.user != log.user[0]])
    assert totals(model) == {pair: 2 * n for pair, n in before.items() if pair[0] != log.user[0]}
