"""Offline evaluation of top-N lists by the full-ranking protocol.

Each user's list is chosen from the whole catalogue, with no sampled negatives. A held-out item is
*relevant* if its rating reaches a threshold. A pair of events is relevant if its total is
positive. While seen items are left out of the lists, it must not be one of them. Nor is an item
that the filters leave out relevant, since no list may offer it.

A test event from within the training period, as a random split gives, is no forecast. Today's
trends and a history's fading would only mislead there, so such a user's list is made without them.

Scores are means over users, and standard errors treat the users as independent.
"""

import math
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.grouping import ratings_by_batch
from bsvd_dask.evaluation.baselines import (
    Baselines,
    baseline_lists,
    own_totals,
    popularity_baselines,
)
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.model.model import Model
from bsvd_dask.model.rows import take_or_zero
from bsvd_dask.serving.batches import BatchedPass, UserBatch, without_times
from bsvd_dask.serving.choice import choose_items
from bsvd_dask.serving.top_n import TopNQuery
from bsvd_dask.tuning.metrics import (
    METRICS,
    Scores,
    ndcg_of_lists,
    ranking_metrics,
    standard_error,
)


class _BatchResult(NamedTuple):
    """The results for those m users of a batch who have a relevant item."""

    known: np.ndarray  # bool (m,): whether the model has seen the user
    metrics: dict[str, np.ndarray]  # (m,) each; NaN for a user to whom the metric does not apply
    listed: np.ndarray  # the distinct items in the known users' lists
    n_listed: np.ndarray  # and in how many lists each is


def _training_part(batch: UserBatch, test: CSR, model: Model) -> CSR:
    """Return the users' histories, without any test pairs that have leaked into them.

    `history=` may be the whole data set, from which `test` was split. The sign of that is a history
    with more pairs than the model was trained on. Only such histories lose their `test` pairs.
    """
    history = batch.history
    has_extra = history.counts > take_or_zero(model.users.counts, batch.rows)
    if not has_extra.any():
        return history
    rows = history.rows
    return history.where(~(has_extra[rows] & test.contains(rows, history.indices)))


def _looks_back(model: Model, history: CSR, relevant: CSR) -> np.ndarray:
    """Mark the users who have a `relevant` event from before the end of training.

    Positions have no common end, so each user's own last one serves.
    """
    marks, times = np.zeros(len(history), bool), relevant.times
    if times is None:
        return marks
    confidence = model[ListModel].confidence
    ends = np.full(len(history), -np.inf if confidence.now is None else confidence.now)
    if confidence.positions and history.times is not None:
        np.fmax.at(ends, history.rows, history.times)
    marks[relevant.rows[times < ends[relevant.rows]]] = True
    return marks


def _top_items(
    model: Model, rows: np.ndarray, history: CSR, excluded: CSR, relevant: CSR, query: TopNQuery
) -> np.ndarray:
    """Return the lists of the users at `rows`, each for the time of their `relevant` items."""
    if query.horizon != "ahead" or not (back := _looks_back(model, history, relevant)).any():
        return choose_items(model, rows, history, excluded, query).rows
    lists = np.empty((len(rows), min(query.n, model.shape[1])), np.int64)
    for at, own, asked in (
        (np.flatnonzero(~back), history, query),
        (np.flatnonzero(back), without_times(history), query._replace(horizon="timeless")),
    ):
        lists[at] = choose_items(model, rows[at], own.take(at), excluded.take(at), asked).rows
    return lists


def _score_batch(
    batch: UserBatch,
    model: Model,
    query: TopNQuery,
    baselines: Baselines,
    passes: np.ndarray,
    threshold: float,
    test: CSR,
) -> _BatchResult:
    history, is_relevant = _training_part(batch, test, model), test.data >= np.float32(threshold)
    is_relevant &= passes[test.indices]
    excluded = model.excluded(history, exclude_seen=query.exclude_seen)
    if model.events is not None:
        is_relevant &= test.data > 0
        if query.exclude_seen:
            is_relevant &= ~excluded.contains(test.rows, test.indices)
    relevant = test.where(is_relevant)
    scored = np.flatnonzero(relevant.counts)
    rows, history, relevant = batch.rows[scored], history.take(scored), relevant.take(scored)
    excluded = excluded.take(scored)
    top_items = _top_items(model, rows, history, excluded, relevant, query)

    metrics = ranking_metrics(top_items, relevant, query.n)
    for name, index in zip(("baseline_ndcg", "recent_baseline_ndcg"), baselines, strict=True):
        if index is not None:
            popular_items = baseline_lists(index, excluded, query)
            metrics[name] = ndcg_of_lists(popular_items, relevant, query.n)
    if model.events is not None and not query.exclude_seen:
        favourites = baseline_lists(
            baselines.most_liked, excluded, query, own_totals(model, history)
        )
        metrics["repeat_baseline_ndcg"] = ndcg_of_lists(favourites, relevant, query.n)
    known_items = relevant.where(relevant.indices < model.shape[1])
    metrics["new_item_share"] = 1 - known_items.counts / relevant.counts
    metrics["known_item_ndcg"] = metrics["ndcg"]
    if len(known_items.indices) < len(relevant.indices):
        metrics["known_item_ndcg"] = ndcg_of_lists(top_items, known_items, query.n)
    listed = top_items[rows >= 0]
    return _BatchResult(rows >= 0, metrics, *np.unique(listed[listed >= 0], return_counts=True))


