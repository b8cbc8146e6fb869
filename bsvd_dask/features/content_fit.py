"""Learning how features enter the top-N scores of features/content_scores.py.

For items, the weights come from a simulated cold start. Some items are treated as if nobody had
them, and are ranked by their content scores for a sample of users. That shows which mixture of
regression and neighbours ranks best, and how much better than chance. New items that ranked
perfectly would get as many places in ordinary lists as other items do, and the rest get fewer.
The multiplier on the content score that gives them those places is called the exposure.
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
from bsvd_dask.features.content_scores import content_shares, nearest_by_content
from bsvd_dask.features.regression import RegressionRows, fit_regression, sample_rows
from bsvd_dask.features.side import FeatureWeights, SideFeatures
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.item_item.score import z_scores
from bsvd_dask.item_item.weights import Matrix
from bsvd_dask.model.model import Model
from bsvd_dask.model.score_spec import ScoreSpec
from bsvd_dask.tuning.metrics import LIST_LENGTH, STANDARD_ERRORS, standard_error
from bsvd_dask.tuning.tuner import Tuner

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_REGRESSED_USERS, _SIMULATED_USERS = 2**15, 2**10
_MAX_SAMPLED_PAIRS = 2**21
_HIDE_ONE_IN, _MAX_SIMULATED_ITEMS = 4, 2**12
_NEIGHBOR_WEIGHTS = (0, 0.125, 0.25, 0.5, 1, 2, 4)  # At 1, both terms have the same size.
_EXPOSURE_RANGE = (0.01, 16)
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


def _to_scipy(matrix: CSR, n_columns: int) -> "csr_array":
    from scipy.sparse import csr_array  # slow to import

    return csr_array(matrix.triple[::-1], (len(matrix), n_columns))


class _ColdStart(NamedTuple):
    """A simulated cold start, in which the `hidden` items are scored from their features alone.

    Dense results have a row for each of `users`, and a column for each hidden item.
    """

    model: Model
    lists: ListModel
    features: SideFeatures
    users: np.ndarray
    histories: CSR  # a row for each of `users`
    hidden: np.ndarray  # the items
    predicted: np.ndarray  # their rows of V, by a regression without them
    nearest: CSR  # their nearest items by content: their rows of C

    def marked(self, pairs: CSR) -> np.ndarray:
        """Return whether `pairs`, a part of the histories, has each hidden item."""
        ones = _to_scipy(replace(pairs, data=np.ones_like(pairs.data)), self.model.shape[1])
        marks: np.ndarray = ones[:, self.hidden].toarray() > 0
        return marks

    def terms(self, histories: CSR) -> tuple[np.ndarray, np.ndarray]:
        """Return the content score's terms: that of the regression, and that of the neighbours."""
        score, n_items = self.lists.score(self.model, ScoreSpec()), self.model.shape[1]
        profiles = score.profiles(histories)
        shares = score.shares(profiles)
        regression = score.queries(profiles, shares) @ self.predicted.T
        x = score.scorer.entries(
            profiles, Matrix.NEIGHBORS, shares[Matrix.NEIGHBORS] / self.lists.settings.sparse
        )
        return regression, (_to_scipy(x, n_items) @ _to_scipy(self.nearest, n_items).T).toarray()

    def needed_exposures(self, scores: np.ndarray) -> np.ndarray:
        """Return the least exposure that lifts a hidden item into a user's list, for each pair.

        `scores` are the content scores, (users, hidden items). The result is flat. It leaves out
        the pairs that the user already has, and those that no exposure would lift.
        """
        model, lists, histories = self.model, self.lists, self.histories
        length = min(LIST_LENGTH, model.shape[1] // 4 + 1)
        listed = model.score(ScoreSpec(), self.users, histories).search(length, histories)
        last_place, rivals = listed.scores[:, -1], listed.rows[:, -1]

        score = lists.score(model, ScoreSpec())
        popularity_weight = score.scorer.audiences(
            score.profiles(histories)
        ) @ score.weights.popular.sum(axis=0)
        unpopular = z_scores(np.append(lists.likes, 0), slice(-1))[-1]
        shortfalls = (last_place - popularity_weight * unpopular).astype(np.float32)[:, None]
        if (fitted := model.get(Factors)) is not None:
            unrated = RowValues.zeros(len(self.hidden), fitted.n_factors)
            prior = self.features.with_prior(unrated, self.hidden, np.zeros(len(self.hidden)))
            of_bias, of_product = score.weights.rating / fitted.scale
            products = fitted.users.factors[self.users] @ prior.factors.T
            shortfalls = shortfalls - of_bias * prior.bias - of_product * products

        # The item in the last place may gain from its own features too.
        rival_shares = content_shares(self.features.matrix.take(rivals), model.items.counts[rivals])
        gains = scores * (1 - rival_shares)[:, None]
        can_rise = (gains > 0) & (rivals >= 0)[:, None] & ~self.marked(histories)
        needed: np.ndarray = np.broadcast_to(shortfalls, gains.shape)[can_rise] / gains[can_rise]
        return needed


def _skill_score(scores: np.ndarray, liked: np.ndarray) -> float:
    """Return a lower confidence bound on precision, rescaled so that chance is 0 and the best 1.

    `scores` and the mask `liked` are both (users, items). Each user's list is as long as their
    number of liked items (R-precision), up to `LIST_LENGTH`.
    """
    n_liked, n_items = liked.sum(axis=1), liked.shape[1]
    length = min(LIST_LENGTH, n_items)
    top = np.argpartition(-scores, length - 1)[:, :length]
    top = np.take_along_axis(top, np.argsort(-np.take_along_axis(scores, top, 1)), 1)
    is_listed = np.arange(length) < n_liked[:, None]
    is_hit = np.take_along_axis(liked, top, 1) & is_listed
    chance = is_listed.sum(axis=1) * n_liked / n_items
    gains = is_hit.sum(axis=1) - chance
    # A lucky guess at one popular item pleases many users at once, so the items are a sample too.
    hits_by_item = np.bincount(top[is_hit], minlength=n_items)
    by_users = STANDARD_ERRORS * standard_error(gains) * len(gains)
    margin = max(by_users, standard_error(hits_by_item) * n_items)
    return float((gains.sum() - margin) / max((is_listed.sum(axis=1) - chance).sum(), 1))


def _root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values), dtype=np.float64)))


