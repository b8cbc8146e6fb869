"""The loop over epochs, which runs in the user's process and submits one sweep at a time."""

import time
from dataclasses import replace

from bsvd_dask.engine.runner import Runner
from bsvd_dask.kernels.sums import UNIT
from bsvd_dask.model.archive import exists
from bsvd_dask.model.model import Model
from bsvd_dask.training import scoring
from bsvd_dask.training.baseline import fit_means
from bsvd_dask.training.checkpoint import snapshot_path
from bsvd_dask.training.constraint import refit_anchors
from bsvd_dask.training.descent import Descent, first_stripe, is_deferred, take_deferred_step
from bsvd_dask.training.history import EpochReport, best_epoch, is_finished
from bsvd_dask.training.picks import fit_picks
from bsvd_dask.training.recipes import Recipe
from bsvd_dask.training.result import assemble, diverged
from bsvd_dask.training.setup import Job, Ready, set_up
from bsvd_dask.training.snapshot import Rhythm, read_snapshot, write_snapshot
from bsvd_dask.training.state import Best, State
from bsvd_dask.training.sweep import Stripes

# Mean squared errors, as multiples of that of predicting the mean.
_RUNAWAY = 25  # in any epoch
_USELESS = 2  # in the epoch that is kept; a bounded product never lets the error run far


def _learn(ready: Ready, state: State, recipe: Recipe, epoch: int) -> tuple[Stripes, float]:
    """The stripes after an epoch, and its mean squared error."""
    training, host = ready.training, ready.host
    if recipe.means:
        stripes = fit_means(host)
        return stripes, scoring.mean_square(
            host, stripes, recipe, scoring.level(host, stripes, recipe)
        )
    descent = Descent(recipe, training.layout.spread, epoch, state.last_error)
    stripes, total = training.sweep(descent, state.stripes)
    if deferred := [axis for axis in range(2) if is_deferred(recipe, axis)]:
        stripes = host.change(take_deferred_step, stripes, deferred, recipe)
    if recipe.constrained:
        stripes = refit_anchors(host, stripes, recipe)
    return stripes, total / (training.n_ratings * UNIT)


def _epoch(ready: Ready, state: State, recipe: Recipe) -> State:
    began, epoch, units = time.perf_counter(), len(state.history) + 1, ready.training.layout.spread
    stripes, error = _learn(ready, state, recipe, epoch)
    if error > _RUNAWAY * units.mean_square:
        raise diverged(recipe, epoch)
    validation_rmse, best = None, state.best
    if ready.held is not None:
        shift = scoring.level(ready.training, stripes, recipe)
        validation_rmse = (
            scoring.mean_square(ready.held, stripes, recipe, shift) ** 0.5 * units.scale
        )
    report = EpochReport(
        epoch, error**0.5 * units.scale, validation_rmse, time.perf_counter() - began
    )
    history = *state.history, report
    if ready.held is not None and best_epoch(history) == epoch:
        best = Best(ready.training.preserved(stripes), shift)
    return State(stripes, history, error, best)


class _Driver:
    """One fit. `attempt` may be called again after a loss, and goes on from the last snapshot."""

    def __init__(self, job: Job, runner: Runner, path: str | None) -> None:
        self.job, self.runner, self.path = job, runner, path
        self.reported, self.last_epoch = 0, job.recipe.n_epochs

    def _begin(self, ready: Ready) -> State:
        layout = ready.training.layout
        if self.path is not None and exists(self.path):
            return read_snapshot(self.path, layout, self.runner, ready.identity)
        return State(ready.host.start(first_stripe, self.job.recipe, layout.spread, self.job.seed))

    def _is_over(self, state: State) -> bool:
        return len(state.history) >= self.last_epoch or is_finished(state.history, self.job.recipe)

    def _report(self, state: State) -> None:
        """Tell the user of an epoch that they have not yet heard of."""
        latest = state.history[-1]
        if latest.epoch > self.reported:
            self.reported = latest.epoch
            self.runner.made_progress()
            if self.job.report(latest):
                self.last_epoch = latest.epoch

    def attempt(self) -> tuple[Model, tuple[EpochReport, ...]]:
        recipe, runner = self.job.recipe, self.runner
        ready = set_up(self.job, runner)
        layout, state = ready.training.layout, self._begin(ready)
        rhythm = Rhythm(bool(ready.identity), layout.n_stripes)
        while not self._is_over(state):
            state = _epoch(ready, state, recipe)
            self._report(state)
            if self.path is not None and not self._is_over(state) and rhythm.is_due():
                began = time.perf_counter()
                write_snapshot(self.path, state, runner, ready.identity)
                if runner.remote:
                    # Stripes from here have no ancestors, so the scheduler forgets past epochs.
                    del state
                    state = self._begin(ready)
                rhythm.taken(began)

        history, units = state.history, layout.spread
        kept = history[best_epoch(history) - 1]
        best = state.best or Best(
            state.stripes, scoring.level(ready.training, state.stripes, recipe)
        )
        if recipe.bounded:  # an epoch's own error comes before any step that follows the epoch
            error = scoring.mean_square(ready.training, best.stripes, recipe, best.shift)
            if max(error, kept.train_rmse**2) > _USELESS * units.mean_square:
                raise diverged(recipe, kept.epoch)
        picks = fit_picks(ready.host, ready.scale, self.job.seed) if recipe.ranking else None
        # The blocks go before the factors come.
        ready = ready._replace(training=replace(ready.host, blocks=[]), held=None)
        ready = ready._replace(host=ready.training)
        del state
        return assemble(ready, recipe, best, (kept.train_rmse / units.scale) ** 2, picks), history


def train(job: Job, runner: Runner) -> tuple[Model, tuple[EpochReport, ...]]:
    """Fit a model, and return it with the report of each epoch."""
    with snapshot_path(job.checkpoint_dir, needed=runner.remote) as path:
        return runner.retrying(_Driver(job, runner, path).attempt)
