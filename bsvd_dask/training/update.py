"""Incremental training: new and changed ratings go into a fitted model.

The result depends on the final ratings, and not on how they arrived:

1. The new ratings are laid over the earlier ones (update_merge.py).
2. If so much has changed since the last fit that only a new fit will do, that is the answer
   (refit.py).
3. Otherwise the rows whose ratings changed are solved again from all of them (update_rows.py),
   and the top-N model is brought up to date (list_update.py).
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.events import batch_digest
from bsvd_dask.data.ratings import CollectedRatings, Ratings
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.runner import Runner
from bsvd_dask.inference.batches import need_ratings
from bsvd_dask.methods.fold_in import add_new_ids
from bsvd_dask.model.model import Model
from bsvd_dask.model.time_bias import no_times_error
from bsvd_dask.training.list_update import list_refit_reason, update_lists
from bsvd_dask.training.refit import Refit, kept_ratings_for_refit, ratings_for_refit, refit_reason
from bsvd_dask.training.update_merge import Changes, final_ratings, merge
from bsvd_dask.training.update_rows import learn_changes

_MAX_DIGESTS = 1000


class UpdateReport(NamedTuple):
    """What a call of `update` or `forget` did."""

    n_ratings: int = 0  # passed to `update`, or removed by `forget`
    changed_ratings: int = 0  # of those, all that were not already in the model as they are
    refit_reason: str | None = None  # None unless the model was fitted from scratch

    @property
    def refitted(self) -> bool:
        """Whether the model was fitted from scratch."""
        return self.refit_reason is not None


class Outcome(NamedTuple):
    """The changed model or the need for a refit, and the report either way."""

    result: Model | Refit
    report: UpdateReport


def learn(
    model: Model,
    before: Model,
    by_user: UserMatrix,
    changes: Changes,
    report: UpdateReport,
    exposed: np.ndarray | None = None,
) -> Outcome:
    """Solve the changed rows of `model` again, and update its top-N model.

    `model` already has the final counts and drift, and `by_user` has its final ratings. `before` is
    the model before the change, whose arrays stay as they are. See `update_lists` for `exposed`.
    """
    n_changed = model.drift.changed - before.drift.changed
    if model.events is not None:  # its lists are all that it has
        report = report._replace(refit_reason=list_refit_reason(model, n_changed))
    model = learn_changes(model, before, by_user, changes)
    model = model.with_side(1, replace(model.items, recent_likes=None))  # no longer recent
    return Outcome(update_lists(model, by_user, n_changed, exposed), report)


def update(
    before: Model, ratings: CollectedRatings, history: Ratings | None, runner: Runner
) -> Outcome:
    """Take `ratings` into a model. `history` is read only if the model keeps no ratings.

    A cluster does the work only if its workers can read `history`.
    """
    need_ratings(before, history)
    if before.time_binning is not None and ratings.columns.times is None:
        raise no_times_error()
    log = before.events
    if log is not None:  # events add up, so a batch that is sent again must be recognised
        if (digest := batch_digest(ratings.ids, ratings.columns)) in log.digests:
            return Outcome(before, UpdateReport(ratings.columns.size))
        log = log._replace(digests=(*log.digests, digest)[-_MAX_DIGESTS:])
    history = history if before.users.rated is None else None
    runner = runner.for_job(history)

    def attempt() -> Outcome:
        grown, new = add_new_ids(before, ratings.ids, ratings.columns)
        model, by_user, changes, n_changed = merge(grown, new, history, runner)
        if not n_changed:
            return Outcome(before, UpdateReport(ratings.columns.size))
        reason = refit_reason(model, by_user)
        report = UpdateReport(ratings.columns.size, n_changed, reason)
        if reason is None:
            return learn(replace(model, events=log), before, by_user, changes, report)
        if history is None:
            return Outcome(Refit(reason, kept_ratings_for_refit(model)), report)
        # The fit reads the history itself, so that it can do so again after losing a worker.
        read = partial(final_ratings, grown, new, history)
        return Outcome(Refit(reason, ratings_for_refit(grown, read, history)), report)

    return runner.retrying(attempt)
