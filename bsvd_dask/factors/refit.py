"""When the factors have become too stale to update, and the whole model is fitted anew."""

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.factors.part import Factors
from bsvd_dask.kernels.cpu.sorting import bincount
from bsvd_dask.model.change import Change
from bsvd_dask.model.model import Model

# These limits are shares of all the ratings.
_MAX_CHANGED = 0.1  # `max_changes` lowers it for a small model.
_MAX_OUT_OF_RANGE = 0.0005  # This is half the tail that a fit may treat as outliers.
_MAX_NEW_CATALOGUE = 0.0001

_LARGE = 2_000_000  # A fit to fewer ratings than this takes well under a second.
_FEW_CHANGES = 300
# A row is growing if it gains this share more than twice the average.
_MAX_CATALOGUE_GROWTH = 0.04
# Below these sizes, a fit would find no structure in a new catalogue either.
_MIN_CATALOGUE_RATINGS = 20
_MIN_CATALOGUE_ITEM_RATINGS = 3


def _items_of_detached_users(
    ratings: CSR, is_growing_user: np.ndarray, is_growing_item: np.ndarray
) -> np.ndarray:
    """Return the item of each rating that a detached user gave to a growing item.

    A detached user is a growing one with several ratings of growing items, which make up more than
    half of their ratings. The masks mark the rows and the columns that are growing.
    """
    own = ratings.take(np.flatnonzero(is_growing_user))
    of_growing = own.where(is_growing_item[own.indices])
    detached = (of_growing.counts > 1) & (2 * of_growing.counts > own.counts)
    return of_growing.take(np.flatnonzero(detached)).indices


def _new_catalogue_size(model: Model, by_user: UserMatrix) -> int:
    """Count the ratings of any new catalogue: a nearly disconnected part of the user-item graph.

    It consists of new or fast-growing items, rated by new or fast-growing users who rate little
    else. Such a group needs directions of its own in the factors and in the list model, and only a
    fit finds those. So it is judged by its own growth, however small a share of all ratings that
    is.
    """
    users, items = model.sides
    if users.fitted_counts is None or items.fitted_counts is None:
        return 0
    usual_growth = max(users.counts.sum() / max(users.fitted_counts.sum(), 1) - 1, 0)
    limit = 1 + _MAX_CATALOGUE_GROWTH + 2 * usual_growth
    is_growing_user = users.counts > limit * users.fitted_counts
    found = by_user.compute(
        _items_of_detached_users,
        *by_user.runner.send([items.counts > limit * items.fitted_counts]),
        each=by_user.runner.send(is_growing_user[rows] for rows in by_user.slices),
    )
    counts, gained = (
        bincount(np.concatenate(found), len(items.ids)),
        items.counts - items.fitted_counts,
    )
    detached = (counts >= _MIN_CATALOGUE_ITEM_RATINGS) & (2 * counts > gained)
    return int(counts[detached].sum())


def max_changes(n_ratings: int) -> float:
    """Return how many changes a model of `n_ratings` may take in between two fits.

    The share falls with the size, since a small model is quick to fit and is moved further by each
    rating. A few changes are always allowed, unless they are a large share.
    """
    limit = _MAX_CHANGED * n_ratings
    return min(limit, max(limit * n_ratings / _LARGE, _FEW_CHANGES))


def refit_reason(model: Model, change: Change) -> str | None:
    """Say why the factors cannot learn `change` by an update, or return None if they can."""
    total, drift = int(model.users.counts.sum()), model.drift
    if drift.out_of_range > _MAX_OUT_OF_RANGE * total:
        low, high = model[Factors].clip_bounds or model[Factors].bounds
        return f"{drift.out_of_range:,} ratings lie outside the fitted range, {low:g} to {high:g}"
    if drift.changed > max_changes(total):
        return (
            f"the changes since the last fit amount to {drift.changed / total:.1%} of the ratings"
        )
    size = _new_catalogue_size(model, change.by_user)
    if size >= max(_MIN_CATALOGUE_RATINGS, _MAX_NEW_CATALOGUE * total):
        return f"{size:,} ratings are of a new catalogue that has little link to the rest"
    return None
