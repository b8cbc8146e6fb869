"""What a model knows of the features of its users or items: a regression-based prior.

As in regression-based latent factor models (Agarwal and Chen 2009), a row's prior mean is a linear
function of its features f: `mean + f W`. Let v be a bias or a vector of factors that was fitted to
the row's ratings alone. The model stores an approximate posterior mean in its place::

    mean + (1 - s') / (1 - s) (v - mean) + s' f W

s is the shrinkage of v: the weight of the prior mean, given the row's number of ratings (see
`PriorStrength`). s' is the shrinkage under the prior with features. It is greater, because that
prior's variance is only what the features leave unexplained. So the equation undoes the old
shrinkage and applies the new. A row without ratings has s = s' = 1, and holds `mean + f W`.

content_scores.py describes how features enter the top-N scores.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.factors.row_values import RowValues
from bsvd_dask.features.space import FeatureSpace
from bsvd_dask.item_item.weights import ContentWeights, Task
from bsvd_dask.kernels.cpu.spmm import spmm_csr
from bsvd_dask.kernels.memory import aligned_zeros
from bsvd_dask.model.rows import take_or_zero

_MIN_UNEXPLAINED = 0.1  # ratings can always overrule features


def take_cells(cells: np.ndarray | None, rows: np.ndarray) -> np.ndarray | None:
    """Return these `rows` of `SideFeatures.cells`. Row -1 has gaps."""
    return None if cells is None else take_or_zero(cells, rows)


class LinearMap(NamedTuple):
    """A fitted multi-output regression: `mean + f @ coefficients`, for a row f of features.

    `width` is the number of outputs, padded to whole SIMD vectors.
    """

    mean: np.ndarray  # float32 (width,)
    coefficients: np.ndarray  # float32 (m, width), for the first m features. The others have none
    explained: np.ndarray  # (n_groups,): each group's share of the held-out targets' variance

    @classmethod
    def empty(cls, n_groups: int) -> "LinearMap":
        """Return the map for targets that the model does not have."""
        return cls(np.empty(0, np.float32), np.empty((0, 0), np.float32), np.zeros(n_groups))

    @property
    def is_constant(self) -> bool:
        """Whether no feature has an effect."""
        return not len(self.coefficients)

    def effects(self, features: CSR) -> np.ndarray:
        """Return `features @ coefficients`, as a new array."""
        if self.is_constant:
            return aligned_zeros(len(features), len(self.mean))
        if features.indices.max(initial=0) >= len(self.coefficients):
            features = features.where(features.indices < len(self.coefficients))
        return spmm_csr(*features.triple, self.coefficients)

    def predict(self, features: CSR) -> np.ndarray:
        """Return `mean + features @ coefficients`, as a new array."""
        predictions = self.effects(features)
        predictions += self.mean
        return predictions


class PriorStrength(NamedTuple):
    """How quickly a row's own ratings take over from its prior."""

    ratings: float  # h: so many ratings weigh as much as the prior, in any one direction
    directions: float = 0  # d: the effective number of factors, or 0 for a bias

    def shares(self, counts: np.ndarray) -> np.ndarray:
        """Return the shrinkage s, the weight of the prior mean, for rows with `counts` ratings.

        For a bias it is h / (h + n). A rating tells of only one direction of the factors, so theirs
        solves s = (h + d s) / (h + d s + n), by the Marchenko-Pastur law for ridge regression.
        """
        h, d = self
        excess = counts + (h - d)
        shares: np.ndarray = 2 * h / (excess + np.sqrt(excess**2 + 4 * d * h))
        return shares.astype(np.float32)


class FeatureWeights(NamedTuple):
    """How much the features count."""

    bias_ratings: float  # these three make the `PriorStrength` of biases and of factors
    factor_ratings: float
    factor_directions: float
    # For items only; see content_scores.py.
    history: float = 0.0  # the weight of an item's predicted vector, when it is in a history
    catalogue_sizes: tuple[float, ...] = (1.0,)  # ascending

    @property
    def bias_prior(self) -> PriorStrength:
        return PriorStrength(self.bias_ratings)

    @property
    def factor_prior(self) -> PriorStrength:
        return PriorStrength(self.factor_ratings, self.factor_directions)


class TaskWeights(NamedTuple):
    """How much the items' features count in the lists of one `Task`."""

    mixture: ContentWeights
    exposures: tuple[float, ...]  # what multiplies them at each of `FeatureWeights.catalogue_sizes`
    prior: float = 0.0  # is then added to the weight `plain_neighbors`

    def at(self, size: int, catalogue_sizes: tuple[float, ...]) -> ContentWeights:
        """Return the weights for a catalogue of this `size`."""
        exposure = float(np.interp(size, catalogue_sizes, self.exposures))
        regression, neighbors, plain = (exposure * weight for weight in self.mixture)
        return ContentWeights(regression, neighbors, plain + self.prior)


