"""The estimator's parameters and methods, without scikit-learn, which commands have no time for."""

import json
import os
import threading
import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from bsvd_dask import checks
from bsvd_dask.blocks.grid import check_stripes
from bsvd_dask.blocks.matrix import Blocks
from bsvd_dask.data.ratings import Ratings, as_ratings
from bsvd_dask.engine.resources import Resources
from bsvd_dask.engine.runner import Runner
from bsvd_dask.inference.evaluate import evaluate
from bsvd_dask.inference.predict import predict
from bsvd_dask.inference.queries import make_query
from bsvd_dask.inference.recommend import Recommendations, recommend_for, similar
from bsvd_dask.methods import fold_in
from bsvd_dask.methods.registry import make_solver
from bsvd_dask.model.epochs import EpochReport, best_epoch
from bsvd_dask.model.model import Model
from bsvd_dask.model.storage import SavedModel, load_model, save_model
from bsvd_dask.training.job import Job, choose_device
from bsvd_dask.training.loop import train
from bsvd_dask.training.progress import Progress
from bsvd_dask.training.update import update

# These say where a fit runs, not what it learns, and would be wrong on another machine.
_NOT_SAVED = ("client", "n_jobs", "device", "checkpoint_dir")


def ratings_of(X: Any, y: Any = None) -> Ratings:
    """Any source, or the result of `to_blocks`, as `Ratings`."""
    return as_ratings(X.ratings if isinstance(X, Blocks) else X, y)


def _optional(X: Any) -> Ratings | None:
    return None if X is None else ratings_of(X)


