"""The record of a fit's epochs, which is saved with its model."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class EpochReport:
    """The outcome of one pass over all ratings, as `callback` gets it."""

    epoch: int  # counted from 1
    train_rmse: float  # of each rating just before its own update
    validation_rmse: float | None  # None without `validation`
    seconds: float

    @property
    def rmse(self) -> float:
        """The validation error if there is one, else the training error."""
        return self.train_rmse if self.validation_rmse is None else self.validation_rmse


def best_epoch(reports: Sequence[EpochReport]) -> EpochReport:
    """Return the epoch to keep: the first with the lowest validation error, or else the last."""
    if reports[-1].validation_rmse is None:
        return reports[-1]
    return min(reports, key=lambda report: report.rmse)
