"""The default `RowSolver`: each row is a ridge regression on all its ratings.

That is a half-step of alternating least squares (Zhou and others 2008). The penalty on the factors
depends on how the model was trained:

- If training converged, it is training's own penalty, `Factors.penalties`. That one is also used to
  fold into a model that is not centred, whose factors must also carry a new row's mean rating.
- Otherwise it comes from `Factors.factor_prior`. An update adds the posterior variance of each
  rated row of the other side, as variational Bayes does (Lim and Teh 2007). Without that term,
  users and items would fit each other's noise a little more with every update.
"""

from dataclasses import dataclass

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.factors.methods.prior_weights import PRIOR_WEIGHTS
from bsvd_dask.factors.part import Factors
from bsvd_dask.factors.row_values import RatingScale, RidgePenalty, RowValues
from bsvd_dask.kernels.cpu import cg
from bsvd_dask.kernels.cpu.csr import residual_row_sums
from bsvd_dask.kernels.cpu.spmm import spmm_csr
from bsvd_dask.kernels.memory import LANES, aligned_zeros, padded_width

_MAX_STEPS = 30  # of conjugate gradients, for a row whose ratings are all new
_TYPICAL_SQUARE = 0.03  # of a factor, for the preconditioner of a model without a `FactorPrior`

# In a fold-in the other side has not fitted the noise of these ratings, so less than training's
# penalty is enough. The prior's penalty is raised instead, in place of the posterior variances.
_FOLD_IN_TRAINING_PENALTY = 0.6
_FOLD_IN_PRIOR_PENALTY = 1.5

# Rows with similar counts have similar posterior variances, so they share a row of a table.
_GROUPS_PER_DOUBLING = 4
_GROUP_COUNTS = 2 ** (np.arange(32 * _GROUPS_PER_DOUBLING) / _GROUPS_PER_DOUBLING) - 1


def _count_groups(counts: np.ndarray) -> np.ndarray:
    """Return the index of the nearest of `_GROUP_COUNTS` for each count."""
    doublings = np.log2(counts.astype(np.float32) + 1)
    groups: np.ndarray = (doublings * _GROUPS_PER_DOUBLING + 0.5).astype(np.uint8)
    return groups


def _padded(matrix: np.ndarray, width: int) -> np.ndarray:
    """Return `matrix` with zero columns up to `width`. It is copied only if it is narrower."""
    if matrix.shape[1] == width:
        return matrix.astype(np.float32, copy=False)
    table = aligned_zeros(len(matrix), width)
    table[:, : matrix.shape[1]] = matrix
    return table


def _penalty(fitted: Factors, axis: int, width: int, folding_in: bool) -> cg.Penalty:
    """Return the penalty on the rows of the side `axis`, as the kernel takes it."""
    k, trained, prior = fitted.n_factors, fitted.penalties[axis], fitted.factor_prior
    per_row, curvature = aligned_zeros(2, width + LANES)
    per_rating = aligned_zeros(len(_GROUP_COUNTS), width + LANES)
    per_row[width], per_rating[:, width] = trained.bias_per_row, trained.bias_per_rating
    curvature[:] = np.inf
    if trained.has_bias:
        curvature[width] = 1

    if prior is None or (folding_in and not fitted.centred):
        share = _FOLD_IN_TRAINING_PENALTY if folding_in and trained.converged else 1
        per_row[:k], per_rating[:, :k] = trained.per_row * share, trained.per_rating * share
        curvature[:k] = _TYPICAL_SQUARE
        return cg.Penalty(np.eye(k, width, dtype=np.float32), per_row, per_rating, curvature)
    if folding_in:
        per_row[:k] = prior.penalties[axis] * _FOLD_IN_PRIOR_PENALTY
    else:
        per_row[:k] = prior.penalties[axis]
        per_rating[:, :k] = prior.posterior_variances(1 - axis, _GROUP_COUNTS)
    curvature[:k] = prior.mean_squares[1 - axis]
    return cg.Penalty(_padded(prior.basis, width), per_row, per_rating, curvature)


