"""Offline evaluation on held-out ratings: RMSE and MAE of predictions, and top-N ranking metrics.

Ranking follows the full-ranking protocol: each user's list is chosen from all items that they have
not rated in training, with no sampled negatives. A held-out item is *relevant* if its rating
reaches a threshold; for events, if it is new to its user. The baselines are the bias-only
predictor and a most-popular ranking.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from bsvd_dask import checks
from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError
from bsvd_dask.inference.batches import (
    ENTRIES_PER_RESULT,
    BatchedPass,
    Batches,
    Selection,
    UserBatch,
    need_ratings,
    ratings_by_batch,
)
from bsvd_dask.inference.index import TopKIndex
from bsvd_dask.inference.metrics import METRICS, ranking_metrics
from bsvd_dask.inference.queries import make_query
from bsvd_dask.inference.top_n import TopNQuery, best_items
from bsvd_dask.model.model import Model, take_or_zero

_EVENT_LIST_LENGTH = 10

Scores: TypeAlias = dict[str, float | None]  # by name; a mean over no users is None


def model_rows(ratings: EncodedRatings, model: Model) -> list[np.ndarray]:
    """Return the model's row for each user code, and for each item code. An unknown id gets -1."""
    sides = zip(model.sides, ratings.ids, strict=True)
    return [side.ids.locate(ids.values) for side, ids in sides]


class PredictionErrors(NamedTuple):
    """Prediction minus rating, for each rating."""

    model: np.ndarray
    baseline: np.ndarray  # of the bias-only predictor


def prediction_errors(
    part: RatingColumns, model: Model, rows: list[np.ndarray]
) -> PredictionErrors:
    """Return the errors on one partition. `rows` is the result of `model_rows`."""
    users, items = rows[0][part.users], rows[1][part.items]
    return PredictionErrors(
        model=model.predict(users, items, model.seconds(part.times)) - part.ratings,
        baseline=model.baseline(users, items) - part.ratings,
    )


class _ErrorSums(NamedTuple):
    squared: float
    absolute: float
    baseline_squared: float


def _error_sums(part: RatingColumns, model: Model, rows: list[np.ndarray]) -> _ErrorSums:
    errors = prediction_errors(part, model, rows)
    return _ErrorSums(
        squared=np.square(errors.model).sum(),
        absolute=np.abs(errors.model).sum(),
        baseline_squared=np.square(errors.baseline).sum(),
    )


def _score_predictions(
    test: EncodedRatings, model: Model, rows: list[np.ndarray], runner: Runner
) -> Scores:
    """Return the errors over all of `test`."""
    (sent_model,) = runner.send([model.without_ratings], once=True)
    (sent_rows,) = runner.send([rows])
    sums: list[_ErrorSums] = runner.gather(
        runner.map(_error_sums, test.parts, sent_model, sent_rows)
    )
    n = len(test)
    return {
        "rmse": (math.fsum(part.squared for part in sums) / n) ** 0.5,
        "mae": math.fsum(part.absolute for part in sums) / n,
        "baseline_rmse": (math.fsum(part.baseline_squared for part in sums) / n) ** 0.5,
    }


def _count_likes(
    items: np.ndarray, ratings: np.ndarray, threshold: float, n_items: int
) -> np.ndarray:
    """Return each item's number of ratings that reach `threshold`."""
    return np.bincount(items[ratings >= np.float32(threshold)], minlength=n_items)


def _count_likes_in_part(part: RatingColumns, threshold: float, n_items: int) -> np.ndarray:
    return _count_likes(part.items, part.ratings, threshold, n_items)


def _most_popular_index(
    model: Model, history: EncodedRatings | None, threshold: float, runner: Runner
) -> TopKIndex:
    """Return an index that ranks items by their number of training ratings from `threshold` up."""
    if model.events is not None and model.lists is not None:
        likes = model.lists.likes
    elif (rated := model.users.rated) is not None:
        likes = _count_likes(rated.indices, rated.data, threshold, model.shape[1])
    else:
        assert history is not None
        by_code = runner.reduce(_count_likes_in_part, history.parts, threshold, history.shape[1])
        codes = history.ids[1].locate(model.items.ids.values)
        likes = np.append(by_code, 0)[codes]  # code -1 gets the 0
    return TopKIndex.of_offsets(likes)


class _BatchMetrics(NamedTuple):
    """The results for those m users of a batch who have a relevant item."""

    known: np.ndarray  # bool (m,): whether the model has seen the user
    metrics: np.ndarray  # (m, 5): the `METRICS`, and then the most-popular baseline's NDCG
    recommended: np.ndarray  # the distinct items in the known users' lists, perhaps with a -1


