"""The papers' methods, against their equations and their published figures."""

import numpy as np
import pytest
from helpers import assert_same_bits, first_factors, for_method

from bsvd_dask import BlockSVD, load, read_ratings
from bsvd_dask.blocks.grid import build_grid
from bsvd_dask.datasets import make_ratings
from bsvd_dask.engine.runner import Threads
from bsvd_dask.factors.methods.registry import SOLVERS

OTHERS = [name for name in SOLVERS if name != "biased"]
MA = ["svdnr", "svd", "svduser", "svdbatch", "csvd"]
SMALL = make_ratings(14, 9, 90)
# Factors, then the rates and the penalties of user factors, item factors, user bias, item bias.
PRINTED = {
    "pmf": (30, [0.0002, 0.0002, 0, 0], [0.01] * 4),
    "bsvd": (12, [0.019, 0.004, 0.004, 0.013], [0.019, 0.019, 0.019, 0.007]),
    "svdnr": (10, [0.003, 0.003, 0, 0], [0] * 4),
    "svd": (10, [0.003, 0.003, 0, 0], [0.05] * 4),
    "svduser": (10, [0.001, 0.001, 0, 0], [0.05] * 4),
    "svdbatch": (10, [0.0002, 0.0002, 0, 0], [0] * 4),
    "csvd": (10, [0.003] * 4, [0.05] * 4),
}


def start_and_order(method):
    """The engine's first factors and its order of visits, which the papers leave open."""
    solver, ratings = SOLVERS[method].configure({}), read_ratings(SMALL)
    with Threads(1) as runner:
        layout = build_grid(ratings, runner, 1, 0).layout
    units, factors, slots, rows = solver.training_units(layout.distribution), [], [], []
    for axis, side in enumerate(layout.sides):
        start, own_slots = first_factors(solver, side, axis, units)
        factors.append(start)
        rows.append(np.searchsorted(side.ids.to_numpy(), SMALL.iloc[:, axis]))
        slots.append(own_slots[rows[-1]])
    order = np.argsort(slots[0] ^ slots[1], kind="stable")
    return *factors, rows[0][order], rows[1][order], SMALL.rating.to_numpy(float)[order]


def by_the_equations(method, epochs, speed, penalty=None):
    k, rates, penalties = PRINTED[method]
    rates, penalties = np.multiply(rates, speed), penalties if penalty is None else [penalty] * 4
    p, q, users, items, ratings = start_and_order(method)
    a, b = (ratings.min(), ratings.max()) if method in MA else (0, None)
    assert np.abs(np.r_[p, q] - np.sqrt((ratings.mean() - a) / k)).max() <= 0.01001
    bu, bi, rated = np.zeros(len(p)), np.zeros(len(q)), np.zeros((len(p), len(q)))
    rated[users, items] = 1
    n_u, n_i = rated.sum(1)[:, None], rated.sum(0)[:, None]
    w, vp, vq = np.zeros_like(q), np.zeros_like(p), np.zeros_like(q)
    for _ in range(epochs):
        z, gp, gq = rated @ w / n_u, np.zeros_like(p), np.zeros_like(q)
        for u, i, rating in zip(users, items, ratings, strict=True):
            pu, qi = p[u].copy(), q[i].copy()
            e = rating - bu[u] - bi[i] - (pu @ qi if b is None else a + np.clip(pu @ qi, 0, b - a))
            gp[u], gq[i] = gp[u] + e * qi, gq[i] + e * pu
            if method not in ("svduser", "svdbatch"):
                p[u] += rates[0] * (e * qi - penalties[0] * (pu - z[u]))
            if method != "svdbatch":
                q[i] += rates[1] * (e * pu - penalties[1] * qi)
            bu[u] += rates[2] * (e - penalties[2] * bu[u])
            bi[i] += rates[3] * (e - penalties[3] * bi[i])
        if method == "svduser":
            p += rates[0] * (gp - penalties[0] * n_u * p)
        if method == "svdbatch":
            vp = 0.9 * vp + rates[0] * (gp - penalties[0] * p)
            vq = 0.9 * vq + rates[1] * (gq - penalties[1] * q)
            p, q = p + vp, q + vq
        if method == "csvd":
            w += (rated.T @ (p - z) - w) / (n_i + 1)
    return a, p, q, bu, bi


@pytest.mark.parametrize(("speed", "penalty"), [(1, None), (8, 0.3)])
@pytest.mark.parametrize("method", PRINTED)
def test_each_method_follows_its_equations(method, speed, penalty):
    groups = "user_factors", "item_factors", "user_bias", "item_bias"
    rates = (
        None
        if speed == 1
        else dict(zip(groups, np.multiply(PRINTED[method][1], speed), strict=True))
    )
    model = BlockSVD(
        method=method, n_epochs=4, n_blocks=4, learning_rate=rates, regularization=penalty, tol=0
    )
    model.fit(SMALL, validation=SMALL)
    assert model.best_epoch_ > 2
    offset, *arrays = by_the_equations(method, model.best_epoch_, speed, penalty)
    assert model.global_mean_ == offset
    for group, expected in zip(groups, arrays, strict=True):
        np.testing.assert_allclose(getattr(model, f"{group}_"), expected, atol=5e-6)


def test_avgb_is_the_item_mean_plus_the_users_mean_residual():
    means = SMALL.groupby("item").rating.transform("mean")
    expected = means + (SMALL.rating - means).groupby(SMALL.user).transform("mean")
    model = BlockSVD(method="avgb", n_blocks=2).fit(SMALL)
    np.testing.assert_allclose(
        model.predict(SMALL), expected.clip(*SMALL.rating.agg(["min", "max"])), atol=1e-5
    )
    assert model.history_.train_rmse.tolist() == [pytest.approx(-model.score(SMALL))]


