"""The trials of `tune` for predicted ratings, scored by RMSE.

They are drawn by Optuna's tree-structured Parzen estimator (TPE; Bergstra et al. 2011), and pruned
by the median stopping rule. The search space is multiples of the model's own settings.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import optuna
from optuna.trial import TrialState
from sklearn.base import clone
from tqdm import tqdm

from bsvd_dask import checks
from bsvd_dask.blocks.matrix import to_blocks
from bsvd_dask.errors import DivergenceError, InputError
from bsvd_dask.estimator import BlockSVD
from bsvd_dask.experiments.folds import Fold, Parameters
from bsvd_dask.factors.methods.hyperparameters import MAX_FACTORS, Hyperparameters, PerGroup
from bsvd_dask.factors.methods.registry import make_solver
from bsvd_dask.model.epochs import EpochReport
from bsvd_dask.training.progress import is_watched
from bsvd_dask.tuning.tuner import TrialStoppedError, Tuner

# A trial needs only predictions, and should leave no files and print nothing.
_TRIAL_OPTIONS = {"ranking": False, "keep_ratings": False, "checkpoint_dir": None, "verbose": False}
# The point in `_suggest`'s search space that stands for the model's own settings.
_OWN_SETTINGS = {"factors": 0, "epochs": 2, "rate": 1, "penalty": 1, "bias penalty": 1}


def _scaled(groups: PerGroup, for_factors: float, for_biases: float) -> float | dict[str, float]:
    """Multiply a setting's value for each parameter group, and round it to three digits.

    The result is in the form that `BlockSVD` takes: one number if all groups agree, else a dict.
    """
    multipliers = for_factors, for_factors, for_biases, for_biases
    values = [float(f"{value * by:.3g}") for value, by in zip(groups, multipliers, strict=True)]
    return values[0] if len(set(values)) == 1 else dict(zip(groups._fields, values, strict=True))


def _suggest(trial: optuna.Trial, model: BlockSVD, own: Hyperparameters) -> Parameters:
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
    return {
        "n_factors": n_factors,
        "n_epochs": n_epochs,
        "learning_rate": _scaled(resized.settings.learning_rate, rate, rate),
        "regularization": _scaled(own.regularization, penalty, bias_penalty),
    }


class _Study:
    """Draws settings and scores them on one fold. All trials share the fold's blocks."""

    def __init__(self, model: BlockSVD, fold: Fold) -> None:
        self.model, self.validation = model, fold.test
        self.solver = make_solver(model.get_params())
        if not any(self.solver.settings.learning_rate):
            raise InputError(
                f'The method "{model.method}" has no settings to tune. Choose another.', "method"
            )
        self.blocks = to_blocks(
            fold.train,
            model.n_blocks,
            random_state=model.random_state,
            n_jobs=model.n_jobs,
            client=model.client,
        )

    def candidates(self, tuner: Tuner[Parameters]) -> Iterator[Parameters]:
        """Yield settings without end, and tell the sampler how each did in `tuner`."""
        seed = checks.seed(self.model.random_state) % 2**32
        study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=8),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=4, n_warmup_steps=6),
        )
        study.enqueue_trial(_OWN_SETTINGS)
        while True:
            self.trial = study.ask()
            yield _suggest(self.trial, self.model, self.solver.settings)
            if (outcome := tuner.trials[-1]).is_complete:
                study.tell(self.trial, -outcome.score)
            else:
                study.tell(self.trial, state=TrialState.PRUNED)

    def score(self, parameters: Parameters) -> float:
        """Return the negative validation RMSE of the latest candidate, which is `parameters`.

        If the fit shows that fewer epochs are better, their number is written into `parameters`.
        """
        trial, has_schedule = self.trial, self.solver.settings.has_schedule
        candidate = clone(self.model).set_params(**_TRIAL_OPTIONS)
        if trial.number:  # Trial 0 has the model's own settings, without rounding.
            candidate.set_params(**parameters)
        reported_steps: set[int] = set()

        def prune_if_behind(report: EpochReport) -> None:
            # Under a learning-rate schedule, trials are comparable at equal shares of their epochs.
            epoch = report.epoch
            step = 10 * epoch // parameters["n_epochs"] if has_schedule else epoch // 10
            if step not in reported_steps:
                reported_steps.add(step)
                trial.report(report.rmse, step)
                if trial.should_prune():
                    raise TrialStoppedError("pruned", -report.rmse)

        try:
            candidate.fit(self.blocks, validation=self.validation, callback=prune_if_behind)
        except DivergenceError:
            raise TrialStoppedError("diverged", math.nan) from None

        # The final fit has no validation ratings to stop early with. Under a schedule it runs all
        # its epochs, so the last one counts. Otherwise it can be given the best number of epochs.
        if trial.number and not (has_schedule or self.solver.early_stopping.holds_out):
            parameters["n_epochs"] = candidate.best_epoch_
        errors = candidate.history_.validation_rmse
        return -float(errors.iloc[-1] if has_schedule else errors.min())


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


def search_tpe(tuner: Tuner[Parameters], model: BlockSVD, fold: Fold) -> None:
    """Run the trials for the predictions of `model` on `fold`. A score is a negative RMSE."""
    study = _Study(model, fold)
    hidden = not is_watched(model.verbose)
    bar = tqdm(study.candidates(tuner), total=tuner.n_trials, unit="trial", disable=hidden)
    with _quiet_optuna(), bar:
        tuner.run(bar, study.score)
