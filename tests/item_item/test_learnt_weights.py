"""The list model's terms against plain NumPy, and what their weights learn."""

import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import clicks
from hypothesis import given, settings
from hypothesis import strategies as st

from bsvd_dask import BlockSVD, load, read_ratings
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.event_log import Clock, repeated_events, single_events, within_window
from bsvd_dask.data.event_types import EventTypes
from bsvd_dask.engine.runner import Threads
from bsvd_dask.item_item.candidates import CandidateSearch, Sample, centred_mean_square
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.item_item.part import ListModel, rests_on_one_user
from bsvd_dask.item_item.scorer import Scorer
from bsvd_dask.item_item.tasks import start_of, terms_of
from bsvd_dask.item_item.transitions import latest_first, transitions
from bsvd_dask.item_item.weightings import basket_weights
from bsvd_dask.item_item.weights import Task, Weights
from bsvd_dask.kernels.cpu.softmax_loss import RankingProblem, softmax_loss
from bsvd_dask.model.score_spec import ScoreSpec

DAY, START, N_ITEMS = 86400, 1_700_000_000, 150


def dense(matrix, n_columns):
    return scipy.sparse.csr_array(matrix.triple[::-1], (len(matrix), n_columns)).toarray()


def random_pairs(seed, n_users, n_items):
    """Distinct pairs whose times often tie, and the same as a dense table with NaN for no pair."""
    rng = np.random.default_rng(seed)
    table = rng.integers(20, size=(n_users, n_items)).astype(float)
    table[rng.random(table.shape) < 0.5] = np.nan
    users, items = (each.astype("u4") for each in np.nonzero(~np.isnan(table)))
    ones = np.ones(len(users), "f4")
    return CSR.from_coo(table.shape, (users, items, ones, table[users, items])), table


def ranks_and_sizes(row):
    """For each time of a row, the number of later distinct times, and of times equal to it."""
    later = np.unique(row[~np.isnan(row)]) > row[:, None]
    return later.sum(axis=1), (row == row[:, None]).sum(axis=1).clip(1)


shapes = st.integers(0, 99), st.integers(1, 12), st.integers(1, 40)


@given(*shapes)
def test_a_history_fades_by_its_later_baskets(seed, n_users, n_items):
    pairs, table = random_pairs(seed, n_users, n_items)
    fading, last = (
        dense(replace(pairs, data=w), n_items) for w in basket_weights(pairs, pairs.data)
    )
    for row, *found in zip(table, fading, last, strict=True):
        later, sizes = ranks_and_sizes(row)
        shares = ~np.isnan(row) / np.sqrt(sizes)
        expected = shares * 0.7**later * (later < 12), shares * (later == 0)
        np.testing.assert_allclose(found, expected, 1e-5)


@settings(max_examples=30)
@given(*shapes)
def test_transitions_count_later_baskets_by_their_distance(seed, n_users, n_items):
    pairs, table = random_pairs(seed, n_users, n_items)
    expected, support = np.zeros((2, n_items, n_items))
    for row in table:
        later, sizes = ranks_and_sizes(row)
        shares, gaps = ~np.isnan(row) / np.sqrt(sizes), later[:, None] - later
        own = np.outer(shares, shares) * ((gaps > 0) & (gaps <= 10)) / gaps.clip(1)
        expected, support = expected + own, support + (own > 0)
    counts = (~np.isnan(table)).sum(axis=0).astype("f4")
    expected /= np.outer(counts.clip(1), counts.clip(1)) ** 0.3
    arguments = latest_first(pairs, 99, Confidence(True)), counts, np.arange(n_items), Threads(1)
    forward, backward = (transitions(*arguments, backward=flag) for flag in (False, True))
    np.testing.assert_allclose(dense(forward, n_items), expected, 1e-5)
    np.testing.assert_allclose(dense(backward, n_items).T, expected, 1e-5)
    assert (rests_on_one_user(forward) == (support[forward.rows, forward.indices] == 1)).all()


@given(st.integers(0, 99))
def test_kept_events_give_the_state_before_a_recent_cut(seed):
    rng = np.random.default_rng(seed)
    users, items = rng.integers(4, size=(2, 60), dtype="u4")
    counts, times = rng.integers(1, 4, 60).astype("f4"), rng.integers(300, size=60) * 1.0 * DAY
    events = CSR.from_coo((4, 4), (users, items, counts, times))
    recent = within_window(repeated_events(events), Clock(1, None))
    rebuilt, cut = single_events(events.sum_duplicates(), recent), 260 * DAY
    ours, theirs = (each.where(~(each.times >= cut)).sum_duplicates() for each in (rebuilt, events))
    for one, other in zip(ours.arrays, theirs.arrays, strict=True):
        np.testing.assert_array_equal(one, other)


