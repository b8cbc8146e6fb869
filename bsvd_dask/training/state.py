"""A fit between two epochs: all that it needs to go on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from bsvd_dask.training.history import EpochReport
from bsvd_dask.training.sweep import Stripes


class Best(NamedTuple):
    """The epoch with the lowest validation error so far."""

    stripes: Stripes
    shift: float


@dataclass(frozen=True)
class State:
    """With stripes that a runner holds or, as a *snapshot*, that this process holds."""

    stripes: Stripes
    history: tuple[EpochReport, ...] = ()
    last_error: float = 1.0  # the last epoch's mean squared error, standardised
    best: Best | None = None

    def moved(self, move: Callable[[list[Any]], list[Any]]) -> "State":
        """The same state after `move`, which is a runner's `send` or `gather`."""

        def both(stripes: Stripes) -> Stripes:
            return move(stripes[0]), move(stripes[1])

        stripes, best = both(self.stripes), self.best
        if best is not None:
            best = Best(stripes if best.stripes is self.stripes else both(best.stripes), best.shift)
        return replace(self, stripes=stripes, best=best)
