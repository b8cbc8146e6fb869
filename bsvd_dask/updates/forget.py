"""Removing users and items from a fitted model, with all their ratings."""

from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError
from bsvd_dask.model.model import Model
from bsvd_dask.model.reindex import keep_rows
from bsvd_dask.updates.merge import Change, with_counts
from bsvd_dask.updates.update import Outcome, UpdateReport, learn

# The model without some rows, the change that its other rows must learn, and the ratings removed.
_Removal: TypeAlias = tuple[Model, Change | None, int]


def _keep(model: Model, users: np.ndarray, items: np.ndarray) -> Model:
    """Return the model with only the rows that two masks mark."""
    if not (model.users.counts[users].any() and model.items.counts[items].any()):
        raise InputError("That would forget every rating. Delete the model instead.")
    return keep_rows(keep_rows(model, 0, users), 1, items)


def _remove_rows(before: Model, keep_users: np.ndarray, keep_items: np.ndarray) -> _Removal:
    """Remove rows from a model without its ratings. The others catch up at the next update."""
    # An upper bound: a rating whose user and item both go counts twice.
    n_removed = int(before.users.counts[~keep_users].sum() + before.items.counts[~keep_items].sum())
    drift = before.drift.plus(n_removed)
    drift = drift._replace(uncounted_items=drift.uncounted_items + int((~keep_items).sum()))
    model = replace(_keep(before, keep_users, keep_items), drift=drift)
    if not keep_users.all() and model.lists is not None:
        # A pair of neighbours that only one user has in common can reveal that user's history.
        # Without the ratings it is not known whose it is, so all such pairs go.
        model = model.with_lists(model.lists.without_single_users())
    return model, None, n_removed


def _remove_ratings(
    before: Model, rated: CSR, keep_users: np.ndarray, keep_items: np.ndarray, runner: Runner
) -> _Removal:
    """Remove rows from a model that keeps its ratings, `rated`."""
    forgotten = np.flatnonzero(~keep_users), np.flatnonzero(~keep_items)
    remaining = rated.where(np.repeat(keep_users, rated.counts) & keep_items[rated.indices])
    # A row stays if it still has ratings, or has features. If no rating is left at all, no user
    # stays, and `_keep` refuses.
    keep_users &= before.users.in_catalogue & bool(len(remaining.indices))
    keep_items &= before.items.in_catalogue
    keep_items[remaining.indices] = True
    model = before.with_stored_prior().with_side(0, replace(before.users, rated=remaining))
    model = _keep(model, keep_users | (remaining.counts > 0), keep_items)

    assert model.users.rated is not None
    reread = partial(UserMatrix.of, model.users.rated, model.shape[1])
    by_user = reread(runner.local)
    counts = by_user.counts, by_user.column_counts()
    per_user, per_item = abs(model.users.counts - counts[0]), abs(model.items.counts - counts[1])
    n_removed = len(rated.indices) - len(remaining.indices)
    model = replace(with_counts(model, *counts), drift=model.drift.plus(n_removed))
    size = model.drift.changed - before.drift.changed
    return model, Change(by_user, reread, per_user, per_item, size, forgotten), n_removed


def forget(before: Model, users: np.ndarray, items: np.ndarray, runner: Runner) -> Outcome:
    """Remove the rows `users` and `items`.

    If the model keeps its ratings, the rows that lost some are solved again. A row that is left
    with neither ratings nor features goes too, as it would in a new fit.
    """
    if not len(users) and not len(items):
        return learn(before, before, None, UpdateReport(), None, runner)
    keep_users, keep_items = (np.ones(n, bool) for n in before.shape)
    keep_users[users], keep_items[items] = False, False
    if (rated := before.users.rated) is None:
        model, change, n_removed = _remove_rows(before, keep_users, keep_items)
    else:
        model, change, n_removed = _remove_ratings(before, rated, keep_users, keep_items, runner)
    return learn(model, before, change, UpdateReport(n_removed, n_removed), None, runner)