def _mean(values: np.ndarray) -> float | None:
    values = values[~np.isnan(values)]
    return math.fsum(values) / len(values) if len(values) else None


def _popularity_percentiles(counts: np.ndarray) -> np.ndarray:
    """Return each item's percentile by its number of ratings, from 0 to 1. Ties share the mean."""
    ordered = np.sort(counts)
    below, up_to = np.searchsorted(ordered, counts), np.searchsorted(ordered, counts, "right")
    percentiles: np.ndarray = (below + up_to) / (2 * len(counts))
    return percentiles


def _summarise(results: list[_BatchResult], model: Model, allowed: np.ndarray | None) -> Scores:
    is_known = np.concatenate([batch.known for batch in results])
    known, new = {}, {}
    for name in results[0].metrics:
        values = np.concatenate([batch.metrics[name] for batch in results])
        known[name], new[name] = values[is_known], values[~is_known]
    exposure = np.zeros(model.shape[1], np.int64)  # the number of lists that hold each item
    for batch in results:
        exposure[batch.listed] += batch.n_listed

    # These keys are always present, and are None if there is no user to average over. The keys
    # that are added under a condition are absent when they do not apply.
    scores = {name: _mean(known[name]) for name in (*METRICS, "baseline_ndcg")}
    baselines = [name for name in known if name.endswith("baseline_ndcg")]
    if is_known.any():
        scores |= {name: _mean(known[name]) for name in baselines}
    if is_known.sum() > 1:
        best_baseline = max((known[name] for name in baselines), key=np.sum)
        scores["ndcg_error"] = standard_error(known["ndcg"], ddof=1)
        scores["ndcg_gain_error"] = standard_error(known["ndcg"] - best_baseline, ddof=1)
    if known["new_item_share"].any():
        scores["new_item_share"] = _mean(known["new_item_share"])
        if (known_item_ndcg := _mean(known["known_item_ndcg"])) is not None:
            scores["known_item_ndcg"] = known_item_ndcg
    n_allowed = len(exposure) if allowed is None else int(allowed.sum())
    scores["coverage"] = int(np.count_nonzero(exposure)) / n_allowed
    if exposure.any():
        percentiles = _popularity_percentiles(model.items.counts)
        scores["popularity"] = float(np.average(percentiles, weights=exposure))
    scores["ranked_users"] = int(is_known.sum())
    scores["new_users"] = int((~is_known).sum())
    scores["new_user_ndcg"] = _mean(new["ndcg"])
    scores["new_user_baseline_ndcg"] = _mean(new["baseline_ndcg"])
    return scores


def score_lists(
    test: EncodedRatings,
    users: BatchedPass,
    item_rows: np.ndarray,
    query: TopNQuery,
    threshold: float,
) -> Scores:
    """Make a list for each of the `users` of `test`, and compare it with their relevant items.

    `item_rows` has the model's row, or -1, for each item code of `test`.
    """
    model, runner = users.model, users.runner
    # An unknown item gets a column beyond the model's. It is relevant, but no list can hold it.
    columns = np.where(item_rows >= 0, item_rows, model.shape[1] + np.cumsum(item_rows < 0))
    passes = np.zeros(columns.max(initial=0) + 1, bool)
    passes[columns] = query.filter.passes(test.ids[1].values, item_rows)
    positions = [np.arange(test.shape[0]), columns]
    unit, types = model.events and model.events.time_unit, model.event_types
    tested = ratings_by_batch(test, positions, users.batches, runner, unit=unit, events=types).parts
    sent = runner.send(
        [query, popularity_baselines(model, users.history, threshold, runner), passes]
    )
    results = users.results(_score_batch, lambda number: (*sent, threshold, tested[number]))
    return _summarise(list(results), model, query.filter.allowed)
