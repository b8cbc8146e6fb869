"""A fit between two epochs: all that it needs in order to go on."""

from dataclasses import dataclass
from typing import NamedTuple

from bsvd_dask.blocks.sweep import Stripes
from bsvd_dask.factors.methods.hyperparameters import LearntRegularization
from bsvd_dask.model.epochs import EpochReport


class LearntValues(NamedTuple):
    """The parameters after some epoch, in training units."""

    stripes: Stripes
    shift: float  # see `Solver.fit_shift`
    regularization: LearntRegularization


@dataclass(frozen=True)
class State:
    """What a fit carries from one epoch to the next. The stripes are handles of its runner."""

    stripes: Stripes
    regularization: LearntRegularization
    reports: tuple[EpochReport, ...] = ()
    last_error: float = 1.0  # the last epoch's mean squared error, in training units
    best: LearntValues | None = None  # of the epoch with the lowest validation error so far
