"""Removing users and items from a fitted model, with all their ratings."""

from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError
from bsvd_dask.factors.part import with_stored_prior
from bsvd_dask.features.part import in_catalogue
from bsvd_dask.model.change import Change
from bsvd_dask.model.model import Model
from bsvd_dask.model.reindex import keep_rows
from bsvd_dask.updates.merge import with_counts
from bsvd_dask.updates.update import Outcome, UpdateReport, learn

# The model without some rows, the change that its other rows must learn, and the ratings removed.
_Removal: TypeAlias = tuple[Model, Change | None, int]


def _keep(model: Model, users: np.ndarray, items: np.ndarray) -> Model:
    """Return the model with only the rows that two masks mark."""
    if not (model.users.counts[users].any() and model.items.counts[items].any()):
        raise InputError("That would forget every rating. Delete the model instead.")
    model = keep_rows(keep_rows(model, 0, users), 1, items)
    for axis, kept in enumerate((users, items)):
        for part in () if kept.all() else model.parts:
            model = model.with_part(part.after_forgetting(model, axis))
    return model


def _remove_rows(before: Model, keep_users: np.ndarray, keep_items: np.ndarray) -> _Removal:
    """Remove rows from a model without its ratings. The others catch up at the next update."""
    # An upper bound: a rating whose user and item both go counts twice.
    n_removed = int(before.users.counts[~keep_users].sum() + before.items.counts[~keep_items].sum())
    drift = before.drift.plus(n_removed)
    drift = drift._replace(uncounted_items=drift.uncounted_items + int((~keep_items).sum()))
    return replace(_keep(before, keep_users, keep_items), drift=drift), None, n_removed


def _remove_ratings(
    before: Model, rated: CSR, keep_users: np.ndarray, keep_items: np.ndarray, runner: Runner
) -> _Removal:
    """Remove rows from a model that keeps its ratings, `rated`."""
    forgotten = np.flatnonzero(~keep_users), np.flatnonzero(~keep_items)
    remaining = rated.where(np.repeat(keep_users, rated.counts) & keep_items[rated.indices])
    # A row stays if it still has ratings, or has features. If no rating is left at all, no user
    # stays, and `_keep` refuses.
    keep_users &= in_catalogue(before, 0) & bool(len(remaining.indices))
    keep_items &= in_catalogue(before, 1)
    keep_items[remaining.indices] = True
    model = with_stored_prior(before).with_side(0, replace(before.users, rated=remaining))
    model = _keep(model, keep_users | (remaining.counts > 0), keep_items)

    assert model.users.rated is not None
    reread = partial(UserMatrix.of, model.users.rated, model.shape[1])
    by_user = reread(runner.local)
    counts = by_user.counts, by_user.column_counts()
    per_user, per_item = abs(model.users.counts - counts[0]), abs(model.items.counts - counts[1])
    n_removed = len(rated.indices) - len(remaining.indices)
    model = replace(with_counts(model, *counts), drift=model.drift.plus(n_removed))
    size = model.drift.changed - before.drift.changed
    return model, Change(before, by_user, reread, per_user, per_item, size, forgotten), n_removed


def forget(before: Model, users: np.ndarray, items: np.ndarray, runner: Runner) -> Outcome:
    """Remove the rows `users` and `items`.

    If the model keeps its ratings, the rows that lost some are solved again. A row that is left
    with neither ratings nor features goes too, as it would in a new fit.
    """
    if not len(users) and not len(items):
        return learn(before, None, UpdateReport(), None, runner)
    keep_users, keep_items = (np.ones(n, bool) for n in before.shape)
    keep_users[users], keep_items[items] = False, False
    if (rated := before.users.rated) is None:
        model, change, n_removed = _remove_rows(before, keep_users, keep_items)
    else:
        model, change, n_removed = _remove_ratings(before, rated, keep_users, keep_items, runner)
    return learn(model, change, UpdateReport(n_removed, n_removed), None, runner)
