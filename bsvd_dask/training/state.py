"""A fit between two epochs: all that it needs to go on."""

from dataclasses import dataclass
from typing import NamedTuple

from bsvd_dask.training.history import EpochReport
from bsvd_dask.training.sweep import Stripes


class Best(NamedTuple):
    """The epoch with the lowest validation error so far."""

    stripes: Stripes
    shift: float


@dataclass(frozen=True)
class State:
    """The stripes are handles of the fit's runner."""

    stripes: Stripes
    history: tuple[EpochReport, ...] = ()
    last_error: float = 1.0  # the last epoch's mean squared error, standardised
    best: Best | None = None
