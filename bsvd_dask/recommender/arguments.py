"""The kinds of argument that the public methods take, and their conversion."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from bsvd_dask import checks
from bsvd_dask.blocks.matrix import Blocks
from bsvd_dask.data.input_report import InputReport
from bsvd_dask.data.ratings import Ratings, as_ratings
from bsvd_dask.errors import InputError
from bsvd_dask.factors.methods.registry import AUTO, IMPLICIT, SOLVERS
from bsvd_dask.io.location import PathLike
from bsvd_dask.io.options import Options, Reading
from bsvd_dask.model.model import EventLog, Model
from bsvd_dask.updates.returning import counted_history

# Anything that `read_ratings` takes, its result, or the result of `to_blocks`. The types come
# from libraries that need not be installed, so they are told apart at run time.
RatingsLike: TypeAlias = object
# One id, or a sequence, array or Series of ids.
IdsLike: TypeAlias = object
# Where a table of results goes: to a path, or to a function that is called with each piece of it.
Destination: TypeAlias = PathLike | Callable[[pa.Table], object]


def unblocked(X: RatingsLike) -> RatingsLike:
    """Return the ratings that a result of `to_blocks` was made from, and any other `X` as it is."""
    return X.ratings if isinstance(X, Blocks) else X


def as_table(X: RatingsLike) -> RatingsLike:
    """Return `Ratings` or `Blocks` as an Arrow table, and any other source as it is."""
    source = unblocked(X)
    return source.to_arrow() if isinstance(source, Ratings) else source


def _check_read_alike(events: Ratings, log: EventLog, reading: Reading | None) -> None:
    """Refuse `events` whose types or times mean something else than the model's do."""
    name, roles = events.origin.name, events.origin.roles.labels
    given, own = dict(events.event_types.weights), dict(log.types.weights)
    if (given or (own and "event" in roles)) and not (
        given.keys() == own.keys() and np.allclose([*given.values()], [*own.values()], 1e-6, 0)
    ):
        has = f"weighs its types as {own}" if own else "counts all rows alike"
        raise InputError(
            f"{name} was read with other weights than the model's, which {has}. Leave "
            "event_weights= out, and let the model read the source, or fit a new model.",
            "event_weights",
        )
    if log.positions and not (reading and reading.positions):
        return  # the model's own positions were given as times
    if log.time_unit is not None and ("timestamp" if log.positions else "position") in roles:
        has, option = ("positions", "position") if log.positions else ("times", "timestamp")
        raise InputError(
            f"The model's events have {has}, and those of {name} do not. Name their column with "
            f"{option}=, or fit a new model.",
            option,
        )


def ratings_of(
    X: RatingsLike, y: object = None, *, model: Model | None = None, **options: Any
) -> Ratings:
    """Return `X` as `Ratings`. With `y`, `X` holds only the ids and `y` holds the ratings.

    With a `model`, `X` is read as its training source was, and ids are spelled as it spells them.
    For a model of events, its rows are events.
    `options` are the fields of `Options`.
    """
    source = unblocked(X)
    if model is None or model.is_blank:
        return as_ratings(source, y, Options(**options))
    stored_ids = (model.users.ids, model.items.ids)
    ratings = as_ratings(source, y, Options(**options, remembered=model.reading), stored_ids)
    if model.events is not None:
        _check_read_alike(ratings, model.events, model.reading)
        return ratings.as_events()
    if ratings.events:
        raise InputError(
            f"{ratings.origin.name} has no ratings, and this is a model of ratings. Name their "
            "column with rating=.",
            "rating",
        )
    return ratings


def pairs_to_mark(X: RatingsLike, model: Model) -> Ratings:
    """Return the rows of `X`, which is like the training source or has only users and items."""
    try:
        return ratings_of(X, model=model, event=False)
    except InputError:
        if model.events is not None:
            raise
    options = Options(rating=False, event=False, remembered=model.reading)
    return as_ratings(unblocked(X), None, options, (model.users.ids, model.items.ids))


def optional_ratings(X: RatingsLike | None, model: Model) -> Ratings | None:
    """Return those rows of a `history=` that count for `model`, or None if it is None."""
    return None if X is None else counted_history(ratings_of(X, model=model), model)


def training_data(method: str, source: RatingsLike, y: object = None) -> Ratings:
    """Return `source` as the ratings or the events that `method` learns from."""
    checks.choice("method", method, (AUTO, *SOLVERS, IMPLICIT))
    ratings = ratings_of(source, y)
    if method == IMPLICIT:
        return ratings.as_events()
    if ratings.events and method != AUTO:
        raise InputError(
            f"{ratings.origin.name} has no ratings, which the method {method!r} needs. Name "
            "their column with rating= or, if its rows are events, leave method= out.",
            "rating",
            "method",
        )
    return ratings


def validation_ratings(validation: RatingsLike | None, reading: Reading) -> Ratings | None:
    """Return `fit`'s `validation`, which may also be scikit-learn's `(X, y)`, as `Ratings`."""
    if validation is None:
        return None
    if (
        isinstance(validation, tuple | list)
        and len(validation) == 2
        and np.ndim(validation[0]) == 2
    ):
        return ratings_of(*validation, remembered=reading)
    ratings = ratings_of(validation, remembered=reading)
    if ratings.events:
        raise InputError("validation has no ratings. Name their column with rating=.", "rating")
    return ratings


def warn_of_input(ratings: Ratings, *, batch: bool = False) -> InputReport | None:
    """Warn of what looks wrong in `ratings`, and return their report, or None if they are unread.

    A `batch` is new ratings for a model that exists.
    """
    if (report := ratings.report) is not None:
        report = report.for_batch() if batch else report
        report.warn()
    return report
