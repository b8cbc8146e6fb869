import os
import pickle
import signal
import threading

import dask.dataframe
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_bits
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score

from bsvd_dask import BlockSVD, read_ratings
from bsvd_dask.factors.part import Factors


def test_the_fitted_arrays_give_the_predictions(fitted, train):
    users, items = (
        np.searchsorted(fitted.user_ids_, train.user),
        np.searchsorted(fitted.item_ids_, train.item),
    )
    dots = (fitted.user_factors_[users] * fitted.item_factors_[items]).sum(axis=1)
    raw = fitted.global_mean_ + fitted.user_bias_[users] + fitted.item_bias_[items] + dots
    assert raw.max() > 5
    np.testing.assert_allclose(fitted.predict(train), raw.clip(1, 5), atol=1e-5)


def test_evaluate(fitted, held_out, train):
    errors, result = fitted.predict(held_out) - held_out.rating, fitted.evaluate(held_out)
    assert result["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert result["mae"] == pytest.approx(errors.abs().mean())
    assert result["rmse"] < 0.98 * result["baseline_rmse"] < 0.9 * held_out.rating.std()
    assert result["unknown_items"] == len(set(held_out.item) - set(train.item))
    assert fitted.score(held_out[["user", "item"]], held_out.rating) == -result["rmse"]


def test_the_baseline_is_as_good_as_biases_alone(fitted, train, held_out):
    biases = BlockSVD(0).fit(train)
    assert biases.user_factors_.shape == (len(biases.user_ids_), 0)
    assert fitted.evaluate(held_out)["baseline_rmse"] == pytest.approx(
        -biases.score(held_out), abs=0.005
    )


def test_unknown_ids(fitted):
    user, item = fitted.user_ids_[3], fitted.item_ids_[4]
    pairs = [(user, "new"), ("new", item), (10**12, -1), (str(user), float(item))]
    model = fitted._model[Factors]
    expected = model.mean + np.array(
        [model.users.baseline_bias[3], model.items.baseline_bias[4], 0]
    )
    np.testing.assert_allclose(fitted.predict(pairs)[:3], expected, rtol=1e-6)
    assert fitted.predict(pairs)[3] == fitted.predict([(user, item)])[0]
    assert np.isnan(fitted.predict(pairs, unknown="nan")).tolist() == [True, True, True, False]
    with pytest.raises(ValueError, match="not seen the user 'new'"):
        fitted.predict(pairs, unknown="raise")


def test_predict_keeps_repeats_and_rows_without_a_rating(fitted, train):
    rows = pd.concat([train[:3], train[:3].assign(rating=np.nan)])
    np.testing.assert_array_equal(fitted.predict(rows), np.tile(fitted.predict(train[:3]), 2))
    assert fitted.predict(train[:0]).shape == fitted.predict([]).shape == (0,)
    np.testing.assert_array_equal(fitted.predict(read_ratings(train)), fitted.predict(train))


def test_validation_keeps_the_best_epoch_and_stops_early(train, held_out):
    model = BlockSVD(n_epochs=40, learning_rate=0.05, regularization=0).fit(
        train, validation=held_out
    )
    errors = model.history_.validation_rmse
    assert model.best_epoch_ == errors.idxmin() + 1 == len(errors) - 10
    assert model.evaluate(held_out)["rmse"] == pytest.approx(errors.min(), rel=1e-5)
    assert errors.iloc[-1] > errors.min() + 0.01


def test_validation_scores_unknown_ids_and_lopsided_ratings_as_evaluate_does(train, held_out):
    held = held_out.assign(user=held_out.user + 300, rating=held_out.rating**5)
    model = BlockSVD(n_blocks=4).fit(train.assign(rating=train.rating**5), validation=held)
    assert model.evaluate(held)["rmse"] == pytest.approx(
        model.history_.validation_rmse.min(), rel=1e-5
    )


def test_validation_with_no_known_id_is_refused(train):
    with pytest.raises(ValueError, match="no user and no item"):
        BlockSVD().fit(train, validation=[("who", "what", 3)])


@pytest.mark.parametrize("index", ["user", "row"])
def test_a_lazy_prediction_lines_up_with_a_named_index(fitted, held_out, index):
    frame = held_out.assign(row=range(len(held_out), 0, -1)).set_index(index)
    lazy = dask.dataframe.from_pandas(frame, 3)
    result = lazy.assign(prediction=fitted.predict(lazy)).compute()
    np.testing.assert_array_equal(result.prediction, fitted.predict(result))


def test_tol_without_validation_goes_by_the_training_error(train):
    gains = -BlockSVD(tol=0.01).fit(train).history_.train_rmse.diff().dropna()
    assert (gains[:-1] >= 0.01).all()
    assert gains.iloc[-1] < 0.01


def test_callback_sees_each_epoch_and_can_stop(train):
    seen = []
    model = BlockSVD().fit(train, callback=lambda report: seen.append(report) or report.epoch == 3)
    assert [report.train_rmse for report in seen] == model.history_.train_rmse.tolist()
    assert list(model.history_) == ["epoch", "train_rmse", "validation_rmse", "seconds"]
    assert model.history_.epoch.tolist() == [1, 2, 3]


def test_a_given_rate_is_the_first_epochs(train):
    short, long = (BlockSVD(n_epochs=n, learning_rate=0.02).fit(train).history_ for n in (2, 9))
    assert short.train_rmse[0] == long.train_rmse[0]


def test_each_group_has_its_own_rate_and_penalty(train, fitted):
    model = BlockSVD(learning_rate={"user_bias": 0}, regularization={"item_factors": 5}).fit(train)
    assert not model.user_bias_.any()
    assert model.item_bias_.any()
    assert np.abs(model.item_factors_).mean() < np.abs(fitted.item_factors_).mean() / 10


@pytest.mark.parametrize(("verbose", "shown"), [(True, True), (False, False), ("auto", False)])
def test_progress_bar(train, capsys, verbose, shown):
    BlockSVD(n_epochs=3, verbose=verbose).fit(train)
    out, err = capsys.readouterr()
    assert not out
    assert "3/3" in err if shown else not err


def test_scikit_learn_tools(train):
    folds = KFold(3, shuffle=True, random_state=0)
    with_y = cross_val_score(
        BlockSVD(n_epochs=3), train[["user", "item"]].to_numpy(), train.rating, cv=folds
    )
    np.testing.assert_array_equal(cross_val_score(BlockSVD(n_epochs=3), train, cv=folds), with_y)
    search = GridSearchCV(BlockSVD(), {"n_factors": [0, 8]}, cv=folds).fit(train)
    assert search.best_params_ == {"n_factors": 8}


def test_the_client_is_neither_copied_nor_pickled(two_workers, fitted):
    model = BlockSVD(client=two_workers)
    assert clone(model).client is two_workers
    assert pickle.loads(pickle.dumps(model)).client is None
    assert model.client is two_workers
    assert_same_bits(pickle.loads(pickle.dumps(fitted)), fitted)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("n_factors", value) for value in (-1, 1025, 2.5, True, "8")],
        *[("learning_rate", value) for value in (0, -1, np.nan, {"bias": 1}, {"user_bias": -1})],
        ("method", "als"),
        ("momentum", 0.5),
        ("n_epochs", 0),
        ("regularization", np.inf),
        ("tol", -1),
        ("n_blocks", 0),
        ("n_blocks", "many"),
        ("n_jobs", 0),
        ("device", "tpu"),
        ("random_state", -1),
        ("verbose", "loud"),
        ("client", "tcp://127.0.0.1:1"),
        ("checkpoint_dir", 3),
    ],
)
def test_a_bad_parameter_is_named(train, name, value):
    with pytest.raises(ValueError, match=name):
        BlockSVD(**{name: value}).fit(train)


def test_predicting_needs_a_fit(train):
    with pytest.raises(NotFittedError, match="Call fit"):
        BlockSVD().predict(train)


@pytest.mark.parametrize("n_epochs", [1, 20])
@pytest.mark.parametrize("rate", [2, 100, 1e30, 1e300])
def test_divergence_names_the_rate_and_keeps_the_old_model(train, rate, n_epochs):
    model = BlockSVD(n_epochs=n_epochs).fit(train)
    before = model.predict(train)
    with pytest.raises(ValueError, match=r"diverged.*learning_rate"):
        model.set_params(learning_rate=rate).fit(train)
    np.testing.assert_array_equal(model.predict(train), before)


def test_ctrl_c_stops_a_fit_and_its_threads(train):
    def interrupt_soon(report):
        if report.epoch == 1:
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()

    with pytest.raises(KeyboardInterrupt):
        BlockSVD(n_epochs=10**7, n_blocks=2).fit(train, callback=interrupt_soon)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("bsvd")]
