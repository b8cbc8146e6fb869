"""The estimator's parameters and its fitted state."""

import copy
import threading
import warnings
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, asdict, dataclass, field, fields
from datetime import timedelta
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from bsvd_dask import checks
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.resources import Resources
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError
from bsvd_dask.io.location import Location, PathLike
from bsvd_dask.methods.registry import AUTO, IMPLICIT, SOLVERS
from bsvd_dask.model.epochs import EpochReport, best_epoch
from bsvd_dask.model.model import Model
from bsvd_dask.recommender.arguments import RatingsLike, ratings_of

if TYPE_CHECKING:
    from distributed import Client

_SIDES = ("user", "item")
# These parameters say where and how a fit runs. They do not change what it learns.
_EXECUTION = ("client", "n_jobs", "device", "checkpoint_dir", "n_blocks", "keep_ratings", "verbose")


@dataclass(eq=False, repr=False)
class RecommenderState:
    """The parameters, which `BlockSVD` describes, and the fitted model.

    A `Model` is immutable. A method that learns builds a new one and swaps it in with one
    assignment. So a failure leaves the old model, and other threads can read in the meantime.
    """

    n_factors: int | None = None
    _: KW_ONLY
    method: str = "auto"
    n_epochs: int | None = None
    learning_rate: float | dict[str, float] | None = None
    regularization: float | dict[str, float] | None = None
    momentum: float | None = None
    tol: float | None = None
    ranking: bool | None = None
    n_neighbors: int | None = None
    half_life: float | timedelta | str | None = "auto"
    n_blocks: int | str = "auto"
    n_jobs: int | None = None
    device: str = "auto"
    client: "Client | None" = None
    checkpoint_dir: PathLike | None = None
    keep_ratings: bool | str = "auto"
    random_state: int = 0
    verbose: bool | str = "auto"

    if TYPE_CHECKING:  # scikit-learn requires that these do not exist before a fit
        _model: Model = field(init=False)
        _epochs: tuple[EpochReport, ...] = field(init=False)
        _fit_parameters: dict[str, object] = field(init=False)  # as they were at the last fit
        _is_fresh_fit: bool = field(init=False)  # neither loaded nor changed since `fit`
        _checkpoint: Location | None = field(init=False)  # the folder that the last fit used
        method_: str = field(init=False)
        keeps_ratings_: bool = field(init=False)
        user_ids_: np.ndarray = field(init=False)
        item_ids_: np.ndarray = field(init=False)
        history_: pd.DataFrame = field(init=False)
        input_report_: dict[str, object] = field(init=False)

    def _parameters(self) -> dict[str, object]:
        return {each.name: getattr(self, each.name) for each in fields(RecommenderState)}

    def _learning_parameters(self) -> dict[str, object]:
        """Return a copy of the parameters that decide what a fit learns."""
        return {k: copy.deepcopy(v) for k, v in self._parameters().items() if k not in _EXECUTION}

    def _resources(self) -> Resources:
        return Resources(self.client, self.n_jobs)

    def _runner(self) -> Runner:
        return self._resources().open()

    def _fitted(self) -> Model:
        """Return the fitted model, or raise scikit-learn's `NotFittedError`."""
        if not hasattr(self, "_model"):
            from sklearn.exceptions import NotFittedError

            raise NotFittedError("This BlockSVD is not fitted. Call fit, or load a saved model.")
        return self._model

    def _write_lock(self) -> AbstractContextManager[object]:
        """Return the lock that is held from reading the model to replacing it.

        Without it, two threads that add ratings at once would lose each other's.
        """
        return vars(self).setdefault("_lock", threading.Lock())

    def _set_model(self, model: Model, epochs: tuple[EpochReport, ...] | None = None) -> Self:
        """Swap in `model` and its public attributes. Without `epochs`, the old history stays."""
        if epochs is None:
            warn_if_ids_became_text(self._fitted(), model)
        state: dict[str, object] = {"_model": model, "global_mean_": model.offset}
        state["_is_fresh_fit"] = False
        state["method_"] = model.method
        state["keeps_ratings_"] = model.users.rated is not None
        for name, side in zip(_SIDES, model.sides, strict=True):
            state[f"{name}_ids_"] = side.labels
            state[f"{name}_factors_"] = side.factors
            state[f"{name}_bias_"] = side.bias
        if epochs is not None:
            state["_epochs"] = epochs
            columns = [each.name for each in fields(EpochReport)]
            history = pd.DataFrame(map(asdict, epochs), columns=columns)
            state["history_"] = history.astype({"validation_rmse": float})
            state["best_epoch_"] = best_epoch(epochs).epoch if epochs else 0
        vars(self).update(state)
        return self


def warn_if_ids_became_text(old: Model, new: Model) -> None:
    """Warn if a new id has turned a side's integer ids into text."""
    for name, before, after in zip(_SIDES, old.sides, new.sides, strict=True):
        if before.ids.numeric and not after.ids.numeric:
            warnings.warn(f"A new {name} id is text, so all {name} ids now are.", stacklevel=4)


def training_data(model: RecommenderState, source: RatingsLike, y: object = None) -> Ratings:
    """Return `source` as the ratings or the events that the method of `model` learns from."""
    checks.choice("method", model.method, (AUTO, *SOLVERS, IMPLICIT))
    ratings = ratings_of(source, y)
    if model.method == IMPLICIT:
        return ratings.as_events()
    if ratings.events and model.method != AUTO:
        raise InputError(
            f"{ratings.origin.name} has no ratings, which the method {model.method!r} needs. Name "
            "their column with rating= or, if its rows are events, leave method= out.",
            "rating",
            "method",
        )
    return ratings


def load_for_reuse(model: RecommenderState, source: RatingsLike) -> Ratings:
    """Return ratings that many fits of `model` can use. Only a lazy source is read for each."""
    return training_data(model, source).for_reuse(model._resources())
