"""The search for a model's settings, on Optuna."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import optuna
import pandas as pd
from sklearn.base import clone

from bsvd_dask import checks
from bsvd_dask.blocks.matrix import to_blocks
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.errors import DivergenceError
from bsvd_dask.estimator import BlockSVD
from bsvd_dask.evaluation.folds import check_model, shuffled_folds
from bsvd_dask.methods.hyperparameters import MAX_FACTORS, Hyperparameters, PerGroup
from bsvd_dask.methods.registry import make_solver
from bsvd_dask.model.epochs import EpochReport
from bsvd_dask.recommender import load_for_reuse
from bsvd_dask.training.progress import is_watched

_FOLDS = 8  # one steers the search, and others confirm its winner
_CONFIRMATIONS = 3
_ENOUGH = 500_000  # validation ratings on which a gain is no accident
_QUIET = {"ranking": False, "keep_ratings": False, "checkpoint_dir": None, "verbose": False}


class Tuned(NamedTuple):
    """What `tune` returns."""

    model: BlockSVD
    trials: pd.DataFrame


def _scaled(groups: PerGroup, factors: float, biases: float) -> float | dict[str, float]:
    values = [
        float(f"{v * by:.3g}") for v, by in zip(groups, [factors] * 2 + [biases] * 2, strict=True)
    ]
    return values[0] if len(set(values)) == 1 else dict(zip(groups._fields, values, strict=True))


def _suggest(trial: optuna.Trial, model: BlockSVD, own: Hyperparameters) -> dict[str, Any]:
    """Settings around the model's own. A size that the user has set stays."""
    settings: dict[str, Any] = {"n_factors": own.n_factors, "n_epochs": own.n_epochs}
    if model.n_factors is None:
        doubled = own.n_factors * 2.0 ** trial.suggest_int("factors", -2, 1)
        settings["n_factors"] = min(max(int(doubled), 1), MAX_FACTORS)
    if model.n_epochs is None and own.has_schedule:
        settings["n_epochs"] = own.n_epochs * trial.suggest_int("epochs", 2, 4) // 2
    rates = make_solver(model.get_params() | settings).settings.learning_rate
    pace, factors, biases = (
        trial.suggest_float(name, 1 / reach, reach, log=True)
        for name, reach in (("rate", 2.5), ("penalty", 3), ("bias penalty", 3))
    )
    return settings | {
        "learning_rate": _scaled(rates, pace, pace),
        "regularization": _scaled(own.regularization, factors, biases),
    }


class _Search:
    """Trials on one split, whose training part is blocked once."""

    def __init__(self, model: BlockSVD, train: Ratings, validation: Ratings) -> None:
        self.model, self.validation = model, validation
        self.solver = make_solver(model.get_params())
        self.blocks = to_blocks(
            train,
            model.n_blocks,
            random_state=model.random_state,
            n_jobs=model.n_jobs,
            client=model.client,
        )
        self.rows: list[dict[str, Any]] = []

    def __call__(self, trial: optuna.Trial) -> float:
        settings = _suggest(trial, self.model, self.solver.settings)
        candidate = clone(self.model).set_params(**_QUIET, **(settings if trial.number else {}))
        row = (
            {"trial": trial.number} | settings | {"validation_rmse": math.nan, "state": "diverged"}
        )
        began, epochs = time.perf_counter(), settings["n_epochs"]

        def watch(report: EpochReport) -> None:
            # While rates fall, trials compare at like shares of their epochs.
            step = (
                10 * report.epoch // epochs
                if self.solver.settings.has_schedule
                else report.epoch // 10
            )
            if step not in reported:
                reported.add(step)
                trial.report(report.rmse, step)
                if trial.should_prune():
                    row.update(validation_rmse=report.rmse, state="pruned")
                    raise optuna.TrialPruned

        reported: set[int] = set()
        try:
            candidate.fit(self.blocks, validation=self.validation, callback=watch)
        except DivergenceError:
            raise optuna.TrialPruned from None
        else:
            # The last fit has no validation ratings to choose its epoch.
            errors = candidate.history_.validation_rmse
            rmse = errors.iloc[-1] if self.solver.settings.has_schedule else errors.min()
            row.update(validation_rmse=rmse, state="complete")
            if (
                not (self.solver.settings.has_schedule or self.solver.early_stopping.holds_out)
                and trial.number
            ):
                row["n_epochs"] = candidate.best_epoch_
        finally:
            self.rows.append(row | {"seconds": time.perf_counter() - began})
        return float(rmse)


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


def _wins(model: BlockSVD, settings: dict[str, Any], train: Ratings, test: Ratings) -> bool:
    def score(**changes: Any) -> float:
        try:
            return float(clone(model).set_params(**_QUIET, **changes).fit(train).score(test))
        except DivergenceError:
            return -math.inf

    return score(**settings) > score()


def tune(
    model: BlockSVD, ratings: Any, *, n_trials: int = 30, timeout: float | None = None
) -> Tuned:
    """Search for better settings than those of `model`, and fit a copy with the best on `ratings`.

    An eighth of `ratings` steers the search, so pass only training ratings. Trial 0 has the
    model's own settings. They stay unless the best trial also beats them on three other eighths.

    Parameters
    ----------
    n_trials, timeout
        The most trials, and the seconds after which no other starts.

    Returns
    -------
    The fitted model, and a DataFrame with each trial's settings, `validation_rmse`, `state`,
    `seconds`, and whether it was `chosen`.
    """
    check_model(model)
    checks.whole("n_trials", n_trials, 1)
    timeout = None if timeout is None else checks.number("timeout", timeout, zero=False)
    ratings, seed = load_for_reuse(model, ratings), checks.seed(model.random_state)
    folds = shuffled_folds(ratings, _FOLDS, seed)
    search = _Search(model, *next(folds))
    if not any(search.solver.settings.learning_rate):
        raise ValueError(f'The method "{model.method}" has no settings to tune. Choose another.')
    with _quiet_optuna():
        study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=8),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=4, n_warmup_steps=6),
        )
        study.enqueue_trial({"factors": 0, "epochs": 2, "rate": 1, "penalty": 1, "bias penalty": 1})
        study.optimize(search, 1)
        study.optimize(search, n_trials - 1, timeout, show_progress_bar=is_watched(model.verbose))

    trials, sure = pd.DataFrame(search.rows), len(search.validation) >= _ENOUGH
    complete = trials.validation_rmse[trials.state == "complete"]
    best = int(complete.idxmin()) if len(complete) else 0
    names = "n_factors", "n_epochs", "learning_rate", "regularization"
    settings = {name: search.rows[best][name] for name in names}
    del search
    others = islice(folds, 0 if sure else _CONFIRMATIONS)
    if not best or not all(_wins(model, settings, *fold) for fold in others):
        best, settings = 0, {}
    trials["chosen"] = trials.trial == best
    return Tuned(clone(model).set_params(**settings).fit(ratings), trials)
