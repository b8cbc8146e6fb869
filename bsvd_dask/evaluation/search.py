"""Hyperparameter search with Optuna's tree-structured Parzen estimator (TPE; Bergstra et al. 2011).

Each trial trains on seven of eight folds, and is scored by its RMSE on the eighth. Trials are
pruned by the median stopping rule. The search space is multiples of the model's own settings, which
are trial 0. The best of many trials may win by chance, so it is kept only if it also beats those
settings on other folds.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple, TypedDict

import optuna
import pandas as pd
from sklearn.base import clone

from bsvd_dask import checks
from bsvd_dask.blocks.matrix import to_blocks
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.errors import DivergenceError, InputError
from bsvd_dask.estimator import BlockSVD
from bsvd_dask.evaluation.folds import Fold, check_model, for_many_fits, shuffled_folds
from bsvd_dask.evaluation.list_tuning import tune_lists
from bsvd_dask.methods.hyperparameters import MAX_FACTORS, Hyperparameters, PerGroup
from bsvd_dask.methods.registry import make_solver
from bsvd_dask.model.epochs import EpochReport
from bsvd_dask.training.progress import is_watched

_N_FOLDS = 8
_N_CONFIRMING_FOLDS = 3
_CONCLUSIVE_SIZE = 500_000  # a gain on this many validation ratings needs no confirmation
# A trial needs only predictions, and should leave no files and print nothing.
_TRIAL_OPTIONS = {"ranking": False, "keep_ratings": False, "checkpoint_dir": None, "verbose": False}
# The point in `_suggest`'s search space that stands for the model's own settings.
_OWN_SETTINGS = {"factors": 0, "epochs": 2, "rate": 1, "penalty": 1, "bias penalty": 1}


class Tuned(NamedTuple):
    """What `tune` returns."""

    model: BlockSVD
    trials: pd.DataFrame


class _Settings(TypedDict):
    """The parameters of `BlockSVD` that the search sets."""

    n_factors: int
    n_epochs: int
    learning_rate: float | dict[str, float]
    regularization: float | dict[str, float]


class _TrialResult(NamedTuple):
    settings: _Settings
    validation_rmse: float
    state: str  # "complete", "pruned" or "diverged"
    seconds: float


def _scaled(groups: PerGroup, for_factors: float, for_biases: float) -> float | dict[str, float]:
    """Multiply a setting's value for each parameter group, and round it to three digits.

    The result is in the form that `BlockSVD` takes: one number if all groups agree, else a dict.
    """
    multipliers = for_factors, for_factors, for_biases, for_biases
    values = [float(f"{value * by:.3g}") for value, by in zip(groups, multipliers, strict=True)]
    return values[0] if len(set(values)) == 1 else dict(zip(groups._fields, values, strict=True))


def _suggest(trial: optuna.Trial, model: BlockSVD, own: Hyperparameters) -> _Settings:
    """Draw settings around the model's `own`. Factors and epochs stay if the user set them."""
    n_factors, n_epochs = own.n_factors, own.n_epochs
    if model.n_factors is None:  # a quarter to twice as many
        n_factors = int(n_factors * 2.0 ** trial.suggest_int("factors", -2, 1))
        n_factors = min(max(n_factors, 1), MAX_FACTORS)
    if model.n_epochs is None and own.has_schedule:  # 1, 1.5 or 2 times as many
        n_epochs = n_epochs * trial.suggest_int("epochs", 2, 4) // 2
    # The default learning rates may depend on those two.
    resized = make_solver(model.get_params() | {"n_factors": n_factors, "n_epochs": n_epochs})
    rate = trial.suggest_float("rate", 1 / 2.5, 2.5, log=True)
    penalty = trial.suggest_float("penalty", 1 / 3, 3, log=True)
    bias_penalty = trial.suggest_float("bias penalty", 1 / 3, 3, log=True)
    return _Settings(
        n_factors=n_factors,
        n_epochs=n_epochs,
        learning_rate=_scaled(resized.settings.learning_rate, rate, rate),
        regularization=_scaled(own.regularization, penalty, bias_penalty),
    )


