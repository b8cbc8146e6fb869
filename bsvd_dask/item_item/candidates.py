"""What the weights are learnt from: held-out users' candidate items, and each term's value there.

One search finds each user's candidates. Any weights then only rank those anew.
"""

from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.engine.runner import Runner
from bsvd_dask.item_item.holdout import Holdout, ranks_in_rows, uniform_draws
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.item_item.score import WeightedScore
from bsvd_dask.item_item.scorer import Scorer
from bsvd_dask.item_item.weightings import weigh
from bsvd_dask.item_item.weights import Matrix, Weighting, Weights
from bsvd_dask.kernels.devices import beside, call_on
from bsvd_dask.kernels.dispatch import sampled_dots, sampled_product
from bsvd_dask.model.score_spec import Horizon
from bsvd_dask.scores.cache import Cache
from bsvd_dask.scores.score import Score
from bsvd_dask.scores.terms import Offsets
from bsvd_dask.tuning.metrics import find_hits

# So many candidates are new to the user, and so many are from their history. Both are multiples of
# `LANES`. The new ones are a few of each kind of popularity, and else the best by personal terms.
N_UNSEEN, _N_OWN = 64, 32
_N_POPULAR = 8
_USERS_PER_TASK = 256
_SHORT, _SHORT_ONE_IN = 2, 8  # One in eight users also comes with only up to two items.


class Sample(NamedTuple):
    """Held-out users as the weights are learnt on them. Each matrix has a row for each."""

    history: CSR  # what their scores are computed from
    past: CSR  # all that they had before their hits
    liked: dict[Horizon, CSR]  # their held-out hits
    weights: np.ndarray

    @classmethod
    def of(cls, holdout: Holdout, lists: ListModel) -> "Sample":
        """Return the users who have a hit.

        Some come a second time with only their latest item or two, as a visitor would. Otherwise a
        log of long histories could not tell what suits a short one.
        """
        history, is_liked = holdout.history, lists.confidence.liked
        liked = {horizon: held.where(is_liked(held)) for horizon, held in holdout.targets.items()}
        rows = np.flatnonzero(sum(each.counts for each in liked.values()))
        again = rows[history.counts[rows] > 2 * _SHORT][::_SHORT_ONE_IN]
        long = history.take(again)
        long = long.where(is_liked(long))
        keys = uniform_draws(long, lists.options.seed)
        if long.times is not None:
            keys += np.nan_to_num(long.times, posinf=0, neginf=0)
        short = long.where(ranks_in_rows(long, keys) <= long.rows % _SHORT)
        both = cls(history, history, liked, holdout.weights).take(np.append(rows, again))
        return both._replace(history=CSR.stack(history.take(rows), short))

    def take(self, rows: np.ndarray) -> "Sample":
        """Return the sample of only some `rows`."""
        liked = {horizon: pairs.take(rows) for horizon, pairs in self.liked.items()}
        return Sample(self.history.take(rows), self.past.take(rows), liked, self.weights[rows])


class Candidates(NamedTuple):
    """The candidates of those users who have a hit among them. The users' own items come last."""

    values: np.ndarray  # float32 (users, terms, candidates), for weights of 1 and scales of 1
    filled: np.ndarray  # bool (users, candidates): False for padding
    seen: np.ndarray  # likewise: whether the user has seen the candidate
    hits: np.ndarray  # bool (users, horizons, candidates), in the order of `Sample.liked`
    n_liked: np.ndarray  # (users, horizons, 2): their hits among all unseen items, and among all
    weights: np.ndarray  # (users,)


