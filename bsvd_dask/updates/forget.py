"""Removing users and items from a model, by fitting it again on the ratings that remain."""

from functools import partial

import numpy as np

from bsvd_dask.data.event_log import single_events
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.data.time_units import POSITIONS, SECONDS_A_DAY
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError
from bsvd_dask.item_item.part import present_of
from bsvd_dask.model.model import Model
from bsvd_dask.model.reindex import keep_rows
from bsvd_dask.serving.batches import need_ratings
from bsvd_dask.updates.merge import check_complete, learnt_history, recent_events_of
from bsvd_dask.updates.refit_ratings import ratings_for_refit
from bsvd_dask.updates.returning import with_forgotten
from bsvd_dask.updates.update import FullRefit, Outcome, UpdateReport

_REASON = "users or items were forgotten"


def _check_some_remain(counts: np.ndarray) -> None:
    if not counts.any():
        raise InputError("That would forget every rating. Delete the model instead.")


def _without_usable_times(
    model: Model, users: np.ndarray, history: Ratings | None, runner: Runner
) -> np.ndarray:
    """Return those of the rows `users` whose old ratings could not be told from new ones by time.

    They have a rating whose time is missing, or over a day after the model's present. Positions
    never tell, since they may start again.
    """
    if model.time_unit in (None, POSITIONS) or not len(users):
        return users
    users = np.unique(users)
    if (rated := model.users.rated) is not None:
        own = rated.take(users)
    else:
        assert history is not None
        runner = runner.for_job(history)
        own = runner.retrying(lambda: learnt_history(model, history, runner).take(users))
    if own.times is None:
        return users
    limit = (present_of(model) or np.inf) + SECONDS_A_DAY
    return users[np.unique(own.rows[~(own.times < limit)])]


def forget(
    before: Model, users: np.ndarray, items: np.ndarray, history: Ratings | None, runner: Runner
) -> Outcome:
    """Ask for a fit without the rows `users` and `items`.

    `history` is read only if the model keeps no ratings. It may lack those that are to go.
    """
    if not len(users) and not len(items):
        return Outcome(before, UpdateReport())
    need_ratings(before, history)
    model = with_forgotten(before, _without_usable_times(before, users, history, runner))
    for axis, rows in enumerate((users, items)):
        keep = np.ones(before.shape[axis], bool)
        keep[rows] = False
        _check_some_remain(before.sides[axis].counts[keep])
        model = keep_rows(model, axis, keep)

    # The fit gets single events, not totals, since it learns from them what is taken again.
    if (rated := model.users.rated) is not None:
        history, counts = None, rated.counts
        if (recent := recent_events_of(model)) is not None:
            rated = single_events(rated, recent)
        read = partial(UserMatrix.of, rated, model.shape[1])
    else:
        assert history is not None
        read, runner = partial(learnt_history, model, history, raw=True), runner.for_job(history)
        counts = runner.retrying(lambda: learnt_history(model, history, runner).counts)
        # It is not known who had the forgotten items, so any user may lack them all. But the users
        # together cannot lack more ratings than those items had.
        items = np.unique(items)
        check_complete(model, counts + len(items))
        n_missing = (model.users.counts - model.drift.uncounted_items - counts).clip(0).sum()
        if (n_missing := n_missing - before.items.counts[items].sum()) > 0:
            raise InputError(
                f"history lacks at least {n_missing:,} pairs that the model has learnt. Pass all "
                "that it was trained and updated on.",
                "history",
            )
    _check_some_remain(counts)
    n_removed = int(before.users.counts.sum() - np.minimum(counts, model.users.counts).sum())
    refit = FullRefit(_REASON, ratings_for_refit(model, read, history), model)
    return Outcome(refit, UpdateReport(n_removed, n_removed, _REASON))
