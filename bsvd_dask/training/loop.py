"""The epoch loop, with early stopping and recovery from snapshots.

It runs in the user's process and asks the solver for one epoch at a time.
"""

import logging
import time
from typing import NamedTuple

from bsvd_dask.engine.gpu import DeviceRunner
from bsvd_dask.engine.runner import Runner
from bsvd_dask.factors.methods.solver import Solver
from bsvd_dask.io.location import Location
from bsvd_dask.model.epochs import EpochReport, best_epoch
from bsvd_dask.model.model import Model
from bsvd_dask.training.assemble import assemble
from bsvd_dask.training.job import Job
from bsvd_dask.training.setup import Setup, set_up
from bsvd_dask.training.snapshot import (
    SnapshotSchedule,
    find_snapshot,
    read_snapshot,
    write_snapshot,
)
from bsvd_dask.training.state import LearntValues, State

_DIVERGED_ERROR = 25  # as a multiple of the mean squared error of predicting the mean

logger = logging.getLogger("bsvd_dask")


class FitResult(NamedTuple):
    """A fitted model, and the report of each epoch."""

    model: Model
    reports: tuple[EpochReport, ...]


def _run_epoch(solver: Solver, setup: Setup, state: State) -> State:
    """Train for one epoch, score the validation ratings, and remember the best values so far."""
    began, epoch = time.perf_counter(), len(state.reports) + 1
    training = setup.training
    units = training.layout.distribution
    solver = solver.with_learnt(state.regularization)
    result = solver.run_epoch(setup.training, state.stripes, epoch, state.last_error)
    stripes, error = result.stripes, result.mean_squared_error
    regularization = result.learnt or state.regularization
    if error > _DIVERGED_ERROR * units.mean_square:
        raise solver.divergence_error(epoch)

    validation_rmse, best = None, state.best
    if setup.validation is not None:
        shift = solver.fit_shift(training, stripes)
        validation_error = solver.scorer(setup.validation).mean_squared_error(stripes, shift)
        validation_rmse = validation_error**0.5 * units.scale
    seconds = time.perf_counter() - began
    report = EpochReport(epoch, error**0.5 * units.scale, validation_rmse, seconds)
    reports = (*state.reports, report)
    if setup.validation is not None and best_epoch(reports) is report:
        best = LearntValues(training.preserved(stripes), shift, regularization)
    return State(stripes, regularization, reports, error, best)


class Fit:
    """One fit. If a cluster loses data or a GPU fails, `attempt` is called again.

    It then resumes from the snapshot, if there is one.
    """

    def __init__(self, job: Job, snapshot: Location | None = None) -> None:
        self.job, self.solver, self.snapshot = job, job.solver, snapshot
        self.last_reported = 0
        self.last_epoch = job.solver.settings.n_epochs  # the user's callback may lower it

    def _load_or_initialise(self, setup: Setup) -> State:
        layout, baseline = setup.preliminaries.layout, setup.preliminaries.baseline
        if self.snapshot is not None and (found := find_snapshot(self.snapshot, setup.fingerprint)):
            state = read_snapshot(found, layout, setup.training.runner, setup.fingerprint)
            logger.info("Resuming after epoch %d.", len(state.reports))
            return state
        stripes = self.solver.initial_stripes(setup.training, baseline, self.job.seed)
        return State(stripes, baseline.learnt)

    def _is_finished(self, state: State) -> bool:
        if len(state.reports) >= self.last_epoch:
            return True
        return self.solver.early_stopping.is_finished(state.reports, self.solver.settings)

    def _report(self, report: EpochReport, runner: Runner) -> None:
        """Call the user's callback, unless this epoch is being repeated after a worker was lost."""
        if report.epoch > self.last_reported:
            self.last_reported = report.epoch
            runner.host.made_progress()
            if self.job.on_epoch is not None and self.job.on_epoch(report):
                self.last_epoch = report.epoch

    def _run_epochs(self, setup: Setup) -> State:
        state, runner = self._load_or_initialise(setup), setup.training.runner
        schedule = SnapshotSchedule(bool(setup.fingerprint), setup.preliminaries.layout.n_stripes)
        while not self._is_finished(state):
            state = _run_epoch(self.solver, setup, state)
            self._report(state.reports[-1], runner)
            if self.snapshot is not None and not self._is_finished(state) and schedule.is_due():
                began = time.perf_counter()
                write_snapshot(self.snapshot, state, runner, setup.fingerprint)
                if runner.remote:
                    # Stripes read from the file have no dependencies, so the scheduler can forget
                    # the tasks of past epochs.
                    del state
                    state = self._load_or_initialise(setup)
                schedule.taken(began)
        return state

    def attempt(self, runner: DeviceRunner) -> FitResult:
        solver, setup = self.solver, set_up(self.job, runner)
        state = self._run_epochs(setup)
        training, preliminaries, reports = setup.training, setup.preliminaries, state.reports
        kept = best_epoch(reports)
        error = (kept.train_rmse / preliminaries.layout.distribution.scale) ** 2
        values = state.best or LearntValues(
            state.stripes, solver.fit_shift(training, state.stripes), state.regularization
        )
        solver = solver.with_learnt(values.regularization)
        solver.check_result(training, values.stripes, values.shift, kept.epoch, error)
        finish_lists = setup.finish_lists
        del setup, training, state  # free the blocks before the factors are gathered
        model = assemble(runner.for_training(), solver, preliminaries, values, kept.train_rmse)
        del values
        if finish_lists is not None:
            model = model.with_part(finish_lists())
        return FitResult(model, reports)
