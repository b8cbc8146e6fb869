"""`compound` and `temporal`, against their equations."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_bits, with_times

from bsvd_dask import BlockSVD, to_blocks
from bsvd_dask.datasets import make_ratings
from bsvd_dask.factors.part import Factors
from bsvd_dask.kernels.cpu.nested_ridge import EVIDENCE_SCALE, evidence, solve_tree


@pytest.fixture(scope="module")
def timed(ratings):
    ratings = with_times(ratings)
    return ratings[4000:], ratings[:4000]


@pytest.fixture(scope="module")
def temporal(timed):
    return BlockSVD(method="temporal").fit(timed[0])


def test_the_first_step_of_the_weights_is_the_documented_one():
    ratings = make_ratings(40, 25, 400)
    model = BlockSVD(5, method="compound", n_epochs=1, n_blocks=2).fit(ratings)._model[Factors]
    rated = ratings.pivot(index="user", columns="item").notna().to_numpy()
    units, ridge = np.r_[[model.scale**0.5] * 5, model.scale], np.r_[[11] * 5, 14]
    for own, other, marks in ((*model.sides, rated), (*model.sides[::-1], rated.T)):
        n = marks.sum(1, keepdims=True)
        a, c, x = marks * n ** (-9 / 16), 0.04 * (240 + n), np.c_[own.factors, own.bias] / units
        slope = a.T @ (c * x)
        path = slope / ((a * a).T @ c + ridge)
        size = (slope * path).sum(0) / ((c * (a @ path) ** 2).sum(0) + ridge * (path**2).sum(0))
        np.testing.assert_allclose(other.solver_arrays["weights"] / units, size * path, atol=1e-5)


def test_who_rated_what_tells_compound_of_a_taste():
    """Each user rates what their kind watches, and a few films on which the kinds disagree."""
    rng = np.random.default_rng(0)
    rows = [(u, i, rng.normal(3)) for u in range(600) for i in rng.choice(30, 8, False) * 2 + u % 2]
    tests = [(u, 100 + i, 3 + 1.5 * (-1) ** (u + i)) for u in range(600) for i in range(4)]
    train, test = rows + tests[:1600], tests[1600:]
    errors = [-BlockSVD(method=m).fit(train).score(test) for m in ("biased", "compound")]
    assert errors[1] < 0.7 * errors[0]
    model = BlockSVD(method="compound").fit([row for row in train if row[0] < 400])
    assert -model.fold_in([row for row in rows if row[0] >= 400]).score(test) < 0.7 * errors[0]


def test_the_terms_of_a_tree_solve_its_ridge_regression():
    rng, edges, ridges = (
        np.random.default_rng(0),
        [np.array([0, 2, 3]), np.array([0, 3, 4, 7])],
        (4, 9, 2),
    )
    sums, counts = (leaves := np.c_[rng.normal(size=7), rng.integers(1, 9, 7)].astype("f4")).T
    middle = np.repeat(np.eye(3), [3, 1, 3], axis=0)
    design = np.c_[middle @ np.repeat(np.eye(2), [2, 1], axis=0), middle, np.eye(7)]
    normal = design.T * counts @ design + np.diag(np.repeat(ridges, [2, 3, 7]))
    terms, totals = np.linalg.solve(normal, design.T @ sums), solve_tree(leaves, edges, ridges)
    np.testing.assert_allclose(np.r_[totals[0], totals[2]], np.r_[terms[:2], design @ terms], 1e-5)
    price = np.linalg.slogdet(normal)[1] - np.log(np.repeat(ridges, [2, 3, 7])).sum()
    expected = terms @ design.T @ sums, price
    np.testing.assert_allclose(evidence(leaves, edges, ridges) / EVIDENCE_SCALE, expected, 1e-3)


def test_planted_moods_and_fashions_are_found(timed, temporal):
    assert (
        temporal.score(timed[1]) > BlockSVD(method="compound").fit(timed[0]).score(timed[1]) + 0.05
    )
    item, ends = (
        timed[0].item[timed[0].item % 2 == 1].mode()[0],
        timed[0].timestamp.agg(["min", "max"]),
    )
    early, late = (
        temporal.recommend(-1, items=[item], at=int(at)).predicted_rating[0] for at in ends
    )
    assert early > late + 0.05


def test_no_time_and_a_later_one_take_the_latest_lasting_state(timed, temporal):
    pairs, end = timed[1][["user", "item"]], timed[0].timestamp.max()
    latest = temporal.predict(pairs)
    assert not np.allclose(temporal.predict(timed[1]), latest)
    for at in (end + 1, end + 10**9, np.nan):
        np.testing.assert_array_equal(temporal.predict(pairs.assign(timestamp=at)), latest)
    assert temporal.recommend(at=end + 1).equals(temporal.recommend())
    assert temporal.predict(pairs[:1]) == latest[0]


def test_lists_at_a_time_agree_with_predictions(timed, temporal):
    user, at = (int(timed[0][name].iloc[0]) for name in ("user", "timestamp"))
    lists = temporal.recommend(user, 1000, by="rating", at=at, exclude_seen=False)
    predictions = temporal.predict(lists[["user", "item"]].assign(timestamp=at))
    np.testing.assert_allclose(
        lists.score.clip(*temporal._model[Factors].bounds), predictions, rtol=1e-5
    )
    moment = pd.Timestamp(at, unit="s")
    for same in (moment, moment.isoformat(), moment.to_pydatetime(), moment.to_numpy(), str(at)):
        assert temporal.recommend(user, 1000, by="rating", at=same, exclude_seen=False).equals(
            lists
        )


@pytest.mark.parametrize(
    "spell", [lambda t: t * 1000, lambda t: pd.to_datetime(t, unit="s"), lambda t: t.astype(float)]
)
def test_the_unit_of_times_does_not_matter(timed, temporal, spell):
    train, test = (part.assign(timestamp=spell(part.timestamp)) for part in timed)
    np.testing.assert_allclose(temporal.predict(test), temporal.predict(timed[1]))
    predictions = BlockSVD(method="temporal").fit(train).predict(test)
    np.testing.assert_allclose(predictions, temporal.predict(timed[1]), atol=1e-4)


def test_times_beside_blocks_or_y_and_some_that_are_missing(timed, temporal):
    train, test = timed
    model = BlockSVD(method="temporal")
    assert_same_bits(model.fit(to_blocks(train, 4)), temporal)
    assert_same_bits(model.fit(train.drop(columns="rating"), train.rating), temporal)
    gaps = train.assign(timestamp=train.timestamp.where(train.user > 450))
    assert -model.fit(gaps).score(test) < model.evaluate(test)["baseline_rmse"]
    few = train[train.user < 3]  # most stripes of users are empty
    assert_same_bits(
        BlockSVD(method="temporal", n_epochs=2, n_blocks=8).fit(few),
        model.set_params(n_epochs=2).fit(few),
    )


def test_ratings_without_times_are_refused(train, timed, temporal):
    for ratings in (train, train.assign(timestamp=np.nan)):
        with pytest.raises(ValueError, match=r"needs the time.*timestamp="):
            BlockSVD(method="temporal").fit(ratings)
    with pytest.raises(ValueError, match="needs the time"):
        temporal.update(train[:5])
    assert temporal.recommend(1, at="20020101").equals(temporal.recommend(1, at="2002-01-01"))
    for at in ("2002", "now", "01/02/2002", pd.NaT, [1]):
        with pytest.raises(ValueError, match="not one clear time"):
            temporal.recommend(1, at=at)
    with pytest.raises(ValueError, match="times cannot be told from ratings"):
        temporal.predict([(1, 2, 4)])