@dataclass(frozen=True)
class RidgeRegression:
    """All that the regressions of one side need from a model."""

    fixed: cg.FixedSide
    fixed_baseline_bias: np.ndarray
    baseline_penalty: float
    prior_weights: np.ndarray | None  # of the fixed side, if there is an implicit-feedback prior
    penalty: cg.Penalty
    trained: RidgePenalty
    offset: float
    rating_scale: RatingScale

    @classmethod
    def of(
        cls, fitted: Factors, axis: int, others: np.ndarray | slice, *, folding_in: bool
    ) -> "RidgeRegression":
        """Set up the regressions of the side `axis`. See `Solver.row_solver`."""
        other, k = fitted.sides[1 - axis], fitted.n_factors
        width = padded_width(max(k, 1))
        weights = other.solver_arrays.get(PRIOR_WEIGHTS)
        return cls(
            fixed=cg.FixedSide(
                _padded(other.factors[others], width),
                other.bias[others],
                _count_groups(other.counts[others]),
            ),
            fixed_baseline_bias=other.baseline_bias[others],
            baseline_penalty=fitted.baseline_penalties[axis],
            prior_weights=None
            if weights is None
            else _padded(weights[others], padded_width(k + 1)),
            penalty=_penalty(fitted, axis, width, folding_in),
            trained=fitted.penalties[axis],
            offset=fitted.offset,
            rating_scale=fitted.rating_scale,
        )

    def __sizeof__(self) -> int:  # Dask schedules by this size
        weights = 0 if self.prior_weights is None else self.prior_weights.nbytes
        return int(self.fixed.factors.nbytes + weights)

    def _standardised(self, factors: np.ndarray, bias: np.ndarray) -> cg.Unknowns:
        """Return a padded copy of some rows' values, for ratings of deviation 1."""
        scale, width = np.float32(self.rating_scale.scale), self.fixed.factors.shape[1]
        return cg.Unknowns(_padded(factors / np.sqrt(scale), width), bias / scale)

    def _prior_means(self, ratings: CSR) -> cg.Unknowns:
        """Return the value towards which each row is shrunk. `RidgePenalty` has the formula."""
        n, (k, width) = len(ratings), self.penalty.basis.shape
        if self.prior_weights is None:
            factors = aligned_zeros(n, width)
            factors[:, :k] = self.trained.prior_mean or 0
            return cg.Unknowns(factors, np.zeros(n, np.float32))
        ones = np.ones_like(ratings.data)
        sums = spmm_csr(ratings.indptr, ratings.indices, ones, self.prior_weights)
        norms = np.maximum(ratings.counts, 1) ** -float(self.trained.count_exponent)
        sums *= norms.astype(np.float32)[:, None]
        return self._standardised(sums[:, :k], sums[:, k])

    def _baseline_bias(self, ratings: CSR) -> np.ndarray:
        """Return each row's bias in the model without factors, which has a closed form."""
        clipped, counts = self.rating_scale.winsorise(ratings.data), ratings.counts
        sums = residual_row_sums(ratings.indptr, ratings.indices, clipped, self.fixed_baseline_bias)
        sums = sums - self.rating_scale.mean * counts
        bias: np.ndarray = sums / (counts + self.baseline_penalty)
        return bias.astype(np.float32)

    def solve(self, ratings: CSR, start: RowValues, staleness: np.ndarray) -> RowValues:
        """See `RowSolver.solve`. The staler a row is, the more steps it takes."""
        _, scale, low, high = self.rating_scale
        x = self._standardised(start.factors, start.bias)
        cg.solve_ridge_rows(
            cg.RatingRows(ratings.indptr, ratings.indices, ratings.data),
            cg.Standardisation(self.offset, scale, low, high),
            self.fixed,
            self.penalty,
            self._prior_means(ratings),
            (1 + staleness * _MAX_STEPS).astype(np.int64),
            x,
        )
        factors = x.factors[:, : start.factors.shape[1]] * np.sqrt(np.float32(scale))
        return RowValues(factors, x.bias * np.float32(scale), self._baseline_bias(ratings))
