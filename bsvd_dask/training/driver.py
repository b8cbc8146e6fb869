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
from bsvd_dask.training.checkpoint import exists, fingerprint, snapshot_path
from bsvd_dask.training.descent import Descent, first_stripe
from bsvd_dask.training.history import EpochReport, best_epoch, is_finished
from bsvd_dask.training.recipes import Recipe
from bsvd_dask.training.result import assemble, diverged
from bsvd_dask.training.snapshot import Rhythm, read_snapshot, write_snapshot
from bsvd_dask.training.state import Best, State
from bsvd_dask.training.sweep import Stripes, Sweeper

_RUNAWAY = 25  # times the error of predicting the mean


@dataclass(frozen=True)
class Job:
    """What to train on, and how."""

    ratings: Ratings | Blocks
    validation: Ratings | None
    recipe: Recipe
    seed: int
    n_stripes: int | None
    checkpoint_dir: Any
    report: Callable[[EpochReport], Any]  # called once for each epoch; true stops the fit


class _Driver:
    """One fit. `attempt` may be called again after a loss, and goes on from the last snapshot."""

    def __init__(self, job: Job, runner: Runner, path: str | None) -> None:
        self.job, self.runner, self.path = job, runner, path
        self.identity: dict[str, Any] = {}  # only a checkpoint needs one
        self.baseline: tuple[np.ndarray, np.ndarray] | None = None
        self.reported, self.last_epoch = 0, job.recipe.n_epochs

    def _set_up(self) -> tuple[Sweeper, Sweeper | None]:
        job, runner = self.job, self.runner
        if isinstance(job.ratings, Blocks):
            grid = job.ratings.grid(runner, job.n_stripes, job.seed)
        else:
            grid = build_grid(job.ratings, runner, job.n_stripes, job.seed)
        layout = grid.layout
        crew = runner.crew(layout.n_stripes)
        tiles = tile_grid(grid, runner, Tiling.choose(layout, crew))
        held = None
        if job.validation is not None:
            held = Sweeper(runner, layout, *tile_held_out(job.validation, layout, runner))
        return Sweeper(runner, layout, tiles, layout.n_ratings, crew), held

    def _begin(self, training: Sweeper, held: Sweeper | None) -> State:
        job = self.job
        if job.checkpoint_dir is not None and not self.identity:
            self.identity = fingerprint(job.recipe, job.seed, training, held)
        if self.path is not None and exists(self.path):
            return read_snapshot(self.path, training.layout, self.runner, self.identity)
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
            best = Best(stripes if self.runner.remote else _copies(stripes), shift)
        return State(stripes, history, error, best)

    def _is_over(self, state: State) -> bool:
        return len(state.history) >= self.last_epoch or is_finished(state.history, self.job.recipe)

    def attempt(self) -> tuple[Model, tuple[EpochReport, ...]]:
        job, runner = self.job, self.runner
        training, held = self._set_up()
        layout, state = training.layout, self._begin(training, held)
        self.baseline = self.baseline or fit_baseline(training)
        rhythm = Rhythm(job.checkpoint_dir is not None, layout.n_stripes)
        while not self._is_over(state):
            state = self._epoch(state, training, held)
            self._report(state)
            if self.path is not None and not self._is_over(state) and rhythm.is_due():
                began = time.perf_counter()
                write_snapshot(self.path, state, runner, self.identity)
                if runner.remote:
                    # Stripes from here have no ancestors, so the scheduler forgets past epochs.
                    del state
                    state = read_snapshot(self.path, layout, runner, self.identity)
                rhythm.taken(began)
        best = state.best or Best(state.stripes, scoring.level(training, state.stripes))
        history = state.history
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


def _copies(stripes: Stripes) -> Stripes:
    return list(map(copy_stripe, stripes[0])), list(map(copy_stripe, stripes[1]))


def train(job: Job, runner: Runner) -> tuple[Model, tuple[EpochReport, ...]]:
    """Fit a model, and return it with the report of each epoch."""
    with snapshot_path(job.checkpoint_dir, needed=runner.remote) as path:
        return runner.retrying(_Driver(job, runner, path).attempt)