@dataclass(eq=False, repr=False)
class Recommender:
    """`BlockSVD` describes the parameters.

    The fitted model never changes. A call that learns puts a new one in its place in one step, so
    a failure leaves the old one, and other threads can read meanwhile.
    """

    n_factors: int | None = None
    _: KW_ONLY
    method: str = "biased"
    n_epochs: int | None = None
    learning_rate: float | dict[str, float] | None = None
    regularization: float | dict[str, float] | None = None
    momentum: float | None = None
    tol: float | None = None
    ranking: bool | None = None
    n_blocks: int | str = "auto"
    n_jobs: int | None = None
    device: str = "auto"
    client: Any = None
    checkpoint_dir: str | os.PathLike[str] | None = None
    keep_ratings: bool | str = "auto"
    random_state: int = 0
    verbose: bool | str = "auto"

    if TYPE_CHECKING:
        _model: Model = field(init=False)
        _epochs: tuple[EpochReport, ...] = field(init=False)

    def _parameters(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(Recommender)}

    def _resources(self) -> Resources:
        return Resources(self.client, self.n_jobs)

    def _runner(self) -> Runner:
        return self._resources().open()

    def _fitted(self) -> Model:
        if not hasattr(self, "_model"):
            from sklearn.exceptions import NotFittedError

            raise NotFittedError("This BlockSVD is not fitted. Call fit, or load a saved model.")
        return self._model

    def _hold(self, model: Model, epochs: tuple[EpochReport, ...] | None = None) -> Self:
        if epochs is None and (old := self._fitted()).shape != model.shape:
            for name, was, now in zip(("user", "item"), old.sides, model.sides, strict=True):
                if was.ids.numeric and not now.ids.numeric:
                    warnings.warn(
                        f"A new {name} id is text, so all {name} ids now are.", stacklevel=3
                    )
        state: dict[str, Any] = {"_model": model, "global_mean_": model.offset}
        for name, rows in zip(("user", "item"), model.sides, strict=True):
            state |= {f"{name}_ids_": rows.labels, f"{name}_factors_": rows.factors}
            state[f"{name}_bias_"] = rows.bias
        if epochs is not None:
            frame = pd.DataFrame(map(asdict, epochs)).astype({"validation_rmse": float})
            state |= {"_epochs": epochs, "history_": frame, "best_epoch_": best_epoch(epochs).epoch}
        vars(self).update(state)
        return self

    def _learning(self) -> Any:
        """A lock, so that two threads that add ratings do not lose each other's."""
        return vars(self).setdefault("_lock", threading.Lock())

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
        solver = make_solver(self._parameters())
        seed, n_stripes = checks.seed(self.random_state), check_stripes(self.n_blocks)
        checks.choice("keep_ratings", self.keep_ratings, ("auto", True, False))
        checks.choice("device", self.device, ("auto", "cpu", "cuda"))
        checks.choice("verbose", self.verbose, ("auto", True, False))
        if callback is not None and not callable(callback):
            raise ValueError(f"callback must be a function of one argument, not {callback!r}.")
        ratings = X if isinstance(X, Blocks) and y is None else ratings_of(X, y)
        paired = (
            isinstance(validation, tuple | list)
            and len(validation) == 2
            and np.ndim(validation[0]) == 2
        )
        held = ratings_of(*validation) if paired else _optional(validation)

        with self._runner() as runner:
            device = choose_device(self.device, runner)
            with Progress(self.verbose, solver.settings.n_epochs, device) as progress:

                def report(epoch: EpochReport) -> bool:
                    progress.show(epoch)
                    answer = callback(epoch) if callback is not None else None
                    return isinstance(answer, bool | np.bool_) and bool(answer)

                job = Job(
                    ratings,
                    solver,
                    validation=held,
                    seed=seed,
                    n_stripes=n_stripes,
                    device=device,
                    checkpoint_dir=self.checkpoint_dir,
                    keep_ratings=self.keep_ratings,
                    on_epoch=report,
                )
                model, epochs = train(job, runner)
        self.device_ = device
        with self._learning():
            vars(self).pop("unused_ratings_", None)
            return self._hold(model, epochs)

    def predict(self, X: Any, *, unknown: str = "baseline") -> Any:
        """Predict a rating for each pair in `X`, in order and clipped to the rating range.

        A pair with an id that the model has not seen gets the mean plus the known side's bias.
        `unknown="nan"` gives it NaN instead, and "raise" an error. For a Dask DataFrame, the
        result is a lazy Series. A "temporal" model also reads a column of times, if there is one.
        """
        with self._runner() as runner:
            return predict(
                X.ratings if isinstance(X, Blocks) else X, self._fitted(), unknown, runner
            )

    def evaluate(
        self, X: Any, *, n: int | None = None, liked: float | None = None, history: Any = None
    ) -> dict[str, Any]:
        """The errors on the ratings `X` and, with `n`, the worth of lists of that length.

        Returns `rmse`, `mae`, the `baseline_rmse` of biases alone, `n_ratings`, and how many
        distinct `unknown_users` and `unknown_items` the model has not seen. Their ratings count.

        With `n`, also `precision`, `recall`, `ndcg`, `map`, `coverage`, and the `baseline_ndcg` of
        the most liked items. These are over all unseen items, for the known users who have a rating
        of `liked` or more in `X`; the default is the training mean. New users are reported apart.
        """
        with self._runner() as runner:
            return evaluate(ratings_of(X), self._fitted(), runner, n, liked, _optional(history))

    def score(self, X: Any, y: Any = None) -> float:
        """The negative RMSE, so that greater is better."""
        return -float(self.evaluate(ratings_of(X, y))["rmse"])

    def recommend(
        self,
        users: Any = None,
        n: int = 10,
        *,
        by: str | None = None,
        exclude_seen: bool = True,
        items: Any = None,
        exclude_items: Any = None,
        min_ratings: int | None = None,
        history: Any = None,
        at: Any = None,
        out: Any = None,
    ) -> Any:
        """The best `n` items for each user: user, item, rank, score, predicted_rating and known.

        The search is exact, and of equal scores the lower id comes first. Filters combine, and a
        list is shorter where too few items pass them.

        Parameters
        ----------
        users
            An id or several; None is all. An unknown one gets popular, well-liked items.
        by
            "blend" of what the user picks and likes, the default where it is fitted; or "rating".
        exclude_seen, history
            Leave out what the user has rated, in the kept ratings and in the source `history`.
        items, exclude_items, min_ratings
            List only these items, none of those, and only items with so many training ratings.
        at
            A time, for a "temporal" model.
        out
            Stream to a .csv, .parquet or .xlsx file and return None. Any other name is a folder,
            into which the workers write Parquet.
        """
        model = self._fitted()
        query = make_query(model, n, by, items, exclude_items, min_ratings, at=at)
        with self._runner() as runner:
            lists = Recommendations(model, users, query, exclude_seen, _optional(history), runner)
            return lists.collect().to_pandas() if out is None else lists.write(out)

    def recommend_for(
        self,
        ratings: Any = None,
        n: int = 10,
        *,
        by: str | None = None,
        exclude_seen: bool = True,
        items: Any = None,
        exclude_items: Any = None,
        min_ratings: int | None = None,
        at: Any = None,
    ) -> pd.DataFrame:
        """`recommend` for a visitor with the ratings `{item: rating}`, or none. Changes nothing."""
        model = self._fitted()
        query = make_query(model, n, by, items, exclude_items, min_ratings, at=at)
        return recommend_for(model, ratings, query, exclude_seen)

    def similar_items(
        self,
        items: Any = None,
        n: int = 10,
        *,
        by: str | None = None,
        among: Any = None,
        exclude_items: Any = None,
        min_ratings: int | None = None,
    ) -> pd.DataFrame:
        """The `n` items most like each of `items`, or of all: item, neighbor, rank and score.

        The score is a cosine, times n / (n + 20) for a neighbour with n ratings. `by="rating"`
        compares factors alone, and "blend" also who picks the items. `among` limits the neighbours.
        """
        return self._similar(1, items, n, by, among, exclude_items, min_ratings)

    def similar_users(
        self,
        users: Any = None,
        n: int = 10,
        *,
        by: str | None = None,
        among: Any = None,
        exclude_users: Any = None,
        min_ratings: int | None = None,
    ) -> pd.DataFrame:
        """`similar_items` for users."""
        return self._similar(0, users, n, by, among, exclude_users, min_ratings)

    def _similar(self, axis: int, ids: Any, *options: Any) -> pd.DataFrame:
        model = self._fitted()
        query = make_query(model, *options, axis=axis)
        with self._runner() as runner:
            return similar(model, axis, ids, query, runner).to_pandas()

    def fold_in(self, X: Any) -> Self:
        """Add the new users and items of `X` by ridge regression, and change no existing row.

        A warning and `unused_ratings_` say how many ratings were of no use: those of a known user
        and a known item, which are for `update`, and those that no rating links to a known id.
        """
        with self._learning(), self._runner() as runner:
            model, (ids, piece) = self._fitted(), ratings_of(X).collect(runner)
            model, unused = fold_in.fold_in(model, ids, piece)
            if unused:
                warnings.warn(
                    f"fold_in could not use {unused:,} of {piece.size:,} ratings: their user "
                    "and item are both known, or have no link to a known id. Pass them to update.",
                    stacklevel=2,
                )
            self.unused_ratings_ = unused
            return self._hold(model)

    def update(self, X: Any, *, history: Any = None) -> Self:
        """Take in new or changed ratings, of old and new ids, far faster than a new fit.

        A model that does not keep its ratings needs all earlier ones as `history`.
        """
        with self._learning(), self._runner() as runner:
            return self._hold(update(self._fitted(), ratings_of(X), _optional(history), runner))

    def save(self, path: str | os.PathLike[str], *, keep_ratings: bool | None = None) -> None:
        """Write one file, at a path or an fsspec URL. A failure leaves an old file whole.

        The file holds the ratings that the model keeps, unless `keep_ratings` is False.
        """
        checks.choice("keep_ratings", keep_ratings, (None, True, False))
        model = self._fitted()
        if keep_ratings and model.users.rated is None:
            raise ValueError("This model has no ratings to save. Fit it with keep_ratings=True.")
        parameters = {k: v for k, v in self._parameters().items() if k not in _NOT_SAVED}
        plain = json.dumps(
            parameters, default=lambda v: v.item() if isinstance(v, np.generic) else dict(v)
        )
        model = model if keep_ratings in (None, True) else model.without_ratings
        save_model(path, SavedModel(model, json.loads(plain), self._epochs))

    @classmethod
    def _load(cls, path: str | os.PathLike[str]) -> Self:
        saved = load_model(path)
        return cls(**saved.parameters)._hold(saved.model, saved.epochs)


def load_for_reuse(model: Recommender, source: Any) -> Ratings:
    """Return ratings that many fits of `model` can use. Only a lazy source is read for each."""
    return ratings_of(source).for_reuse(model._resources())