@dataclass(frozen=True)
class SideFeatures:
    """The features of all users or of all items, and what was learnt from them. It is immutable."""

    space: FeatureSpace
    matrix: CSR  # a row for each id, which is empty if the id has no features
    biases: LinearMap  # to the bias, in column 0, and the baseline's bias, in column 1
    factors: LinearMap
    lists: LinearMap  # to an item's row of V, or to a user's mean projection x V
    weights: FeatureWeights
    n_changes: int = 0  # the rated rows whose features were replaced since the maps were learnt
    # Items only, unless from an older file: uint32 (n, len(space.compared_whole)), a hash of each
    # cell, or 0 for a gap. See cells.py.
    cells: np.ndarray | None = None
    tasks: Mapping[Task, TaskWeights] = field(
        default_factory=dict
    )  # items only, if they have lists

    @property
    def maps(self) -> dict[str, LinearMap]:
        """The three maps, by the name of their field."""
        return {"biases": self.biases, "factors": self.factors, "lists": self.lists}

    @property
    def lead(self) -> bool:
        """Whether events are still so few that lists go mainly by the items' features."""
        return any(each.prior > 1 for each in self.tasks.values())

    def __sizeof__(self) -> int:  # Dask schedules by this size
        coefficients = sum(each.coefficients.nbytes for each in self.maps.values())
        return self.matrix.__sizeof__() + coefficients

    def take(self, rows: np.ndarray) -> "SideFeatures":
        """Return the features of these `rows`. Row -1 has none."""
        return replace(self, matrix=self.matrix.take(rows), cells=take_cells(self.cells, rows))

    def _shrinkages(self, rows: np.ndarray, counts: np.ndarray) -> list["_Shrinkage"]:
        """Return the shrinkage of `rows` for each field of `RowValues`, in order."""
        features = self.matrix.take(rows)
        factors = _Shrinkage.of(self.factors, self.weights.factor_prior, features, counts)
        scales, biases = _Shrinkage.of(self.biases, self.weights.bias_prior, features, counts)
        return [
            factors,
            _Shrinkage(scales[:, 0], biases[:, 0]),
            _Shrinkage(scales[:, 0], biases[:, 1]),
        ]

    def with_prior(self, values: RowValues, rows: np.ndarray, counts: np.ndarray) -> RowValues:
        """Blend the features of `rows` into the `values` that their `counts` ratings gave them."""
        return RowValues(*map(_Shrinkage.apply, self._shrinkages(rows, counts), values))

    def without_prior(self, values: RowValues, rows: np.ndarray, counts: np.ndarray) -> RowValues:
        """The inverse of `with_prior`. Rows without ratings get zeros."""
        return RowValues(*map(_Shrinkage.undo, self._shrinkages(rows, counts), values))


class _Shrinkage(NamedTuple):
    """The module's equation for some rows, as the affine map `scales * values + offsets`.

    `offsets` may have columns of SIMD padding, which are ignored.
    """

    scales: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(
        cls, linear: LinearMap, strength: PriorStrength, features: CSR, counts: np.ndarray
    ) -> "_Shrinkage":
        """Return the map for rows that have these `features` and `counts` ratings."""
        unexplained = max(1 - float(linear.explained.sum()), _MIN_UNEXPLAINED)
        shares = strength._replace(ratings=strength.ratings / unexplained).shares(counts)
        scales = (1 - shares) / np.maximum(1 - strength.shares(counts), 1e-9)
        scales[features.counts == 0] = 1
        scales[counts == 0] = 0
        offsets = linear.effects(features)
        offsets *= shares[:, None]
        offsets += (1 - scales)[:, None] * linear.mean
        return cls(scales[:, None], offsets)

    def _offsets_for(self, values: np.ndarray) -> np.ndarray:
        return self.offsets if values.ndim == 1 else self.offsets[:, : values.shape[1]]

    def apply(self, values: np.ndarray) -> np.ndarray:
        blended: np.ndarray = self.scales * values + self._offsets_for(values)
        return blended

    def undo(self, values: np.ndarray) -> np.ndarray:
        divisors = np.where(self.scales > 0, self.scales, np.inf)
        own: np.ndarray = (values - self._offsets_for(values)) / divisors
        return own
