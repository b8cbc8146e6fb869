"""The methods that predict ratings and measure a model: `predict`, `evaluate` and `score`."""

from typing import TYPE_CHECKING, overload

import numpy as np

from bsvd_dask import checks
from bsvd_dask.inference.evaluate import ListArguments, evaluate
from bsvd_dask.inference.predict import pair_options, predict, predict_source
from bsvd_dask.inference.predict_stream import PairCounts, write_predictions
from bsvd_dask.io.chunk import Source
from bsvd_dask.io.location import StorageOptions
from bsvd_dask.io.sources import open_source
from bsvd_dask.recommender.arguments import (
    Destination,
    RatingsLike,
    as_table,
    optional_ratings,
    ratings_of,
    unblocked,
)
from bsvd_dask.recommender.state import RecommenderState
from bsvd_dask.recommender.tables import open_destination

if TYPE_CHECKING:
    from dask.dataframe import Series as DaskSeries


class PredictionMethods(RecommenderState):
    """The part of `Recommender` that scores given pairs of user and item."""

    def read_pairs(self, source: RatingsLike, **options: object) -> Source:
        """Open pairs for `predict`, with the options of `read_ratings` such as `user="reader"`.

        No rows are read yet. The result's `roles` say which column was taken for what.
        """
        return open_source(source, pair_options(self._fitted(), **options))

    @overload
    def predict(
        self, X: RatingsLike, *, unknown: str = ..., out: None = None
    ) -> "np.ndarray | DaskSeries": ...

    @overload
    def predict(
        self,
        X: RatingsLike,
        *,
        unknown: str = ...,
        out: Destination,
        storage_options: StorageOptions | None = ...,
    ) -> PairCounts: ...

    def predict(
        self,
        X: RatingsLike,
        *,
        unknown: str = "baseline",
        out: Destination | None = None,
        storage_options: StorageOptions | None = None,
    ) -> "np.ndarray | DaskSeries | PairCounts":
        """Predict a rating for each pair in `X`, in order and clipped to the rating range.

        For a Dask DataFrame, the result is a lazy Series. A "temporal" model also reads a column
        of times, if there is one. A model of events gives the scores of its lists.

        Parameters
        ----------
        unknown
            What a pair gets if the model has not seen one of its ids: "baseline" for a prediction
            from the biases, "nan", or "raise" for an error.
        out
            A .csv, .parquet or .xlsx file, or a function that takes Arrow tables. It receives the
            columns user, item and prediction, and the result is then a `PairCounts`.
        storage_options
            fsspec's options for an `out` that is a URL.
        """
        model = self._fitted()
        with self._runner() as runner:
            if out is None:
                return predict(unblocked(X), model, unknown, runner)
            checks.choice("unknown", unknown, ("baseline", "nan", "raise"))
            source = self.read_pairs(as_table(X))
            with open_destination(out, storage_options, source.paths) as write:
                return write_predictions(predict_source(source, model, unknown, runner), write)

    def evaluate(
        self,
        X: RatingsLike,
        *,
        n: int | None = None,
        liked: float | None = None,
        history: RatingsLike | None = None,
        exclude_seen: bool = True,
        popularity: float | None = None,
        diversity: float = 0,
    ) -> dict[str, float | None]:
        """Measure the prediction error on the ratings `X` and, with `n`, the top-`n` lists.

        For events there are no errors, `n` defaults to 10, and every event counts as liked.

        Parameters
        ----------
        liked
            The lowest rating that counts as a hit. The default is the training mean.
        history
            The training ratings, for a model that does not keep them.
        exclude_seen
            With False, lists may hold what a user already has, and repeat purchases count as hits.
        popularity, diversity
            As for `recommend`.

        Returns
        -------
        Plain numbers by name: `rmse` and `mae`, and for lists `precision`, `recall`, `ndcg`, `map`
        and `coverage`. Beside them are the baselines' scores, standard errors, and the scores of
        known and new ids apart. docs/evaluation.md defines every key.
        """
        with self._runner() as runner:
            model = self._fitted()
            ratings, earlier = ratings_of(X, model=model), optional_ratings(history, model)
            arguments = ListArguments(n, liked, exclude_seen, popularity, diversity)
            return evaluate(ratings, model, runner, arguments, earlier)

    def score(self, X: RatingsLike, y: object = None) -> float:
        """Return the negative RMSE or, for events, NDCG@10, so that greater is better."""
        model = self._fitted()
        scores = self.evaluate(ratings_of(X, y, model=model))
        return float(scores["ndcg"] or 0) if model.events else -float(scores["rmse"] or 0)
