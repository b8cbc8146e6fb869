"""Incremental training: new and changed ratings go into a fitted model.

It takes three steps:

1. The new ratings are laid over the earlier ones (merge.py).
2. The refit policy says which parts of the model have become too stale to update (refit.py).
3. Each part learns the change, or is fitted anew. New factors take a new fit of the whole model.
"""

from dataclasses import replace
from typing import NamedTuple

from bsvd_dask.data.period import warn_of_odd_times
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.data.time_units import POSITIONS
from bsvd_dask.engine.runner import Runner
from bsvd_dask.factors.part import Factors, time_binning
from bsvd_dask.factors.time_bias import no_times_error
from bsvd_dask.model.change import Change, History
from bsvd_dask.model.model import Model
from bsvd_dask.serving.batches import need_ratings
from bsvd_dask.updates.batch import Batch, without_applied
from bsvd_dask.updates.fold_in import add_new_ids
from bsvd_dask.updates.merge import merge
from bsvd_dask.updates.refit import plan_refit
from bsvd_dask.updates.refit_ratings import ratings_for_refit


class UpdateReport(NamedTuple):
    """What a call of `update` or `forget` did."""

    n_ratings: int = 0  # passed to `update`, or removed by `forget`
    changed_ratings: int = 0  # of those, all that were not already in the model as they are
    refit_reason: str | None = None  # None unless the model was fitted from scratch
    skipped_ratings: int = 0  # the rows passed to `update` that were already in the model

    @property
    def refitted(self) -> bool:
        """Whether the model was fitted from scratch."""
        return self.refit_reason is not None


class FullRefit(NamedTuple):
    """The decision to fit the whole model from scratch."""

    reason: str
    ratings: Ratings  # all of them, as they stand now
    model: Model  # has what a fit cannot learn from ratings, such as features and marks


class Outcome(NamedTuple):
    """The changed model or the need for a refit, and the report either way."""

    result: Model | FullRefit
    report: UpdateReport


def learn(
    model: Model,
    change: Change | None,
    report: UpdateReport,
    history: Ratings | None,
    runner: Runner,
) -> Outcome:
    """Ask the refit policy, and then update each part of `model` or fit it anew.

    `model` already has the counts and the drift after `change`, which is None if there are no
    ratings to learn from. `history` has the earlier ratings of a model that keeps none.
    """
    reasons = plan_refit(model, change)
    report = report._replace(refit_reason=reasons.get(model.parts[0].name))
    if change is not None:
        # A fit reads the ratings itself, so that it can do so again after losing a worker.
        ratings = ratings_for_refit(model, change.reread, history)
        history = None if history is None else ratings
        if reason := reasons.get(Factors.name):
            return Outcome(FullRefit(reason, ratings, model), report)
        model = model.with_side(1, replace(model.items, recent_likes=None))  # no longer recent
    for kind in [type(part) for part in model.parts]:
        if kind.name in reasons:
            model = model[kind].refit(model, change, History(history, runner))
        elif change is not None:
            model = model[kind].update(model, change)
    return Outcome(model, report)


def update(before: Model, batch: Batch | None, history: Ratings | None, runner: Runner) -> Outcome:
    """Take any `batch` of new ratings into a model, whose features may have changed too.

    `history` is read only if the model keeps no ratings. A cluster does the work only if its
    workers can read it.
    """
    has_history, history = history is not None, history if before.users.rated is None else None
    runner = runner.for_job(history)
    if batch is None:
        return learn(before, None, UpdateReport(), history, runner)
    need_ratings(before, history)
    size, times, unit = batch.columns.size, batch.columns.times, before.time_unit
    if time_binning(before) is not None and times is None:
        raise no_times_error()
    if unit is None and before.events is None and history is not None and times is not None:
        unit = 1.0  # the model has no times, but `history` may
    before, ratings = without_applied(before, batch, has_history=has_history)

    def attempt() -> Outcome:
        if ratings.size:
            grown, new = add_new_ids(before, batch.ids, ratings, unit)
            model, change, n_changed = merge(before, grown, new, history, runner)
            if n_changed:
                if unit != POSITIONS:
                    warn_of_odd_times(new, change.by_user)
                report = UpdateReport(size, n_changed, skipped_ratings=size - n_changed)
                return learn(model, change, report, history, runner)
        return learn(before, None, UpdateReport(size, skipped_ratings=size), history, runner)

    return runner.retrying(attempt)
