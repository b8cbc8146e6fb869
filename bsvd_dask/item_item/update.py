"""Keeping the list model up to date between fits.

Nothing is stored for users, since their lists are computed from their histories. For items:

- Likes and trends are counted again.
- A new or rare item whose number of users has changed gets new rows of V, R and F from the
  histories of its users (folding-in; Berry, Dumais and O'Brien 1995). An established item keeps its
  rows: R is a small difference of large numbers there, which is right only for the G that V came
  from.
- The weights stay.

`refit_reason` decides when that no longer suffices, and the whole list model is fitted anew.
"""

from dataclasses import replace

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.period import period_of
from bsvd_dask.data.time_units import SECONDS_A_DAY
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.runner import Runner
from bsvd_dask.item_item.histories import item_counts, partitions_for
from bsvd_dask.item_item.matrix import Eigenpairs, NormalizedMatrix, RowLimits, row_limit
from bsvd_dask.item_item.older_files import ALWAYS_STALE
from bsvd_dask.item_item.outliers import without_outliers
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.item_item.transitions import gather_sequences, sequence_limit, transitions
from bsvd_dask.item_item.trends import trend_sums, trends_from
from bsvd_dask.kernels.memory import aligned_columns
from bsvd_dask.model.change import Change
from bsvd_dask.model.model import Model

_STALE_GROWTH = 0.2  # An item is stale once its number of users is off by more than this share.
_ESTABLISHED = 20  # An item with at least this many users is established.
# The list model is fitted anew once this share of all pairs has changed.
_MAX_CHANGED_PAIRS = 0.04
# It is also fitted anew once its stale established items exceed this number and this share of all.
_MAX_OUTGROWN, _MAX_OUTGROWN_SHARE = 10, 0.01
# What is trending, and the weights that suit it, change from day to day. So a log with times of at
# most this many pairs, whose fit takes about a second, is fitted anew after half a day.
_SMALL_LOG, _MAX_AGE = 2**20, SECONDS_A_DAY / 2


def _matrix(
    lists: ListModel, counts: np.ndarray, users: UserMatrix, limits: RowLimits
) -> NormalizedMatrix:
    """Return the rows of B for `users`, as a fit would make them for items with these `counts`."""
    confidence, options = lists.confidence, lists.options
    return NormalizedMatrix.of(
        users, confidence, counts, settings=lists.settings, limits=limits, seed=options.seed
    )


def _with_links(matrix: CSR, items: np.ndarray, rows: CSR, columns: CSR) -> CSR:
    """Return `matrix` with new `rows` for `items`, and with the entries of their `columns`.

    `columns` has a row for each of `items` too. The matrix is copied only once.
    """
    n_items, touched = len(matrix), np.union1d(items, columns.indices)
    own, transposed = (CSR.join(n_items, [each], [items]) for each in (rows, columns))
    added = transposed.transposed(n_items).merged(own).take(touched)
    changed = matrix.take(np.where(np.isin(touched, items), -1, touched)).merged(added)
    return matrix.with_rows(touched, changed)


def _fold_in_items(
    lists: ListModel, items: np.ndarray, counts: np.ndarray, users: UserMatrix, limits: RowLimits
) -> ListModel:
    """Return `lists` with new rows of V and R for some ascending `items`, by folding-in.

    `counts` are those items' numbers of users. `users` must hold everyone who has one of them, and
    `limits` are those of all users.
    """
    all_counts = lists.counts.copy()
    all_counts[items] = counts
    matrix = _matrix(lists, all_counts, users, limits)
    vectors, values = aligned_columns(lists.vectors), lists.eigenvalues
    vectors[items] = matrix.project(items, Eigenpairs(lists.vectors, values))
    rows = matrix.neighbors(items, lists.n_neighbors, Eigenpairs(vectors, values))
    # R is nearly symmetric, so the other items also get their side of each of these entries.
    neighbors = _with_links(lists.neighbors, items, rows, rows)
    return replace(lists, vectors=vectors, neighbors=neighbors, counts=all_counts)


def _with_transitions_of(
    lists: ListModel, items: np.ndarray, users: UserMatrix, limit: int
) -> ListModel:
    """Return `lists` with new rows and columns of F for `items`, as `_fold_in_items` takes them."""
    latest = gather_sequences(users, limit, lists.confidence)
    rows, columns = (
        transitions(latest, lists.counts, items, users.runner.local, backward=backward)
        for backward in (False, True)
    )
    return replace(lists, transitions=_with_links(lists.transitions, items, rows, columns))


