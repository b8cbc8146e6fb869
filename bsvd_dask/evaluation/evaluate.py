"""Offline evaluation on held-out ratings: errors (rating_errors.py) and lists (ranking.py)."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from bsvd_dask import checks
from bsvd_dask.data.batches import Batches
from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.event_types import EventTypes
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError
from bsvd_dask.evaluation.ranking import score_lists
from bsvd_dask.evaluation.rating_errors import score_predictions
from bsvd_dask.factors.part import Factors, lowest_liked
from bsvd_dask.io.options import as_keys
from bsvd_dask.model.model import Model
from bsvd_dask.serving.batches import (
    ENTRIES_PER_RESULT,
    BatchedPass,
    Selection,
    need_ratings,
)
from bsvd_dask.serving.choice import pool_size
from bsvd_dask.serving.queries import ListOptions, make_query
from bsvd_dask.serving.top_n import TopNQuery
from bsvd_dask.tuning.metrics import LIST_LENGTH, Scores


def _list_query(model: Model, options: ListOptions, liked: object) -> TopNQuery | None:
    """Check the options, and return which lists to make, if any."""
    checks.choice("exclude_seen", options.exclude_seen, (True, False))
    if options.n is not None:
        return make_query(model, options)
    if Factors not in model:
        return make_query(model, options._replace(n=LIST_LENGTH))
    for name, value in (options._asdict() | {"liked": liked}).items():
        default = ListOptions._field_defaults.get(name)
        if value is not None and (default is None or value != default):
            message = f"{name}= is for the metrics of lists. Also pass their length as n=."
            raise InputError(message, name, "n")
    return None


def _what_is_liked(model: Model, liked: object) -> tuple[float, list[str]]:
    """Check `liked`. Return the lowest rating or total that is a hit, and the types that are."""
    types = model.event_types or EventTypes()
    if liked is None:
        return lowest_liked(model), types.heaviest
    if not types.weights and not isinstance(liked, Iterable):
        return checks.real("liked", liked), types.heaviest
    names = as_keys(
        liked if isinstance(liked, Iterable) and not isinstance(liked, str) else [liked]
    )
    positive = [name for name, weight in types.weights if weight > 0]
    if not positive:
        message = f"liked= must be a number, not {liked!r}: the model has no types of event."
        raise InputError(message, "liked")
    if not names or not set(names) <= set(positive):
        raise InputError(
            f"liked= must name types of event that have a positive weight, not {liked!r}. The "
            f"model has {', '.join(map(repr, positive))}.",
            "liked",
        )
    return 0.0, names


def _liked_or_negative(part: RatingColumns, types: EventTypes, liked: list[str]) -> RatingColumns:
    """Return the events of the `liked` types, and those that may cancel them."""
    part = types.weighed(part)
    assert part.types is not None
    return part.take((part.types & types.bits([*liked, *types.negative])) != 0)


def evaluate(
    ratings: Ratings,
    model: Model,
    runner: Runner,
    options: ListOptions,
    liked: object,
    history: Ratings | None,
) -> Scores:
    """Score `model` on held-out `ratings`. `Recommender.evaluate` describes options and result."""
    query = _list_query(model, options, liked)
    threshold, liked_types = _what_is_liked(model, liked)
    if query is not None:
        need_ratings(model, history)
    runner = runner.for_job(ratings, None if query is None else history)

    def attempt() -> Scores:
        test = ratings.encoded(runner)
        user_rows, item_rows = rows = model.rows_of(test.ids)
        scores = score_predictions(test, model, rows, runner) if Factors in model else {}
        scores["n_ratings"] = len(test)
        scores["unknown_users"] = int(np.count_nonzero(user_rows < 0))
        scores["unknown_items"] = int(np.count_nonzero(item_rows < 0))
        if query is None:
            return scores
        n_users, n_items = test.shape[0], model.shape[1]
        # The batches hold the users' training ratings and their lists.
        n_entries = model.users.counts.sum() + ENTRIES_PER_RESULT * n_users * min(
            pool_size(query), n_items
        )
        n_scores = n_users * n_items
        batched_users = BatchedPass(
            model,
            Selection(test.ids[0].values, user_rows),
            Batches.of(n_users, n_entries, n_scores, runner),
            history=None if history is None else history.encoded(runner),
            runner=runner,
        )
        if liked_types:
            parts = runner.map(_liked_or_negative, test.parts, model.event_types, liked_types)
            test = replace(test, parts=parts)
        return scores | score_lists(test, batched_users, item_rows, query, threshold)

    return runner.retrying(attempt)
