"""A method from outside the package, and the default method against plain NumPy."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_bits, first_factors, run_python

from bsvd_dask import BlockSVD, load, read_ratings
from bsvd_dask.blocks.grid import build_grid
from bsvd_dask.datasets import make_ratings
from bsvd_dask.engine.runner import Threads
from bsvd_dask.factors.methods.registry import SOLVERS
from bsvd_dask.factors.part import Factors


@pytest.fixture
def toy(monkeypatch):
    """The toy method's estimator. Other tests do not find the method registered."""
    import toy_method

    SOLVERS.pop("item-means", None)
    monkeypatch.setitem(SOLVERS, "item-means", toy_method.ItemMeans)
    return BlockSVD(method="item-means")


def assert_damped_item_means(model, ratings):
    by_item = (ratings.rating.astype(float) - model.global_mean_).groupby(ratings.item)
    expected = model.global_mean_ + by_item.transform("sum") / (by_item.transform("size") + 5)
    np.testing.assert_allclose(model.predict(ratings), expected, atol=1e-5)


def test_a_toy_method_goes_through_fit_save_load_fold_in_and_update(toy, train, tmp_path):
    is_new = train.item == train.item.mode()[0]
    first, later = train[~is_new][100:], train[~is_new][:100]
    toy.fit(first).save(tmp_path / "m")
    assert toy.global_mean_ == pytest.approx(first.rating.mean())
    assert_damped_item_means(toy, first)

    model = load(tmp_path / "m")
    assert_same_bits(model, toy)
    saved = model._model[Factors].items.solver_arrays["counts_at_fit"]
    assert saved.tolist() == first.groupby("item").size().tolist()
    assert_damped_item_means(model.fold_in(train[is_new]), pd.concat([first, train[is_new]]))
    assert_damped_item_means(model.update(later), train)


def test_a_toy_method_runs_on_a_cluster(toy, train, two_workers):
    expected = BlockSVD(method="item-means", n_blocks=1).fit(train)
    assert_same_bits(toy.set_params(client=two_workers, n_blocks=4).fit(train), expected)


def test_a_model_of_an_unregistered_method_predicts_but_does_not_learn(toy, train, tmp_path):
    toy.fit(train).save(tmp_path / "m")
    code = """
import sys, bsvd_dask
model = bsvd_dask.load(sys.argv[1])
print(model.predict([(1, 1)])[0])
try:
    model.fold_in([("new", 1, 5)])
except ValueError as error:
    print(error)
"""
    prediction, message = run_python(code, tmp_path / "m").splitlines()
    assert float(prediction) == toy.predict([(1, 1)])[0]
    assert "'item-means', which is not registered" in message


