"""What each epoch achieved, and when that is enough."""

from collections.abc import Sequence
from dataclasses import dataclass

from bsvd_dask.training.recipes import Recipe


@dataclass(frozen=True, slots=True)
class EpochReport:
    """The outcome of one pass over all ratings, as `callback` gets it."""

    epoch: int  # counted from 1
    train_rmse: float  # of each rating just before its own update
    validation_rmse: float | None  # None without `validation`
    seconds: float

    @property
    def rmse(self) -> float:
        """The error that training goes by."""
        return self.train_rmse if self.validation_rmse is None else self.validation_rmse


def best_epoch(history: Sequence[EpochReport]) -> int:
    """The epoch to keep: the first with the lowest validation error, or else the last."""
    if history[-1].validation_rmse is None:
        return history[-1].epoch
    return min(history, key=lambda report: report.rmse).epoch


def is_finished(history: Sequence[EpochReport], recipe: Recipe) -> bool:
    """Whether training should stop after the last of `history`."""
    if len(history) >= recipe.n_epochs:
        return True
    if len(history) < 2:
        return False
    tol = recipe.delta if recipe.tol is None and history[-1].validation_rmse is None else recipe.tol
    if tol is not None:
        return history[-2].rmse - history[-1].rmse < tol
    best = history[best_epoch(history) - 1]
    stale = len(history) - best.epoch >= (recipe.patience or max(recipe.n_epochs // 4, 5))
    return stale and history[-1].rmse >= best.rmse * (1 + recipe.rise)
