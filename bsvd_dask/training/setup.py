"""From ratings to blocks that are ready for epochs, on the device that will run them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from bsvd_dask.blocks.grid import build_grid
from bsvd_dask.blocks.held_out import tile_held_out
from bsvd_dask.blocks.matrix import Blocks
from bsvd_dask.blocks.tiles import Tiling, tile_grid
from bsvd_dask.engine.runner import Runner
from bsvd_dask.kernels.devices import gpu_problem, has_gpu
from bsvd_dask.ratings.collection import Ratings
from bsvd_dask.ratings.split import NoUserToSplitError, Split
from bsvd_dask.training.baseline import fit_baseline
from bsvd_dask.training.checkpoint import fingerprint
from bsvd_dask.training.history import EpochReport
from bsvd_dask.training.recipes import Recipe
from bsvd_dask.training.sweep import Sweeper

logger = logging.getLogger("bsvd_dask")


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


class Ready(NamedTuple):
    """What the epochs work with. Each layout's spread is in the method's units."""

    training: Sweeper
    host: Sweeper  # for work on the CPU; without blocks if the method has none that needs them
    held: Sweeper | None
    scale: float  # the ratings' deviation, whatever the method's units
    baseline: Any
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


def set_up(job: Job, runner: Runner) -> Ready:
    """Block, tile and place the ratings."""
    recipe, (ratings, validation) = job.recipe, _sources(job, runner)
    if isinstance(ratings, Blocks):
        grid = ratings.grid(runner, job.n_stripes, job.seed)
    else:
        grid = build_grid(ratings, runner, job.n_stripes, job.seed)
    spread = grid.layout.spread
    layout = grid.layout = replace(grid.layout, spread=recipe.units(spread))
    crew = runner.crew(layout.n_stripes)
    tiling = Tiling.for_gpu(layout) if job.device == "cuda" else Tiling.for_cpu(layout, crew)
    host = Sweeper(runner, layout, tile_grid(grid, runner, tiling), layout.n_ratings, crew)

    baseline, held = fit_baseline(host), None
    if validation is not None:
        fallback = None if recipe.centred else baseline
        held = Sweeper(runner, layout, *tile_held_out(validation, layout, runner, fallback))
    identity = {} if job.checkpoint_dir is None else fingerprint(recipe, job.seed, host, held)
    training = host.on(job.device)
    if not (recipe.means or recipe.constrained):
        host = replace(host, blocks=[])
    return Ready(training, host, held and held.on(job.device), spread.scale, baseline, identity)
