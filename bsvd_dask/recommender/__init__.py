"""`Recommender`: all of `BlockSVD` except its scikit-learn base classes.

Importing scikit-learn takes longer than most commands do, so the command uses this class. It holds
the parameters and the fitted model. Its methods check their arguments and call plain functions, in
the modules beside this one and in the layers below.
"""

import copy
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import KW_ONLY, dataclass, field, fields
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np
import pandas as pd

from bsvd_dask import checks
from bsvd_dask.data.encoded import MAX_IDS
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.resources import Resources
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError, NoRatingsError, warn
from bsvd_dask.evaluation.evaluate import evaluate
from bsvd_dask.io.chunk import Source
from bsvd_dask.io.location import Location, PathLike, StorageOptions, locate
from bsvd_dask.io.read.sources import open_source
from bsvd_dask.io.write.atomic import check_writable, locked
from bsvd_dask.model.epochs import EpochReport
from bsvd_dask.model.marks import Marks
from bsvd_dask.model.model import Model
from bsvd_dask.recommender import attributes, blank, files, fitting, updating
from bsvd_dask.recommender.arguments import (
    Destination,
    IdsLike,
    RatingsLike,
    as_table,
    optional_ratings,
    pairs_to_mark,
    ratings_of,
    training_data,
    unblocked,
)
from bsvd_dask.recommender.explanation import explanation
from bsvd_dask.recommender.export import export_model
from bsvd_dask.recommender.features import (
    FeaturesLike,
    GivenFeatures,
    add_features,
    feature_report,
    visitor_features,
)
from bsvd_dask.recommender.tables import (
    deliver_audiences,
    deliver_lists,
    deliver_neighbors,
    open_destination,
)
from bsvd_dask.recommender.titles import Titles, TitlesLike
from bsvd_dask.serving.audience import Audiences
from bsvd_dask.serving.lookup import count_unknown
from bsvd_dask.serving.predict import pair_options, predict, predict_source
from bsvd_dask.serving.predict_stream import PairCounts, write_predictions
from bsvd_dask.serving.queries import ListOptions, make_neighbor_query, make_query
from bsvd_dask.serving.recommend import Recommendations, recommend_for
from bsvd_dask.serving.rerank import Reranking
from bsvd_dask.serving.visitor import read_visit
from bsvd_dask.training.checkpoint_files import delete_finished
from bsvd_dask.updates.batch import Batch
from bsvd_dask.updates.returning import with_featured_users
from bsvd_dask.updates.update import Outcome

if TYPE_CHECKING:
    from dask.dataframe import Series as DaskSeries
    from distributed import Client

__all__ = ["Recommender", "load_for_reuse", "ratings_of"]

logger = logging.getLogger("bsvd_dask")

_USERS, _ITEMS = 0, 1  # These are the axes of the rating matrix.
# These parameters say where and how a fit runs. They do not change what it learns.
_EXECUTION = ("client", "n_jobs", "device", "checkpoint_dir", "n_blocks", "keep_ratings", "verbose")


