"""The loop over epochs, which runs in the user's process and submits one sweep at a time."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bsvd_dask.blocks.grid import build_grid
from bsvd_dask.blocks.matrix import Blocks
from bsvd_dask.blocks.tiles import Tiling, tile_grid, tile_held_out
from bsvd_dask.engine.runner import Runner
from bsvd_dask.kernels.rows import copy_stripe
from bsvd_dask.kernels.sums import UNIT
from bsvd_dask.model.model import Model
from bsvd_dask.ratings.collection import Ratings
from bsvd_dask.training import scoring
from bsvd_dask.training.baseline import fit_baseline
from bsvd_dask.training.checkpoint import Checkpoint, fingerprint
from bsvd_dask.training.descent import Descent, first_stripe
from bsvd_dask.training.history import EpochReport, best_epoch, is_finished
from bsvd_dask.training.recipes import Recipe
from bsvd_dask.training.result import assemble, diverged
from bsvd_dask.training.state import Best, State
from bsvd_dask.training.sweep import Sweeper

_RUNAWAY = 25  # times the error of predicting the mean


@dataclass(frozen=True)
class Job:
    """What to train on, and how."""

    ratings: Ratings | Blocks
    validation: Ratings | None
    recipe: Recipe
    seed: int
    n_stripes: int | None
    checkpoint: Checkpoint | None
    report: Callable[[EpochReport], Any]  # called once for each epoch; true stops the fit


class _Rhythm:
    """When a snapshot is worth its cost."""

    def __init__(self, on_disk: bool, n_stripes: int) -> None:
        self._on_disk = on_disk
        # The scheduler remembers every task since the last snapshot.
        self._most_epochs = 5 if on_disk else min(max(1024 // n_stripes**2, 1), 25)
        self._epochs, self._cost, self._since = 0, 0.0, time.perf_counter()

    def is_due(self) -> bool:
        self._epochs += 1
        at_risk = time.perf_counter() - self._since
        if self._on_disk:
            worth_it = self._cost < 0.05 or at_risk > 10 * self._cost
        else:
            worth_it = at_risk > max(20 * self._cost, 10)
        return worth_it or self._epochs >= self._most_epochs

    def taken(self, began: float) -> None:
        self._epochs, self._since = 0, time.perf_counter()
        self._cost = self._since - began


class _Driver:
    """One fit. `attempt` may be called again after a loss, and goes on from the last snapshot."""

    def __init__(self, job: Job, runner: Runner) -> None:
        self.job, self.runner, self.n_stripes = job, runner, job.n_stripes
        self.snapshot: State | None = None
        self.baseline: tuple[np.ndarray, np.ndarray] | None = None
        self.reported, self.last_epoch = 0, job.recipe.n_epochs

    def _set_up(self) -> tuple[Sweeper, Sweeper | None]:
        job, runner = self.job, self.runner
        if isinstance(job.ratings, Blocks):
            grid = job.ratings.grid(runner, self.n_stripes, job.seed)
        else:
            grid = build_grid(job.ratings, runner, self.n_stripes, job.seed)
        layout = grid.layout
        self.n_stripes = layout.n_stripes  # a snapshot fits only the grid that it was taken on
        crew = runner.crew(layout.n_stripes)
        tiles = tile_grid(grid, runner, Tiling.choose(layout, crew))
        held = None
        if job.validation is not None:
            held = Sweeper(runner, layout, *tile_held_out(job.validation, layout, runner))
        return Sweeper(runner, layout, tiles, layout.n_ratings, crew), held

    def _begin(self, training: Sweeper, held: Sweeper | None) -> State:
        job = self.job
        if job.checkpoint is not None and not job.checkpoint.identity:
            job.checkpoint.identity = fingerprint(job.recipe, job.seed, training, held)
            self.snapshot = job.checkpoint.read(training.layout)
        if self.snapshot is not None:
            return self.snapshot.moved(self.runner.send)
        return State(training.start(first_stripe, job.recipe, job.seed))

    def _epoch(self, state: State, training: Sweeper, held: Sweeper | None) -> State:
        began, epoch, spread = time.perf_counter(), len(state.history) + 1, training.layout.spread
        descent = Descent(self.job.recipe, epoch, state.last_error)
        stripes, total = training.sweep(descent, state.stripes)
        error = total / (training.n_ratings * UNIT)
        if error > _RUNAWAY * spread.mean_square:
            raise diverged(self.job.recipe, epoch)
        validation_rmse, best = None, state.best
        if held is not None:
            shift = scoring.level(training, stripes)
            validation_rmse = scoring.rmse(held, stripes, shift)
        seconds = time.perf_counter() - began
        history = (
            *state.history,
            EpochReport(epoch, error**0.5 * spread.scale, validation_rmse, seconds),
        )
        if held is not None and best_epoch(history) == epoch:
            # On a cluster no task changes its input, so there the handles are enough.
            kept = stripes if self.runner.remote else State(stripes).moved(_copies).stripes
            best = Best(kept, shift)
        return State(stripes, history, error, best)

    def _take_snapshot(self, state: State) -> State:
        self.snapshot = state.moved(self.runner.gather)
        if self.job.checkpoint is not None:
            self.job.checkpoint.write(self.snapshot)
        # Stripes that come from here have no ancestors, so the scheduler forgets past epochs.
        return self.snapshot.moved(self.runner.send)

    def _is_over(self, state: State) -> bool:
        return len(state.history) >= self.last_epoch or is_finished(state.history, self.job.recipe)

    def attempt(self) -> tuple[Model, tuple[EpochReport, ...]]:
        job, runner = self.job, self.runner
        training, held = self._set_up()
        state = self._begin(training, held)
        self.baseline = self.baseline or fit_baseline(training)
        rhythm = _Rhythm(job.checkpoint is not None, training.layout.n_stripes)
        while not self._is_over(state):
            state = self._epoch(state, training, held)
            self._report(state)
            if (runner.remote or job.checkpoint) and not self._is_over(state) and rhythm.is_due():
                began = time.perf_counter()
                state = self._take_snapshot(state)
                rhythm.taken(began)
        best = state.best or Best(state.stripes, scoring.level(training, state.stripes))
        layout, history = training.layout, state.history
        del training, held, state
        return assemble(runner, layout, job.recipe, best, self.baseline), history

    def _report(self, state: State) -> None:
        """Tell the user of an epoch that they have not yet heard of."""
        latest = state.history[-1]
        if latest.epoch > self.reported:
            self.reported = latest.epoch
            self.runner.made_progress()
            if self.job.report(latest):
                self.last_epoch = latest.epoch


def _copies(stripes: list[np.ndarray]) -> list[np.ndarray]:
    return [copy_stripe(stripe) for stripe in stripes]


def train(job: Job, runner: Runner) -> tuple[Model, tuple[EpochReport, ...]]:
    """Fit a model, and return it with the report of each epoch."""
    result = runner.retrying(_Driver(job, runner).attempt)
    if job.checkpoint is not None:
        job.checkpoint.clear()
    return result
