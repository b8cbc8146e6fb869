"""Removing users and items from a fitted model, with all their ratings."""

from dataclasses import replace

import numpy as np

from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError
from bsvd_dask.model.model import Model
from bsvd_dask.model.reindex import keep_rows
from bsvd_dask.training.refit import Refit, kept_ratings_for_refit, refit_reason
from bsvd_dask.training.update import Outcome, UpdateReport, learn
from bsvd_dask.training.update_merge import Changes, with_counts


def _keep(model: Model, users: np.ndarray, items: np.ndarray) -> Model:
    """Return the model with only the rows that two masks mark."""
    if not (model.users.counts[users].any() and model.items.counts[items].any()):
        raise InputError("That would forget every rating. Delete the model instead.")
    return keep_rows(keep_rows(model, 0, users), 1, items)


def _forget_without_ratings(
    before: Model, keep_users: np.ndarray, keep_items: np.ndarray
) -> Outcome:
    """`forget` for a model without its ratings. The other rows catch up at the next update."""
    # An upper bound: a rating whose user and item both go counts twice.
    n_removed = int(before.users.counts[~keep_users].sum() + before.items.counts[~keep_items].sum())
    drift = before.drift.plus(n_removed)
    drift = drift._replace(uncounted_items=drift.uncounted_items + int((~keep_items).sum()))
    model = replace(_keep(before, keep_users, keep_items), drift=drift)
    if not keep_users.all() and model.lists is not None:
        # A pair of neighbours that only one user has in common can reveal that user's history.
        # Without the ratings it is not known whose it is, so all such pairs go.
        model = model.with_lists(model.lists.without_single_users())
    return Outcome(model, UpdateReport(n_ratings=n_removed, changed_ratings=n_removed))


def forget(before: Model, users: np.ndarray, items: np.ndarray, runner: Runner) -> Outcome:
    """Remove the rows `users` and `items`.

    If the model keeps its ratings, the rows that lost some are solved again. A row that is left
    with neither ratings nor features goes too, as it would in a new fit.
    """
    if not len(users) and not len(items):
        return Outcome(before, UpdateReport())
    keep_users, keep_items = (np.ones(n, bool) for n in before.shape)
    keep_users[users], keep_items[items] = False, False
    if (rated := before.users.rated) is None:
        return _forget_without_ratings(before, keep_users, keep_items)

    remaining = rated.where(np.repeat(keep_users, rated.counts) & keep_items[rated.indices])
    # A row stays if it still has ratings, or has features. If no rating is left at all, no user
    # stays, and `_keep` refuses.
    keep_users &= before.users.in_catalogue & bool(len(remaining.indices))
    keep_items &= before.items.in_catalogue
    keep_items[remaining.indices] = True
    model = before.with_stored_prior().with_side(0, replace(before.users, rated=remaining))
    model = _keep(model, keep_users | (remaining.counts > 0), keep_items)

    assert model.users.rated is not None
    by_user = UserMatrix.of(model.users.rated, model.shape[1], runner.local)
    user_counts, item_counts = by_user.counts, by_user.column_counts()
    changes = Changes(abs(model.users.counts - user_counts), abs(model.items.counts - item_counts))
    n_removed = len(rated.indices) - len(remaining.indices)
    model = replace(with_counts(model, user_counts, item_counts), drift=model.drift.plus(n_removed))
    reason = refit_reason(model, by_user)
    report = UpdateReport(n_ratings=n_removed, changed_ratings=n_removed, refit_reason=reason)
    if reason is not None:
        return Outcome(Refit(reason, kept_ratings_for_refit(model)), report)
    items_that_lost_ratings = changes.per_item > 0
    return learn(model, before, by_user, changes, report, exposed=items_that_lost_ratings)