@dataclass(eq=False, repr=False)
class Recommender:
    """A matrix-factorization recommender. `BlockSVD` describes its parameters and attributes."""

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
        _file_checksums: dict[str, str | None] = field(init=False)  # by URL, as last seen
        method_: str = field(init=False)
        keeps_ratings_: bool = field(init=False)
        user_ids_: np.ndarray = field(init=False)
        item_ids_: np.ndarray = field(init=False)
        history_: pd.DataFrame = field(init=False)
        input_report_: dict[str, object] = field(init=False)

    # Fitting

    def fit(
        self,
        X: RatingsLike | None,
        y: object = None,
        *,
        item_features: FeaturesLike | None = None,
        user_features: FeaturesLike | None = None,
        validation: RatingsLike | None = None,
        callback: Callable[[EpochReport], object] | None = None,
        storage_options: StorageOptions | None = None,
        **unsupported: object,
    ) -> Self:
        """Learn from ratings or events. A fit that fails leaves the estimator as it was.

        Parameters
        ----------
        X
            Anything that `read_ratings` takes, its result, or that of `to_blocks`. With `y`, two
            columns of ids. With `item_features`, it may be empty or None, until a first `update`.
        item_features, user_features
            A file or a table with a column of ids, and any numbers, categories, tags or text. Or a
            tuple of ids and a matrix. Ids that have features and no ratings join the model.
            `feature_report_` says how each column was taken.
        validation
            Ratings to score after each epoch, or a tuple of pairs and ratings. The best epoch is
            kept. Without `tol`, "biased" stops early when a quarter of `n_epochs`, and at least
            five, have passed without a better one.
        callback
            Called with an `EpochReport` after each epoch. Returning True stops the fit.
        storage_options
            fsspec's options for a `checkpoint_dir` or a file of features that is a URL.
        """
        fitting.refuse_keywords(unsupported)
        started, learnt_with = time.perf_counter(), self._learning_parameters()
        parameters, resources = self._parameters(), self._resources()
        fitting.check_options(parameters, callback)
        features = GivenFeatures(user_features, item_features)
        fit = None
        of_input: dict[str, object] = {}
        try:
            if X is not None or item_features is None:
                fit, of_input = fitting.fit_source(
                    X, y, features, parameters, validation, callback, storage_options, resources
                )
        except NoRatingsError as error:
            if item_features is None:
                raise
            warn(f"{error} Until an update brings some, the model goes by the features alone.")
        fit = fit or fitting.Fitted(
            blank.fit_blank(features, parameters, storage_options, resources), "cpu"
        )
        model = fit.model
        with self._write_lock():
            for name in ("unused_ratings_", "last_update_", "feature_names_in_", "input_report_"):
                vars(self).pop(name, None)
            vars(self).update(of_input)
            self._fit_parameters, self.device_ = learnt_with, fit.device
            self._set_model(model, fit.epochs)
            self._is_fresh_fit, self._checkpoint = True, fit.checkpoint_dir
        message = "Fitted the method %r to %d users and %d items in %.1f s."
        logger.info(message, model.method, *model.shape, time.perf_counter() - started)
        return self

    @property
    def feature_report_(self) -> pd.DataFrame:
        """A row for each column of features: how it was taken, and how much it explains."""
        return feature_report(self._fitted())

    # Changing a fitted model

    def fold_in(
        self,
        X: RatingsLike | None = None,
        *,
        item_features: FeaturesLike | None = None,
        user_features: FeaturesLike | None = None,
    ) -> Self:
        """Add the new users and items of `X` by ridge regression, and change no existing row.

        A warning and `unused_ratings_` say how many ratings were of no use: those of a known user
        and a known item, which are for `update`, and those that no rating links to a known id.

        New ids may come with features, with ratings or with both. An id that so far has only
        features counts as new, so its ratings in `X` are used. The tables of features must have
        the columns that `fit` got, or some of them.
        """
        features = updating.given_features(X, user_features, item_features)
        with self._write_lock(), self._runner() as runner:
            model = add_features(self._fitted(), features, replacing=False)
            model = with_featured_users(self._fitted(), model)
            model, unused = updating.fold_in_batch(model, self._read_batch(X, runner), runner)
            updating.warn_if_ids_became_text(self._fitted(), model)
            self.unused_ratings_ = unused
            return self._set_model(model)

    def update(
        self,
        X: RatingsLike | None = None,
        *,
        item_features: FeaturesLike | None = None,
        user_features: FeaturesLike | None = None,
        history: RatingsLike | None = None,
    ) -> Self:
        """Learn new or changed ratings, of old and new ids. The result is as good as a new fit.

        Usually only the users and items of `X` are solved again, which is quick. When that would
        fall behind a new fit, the model is fitted from scratch on all ratings, with the parameters
        of its last fit. `last_update_` says which happened, and why.

        Events add to their pairs' totals, so a return cancels an earlier purchase. Timed ones may
        come late or again, and count as in one fit of the log. Those without times always count,
        unless their file was applied before.

        Parameters
        ----------
        X
            Anything that `fit` takes. If it has no ratings, the model stays as it is.
        item_features, user_features
            Features of new ids, and of known ones, whose other columns stay as they are.
        history
            All earlier ratings, for a model that does not keep them. It may hold `X` too. Its rows
            are left out where the model has not learnt, or has forgotten, the user or the item.
        """
        features = updating.given_features(X, user_features, item_features)
        with self._write_lock():
            model = add_features(self._fitted(), features, replacing=True)
            model = with_featured_users(self._fitted(), model)
            if model.is_blank:
                return self._apply(blank.first_update(model, self.method, X))
            with self._runner() as runner:
                batch = self._read_batch(X, runner)
                outcome = updating.learn_batch(model, batch, features, history, runner)
            return self._apply(outcome)

    def forget(
        self,
        users: IdsLike | None = None,
        items: IdsLike | None = None,
        *,
        history: RatingsLike | None = None,
    ) -> Self:
        """Remove users and items with their ratings, features and marks, and fit the model again.

        It is then as if they had never been there. Many ids in one call cost one fit.

        Parameters
        ----------
        users, items
            An id or several. One that the model lacks gives a warning.
        history
            All ratings so far, for a model that does not keep them. This and any later `history`
            may still hold the rows of forgotten users, which are ignored.
        """
        if users is None and items is None:
            raise InputError("Say what to forget: pass users=, items= or both.", "users", "items")
        with self._write_lock():
            model = self._fitted()
            return self._apply(updating.forget_ids(model, users, items, history, self._resources()))

    def mark_seen(self, X: RatingsLike) -> Self:
        """Leave the pairs of `X` out of the lists of `recommend`, without learning from them.

        This is for a held-out test set: `evaluate` still counts its pairs as hits. The model need
        not know the ids yet. A mark holds until `forget` removes its user or its item.
        """
        with self._write_lock(), self._runner() as runner:
            model = self._fitted()
            ids, pairs = pairs_to_mark(X, model).collect(runner)
            return self._set_model(model.with_marks(Marks.of(ids, pairs.users, pairs.items)))

    # Predicting and measuring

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
        liked: float | str | Iterable[str] | None = None,
        history: RatingsLike | None = None,
        exclude_seen: bool = True,
        by: str | None = None,
        popularity: float | None = None,
        diversity: float = 0,
        items: IdsLike | None = None,
        exclude_items: IdsLike | None = None,
        min_ratings: int | None = None,
        max_per: Mapping[str, int] | None = None,
    ) -> dict[str, float | None]:
        """Measure the prediction error on the ratings `X` and, with `n`, the top-`n` lists.

        For events there are no errors, and `n` defaults to 10.

        Parameters
        ----------
        liked
            The lowest rating that counts as a hit. The default is the training mean. For events,
            the types that are hits, by default the heaviest.
        history
            The training ratings, for a model that does not keep them.
        exclude_seen
            With False, lists may hold what a user already has, and repeat purchases count as hits.
        by, popularity, diversity
            As for `recommend`. Without "next", test events from within the training period are
            scored without trend or decay.
        items, exclude_items, min_ratings, max_per
            Likewise, and for the baselines too. An item that the filters leave out is no hit.

        Returns
        -------
        Plain numbers by name: `rmse` and `mae`, and for lists `precision`, `recall`, `ndcg`, `map`
        and `coverage`. Beside them are the baselines' scores, standard errors, and the scores of
        known and new ids apart. docs/evaluation.md defines every key.
        """
        with self._runner() as runner:
            model = self._fitted()
            ratings, earlier = ratings_of(X, model=model), optional_ratings(history, model)
            filters = items, exclude_items, min_ratings, max_per
            options = ListOptions(n, by, popularity, diversity, False, exclude_seen, *filters)
            return evaluate(ratings, model, runner, options, liked, earlier)

    def score(self, X: RatingsLike, y: object = None) -> float:
        """Return the negative RMSE or, for events, NDCG@10, so that greater is better."""
        scores = self.evaluate(ratings_of(X, y, model=self._fitted()))
        return -float(scores["rmse"] or 0) if "rmse" in scores else float(scores["ndcg"] or 0)

    # Ranking

    def recommend(
        self,
        users: IdsLike | None = None,
        n: int = 10,
        *,
        session: object = None,
        by: str | None = None,
        popularity: float | None = None,
        diversity: float = 0,
        reasons: bool = False,
        exclude_seen: bool = True,
        items: IdsLike | None = None,
        exclude_items: IdsLike | None = None,
        min_ratings: int | None = None,
        max_per: Mapping[str, int] | None = None,
        history: RatingsLike | None = None,
        at: object = None,
        titles: TitlesLike | None = None,
        out: Destination | None = None,
        storage_options: StorageOptions | None = None,
    ) -> pd.DataFrame | None:
        """Return each user's best `n` items: user, item, rank, score, predicted_rating and known.

        The search is exact, and of equal scores the lower id comes first. Filters combine, and a
        list is shorter where too few items pass them. A model of events predicts no rating.

        Parameters
        ----------
        users
            An id or several; None is all. An unknown one gets popular, well-liked items.
        session
            For one user: what they have done since the model learnt, as `recommend_for` takes it.
            It adds to their history for this call alone.
        by
            "blend" combines which items the user tends to rate with the predicted rating. It is
            the default where it is fitted. "rating" ranks by the predicted rating alone. For
            events with times or positions, "blend" ranks for the coming weeks, and "next" for the
            user's very next event. That is the default after a `session` that is in order.
        popularity
            From -1, which favours the long tail, to 1, which favours what many users have. None
            and 0 are the fitted balance.
        diversity
            From 0 to 1: how much an item loses by being like one that is higher in the list
            (maximal marginal relevance). Scores stay as they are, so they need not fall with rank.
        reasons
            Add the column `because`: the item that the user liked which adds most to the score, or
            None if popularity adds more. An item that the user already has gets True in the column
            `repeat` instead. `explain` gives the whole account of one score.
        exclude_seen, history
            Leave out what the user has rated, in the kept ratings and in the source `history`.
            Both also shape the list. Without kept ratings, `history` must hold all of them. For
            events, False ranks repeats and new items together, by weights that are learnt for that.
        items, exclude_items, min_ratings
            List only these items, none of those, and only items with so many training ratings.
            Ids may come in a table or a `pathlib.Path`. Filters that no item passes are refused.
        max_per
            Such as {"brand": 2}: each rank takes the best item that keeps at most so many in the
            list with one value, or one tag, of that column of `item_features`. Gaps are not capped.
        at
            A time, for a "temporal" model.
        titles
            A file, table or mapping of item ids and titles. Adds `title` and `because_title`.
        out
            Stream the rows, and return None: to a .csv, .parquet or .xlsx file, or to a function
            that takes Arrow tables. Any other name is a folder, which workers fill with Parquet.
        storage_options
            fsspec's options for an `out` that is a URL.
        """
        model = self._fitted()
        filters = items, exclude_items, min_ratings, max_per
        options = ListOptions(n, by, popularity, diversity, reasons, exclude_seen, *filters, at)
        visit = None if session is None else read_visit(model, session, "session")
        query = make_query(model, options, visit=visit)
        titled = Titles.read(titles, model.items.ids, "item")
        with self._runner() as runner:
            earlier = optional_ratings(history, model)
            lists = Recommendations(model, users, query, earlier, runner, self.device, visit)
            return deliver_lists(lists, titled, out, storage_options)

    def recommend_for(
        self,
        ratings: object = None,
        n: int = 10,
        *,
        features: Mapping[str, object] | None = None,
        by: str | None = None,
        popularity: float | None = None,
        diversity: float = 0,
        reasons: bool = False,
        exclude_seen: bool = True,
        items: IdsLike | None = None,
        exclude_items: IdsLike | None = None,
        min_ratings: int | None = None,
        max_per: Mapping[str, int] | None = None,
        at: object = None,
        titles: TitlesLike | None = None,
    ) -> pd.DataFrame:
        """Recommend to a visitor who has the ratings `{item: rating}`, or none.

        For a model of events, pass a list of items or `{item: count}`, which are events of the
        heaviest type. A list is in order, latest last, and gets `by="next"` if the model has learnt
        that. `features` is `{column: value}`, for a model with `user_features`.
        The other options are those of `recommend`. The model does not change.
        """
        model = self._fitted()
        filters = items, exclude_items, min_ratings, max_per
        options = ListOptions(n, by, popularity, diversity, reasons, exclude_seen, *filters, at)
        visit = read_visit(model, ratings)
        query = make_query(model, options, visit=visit)
        titled = Titles.read(titles, model.items.ids, "item")
        encoded = visitor_features(model, features)
        return titled.add_to_frame(recommend_for(model, visit, query, encoded))

    def recommend_users(
        self,
        items: IdsLike,
        n: int = 10,
        *,
        history: RatingsLike | None = None,
        titles: TitlesLike | None = None,
        out: Destination | None = None,
        storage_options: StorageOptions | None = None,
    ) -> pd.DataFrame | None:
        """Return the `n` users who are likeliest to take each item: item, user, rank and score.

        Users who have seen the item are left out. An item may be new, with only features. The score
        grows with a user's activity and with their taste for the item, so it is not that of
        `recommend`. The other options are those of `recommend`, but `out` is no folder.
        """
        model, n = self._fitted(), checks.whole("n", n, 1, MAX_IDS)
        titled = Titles.read(titles, model.items.ids, "item")
        with self._runner() as runner:
            job = Audiences(model, items, n, optional_ratings(history, model), runner)
            return deliver_audiences(job, titled, out, storage_options)

    def rerank(
        self,
        X: RatingsLike,
        n: int | None = None,
        *,
        by: str | None = None,
        popularity: float | None = None,
        reasons: bool = False,
        exclude_seen: bool = False,
        items: IdsLike | None = None,
        exclude_items: IdsLike | None = None,
        min_ratings: int | None = None,
        max_per: Mapping[str, int] | None = None,
        history: RatingsLike | None = None,
        at: object = None,
        titles: TitlesLike | None = None,
        out: Destination | None = None,
        storage_options: StorageOptions | None = None,
    ) -> pd.DataFrame | None:
        """Order each user's own candidates. The rows and their scores are those of `recommend`.

        `X` holds pairs of user and item, in anything that `predict` takes. A repeated pair counts
        once. Users come in the order of their ids, each with their best `n` candidates, or all.
        An item that the model has not seen is scored as one that nobody has, with a warning.

        The other options are those of `recommend`, but seen and marked items stay by default.
        They get the default scores, not those that `recommend` has for repeats.
        """
        model = self._fitted()
        n, filters = MAX_IDS if n is None else n, (items, exclude_items, min_ratings, max_per)
        options = ListOptions(n, by, popularity, 0, reasons, exclude_seen, *filters, at)
        query = make_query(model, options)
        titled = Titles.read(titles, model.items.ids, "item")
        with self._runner() as runner:
            source = open_source(as_table(X), pair_options(model))
            lists = Reranking(model, source, query, optional_ratings(history, model), runner)
            return deliver_lists(lists, titled, out, storage_options)

    def explain(
        self,
        user: object,
        item: object,
        n: int | None = 5,
        *,
        by: str | None = None,
        exclude_seen: bool = True,
        popularity: float | None = None,
        history: RatingsLike | None = None,
        at: object = None,
        titles: TitlesLike | None = None,
    ) -> pd.DataFrame:
        """Return the user's own items that add most to the score of `item`: item and contribution.

        Parameters
        ----------
        user
            An id, or a visitor as `recommend_for` takes one: a mapping or, for events, a list.
        n
            How many rows to return, largest first. None returns all of the user's items, and a
            last row whose item is None. That is the rest of the score: popularity and, for
            ratings, the predicted rating. The rows then sum to the score that `recommend` gives.
        by, exclude_seen, popularity, history, at, titles
            As in the call to `recommend` or `recommend_for` whose score is to be explained.
        """
        model = self._fitted()
        options = ListOptions(by=by, popularity=popularity, exclude_seen=exclude_seen, at=at)
        limit = None if n is None else checks.whole("n", n, 1)
        titled = Titles.read(titles, model.items.ids, "item")
        table = explanation(model, user, item, options, limit, history, self._resources())
        return titled.add_to_frame(table)

    def similar_items(
        self,
        items: IdsLike | None = None,
        n: int = 10,
        *,
        by: str | None = None,
        among: IdsLike | None = None,
        exclude_items: IdsLike | None = None,
        min_ratings: int | None = None,
        max_per: Mapping[str, int] | None = None,
        titles: TitlesLike | None = None,
        out: Destination | None = None,
        storage_options: StorageOptions | None = None,
    ) -> pd.DataFrame | None:
        """Return the `n` nearest neighbours of `items`, or of all: item, neighbor, rank and score.

        The score is a cosine, times m / (m + 20) for a neighbour with m ratings. `by="rating"`
        compares factors alone, and "blend" also who rates the items. `among` limits the neighbours.
        The other options are those of `recommend`, but `out` is no folder.
        """
        model = self._fitted()
        options = ListOptions(n, by, items=among, exclude_items=exclude_items, max_per=max_per)
        query = make_neighbor_query(model, options._replace(min_ratings=min_ratings), _ITEMS)
        with self._runner() as runner:
            return deliver_neighbors(
                model, _ITEMS, items, query, runner, out, storage_options, titles
            )

    def similar_users(
        self,
        users: IdsLike | None = None,
        n: int = 10,
        *,
        by: str | None = None,
        among: IdsLike | None = None,
        exclude_users: IdsLike | None = None,
        min_ratings: int | None = None,
        out: Destination | None = None,
        storage_options: StorageOptions | None = None,
    ) -> pd.DataFrame | None:
        """Return the nearest neighbours of `users`, as `similar_items` does for items."""
        model = self._fitted()
        options = ListOptions(n, by, items=among, exclude_items=exclude_users)
        query = make_neighbor_query(model, options._replace(min_ratings=min_ratings), _USERS)
        with self._runner() as runner:
            return deliver_neighbors(model, _USERS, users, query, runner, out, storage_options)

    # Reading input for a fitted model

    def read_ratings(self, source: RatingsLike, **options: Any) -> Ratings:
        """Read `source` like `bsvd_dask.read_ratings`, reusing the training source's options.

        Those options apply wherever the columns match. `update`, `fold_in` and `evaluate` already
        read their input this way, so call this only to add or override an option.
        """
        return ratings_of(source, model=self._fitted(), **options).for_reuse(self._resources())

    def read_pairs(self, source: RatingsLike, **options: object) -> Source:
        """Open pairs for `predict`, with the options of `read_ratings` such as `user="reader"`.

        No rows are read yet. The result's `roles` say which column was taken for what.
        """
        return open_source(source, pair_options(self._fitted(), **options))

    def count_unknown(self, users: IdsLike = (), items: IdsLike = ()) -> int:
        """Return how many of the given ids the model has not seen."""
        model = self._fitted()
        unknown_users = count_unknown(model.users, users, "users")
        return unknown_users + count_unknown(model.items, items, "items")

    # Files

    def save(
        self,
        path: PathLike,
        *,
        keep_ratings: bool | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions | None = None,
    ) -> None:
        """Write one file, at a path or an fsspec URL. A failure leaves an old file whole.

        Once the file is safe, the checkpoint of the fit is deleted.

        Parameters
        ----------
        keep_ratings
            The file holds the ratings that the model keeps, unless this is False. A file without
            them also lacks the item neighbours that rest on one user alone. It is still personal
            data, since a user's items can be inferred from what was learnt.
        overwrite
            If this model stems from the file, and someone else has replaced the file since, saving
            would undo their work. That raises `ConflictError`, unless `overwrite` is True.
        storage_options
            fsspec's options for a URL, such as credentials.
        """
        checks.choice("keep_ratings", keep_ratings, (None, True, False))
        self._fitted()
        target = locate(path, storage_options)
        check_writable(target)
        with locked(target), self._write_lock():
            parameters = self._parameters() | self._fit_parameters
            saved = files.to_save(self._fitted(), parameters, self._epochs, keep_ratings)
            checksums = getattr(self, "_file_checksums", {})
            expected = None if overwrite or self._is_fresh_fit else checksums.get(target.url)
            self._file_checksums = checksums | {target.url: files.write(target, saved, expected)}
            if checkpoint_dir := vars(self).pop("_checkpoint", None):
                delete_finished(checkpoint_dir)

    @classmethod
    def load(
        cls, path: PathLike, *, mmap: bool = False, storage_options: StorageOptions | None = None
    ) -> Self:
        """Open a model that `save` wrote, at a path or an fsspec URL.

        With `mmap=True`, the arrays of a local file are memory-mapped, read-only, so that all
        processes on a machine share one copy. The file may then be replaced by renaming another
        over it, as `save` does, but nothing may write into it.
        """
        checks.choice("mmap", mmap, (True, False))
        source = locate(path, storage_options)
        saved, checksum = files.read(source, mmap=mmap)
        loaded = cls(**saved.parameters)
        loaded._file_checksums = {source.url: checksum}
        loaded._fit_parameters = loaded._learning_parameters()
        return loaded._set_model(saved.model, saved.epochs)

    @classmethod
    @contextmanager
    def editing(
        cls,
        path: PathLike,
        out: PathLike | None = None,
        *,
        storage_options: StorageOptions | None = None,
    ) -> Iterator[Self]:
        """Load a model for a `with` block, and save it to `out` or `path` if the block succeeds.

        Other writers of a local file wait meanwhile, so two jobs that update one model both land.
        Remote storage has no locks. There, the later of two jobs that each replace the file they
        loaded gets a `ConflictError`.
        """
        target = locate(path if out is None else out, storage_options)
        check_writable(target)
        with locked(target):
            model = cls.load(path, storage_options=storage_options)
            yield model
            model.save(target.name, storage_options=storage_options)

    def export(
        self,
        path: PathLike,
        *,
        side: str | None = None,
        lists: bool = False,
        history: RatingsLike | None = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        """Write the ids, factors and biases for other tools, as .parquet, .csv, .xlsx or .npz.

        Parameters
        ----------
        side
            "user" or "item", to write only those.
        lists
            Add to an .npz what top-N lists need: `user_vectors @ item_vectors.T` is the dense part
            of the scores, which is all of them with `n_neighbors=0`. The file then also has each
            user's seen items, so it reveals who rated what.
        history
            The training ratings, for `lists` of a model that does not keep them.
        """
        checks.choice("side", side, (None, "user", "item"))
        checks.choice("lists", lists, (True, False))
        model, sides = self._fitted(), [side] if side else ["user", "item"]
        out, earlier = locate(path, storage_options), optional_ratings(history, model)
        export_model(model, out, sides, lists, earlier, self._resources())

    # Parameters and state

    def _parameters(self) -> dict[str, object]:
        return {each.name: getattr(self, each.name) for each in fields(Recommender)}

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
        """Swap in `model` and its public attributes. Without `epochs`, the old history stays.

        A `Model` is immutable. A method that learns builds a new one and swaps it in with one
        assignment. So a failure leaves the old model, and other threads can read in the meantime.
        """
        state = {"_model": model, "_is_fresh_fit": False} | attributes.of_model(model)
        if epochs is not None:
            state |= {"_epochs": epochs} | attributes.of_epochs(epochs)
        vars(self).update(state)
        return self

    def _read_batch(self, X: RatingsLike | None, runner: Runner) -> Batch | None:
        """Return the new ratings `X`, or None if there are none, and keep their report."""
        batch, report = updating.read_batch(X, self._fitted(), runner)
        if report:
            self.input_report_ = report.to_dict()
        return batch

    def _apply(self, outcome: Outcome) -> Self:
        """Swap in the model that an update or a removal leads to."""
        model, epochs = updating.run_full_refit(outcome.result, self._refit, self._resources())
        updating.warn_if_ids_became_text(self._fitted(), model)
        self._set_model(model, epochs)
        self.last_update_ = report = outcome.report
        logger.info("Updated the model: %d pairs changed.", report.changed_ratings)
        return self

    def _refit(self, ratings: Ratings) -> tuple[Model, tuple[EpochReport, ...]]:
        """Fit `ratings` from scratch, learning as the last fit did and running as set now."""
        fresh = Recommender()
        vars(fresh).update(self._parameters() | self._fit_parameters)
        if not self._model.is_blank:
            fresh.method, fresh.keep_ratings = self.method_, self.keeps_ratings_
        fresh.checkpoint_dir = None  # a checkpoint there would be of other ratings
        fresh.fit(ratings)
        return fresh._model, fresh._epochs


def load_for_reuse(model: Recommender, source: RatingsLike) -> Ratings:
    """Return ratings that many fits of `model` can use. Only a lazy source is read for each."""
    return training_data(model.method, source).for_reuse(model._resources())
