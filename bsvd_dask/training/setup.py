"""From ratings to blocks that are ready for epochs, on the device that will run them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bsvd_dask.blocks.grid import Grid, build_grid
from bsvd_dask.blocks.held_out import tile_held_out
from bsvd_dask.blocks.matrix import Blocks
from bsvd_dask.blocks.tiles import Tiling, tile_grid
from bsvd_dask.engine.graph import Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.kernels.devices import gpu_problem, has_gpu
from bsvd_dask.model.lists import Lists
from bsvd_dask.model.model import Units
from bsvd_dask.model.timeline import Timeline
from bsvd_dask.ratings.collection import Ratings
from bsvd_dask.ratings.split import NoUserToSplitError, Split
from bsvd_dask.training.baseline import fit_baseline
from bsvd_dask.training.by_user import gather_lists, list_by_user, time_terms_of_blocks, time_unit
from bsvd_dask.training.checkpoint import fingerprint
from bsvd_dask.training.history import EpochReport
from bsvd_dask.training.recipes import Recipe
from bsvd_dask.training.sweep import Sweeper
from bsvd_dask.training.timeline import fit_timeline

logger = logging.getLogger("bsvd_dask")

MOST_KEPT = 50_000_000


@dataclass(frozen=True)
class Job:
    """What to train on, and how."""

    ratings: Ratings | Blocks
    validation: Ratings | None
    recipe: Recipe
    seed: int
    n_stripes: int | None
    device: str  # "cpu" or "cuda"
    checkpoint_dir: Any
    report: Callable[[EpochReport], Any]  # called once for each epoch; true stops the fit
    keep_ratings: bool | str = False


class Ready(NamedTuple):
    """What the epochs work with. Each layout's spread is in the method's units."""

    training: Sweeper
    host: Sweeper  # for work on the CPU; without blocks if the method has none that needs them
    held: Sweeper | None
    scale: float  # the ratings' deviation, whatever the method's units
    baseline: list[np.ndarray]
    rated: Lists | None  # the ratings to keep
    timeline: Timeline | None
    identity: dict[str, Any]  # only a checkpoint needs one


def choose_device(wanted: str, runner: Runner) -> str:
    """Take GPUs if that is allowed and there are any. The runner then keeps to them."""
    chosen = "cuda" if wanted != "cpu" and runner.keep_to_gpus(has_gpu) else "cpu"
    if wanted == "cuda" != chosen:
        where = "on any worker" if runner.remote else "here"
        problems = "; ".join(dict.fromkeys(map(str, runner.everywhere(gpu_problem))))
        raise ValueError(f'device="cuda" finds no GPU {where}: {problems}. Or pass device="cpu".')
    logger.info("Training on %s.", chosen)
    return chosen


def _sources(job: Job, runner: Runner) -> tuple[Ratings | Blocks, Ratings | None]:
    """What to train on and what to validate on."""
    if job.validation is not None or not job.recipe.holds_out:
        return job.ratings, job.validation
    whole = job.ratings.ratings if isinstance(job.ratings, Blocks) else job.ratings
    try:
        return whole.split_on(runner, Split(0.2, "random", 1, job.seed))
    except NoUserToSplitError:
        return job.ratings, None


def _keeps(job: Job, runner: Runner, n_ratings: int) -> bool:
    if job.keep_ratings != "auto":
        return bool(job.keep_ratings)
    ratings = job.ratings.ratings if isinstance(job.ratings, Blocks) else job.ratings
    return n_ratings <= MOST_KEPT and not (runner.remote and ratings.suits(runner))


def _by_user(job: Job, grid: Grid, runner: Runner) -> tuple[Lists | None, Timeline | None]:
    """What is made from each user's list of ratings: those to keep, and the time terms."""
    layout, timed, timeline = grid.layout, job.recipe.timed, None
    keeps = _keeps(job, runner, layout.n_ratings)
    if not (keeps or timed):
        return None, None
    unit = time_unit(grid, runner) if timed else 1
    parts, rows = list_by_user(grid, runner, unit), layout.sides[0].cut(layout.sides[0].codes)
    if timed:
        units = Units.of(layout.spread.mean, layout.spread.scale, layout.spread.fences)
        timeline = fit_timeline(runner, parts, rows, layout.shape, unit, units)
    return gather_lists(runner, parts, rows) if keeps else None, timeline


def _held_lists(held: Ratings, grid: Grid, runner: Runner) -> Lists:
    """The ratings that a method held out by itself. Their users have seen them all the same."""
    ids, piece = held.collect(runner)
    users, items = (
        side.ids.locate(own.values)[codes]
        for side, own, codes in zip(grid.layout.sides, ids, piece, strict=False)
    )
    known = items >= 0
    piece = users[known].astype(np.uint32), items[known].astype(np.uint32), piece[2][known]
    return Lists.group(grid.layout.shape, piece)


def set_up(job: Job, runner: Runner) -> Ready:
    """Block, tile and place the ratings."""
    recipe, (ratings, validation) = job.recipe, _sources(job, runner)
    if isinstance(ratings, Blocks):
        grid = ratings.grid(runner, job.n_stripes, job.seed, times=recipe.timed)
    else:
        grid = build_grid(ratings, runner, job.n_stripes, job.seed, times=recipe.timed)
    rated, timeline = _by_user(job, grid, runner)
    if rated is not None and validation is not None and job.validation is None:
        rated = rated.merged(_held_lists(validation, grid, runner))
    spread = grid.layout.spread
    layout = grid.layout = replace(grid.layout, spread=recipe.units(spread))
    crew = runner.crew(layout.n_stripes)
    tiling = Tiling.for_gpu(layout) if job.device == "cuda" else Tiling.for_cpu(layout, crew)

    def tiled(grid: Grid, less: list[Handle] | None = None) -> Sweeper:
        return Sweeper(
            runner, layout, tile_grid(grid, runner, tiling, less), layout.n_ratings, crew
        )

    time_terms = held = None
    if timeline is None:
        baseline = fit_baseline(host := tiled(grid))
    else:  # the baseline knows nothing of time, and the epochs learn what time leaves
        baseline = fit_baseline(tiled(replace(grid, blocks=list(grid.blocks))))
        (time_terms,) = runner.send([timeline])
        host = tiled(grid, time_terms_of_blocks(grid, runner, time_terms))
    if validation is not None:
        fallback = None if recipe.centred else baseline
        blocks, count = tile_held_out(validation, layout, runner, fallback, time_terms)
        held = Sweeper(runner, layout, blocks, count)
    identity = {} if job.checkpoint_dir is None else fingerprint(recipe, job.seed, host, held)
    training, held = host.on(job.device), held and held.on(job.device)
    if not (recipe.means or recipe.constrained or recipe.ranking):
        host = replace(host, blocks=[])
    return Ready(training, host, held, spread.scale, baseline, rated, timeline, identity)