def _own_items(history: CSR, scorer: Scorer) -> np.ndarray:
    """Return the items of each history that it has most often and most lately, padded with -1."""
    lists = scorer.lists
    weightings = Weighting.ALL, Weighting.FADING, Weighting.YOUNG
    weights = weigh(history, lists.confidence, lists.trend_half_life, weightings)
    keys = weights.sum(axis=0, dtype=np.float64) + 1e-6 * np.log1p(lists.likes[history.indices])
    if not (is_seen := lists.confidence.types.seen(history)).all():  # Those get half the places.
        unseen_first = ranks_in_rows(history, keys - is_seen * np.ptp(keys) * 2)
        keys += (~is_seen & (unseen_first < _N_OWN // 2)) * np.ptp(keys) * 2
    ranks, items = ranks_in_rows(history, keys), np.full((len(history), _N_OWN), -1)
    chosen = (ranks < _N_OWN) & (history.data > 0)
    items[history.rows[chosen], ranks[chosen]] = history.indices[chosen]
    return items


def _first_distinct(items: np.ndarray, n: int) -> np.ndarray:
    """Return the first `n` distinct items of each row, where -1 is a gap. This changes `items`."""
    order = np.argsort(items, kind="stable")
    rows, repeats = np.nonzero(np.diff(np.take_along_axis(items, order, 1)) == 0)
    items[rows, order[rows, repeats + 1]] = -1
    return np.take_along_axis(items, np.argsort(items < 0, kind="stable")[:, :n], 1)


def centred_mean_square(scorer: Scorer, exponents: np.ndarray) -> float:
    """Return `Scorer.energy_to_mean_square` for the scales in which a typical item has 1."""
    typical = np.exp(scorer.mean_logs @ exponents[: len(scorer.mean_logs)])
    return scorer.energy_to_mean_square(scorer.output_scales(exponents) / typical)


class CandidateSearch:
    """Finds candidates under the weights `start`, and computes the terms that `wanted` marks.

    `biases` has each item's bias, if ratings are a term. The logarithms are centred, so that a
    change of an exponent leaves the size of the scores about the same. The work is done in this
    process: on its threads, or on its GPU if `runner` uses that.
    """

    def __init__(
        self,
        scorer: Scorer,
        start: Weights,
        wanted: Weights,
        biases: np.ndarray | None,
        runner: Runner,
    ) -> None:
        self.scorer, self.score, self.wanted = scorer, WeightedScore(scorer, start), wanted
        self.biases, self._cache = biases, Cache()
        self.energy_to_mean_square = centred_mean_square(scorer, start.exponents)
        self._allowed = scorer.lists.counts > 0
        kinds = np.flatnonzero(start.popular.any(axis=1))
        self._popular = [([Offsets(offsets)], Cache()) for offsets in scorer.popularities.T[kinds]]
        self._threads = runner.local
        self._device_name = "cpu" if runner.remote else runner.device_name

    def _batches(self, n_users: int) -> list[slice]:
        size = _USERS_PER_TASK if self._device_name == "cpu" else max(n_users, 1)
        return [slice(start, min(start + size, n_users)) for start in range(0, n_users, size)]

    def _search(self, history: CSR, past: CSR) -> list[np.ndarray]:
        """Return each user's most popular items of each kind, and then their best by the score."""
        shape, allowed = (len(history), len(self._allowed)), self._allowed
        scores = [(Score(terms, shape, cache), _N_POPULAR) for terms, cache in self._popular]
        personal = Score(self.score.terms(self.score.profiles(history)), shape, self._cache)
        scores.append((personal, N_UNSEEN - _N_POPULAR))
        return [score.search(n, past, allowed).rows for score, n in scores]

    def _find(self, sample: Sample) -> np.ndarray:
        """Return a row of distinct candidates for each user, in which gaps are -1."""
        found = call_on(self._device_name, self._search, sample.history, sample.past)
        items = _first_distinct(np.hstack(found), N_UNSEEN)
        if self.wanted.personal[:, Matrix.IDENTITY].any():
            return np.hstack([items, _own_items(sample.history, self.scorer)])
        return items

    def _products(self, history: CSR, items: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """Return each wanted personal term at `items`, and the users' `Scorer.audiences`."""
        scorer, wanted = self.scorer, self.wanted
        weightings = [k for k in Weighting if wanted.personal[k].any()]
        profiles = scorer.profiles(history, weightings)
        gains = scorer.gains(profiles, self.energy_to_mean_square)
        indptr = np.arange(len(items) + 1, like=items) * items.shape[1]
        pattern, products = (indptr, items.ravel().astype(np.uint32)), []
        matrices = {
            m: scorer.sparse_matrix(m).triple
            for m in Matrix
            if m >= Matrix.NEIGHBORS and wanted.personal[:, m].any()
        }
        vectors, matrices = beside(items, (scorer.lists.vectors, matrices))
        for k, matrix in np.argwhere(wanted.personal[weightings]):
            shares = np.zeros_like(profiles.evidence)
            shares[:, k] = gains[:, k, matrix]
            if matrix < Matrix.NEIGHBORS:
                queries = scorer.queries(profiles, matrix, shares)
                products.append(sampled_dots(*pattern, queries, vectors))
            else:
                left = scorer.entries(profiles, matrix, shares).triple
                products.append(sampled_product(left, matrices[matrix], *pattern))
        return products, scorer.audiences(profiles)

    def _compute(self, history: CSR, items: np.ndarray, out: np.ndarray) -> None:
        """Write the wanted terms at `items` to `out`, in the order of `Weights.to_vector`."""
        scorer, wanted, columns = self.scorer, self.wanted, iter(out.transpose(1, 0, 2))
        products, audiences = call_on(self._device_name, self._products, history, items)
        for values in products:
            next(columns)[:] = values.reshape(items.shape)
        for kind, audience in np.argwhere(wanted.popular):
            next(columns)[:] = scorer.popularities[:, kind][items] * audiences[:, audience, None]
        if self.biases is not None:
            next(columns)[:] = self.biases[items]
        for kind in np.flatnonzero(wanted.exponents):
            next(columns)[:] = scorer.logs[:, kind][items] - scorer.mean_logs[kind]

    def values(self, history: CSR, items: np.ndarray) -> np.ndarray:
        """Return `Candidates.values` for users who have `history`, and rows of `items`."""
        shape = len(items), int(self.wanted.to_vector().sum()), items.shape[1]
        values, items = np.empty(shape, np.float32), items.clip(0)
        self._threads.map(
            lambda rows: self._compute(
                history.cut(rows.start, rows.stop), items[rows], values[rows]
            ),
            self._batches(len(items)),
        )
        return values

    def run(self, sample: Sample) -> Candidates:
        """Return the candidates of the users of `sample`."""
        users = np.arange(len(sample.weights))
        if self._device_name == "cpu":
            self._find(sample.take(users[:1]))  # builds the index that the tasks share
        parts = [sample.take(users[rows]) for rows in self._batches(len(users))]
        items = np.concatenate(self._threads.map(self._find, parts))
        hits = np.stack([find_hits(items, liked) for liked in sample.liked.values()], axis=1)
        rows = np.flatnonzero(hits.any(axis=(1, 2)))
        sample, items, types = sample.take(rows), items[rows], self.scorer.lists.confidence.types
        seen = types.excluded(sample.past, exclude_seen=True)
        n_liked = [
            (liked.where(~seen.contains(liked.rows, liked.indices)).counts, liked.counts)
            for liked in sample.liked.values()
        ]
        is_seen = np.zeros(items.shape, bool)  # The search has left out all that the users had.
        is_seen[:, N_UNSEEN:] = find_hits(items[:, N_UNSEEN:], seen)
        values = self.values(sample.history, items)
        counts = np.transpose(n_liked, (2, 0, 1))
        return Candidates(values, items >= 0, is_seen, hits[rows], counts, sample.weights)
