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

from functools import cached_property

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.item_item.scorer import Profiles, Scorer
from bsvd_dask.item_item.weights import Audience, ContentWeights, Matrix, Weighting, Weights
from bsvd_dask.kernels.cpu.topk import row_norms
from bsvd_dask.scores.terms import Dense, Offsets, Projection, Sparse, Term

_DENSE = Matrix.LOW_RANK, Matrix.FLAT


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
        shares = self.scorer.gains(profiles, self._energy_to_mean_square)
        shares *= np.asarray(self._personal, like=shares)
        return shares.transpose(2, 0, 1).copy()

    def queries(self, profiles: Profiles, shares: np.ndarray) -> np.ndarray:
        """Return the users' side of the dense term."""
        low_rank, flat = (self.scorer.queries(profiles, m, shares[m]) for m in _DENSE)
        low_rank += flat
        return low_rank

    def content_entries(self, profiles: Profiles, shares: np.ndarray, of: ContentWeights) -> CSR:
        """Return what multiplies C. The weightings are mixed as for the other similarities."""
        mixture = self._personal[:, [Matrix.LOW_RANK, Matrix.NEIGHBORS]].sum(axis=1)
        plain = profiles.evidence / (1 + profiles.evidence) / np.sqrt(profiles.squares.clip(1e-30))
        mixture = of.plain_neighbors / max(float(mixture.sum()), 1e-30) * mixture
        plain *= np.asarray(mixture, like=plain)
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
