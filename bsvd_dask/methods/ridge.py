"""The rows of one side, by ridge regression on their ratings while the other side stands still."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.kernels.cg import solve_ridge_rows
from bsvd_dask.kernels.csr import residual_row_sums
from bsvd_dask.kernels.memory import aligned_columns, aligned_zeros
from bsvd_dask.kernels.spmm import UNIT_CONFIDENCE, Confidence, spmm_csr
from bsvd_dask.methods.prior_weights import PRIOR_WEIGHTS
from bsvd_dask.model.model import BASELINE_PENALTY, Model, RatingScale, RidgePenalty

_FOLD_IN_SHARE = 0.7  # of training's penalty suffices, since the other side cannot fit the noise
_MOST_STEPS = 60  # a row takes more, the more of its ratings are fresh
_STRONG = 0.045  # the mean square of a direction that bears the plain penalty
_TYPICAL_SQUARE = 0.03  # of a factor, for the preconditioner


class RowValues(NamedTuple):
    """Some rows' values, in rating units."""

    factors: np.ndarray
    bias: np.ndarray
    baseline_bias: np.ndarray


def sum_rows(lists: CSR, table: np.ndarray, confidence: Confidence = UNIT_CONFIDENCE) -> np.ndarray:
    """For each list, the weighted sum of its rows of `table`."""
    return spmm_csr(lists.indptr, lists.indices, lists.data, table, confidence)


def penalty_shape(model: Model) -> np.ndarray:
    """How much of the penalty each direction bears, as a table over the factors and the bias.

    Descent from a small start leaves weak directions smaller than its penalty alone would. A
    regression would fill them with noise, so they bear more, and the strong ones less.
    """

    def compute() -> np.ndarray:
        k = model.users.factors.shape[1]
        shape = np.eye(k + 1)
        if model.centred and not model.penalties[0].converged:
            rated = np.flatnonzero(model.users.counts)
            sample = model.users.factors[rated[:: len(rated) // 2**14 + 1]].astype(np.float64)
            squares, turn = np.linalg.eigh(sample.T @ sample / (len(sample) * model.scale))
            shape[:k, :k] = turn * np.sqrt(_STRONG / squares.clip(_STRONG / 900)) @ turn.T
        return aligned_columns(shape, 0.0)

    return model.items.cached("shape", compute)


@dataclass(frozen=True)
class RidgeRegression:
    """What the regressions need of a model. They run on ratings of deviation 1."""

    features: np.ndarray  # of the other side's rows: factors, 1 and the bias
    weights: np.ndarray | None
    baseline_bias: np.ndarray
    shape: np.ndarray  # of the penalty
    k: int
    ridge: RidgePenalty
    offset: float
    units: RatingScale

    @classmethod
    def of(
        cls, model: Model, axis: int, others: np.ndarray | slice, *, folding_in: bool
    ) -> "RidgeRegression":
        """The solver for the side `axis`. Its lists count within `others`."""
        other, k = model.sides[1 - axis], model.users.factors.shape[1]
        features = aligned_columns(other.factors[others], 1.0, other.bias[others] / model.scale)
        features[:, :k] /= model.scale**0.5
        weights = None
        if PRIOR_WEIGHTS in other.solver_arrays:
            weights = aligned_zeros(len(features), k + 2)
            weights[:, : k + 1] = other.solver_arrays[PRIOR_WEIGHTS][others]
        penalty = model.penalties[axis]
        if folding_in and penalty.converged:
            penalty = penalty._replace(
                per_row=penalty.per_row * _FOLD_IN_SHARE,
                per_rating=penalty.per_rating * _FOLD_IN_SHARE,
            )
        numbers = penalty, model.offset, model.rating_scale
        return cls(
            features, weights, other.baseline_bias[others], penalty_shape(model), k, *numbers
        )

    def __sizeof__(self) -> int:  # how Dask weighs an object
        return self.features.nbytes * (1 + (self.weights is not None))

    def _anchors(self, lists: CSR) -> np.ndarray:
        k = self.k
        if self.weights is None:
            anchors = aligned_zeros(len(lists), k + 2)
            anchors[:, :k] = self.ridge.prior_mean or 0
            return anchors
        anchors = sum_rows(lists, self.weights)
        anchors *= (np.maximum(lists.counts, 1) ** -float(self.ridge.count_exponent)).astype(
            np.float32
        )[:, None]
        anchors[:, :k] /= self.units.scale**0.5
        anchors[:, k] /= self.units.scale
        return anchors

    def _columns(self) -> np.ndarray:
        k, ridge = self.k, self.ridge
        columns = aligned_zeros(4, k + 2)
        columns[:2, :k] = [[ridge.per_row], [ridge.per_rating]]
        columns[:2, k] = ridge.bias_per_row, ridge.bias_per_rating
        columns[2:, : k + 1] = columns[:2, : k + 1] * self.shape.diagonal()
        columns[3, : k + 1] += [_TYPICAL_SQUARE] * k + [1]
        columns[2, k + ridge.has_bias :] = np.inf
        return columns

    def solve(self, lists: CSR, fresh: CSR, start: RowValues, before: np.ndarray) -> RowValues:
        """Rows that stood at `start` with `before` ratings, after their `fresh` ones.

        `lists` are all of their ratings. Unless training has settled, the older ones only hold a
        row where it stands: to fit them again and again would add what its early end kept out.
        """
        k, root, counts = self.k, self.units.scale**0.5, lists.counts
        errors = residual_row_sums(
            fresh.indptr, fresh.indices, self.units.winsorise(fresh.data), self.baseline_bias
        )
        errors -= (self.units.mean + start.baseline_bias) * fresh.counts
        baseline = start.baseline_bias + errors / (counts + BASELINE_PENALTY)

        x = aligned_columns(start.factors / root, start.bias / self.units.scale, 1.0)
        columns, anchors = self._columns(), self._anchors(lists)
        if not self.ridge.converged:  # only the part of the penalty that is new pulls
            old = np.flatnonzero(before)
            then, now = (
                columns[0] + columns[1] * n[old, None].astype("f4") for n in (before, counts)
            )
            anchors[old] += (x[old] - anchors[old]) * (then / np.maximum(now, 1e-30))
        fitted, share = lists if self.ridge.converged else fresh, fresh.counts / counts
        steps = (1 + share * _MOST_STEPS).astype(np.int64)
        ratings = (
            fitted.indptr,
            fitted.indices,
            (self.units.winsorise(fitted.data) - self.offset) / self.units.scale,
        )
        solve_ridge_rows(
            (lists.indptr, lists.indices),
            ratings,
            self.features,
            x,
            anchors,
            columns,
            self.shape,
            steps,
        )

        return RowValues(x[:, :k] * root, x[:, k] * self.units.scale, baseline.astype(np.float32))
