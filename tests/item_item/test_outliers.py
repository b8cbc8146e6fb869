"""One user who lies far from all others does not steer their lists."""

import copy

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_lists, clicks, with_outlier

from bsvd_dask import BlockSVD, load
from bsvd_dask.item_item import fit, histories
from bsvd_dask.item_item.part import ListModel

pytestmark = pytest.mark.filterwarnings("ignore:.*times lie far")

EVENTS = clicks(600, 200, 20).assign(rating=1)
EVENTS["timestamp"] = 10**9 + np.random.default_rng(0).integers(10**7, size=len(EVENTS))
USERS = range(600)
KINDS = [["times"], ["count"], ["items"], ["times", "count", "items"]]


def fitted(events):
    return BlockSVD(16, method="implicit").fit(events)


@pytest.fixture(scope="module")
def model():
    return fitted(EVENTS)


@pytest.mark.parametrize("kinds", KINDS, ids="+".join)
@pytest.mark.parametrize("call", ["fit", "update"])
def test_the_lists_of_all_others_stay_as_they_are(model, call, kinds):
    events = with_outlier(EVENTS, kinds)
    spoilt = getattr(copy.copy(model), call)(events if call == "fit" else events[len(EVENTS) :])
    assert spoilt.recommend(USERS).equals(model.recommend(USERS))
    own = spoilt.recommend(-1, exclude_seen=False)
    assert (len(own), own.known.all(), np.isfinite(own.score).all()) == (10, True, True)


def test_an_outlier_is_found_in_any_partition(model, monkeypatch):
    monkeypatch.setattr(histories, "_PARTITION_ENTRIES", 2000)
    monkeypatch.setattr(histories, "_MIN_ENTRIES_PER_ITEM", 1)
    spoilt = fitted(with_outlier(EVENTS, KINDS[-1]).replace({"user": {-1: 10**4}}))
    ours, theirs = spoilt._model[ListModel], model._model[ListModel]
    np.testing.assert_array_equal(ours.counts, theirs.counts)
    np.testing.assert_allclose(ours.trends, theirs.trends, rtol=1e-5)
    np.testing.assert_allclose(ours.eigenvalues, theirs.eigenvalues, rtol=1e-4)
    np.testing.assert_allclose(ours.transitions.data, theirs.transitions.data, rtol=1e-5)


def test_a_user_may_become_an_outlier_while_an_item_has_no_other():
    own = EVENTS[:1].assign(user=-1, item=999)
    model = fitted(pd.concat([EVENTS, own]))
    model.update(own.assign(rating=1e9, timestamp=own.timestamp + 1))
    assert not model.last_update_.refitted
    assert np.isfinite(model.recommend().score).all()
    assert 999 not in model.recommend().item.tolist()


def test_many_heavy_users_are_learnt_from():
    heavy = [(user, item, 1e4, 10**9) for user in range(-5, 0) for item in range(200, 400)]
    model = fitted(pd.concat([EVENTS, pd.DataFrame(heavy, columns=EVENTS.columns)]))
    assert (model.similar_items(200).neighbor >= 200).all()


def test_a_refit_chooses_its_neighbours_as_a_new_fit_does(monkeypatch, tmp_path):
    monkeypatch.setattr(fit, "_SEARCH_PRODUCTS", 130 * len(EVENTS))
    fitted(EVENTS[::2]).save(tmp_path / "m.bsvd")
    model = load(tmp_path / "m.bsvd")
    assert model._model[ListModel].n_neighbors == 256
    model.update(EVENTS[1::2])
    assert model._model[ListModel].n_neighbors == 128
    assert_same_lists(model.recommend(), fitted(EVENTS).recommend())
