"""What one fit is asked to do."""

from collections.abc import Callable
from dataclasses import dataclass, field

from bsvd_dask.blocks.matrix import Blocks
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.runner import Runner
from bsvd_dask.factors.methods.solver import Solver
from bsvd_dask.io.location import Location
from bsvd_dask.item_item.settings import ListFitOptions
from bsvd_dask.model.epochs import EpochReport
from bsvd_dask.training.device_choice import DeviceChoice

MAX_KEPT_RATINGS = 50_000_000


@dataclass(frozen=True)
class Job:
    """The input and the settings of one fit."""

    source: Ratings | Blocks
    solver: Solver
    validation: Ratings | None = None
    seed: int = 0
    n_stripes: int | None = None  # None lets the runner choose
    list_options: ListFitOptions = ListFitOptions()  # noqa: RUF009
    device: DeviceChoice = field(default_factory=DeviceChoice)
    checkpoint_dir: Location | None = None
    keep_ratings: bool | str = False
    on_epoch: Callable[[EpochReport], bool] | None = None  # once per epoch; True stops the fit
    may_hold_out: bool = True  # False if it resumes a fit that trained on all of the ratings

    @property
    def ratings(self) -> Ratings:
        """The training ratings, whether or not they were given in blocks."""
        return self.source.ratings if isinstance(self.source, Blocks) else self.source


def keeps_ratings(wanted: bool | str, ratings: Ratings, n_ratings: int, runner: Runner) -> bool:
    """Return whether the model keeps its ratings. `wanted` is the parameter `keep_ratings`.

    "auto" keeps them unless they are too many, or only a cluster's workers read them.
    """
    if wanted != "auto":
        return bool(wanted)
    only_on_workers = runner.for_job(ratings).remote
    return n_ratings <= MAX_KEPT_RATINGS and not only_on_workers