def _choose_mixture(cold: _ColdStart) -> tuple[float, float]:
    """Search a grid of weights for the neighbours' term, and return the best (skill, weight)."""
    histories = cold.histories
    liked = cold.marked(histories.where(cold.lists.confidence.liked(histories)))
    regression, neighbors = cold.terms(histories.where(~np.isin(histories.indices, cold.hidden)))
    tried = [0.0]
    if cold.lists.n_neighbors and (size := _root_mean_square(neighbors)):
        unit = (_root_mean_square(regression) or size) / size
        tried = [unit * weight for weight in _NEIGHBOR_WEIGHTS]
    best = Tuner[float]().run(tried, lambda w: _skill_score(regression + w * neighbors, liked))
    return best.score, best.settings


def _tune_weights(cold: _ColdStart) -> FeatureWeights:
    """Choose the weight of the neighbours, and the exposure for each size of the catalogue."""
    skill, neighbor_weight = _choose_mixture(cold)
    if skill <= 0:
        return cold.features.weights
    regression, neighbors = cold.terms(cold.histories)
    scores = regression + neighbor_weight * neighbors
    needed = np.sort(cold.needed_exposures(scores))
    needed = np.append(needed, np.inf).clip(*_EXPOSURE_RANGE)
    sizes = cold.model.shape[1] * _CATALOGUE_GROWTH
    # An average item is in `LIST_LENGTH / size` of all lists. New items get that times the skill,
    # so the exposure is the matching quantile of the needed ones.
    n_listed = skill * LIST_LENGTH / sizes * scores.size
    exposures = needed[np.minimum(n_listed.astype(np.int64), len(needed) - 1)]
    return cold.features.weights._replace(
        neighbors=neighbor_weight,
        catalogue_sizes=tuple(sizes.tolist()),
        exposures=tuple(exposures.tolist()),
    )


def learn_for_items(
    sampler: UserSampler, features: SideFeatures, rows: RegressionRows
) -> SideFeatures:
    """Regress the rows of V on the items' features, and tune the weights of content scores."""
    model, lists = sampler.model, sampler.model[ListModel]
    step = max(_HIDE_ONE_IN, len(rows.positions) // _MAX_SIMULATED_ITEMS + 1)
    hidden = sample_rows(len(rows.positions), step)
    fit = fit_regression(rows, lists.vectors[rows.positions], np.ones(len(rows.positions)), hidden)
    weights = features.weights._replace(
        history=float(lists.scorer(model).input_scales.mean()), exposures=_EXPOSURE_RANGE[:1]
    )
    features = replace(features, lists=fit.linear, weights=weights)
    if len(hidden) < 2:
        return features
    users, items = sampler.draw(model.users.counts, _SIMULATED_USERS), rows.positions[hidden]
    histories, nearest = sampler.histories(users), nearest_by_content(features, items)
    cold = _ColdStart(model, lists, features, users, histories, items, fit.held_out, nearest)
    return replace(features, weights=_tune_weights(cold))