@pytest.mark.parametrize("method", OTHERS)
def test_one_model_on_any_grid_on_a_cluster_after_a_resume_and_from_a_file(
    method, train, two_workers, tmp_path
):
    def model(**options):
        return BlockSVD(method=method, n_epochs=3, **options)

    train = for_method(method, train)
    expected = model(n_blocks=1).fit(train)
    assert_same_bits(model(n_blocks=8).fit(train[::-1]), expected)
    assert_same_bits(model(client=two_workers).fit(train), expected)
    with pytest.raises(ZeroDivisionError):
        model(checkpoint_dir=tmp_path).fit(
            train, callback=lambda r: 1 / (r.epoch - len(expected.history_))
        )
    assert_same_bits(model(checkpoint_dir=tmp_path, n_blocks=2).fit(train), expected)
    expected.save(tmp_path / "m")
    np.testing.assert_array_equal(load(tmp_path / "m").predict(train), expected.predict(train))


@pytest.mark.parametrize("method", OTHERS)
def test_unknown_ids_get_a_fair_prediction_in_validation_too(method, train, held_out):
    train, held_out = for_method(method, train), for_method(method, held_out)
    held = held_out.assign(user=held_out.user + 300, item=held_out.item + 20)
    model = BlockSVD(method=method, n_epochs=5, n_blocks=4).fit(train, validation=held)
    assert model.evaluate(held)["rmse"] == pytest.approx(
        model.history_.validation_rmse.min(), rel=1e-5
    )
    assert model.predict([("new", "new")])[0] == pytest.approx(
        train.rating.mean(),
        rel=1e-3 if method == "temporal" else None,  # its centre, of the core
    )


def test_mas_methods_hold_out_a_rating_of_each_user_who_has_several(train):
    model, (part, held) = BlockSVD(method="svd", n_epochs=3), read_ratings(train).split(per_user=1)
    assert_same_bits(
        model.fit(train), BlockSVD(method="svd", n_epochs=3).fit(part, validation=held)
    )
    assert model.fit(train.drop_duplicates("user")).history_.validation_rmse.isna().all()


@pytest.mark.parametrize("method", PRINTED)
def test_divergence_is_an_error(method, train):
    with pytest.raises(ValueError, match="diverged"):
        BlockSVD(method=method, learning_rate=3, n_epochs=30).fit(train)


@pytest.mark.parametrize("method", OTHERS)
@pytest.mark.parametrize("value", [0, -2, 4])
def test_constant_ratings(method, value):
    rows = for_method(method, SMALL).assign(rating=value)
    assert (BlockSVD(method=method, n_epochs=3).fit(rows).predict(rows) == value).all()


def test_mas_table(real_data):
    ratings, errors = read_ratings(real_data / "ml-1m.dat.gz"), {}
    splits = [ratings.split(per_user=3, random_state=seed) for seed in range(3)]
    for method in ["avgb", *MA]:
        errors[method] = -np.mean(
            [
                BlockSVD(method=method, random_state=n, n_jobs=1).fit(a).score(b)
                for n, (a, b) in enumerate(splits)
            ]
        )
    for method, published in {"avgb": 0.9313, "svdnr": 0.8796, "svd": 0.8713}.items():
        assert errors[method] == pytest.approx(published, abs=0.007)
    assert errors["csvd"] <= min(0.8706 + 0.005, errors["svd"])
    assert errors["svdbatch"] == pytest.approx(errors["svdnr"], abs=0.015)
    assert errors["svduser"] == pytest.approx(errors["svd"], abs=0.015)


@pytest.mark.parametrize("name", ["ml-100k.tsv.gz", "ml-1m.dat.gz", "jester-1.csv.gz"])
def test_biases_beat_pmf(real_data, name):
    train, test = read_ratings(real_data / name).split()
    pmf, bsvd = (BlockSVD(method=method).fit(train) for method in ("pmf", "bsvd"))
    assert bsvd.score(test) > pmf.score(test)


def test_bsvd_stops_on_held_out_ratings_unless_tol_asks_for_the_papers_rule(train, held_out):
    default = BlockSVD(method="bsvd").fit(train)
    assert default.best_epoch_ == default.history_.validation_rmse.argmin() + 1
    paper = BlockSVD(method="bsvd", tol=1e-4).fit(train)
    assert paper.history_.validation_rmse.isna().all()
    *earlier_gains, last_gain = -np.diff(paper.history_.train_rmse)
    assert last_gain < 1e-4 <= min(earlier_gains)
    assert default.score(held_out) > paper.score(held_out)


@pytest.mark.parametrize("name", ["ml-100k.tsv.gz", "ml-1m.dat.gz", "jester-1.csv.gz"])
def test_blocking_does_not_change_bsvd(real_data, name):
    train = read_ratings(real_data / name).split()[0]
    assert_same_bits(*(BlockSVD(method="bsvd", tol=1e-4, n_blocks=n).fit(train) for n in (1, 8)))


def test_pmf_on_movielens_100k(real_data):
    train, test = read_ratings(real_data / "ml-100k.tsv.gz").split()
    assert -BlockSVD(method="pmf").fit(train).score(test) < 0.955 + 0.015


def test_a_batch_step_that_overshoots_is_no_model(train):
    with pytest.raises(ValueError, match="diverged"):
        BlockSVD(method="svdbatch", learning_rate=0.5, n_epochs=1).fit(train)
