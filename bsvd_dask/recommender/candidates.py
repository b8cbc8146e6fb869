"""The methods that score items which the caller names: `rerank` and `explain`."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from bsvd_dask import checks
from bsvd_dask.data.encoded import MAX_IDS
from bsvd_dask.errors import InputError
from bsvd_dask.inference.batches import UserBatch, one_user
from bsvd_dask.inference.explain import explain
from bsvd_dask.inference.listing import labels_or_none
from bsvd_dask.inference.popularity import steered
from bsvd_dask.inference.predict import pair_options
from bsvd_dask.inference.queries import (
    locate,
    make_query,
    need_list_model,
    select_ids,
    with_steering,
)
from bsvd_dask.inference.recommend import as_visitor
from bsvd_dask.inference.rerank import Reranking
from bsvd_dask.io.location import PathLike, StorageOptions
from bsvd_dask.io.sources import open_source
from bsvd_dask.model.model import Model
from bsvd_dask.recommender.arguments import Destination, RatingsLike, as_table, optional_ratings
from bsvd_dask.recommender.state import RecommenderState
from bsvd_dask.recommender.tables import Titles, deliver_lists


def _item_row(model: Model, item: object) -> int:
    """Return the row of one item, which the model must know."""
    if item is None or is_list_like(item):
        raise InputError(f"item must be one id, not a {type(item).__name__}.", "item")
    (row,) = locate(model.items, item, "item").rows
    if row < 0:
        raise InputError(f"The model has not seen the item {item!r}. Check the id, or fold it in.")
    return int(row)


class CandidateMethods(RecommenderState):
    """The part of `Recommender` that ranks given items, and says why they score as they do."""

    def rerank(
        self,
        X: RatingsLike,
        n: int | None = None,
        *,
        by: str | None = None,
        popularity: float | None = None,
        reasons: bool = False,
        exclude_seen: bool = False,
        history: RatingsLike | None = None,
        at: object = None,
        titles: PathLike | None = None,
        out: Destination | None = None,
        storage_options: StorageOptions | None = None,
    ) -> pd.DataFrame | None:
        """Order each user's own candidates. The rows and their scores are those of `recommend`.

        `X` holds pairs of user and item, in anything that `predict` takes. A repeated pair counts
        once. Users come in the order of their ids, each with their best `n` candidates, or all.
        An item that the model has not seen is scored as one that nobody has, with a warning.

        The other options are those of `recommend`, but seen items stay by default.
        """
        model = self._fitted()
        query = make_query(model, MAX_IDS if n is None else n, by, at=at)
        query = with_steering(model, query, popularity, reasons=reasons)
        query = query._replace(exclude_seen=exclude_seen)
        titled = Titles.read(titles, model.items.ids, "item")
        with self._runner() as runner:
            source = open_source(as_table(X), pair_options(model))
            lists = Reranking(model, source, query, optional_ratings(history, model), runner)
            return deliver_lists(lists, titled, out, storage_options, titles)

    def explain(
        self,
        user: object,
        item: object,
        n: int | None = 5,
        *,
        popularity: float | None = None,
        history: RatingsLike | None = None,
        at: object = None,
        titles: PathLike | None = None,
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
        popularity, history, at, titles
            As for `recommend`.
        """
        model = self._fitted()
        query = with_steering(model, make_query(model, 1, None, at=at), popularity)
        need_list_model(query, "An explanation")
        limit = None if n is None else checks.whole("n", n, 1)
        row, titled = _item_row(model, item), Titles.read(titles, model.items.ids, "item")
        if user is None or isinstance(user, Mapping) or is_list_like(user):
            model, batch = as_visitor(model, user)
        else:
            batch = self._batch_of_user(model, user, history)
        found = explain(steered(model, query.popularity), batch, row, query)
        items: np.ndarray | pd.Series
        if limit is None:
            items = labels_or_none(model.items, np.append(found.items, -1))
            values = np.append(found.contributions, found.rest)
        else:
            items, values = model.items.labels[found.items[:limit]], found.contributions[:limit]
        return titled.add_to_frame(pd.DataFrame({"item": items, "contribution": values}))

    def _batch_of_user(self, model: Model, user: object, history: RatingsLike | None) -> UserBatch:
        """Return a batch of one user, with their ratings from the model and from `history`."""
        with self._runner() as runner:
            selection = select_ids(model.users, user, "user")
            return one_user(model, selection, optional_ratings(history, model), runner)
