"""The list model: a truncated SVD of the item-item matrix, plus a sparse correction.

The dense part is PureSVD (Cremonesi, Koren and Turrin 2010) with degree normalization. The sparse
part is an item-neighbourhood model of what the SVD misses. With A the users x items matrix of
confidence weights, and n_u and n_i the numbers of entries in its rows and columns::

    B = A / (n_u^0.2 n_i^0.3)        G = B'B ~ V diag(e) V'
    R ~ (G - V diag(e) V') / e_last, kept where each row of G is largest

A user whose history has the confidence weights `a`, a row vector, gets for item i::

    x = a / n_i^0.3
    S = (x V diag((e / e_last)^spectrum) V' + sparse x R) n_i^popularity trend_i^trend
    score = gain S + popularity_weight z_i

`spectrum`, `sparse` and the exponents `popularity` and `trend` are `Settings`. e_last is the
smallest eigenvalue that is kept, and trend_i is `ListModel.trend`. z is the standardized number of
likes. `gain` and `popularity_weight` are the user's `Coefficients`, computed from their history.

So nothing is stored for users, and S is a sum of one term for each item of the history.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.io.archive import Archive
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.item_item.older_files import StoredUsers
from bsvd_dask.item_item.settings import ListOptions, Settings
from bsvd_dask.item_item.storage import read_lists, write_lists
from bsvd_dask.kernels.cpu.gram import sampled_product
from bsvd_dask.kernels.cpu.sddmm import sampled_dots
from bsvd_dask.kernels.cpu.sorting import take
from bsvd_dask.kernels.cpu.spmm import spmm_csr
from bsvd_dask.kernels.cpu.topk import row_norms
from bsvd_dask.kernels.memory import aligned_zeros
from bsvd_dask.model.change import Addition, Change, History
from bsvd_dask.model.model import Model
from bsvd_dask.model.part import Part, Stored, register
from bsvd_dask.model.rows import inverse_rows
from bsvd_dask.model.score_spec import ScoreSpec
from bsvd_dask.scores.terms import Dense, Offsets, Projection, Sparse, Term

_ALL = slice(None)
_REFERENCE_POPULARITY = 0.15  # the exponent under which the size of a user's scores is estimated
_TYPICAL_COLD_START = 0.05  # This is about the `popularity_weight` of a typical user.
# The option `popularity` of 1 adds this to `Settings.popularity`. With a much lower exponent,
# everybody would get the same rare items.
_EXPONENT_RANGE = 0.4
# The option `popularity` of -1 removes this share of `Settings.cold_start`. It is below 1, so that
# a user without a history still gets a meaningful order.
_COLD_START_RANGE = 0.9


class Profiles(NamedTuple):
    """Some users' histories, summarized for scoring. The tuned `Settings` do not affect them."""

    weights: CSR  # x, with a row for each user
    projections: np.ndarray  # x V
    sparse_energy: np.ndarray  # an estimate of the sum of squares of x R
    evidence: np.ndarray  # the history's effective length: the sum of its absolute confidences
    liking: np.ndarray  # the sum of its positive confidences


class Coefficients(NamedTuple):
    """For each user, the weights of the personal score and of popularity."""

    gain: np.ndarray
    popularity_weight: np.ndarray


def z_scores(counts: np.ndarray, among: np.ndarray | slice = _ALL) -> np.ndarray:
    """Standardize all `counts` by the mean and the standard deviation of `counts[among]`.

    A floor on the deviation keeps nearly equal counts near zero.
    """
    mean = float(counts[among].mean(dtype=np.float64))
    deviation = max(float(counts[among].std(dtype=np.float64)), mean / 4, 1e-9)
    return ((counts - mean) / deviation).astype(np.float32)


def rests_on_one_user(neighbors: CSR) -> np.ndarray:
    """Return a mask of the entries of R whose two items co-occur in only one user's history.

    That flag is stored in the lowest mantissa bit of the entry's float32 value.
    """
    marks: np.ndarray = neighbors.data.view(np.uint32) & np.uint32(1)
    return marks.astype(bool)


class AddsContent:
    """A base class for the part that adds to the list model what the histories do not tell."""

    def add_to_lists(self, lists: "ListModel", counts: np.ndarray) -> "ListModel":
        """Return the model to score by. `counts` are the items' numbers of users."""
        return lists

    def add_to_profiles(self, profiles: Profiles, users: np.ndarray) -> Profiles:
        """Return the `profiles` of the users at these rows, with what else is known of them."""
        return profiles


