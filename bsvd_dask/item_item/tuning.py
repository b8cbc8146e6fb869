"""Choosing the list model's `Settings` by coordinate ascent on the NDCG of held-out pairs.

The settings act only on scores, so one fit serves every trial. One search finds each user's
candidates, and a trial only ranks those anew. The sample is small, so a trial is judged by a lower
confidence bound on its gain, from the paired differences between users' NDCG.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.engine.graph import Graph
from bsvd_dask.engine.runner import Runner
from bsvd_dask.item_item.holdout import Holdout
from bsvd_dask.item_item.part import ListModel, Profiles
from bsvd_dask.item_item.settings import Settings
from bsvd_dask.scores.cache import Cache
from bsvd_dask.scores.index import TopKIndex
from bsvd_dask.scores.score import Score
from bsvd_dask.tuning.metrics import (
    LIST_LENGTH,
    STANDARD_ERRORS,
    find_hits,
    ndcg,
    standard_error,
)
from bsvd_dask.tuning.tuner import Tuner

MIN_USERS = 50  # A smaller sample decides nothing.
_PERSONAL_CANDIDATES = 40
_DEPTH = 30  # This is the cutoff of the NDCG, and the number of popular items among candidates.
_USERS_PER_TASK = 512

_SCORE_GRID = {
    "spectrum": (0.05, 0.15, 0.25, 0.35, 0.45, 0.55, 0.7, 0.9),
    "popularity": (0.0, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5),
    "sparse": (0.2, 0.4, 0.6, 0.8, 1.0, 1.4, 2.0),
}
_TRENDS = (0.0, 0.5, 1.0, 1.5, 2.0)
FULL_FALLBACK = 0.999  # Taste only breaks ties between equally popular items.
_FALLBACKS = (0.0, 0.1, 0.25, 0.5, 0.75, FULL_FALLBACK)
_ROUNDS = 3
_STEPS = 2  # One move goes at most this far along an axis of the grid.

_TOLERATED_LOSS = 0.03  # Varied lists may lose this share of the most popular items' NDCG.
# For ratings, a trial that lists 1% fewer distinct items must gain this many percent of NDCG.
_COVERAGE_PRICE = 0.3


class Point(NamedTuple):
    """A point in the search. `half_life` belongs to `Confidence`, and the rest to `Settings`."""

    spectrum: float
    sparse: float
    popularity: float
    trend: float
    trend_half_life: float | None
    fallback: float
    half_life: float | None

    @classmethod
    def of(cls, lists: ListModel) -> "Point":
        """Return the point at which a model stands."""
        values = lists.settings._asdict() | {"half_life": lists.confidence.half_life}
        return cls._make(values[name] for name in cls._fields)

    def changed(self, name: str, value: float | None) -> "Point":
        """Return this point, moved along one axis."""
        return Point._make((self._asdict() | {name: value}).values())

    def applied_to(self, settings: Settings) -> Settings:
        """Return `settings` with the values of this point."""
        values = self._asdict()
        del values["half_life"]
        return settings._replace(**values)


def _search(history: CSR, lists: ListModel, cache: Cache) -> np.ndarray:
    score = Score(
        lists.personal_terms(lists.profiles(history)), (len(history), len(lists.counts)), cache
    )
    return score.search(_PERSONAL_CANDIDATES, history).rows


def _find_candidates(lists: ListModel, history: CSR, runner: Runner) -> np.ndarray:
    """Return a row of ascending unseen items for each user. Repeats and gaps are -1."""
    graph, bounds = Graph(), [*range(0, len(history), _USERS_PER_TASK), len(history)]
    _search(history.cut(0, 1), lists, cache := Cache())  # builds the index that the tasks share
    tasks = graph.each(_search, [history.split(bounds)], lists, cache)
    personal = np.concatenate(runner.local.compute(graph, tasks))
    popular = TopKIndex.of_offsets(lists.popularity).best_offsets(history, _DEPTH).rows
    candidates = np.sort(np.hstack([personal, popular]))
    candidates[:, 1:][candidates[:, 1:] == candidates[:, :-1]] = -1
    return candidates


class _Evaluator:
    """Measures trials on held-out pairs that are all liked.

    It computes each term of a score only once.
    """

    def __init__(
        self,
        lists: ListModel,
        holdout: Holdout,
        trends: Mapping[float | None, np.ndarray],
        runner: Runner,
    ) -> None:
        self.lists, self.trends, self.runner = lists, trends, runner
        self.history, self.n_liked = holdout.history, holdout.held.counts
        self.user_weights = holdout.weights / holdout.weights.mean()

        self.candidates = _find_candidates(lists, self.history, runner)
        width, items = self.candidates.shape[1], self.candidates.clip(0).ravel().astype(np.uint32)
        # The candidates as a CSR pattern. Adding `gaps` to their scores ranks the padding last.
        indptr = np.arange(len(self.history) + 1) * width
        self.pairs = CSR(indptr, items, np.empty(len(items), np.float32))
        self.gaps = np.where(self.candidates < 0, -np.inf, 0).astype(np.float32)
        self.hit_users, self.hit_columns = np.nonzero(find_hits(self.candidates, holdout.held))
        self.wins_ties = np.arange(width) < self.hit_columns[:, None]  # the lower item comes first

        self._by_half_life: dict[float | None, tuple[Profiles, np.ndarray]] = {}
        self._dense: dict[tuple[float | None, float], np.ndarray] = {}
        self._ndcg: dict[Point, np.ndarray] = {}
        self._coverage: dict[Point, int] = {}

    def _scores(self, trial: Point) -> np.ndarray:
        """Return the scores of `candidates`."""
        settings = trial.applied_to(self.lists.settings)
        lists = self.lists.with_settings(settings, self.trends.get(trial.trend_half_life))
        if trial.half_life not in self._by_half_life:
            confidence = lists.confidence._replace(half_life=trial.half_life)
            profiles = lists.profiles(self.history, confidence)
            self._by_half_life[trial.half_life] = (
                profiles,
                lists.sparse_products(profiles, self.pairs),
            )
        profiles, sparse = self._by_half_life[trial.half_life]
        if (key := (trial.half_life, trial.spectrum)) not in self._dense:
            self._dense[key] = lists.dense_products(profiles, self.pairs)
        scores = lists.combine(profiles, self.pairs, self._dense[key], sparse)
        return np.add(scores.reshape(self.gaps.shape), self.gaps)

    def ndcg(self, trial: Point) -> np.ndarray:
        """Return each user's NDCG, times their weight."""
        if trial not in self._ndcg:
            scores = self._scores(trial)
            rivals, own = scores[self.hit_users], scores[self.hit_users, self.hit_columns, None]
            ranks = np.count_nonzero((rivals > own) | (rivals == own) & self.wins_ties, axis=1)
            unweighted = ndcg(self.hit_users, ranks, self.n_liked, _DEPTH)
            self._ndcg[trial] = unweighted * self.user_weights
        return self._ndcg[trial]

    def measure_all(self, trials: Sequence[Point]) -> None:
        """Compute the `ndcg` of several trials at once, on local threads."""
        if new := [trial for trial in trials if trial not in self._ndcg]:
            self.runner.local.map(self.ndcg, new)

    def coverage(self, trial: Point) -> int:
        """Return the number of distinct items in the users' lists."""
        if trial not in self._coverage:
            scores = self._scores(trial)
            lowest_listed = np.partition(scores, -LIST_LENGTH)[:, -LIST_LENGTH, None]
            self._coverage[trial] = len(np.unique(self.candidates[scores >= lowest_listed]))
        return self._coverage[trial]

    def gain_lower_bound(self, trial: Point, over: Point) -> float:
        """Return a lower confidence bound on a trial's gain, as a share of the other's NDCG."""
        differences = self.ndcg(trial) - self.ndcg(over)
        bound = differences.mean() - STANDARD_ERRORS * standard_error(differences)
        return float(bound / max(self.ndcg(over).mean(), 1e-9))


