"""LIBMF, through `mf_train` in its shared library. `make bench` builds it with AVX and OpenMP."""

import ctypes
import sysconfig
from contextlib import suppress
from ctypes import POINTER, c_bool, c_float, c_int, c_longlong, c_void_p
from pathlib import Path

import numpy as np
from common import in_child, timed


class Problem(ctypes.Structure):
    _fields_ = (("m", c_int), ("n", c_int), ("nnz", c_longlong), ("R", c_void_p))


class Parameter(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("fun", "k", "nr_threads", "nr_bins", "nr_iters")),
        *((name, c_float) for name in ("lambda_p1", "lambda_p2", "lambda_q1", "lambda_q2", "eta")),
        *((name, c_bool) for name in ("do_nmf", "quiet", "copy_data")),
    )


class Model(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("fun", "m", "n", "k")),
        ("b", c_float),
        *((name, POINTER(c_float)) for name in "PQ"),
    )


def _library():
    found = list(Path(sysconfig.get_path("platlib")).glob("libmf*.so"))
    if not found:
        raise SystemExit("LIBMF is not installed here. Run this benchmark with `make bench`.")
    return ctypes.CDLL(str(found[0]))


def _train(train, test, k, epochs, threads, penalty):
    run = _library().mf_train
    run.argtypes, run.restype = (POINTER(Problem), Parameter), POINTER(Model)
    # Packing the ratings is left out of LIBMF's time, though a user would have to do it.
    nodes = np.empty(len(train), [("user", "i4"), ("item", "i4"), ("rating", "f4")])
    for name in nodes.dtype.names:
        nodes[name] = train[name]
    problem = Problem(train.user.max() + 1, train.item.max() + 1, len(nodes), nodes.ctypes.data)
    settings = Parameter(
        k=k,
        nr_threads=threads,
        nr_bins=max(20, 2 * threads + 1),
        nr_iters=epochs,
        lambda_p2=penalty,
        lambda_q2=penalty,
        eta=0.1,
        quiet=True,
    )
    seconds, fitted = timed(run, problem, settings)
    return seconds, None if test is None else _predict(fitted.contents, test)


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
