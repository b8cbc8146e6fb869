"""Learning how features enter the top-N scores of features/content_scores.py.

For items, the weights of each task come from a simulated cold start. Some items are treated as if
nobody had them, and the list model's learner finds the weights that rank them best for a sample of
users. Its loss ignores their common scale, the exposure, which decides how often new items are
listed. New items that ranked perfectly would get as many places in ordinary lists as other items
do, and the rest get fewer.

Few events can prove nothing, so the neighbours also get a prior weight, which fades with evidence.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bsvd_dask.data.batches import Batches
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.data.grouping import ratings_by_batch
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.runner import Runner
from bsvd_dask.factors.part import Factors
from bsvd_dask.factors.row_values import RowValues
from bsvd_dask.features.content_scores import ContentSearch, content_shares, prior_share, to_scipy
from bsvd_dask.features.regression import RegressionRows, fit_regression, sample_rows, shuffled
from bsvd_dask.features.side import SideFeatures, TaskWeights
from bsvd_dask.item_item.candidates import N_UNSEEN
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.item_item.score import WeightedScore
from bsvd_dask.item_item.scorer import z_scores
from bsvd_dask.item_item.weights import ContentWeights, Task
from bsvd_dask.kernels.cpu.softmax_loss import RankingProblem
from bsvd_dask.model.model import Model
from bsvd_dask.model.score_spec import ScoreSpec
from bsvd_dask.tuning.metrics import LIST_LENGTH, STANDARD_ERRORS, standard_error
from bsvd_dask.tuning.ranking_weights import learn_weights, ndcg_per_dcg

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_REGRESSED_USERS, _SIMULATED_USERS = 2**15, 2**10
_MAX_SAMPLED_PAIRS = 2**21
_HIDE_ONE_IN, _MAX_SIMULATED_ITEMS = 4, 2**12
_EXPOSURE_RANGE = (0.01, 16)  # At 1, a user's best new items get a content score of about 1.
_PRIOR_WEIGHT = 64  # Before any evidence, this lets like content outweigh popularity.
_CATALOGUE_GROWTH = 2.0 ** np.arange(11)


class UserSampler(NamedTuple):
    """Fetches the histories of some of a model's users, wherever they are."""

    model: Model
    source: Ratings | None  # read only if the model keeps no ratings
    runner: Runner

    def draw(self, counts: np.ndarray, most: int) -> np.ndarray:
        """Return the positions of a random sample of users, who have `counts` pairs each.

        It has at most `most` users, and no more than about `_MAX_SAMPLED_PAIRS` pairs.
        """
        step = int(max(len(counts) / most, counts.sum() / _MAX_SAMPLED_PAIRS)) + 1
        return sample_rows(len(counts), step)

    def histories(self, users: np.ndarray) -> CSR:
        """Return a row of ratings or events for each of the rows `users`."""
        model, source = self.model, self.source
        if model.users.rated is not None:
            return model.users.rated.take(users)
        if source is None or not len(users):
            return CSR.empty(len(users))
        events, positions = model.events, np.full(model.shape[0] + 1, -1)
        positions[users] = np.arange(len(users))

        def read(encoded: EncodedRatings, runner: Runner) -> CSR:
            user_rows, item_rows = model.rows_of(encoded.ids)
            wanted = [positions[user_rows], item_rows]
            unit, batches = events and events.time_unit, Batches(len(users), 1)
            parts = ratings_by_batch(
                encoded, wanted, batches, runner, unit=unit, events=model.event_types
            ).parts
            histories: CSR = runner.gather(parts)[0]
            return histories

        return source.run_pass(self.runner, read)


def learn_for_users(
    sampler: UserSampler, features: SideFeatures, rows: RegressionRows
) -> SideFeatures:
    """Regress the mean projection of the items in a user's history on the user's features."""
    model = sampler.model
    rows = rows.take(sampler.draw(model.users.counts[rows.positions], _REGRESSED_USERS))
    profiles = model[ListModel].scorer(model).profiles(sampler.histories(rows.positions))
    evidence = np.maximum(profiles.evidence[:, 0], 1e-6)
    means = profiles.projections / evidence[:, None]
    return replace(features, lists=fit_regression(rows, means, evidence / (1 + evidence)).linear)