@register
@dataclass(frozen=True)
class ListModel(Part):
    """The fitted arrays, with a row for each item in the order of their ids. It is immutable.

    `fit_lists` in fit.py makes one.
    """

    name = "lists"
    order = 1

    vectors: np.ndarray  # V: float32 (n_items, rank), padded with zeros to whole SIMD vectors
    eigenvalues: np.ndarray  # e: float32 (rank,), descending; 0 for a column of zeros
    neighbors: CSR  # R
    counts: np.ndarray  # float32: n_i, as it was when the item's rows of V and R were computed
    likes: np.ndarray  # float32: the number of users who like each item
    trend: np.ndarray  # float32: each item's share of recent events over its share of all events
    confidence: Confidence
    settings: Settings
    options: ListOptions = ListOptions()  # noqa: RUF009
    n_neighbors: int = 0  # the entries in a row of R, as given or as the fit chose
    n_changes: float = 0  # the pairs that were added, changed or removed since V was computed
    stored_users: StoredUsers | None = None  # from an older file, until the next fit

    # Other versions of this model

    def with_settings(self, settings: Settings, trend: np.ndarray | None = None) -> "ListModel":
        """Return this model with other settings. It shares the caches that they do not affect."""
        changed = replace(self, settings=settings, trend=self.trend if trend is None else trend)
        for name in ("_reference_squares", "_row_energy", "_column_energy"):
            vars(changed)[name] = getattr(self, name)
        return changed

    def steered(self, popularity: float) -> "ListModel":
        """Return this model with its lists moved towards the long tail (-1) or the head (1).

        A personal score is proportional to a power of the item's number of users, and `popularity`
        adds to that exponent. Below 0, it also weakens the term that is popularity alone.
        """
        old, towards_tail = self.settings, max(-popularity, 0)
        settings = old._replace(
            popularity=old.popularity + _EXPONENT_RANGE * popularity,
            fallback=old.fallback * (1 - towards_tail),
            cold_start=old.cold_start * (1 - _COLD_START_RANGE * towards_tail),
        )
        return self.with_settings(settings)

    def after_changes(self, n_changed: float) -> "ListModel":
        """Return a copy with `n_changed` added to `n_changes`. It shares all the caches."""
        changed = replace(self)
        vars(changed).update(vars(self), n_changes=self.n_changes + n_changed)
        return changed

    def _without_single_users(self) -> Self:
        """Return this model without the entries that come from one user's history alone.

        Those are the neighbours that one user alone links, and the vector of an item that has one
        user, which is a sum over that user's history.
        """
        vectors = aligned_zeros(*self.vectors.shape)
        np.copyto(vectors, self.vectors, where=self.counts[:, None] > 1)
        neighbors = self.neighbors.where(~rests_on_one_user(self.neighbors))
        return replace(self, vectors=vectors, neighbors=neighbors)

    # The terms of a score that are the same for every user

    @cached_property
    def last_eigenvalue(self) -> float:
        """e_last: the smallest eigenvalue that is not zero."""
        return float(self.eigenvalues[self.eigenvalues > 0].min(initial=np.inf))

    @cached_property
    def spectrum(self) -> np.ndarray:
        """The weight of each column of V."""
        return (self.eigenvalues / self.last_eigenvalue) ** np.float32(self.settings.spectrum)

    @cached_property
    def _degrees(self) -> np.ndarray:
        return np.maximum(self.counts, 1)

    @cached_property
    def input_scales(self) -> np.ndarray:
        """What multiplies each item's confidence weight in a history."""
        return self._degrees ** np.float32(-self.settings.item_power)

    @property
    def input_vectors(self) -> np.ndarray:
        """The rows of V for the items of a history. They differ from `vectors` with features."""
        return self.vectors

    @cached_property
    def _trend_factors(self) -> np.ndarray:
        return self.trend ** np.float32(self.settings.trend)

    @cached_property
    def output_scales(self) -> np.ndarray:
        """What multiplies each item's personal score."""
        return self._degrees ** np.float32(self.settings.popularity) * self._trend_factors

    @cached_property
    def popularity(self) -> np.ndarray:
        """z: the items' numbers of likes, raised or lowered by their trend, as z-scores."""
        return z_scores(self.likes * self._trend_factors)

    # `coefficients` normalizes S by its root mean square over the items. That is estimated without
    # computing S, as if its terms were uncorrelated. An *energy* is a sum of squares over the
    # items. Energies use a fixed reference exponent of n_i in place of `output_scales`, so that
    # they stay valid when the settings change.

    @cached_property
    def _reference_squares(self) -> np.ndarray:
        """The square of each item's output scale under the reference exponent."""
        return self._degrees ** np.float32(2 * _REFERENCE_POPULARITY)

    @cached_property
    def _row_energy(self) -> np.ndarray:
        """The energy of each row of R."""
        # `take` gathers uint32, so the floats pass through it as their bits.
        squares = take(self._reference_squares.view(np.uint32), self.neighbors.indices)
        terms = squares.view(np.float32)
        terms *= self.neighbors.data
        terms *= self.neighbors.data
        return self.neighbors.row_sums(terms)

    @cached_property
    def _column_energy(self) -> np.ndarray:
        """The energy of each column of V."""
        return np.einsum("ik,ik,i->k", self.vectors, self.vectors, self._reference_squares)

    @cached_property
    def _energy_to_mean_square(self) -> float:
        """The factor from an energy under the reference exponent to a mean square of S."""
        return self._mean_square_factor(_ALL)

    def _mean_square_factor(self, items: np.ndarray | slice) -> float:
        degrees = self._degrees[items]
        actual = np.sum(degrees * self.output_scales[items] ** 2, dtype=np.float64)
        reference = np.sum(degrees * self._reference_squares[items], dtype=np.float64)
        return float(actual / reference / len(degrees))

    @cached_property
    def _typical_norm(self) -> float:
        """About the norm of a user's query for the dense part of S."""
        norms = row_norms(self.vectors) * self.output_scales
        mean_square = float(np.mean(norms**2)) / self.vectors.shape[1]
        return float((1 - self.settings.fallback) / max(mean_square, 1e-30) ** 0.5)

    # Scores

    def profiles(self, histories: CSR, weighting: Confidence | None = None) -> Profiles:
        """Summarize users' histories: rows of ratings, or of event counts with any times.

        `weighting` takes the place of the model's own `confidence`.
        """
        confidence = (weighting or self.confidence).for_scoring(histories)
        x = confidence * self.input_scales.take(histories.indices)
        return Profiles(
            weights=CSR(histories.indptr, histories.indices, x),
            projections=spmm_csr(histories.indptr, histories.indices, x, self.input_vectors),
            sparse_energy=histories.row_sums(x * x * self._row_energy.take(histories.indices)),
            evidence=histories.row_sums(np.abs(confidence)),
            liking=histories.row_sums(np.maximum(confidence, 0)),
        )

    def coefficients(self, profiles: Profiles) -> Coefficients:
        """Balance each user's personal score against popularity.

        With t = 1 / (1 + evidence), the gain gives S a root mean square of about 1 - t over the
        items. Popularity counts by 1 / (1 + liking), so it fades as the history grows.
        """
        settings, projections = self.settings, profiles.projections
        column_weights = self.spectrum**2 * self._column_energy
        energy = np.einsum("uk,uk,k->u", projections, projections, column_weights)
        energy += settings.sparse**2 * profiles.sparse_energy
        size = np.sqrt(energy * self._energy_to_mean_square)
        target = profiles.evidence / (1 + profiles.evidence)
        gain = np.divide(target, size, out=np.zeros_like(size), where=size > 1e-15)
        cold_start = settings.cold_start / (1 + profiles.liking)
        personal = 1 - settings.fallback
        return Coefficients(personal * gain, personal * cold_start + settings.fallback)

    def personal_terms(self, profiles: Profiles) -> tuple[Dense, Dense, Sparse]:
        """Return the score of the module's equations: its dense term, popularity, and x R.

        `combine` gives the tuner the same sum, so change the two together.
        """
        gain, popularity_weight = self.coefficients(profiles)
        x, settings, scales = profiles.weights, self.settings, self.output_scales
        queries = profiles.projections * self.spectrum * gain[:, None]
        projection = Projection(
            x.data * np.repeat(gain, x.counts), self.input_vectors, self.spectrum
        )
        weights = x.data * np.repeat(gain * np.float32(settings.sparse), x.counts)
        return (
            Dense(queries, self.vectors, scales, self._typical_norm, projection),
            Dense(
                popularity_weight[:, None],
                self.popularity[:, None],
                typical_norm=settings.fallback + _TYPICAL_COLD_START,
                is_popularity=True,
            ),
            Sparse(CSR(x.indptr, x.indices, weights), self.neighbors, scales),
        )

    def terms_without_history(self) -> tuple[Term]:
        """Return the score of a user of whom nothing is known."""
        settings = self.settings
        weight = (1 - settings.fallback) * settings.cold_start + settings.fallback
        return (Offsets(self.popularity, weight, is_popularity=True),)

    def for_scoring(self, model: Model, popularity: float = 0) -> "ListModel":
        """Return this model with any content that `model` adds, and `steered` by `popularity`."""
        lists, cache = self, model.items.cache
        if (content := model.get(AddsContent)) is not None:
            lists = cache.get("lists", partial(content.add_to_lists, self, model.items.counts))
        if popularity:
            return cache.variant(popularity).get("lists", partial(lists.steered, popularity))
        return lists

    def profiles_of(self, model: Model, users: np.ndarray, histories: CSR) -> Profiles:
        """Return the profiles of the model's rows `users`, with any content that it adds."""
        profiles, content = self.for_scoring(model).profiles(histories), model.get(AddsContent)
        return profiles if content is None else content.add_to_profiles(profiles, users)

    def terms(
        self, model: Model, spec: ScoreSpec, users: np.ndarray, histories: CSR
    ) -> Sequence[Term]:
        lists = self.for_scoring(model, spec.popularity)
        if not spec.known:
            return lists.terms_without_history()
        terms = lists.personal_terms(self.profiles_of(model, users, histories))
        if self.stored_users is not None:
            dense, popularity, _ = terms
            self.stored_users.take(users).overwrite(dense, popularity, self.eigenvalues)
        return terms

    # The tuner scores the same pairs under many settings. So it takes the products of
    # `personal_terms`, which few settings affect, apart from their weights.

    def dense_products(self, profiles: Profiles, pairs: CSR) -> np.ndarray:
        """Return the dense part of S, without `output_scales`, at the entries of `pairs`."""
        queries = profiles.projections * self.spectrum
        return sampled_dots(pairs.indptr, pairs.indices, queries, self.vectors)

    def sparse_products(self, profiles: Profiles, pairs: CSR) -> np.ndarray:
        """Return x R at the entries of `pairs`."""
        left, right = profiles.weights.triple, self.neighbors.triple
        return sampled_product(left, right, pairs.indptr, pairs.indices)

    def combine(
        self, profiles: Profiles, pairs: CSR, dense: np.ndarray, sparse: np.ndarray
    ) -> np.ndarray:
        """Return the scores of `pairs`, from their `dense_products` and `sparse_products`."""
        gain, popularity_weight = self.coefficients(profiles)
        items, counts = pairs.indices.astype(np.intp), pairs.counts
        scores: np.ndarray = dense + self.settings.sparse * sparse
        scores *= self.output_scales.take(items)
        scores *= np.repeat(gain, counts)
        scores += np.repeat(popularity_weight, counts) * self.popularity.take(items)
        return scores

    # Changes. What learns is imported on first use, because a fitted model needs no Dask.

    def renumbered(self, axis: int, old_rows: np.ndarray) -> Self:
        if axis == 0:
            stored = self.stored_users
            return self if stored is None else replace(self, stored_users=stored.take(old_rows))
        new_rows, neighbors = (
            inverse_rows(old_rows, len(self.counts)),
            self.neighbors.take(old_rows),
        )
        if not (stays := new_rows >= 0).all():
            neighbors = neighbors.where(stays[neighbors.indices])
        vectors = aligned_zeros(len(old_rows), len(self.eigenvalues))
        self.vectors.take(old_rows, axis=0, out=vectors, mode="clip")
        vectors[old_rows < 0] = 0

        def moved(values: np.ndarray, blank: float) -> np.ndarray:
            return np.where(old_rows >= 0, values[old_rows], np.float32(blank))

        return replace(
            self,
            vectors=vectors,
            neighbors=neighbors.remap_columns(new_rows.clip(0)),
            counts=moved(self.counts, 0),
            likes=moved(self.likes, 0),
            trend=moved(self.trend, 1),
        )

    def refit_reason(self, model: Model, change: Change | None) -> str | None:
        from bsvd_dask.item_item.update import refit_reason

        return None if change is None else refit_reason(model, change)

    def update(self, model: Model, change: Change) -> Model:
        from bsvd_dask.item_item.update import update_lists

        return model.with_part(update_lists(self, change))

    def refit(self, model: Model, change: Change | None, history: History) -> Model:
        from bsvd_dask.item_item.fit import fit_lists

        assert change is not None
        confidence = self.confidence._replace(now=None, half_life=None)
        return model.with_part(fit_lists(change.by_user, confidence, self.options))

    def fold_in(self, model: Model, addition: Addition) -> Model:
        from bsvd_dask.item_item.update import fold_into_lists

        return fold_into_lists(model, addition.by_user, addition.runner)

    # The model file

    def without_histories(self) -> Self:
        return replace(self._without_single_users(), stored_users=None)

    def stored(self) -> Stored:
        return write_lists(self)

    @classmethod
    def read(cls, archive: Archive, model: Model) -> Self | None:
        found = read_lists(archive, model)
        return None if found is None else cls(**found)


def present_of(model: Model) -> float | None:
    """Return the time, in seconds, from which the age of the model's events is counted, if any."""
    lists = model.get(ListModel)
    return None if lists is None else lists.confidence.now
