"""After `forget`, a model is as if the user had never been there."""

import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_bits, assert_same_lists, clicks

from bsvd_dask import BlockSVD, load

PAIRS = clicks(120, 60, 8)
OWN = pd.DataFrame({"user": 3, "item": [900, 901]})  # items that nobody else has
LOG = pd.concat([PAIRS, OWN], ignore_index=True)
KINDS = {
    "events": LOG,
    "timed": LOG.assign(timestamp=10**9 + 3600 * np.random.default_rng(0).permutation(len(LOG))),
    "ratings": LOG.assign(rating=1 + (LOG.user + LOG.item) % 5),
}


@pytest.mark.parametrize("keep_ratings", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_the_file_equals_that_of_a_fit_without_the_user(kind, keep_ratings, tmp_path):
    log, rest = KINDS[kind], KINDS[kind].query("user != 3")
    model = BlockSVD(8, keep_ratings=keep_ratings).fit(log).mark_seen(log[log.user == 3])
    model.forget(3, history=log).save(tmp_path / "forgot")
    BlockSVD(8, keep_ratings=keep_ratings).fit(rest).save(tmp_path / "never")
    forgot, never = np.load(tmp_path / "forgot"), np.load(tmp_path / "never")
    for name in set(never) - {"header.json"}:
        np.testing.assert_array_equal(forgot[name], never[name], name)
    extra = set(forgot) - set(never)
    assert extra == (set() if kind == "timed" else {"forgotten_hashes"})
    assert 900 not in model.item_ids_


@pytest.mark.parametrize("keep_ratings", [True, False])
@pytest.mark.parametrize("call", ["update", "fold_in"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore:history has")
def test_no_history_brings_the_erased_rows_back(kind, call, keep_ratings, tmp_path):
    log = KINDS[kind]
    later = {"timestamp": 10**9 + 3600 * len(log)} if kind == "timed" else {}
    items = np.setdiff1d(PAIRS.item, PAIRS.item[PAIRS.user == 3])
    first, second = (log[:1].assign(user=3, item=item, **later) for item in items[:2])
    model = BlockSVD(8, keep_ratings=keep_ratings).fit(log).forget(3, history=log)
    if call == "update":
        model.update(first, history=pd.concat([log, first]))
    else:
        model.fold_in(first)
    model.save(tmp_path / "m", keep_ratings=False)
    everything = pd.concat([log, first, second])
    model = load(tmp_path / "m").update(second, history=everything)
    model.forget(4, history=everything)
    remaining = pd.concat([log.query("user not in (3, 4)"), first, second])
    expected = BlockSVD(8, keep_ratings=False).fit(remaining)
    assert_same_lists(
        model.recommend(3, history=everything), expected.recommend(3, history=remaining)
    )


@pytest.mark.parametrize("kind", ["events", "timed"])
def test_a_batch_counts_again_once_its_user_is_forgotten(kind, tmp_path):
    log = KINDS[kind]
    log[log.user.isin([3, 4])].to_csv(batch := tmp_path / "b.csv", index=False)
    model = BlockSVD(8).fit(log[~log.user.isin([3, 4])]).update(batch).forget(3).update(batch)
    assert model.last_update_.changed_ratings == (log.user == 3).sum()
    assert model._model.users.rated.data.sum() == len(log)


@pytest.mark.parametrize("kind", ["events", "timed"])
@pytest.mark.filterwarnings("ignore:history has")
def test_a_cluster_ignores_the_erased_rows_too(kind, client):
    log = KINDS[kind]
    back = log[:1].assign(user=3, **({"timestamp": 1_003_000_000} if kind == "timed" else {}))
    lazy, remaining = dd.from_pandas(pd.concat([log, back]), 3), log.query("user not in (3, 4)")
    model = BlockSVD(8, client=client).fit(dd.from_pandas(log, 3)).forget(3, history=lazy)
    model.update(back, history=lazy).forget(4, history=lazy)
    expected = BlockSVD(8).fit(pd.concat([remaining, back]))
    assert_same_lists(model.recommend(history=lazy), expected.recommend())


@pytest.mark.parametrize("kind", ["events", "timed"])
def test_a_user_who_returns_with_only_features_has_no_history(kind):
    log, users = KINDS[kind], pd.DataFrame({"user": range(120), "club": list("abc") * 40})
    model = BlockSVD(8, keep_ratings=False).fit(log, user_features=users).forget(3, history=log)
    model.fold_in(user_features=users[users.user == 3])
    rest = log[log.user != 3]
    assert_same_lists(model.recommend(3, history=log), model.recommend(3, history=rest))


def test_without_kept_ratings_the_command_needs_a_whole_history(bsvd):
    log = KINDS["ratings"]
    log.to_csv("all.csv", index=False)
    log[:-20].to_csv("some.csv", index=False)
    BlockSVD(8, keep_ratings=False).fit(log).save("lean")
    assert "--history" in bsvd("forget lean --user 3 --out lean", 2).err
    assert "Pass all" in bsvd("forget lean --user 3 --history some.csv --out lean", 2).err
    results = json.loads(bsvd("forget lean --user 3 --history all.csv --out lean --json").out)
    assert (results["removed_ratings"], results["removed_items"]) == ((log.user == 3).sum(), 2)
    assert_same_bits(load("lean"), BlockSVD(8).fit(log[log.user != 3]))


@pytest.mark.parametrize("odd_time", [np.nan, 4e9])
@pytest.mark.filterwarnings("ignore")
def test_erased_rows_stay_out_if_their_times_cannot_tell(odd_time):
    log = KINDS["timed"].astype({"timestamp": float})
    end = log.timestamp.max()
    log.loc[log.item == 900, "timestamp"] = odd_time
    log.loc[log.item == 900, "item"] = other = np.setdiff1d(PAIRS.item, log.item[log.user == 3])[0]
    back = log[:1].assign(user=3, item=901, timestamp=end + 99)
    model = BlockSVD(8, keep_ratings=False).fit(log).forget(3, history=log)
    everything = pd.concat([log, back])
    model.update(back, history=log).update(log[:1].assign(user=5), history=everything)
    assert other in model.recommend(3, 1000, history=everything).item.tolist()


def test_forgetting_many_items_does_not_excuse_a_history_that_lacks_a_user():
    model = BlockSVD(8, keep_ratings=False).fit(LOG)
    with pytest.raises(ValueError, match="history lacks"):
        model.forget(items=range(20), history=LOG[LOG.user != 7])


@pytest.mark.parametrize("kind", ["events", "timed"])
def test_forgetting_somebody_else_does_not_make_a_file_count_twice(kind, tmp_path):
    pd.DataFrame({"user": 999, "item": [1, 2]}).to_csv(batch := tmp_path / "b.csv", index=False)
    model = BlockSVD(8).fit(KINDS[kind]).update(batch).forget(3).update(batch)
    assert model.last_update_.skipped_ratings == 2