def _stale_items(lists: ListModel, counts: np.ndarray) -> np.ndarray:
    """Mark the items whose rows were computed for numbers of users far from `counts`."""
    is_stale: np.ndarray = np.abs(counts - lists.counts) > _STALE_GROWTH * lists.counts
    return is_stale


def refit_reason(model: Model, change: Change) -> str | None:
    """Say why the list model cannot learn `change` by an update, or return None if it can."""
    lists = model[ListModel]
    if lists.n_changes >= ALWAYS_STALE:
        return "an older version fitted the lists"
    share = (lists.n_changes + change.size) / model.users.counts.sum()
    if share > _MAX_CHANGED_PAIRS:
        return f"the changes since the last fit amount to {share:.0%} of the pairs"
    if lists.fitted_until is not None and change.by_user.n_entries <= _SMALL_LOG:
        period = period_of(change.by_user)
        if period is not None and period.end - lists.fitted_until > _MAX_AGE:
            return "the log has moved on by over half a day, and is small enough to fit daily"
    established = lists.counts >= _ESTABLISHED
    counts = model.items.counts
    if lists.confidence.events:  # whose pairs may count less than 1
        counts = item_counts(change.by_user, lists.confidence).users
    n_outgrown = np.count_nonzero(established & _stale_items(lists, counts))
    if n_outgrown > max(_MAX_OUTGROWN, _MAX_OUTGROWN_SHARE * len(established)):
        return f"{n_outgrown:,} established items have gained or lost a fifth of their users"
    return None


def update_lists(lists: ListModel, change: Change) -> ListModel:
    """Return `lists` brought up to date with `change`."""
    timed = lists.confidence.now is not None
    histories, period, _ = without_outliers(change.by_user, lists.confidence, timed=timed)
    if period is not None:
        lists = replace(lists, confidence=lists.confidence._replace(now=period.end))
    counts = item_counts(histories, lists.confidence)
    is_stale = _stale_items(lists, counts.users)
    is_rare = np.minimum(lists.counts, counts.users) < _ESTABLISHED
    if len(items := np.flatnonzero(is_stale & is_rare)):
        users, limits = histories.with_any_of(items), RowLimits.of(histories, lists.confidence)
        lists = _fold_in_items(lists, items, counts.users[items], users, limits)
        if lists.knows_order:
            limit = sequence_limit(histories.counts, histories.n_items)
            lists = _with_transitions_of(lists, items, users, limit)
    if lists.knows_order:
        arguments = histories.n_items, lists.confidence, period, lists.trend_half_life
        lists = replace(lists, **trends_from(histories.reduce(trend_sums, *arguments)))
    return replace(lists, likes=counts.likes, n_changes=lists.n_changes + change.size)


def fold_into_lists(model: Model, added: CSR, runner: Runner) -> Model:
    """Give the items that fold-in has just added their rows. `added` has the pairs that it used.

    Without kept ratings, only `added` is known of their users, until the next update.
    """
    lists, n_items = model[ListModel], model.shape[1]
    lists = replace(lists, n_changes=lists.n_changes + len(added.indices))
    of_new_items = added.where(lists.counts[added.indices] == 0)
    if len(items := np.unique(of_new_items.indices).astype(np.int64)):
        rated = added if model.users.rated is None else model.users.rated
        pairs = rated.take(np.flatnonzero(of_new_items.counts))
        partitions = partitions_for((len(pairs), n_items), len(pairs.indices), runner.local)
        users = UserMatrix.of(pairs, n_items, runner.local, partitions)
        counts, likes = item_counts(users, lists.confidence), lists.likes.copy()
        likes[items] = counts.likes[items]
        refreshed = _fold_in_items(
            lists, items, counts.users[items], users, RowLimits(row_limit(model.users.counts))
        )
        if lists.knows_order and pairs.times is not None:
            limit = sequence_limit(model.users.counts, n_items)
            refreshed = _with_transitions_of(refreshed, items, users, limit)
        # Rows from partial histories keep their count of zero, so that an update makes them again.
        lists = (
            refreshed if model.users.rated is not None else replace(refreshed, counts=lists.counts)
        )
        return model.with_part(replace(lists, likes=likes))
    return model.with_part(lists, same_items=True)
