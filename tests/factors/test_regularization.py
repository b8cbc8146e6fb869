"""Regularization that is learnt from the ratings: the baseline's penalties and the probe."""

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import FORMATS, assert_same_bits, small_ratings, tiled
from hypothesis import given
from hypothesis import strategies as st

from bsvd_dask import BlockSVD, load, read_ratings
from bsvd_dask.blocks.grid import build_grid
from bsvd_dask.blocks.probe import only_probe, probe_bits, set_probe_apart, without_probe
from bsvd_dask.blocks.slots import slot_bits
from bsvd_dask.blocks.tiles import Tiling
from bsvd_dask.datasets import make_ratings
from bsvd_dask.engine.runner import Threads
from bsvd_dask.factors.part import Factors

METHODS = ["biased", "compound", "temporal"]


def planted(n_users, n_items, n, *, user_bias=0.0, item_bias=0.0, product=0.0):
    """Training and test ratings with noise of deviation 1, and effects of these deviations."""
    rng = np.random.default_rng(0)
    users, items = np.divmod(rng.choice(n_users * n_items, n, replace=False), n_items)
    p, q = rng.normal(size=(n_users, 3)), rng.normal(size=(n_items, 3))
    values = (
        user_bias * rng.normal(size=n_users)[users]
        + item_bias * rng.normal(size=n_items)[items]
        + product * np.sum(p[users] * q[items], axis=1) / 3**0.5
        + rng.normal(size=n)
    )
    times = rng.integers(10**9, 11 * 10**8, n)
    ratings = pd.DataFrame({"user": users, "item": items, "rating": values, "timestamp": times})
    return ratings[n // 4 :], ratings[: n // 4]


def trivial_rmse(train, test):
    """The lower test RMSE of the mean and of biases whose penalties are tuned on that test."""
    mean, columns = train.rating.mean(), []
    for name in ("user", "item"):
        ids = pd.Index(train[name].unique())
        columns += [ids.get_indexer(train[name]), ids.get_indexer(test[name])]
    users, test_users, items, test_items = columns
    centred, truth = train.rating.to_numpy(float) - mean, test.rating.to_numpy(float)

    def rmse(user_penalty, item_penalty):
        b_u = np.zeros(users.max() + 1)
        for _ in range(8):
            b_i = np.bincount(items, centred - b_u[users]) / (np.bincount(items) + item_penalty)
            b_u = np.bincount(users, centred - b_i[items]) / (np.bincount(users) + user_penalty)
        predictions = mean + np.append(b_u, 0)[test_users] + np.append(b_i, 0)[test_items]
        errors = predictions.clip(train.rating.min(), train.rating.max()) - truth
        return np.sqrt(np.mean(errors**2))

    penalties = 0.1, 1, 2, 4, 8, 30, np.inf
    return min(rmse(user, item) for user in penalties for item in penalties)


def fit(train, **parameters):
    return BlockSVD(ranking=False, **parameters).fit(train)


WEAK = {
    "dense noise": (200, 200, 30_000, {}),
    "sparse noise": (5000, 2000, 20_000, {}),
    "noise on few items": (2000, 30, 30_000, {}),
    "only item biases": (400, 300, 30_000, {"item_bias": 1}),
    "faint factors": (300, 300, 30_000, {"user_bias": 0.3, "product": 0.3}),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", WEAK)
def test_weak_ratings_do_as_well_as_the_mean_and_tuned_biases(kind, method):
    *shape, effects = WEAK[kind]
    train, test = planted(*shape, **effects)
    assert -fit(train, method=method).score(test) <= 1.005 * trivial_rmse(train, test)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("shape", "bias"),
    [((4000, 600, 16_000), 3), ((5000, 5000, 30_000), 2), ((3000, 3000, 20_000), 5)],
)
def test_strong_biases_of_rows_with_few_ratings_are_fitted_in_full(shape, bias, method):
    train, test = planted(*shape, user_bias=bias, item_bias=bias)
    assert -fit(train, method=method).score(test) <= 1.005 * trivial_rmse(train, test)


@pytest.mark.filterwarnings("ignore:Every item has only one row")
@pytest.mark.parametrize("per_item", [1, 2, 5])
def test_time_biases_do_no_harm_where_items_have_few_ratings(real_split, per_item):
    train, test = real_split("ml-100k")
    train = train.groupby("item").head(per_item)
    assert -fit(train, method="temporal").score(test) <= 1.005 * trivial_rmse(train, test)


def test_tripadvisor(real_split):
    train, test = real_split("tripadvisor")
    assert -fit(train).score(test) <= 1.005 * trivial_rmse(train, test)


@pytest.mark.parametrize("per_user", [2, 5, 20])
@pytest.mark.parametrize("name", ["ml-100k", "ml-latest-small", "movietweetings"])
def test_thinned_real_sets(real_split, name, per_user):
    train, test = real_split(name)
    train = train.groupby("user").head(per_user)
    assert -fit(train).score(test) <= 1.005 * trivial_rmse(train, test)


@pytest.mark.parametrize(("n_users", "n"), [(10_000, 40_000), (1000, 40_000)])
def test_the_penalties_are_the_ratios_of_noise_to_bias_variance(n_users, n):
    train, _ = planted(n_users, 3000, n, user_bias=0.5, item_bias=1)
    assert fit(train, n_factors=0)._model[Factors].baseline_penalties == pytest.approx(
        (4, 1), rel=0.25
    )


def test_fold_in_shrinks_a_new_user_as_training_did(tmp_path):
    """Five ratings of +2 are luck among users who are all alike, and a taste where they differ."""
    lucky, pair = [(-1, item, 2.0) for item in range(5)], [(-1, 50)]
    for user_bias, expected in (0, 0), (2, 2 * 5 / 5.25):
        fit(planted(400, 100, 20_000, user_bias=user_bias)[0]).save(tmp_path / "m")
        model = load(tmp_path / "m").fold_in(lucky)
        assert model.predict(pair)[0] == pytest.approx(expected, abs=0.1)
        factors = model._model[Factors]
        baseline = factors.mean + factors.users.baseline_bias[model.user_ids_ == -1]
        assert baseline == pytest.approx(expected, abs=0.1)


def test_a_given_regularization_is_used_as_it_is():
    train, _ = planted(200, 200, 30_000)
    learnt = fit(train)._model[Factors].penalties[0]
    assert learnt.per_rating > 0.1
    assert learnt.bias_per_row > 100
    given = fit(train, regularization=0.05)._model[Factors].penalties[0]
    assert (given.per_rating, given.bias_per_row) == pytest.approx((0.05, 0.05 * 150))
    mixed = fit(train, regularization={"user_bias": 0.05})._model[Factors].penalties
    assert mixed[0].bias_per_row == pytest.approx(0.05 * 150)
    assert mixed[0].per_rating > 0.1
    assert mixed[1].bias_per_row > 100


def test_a_bias_with_no_learning_rate_stays_zero(train):
    model = fit(train, learning_rate={"user_bias": 0})
    assert not model.user_bias_.any()
    assert model.item_bias_.any()


@pytest.mark.parametrize("method", ["biased", "compound", "avgb"])
def test_a_pair_with_an_unknown_id_gets_the_baseline_in_validation_too(method, train, held_out):
    """The ratings are skewed, so that the model has a shift that the baseline lacks."""
    train, held_out = (part.assign(rating=3.0**part.rating) for part in (train, held_out))
    strangers = held_out.assign(user=held_out.user + 10**6)
    model = BlockSVD(method=method, n_epochs=4).fit(train, validation=strangers)
    scores = model.evaluate(strangers)
    assert scores["rmse"] == pytest.approx(scores["baseline_rmse"])
    np.testing.assert_allclose(model.history_.validation_rmse, scores["rmse"], rtol=1e-5)


def test_in_a_long_tail_an_unknown_item_gets_the_users_own_bias(train, held_out, two_workers):
    tail = train[:1000].assign(item=np.arange(1000) + 10**4)
    new_items = held_out.assign(item=held_out.item + 10**6)
    model = BlockSVD(n_epochs=4, client=two_workers)
    model.fit(pd.concat([train, tail]), validation=new_items)
    assert -model.score(new_items) == pytest.approx(model.history_.validation_rmse.min())
    expected = model.global_mean_ + model.user_bias_[0]
    assert model.predict([(model.user_ids_[0], -1)])[0] == pytest.approx(expected)


@given(small_ratings(), *map(st.sampled_from, ([1, 2, 16], [1, 2, 16], [1, 4])))
def test_the_probe_is_the_last_waves_on_any_grid(ratings, n_stripes, n_swept, threads):
    with Threads(1) as runner:
        grid = build_grid(read_ratings(ratings), runner, n_stripes, 0)
        blocks = set_probe_apart(
            tiled(grid, n_swept, Tiling.for_cpu(grid.layout, 1, threads), runner)
        )
    layout, n_probe = blocks.layout, blocks.n_probe_ratings
    user_slots, item_slots = (side.cut(side.slots) for side in layout.sides)

    def waves(view_of):
        found = []
        for (a, b), block in zip(layout.coordinates, blocks.blocks, strict=True):
            view = view_of(block)
            for start, stop in [] if view is None else view.sub_blocks.reshape(-1, 2):
                users, items, _ = view.records[:, start:stop]
                found += (user_slots[a][users] ^ item_slots[b][items]).tolist()
        return found

    n_waves = 2 ** slot_bits(layout.shape)
    first = n_waves if probe_bits(layout) is None else n_waves * 7 // 8
    probe, rest = waves(only_probe), waves(without_probe)
    assert (len(probe), len(rest)) == (n_probe, len(ratings) - n_probe)
    assert max(rest, default=-1) < first <= min(probe, default=first)


def interrupt(model, ratings, epoch):
    with pytest.raises(ZeroDivisionError):
        model.fit(ratings, callback=lambda report: 1 / (report.epoch - epoch))


@pytest.mark.parametrize("epoch", [13, 14, 19])
def test_a_fit_resumes_around_the_calibration(epoch, tmp_path):
    train, _ = planted(120, 120, 12_000, product=0.2)
    expected = BlockSVD().fit(train)
    assert expected._model[Factors].penalties[0].per_rating > 0.04
    interrupt(BlockSVD(checkpoint_dir=tmp_path), train, epoch)
    resumed = BlockSVD(checkpoint_dir=tmp_path, n_blocks=4).fit(train)
    assert_same_bits(resumed, expected)
    assert resumed._model[Factors].penalties == expected._model[Factors].penalties


def test_a_released_checkpoint_can_be_interrupted_again(tmp_path):
    released = FORMATS / "0.2.0"
    ratings, models = pd.read_csv(released / "ratings.csv"), []
    for is_interrupted in (False, True):
        shutil.copy(released / "checkpoint-biased.bsvd", tmp_path / "checkpoint.bsvd")
        model = BlockSVD(4, n_epochs=12, checkpoint_dir=tmp_path)
        if is_interrupted:
            interrupt(model, ratings, 11)
        models.append(model.fit(ratings))
    assert_same_bits(*models)


def test_strong_factors_keep_about_the_default_regularization():
    penalty = fit(make_ratings(2000, 800, 150_000))._model[Factors].penalties[0]
    assert penalty.per_rating == pytest.approx(0.027, rel=0.21)


@pytest.mark.parametrize("method", ["biased", "compound"])
def test_each_further_epoch_of_a_short_schedule_helps_even_with_very_busy_rows(method):
    ratings = make_ratings(3000, 1000, 600_000)
    train, test = ratings[50_000:], ratings[:50_000]
    scores = [
        BlockSVD(method=method, n_epochs=n, ranking=False).fit(train).evaluate(test)
        for n in range(1, 6)
    ]
    errors = [score["rmse"] for score in scores]
    assert errors == sorted(errors, reverse=True)
    assert errors[0] < 1.02 * scores[0]["baseline_rmse"]
