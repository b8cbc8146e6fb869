"""Incremental training: new and changed ratings go into a fitted model.

The result depends on the final ratings, and not on how they arrived:

1. The new ratings are laid over the earlier ones (merge.py).
2. The refit policy says which parts of the model have become too stale to update (refit.py).
3. The factors (factors/update.py), the top-N model (item_item/update.py) and the features
   (features/update.py) each learn the change, or are fitted anew.
"""

from dataclasses import replace
from typing import NamedTuple

from bsvd_dask.data.events import batch_digest
from bsvd_dask.data.ratings import CollectedRatings, Ratings
from bsvd_dask.engine.runner import Runner
from bsvd_dask.factors.refit import plan_refit
from bsvd_dask.factors.time_bias import no_times_error
from bsvd_dask.factors.update import update_factors
from bsvd_dask.features.fit import Catalogue, Catalogues
from bsvd_dask.features.update import refit_features
from bsvd_dask.item_item.update import refit_lists, update_lists
from bsvd_dask.model.model import Model
from bsvd_dask.serving.batches import need_ratings
from bsvd_dask.updates.fold_in import add_new_ids
from bsvd_dask.updates.merge import Change, merge
from bsvd_dask.updates.refit_ratings import ratings_for_refit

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


class Refit(NamedTuple):
    """The decision to fit the whole model from scratch."""

    reason: str
    ratings: Ratings  # all of them, as they stand now
    catalogues: Catalogues  # the features, less those of forgotten ids


class Outcome(NamedTuple):
    """The changed model or the need for a refit, and the report either way."""

    result: Model | Refit
    report: UpdateReport


def learn(
    model: Model,
    before: Model,
    change: Change | None,
    report: UpdateReport,
    history: Ratings | None,
    runner: Runner,
) -> Outcome:
    """Ask the refit policy, and then update each part of `model` or fit it anew.

    `model` already has the counts and the drift after `change`, which is None if there are no
    ratings to learn from. `before` is the model before it, whose arrays stay as they are. `history`
    has the earlier ratings of a model that keeps none.
    """
    plan = plan_refit(model, change)
    if change is not None:
        if plan.factors:
            # The fit reads the ratings itself, so that it can do so again after losing a worker.
            ratings = ratings_for_refit(model, change.reread, history)
            users, items = map(Catalogue.of, before.sides, change.forgotten or (None, None))
            refit = Refit(plan.factors, ratings, (users, items))
            return Outcome(refit, report._replace(refit_reason=plan.factors))
        if model.events is not None:  # its lists are all that it has
            report = report._replace(refit_reason=plan.lists)
        model = update_factors(model, before, change)
        model = model.with_side(1, replace(model.items, recent_likes=None))  # no longer recent
        model = refit_lists(model, change) if plan.lists else update_lists(model, change)
    if plan.features:
        model = refit_features(model, history, runner)
    return Outcome(model, report)


def update(
    before: Model, ratings: CollectedRatings | None, history: Ratings | None, runner: Runner
) -> Outcome:
    """Take any new `ratings` into a model, whose features may have changed too.

    `history` is read only if the model keeps no ratings. A cluster does the work only if its
    workers can read it.
    """
    history = history if before.users.rated is None else None
    runner = runner.for_job(history)
    if ratings is None:
        return learn(before, before, None, UpdateReport(), history, runner)
    need_ratings(before, history)
    if before.time_binning is not None and ratings.columns.times is None:
        raise no_times_error()
    log, report = before.events, UpdateReport(ratings.columns.size)
    if log is not None:  # events add up, so a batch that is sent again must be recognised
        if (digest := batch_digest(ratings.ids, ratings.columns)) in log.digests:
            return learn(before, before, None, report, history, runner)
        log = log._replace(digests=(*log.digests, digest)[-_MAX_DIGESTS:])

    def attempt() -> Outcome:
        grown, new = add_new_ids(before, ratings.ids, ratings.columns)
        model, change, n_changed = merge(grown, new, history, runner)
        if not n_changed:
            return learn(before, before, None, report, history, runner)
        changed = report._replace(changed_ratings=n_changed)
        return learn(replace(model, events=log), before, change, changed, history, runner)

    return runner.retrying(attempt)
