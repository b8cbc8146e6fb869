"""The score of the list model: a sum of terms, each linear in the user's history.

With A the users x items matrix of confidence weights, and n_u and n_i the numbers of entries in its
rows and columns::

    B = A / (n_u^0.2 n_i^0.3)        G = B'B ~ V diag(e) V'
    R ~ (G - V diag(e) V') / e_last, kept where each row of G is largest

V is PureSVD (Cremonesi, Koren and Turrin 2010) with degree normalization, and e_last its smallest
eigenvalue. R is an item-neighbourhood model of what the SVD misses. F says which item follows which
(transitions.py). Let the row vector a_k be a user's history under the `Weighting` k, and let M_m be
a `Matrix`. The user's score for the item i is::

    scale_i sum_km personal_km gain_km (a_k M_m)_i  +  sum_pc popular_pc audience_c z_pi

    scale_i = n_i^exponent_0 prod_p trend_pi^exponent_p

`personal`, `popular` and the exponents are `Weights`. The matrices from G take a / n_i^0.3 in place
of a. z_p is the standardized number of likes, over all time or times a trend. The user's gains give
each product a root mean square of about t / (1 + t) over the items, where t is the sum of |a_k|.

So nothing is stored for users, and each item of a history adds an exact amount to a score.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.item_item.weightings import activity, weigh
from bsvd_dask.item_item.weights import Audience, ContentWeights, Matrix, Task, Weighting, Weights
from bsvd_dask.kernels.cpu.sorting import take
from bsvd_dask.kernels.cpu.spmm import spmm_csr
from bsvd_dask.kernels.cpu.topk import row_norms
from bsvd_dask.kernels.cpu.weightings import mix_weightings, row_sums
from bsvd_dask.scores.terms import Dense, Offsets, Projection, Sparse, Term

if TYPE_CHECKING:
    from bsvd_dask.item_item.part import ListModel

_ALL = slice(None)
_REFERENCE_POPULARITY = 0.15  # the exponent of n_i under which the size of a product is estimated
_DENSE = Matrix.LOW_RANK, Matrix.FLAT


def z_scores(counts: np.ndarray, among: np.ndarray | slice = _ALL) -> np.ndarray:
    """Standardize all `counts` by the mean and the standard deviation of `counts[among]`.

    A floor on the deviation keeps nearly equal counts near zero.
    """
    mean = float(counts[among].mean(dtype=np.float64))
    deviation = max(float(counts[among].std(dtype=np.float64)), mean / 4, 1e-9)
    return ((counts - mean) / deviation).astype(np.float32)


class Profiles(NamedTuple):
    """Some users' histories under some weightings, of which the first is `Weighting.ALL`."""

    histories: CSR
    weights: np.ndarray  # a_k: (weightings, entries)
    evidence: np.ndarray  # t: (users, weightings)
    squares: np.ndarray  # (users, weightings): the sum of squares of a_k
    # These are of the first weighting alone, and have a row for each user.
    liking: np.ndarray  # the sum of its positive weights
    projections: np.ndarray  # (a / n_i^0.3) V
    sparse_energy: np.ndarray  # of its product with R


class Content(NamedTuple):
    """What the terms from the items' features are made of, and their weights."""

    vectors: Callable[[float], np.ndarray]  # returns V plus its prediction times a weight
    history_vectors: np.ndarray  # V, for the items of a history
    neighbors: CSR  # C
    weights: Mapping[Task, ContentWeights]  # A task that has none gets those of `Task()`.
    # The size of a user's scores and the z-scores of popularity go by the items that have users. So
    # a large catalogue of new items does not change how the others compete.
    has_users: np.ndarray


