"""LIBMF's time and accuracy on a DataFrame. Each fit runs in a process of its own."""

from contextlib import suppress

import libmf_binding
import numpy as np
from common import in_child


def _train(train, test, *settings):
    seconds, model = libmf_binding.train(train, *settings)
    return seconds, None if test is None else _predict(model, test)


def _predict(model, test):
    p = np.ctypeslib.as_array(model.P, (model.m, model.k))
    q = np.ctypeslib.as_array(model.Q, (model.n, model.k))
    scores = np.empty(len(test), "f4")
    for start in range(0, len(test), 2**16):
        users, items = (test[side].to_numpy()[start : start + 2**16] for side in ("user", "item"))
        some = (p.take(users, 0, mode="clip") * q.take(items, 0, mode="clip")).sum(axis=1)
        some[np.isnan(some) | (users >= model.m) | (items >= model.n)] = model.b
        scores[start : start + len(some)] = some
    return scores


def train_and_predict(train, test, k, epochs, threads, penalty):
    """The seconds that training takes, and predictions for `test` if given. Ids count from 0."""
    patience = 10 + len(train) * (epochs + 5) * (k + 32) * 2e-9
    arguments = _train, train, test, k, epochs, threads, penalty
    with suppress(TimeoutError):  # now and then it hangs
        return in_child(*arguments, timeout=patience)
    return in_child(*arguments, timeout=patience)


def fit(train, test, k, epochs, threads, penalty=0.05):
    """The seconds that training takes on stars from 1 to 5, and the RMSE on `test` if given."""
    took, scores = train_and_predict(train, test, k, epochs, threads, penalty)
    return took, None if test is None else np.square(
        scores.clip(1, 5) - test.rating, dtype=float
    ).mean() ** 0.5
