"""Learning the `Weights` of each `Task` on held-out events."""

import numpy as np

from bsvd_dask.engine.runner import Runner
from bsvd_dask.item_item.candidates import (
    N_UNSEEN,
    Candidates,
    CandidateSearch,
    Sample,
    centred_mean_square,
)
from bsvd_dask.item_item.holdout import MIN_USERS, Holdout
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.item_item.scorer import Scorer
from bsvd_dask.item_item.tasks import lowest_of, only_popular, start_of, terms_of
from bsvd_dask.item_item.weights import Audience, Task, Weights
from bsvd_dask.kernels.cpu.softmax_loss import RankingProblem
from bsvd_dask.tuning.metrics import STANDARD_ERRORS
from bsvd_dask.tuning.ranking_weights import gain_in_errors, learn_weights, ndcg_per_dcg, ndcg_under

_TOLERATED_LOSS = 0.03  # Personal lists may lose this share of the most popular items' NDCG.
_MIN_HITS = 20  # A task is learnt only if so many users have a hit among their candidates.


def _solve(lists: ListModel, task: Task, problem: RankingProblem) -> Weights:
    """Learn the weights of `task`. On weak data, return those of the most popular items.

    Learning flatters its result. So unless the start is ahead of the most popular items already,
    the learnt weights must show that they are not clearly behind.
    """
    used, start = terms_of(lists, task).to_vector(), start_of(lists, task)
    first, popular = start.to_vector(), only_popular(lists, start).to_vector()
    learnt = first.copy()
    learnt[used] = learn_weights(problem, first[used], lowest_of(task).to_vector()[used])
    of_first, of_popular = (ndcg_under(problem, each[used]) for each in (first, popular))
    if of_first.sum() <= of_popular.sum():
        gain = gain_in_errors(ndcg_under(problem, learnt[used]), of_popular, _TOLERATED_LOSS)
        return Weights.from_vector(learnt if gain > STANDARD_ERRORS else popular)
    return Weights.from_vector(learnt)


def _for_known_users(
    search: CandidateSearch, found: Candidates, task: Task, target: int
) -> Weights | None:
    """Return the weights of `task`, or None if too few users have a hit.

    `target` is the position of its hits among the horizons of `found`.
    """
    scorer, used = search.scorer, terms_of(search.scorer.lists, task)
    allowed = found.filled if task.repeats else found.filled & ~found.seen
    hits = found.hits[:, target] & allowed
    if np.count_nonzero(hits.any(axis=1)) < _MIN_HITS:
        return None
    mask = used.to_vector()
    problem = RankingProblem(
        found.values,
        np.flatnonzero(mask[search.wanted.to_vector()]),
        (int(used.personal.sum()), int(mask.sum() - used.exponents.sum())),
        allowed,
        hits,
        found.weights
        * hits.any(axis=1)
        * ndcg_per_dcg(found.n_liked[:, target, int(task.repeats)]),
    )
    weights = _solve(scorer.lists, task, problem)
    # The gains of the candidates' values were those for the exponents of the search.
    change = centred_mean_square(scorer, weights.exponents) / search.energy_to_mean_square
    return weights._replace(personal=weights.personal * change**0.5)


def _for_unknown_users(scorer: Scorer, sample: Sample, biases: np.ndarray | None) -> Weights:
    """Return the weights of the one list that suits all of `sample` best."""
    task, liked = Task("unknown"), sample.liked["ahead"]
    kinds = np.flatnonzero(terms_of(scorer.lists, task).popular[:, Audience.EVERYONE])
    columns = scorer.popularities.T[kinds]
    items = np.argsort(-columns.max(axis=0), kind="stable")[:N_UNSEEN]
    terms = columns if biases is None else np.vstack([columns, biases])
    # The loss is a sum over hits, so each candidate stands for all the users who have it as one.
    worth = np.repeat(sample.weights * ndcg_per_dcg(liked.counts), liked.counts)
    if not (worth := np.bincount(liked.indices, worth, columns.shape[1])[items]).any():
        return start_of(scorer.lists, task)
    values = np.zeros((len(items), len(terms), N_UNSEEN), np.float32)
    values[..., : len(items)], hits = terms[:, items], np.eye(len(items), N_UNSEEN, dtype=bool)
    allowed = np.tile(hits.any(axis=0), (len(items), 1))
    problem = RankingProblem(values, np.arange(len(terms)), (0, len(terms)), allowed, hits, worth)
    vector, used = (of(scorer.lists, task).to_vector() for of in (start_of, terms_of))
    vector[used] = learn_weights(problem, vector[used], lowest_of(task).to_vector()[used])
    return Weights.from_vector(vector)


def learn_tasks(
    lists: ListModel, holdout: Holdout, biases: np.ndarray | None, runner: Runner
) -> dict[Task, Weights]:
    """Return the weights of those tasks for which `holdout` has enough evidence.

    `lists` is the model from before the held-out events. For ratings, `biases` are the items'.
    """
    scorer, sample = Scorer(lists), Sample.of(holdout, lists)
    if len(sample.weights) < MIN_USERS:
        return {}
    # The hits of "next" lie all over the log, so they serve "timeless" too.
    positions = {horizon: n for n, horizon in enumerate(sample.liked)}
    positions["timeless"] = len(positions) - 1
    targets = {task: positions[task.horizon] for task in lists.weights if task.horizon in positions}
    masks = zip(*(terms_of(lists, task) for task in targets), strict=True)
    wanted = Weights(*(np.any(each, axis=0) for each in masks))
    starts = [start_of(lists, Task(horizon)).to_vector() for horizon in sample.liked]
    search = CandidateSearch(
        scorer, Weights.from_vector(np.max(starts, axis=0)), wanted, biases, runner
    )
    found = search.run(sample)
    learnt = runner.local.map(lambda t: _for_known_users(search, found, t, targets[t]), [*targets])
    by_task = {task: weights for task, weights in zip(targets, learnt, strict=True) if weights}
    return by_task | {Task("unknown"): _for_unknown_users(scorer, sample, biases)}