def _scores(terms: list[np.ndarray], weights: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the weighted sum of `terms`, at some `columns` of each row."""
    taken = [np.take_along_axis(term, columns, 1) for term in terms]
    return np.asarray(np.einsum("t,tuc->uc", weights, taken))


class _ColdStart(NamedTuple):
    """A simulated cold start, in which the `hidden` items are scored from their features alone.

    Dense results have a row for each of `users`, and a column for each hidden item.
    """

    model: Model
    features: SideFeatures
    users: np.ndarray
    histories: CSR  # a row for each of `users`
    hidden: np.ndarray  # the items
    predicted: np.ndarray  # their rows of V, by a regression without them
    nearest: "csr_array"  # a column for each, with its nearest items by content

    def marked(self, pairs: CSR) -> np.ndarray:
        """Return whether `pairs`, a part of the histories, has each hidden item."""
        ones = to_scipy(replace(pairs, data=np.ones_like(pairs.data)), self.model.shape[1])
        marks: np.ndarray = ones[:, self.hidden].toarray() > 0
        return marks

    def split(self, task: Task) -> tuple[CSR, np.ndarray]:
        """Return the histories without the hidden items, and a mask of the hits among those.

        For the next event, a user's hits are their latest ones, and the history ends there.
        """
        histories = self.histories
        is_hidden = np.isin(histories.indices, self.hidden)
        is_hit, is_past = is_hidden & self.model[ListModel].confidence.liked(histories), ~is_hidden
        if task.horizon == "next" and histories.times is not None:
            latest = np.full(len(histories), np.nan)
            np.fmax.at(latest, histories.rows[is_hit], histories.times[is_hit])
            is_hit &= histories.times == latest[histories.rows]
            is_past &= ~(histories.times >= latest[histories.rows])
        return histories.where(is_past), self.marked(histories.where(is_hit))

    def terms(self, spec: ScoreSpec, histories: CSR) -> list[np.ndarray]:
        """Return the term of each of the `ContentWeights`."""
        lists = self.model[ListModel]
        score = WeightedScore(lists.scorer(self.model), lists.weights_for(spec), ContentWeights())
        profiles = score.profiles(histories)
        shares = score.shares(profiles)
        terms = [score.queries(profiles, shares) @ self.predicted.T]
        for weights in ContentWeights(neighbors=1), ContentWeights(plain_neighbors=1):
            entries = score.content_entries(profiles, shares, weights)
            terms.append((to_scipy(entries, self.model.shape[1]) @ self.nearest).toarray())
        return terms

    def needed_exposures(
        self, spec: ScoreSpec, weights: np.ndarray, columns: np.ndarray
    ) -> np.ndarray:
        """Return, in ascending order, the exposures that lift hidden items into users' lists.

        `columns` has some hidden items for each user. Those that the user has are left out.
        """
        histories = self.histories
        scores = _scores(self.terms(spec, histories), weights, columns)
        model, lists = self.model, self.model[ListModel]
        length = min(LIST_LENGTH, model.shape[1] // 4 + 1)
        seen = model.excluded(histories, exclude_seen=not spec.repeats)
        listed = model.score(spec, self.users, histories).search(length, seen)
        last_place, rivals = listed.scores[:, -1], listed.rows[:, -1]

        score = lists.score(model, spec)
        likes = lists.likes, *(lists.likes * trend for trend in lists.trends.T)
        unpopular = np.array([z_scores(np.append(each, 0), slice(-1))[-1] for each in likes])
        by_audience = unpopular @ score.weights.popular[: len(likes)]
        popularity = score.scorer.audiences(score.profiles(histories)) @ by_audience
        shortfalls = np.broadcast_to((last_place - popularity)[:, None], scores.shape)
        if (fitted := model.get(Factors)) is not None:
            unrated = RowValues.zeros(len(self.hidden), fitted.n_factors)
            prior = self.features.with_prior(unrated, self.hidden, np.zeros(len(self.hidden)))
            of_bias, of_product = score.weights.rating / fitted.scale
            products = fitted.users.factors[self.users] @ prior.factors.T
            ratings = of_bias * prior.bias + of_product * products
            shortfalls = shortfalls - np.take_along_axis(ratings, columns, 1)

        # The item in the last place may gain from its own features too.
        rival_shares = content_shares(self.features.matrix.take(rivals), model.items.counts[rivals])
        gains = scores * (1 - rival_shares)[:, None]
        can_rise = (gains > 0) & (rivals >= 0)[:, None]
        can_rise &= ~np.take_along_axis(self.marked(histories), columns, 1)
        return np.sort(shortfalls[can_rise] / gains[can_rise])


def _skill_score(ranked: np.ndarray, liked: np.ndarray) -> float:
    """Return a lower confidence bound on precision, rescaled so that chance is 0 and the best 1.

    `ranked` has each user's best columns of the mask `liked`, in order. Their list is as long as
    their number of liked items (R-precision), up to `LIST_LENGTH`.
    """
    n_liked, n_items, top = liked.sum(axis=1), liked.shape[1], ranked[:, :LIST_LENGTH]
    is_listed = np.arange(top.shape[1]) < n_liked[:, None]
    is_hit = np.take_along_axis(liked, top, 1) & is_listed
    chance = is_listed.sum(axis=1) * n_liked / n_items
    gains = is_hit.sum(axis=1) - chance
    # A lucky guess at one popular item pleases many users at once, so the items are a sample too.
    hits_by_item = np.bincount(top[is_hit], minlength=n_items)
    by_users = STANDARD_ERRORS * standard_error(gains) * len(gains)
    margin = max(by_users, standard_error(hits_by_item) * n_items)
    return float((gains.sum() - margin) / max((is_listed.sum(axis=1) - chance).sum(), 1))


def _unit_weight(values: np.ndarray) -> float:
    """Return what gives `values` a root mean square of 1, or 0 if they are all 0."""
    size = float(np.sqrt(np.mean(np.square(values), dtype=np.float64)))
    return 1 / size if size else 0.0


def _learn_mixture(terms: list[np.ndarray], liked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights of `terms` that rank the `liked` items best, and users' candidates."""
    units, n = np.array([*map(_unit_weight, terms)], np.float32), min(N_UNSEEN, liked.shape[1])
    start = np.array([1, 0.5, 0.5], np.float32)  # The regression counts as much as the neighbours.
    scores = sum(weight * term for weight, term in zip(start * units, terms, strict=True))
    columns = np.argpartition(-scores, n - 1)[:, :n]
    values = np.zeros((len(liked), len(terms), N_UNSEEN), np.float32)
    values[..., :n] = np.stack([np.take_along_axis(term, columns, 1) for term in terms], axis=1)
    values *= units[:, None]
    allowed, hits = np.zeros((2, len(liked), N_UNSEEN), bool)
    allowed[:, :n], hits[:, :n] = True, np.take_along_axis(liked, columns, 1)
    worth = (hits.any(axis=1) & values.any(axis=(1, 2))) * ndcg_per_dcg(liked.sum(axis=1))
    problem = RankingProblem(values, np.arange(len(terms)), (0, len(terms)), allowed, hits, worth)
    learnt = learn_weights(problem, start, np.zeros(len(terms))) if worth.any() else start
    return learnt * units, columns


def _learn_task(cold: _ColdStart, task: Task) -> TaskWeights:
    """Learn the mixture of the terms, and find the exposure for each size of the catalogue."""
    spec = ScoreSpec(horizon=task.horizon, repeats=task.repeats)
    histories, liked = cold.split(task)
    terms = cold.terms(spec, histories)
    weights, columns = _learn_mixture(terms, liked)
    scores = _scores(terms, weights, columns)
    unit = _unit_weight(scores.max(axis=1))
    skill = _skill_score(np.take_along_axis(columns, np.argsort(-scores), 1), liked)
    exposures = np.zeros(len(_CATALOGUE_GROWTH))
    if skill > 0:
        needed = np.append(cold.needed_exposures(spec, unit * weights, columns), np.inf)
        # An average item is in `LIST_LENGTH / size` of all lists. New items get that times the
        # skill, so the exposure is the matching quantile of the needed ones.
        n_listed = skill * LIST_LENGTH * liked.size / (cold.model.shape[1] * _CATALOGUE_GROWTH)
        exposures = needed[np.minimum(n_listed.astype(np.int64), len(needed) - 1)]
    mixture = ContentWeights(*(unit * weights).tolist())
    return TaskWeights(mixture, tuple(exposures.clip(*_EXPOSURE_RANGE).tolist()))


def learn_for_items(
    sampler: UserSampler, features: SideFeatures, rows: RegressionRows
) -> SideFeatures:
    """Regress the rows of V on the items' features, and learn the weights of their terms."""
    model, lists = sampler.model, sampler.model[ListModel]
    step = max(_HIDE_ONE_IN, len(rows.positions) // _MAX_SIMULATED_ITEMS + 1)
    # In the order of the ids, which may follow popularity, ties would pass for skill.
    hidden = shuffled(len(rows.positions))[::step]
    fit = fit_regression(rows, lists.vectors[rows.positions], np.ones(len(rows.positions)), hidden)
    weights = features.weights._replace(
        history=float(lists.scorer(model).input_scales.mean()),
        catalogue_sizes=tuple((model.shape[1] * _CATALOGUE_GROWTH).tolist()),
    )
    features = replace(features, lists=fit.linear, weights=weights)
    tasks = {Task(): TaskWeights(ContentWeights(), (0.0,) * len(_CATALOGUE_GROWTH))}
    if len(hidden) > 1 and model.users.counts.any():
        users, items = sampler.draw(model.users.counts, _SIMULATED_USERS), rows.positions[hidden]
        nearest = CSR.empty(len(items))
        if lists.n_neighbors:
            nearest = ContentSearch.of(features).nearest(items)
        by_column, histories = (
            to_scipy(nearest, model.shape[1]).T.tocsr(),
            sampler.histories(users),
        )
        predicted = fit.held_out * (not fit.linear.is_constant)
        cold = _ColdStart(model, features, users, histories, items, predicted, by_column)
        # Each task has its own copy of the model, so that no index outlives it.
        tasks = {
            task: _learn_task(cold._replace(model=model.with_part(lists)), task)
            for task in lists.weights
            if task.horizon != "unknown"
        }
    prior = _PRIOR_WEIGHT * prior_share(model.users.counts) if lists.n_neighbors else 0.0
    return replace(features, tasks={k: each._replace(prior=prior) for k, each in tasks.items()})
