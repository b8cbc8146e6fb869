"""Fitting the registered parts that have a `fit` of their own. Only features are learnt later."""

from functools import cache

from bsvd_dask.data.batches import Batches
from bsvd_dask.data.grouping import ratings_by_batch
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.data.user_matrix import UserMatrix
from bsvd_dask.engine.runner import Runner
from bsvd_dask.model.model import Model
from bsvd_dask.model.part import registered_parts


def _by_user(model: Model, ratings: Ratings, runner: Runner) -> UserMatrix:
    if model.users.rated is not None:
        return UserMatrix.of(model.users.rated, model.shape[1], runner)
    encoded = ratings.encoded(runner)
    rows = model.rows_of(encoded.ids)
    batches = Batches.for_ratings(model.shape[0], len(encoded), runner)
    events = model.event_types
    return ratings_by_batch(encoded, rows, batches, runner, unit=model.time_unit, events=events)


def fit_registered_parts(model: Model, ratings: Ratings, runner: Runner) -> Model:
    """Return `model`, which has just been fitted to `ratings`, with what each `Part.fit` gives."""

    def attempt() -> Model:
        fitted, by_user = model, cache(lambda: _by_user(model, ratings, runner.for_job(ratings)))
        for kind in registered_parts():
            if kind not in fitted and (part := kind.fit(fitted, by_user)) is not None:
                fitted = fitted.with_part(part)
        return fitted

    return runner.retrying(attempt)