class Scorer:
    """All that the terms of a `ListModel` are made of, before they have weights."""

    def __init__(self, lists: "ListModel", content: Content | None = None) -> None:
        self.lists, self.content = lists, content
        self.history_vectors = lists.vectors if content is None else content.history_vectors
        self._usual: np.ndarray | slice = _ALL if content is None else content.has_users
        self.degrees = np.maximum(lists.counts, 1)
        self.input_scales = self.degrees ** np.float32(-lists.settings.item_power)
        spectrum = lists.relative_eigenvalues ** np.float32(lists.settings.spectrum)
        self.spectra = spectrum, (lists.eigenvalues > 0).astype(np.float32)  # by `Matrix`

    # The items' side

    def sparse_matrix(self, matrix: Matrix) -> CSR:
        """Return R, F, F' or one of the diagonal matrices."""
        if matrix in (Matrix.NEIGHBORS, Matrix.TRANSITIONS):
            return self.lists.neighbors if matrix == Matrix.NEIGHBORS else self.lists.transitions
        if matrix == Matrix.BACKWARD:
            return self._backward
        n, rates = len(self.degrees), self.lists.repeat_rates
        diagonal = rates if matrix == Matrix.REPEAT_RATES else np.ones(n, np.float32)
        return CSR(np.arange(n + 1), np.arange(n, dtype=np.uint32), diagonal)

    @cached_property
    def _backward(self) -> CSR:
        return self.lists.transitions.transposed(len(self.degrees))

    def _mean(self, values: np.ndarray) -> np.ndarray:
        """Return the mean over all pairs of `values`, which has a row for each item."""
        return np.asarray(np.average(values[self._usual], 0, self.degrees[self._usual]), np.float32)

    @cached_property
    def popularities(self) -> np.ndarray:
        """z: (items, 1 + trends)."""
        likes = self.lists.likes
        counts = likes, *(likes * trend for trend in self.lists.trends.T)
        return np.column_stack([z_scores(each, self._usual) for each in counts])

    @cached_property
    def logs(self) -> np.ndarray:
        """The logarithms of what the exponents raise: (items, 1 + trends)."""
        return np.log(np.column_stack([self.degrees, self.lists.trends]))

    @cached_property
    def mean_logs(self) -> np.ndarray:
        """The `logs` of a typical pair's item."""
        return self._mean(self.logs)

    def output_scales(self, exponents: np.ndarray) -> np.ndarray:
        """Return each item's scale."""
        return np.asarray(np.exp(np.einsum("ip,p->i", self.logs, exponents[: self.logs.shape[1]])))

    # A gain needs the root mean square of a product over the items. That is estimated without
    # computing the product, as if its terms were uncorrelated. An *energy* is a sum of squares over
    # the items. Energies use a fixed exponent of n_i in place of the items' scales, so that they
    # serve every set of weights.

    @cached_property
    def _reference_squares(self) -> np.ndarray:
        return self.degrees ** np.float32(2 * _REFERENCE_POPULARITY)

    def _row_energies(self, matrix: CSR) -> np.ndarray:
        # `take` gathers uint32, so the floats pass through it as their bits.
        terms = take(self._reference_squares.view(np.uint32), matrix.indices).view(np.float32)
        terms *= matrix.data
        terms *= matrix.data
        return matrix.row_sums(terms)

    @cached_property
    def _neighbor_energies(self) -> np.ndarray:
        """The energy of each row of R, at the weight that the gain assumes for it."""
        energies = self._row_energies(self.lists.neighbors) * self.lists.settings.sparse**2
        if (content := self.content) is not None:  # An item without users has only its row of C.
            of_content = self._row_energies(content.neighbors.mask_rows(~content.has_users))
            energies += of_content * content.weights[Task()].neighbors ** 2
        return energies

    @cached_property
    def _column_energies(self) -> np.ndarray:
        vectors = self.lists.vectors
        energies = np.einsum("ik,ik,i->k", vectors, vectors, self._reference_squares)
        return np.asarray(energies * self.spectra[Matrix.LOW_RANK] ** 2)

    @cached_property
    def _typical_energies(self) -> np.ndarray:
        """For each `Matrix`, the energy that a typical item of a history has at a weight of 1."""
        vectors, energies = self.lists.vectors, np.empty(len(Matrix), np.float32)
        dense = np.einsum("ik,ik,k->i", vectors, vectors, self._column_energies)
        from_gram = (dense + self._neighbor_energies) * self.input_scales**2
        energies[: Matrix.TRANSITIONS] = self._mean(from_gram)
        energies[Matrix.TRANSITIONS : Matrix.IDENTITY] = self._mean(
            self._row_energies(self.lists.transitions)
        )
        energies[Matrix.IDENTITY :] = self._mean(self._reference_squares)
        return energies

    def energy_to_mean_square(self, output_scales: np.ndarray) -> float:
        """Return the factor from an energy to a mean square under these scales of the items."""
        ratio = self._mean(output_scales**2) / self._mean(self._reference_squares)
        return float(ratio / len(self.degrees[self._usual]))

    # The users' side

    def profiles(
        self, histories: CSR, weightings: Sequence[Weighting] = (Weighting.ALL,)
    ) -> Profiles:
        """Summarize rows of ratings, or of events' totals with any times."""
        lists, items = self.lists, histories.indices
        weights = weigh(histories, lists.confidence, lists.trend_half_life, weightings)
        evidence, liking, squares = row_sums(histories.indptr, weights)
        x = weights[0] * self.input_scales.take(items)
        projections = spmm_csr(histories.indptr, items, x, self.history_vectors)
        x *= x
        x *= self._neighbor_energies.take(items)
        return Profiles(
            histories, weights, evidence, squares, liking[:, 0], projections, histories.row_sums(x)
        )

    def gains(self, profiles: Profiles, energy_to_mean_square: float) -> np.ndarray:
        """Return the gains, as (users, weightings, `Matrix`).

        The products of the first weighting with the matrices from G share one gain, which goes by
        the user's own items. The other gains assume typical items.
        """
        sizes = profiles.squares[..., None] * self._typical_energies
        own = np.einsum("ur,ur,r->u", *[profiles.projections] * 2, self._column_energies)
        sizes[:, 0, : Matrix.TRANSITIONS] = (own + profiles.sparse_energy)[:, None]
        sizes = np.sqrt(sizes * np.float32(energy_to_mean_square))
        targets = (profiles.evidence / (1 + profiles.evidence))[..., None]
        return np.asarray(targets / np.where(sizes > 1e-15, sizes, np.float32(np.inf)))

    def audiences(self, profiles: Profiles, n: int = len(Audience)) -> np.ndarray:
        """Return how much each user belongs to the first `n` kinds of `Audience`: (users, n)."""
        shares = np.ones((len(profiles.liking), n), np.float32)
        liking, evidence = profiles.liking, profiles.evidence[:, 0]
        discounts = self.lists.settings.dislike_discount * (evidence - liking) / (1 + evidence)
        shares[:, Audience.SHORT_HISTORY] = (1 - discounts) / (1 + liking)
        if n > Audience.ACTIVE:
            now, half_life = self.lists.confidence.now, self.lists.trend_half_life
            shares[:, Audience.ACTIVE] = activity(profiles.histories, now, half_life)
        return shares

    def entries(self, profiles: Profiles, matrix: Matrix, shares: np.ndarray) -> CSR:
        """Return what multiplies `matrix`: the weightings, by each user's `shares` of them."""
        histories = profiles.histories
        mixed = mix_weightings(histories.indptr, profiles.weights, shares)
        if matrix < Matrix.TRANSITIONS:
            mixed *= self.input_scales.take(histories.indices)
        return CSR(histories.indptr, histories.indices, mixed)

    def queries(self, profiles: Profiles, matrix: Matrix, shares: np.ndarray) -> np.ndarray:
        """Return `entries` times V times the spectrum of a dense `matrix`."""
        projections = profiles.projections * shares[:, :1]
        if shares.shape[1] > 1 and shares[:, 1:].any():
            others = shares.copy()
            others[:, 0] = 0
            entries = self.entries(profiles, matrix, others)
            projections += spmm_csr(*entries.triple, self.history_vectors)
        projections *= self.spectra[matrix]
        return projections


