"""The methods that return ranked lists: recommendations and nearest neighbours."""

from collections.abc import Mapping

import pandas as pd

from bsvd_dask.inference.queries import count_unknown, make_query, with_steering
from bsvd_dask.inference.recommend import Recommendations, recommend_for, similar
from bsvd_dask.inference.top_n import TopNQuery
from bsvd_dask.io.location import PathLike, StorageOptions
from bsvd_dask.model.model import Model
from bsvd_dask.recommender.arguments import (
    Destination,
    IdsLike,
    RatingsLike,
    optional_ratings,
)
from bsvd_dask.recommender.features import visitor_features
from bsvd_dask.recommender.state import RecommenderState
from bsvd_dask.recommender.tables import Titles, deliver_lists, open_destination

_USERS, _ITEMS = 0, 1  # the axes of the rating matrix
_ROWS_AT_ONCE = 2**20  # of a table of neighbours that is streamed


class TopNMethods(RecommenderState):
    """The part of `Recommender` that searches all items, or all users, for the best `n`."""

    def count_unknown(self, users: IdsLike = (), items: IdsLike = ()) -> int:
        """Return how many of the given ids the model has not seen."""
        model = self._fitted()
        unknown_users = count_unknown(model.users, users, "users")
        return unknown_users + count_unknown(model.items, items, "items")

    def recommend(
        self,
        users: IdsLike | None = None,
        n: int = 10,
        *,
        by: str | None = None,
        popularity: float | None = None,
        diversity: float = 0,
        reasons: bool = False,
        exclude_seen: bool = True,
        items: IdsLike | None = None,
        exclude_items: IdsLike | None = None,
        min_ratings: int | None = None,
        history: RatingsLike | None = None,
        at: object = None,
        titles: PathLike | None = None,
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
        by
            "blend" combines which items the user tends to rate with the predicted rating. It is
            the default where it is fitted. "rating" ranks by the predicted rating alone.
        popularity
            From -1, which favours the long tail, to 1, which favours what many users have. None
            and 0 are the fitted balance.
        diversity
            From 0 to 1: how much an item loses by being like one that is higher in the list
            (maximal marginal relevance). Scores stay as they are, so they need not fall with rank.
        reasons
            Add the column `because`: the item that the user liked which adds most to the score, or
            None. `explain` gives the whole account of one score.
        exclude_seen, history
            Leave out what the user has rated, in the kept ratings and in the source `history`.
            Both also shape the list. Without kept ratings, `history` must hold all of them.
        items, exclude_items, min_ratings
            List only these items, none of those, and only items with so many training ratings.
        at
            A time, for a "temporal" model.
        titles
            A file of item ids and titles. It adds the columns `title` and `because_title`.
        out
            Stream the rows, and return None: to a .csv, .parquet or .xlsx file, or to a function
            that takes Arrow tables. Any other name is a folder, which workers fill with Parquet.
        storage_options
            fsspec's options for an `out` that is a URL.
        """
        model = self._fitted()
        query = make_query(model, n, by, items, exclude_items, min_ratings, at=at)
        query = with_steering(model, query, popularity, diversity, reasons)
        query = query._replace(exclude_seen=exclude_seen)
        titled = Titles.read(titles, model.items.ids, "item")
        with self._runner() as runner:
            earlier = optional_ratings(history, model)
            lists = Recommendations(model, users, query, earlier, runner, self.device)
            return deliver_lists(lists, titled, out, storage_options, titles)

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
        at: object = None,
        titles: PathLike | None = None,
    ) -> pd.DataFrame:
        """Recommend to a visitor who has the ratings `{item: rating}`, or none.

        For a model of events, pass a list of items or `{item: count}`. `features` is
        `{column: value}`, for a model that was fitted with `user_features`.
        The other options are those of `recommend`. The model does not change.
        """
        model = self._fitted()
        query = make_query(model, n, by, items, exclude_items, min_ratings, at=at)
        query = with_steering(model, query, popularity, diversity, reasons)
        query = query._replace(exclude_seen=exclude_seen)
        titled = Titles.read(titles, model.items.ids, "item")
        encoded = visitor_features(model, features)
        return titled.add_to_frame(recommend_for(model, ratings, query, encoded))

    def similar_items(
        self,
        items: IdsLike | None = None,
        n: int = 10,
        *,
        by: str | None = None,
        among: IdsLike | None = None,
        exclude_items: IdsLike | None = None,
        min_ratings: int | None = None,
        titles: PathLike | None = None,
        out: Destination | None = None,
        storage_options: StorageOptions | None = None,
    ) -> pd.DataFrame | None:
        """Return the `n` nearest neighbours of `items`, or of all: item, neighbor, rank and score.

        The score is a cosine, times m / (m + 20) for a neighbour with m ratings. `by="rating"`
        compares factors alone, and "blend" also who rates the items. `among` limits the neighbours.
        `titles` names them. `out` is a file or a function, as for `recommend`.
        """
        model = self._fitted()
        query = make_query(model, n, by, among, exclude_items, min_ratings, axis=_ITEMS)
        return self._neighbors(model, _ITEMS, items, query, titles, out, storage_options)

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
        query = make_query(model, n, by, among, exclude_users, min_ratings, axis=_USERS)
        return self._neighbors(model, _USERS, users, query, None, out, storage_options)

    def _neighbors(
        self,
        model: Model,
        axis: int,
        ids: IdsLike | None,
        query: TopNQuery,
        titles: PathLike | None,
        out: Destination | None,
        storage_options: StorageOptions | None,
    ) -> pd.DataFrame | None:
        titled = Titles.read(titles, model.items.ids, "neighbor")
        with self._runner() as runner:
            if out is None:
                return titled.add_to_frame(similar(model, axis, ids, query, runner).to_pandas())
            batches = [ids]
            if ids is None:
                everyone, size = model.sides[axis].ids.values, max(_ROWS_AT_ONCE // query.n, 1)
                batches = [
                    everyone[first : first + size] for first in range(0, len(everyone), size)
                ]
            with open_destination(out, storage_options, [titles]) as write:
                for batch in batches:
                    neighbors = similar(model, axis, batch, query, runner)
                    write(titled.add_to_table(neighbors.to_arrow()))
            return None