@given(st.integers(0, 999))
def test_kept_events_add_up_to_each_pairs_total_time_and_types(seed):
    rng, types = np.random.default_rng(seed), EventTypes((("view", 0.2), ("buy", 1.0)))
    users, items = rng.integers(4, size=(2, 60), dtype="u4")
    bits, times = rng.choice([1, 1, 2], 60).astype("u4"), rng.integers(30, size=60) * 10.0 * DAY
    values = (np.where(bits == 1, 0.2, 1) * rng.choice([1, 1, -1], 60)).astype("f4")
    times[rng.random(60) < 0.1] = np.nan
    events = CSR.from_coo((4, 4), (users, items, values, times, bits))
    pairs, recent = types.totals(events), within_window(repeated_events(events), Clock(1, None))
    rebuilt = types.totals(single_events(pairs, recent))
    for one, other in zip(rebuilt.arrays, pairs.arrays, strict=True):
        np.testing.assert_allclose(one, other, 1e-5)


def test_the_loss_is_a_softmax_of_standardized_scores_and_has_that_gradient():
    rng = np.random.default_rng(0)
    values, allowed = rng.normal(size=(9, 7, 64)).astype("f4"), rng.random((9, 64)) < 0.8
    hits, worth, terms = (
        allowed & (rng.random((9, 64)) < 0.1),
        rng.random(9),
        np.array([0, 2, 3, 6]),
    )

    def plain(w):
        scores = (w[0] * values[:, 0] + w[1] * values[:, 2]) * np.exp(w[3] * values[:, 6])
        scores = np.ma.array(scores + w[2] * values[:, 3], mask=~allowed)
        z = (scores - scores.mean(axis=1)[:, None]) / scores.std(axis=1)[:, None] / 2
        return worth @ (hits * (np.log(np.exp(z).sum(axis=1))[:, None] - z)).sum(axis=1)

    weights = np.array([1, -0.5, 0.3, 0.4])
    loss, gradient = softmax_loss(
        RankingProblem(values, terms, (2, 3), allowed, hits, worth), weights, 2
    )
    slopes = [(plain(weights + step) - plain(weights - step)) / 2e-4 for step in 1e-4 * np.eye(4)]
    assert loss == pytest.approx(plain(weights), rel=1e-5)
    np.testing.assert_allclose(gradient, slopes, atol=1e-3)


def shop(seed=0, n_users=600, n_events=14):
    """Each user walks along the items, mostly to the next one, and often takes a staple again."""
    rng = np.random.default_rng(seed)
    walks = rng.integers(N_ITEMS, size=(n_users, 1))
    walks = (walks + rng.choice([1, 1, 1, 9], (n_users, n_events)).cumsum(axis=1)) % N_ITEMS
    is_staple = rng.random(walks.shape) < 0.3
    items = np.where(is_staple, N_ITEMS + np.arange(n_users)[:, None] % 40, walks)
    days = np.sort(rng.uniform(0, 200, items.shape), axis=1)
    columns = np.repeat(np.arange(n_users), n_events), items.ravel(), START + DAY * days.ravel()
    return pd.DataFrame(dict(zip(["user", "item", "timestamp"], columns, strict=True)))


@pytest.fixture(scope="module")
def model():
    return BlockSVD().fit(shop())


def best(model, task, histories, n=1):
    spec = ScoreSpec(horizon=task.horizon, repeats=task.repeats)
    score = model._model.score(spec, np.arange(len(histories)), histories)
    return score.search(n, CSR.empty(len(histories)) if task.repeats else histories).rows


@pytest.mark.parametrize("order", ["timestamp", "position"])
def test_the_next_item_follows_the_last_and_repeats_have_their_own_weights(order):
    log = shop()
    model = BlockSVD().fit(read_ratings(log, **{order: "timestamp"}))
    histories, last = model._model.users.rated, log.groupby("user").item.last().to_numpy()
    follows = best(model, Task("next"), histories)[:, 0] == (last + 1) % N_ITEMS
    assert follows[last < N_ITEMS].mean() > 0.85
    staples = N_ITEMS + np.arange(600)[:, None] % 40
    assert (best(model, Task(repeats=True), histories, 2) == staples).any(axis=1).mean() > 0.85


