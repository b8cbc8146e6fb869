"""Changing a fitted model: the steps of `fold_in`, `update` and `forget`."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bsvd_dask.data.input_report import InputReport
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.resources import Resources
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError, NoRatingsError, warn
from bsvd_dask.features.fit import Catalogue, learn_features
from bsvd_dask.model.epochs import EpochReport
from bsvd_dask.model.model import Model
from bsvd_dask.recommender.arguments import (
    IdsLike,
    RatingsLike,
    optional_ratings,
    ratings_of,
    warn_of_input,
)
from bsvd_dask.recommender.blank import forget_blank
from bsvd_dask.recommender.features import FeaturesLike, GivenFeatures
from bsvd_dask.serving.lookup import locate
from bsvd_dask.updates.batch import Batch, with_folded
from bsvd_dask.updates.fold_in import fold_in
from bsvd_dask.updates.forget import forget
from bsvd_dask.updates.refit_ratings import carry_log
from bsvd_dask.updates.update import FullRefit, Outcome, update

logger = logging.getLogger("bsvd_dask")


def given_features(
    X: object, users: FeaturesLike | None, items: FeaturesLike | None
) -> GivenFeatures:
    """Return the features of a call that adds to a model, and refuse one that adds nothing."""
    if X is None and users is None and items is None:
        raise InputError(
            "Say what is new: pass ratings, item_features= or user_features=.",
            "item_features",
            "user_features",
        )
    return GivenFeatures(users, items)


def read_batch(
    X: RatingsLike | None, model: Model, runner: Runner
) -> tuple[Batch | None, InputReport | None]:
    """Return the ratings of `X` and their report. A day without ratings gives None for both."""
    if X is None:
        return None, None
    try:
        ratings = ratings_of(X, model=model)
        report = warn_of_input(ratings, batch=True)
        ids, columns = ratings.collect(runner)
        columns = columns if model.events is None else model.events.types.weighed(columns)
        batch = Batch(ids, columns, from_file=bool(ratings.origin.paths))
    except NoRatingsError:
        logger.info("There are no new ratings, so the model stays as it is.")
        return None, None
    return batch, report or warn_of_input(ratings, batch=True)


def fold_in_batch(model: Model, batch: Batch | None, runner: Runner) -> tuple[Model, int]:
    """Return `model` with the new ids of `batch`, and how many ratings were of no use."""
    if batch is None:
        return model, 0
    model, unused = fold_in(model, batch.ids, batch.columns, runner)
    if unused:
        warn(
            f"fold_in could not use {unused:,} of {batch.columns.size:,} ratings: their user and "
            "item are both known, or have no link to a known id. Pass them to update."
        )
    return (with_folded(model, batch) if unused < batch.columns.size else model), unused


def learn_batch(
    model: Model,
    batch: Batch | None,
    features: GivenFeatures,
    history: RatingsLike | None,
    runner: Runner,
) -> Outcome:
    """Take `batch` into a `model` that already has the new `features`."""
    has_features = any(each is not None for each in features)
    needs_history = batch is not None or (has_features and model.users.rated is None)
    return update(model, batch, optional_ratings(history, model) if needs_history else None, runner)


def _take_out(model: Model, axis: int, ids: IdsLike | None) -> tuple[Model, np.ndarray]:
    """Return the model without the marks of `ids`, and their rows. Warn of ids with neither."""
    if ids is None:
        return model, np.empty(0, np.int64)
    name = ("users", "items")[axis]
    given, rows = locate(model.sides[axis].ids, ids, name)
    unknown = rows < 0
    if model.marks is not None:
        unknown &= model.marks.ids[axis].locate(given) < 0
        model = replace(model, marks=model.marks.without(axis, given))
    if n_unknown := np.count_nonzero(unknown):
        warn(
            f"{n_unknown:,} of the {name} to forget are not in the model. Check their spelling, "
            "unless they were forgotten before."
        )
    return model, rows[rows >= 0]


def forget_ids(
    model: Model,
    users: IdsLike | None,
    items: IdsLike | None,
    history: RatingsLike | None,
    resources: Resources,
) -> Outcome:
    """Remove `users` and `items` from `model`."""
    model, user_rows = _take_out(model, 0, users)
    model, item_rows = _take_out(model, 1, items)
    with resources.open() as runner:
        if model.is_blank:
            return forget_blank(model, user_rows, item_rows, runner)
        return forget(model, user_rows, item_rows, optional_ratings(history, model), runner)


def run_full_refit(
    result: Model | FullRefit,
    refit: Callable[[Ratings], tuple[Model, tuple[EpochReport, ...]]],
    resources: Resources,
) -> tuple[Model, tuple[EpochReport, ...] | None]:
    """Return the changed model, and its epochs if `refit` had to fit it again."""
    if not isinstance(result, FullRefit):
        return result, None
    logger.info("Fitting from scratch, because %s.", result.reason)
    model, epochs = refit(result.ratings)
    catalogues = Catalogue.of(result.model, 0), Catalogue.of(result.model, 1)
    with resources.open() as runner:
        model = learn_features(model, catalogues, result.ratings, runner)
    if result.model.is_blank:  # It has no log yet.
        return model.with_marks(result.model.marks), epochs
    return carry_log(result.model, model), epochs


def warn_if_ids_became_text(old: Model, new: Model) -> None:
    """Warn if a new id has turned integer ids into text."""
    for name, before, after in zip(("user", "item"), old.sides, new.sides, strict=True):
        if before.ids.numeric and not after.ids.numeric:
            message = f"A new {name} id is text, so all {name} ids now are."
            warn(message)
