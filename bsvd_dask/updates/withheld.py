"""Pairs that a model has not learnt, but that its users have seen: a held-out test set, say."""

from dataclasses import replace

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.io.ids import Ids
from bsvd_dask.model.model import Model


def withhold(model: Model, ids: tuple[Ids, Ids], users: np.ndarray, items: np.ndarray) -> Model:
    """Return the model with more pairs in `Side.withheld`. Pairs with an unknown id are dropped.

    `users` and `items` are the pairs' codes in `ids[0]` and `ids[1]`.
    """
    rows = model.users.ids.locate(ids[0].values)[users]
    columns = model.items.ids.locate(ids[1].values)[items]
    known = (rows >= 0) & (columns >= 0)
    pairs = rows[known].astype(np.uint32), columns[known].astype(np.uint32)
    added = CSR.from_coo(model.shape, (*pairs, np.zeros(len(pairs[0]), np.float32))).distinct()
    earlier = model.users.withheld
    withheld = added if earlier is None else earlier.merged(added)
    return model.with_side(0, replace(model.users, withheld=withheld))


def carry_withheld(old: Model, new: Model) -> Model:
    """Give a model that was fitted anew the withheld pairs of the one that it replaces."""
    if (pairs := old.users.withheld) is None:
        return new
    return withhold(new, (old.users.ids, old.items.ids), pairs.rows, pairs.indices)