@pytest.mark.parametrize("task", [Task(), Task("next", repeats=True)])
def test_the_terms_that_are_learnt_add_up_to_the_score_that_is_served(model, task):
    lists, histories = model._model[ListModel], model._model.users.rated.cut(0, 50)
    used, scorer = terms_of(lists, task), Scorer(lists)
    mask = used.to_vector()
    weights = Weights.from_vector(mask * np.random.default_rng(0).uniform(0.1, 0.4, len(mask)))
    search = CandidateSearch(scorer, start_of(lists, task), used, None, Threads(1))
    items = search._find(Sample(histories, histories, {}, np.ones(50)))
    ends, nobody = (used.personal.sum(), mask.sum() - used.exponents.sum()), items < -1
    values = search.values(histories, items)
    problem = RankingProblem(values, np.arange(mask.sum()), ends, ~nobody, nobody, np.ones(50))
    softmax_loss(problem, weights.to_vector()[mask], 1, learnt := np.zeros(items.shape, "f4"))

    change = centred_mean_square(scorer, weights.exponents) / search.energy_to_mean_square
    weights = weights._replace(personal=weights.personal * change**0.5)
    other = copy.copy(model)._set_model(
        model._model.with_part(replace(lists, weights={Task(): weights}))
    )
    pairs = np.repeat(np.arange(50), items.shape[1]), items.clip(0).ravel()
    np.testing.assert_allclose(other.predict(np.column_stack(pairs)), learnt.ravel(), 1e-3, 1e-4)


def test_a_small_log_with_repeats_lists_a_users_favourite_first():
    events = [(user, item) for user in range(10) for item in [user, user, user, user + 1, user + 2]]
    lists = BlockSVD().fit(events).recommend(n=1, exclude_seen=False)
    assert lists.item.tolist() == list(range(10))


def test_a_log_without_repeats_says_nothing_of_them():
    weights = BlockSVD(8).fit(clicks().drop_duplicates())._model[ListModel].weights
    assert set(weights) == {Task(), Task("unknown")}


def test_a_view_raises_its_item_where_views_lead_to_purchases():
    buys = shop().query(f"item < {N_ITEMS}").assign(event="buy")
    buys["item"] = np.random.default_rng(0).integers(N_ITEMS, size=len(buys))
    views = buys.assign(event="view", timestamp=buys.timestamp - 40 * DAY)
    now = START + 150 * DAY
    log = pd.concat([buys, views]).query(f"timestamp < {now}")
    options = {"event_weights": {"view": 1, "buy": 10}, "seen_events": ["buy"]}
    scores = BlockSVD().fit(read_ratings(log, **options)).evaluate(buys[buys.timestamp >= now])
    assert scores["ndcg"] > 0.6 > 5 * scores["baseline_ndcg"]


def test_a_new_item_gets_its_transitions_without_a_refit(model):
    new = pd.DataFrame({"user": np.arange(27) // 3 + 1000, "item": [7, 999, 70] * 9})
    new["timestamp"] = START + 199 * DAY + np.arange(27)
    updated, refit = copy.copy(model).update(new), BlockSVD().fit(pd.concat([shop(), new]))
    assert not updated.last_update_.refitted
    ours, theirs = (dense(m._model[ListModel].transitions, N_ITEMS + 41) for m in (updated, refit))
    assert min(ours[7, -1], ours[-1, 70]) > 0
    np.testing.assert_allclose([ours[-1], ours[:, -1]], [theirs[-1], theirs[:, -1]], 0.1)


def test_a_small_log_is_refitted_once_a_day_has_passed():
    log = shop().sort_values("timestamp")
    model = BlockSVD().fit(log[:-50]).update(log[-50:])
    assert "small enough to fit daily" in model.last_update_.refit_reason
    ours, theirs = (each.recommend() for each in (model, BlockSVD().fit(log)))
    assert (ours.item == theirs.item).mean() > 0.99


def test_a_file_without_events_holds_no_transition_of_one_user(tmp_path):
    secret = pd.DataFrame({"user": 0, "item": [900, 901], "timestamp": START + np.arange(2.0)})
    model = BlockSVD().fit(pd.concat([shop(), secret]))
    assert model._model[ListModel].transitions.counts[-2]
    model.save(tmp_path / "m.bsvd", keep_ratings=False)
    assert not load(tmp_path / "m.bsvd")._model[ListModel].transitions.counts[-2]
