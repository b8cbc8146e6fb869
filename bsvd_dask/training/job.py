"""What one fit is asked to do, and the choice of its device."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass

from bsvd_dask.blocks.matrix import Blocks
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError
from bsvd_dask.io.location import Location
from bsvd_dask.kernels.devices import gpu_problem, has_gpu
from bsvd_dask.kernels.fma import NO_FMA, has_fma
from bsvd_dask.methods.solver import Solver
from bsvd_dask.model.epochs import EpochReport
from bsvd_dask.model.list_model import ListOptions

logger = logging.getLogger("bsvd_dask")

MAX_KEPT_RATINGS = 50_000_000


@dataclass(frozen=True)
class Job:
    """The input and the settings of one fit."""

    source: Ratings | Blocks
    solver: Solver
    validation: Ratings | None = None
    seed: int = 0
    n_stripes: int | None = None  # None lets the runner choose
    list_options: ListOptions = ListOptions()  # noqa: RUF009
    device: str = "cpu"  # or "cuda"
    checkpoint_dir: Location | None = None
    keep_ratings: bool | str = False
    on_epoch: Callable[[EpochReport], bool] | None = None  # called once each; True stops the fit
    resumes_version_1: bool = False  # whether it finishes a checkpoint of that format version

    @property
    def ratings(self) -> Ratings:
        """The training ratings, whether or not they were given in blocks."""
        return self.source.ratings if isinstance(self.source, Blocks) else self.source


def keeps_ratings(wanted: bool | str, ratings: Ratings, n_ratings: int, runner: Runner) -> bool:
    """Resolve the parameter `keep_ratings`."""
    if wanted != "auto":
        return bool(wanted)
    only_on_workers = runner.for_job(ratings).remote
    return n_ratings <= MAX_KEPT_RATINGS and not only_on_workers


def choose_device(wanted: str, runner: Runner) -> str:
    """Resolve the parameter `device` to "cpu" or "cuda". With GPUs, `runner` then uses
    only them.
    """
    chosen = "cuda" if wanted != "cpu" and runner.keep_to_gpus(has_gpu) else "cpu"
    if wanted == "cuda" and chosen == "cpu":
        where = "on any worker" if runner.remote else "here"
        problems = "; ".join(dict.fromkeys(map(str, runner.everywhere(gpu_problem))))
        message = f'device="cuda" finds no GPU {where}: {problems}. Or pass device="cpu".'
        raise InputError(message, "device")
    if chosen == "cpu" and not all(runner.everywhere(has_fma)):
        whose = "A worker's CPU" if runner.remote else "This CPU"
        warnings.warn(f"{whose} {NO_FMA}", RuntimeWarning, stacklevel=3)
    logger.info("Training on %s.", chosen)
    return chosen
