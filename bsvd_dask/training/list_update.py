"""Keeping the top-N model up to date between fits.

A user's lists follow their history by themselves. The items need care:

- Popularity and trends are counted again.
- An item whose number of users has changed much, as a new item's has, gets new rows of V and R
  from the histories of its users (folding-in; Berry, Dumais and O'Brien 1995).
- Once a few percent of all pairs have changed, the whole top-N model is fitted anew.
"""

from dataclasses import replace

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.engine.runner import Runner
from bsvd_dask.kernels.memory import aligned_columns
from bsvd_dask.model.confidence import Confidence
from bsvd_dask.model.list_model import ListModel
from bsvd_dask.model.model import Model
from bsvd_dask.training.histories import Histories
from bsvd_dask.training.list_fit import fit_lists, with_current_popularity
from bsvd_dask.training.list_matrix import Eigenpairs, NormalizedMatrix, row_limit

_MAX_CHANGED_SHARE = 0.04  # of all pairs
_STALE_GROWTH = 0.2  # an item is stale once its number of users is off by more than this share


def _refresh(
    lists: ListModel, items: np.ndarray, counts: np.ndarray, users: Histories, limit: int
) -> ListModel:
    """Compute the rows of some ascending `items`, which now have `counts` users each.

    `users` must hold everyone who has one of them.
    """
    n_items, options, all_counts = len(lists.counts), lists.options, lists.counts.copy()
    all_counts[items] = counts
    faded = options.half_life if isinstance(options.half_life, float) else None
    matrix = NormalizedMatrix.of(
        users,
        lists.confidence._replace(half_life=faded),  # a calibrated half-life acts only on scores
        all_counts,
        settings=lists.settings,
        limit=limit,
        seed=options.seed,
    )
    vectors, values = aligned_columns(lists.vectors), lists.eigenvalues
    vectors[items] = matrix.project(items, Eigenpairs(lists.vectors, values))
    n_neighbors = options.n_neighbors if lists.settings.sparse else 0
    rows = matrix.neighbors(items, n_neighbors, Eigenpairs(vectors, values))
    own = CSR.join(n_items, [rows], [items])

    # R is nearly symmetric, so the other items also get their side of each of these entries.
    is_refreshed = np.zeros(n_items, bool)
    is_refreshed[items] = True
    old = lists.neighbors
    others = old.take(np.where(is_refreshed, -1, np.arange(n_items)))
    neighbors = others.merged(own.transposed(n_items).merged(own))
    return replace(lists, vectors=vectors, neighbors=neighbors, counts=all_counts)


def needs_refit(lists: ListModel, n_changed: float, n_pairs: int) -> bool:
    """Whether `n_changed` further pairs make `update_lists` fit the top-N model anew."""
    return lists.n_changes + n_changed > _MAX_CHANGED_SHARE * n_pairs


def update_lists(
    model: Model, histories: Histories, n_changed: float, exposed: np.ndarray | None = None
) -> Model:
    """Bring a model's lists up to date with `histories`, in which `n_changed` pairs have changed.

    `exposed` marks items whose rows must be computed again, because they tell of a forgotten user.
    """
    if (lists := model.lists) is None:
        return model
    if needs_refit(lists, n_changed, histories.n_entries):
        confidence = Confidence(model.events is not None, model.mean, model.scale)
        model = model.with_side(0, replace(model.users, svd_vectors=None))
        return model.with_lists(fit_lists(histories, confidence, lists.options))

    if lists.confidence.now is not None and (period := histories.period()) is not None:
        lists = replace(lists, confidence=lists.confidence._replace(now=period.end))
    counts = histories.item_counts(lists.confidence)
    is_stale = np.abs(counts.users - lists.counts) > _STALE_GROWTH * lists.counts
    if len(items := np.flatnonzero(is_stale if exposed is None else is_stale | exposed)):
        users, limit = histories.with_any_of(items), row_limit(histories.counts)
        lists = _refresh(lists, items, counts.users[items], users, limit)
    lists = with_current_popularity(lists, histories, counts)
    return model.with_lists(lists.after_changes(n_changed))


def fold_into_lists(model: Model, added: CSR, runner: Runner) -> Model:
    """Give the items that fold-in has just added their rows. `added` has the pairs that it used.

    Without kept ratings, only `added` is known of their users, until the next update.
    """
    if (lists := model.lists) is None or not len(added.indices):
        return model
    n_items = model.shape[1]
    of_new_items = added.where(lists.counts[added.indices] == 0)
    if len(items := np.unique(of_new_items.indices).astype(np.int64)):
        rated = added if model.users.rated is None else model.users.rated
        users = Histories.of(rated.take(np.flatnonzero(of_new_items.counts)), n_items, runner.local)
        counts, likes = users.item_counts(lists.confidence), lists.likes.copy()
        likes[items] = counts.likes[items]
        refreshed = _refresh(
            lists, items, counts.users[items], users, row_limit(model.users.counts)
        )
        # Rows from partial histories keep their count of zero, so that an update makes them again.
        lists = (
            refreshed if model.users.rated is not None else replace(refreshed, counts=lists.counts)
        )
        return model.with_lists(replace(lists, likes=likes).after_changes(len(added.indices)))
    return replace(model, lists=lists.after_changes(len(added.indices)))
