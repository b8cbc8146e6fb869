"""The table that `explain` returns, for a known user or a visitor."""

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from bsvd_dask.engine.resources import Resources
from bsvd_dask.errors import InputError
from bsvd_dask.model.model import Model
from bsvd_dask.recommender.arguments import RatingsLike, optional_ratings
from bsvd_dask.serving.batches import one_user
from bsvd_dask.serving.explain import explain
from bsvd_dask.serving.listing import labels_or_none
from bsvd_dask.serving.lookup import locate, select_ids
from bsvd_dask.serving.queries import ListOptions, make_query, require_blend
from bsvd_dask.serving.visitor import as_visitor, read_visit


def _item_row(model: Model, item: object) -> int:
    """Return the row of one item, which the model must know."""
    if item is None or is_list_like(item):
        raise InputError(f"item must be one id, not a {type(item).__name__}.", "item")
    (row,) = locate(model.items.ids, item, "item").rows
    if row < 0:
        raise InputError(f"The model has not seen the item {item!r}. Check the id, or fold it in.")
    return int(row)


def explanation(
    model: Model,
    user: object,
    item: object,
    options: ListOptions,
    limit: int | None,
    history: RatingsLike | None,
    resources: Resources,
) -> pd.DataFrame:
    """Return the `limit` items of `user` that add most to the score of `item`.

    Without a limit, these are all of the user's items, and a last row for the rest of the score.
    """
    visit = read_visit(model, user, "user") if user is None or is_list_like(user) else None
    query = make_query(model, options, visit=visit)
    require_blend(query, "An explanation")
    row = _item_row(model, item)
    if visit is not None:
        model, batch = as_visitor(model, visit)
    else:
        with resources.open() as runner:
            selection = select_ids(model.users, user, "user")
            batch = one_user(model, selection, optional_ratings(history, model), runner)
    found = explain(model, batch, row, query)
    items: np.ndarray | pd.Series
    if limit is None:
        items = labels_or_none(model.items, np.append(found.items, -1))
        values = np.append(found.contributions, found.rest)
    else:
        items, values = model.items.labels[found.items[:limit]], found.contributions[:limit]
    return pd.DataFrame({"item": items, "contribution": values})