def baseline_in_numpy(rows, targets, mean):
    """The baseline of docs/methods.md. Returns its biases, penalties and training error."""
    counts = [np.bincount(side) for side in rows]
    biases, penalties = [np.zeros(len(side)) for side in counts], [np.inf, np.inf]
    steps = np.arange(21 * 8)
    candidates = 2.0 ** (steps // 8 - 6) * (1 + steps % 8 / 8)
    loo_error = np.inf
    while True:
        error_before = loo_error
        for own, other in (1, 0), (0, 1):
            leverage = 1 / (counts[other] + penalties[other])[rows[other]]
            residuals = targets - mean - biases[other][rows[other]]
            errors = residuals - biases[own][rows[own]]
            y = residuals - errors + errors / (1 - leverage)
            sum_of_others = np.bincount(rows[own], y)[rows[own]] - y
            n_others, weight = counts[own][rows[own]] - 1, 1 - leverage.mean()
            predictions = sum_of_others / (n_others + candidates[:, None] / weight)
            losses = np.mean((y - predictions) ** 2, axis=1)
            best = np.argmin(losses + 0.015 * (steps / 8 - 8) ** 2 * losses.min() / len(y))
            penalties[own], loo_error = candidates[best], losses[best]
            biases[own] = np.bincount(rows[own], residuals) / (counts[own] + penalties[own])
        if abs(loo_error - error_before) <= 0.001 * loo_error:
            return biases, penalties, np.mean(errors**2)


def slope_in_numpy(x, e):
    distance, variance = x @ e / (x @ x), np.sum((x * e) ** 2) / (x @ x) ** 2
    prior_variance = min(distance**2 / 4, 1 / 8)
    return np.clip(1 + distance * prior_variance / (prior_variance + variance), 0.01, 1.25)


def biased_in_numpy(ratings, k):
    """The method `biased` in float64. Only the start and the order are the engine's."""
    with Threads(1) as runner:
        layout = build_grid(read_ratings(ratings), runner, 1, 0).layout
    units, solver = layout.distribution, SOLVERS["biased"].configure({"n_factors": k})
    factors, rows, slots = [], [], []
    for axis, side in enumerate(layout.sides):
        start, own_slots = first_factors(solver, side, axis, units)
        factors.append(start)
        rows.append(np.searchsorted(side.ids.to_numpy(), ratings.iloc[:, axis]))
        slots.append(own_slots[rows[axis]])
    counts = [np.bincount(side) for side in rows]
    targets = (ratings.rating.to_numpy(float) - units.centre) / units.scale
    mean = (units.mean - units.centre) / units.scale
    biases, penalties, baseline_error = baseline_in_numpy(rows, targets, mean)
    few = 16 / min(*penalties, 1)
    biases = [np.where(n < few, bias, 0) for n, bias in zip(counts, biases, strict=True)]
    waves = slots[0] ^ slots[1]
    order = np.argsort(waves, kind="stable")
    in_probe = waves[order] >= 256 * 7 / 8  # 220 users need 256 slots

    def sgd_pass(positions, rate, last_error, slope):
        regularization = 0.027 * np.clip(last_error / 0.3, 0.02, 1) / slope
        progress, squares = (baseline_error / last_error) ** 3, 0
        for at in positions:
            pair = rows[0][at], rows[1][at]
            old = [factors[axis][row].copy() for axis, row in enumerate(pair)]
            e = targets[at] - biases[0][pair[0]] - biases[1][pair[1]] - old[0] @ old[1]
            squares, e = squares + e * e, np.clip(e, -4, 4)
            for axis, row in enumerate(pair):
                n = counts[axis][row]
                step = rate * np.sqrt(min(1, 60 / n))
                decay = min(step * regularization * (1 + 150 / n), 0.5)
                bias_penalty = max(penalties[axis], min(penalties[axis] * progress, 3.3))
                bias_decay = min(0.35 * step * bias_penalty / n, 0.5)
                factors[axis][row] += step * e * old[1 - axis] - decay * old[axis]
                biases[axis][row] += 0.35 * step * e - bias_decay * biases[axis][row]
        return squares / len(positions)

    errors, slope = [1.0], 1
    for epoch in range(1, 21):
        rate = 0.16 * (1 / 26) ** ((epoch - 1) / 19)
        errors.append(sgd_pass(order[~in_probe] if epoch <= 13 else order, rate, errors[-1], slope))
        if epoch == 13:
            probe = order[in_probe]
            trained = probe[(counts[0][rows[0][probe]] > 1) & (counts[1][rows[1][probe]] > 1)]
            users, items = rows[0][trained], rows[1][trained]
            x = np.sum(factors[0][users] * factors[1][items], axis=1)
            e = targets[trained] - biases[0][users] - biases[1][items] - x
            slope = slope_in_numpy(x, e.clip(-4, 4))
            for side in factors:
                side *= slope**0.5
            sgd_pass(probe, 0.15, errors[-1], slope)
    factors = [side * units.scale**0.5 for side in factors]
    return *factors, *(side * units.scale for side in biases), np.sqrt(errors[1:]) * units.scale


@pytest.mark.parametrize("noise", [0.05, 1, 2])
def test_the_default_method_follows_its_equations(noise):
    """Items have many ratings, users few. The noise moves the regularization down or up."""
    ratings, rng = make_ratings(220, 12, 1500), np.random.default_rng(0)
    tastes = rng.choice([-1, 1], 1000)
    signal = tastes[ratings.user] * tastes[ratings.item + 500] + ratings.item % 3
    ratings["rating"] = (signal + rng.normal(0, noise, len(ratings))).astype("f4")
    model = BlockSVD(5, n_blocks=4).fit(ratings)
    *arrays, train_rmse = biased_in_numpy(ratings, 5)
    assert np.abs(arrays[0]).max() > 0.1
    np.testing.assert_allclose(model.history_.train_rmse, train_rmse, rtol=1e-4)
    names = "user_factors_", "item_factors_", "user_bias_", "item_bias_"
    for name, expected in zip(names, arrays, strict=True):
        np.testing.assert_allclose(getattr(model, name), expected, atol=1e-4, err_msg=name)
