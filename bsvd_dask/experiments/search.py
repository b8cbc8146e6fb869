"""Hyperparameter search: `tune`, for predicted ratings and for top-N lists.

Each trial is scored on an eighth of the rows, and trains on the rest. Trial 0 has the model's own
settings. The best of many trials may win by chance, so it is kept only if it also beats those
settings on other folds. The trials come from rating_search.py or grid_search.py.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import pandas as pd
from sklearn.base import clone

from bsvd_dask import checks
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.errors import DivergenceError, InputError
from bsvd_dask.estimator import BlockSVD
from bsvd_dask.experiments.folds import (
    Fold,
    Parameters,
    check_model,
    for_many_fits,
    receding_folds,
    score_parameters,
    shuffled_folds,
)
from bsvd_dask.experiments.grid_search import search_grid
from bsvd_dask.experiments.rating_search import search_tpe
from bsvd_dask.tuning.tuner import Trial, Tuner

_N_FOLDS = 8
_SEARCHES = {"rmse": search_tpe, "ndcg": search_grid}
_N_CONFIRMING_FOLDS = {"rmse": 3, "ndcg": 2}
_CONCLUSIVE_SIZE = 500_000  # A lower RMSE on this many validation ratings needs no confirmation.


class Tuned(NamedTuple):
    """What `tune` returns."""

    model: BlockSVD
    trials: pd.DataFrame


def _folds(model: BlockSVD, ratings: Ratings, by: str | None) -> Iterator[Fold]:
    if ratings.split_order(by) == "time":
        return receding_folds(ratings, 1 / _N_FOLDS)
    return shuffled_folds(ratings, _N_FOLDS, checks.seed(model.random_state))


def _beats_own_settings(model: BlockSVD, parameters: Parameters, fold: Fold, metric: str) -> bool:
    """Return whether `parameters` do better on `fold` than the model's own."""

    def score(changes: Parameters) -> float:
        try:
            return score_parameters(model, changes, fold, metric)[1]
        except DivergenceError:
            return -math.inf

    return score(parameters) > score({})


def _trials_table(trials: list[Trial[Parameters]], chosen: int, metric: str) -> pd.DataFrame:
    """Return the table that `tune` describes. `chosen` is the number of a trial."""
    table = pd.DataFrame(
        {
            "trial": trial.number,
            **trial.settings,
            f"validation_{metric}": -trial.score if metric == "rmse" else trial.score,
            "state": trial.state,
            "seconds": trial.seconds,
            "chosen": trial.number == chosen,
        }
        for trial in trials
    )
    if metric == "ndcg":  # These columns hold None for a default.
        return table.astype({"n_factors": "Int64", "n_neighbors": "Int64"})
    return table


def tune(
    model: BlockSVD,
    ratings: object,
    *,
    n_trials: int = 30,
    timeout: float | None = None,
    metric: str | None = None,
    by: str | None = None,
) -> Tuned:
    """Search for better settings than those of `model`, and fit a copy with the best on `ratings`.

    An eighth of `ratings` is held out to compare the trials, so pass only training ratings. Trial 0
    has the model's own settings. They stay unless the best trial also beats them on three other
    eighths. That check is skipped if an eighth is 500,000 ratings or more.

    Parameters
    ----------
    n_trials
        The largest number of trials.
    timeout
        The number of seconds after which no further trial starts.
    metric
        "rmse", the default for ratings, tunes `n_factors`, `n_epochs`, `learning_rate` and
        `regularization` for predicted ratings. "ndcg", the default for events, tunes `n_factors`
        and `n_neighbors` for lists. It confirms a gain on two other eighths.
    by
        "time" holds out the latest rows, and "random" any. The default is that of `Ratings.split`:
        "time" for events that have times or positions.

    Returns
    -------
    The fitted model, and a DataFrame with each trial's settings, `validation_rmse` or
    `validation_ndcg`, `state`, `seconds`, and whether it was `chosen`.
    """
    check_model(model)
    checks.whole("n_trials", n_trials, 1)
    timeout = None if timeout is None else checks.number("timeout", timeout, zero=False)
    checks.choice("metric", metric, (None, "rmse", "ndcg"))
    with for_many_fits(model, ratings) as loaded:
        if loaded.events and metric == "rmse":
            raise InputError('Events have no ratings to predict. Use metric="ndcg".', "metric")
        metric = metric or ("ndcg" if loaded.events else "rmse")
        return _tune(Tuner(n_trials, timeout), model, loaded, metric, by)


def _tune(
    tuner: Tuner[Parameters], model: BlockSVD, ratings: Ratings, metric: str, by: str | None
) -> Tuned:
    folds = _folds(model, ratings, by)
    fold = next(folds)
    _SEARCHES[metric](tuner, model, fold)
    is_conclusive = metric == "rmse" and len(fold.test) >= _CONCLUSIVE_SIZE
    del fold  # The next fits need its memory.

    best = tuner.best
    confirming = islice(folds, 0 if is_conclusive else _N_CONFIRMING_FOLDS[metric])
    verdicts = (_beats_own_settings(model, best.settings, each, metric) for each in confirming)
    number, parameters = (best.number, best.settings) if best.number and all(verdicts) else (0, {})
    chosen = clone(model).set_params(**parameters)
    return Tuned(chosen.fit(ratings), _trials_table(tuner.trials, number, metric))
