"""What the terms of score.py are made of: the items' side, users' profiles, and their gains."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.item_item.weightings import activity, weigh
from bsvd_dask.item_item.weights import Audience, ContentWeights, Matrix, Task, Weighting
from bsvd_dask.kernels.devices import beside
from bsvd_dask.kernels.dispatch import mix_weightings, row_sums, spmm_csr, take
from bsvd_dask.kernels.memory import full

if TYPE_CHECKING:
    from bsvd_dask.item_item.part import ListModel

_ALL = slice(None)
_REFERENCE_POPULARITY = 0.15  # the exponent of n_i under which the size of a product is estimated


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
        diagonal = self.lists.repeat_rates if matrix == Matrix.REPEAT_RATES else None
        return CSR.one_per_row(np.arange(len(self.degrees)), diagonal)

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

    # The users' side. It is computed on the device that holds their histories.

    def _project(self, entries: CSR) -> np.ndarray:
        return spmm_csr(*entries.triple, beside(entries.data, self.history_vectors))

    def profiles(
        self, histories: CSR, weightings: Sequence[Weighting] = (Weighting.ALL,)
    ) -> Profiles:
        """Summarize rows of ratings, or of events' totals with any times."""
        lists, items = self.lists, histories.indices
        weights = weigh(histories, lists.confidence, lists.trend_half_life, weightings)
        evidence, liking, squares = row_sums(histories.indptr, weights)
        x = weights[0] * np.asarray(self.input_scales, like=items).take(items)
        projections = self._project(CSR(histories.indptr, items, x))
        x *= x
        x *= np.asarray(self._neighbor_energies, like=items).take(items)
        return Profiles(
            histories, weights, evidence, squares, liking[:, 0], projections, histories.row_sums(x)
        )

    def gains(self, profiles: Profiles, energy_to_mean_square: float) -> np.ndarray:
        """Return the gains, as (users, weightings, `Matrix`).

        The products of the first weighting with the matrices from G share one gain, which goes by
        the user's own items. The other gains assume typical items.
        """
        sizes = profiles.squares[..., None] * np.asarray(
            self._typical_energies, like=profiles.squares
        )
        energies = np.asarray(self._column_energies, like=sizes)
        own = np.einsum("ur,ur,r->u", profiles.projections, profiles.projections, energies)
        sizes[:, 0, : Matrix.TRANSITIONS] = (own + profiles.sparse_energy)[:, None]
        sizes = np.sqrt(sizes * np.float32(energy_to_mean_square))
        targets = (profiles.evidence / (1 + profiles.evidence))[..., None]
        gains: np.ndarray = targets / np.where(sizes > 1e-15, sizes, np.float32(np.inf))
        return gains

    def audiences(self, profiles: Profiles, n: int = len(Audience)) -> np.ndarray:
        """Return how much each user belongs to the first `n` kinds of `Audience`: (users, n)."""
        shares = full((len(profiles.liking), n), 1, np.float32, profiles.liking)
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
            mixed *= np.asarray(self.input_scales, like=mixed).take(histories.indices)
        return CSR(histories.indptr, histories.indices, mixed)

    def queries(self, profiles: Profiles, matrix: Matrix, shares: np.ndarray) -> np.ndarray:
        """Return `entries` times V times the spectrum of a dense `matrix`."""
        projections = profiles.projections * shares[:, :1]
        if shares.shape[1] > 1 and shares[:, 1:].any():
            others = shares.copy()
            others[:, 0] = 0
            projections += self._project(self.entries(profiles, matrix, others))
        projections *= np.asarray(self.spectra[matrix], like=projections)
        return projections
