"""`BlockSVD`: checks its parameters, delegates, and holds the fitted model."""

import copy
import json
import os
from collections.abc import Callable
from dataclasses import asdict, fields
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import NotFittedError

from bsvd_dask import checks
from bsvd_dask.blocks.grid import check_stripes
from bsvd_dask.blocks.matrix import Blocks
from bsvd_dask.engine.place import open_runner
from bsvd_dask.engine.runner import Runner
from bsvd_dask.model.model import Model
from bsvd_dask.model.storage import load_model, save_model
from bsvd_dask.ratings.collection import Ratings, as_ratings
from bsvd_dask.serving.evaluate import evaluate
from bsvd_dask.serving.predict import predict
from bsvd_dask.training.driver import train
from bsvd_dask.training.history import EpochReport, best_epoch
from bsvd_dask.training.progress import Progress
from bsvd_dask.training.recipes import make_recipe
from bsvd_dask.training.setup import Job, choose_device

# These say where a fit runs, not what it learns, and would be wrong on another machine.
_NOT_SAVED = ("client", "n_jobs", "device", "checkpoint_dir")


class BlockSVD(RegressorMixin, BaseEstimator):
    """A recommender that predicts `mean + b_user + b_item + p_user . q_item`.

    The same ratings and seed give the same bits, whatever the row order, the number of blocks
    or threads, or the cluster. A parameter that is None takes the method's own setting.

    Parameters
    ----------
    n_factors
        The length of p and q, up to 1,024. 0 fits biases alone.
    method
        "biased": SGD with settings that need no tuning. Or a method of the papers, with their
        settings: "pmf", "bsvd", "avgb", "svdnr", "svd", "svduser", "svdbatch" or "csvd".
    n_epochs
        The most passes over the ratings.
    learning_rate, regularization
        A number, or a mapping over "user_factors", "item_factors", "user_bias" and "item_bias".
        The rate is the first epoch's. For "biased", neither depends on the rating scale.
    momentum
        For "svdbatch": from 0 to below 1.
    tol
        Stop once an epoch improves the RMSE (of `validation` if given, else of training) by less.
    ranking
        None or False. Vectors for blended recommendations are not fitted by this version.
    n_blocks
        Stripes per side, rounded up to a power of two, or "auto".
    n_jobs
        Threads when there is no client. None or -1 is every core that the process may use.
    device
        "cpu", "cuda", or "auto" for GPUs if the workers, or this process, have them.
    client
        This `distributed.Client`, else the active one, else local threads. It is never closed,
        copied or saved.
    checkpoint_dir
        A folder in which to save as training goes. The same fit, started again, resumes there.
    keep_ratings
        "auto" or False. This version never keeps training ratings in the model.
    random_state
        Seeds the starting values and the order of updates.
    verbose
        Show a progress bar. "auto" does so on a terminal or in a notebook.

    Attributes
    ----------
    user_ids_, item_ids_
        The ids, sorted: as integers if all are plain integers, else by their UTF-8 bytes.
    user_factors_, item_factors_, user_bias_, item_bias_, global_mean_
        The model, in rating units, with a row for each id.
    history_
        A DataFrame of epoch, train_rmse, validation_rmse and seconds.
    best_epoch_
        The epoch that the model is from.
    device_
        What `fit` ran on: "cpu" or "cuda". A loaded model has none.
    """

    def __init__(
        self,
        n_factors: int | None = None,
        *,
        method: str = "biased",
        n_epochs: int | None = None,
        learning_rate: float | dict[str, float] | None = None,
        regularization: float | dict[str, float] | None = None,
        momentum: float | None = None,
        tol: float | None = None,
        ranking: bool | None = None,
        n_blocks: int | str = "auto",
        n_jobs: int | None = None,
        device: str = "auto",
        client: Any = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        keep_ratings: bool | str = "auto",
        random_state: int = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.n_factors = n_factors
        self.method = method
        self.n_epochs = n_epochs
        self.learning_rate = learning_rate
        self.regularization = regularization
        self.momentum = momentum
        self.tol = tol
        self.ranking = ranking
        self.n_blocks = n_blocks
        self.n_jobs = n_jobs
        self.device = device
        self.client = client
        self.checkpoint_dir = checkpoint_dir
        self.keep_ratings = keep_ratings
        self.random_state = random_state
        self.verbose = verbose

    def _runner(self) -> Runner:
        return open_runner(self.client, self.n_jobs)

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        validation: Any = None,
        callback: Callable[[EpochReport], Any] | None = None,
    ) -> Self:
        """Learn from ratings. A fit that fails leaves the estimator as it was.

        Parameters
        ----------
        X
            Anything that `read_ratings` takes, its result, or that of `to_blocks`. With `y`, two
            columns of ids.
        validation
            Ratings to score after each epoch, or a tuple of pairs and ratings. The best epoch is
            kept. Without `tol`, "biased" stops once that lies a quarter of `n_epochs` back, and at
            least five.
        callback
            Called with an `EpochReport` after each epoch. Returning True stops the fit.
        """
        recipe = make_recipe(self.get_params(deep=False))
        seed, n_stripes = checks.seed(self.random_state), check_stripes(self.n_blocks)
        checks.choice("ranking", self.ranking, (None, False))
        checks.choice("keep_ratings", self.keep_ratings, ("auto", False))
        checks.choice("device", self.device, ("auto", "cpu", "cuda"))
        checks.choice("verbose", self.verbose, ("auto", True, False))
        if callback is not None and not callable(callback):
            raise ValueError(f"callback must be a function of one argument, not {callback!r}.")
        ratings = X if isinstance(X, Blocks) and y is None else _ratings(X, y)
        paired = (
            isinstance(validation, tuple | list)
            and len(validation) == 2
            and np.ndim(validation[0]) == 2
        )
        held = None if validation is None else _ratings(*(validation if paired else [validation]))

        with self._runner() as runner:
            device = choose_device(self.device, runner)
            with Progress(self.verbose, recipe.n_epochs, device) as progress:

                def report(epoch: EpochReport) -> bool:
                    progress.show(epoch)
                    answer = callback(epoch) if callback is not None else None
                    return isinstance(answer, bool | np.bool_) and bool(answer)

                job = Job(
                    ratings, held, recipe, seed, n_stripes, device, self.checkpoint_dir, report
                )
                model, history = train(job, runner)
        self.device_ = device
        return self._hold(model, history)

    def _hold(self, model: Model, history: tuple[EpochReport, ...]) -> Self:
        self._model, self._history = model, history
        self.user_ids_, self.item_ids_ = model.users.labels, model.items.labels
        self.user_factors_, self.item_factors_ = model.users.factors, model.items.factors
        self.user_bias_, self.item_bias_ = model.users.bias, model.items.bias
        self.global_mean_ = model.offset
        frame = pd.DataFrame(map(asdict, history), columns=[f.name for f in fields(EpochReport)])
        self.history_ = frame.astype({"validation_rmse": float})
        self.best_epoch_ = best_epoch(history)
        return self

    def _fitted(self) -> Model:
        if not hasattr(self, "_model"):
            raise NotFittedError("This BlockSVD is not fitted. Call fit, or load a saved model.")
        return self._model

    def predict(self, X: Any, *, unknown: str = "baseline") -> Any:
        """Predict a rating for each pair in `X`, in order and clipped to the rating range.

        A pair with an id that the model has not seen gets the mean plus the known side's bias.
        `unknown="nan"` gives it NaN instead, and "raise" an error. For a Dask DataFrame, the
        result is a lazy Series.
        """
        with self._runner() as runner:
            return predict(
                X.ratings if isinstance(X, Blocks) else X, self._fitted(), unknown, runner
            )

    def evaluate(self, X: Any) -> dict[str, Any]:
        """The errors on the ratings `X`.

        Returns `rmse`, `mae`, the `baseline_rmse` of biases alone, `n_ratings`, and how many
        distinct `unknown_users` and `unknown_items` the model has not seen. Their ratings count.
        """
        with self._runner() as runner:
            return evaluate(_ratings(X), self._fitted(), runner)

    def score(self, X: Any, y: Any = None) -> float:
        """The negative RMSE, so that greater is better."""
        return -float(self.evaluate(_ratings(X, y))["rmse"])

    def save(self, path: str | os.PathLike[str], *, keep_ratings: bool | None = None) -> None:
        """Write one file, at a path or an fsspec URL. A failure leaves an old file whole."""
        checks.choice("keep_ratings", keep_ratings, (None, False))
        model = self._fitted()
        parameters = {k: v for k, v in self.get_params(deep=False).items() if k not in _NOT_SAVED}
        notes = {"parameters": parameters, "history": list(map(asdict, self._history))}
        plain = json.dumps(
            notes, default=lambda v: v.item() if isinstance(v, np.generic) else dict(v)
        )
        save_model(path, model, json.loads(plain))

    def __sklearn_clone__(self) -> Self:
        parameters = self.get_params(deep=False)
        return type(self)(client=parameters.pop("client"), **copy.deepcopy(parameters))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"client": None}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = False
        tags.input_tags.sparse = tags.input_tags.string = True
        return tags


def _ratings(X: Any, y: Any = None) -> Ratings:
    return as_ratings(X.ratings if isinstance(X, Blocks) else X, y)


def load(path: str | os.PathLike[str]) -> BlockSVD:
    """Open a model that `BlockSVD.save` wrote, at a path or an fsspec URL."""
    model, notes = load_model(path)
    history = tuple(EpochReport(**report) for report in notes["history"])
    return BlockSVD(**notes["parameters"])._hold(model, history)
