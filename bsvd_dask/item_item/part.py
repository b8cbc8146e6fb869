"""The top-N model: a truncated SVD of the item-item matrix, plus a sparse correction.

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

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.kernels.cpu.gram import sampled_product
from bsvd_dask.kernels.cpu.sddmm import sampled_dots
from bsvd_dask.kernels.cpu.sorting import take
from bsvd_dask.kernels.cpu.spmm import spmm_csr
from bsvd_dask.kernels.cpu.topk import row_norms
from bsvd_dask.kernels.memory import aligned_zeros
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


class Settings(NamedTuple):
    """The hyperparameters in the module's equations.

    The first six can change without a new SVD, and item_item/tuning.py tunes them.
    """

    spectrum: float = 0.35  # the exponent of the eigenvalues in S
    sparse: float = 1.0  # the weight of x R in S
    popularity: float = 0.2  # the exponent of n_i in S
    trend: float = 0.0  # the exponent of trend_i in S
    trend_half_life: float | None = None  # in seconds: what counts as recent in `ListModel.trend`
    fallback: float = 0.0  # from 0 to 1: how far every list leans towards the most liked items
    user_power: float = 0.2  # the exponent of n_u in B
    item_power: float = 0.3  # the exponent of n_i in B and x
    cold_start: float = 0.8  # the `popularity_weight` of a user without a history
    rating_weight: float = 0.7  # in the blend, of the predicted rating in standard deviations


class ListOptions(NamedTuple):
    """The options that the fit was given. They are kept so that an update can refit with them."""

    rank: int = 128
    n_neighbors: int | None = None  # None until a fit has chosen it
    half_life: float | Literal["auto"] | None = "auto"  # in seconds. None ignores all times
    seed: int = 0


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


@dataclass(frozen=True)
class ListModel:
    """The fitted arrays, with a row for each item in the order of their ids. It is immutable."""

    vectors: np.ndarray  # V: float32 (n_items, rank), padded with zeros to whole SIMD vectors
    eigenvalues: np.ndarray  # e: float32 (rank,), descending; 0 for a column of zeros
    neighbors: CSR  # R
    counts: np.ndarray  # float32: n_i, as it was when the item's rows of V and R were computed
    likes: np.ndarray  # float32: the number of users who like each item
    trend: np.ndarray  # float32: each item's share of recent events over its share of all events
    confidence: Confidence
    settings: Settings
    options: ListOptions = ListOptions()  # noqa: RUF009
    n_changes: float = 0  # the pairs that were added, changed or removed since V was computed

    def __sizeof__(self) -> int:
        return self.vectors.nbytes + self.neighbors.__sizeof__() + 3 * self.counts.nbytes

    def __getstate__(self) -> dict[str, object]:
        """Pickle the fields, and no cache."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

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

    def renumbered(self, new_rows: np.ndarray, n_items: int) -> "ListModel":
        """Move item i to `new_rows[i]` among `n_items`, or remove it if that is -1.

        The other rows stand for items that nobody has yet.
        """
        stays, old_rows = new_rows >= 0, np.full(n_items, -1)
        old_rows[new_rows[stays]] = np.flatnonzero(stays)
        neighbors = self.neighbors.take(old_rows)
        if not stays.all():
            neighbors = neighbors.where(stays[neighbors.indices])
        vectors = aligned_zeros(n_items, len(self.eigenvalues))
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

    def without_single_users(self) -> "ListModel":
        """Return this model without the entries that would disclose one user's items.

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
        """Return the score of the module's equations: its dense part, popularity, and x R."""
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

    # The tuner scores the same pairs under many settings. So it takes the products of
    # `personal_terms`, which few settings affect, apart from their weights.

    def dense_terms(self, profiles: Profiles, pairs: CSR) -> np.ndarray:
        """Return the dense part of S, without `output_scales`, at the entries of `pairs`."""
        queries = profiles.projections * self.spectrum
        return sampled_dots(pairs.indptr, pairs.indices, queries, self.vectors)

    def sparse_terms(self, profiles: Profiles, pairs: CSR) -> np.ndarray:
        """Return x R at the entries of `pairs`."""
        left, right = profiles.weights.triple, self.neighbors.triple
        return sampled_product(left, right, pairs.indptr, pairs.indices)

    def combine(
        self, profiles: Profiles, pairs: CSR, dense: np.ndarray, sparse: np.ndarray
    ) -> np.ndarray:
        """Return the scores of `pairs`, from their `dense_terms` and `sparse_terms`."""
        gain, popularity_weight = self.coefficients(profiles)
        items, counts = pairs.indices.astype(np.intp), pairs.counts
        scores: np.ndarray = dense + self.settings.sparse * sparse
        scores *= self.output_scales.take(items)
        scores *= np.repeat(gain, counts)
        scores += np.repeat(popularity_weight, counts) * self.popularity.take(items)
        return scores