class _Objective:
    """Optuna's objective: a trial's validation RMSE on one fold. All trials share its blocks."""

    def __init__(self, model: BlockSVD, fold: Fold) -> None:
        self.model = model
        self.validation = fold.test
        self.solver = make_solver(model.get_params())
        self.blocks = to_blocks(
            fold.train,
            model.n_blocks,
            random_state=model.random_state,
            n_jobs=model.n_jobs,
            client=model.client,
        )
        self.results: list[_TrialResult] = []  # by trial number

    def __call__(self, trial: optuna.Trial) -> float:
        has_schedule = self.solver.settings.has_schedule
        settings = _suggest(trial, self.model, self.solver.settings)
        candidate = clone(self.model).set_params(**_TRIAL_OPTIONS)
        if trial.number:  # trial 0 has the model's own settings, without rounding
            candidate.set_params(**settings)
        began = time.perf_counter()
        reported_steps: set[int] = set()

        def record(rmse: float, state: str) -> None:
            self.results.append(_TrialResult(settings, rmse, state, time.perf_counter() - began))

        def prune_if_behind(report: EpochReport) -> None:
            # Under a learning-rate schedule, trials are comparable at equal shares of their epochs.
            epoch = report.epoch
            step = 10 * epoch // settings["n_epochs"] if has_schedule else epoch // 10
            if step not in reported_steps:
                reported_steps.add(step)
                trial.report(report.rmse, step)
                if trial.should_prune():
                    record(report.rmse, "pruned")
                    raise optuna.TrialPruned

        try:
            candidate.fit(self.blocks, validation=self.validation, callback=prune_if_behind)
        except DivergenceError:
            record(math.nan, "diverged")
            raise optuna.TrialPruned from None

        # The final fit has no validation ratings to stop early with. Under a schedule it runs all
        # its epochs, so the last one counts. Otherwise it can be given the best number of epochs.
        errors = candidate.history_.validation_rmse
        rmse = float(errors.iloc[-1] if has_schedule else errors.min())
        if trial.number and not (has_schedule or self.solver.early_stopping.holds_out):
            settings["n_epochs"] = candidate.best_epoch_
        record(rmse, "complete")
        return rmse


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


def _beats_own_settings(model: BlockSVD, settings: _Settings, fold: Fold) -> bool:
    """Return whether `settings` give a lower test RMSE on `fold` than the model's own."""

    def score(**changes: object) -> float:
        candidate = clone(model).set_params(**_TRIAL_OPTIONS, **changes)
        try:
            return float(candidate.fit(fold.train).score(fold.test))
        except DivergenceError:
            return -math.inf

    return score(**settings) > score()


def _trials_table(results: list[_TrialResult]) -> pd.DataFrame:
    return pd.DataFrame(
        {"trial": number, **settings, "validation_rmse": rmse, "state": state, "seconds": seconds}
        for number, (settings, rmse, state, seconds) in enumerate(results)
    )


def tune(
    model: BlockSVD,
    ratings: object,
    *,
    n_trials: int = 30,
    timeout: float | None = None,
    metric: str | None = None,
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
        `regularization` for predicted ratings. "ndcg", the default for events, tunes `n_factors`,
        `n_neighbors` and `half_life` for lists. It confirms a gain on two other eighths, and holds
        out the latest events if they have times.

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
        return _tune(model, loaded, n_trials, timeout, metric)


def _tune(
    model: BlockSVD, loaded: Ratings, n_trials: int, timeout: float | None, metric: str | None
) -> Tuned:
    if loaded.events and metric == "rmse":
        raise InputError('Events have no ratings to predict. Use metric="ndcg".', "metric")
    if loaded.events or metric == "ndcg":
        settings, trials = tune_lists(model, loaded, n_trials, timeout)
        return Tuned(clone(model).set_params(**settings._asdict()).fit(loaded), trials)
    seed = checks.seed(model.random_state)
    folds = shuffled_folds(loaded, _N_FOLDS, seed)
    objective = _Objective(model, next(folds))
    if not any(objective.solver.settings.learning_rate):
        raise InputError(
            f'The method "{model.method}" has no settings to tune. Choose another.', "method"
        )
    with _quiet_optuna():
        study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=8),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=4, n_warmup_steps=6),
        )
        study.enqueue_trial(_OWN_SETTINGS)
        study.optimize(objective, 1)  # trial 0 runs whatever the timeout
        show_progress = is_watched(model.verbose)
        study.optimize(objective, n_trials - 1, timeout, show_progress_bar=show_progress)

    results = objective.results
    conclusive = len(objective.validation) >= _CONCLUSIVE_SIZE
    del objective  # frees its blocks before the next fits

    trials = _trials_table(results)
    complete = trials.validation_rmse[trials.state == "complete"]
    best = int(complete.idxmin()) if len(complete) else 0
    confirming = islice(folds, 0 if conclusive else _N_CONFIRMING_FOLDS)
    if best and not all(_beats_own_settings(model, results[best].settings, f) for f in confirming):
        best = 0
    trials["chosen"] = trials.trial == best
    chosen = clone(model)
    if best:
        chosen.set_params(**results[best].settings)
    return Tuned(chosen.fit(loaded), trials)
