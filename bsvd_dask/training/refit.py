"""Deciding when an update needs a fit from scratch, and gathering the ratings for that fit."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.input_report import PendingReport
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.graph import Graph
from bsvd_dask.engine.resources import Resources
from bsvd_dask.engine.runner import Runner
from bsvd_dask.io.chunk import Source
from bsvd_dask.kernels.cpu.sorting import bincount, take
from bsvd_dask.model.model import Model
from bsvd_dask.model.reindex import subset_ids

# Each limit is a share of all the ratings.
_MAX_CHANGED = 0.1  # but see `max_changes`
_MAX_OUT_OF_RANGE = 0.0005  # half the tail that a fit may treat as outliers
_MAX_NEW_CATALOGUE = 0.0001

_MAX_CATALOGUE_GROWTH = 0.04  # a row is growing if it gains this share more than twice the average
_LARGE = 2_000_000  # ratings; a fit to fewer takes well under a second
_FEW_CHANGES = 300

# Below these sizes, a fit would find no structure in a new catalogue either.
_MIN_CATALOGUE_RATINGS = 20
_MIN_CATALOGUE_ITEM_RATINGS = 3


class Refit(NamedTuple):
    """The decision to fit from scratch."""

    reason: str
    ratings: Ratings  # all of them, as they stand now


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
    else. Such a group needs directions of its own in the factors and in the top-N model, and only a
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


def refit_reason(model: Model, by_user: UserMatrix) -> str | None:
    """Say why `model` needs a full fit to its ratings `by_user`, or return None if it does not."""
    if model.events is not None:  # list_update.py fits such a model anew by itself
        return None
    total, drift = int(model.users.counts.sum()), model.drift
    if drift.out_of_range > _MAX_OUT_OF_RANGE * total:
        low, high = model.clip_bounds or model.bounds
        return f"{drift.out_of_range:,} ratings lie outside the fitted range, {low:g} to {high:g}"
    if drift.changed > max_changes(total):
        return (
            f"the changes since the last fit amount to {drift.changed / total:.1%} of the ratings"
        )
    size = _new_catalogue_size(model, by_user)
    if size >= max(_MIN_CATALOGUE_RATINGS, _MAX_NEW_CATALOGUE * total):
        return f"{size:,} ratings are of a new catalogue that has little link to the rest"
    return None


def _to_columns(
    ratings: CSR, user_codes: np.ndarray, item_codes: np.ndarray, time_unit: float | None
) -> RatingColumns:
    times = None if time_unit is None or ratings.times is None else ratings.times / time_unit
    users, items = np.repeat(user_codes, ratings.counts), take(item_codes, ratings.indices)
    return RatingColumns(users, items, ratings.data, times)


def _encode(model: Model, by_user: UserMatrix) -> EncodedRatings:
    """Return the ratings as a fit reads them. Rows that have none are left out."""
    runner, graph, slices = by_user.runner, Graph(), by_user.slices
    counts = by_user.counts
    user_ids, user_codes = subset_ids(model.users.ids, counts > 0)
    item_ids, item_codes = subset_ids(model.items.ids, by_user.column_counts() > 0)
    unit = None if model.time_binning is None else model.time_binning.unit
    sizes = [int(counts[batch].sum()) for batch in slices]
    filled = np.flatnonzero(sizes)
    inputs = [
        [by_user.parts[n] for n in filled],
        runner.send(user_codes[slices[n]].astype(np.uint32) for n in filled),
    ]
    tasks = graph.each(_to_columns, inputs, *runner.send([item_codes.astype(np.uint32)]), unit)
    parts = runner.persist(graph, tasks)
    return EncodedRatings((user_ids, item_ids), parts, [sizes[n] for n in filled], unit is not None)


def ratings_for_refit(
    model: Model, read: Callable[[Runner], UserMatrix], history: Ratings | None = None
) -> Ratings:
    """Return the input of a fit, whose ratings come from calling `read` with the fit's runner.

    `read` gives all ratings by user, in the model's numbering. If they come from a `history` that a
    cluster's workers read, they stay on those workers.
    """
    origin = Source("the model's ratings", ())
    if history is not None:
        origin = replace(history.origin, lazy=history.lazy)
    return Ratings(
        origin, lambda runner: _encode(model, read(runner)), Resources(), PendingReport()
    )


def kept_ratings_for_refit(model: Model) -> Ratings:
    """Return the ratings that the model keeps, as the input of a fit."""
    rated = model.users.rated
    assert rated is not None
    return ratings_for_refit(model, lambda runner: UserMatrix.of(rated, model.shape[1], runner))