class WeightedScore:
    """The score under one set of `Weights`. It leaves out the terms whose weight is 0."""

    def __init__(
        self, scorer: Scorer, weights: Weights, of_content: ContentWeights | None = None
    ) -> None:
        self.scorer, self.weights = scorer, weights
        self._of_content = of_content or ContentWeights()
        self.weightings = [k for k in Weighting if k == Weighting.ALL or weights.personal[k].any()]
        self._personal = weights.personal[self.weightings]
        # Where events tell nothing of taste, the terms of content still need a query.
        self._only_content = of_content is not None and not weights.personal.any()
        self._personal[0, Matrix.LOW_RANK] += self._only_content
        used = [m for m in Matrix if m not in _DENSE and weights.personal[:, m].any()]
        self._sparse = {matrix: scorer.sparse_matrix(matrix) for matrix in used}
        n_kinds = scorer.popularities.shape[1]
        popular = np.einsum("ip,pc->ic", scorer.popularities, weights.popular[:n_kinds])
        self._n_audiences = len(Audience) - (not weights.popular[:, Audience.ACTIVE].any())
        self._popular = popular[:, 1 : self._n_audiences].copy()
        self._for_everyone = [Offsets(popular[:, Audience.EVERYONE].copy(), is_popularity=True)]
        self.terms_without_history = [Offsets(popular.sum(axis=1), is_popularity=True)]

    @cached_property
    def vectors(self) -> np.ndarray:
        """The items' side of the dense term. The features' regression shares its queries."""
        content, plain = self.scorer.content, self.scorer.lists.vectors
        vectors = plain if content is None else content.vectors(self._of_content.regression)
        return vectors - plain if self._only_content else vectors

    @cached_property
    def output_scales(self) -> np.ndarray:
        """Each item's scale."""
        return self.scorer.output_scales(self.weights.exponents)

    @cached_property
    def _energy_to_mean_square(self) -> float:
        return self.scorer.energy_to_mean_square(self.output_scales)

    @cached_property
    def _typical_norm(self) -> float:
        """About the norm of a user's query for the dense term."""
        norms = row_norms(self.vectors) * self.output_scales
        mean_square = float(np.mean(norms**2)) / self.vectors.shape[1]
        size = np.abs(self._personal[:, _DENSE]).max()
        return float(size / max(mean_square, 1e-30) ** 0.5)

    def profiles(self, histories: CSR) -> Profiles:
        """Return the profiles that `terms` takes."""
        return self.scorer.profiles(histories, self.weightings)

    def shares(self, profiles: Profiles) -> np.ndarray:
        """Return each user's weights times their gains, as (`Matrix`, users, weightings)."""
        shares = self.scorer.gains(profiles, self._energy_to_mean_square) * self._personal
        return np.ascontiguousarray(shares.transpose(2, 0, 1))

    def queries(self, profiles: Profiles, shares: np.ndarray) -> np.ndarray:
        """Return the users' side of the dense term."""
        low_rank, flat = (self.scorer.queries(profiles, m, shares[m]) for m in _DENSE)
        low_rank += flat
        return low_rank

    def content_entries(self, profiles: Profiles, shares: np.ndarray, of: ContentWeights) -> CSR:
        """Return what multiplies C. The weightings are mixed as for the other similarities."""
        mixture = self._personal[:, [Matrix.LOW_RANK, Matrix.NEIGHBORS]].sum(axis=1)
        plain = profiles.evidence / (1 + profiles.evidence) / np.sqrt(profiles.squares.clip(1e-30))
        plain *= of.plain_neighbors / max(float(mixture.sum()), 1e-30) * mixture
        mixed = plain + of.neighbors * shares[Matrix.LOW_RANK]
        return self.scorer.entries(profiles, Matrix.NEIGHBORS, mixed)

    def terms(self, profiles: Profiles) -> list[Term]:
        """Return the score of some users. It starts with the dense term, and that of popularity."""
        scorer, scales, shares = self.scorer, self.output_scales, self.shares(profiles)
        projections: list[Projection] = []

        def project() -> list[Projection]:
            for m in () if projections else _DENSE:
                weights = scorer.entries(profiles, m, shares[m]).data
                projections.append(Projection(weights, scorer.history_vectors, scorer.spectra[m]))
            return projections

        audiences = scorer.audiences(profiles, self._n_audiences)[:, 1:]
        terms: list[Term] = [
            Dense(
                self.queries(profiles, shares), self.vectors, scales, self._typical_norm, project
            ),
            Dense(audiences, self._popular, typical_norm=0.1, is_popularity=True),
            *self._for_everyone,
            *(
                Sparse(scorer.entries(profiles, m, shares[m]), matrix, scales)
                for m, matrix in self._sparse.items()
            ),
        ]
        if scorer.content is not None and len(scorer.content.neighbors.indices):
            entries = self.content_entries(profiles, shares, self._of_content)
            terms.append(Sparse(entries, scorer.content.neighbors, scales))
        return terms