def _training_part(batch: UserBatch, test: CSR, model: Model) -> CSR:
    """Return the users' histories, less the `test` pairs of those who have more than was learnt.

    `history=` may well be all the data, from which the test part was split.
    """
    history = batch.history
    has_extra = history.counts > take_or_zero(model.users.counts, batch.rows)
    if not has_extra.any():
        return history
    rows = history.rows
    return history.where(~(has_extra[rows] & test.contains(rows, history.indices)))


def _score_batch(
    batch: UserBatch,
    model: Model,
    query: TopNQuery,
    most_popular: TopKIndex,
    threshold: float,
    test: CSR,
) -> _BatchMetrics:
    history, is_relevant = _training_part(batch, test, model), test.data >= np.float32(threshold)
    if model.events is not None:  # an item that the user had before is never listed
        is_relevant &= ~history.contains(test.rows, test.indices)
    relevant = test.where(is_relevant)
    scored = np.flatnonzero(relevant.counts)
    rows, history, relevant = batch.rows[scored], history.take(scored), relevant.take(scored)
    top_items = best_items(model, rows, history, history, query).rows
    popular_items = most_popular.best_offsets(history, top_items.shape[1]).rows
    metrics = ranking_metrics(top_items, relevant, query.n)
    baseline_ndcg = ranking_metrics(popular_items, relevant, query.n)[:, METRICS.index("ndcg")]
    known = rows >= 0
    return _BatchMetrics(
        known, np.column_stack([metrics, baseline_ndcg]), np.unique(top_items[known])
    )


def _mean_over_users(metrics: np.ndarray) -> Scores:
    means = [math.fsum(column) / len(column) if len(column) else None for column in metrics.T]
    return dict(zip((*METRICS, "baseline_ndcg"), means, strict=True))


def _score_lists(
    test: EncodedRatings,
    test_users: BatchedPass,
    item_rows: np.ndarray,
    query: TopNQuery,
    threshold: float,
) -> Scores:
    """Return the ranking metrics, averaged over known users and, apart, over new users."""
    model, runner = test_users.model, test_users.runner
    n_items = model.shape[1]
    # An unknown item gets a column beyond the model's. It is relevant, but no list can hold it.
    columns = np.where(item_rows >= 0, item_rows, n_items + np.cumsum(item_rows < 0))
    positions = [np.arange(test.shape[0]), columns]
    events = model.events is not None
    tested = ratings_by_batch(test, positions, test_users.batches, runner, events=events)
    sent = runner.send([query, _most_popular_index(model, test_users.history, threshold, runner)])
    results = list(
        test_users.results(_score_batch, lambda number: (*sent, threshold, tested[number]))
    )

    known = np.concatenate([batch.known for batch in results])
    metrics = np.concatenate([batch.metrics for batch in results])
    recommended = np.concatenate([batch.recommended for batch in results])
    for_new_users = _mean_over_users(metrics[~known])
    return _mean_over_users(metrics[known]) | {
        "coverage": len(np.unique(recommended[recommended >= 0])) / n_items,
        "ranked_users": int(known.sum()),
        "new_users": int((~known).sum()),
        "new_user_ndcg": for_new_users["ndcg"],
        "new_user_baseline_ndcg": for_new_users["baseline_ndcg"],
    }


def evaluate(
    ratings: Ratings,
    model: Model,
    runner: Runner,
    n: object = None,
    liked: object = None,
    history: Ratings | None = None,
) -> Scores:
    """Score `model` on held-out `ratings`. `Recommender.evaluate` describes options and result."""
    if n is None and model.events is not None:
        n = _EVENT_LIST_LENGTH
    if n is None and liked is not None:
        raise InputError(
            "liked= is for the metrics of lists. Also pass their length as n=.", "liked", "n"
        )
    query = None if n is None else make_query(model, n, None)
    threshold = model.mean if model.events is None else 0
    if liked is not None:
        threshold = checks.real("liked", liked)
    if query is not None:
        need_ratings(model, history)
    runner = runner.for_job(ratings, None if query is None else history)

    def attempt() -> Scores:
        test = ratings.encoded(runner)
        rows = model_rows(test, model)
        scores = {} if model.events else _score_predictions(test, model, rows, runner)
        scores["n_ratings"] = len(test)
        scores["unknown_users"] = int(np.count_nonzero(rows[0] < 0))
        scores["unknown_items"] = int(np.count_nonzero(rows[1] < 0))
        if query is None:
            return scores
        n_users, n_items = test.shape[0], model.shape[1]
        entries = model.users.counts.sum() + ENTRIES_PER_RESULT * n_users * min(query.n, n_items)
        test_users = BatchedPass(
            model,
            Selection(test.ids[0].values, rows[0]),
            Batches.of(n_users, entries, n_users * n_items, runner),
            history=None if history is None else history.encoded(runner),
            runner=runner,
        )
        return scores | _score_lists(test, test_users, rows[1], query, threshold)

    return runner.retrying(attempt)
