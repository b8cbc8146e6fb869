"""A model's errors on held-out ratings, and the worth of its lists."""

import math
from typing import Any

import numpy as np

from bsvd_dask import checks
from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.runner import Runner
from bsvd_dask.inference.batches import (
    RESULT,
    BatchedPass,
    Batches,
    Selection,
    need_ratings,
    ratings_by_batch,
)
from bsvd_dask.inference.index import TopKIndex
from bsvd_dask.inference.metrics import METRICS, measure
from bsvd_dask.inference.queries import make_query
from bsvd_dask.inference.top_n import TopNQuery, best_items
from bsvd_dask.model.model import Model


def model_rows(table: EncodedRatings, model: Model) -> list[np.ndarray]:
    """The model's row, or -1, for each of a table's users and items."""
    return [side.ids.locate(ids.values) for side, ids in zip(model.sides, table.ids, strict=True)]


def errors(
    part: RatingColumns, model: Model, rows: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The predictions less the ratings, of the model and of the baseline."""
    pairs = rows[0][part.users], rows[1][part.items]
    return model.predict(*pairs, model.seconds(part.times)) - part.ratings, model.baseline(
        *pairs
    ) - part[2]


def _error_sums(part: RatingColumns, model: Model, rows: list[np.ndarray]) -> list[float]:
    own, baseline = errors(part, model, rows)
    return [np.square(own).sum(), np.abs(own).sum(), np.square(baseline).sum()]


def _rate(
    table: EncodedRatings, model: Model, rows: list[np.ndarray], runner: Runner
) -> dict[str, Any]:
    sent = *runner.send([model.without_ratings], once=True), *runner.send([rows])
    sums = runner.gather(runner.map(_error_sums, table.parts, *sent))
    squares, sizes, baseline = (
        math.fsum(column) / len(table) for column in zip(*sums, strict=True)
    )
    return {
        "rmse": squares**0.5,
        "mae": sizes,
        "baseline_rmse": baseline**0.5,
        "n_ratings": len(table),
        "unknown_users": int(np.count_nonzero(rows[0] < 0)),
        "unknown_items": int(np.count_nonzero(rows[1] < 0)),
    }


def _likes(items: np.ndarray, values: np.ndarray, least: float, size: int) -> np.ndarray:
    return np.bincount(items[values >= np.float32(least)], minlength=size)


def _likes_in_part(part: RatingColumns, least: float, size: int) -> np.ndarray:
    return _likes(part.items, part.ratings, least, size)


def _most_liked(
    model: Model, history: EncodedRatings | None, least: float, runner: Runner
) -> TopKIndex:
    if (rated := model.users.rated) is not None:
        likes = _likes(rated.indices, rated.data, least, model.shape[1])
    else:
        assert history is not None
        found = runner.reduce(_likes_in_part, history.parts, least, history.shape[1])
        likes = np.append(found, 0)[history.ids[1].locate(model.items.ids.values)]
    return TopKIndex.build([np.empty((len(likes), 0), np.float32)], likes, [0])


def _judge(
    _: int,
    rows: np.ndarray,
    seen: CSR,
    model: Model,
    query: TopNQuery,
    popular: TopKIndex,
    liked: CSR,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For the users who like something: whether each is known, and their metrics; and the items."""
    judged = np.flatnonzero(liked.counts)
    rows, seen, liked = rows[judged], seen.take(judged), liked.take(judged)
    listed = best_items(model, rows, seen, query)[1]
    baseline = popular.search([np.empty((len(rows), 0), np.float32)], seen, listed.shape[1])[1]
    baseline_ndcg = measure(baseline, liked, query.n)[:, METRICS.index("ndcg")]
    metrics = np.column_stack([measure(listed, liked, query.n), baseline_ndcg])
    return rows >= 0, metrics, np.unique(listed[rows >= 0])


def _means(metrics: np.ndarray) -> dict[str, float | None]:
    means = [math.fsum(column) / len(column) if len(column) else None for column in metrics.T]
    return dict(zip((*METRICS, "baseline_ndcg"), means, strict=True))


def _rank(
    table: EncodedRatings, tour: BatchedPass, items: np.ndarray, query: TopNQuery, least: float
) -> dict[str, Any]:
    model, runner = tour.model, tour.runner
    # A new item gets a row beyond the model's, which no list can hold.
    items = np.where(items >= 0, items, model.shape[1] + np.cumsum(items < 0))
    liked = ratings_by_batch(
        table, [np.arange(table.shape[0]), items], tour.batches, runner, least=least
    )
    sent = runner.send([query, _most_liked(model, tour.history, least, runner)])
    parts = tour.results(_judge, lambda n: (*sent, liked[n]))
    known, metrics, listed = map(np.concatenate, zip(*parts, strict=True))
    new = _means(metrics[~known])
    return _means(metrics[known]) | {
        "coverage": len(np.unique(listed[listed >= 0])) / model.shape[1],
        "ranked_users": int(known.sum()),
        "new_users": int((~known).sum()),
        "new_user_ndcg": new["ndcg"],
        "new_user_baseline_ndcg": new["baseline_ndcg"],
    }


def evaluate(
    ratings: Ratings,
    model: Model,
    runner: Runner,
    n: Any = None,
    liked: Any = None,
    history: Ratings | None = None,
) -> dict[str, Any]:
    """The result of `BlockSVD.evaluate`."""
    if n is None and liked is not None:
        raise ValueError("liked= is for the metrics of lists. Also pass their length as n=.")
    query = None if n is None else make_query(model, n, None)
    least = model.mean if liked is None else checks.real("liked", liked)
    if query is not None:
        need_ratings(model, history)
    runner = runner.for_job(ratings, None if query is None else history)

    def attempt() -> dict[str, Any]:
        table = ratings.encoded(runner)
        rows = model_rows(table, model)
        results = _rate(table, model, rows, runner)
        if query is None:
            return results
        count = table.shape[0]
        entries = model.users.counts.sum() + RESULT * count * min(query.n, model.shape[1])
        batches = Batches.of(count, entries, count * model.shape[1], runner)
        past = None if history is None else history.encoded(runner)
        tour = BatchedPass(
            model, Selection(table.ids[0].values, rows[0]), batches, past, True, runner
        )
        return results | _rank(table, tour, rows[1], query, least)

    return runner.retrying(attempt)