def _ascend(
    evaluator: _Evaluator,
    start: Point,
    grid: Mapping[str, Sequence[float | None]],
    coverage_price: float,
) -> Point:
    """Return the best trial that coordinate ascent over `grid` reaches from `start`.

    It maximizes the lower confidence bound on the gain over `start`. A trial that lists fewer
    distinct items than `start` pays `coverage_price` times the log of the ratio.
    """
    tuner = Tuner[Point]()

    def score(trial: Point) -> float:
        gain = evaluator.gain_lower_bound(trial, start)
        # Coverage can only lower a score, so it is measured only for a trial that could win.
        if coverage_price and tuner.trials and gain > tuner.best.score:
            gain += coverage_price * min(
                np.log(evaluator.coverage(trial) / evaluator.coverage(start)), 0
            )
        return gain

    best = tuner.run([start], score).settings  # The other trials reuse its terms.
    for _ in range(_ROUNDS):
        before = best
        for name, values in grid.items():
            at = values.index(getattr(best, name))  # Each default must lie on its grid.
            trials = [best.changed(name, v) for v in values[max(at - _STEPS, 0) : at + _STEPS + 1]]
            evaluator.measure_all(trials)
            best = tuner.run(trials, score).settings
        if best == before:
            break
    return best


def _choose(
    evaluator: _Evaluator, start: Point, grid: Mapping[str, Sequence[float | None]]
) -> Point:
    """Return the trial to use, with a guard against doing worse than the most popular items.

    For ratings, a search that also values coverage comes first. Its result stands if it is
    confidently within `_TOLERATED_LOSS` of the most popular items. Otherwise, and for events, the
    search is on NDCG alone. That result is mixed with popularity (`fallback`), unless it
    significantly beats the most popular items and the safest mixture does not significantly beat
    it.
    """

    def gain_over_popular(trial: Point) -> float:
        return evaluator.gain_lower_bound(trial, trial._replace(fallback=FULL_FALLBACK))

    if not evaluator.lists.confidence.events:
        varied = _ascend(evaluator, start, grid, _COVERAGE_PRICE)
        if gain_over_popular(varied) > -_TOLERATED_LOSS:
            return varied
    best = _ascend(evaluator, start, grid, 0)
    mixtures = [best._replace(fallback=fallback) for fallback in _FALLBACKS]
    safest = Tuner[Point]().run(mixtures, gain_over_popular).settings
    if gain_over_popular(best) > 0 and evaluator.gain_lower_bound(safest, best) <= 0:
        return best
    return safest


def tune_settings(
    lists: ListModel,
    holdout: Holdout,
    runner: Runner,
    trends: Mapping[float | None, np.ndarray],
    half_lives: Sequence[float | None],
) -> Point:
    """Choose the settings for `lists`, which was fitted without `holdout.held`.

    `trends` has the items' trends at `holdout.cut` for each half-life to try, and is empty if time
    is not to be used. `half_lives` are those to try for the users' histories.
    """
    start = Point.of(lists)
    liked = holdout.held.where(lists.confidence.liked(holdout.held))
    holdout = holdout._replace(held=liked).take(np.flatnonzero(liked.counts))
    if len(holdout.users) < MIN_USERS:
        return start
    grid: dict[str, Sequence[float | None]] = dict(_SCORE_GRID)
    if trends:
        grid = {"trend": _TRENDS, "trend_half_life": [*trends], "half_life": half_lives} | grid
        confidence = lists.confidence._replace(now=holdout.cut)
        lists = replace(lists, trend=trends[start.trend_half_life], confidence=confidence)
    return _choose(_Evaluator(lists, holdout, trends, runner), start, grid)
