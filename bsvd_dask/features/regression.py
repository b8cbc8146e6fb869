"""Weighted ridge regression from sparse features to many targets, with a penalty for each group.

    minimize  sum_i w_i |y_i - f_i W|^2  +  sum_j penalty[group of j] |W_j|^2

It is solved by preconditioned conjugate gradients, so the features stay sparse. The penalties are
learnt by cross-validation. Each round regresses the held-out targets on each group's additive term
of the prediction, as stacking does (Breiman 1996). Under the right penalty a group's slope is 1, so
a lower slope raises its penalty, and a higher one lowers it. A group whose slope is not clearly
above 0 is left out.
"""

from typing import NamedTuple

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.features.side import LinearMap
from bsvd_dask.features.space import FeatureSpace
from bsvd_dask.kernels.cpu.gram import gram_product
from bsvd_dask.kernels.cpu.spmm import spmm_csr
from bsvd_dask.kernels.hashing import Stream, random_bits
from bsvd_dask.kernels.memory import LANES, aligned_zeros, padded_width

_FOLDS, _ROUNDS = 4, 4
_MAX_VALIDATED_ENTRIES = 2**20  # of the rows on which the penalties are learnt
_MAX_VALIDATED_ROWS = 2**16
_FIRST_PENALTY = 4.0  # for rows of length 1 and weights of mean 1
_SLOPE_RANGE = (0.2, 2.5)  # bounds the step of one round
_MIN_T_STATISTIC = 1.5
_MAX_STEPS = 30
_TOLERANCE = 1e-2  # of the residual's norm, relative to that of the right-hand side
_NO_ROWS = np.empty(0, np.int64)
_SWEEPS = 50  # of the coordinate descent for the slopes


def shuffled(n_rows: int) -> np.ndarray:
    """Return a fixed pseudo-random permutation of `n_rows` rows."""
    return np.argsort(random_bits(np.arange(n_rows), 0, Stream.FEATURES))


def sample_rows(n_rows: int, one_in: int) -> np.ndarray:
    """Return the ascending positions of a random sample of one in `one_in` rows.

    A fixed stride would miss whole categories if they cycle with the ids, as sizes of a shoe do.
    """
    return np.arange(n_rows) if one_in == 1 else np.sort(shuffled(n_rows)[::one_in])


class RegressionRows(NamedTuple):
    """The rows from which a regression learns."""

    positions: np.ndarray  # among all users or items
    features: CSR  # a row for each, with only the features that get coefficients
    groups: np.ndarray  # the group of each of those features
    n_groups: int

    @classmethod
    def of(cls, matrix: CSR, space: FeatureSpace, n_features: int, most: int) -> "RegressionRows":
        """Take up to `most` of the rows that have features, and the first `n_features` columns."""
        positions = np.flatnonzero(matrix.counts)
        positions = positions[sample_rows(len(positions), len(positions) // most + 1)]
        rows = matrix.take(positions)
        groups = space.group_of_feature[:n_features]
        return cls(positions, rows.where(rows.indices < n_features), groups, len(space.groups))

    def take(self, rows: np.ndarray) -> "RegressionRows":
        """Return only some of these rows."""
        return self._replace(positions=self.positions[rows], features=self.features.take(rows))


class Regression(NamedTuple):
    """The result of `fit_regression`."""

    linear: LinearMap
    held_out: np.ndarray  # the predictions for some rows, by a fit without them


class NormalEquations(NamedTuple):
    """The part of `(F'WF + penalty) X = F'WY` that does not depend on the penalty."""

    scaled: CSR  # sqrt(W) F
    diagonal: np.ndarray  # of F'WF
    right_side: np.ndarray

    @classmethod
    def of(
        cls, features: CSR, n_features: int, targets: np.ndarray, weights: np.ndarray
    ) -> "NormalEquations":
        """Set up the equations. `targets` is centred, and padded to whole SIMD vectors."""
        roots = np.repeat(np.sqrt(weights, dtype=np.float32), features.counts)
        scaled = CSR(features.indptr, features.indices, features.data * roots)
        weighted = CSR(features.indptr, features.indices, scaled.data * roots)
        diagonal = np.bincount(scaled.indices, scaled.data**2, n_features)
        return cls(scaled, diagonal, spmm_csr(*weighted.transposed(n_features).triple, targets))

    def solve(self, penalties: np.ndarray, start: np.ndarray | None = None) -> np.ndarray:
        """Return X, for a penalty on each feature. An infinite one holds its row at zero."""
        inverse = (1 / (self.diagonal + penalties)).astype(np.float32)[:, None]
        ridge = np.where(np.isfinite(penalties), penalties, 0).astype(np.float32)[:, None]

        def times(table: np.ndarray) -> np.ndarray:
            product: np.ndarray = gram_product(self.scaled.triple, table)
            product += ridge * table
            return product

        def dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return np.maximum(np.einsum("jk,jk->k", left, right), np.float32(1e-30))

        x, direction = aligned_zeros(*self.right_side.shape), aligned_zeros(*self.right_side.shape)
        residual = self.right_side.copy()
        goal = _TOLERANCE**2 * dots(residual, residual * inverse).sum()
        if start is not None:
            x[:] = start * (inverse > 0)
            residual -= times(x)
        np.multiply(residual, inverse, out=direction)
        size = dots(residual, direction)
        for _ in range(_MAX_STEPS):
            if size.sum() <= goal:
                break
            image = times(direction)
            step = size / dots(direction, image)
            x += step * direction
            residual -= step * image
            preconditioned = residual * inverse
            size, last_size = dots(residual, preconditioned), size
            direction *= size / last_size
            direction += preconditioned
        return x


def _centred(targets: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the targets less their weighted mean, padded to whole SIMD vectors, and that mean."""
    table = aligned_zeros(len(targets), padded_width(targets.shape[1]))
    table[:, : targets.shape[1]] = targets
    total = np.einsum("i,ik->k", weights, table, dtype=np.float64)
    mean = (total / max(weights.sum(), 1e-30)).astype(np.float32)
    table -= mean
    return table, mean


def _sketch(targets: np.ndarray) -> np.ndarray:
    """Reduce the targets to `LANES` columns, each the sum of every `LANES`-th one.

    This sketch is enough to learn the penalties from, and costs one SIMD vector for each row.
    """
    sketch = aligned_zeros(len(targets), LANES)
    np.sum(targets.reshape(len(targets), -1, LANES), axis=1, out=sketch)
    return sketch


class _Slopes(NamedTuple):
    """The stacking regression's result. Each field has a number for each group."""

    slopes: np.ndarray
    t_statistics: np.ndarray
    explained: np.ndarray  # the share of the targets' variance


def _stacking_regression(terms: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> _Slopes:
    """Regress `targets` (n, k) on the groups' out-of-fold `terms` (n_groups, n, k).

    This is non-negative least squares, by coordinate descent.
    """
    weighted = terms * weights[:, None].astype(np.float32)
    gram = np.einsum("gik,hik->gh", weighted, terms).astype(np.float64)
    moments = np.einsum("gik,ik->g", weighted, targets).astype(np.float64)
    slopes, squares = np.zeros(len(terms)), np.maximum(gram.diagonal(), 1e-30)
    for _ in range(_SWEEPS):
        for group in range(len(slopes)):
            change = (moments[group] - (gram[group] * slopes).sum()) / squares[group]
            slopes[group] = max(slopes[group] + change, 0)
    residuals = targets - np.einsum("g,gik->ik", slopes.astype(np.float32), terms)
    scores = np.einsum("gik,ik->gi", weighted, residuals).astype(np.float64)
    errors = np.sqrt(np.square(scores).sum(axis=1)) / squares  # robust to unequal variances
    variance = max(float(np.einsum("i,ik,ik->", weights, targets, targets)), 1e-30)
    return _Slopes(slopes, slopes / np.maximum(errors, 1e-30), slopes * moments / variance)


def _cross_validate(
    sample: RegressionRows, targets: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, _Slopes]:
    """Return each group's penalty, and the slopes that the last round found."""
    _, features, groups, n_groups = sample
    # Only the features that these rows have take part.
    used, columns = np.unique(features.indices, return_inverse=True)
    features, groups = CSR(features.indptr, columns.astype(np.uint32), features.data), groups[used]
    fold_of_row = shuffled(len(features)) % _FOLDS
    folds = [np.flatnonzero(fold_of_row == fold) for fold in range(_FOLDS)]
    equations = [
        NormalEquations.of(features, len(used), targets, weights * (fold_of_row != fold))
        for fold in range(_FOLDS)
    ]
    held_out = [
        [part.where(groups[part.indices] == group) for group in range(n_groups)]
        for part in map(features.take, folds)
    ]
    penalties = np.full(n_groups, _FIRST_PENALTY)
    solutions: list[np.ndarray | None] = [None] * _FOLDS
    terms = np.empty((n_groups, *targets.shape), np.float32)
    for remaining in reversed(range(_ROUNDS)):
        for fold in range(_FOLDS):
            solutions[fold] = solution = equations[fold].solve(penalties[groups], solutions[fold])
            for group, part in enumerate(held_out[fold]):
                terms[group, folds[fold]] = spmm_csr(*part.triple, solution)
        found = _stacking_regression(terms, targets, weights)
        if remaining:
            penalties = penalties / found.slopes.clip(*_SLOPE_RANGE) ** 1.5
    return penalties, found


def fit_regression(
    rows: RegressionRows,
    targets: np.ndarray,
    weights: np.ndarray,
    held_out: np.ndarray = _NO_ROWS,
) -> Regression:
    """Learn the penalties, and fit `targets` (n, k) with the rows' positive `weights`.

    The rows `held_out` are also predicted as if they were new.
    """
    features, groups = rows.features, rows.groups
    weights = weights / max(weights.sum() / max(len(weights), 1), 1e-30)
    table, mean = _centred(targets, weights)
    linear = LinearMap(mean, aligned_zeros(0, len(mean)), np.zeros(rows.n_groups))
    unseen = features.take(held_out)
    if not len(features.indices):
        return Regression(linear, linear.predict(unseen))

    excess = max(len(features) / _MAX_VALIDATED_ROWS, len(features.data) / _MAX_VALIDATED_ENTRIES)
    sample = sample_rows(len(features), int(excess) + 1)
    penalties, found = _cross_validate(rows.take(sample), _sketch(table[sample]), weights[sample])
    is_useful = found.t_statistics > _MIN_T_STATISTIC
    if not is_useful.any():
        return Regression(linear, linear.predict(unseen))
    penalties = np.where(is_useful, penalties, np.inf)[groups]
    slopes = np.minimum(found.slopes, 1).astype(np.float32)[groups, None]
    linear = linear._replace(explained=found.explained.clip(0) * is_useful)

    start, predictions = None, linear.predict(unseen)
    if len(held_out):
        others = weights * np.isin(np.arange(len(weights)), held_out, invert=True)
        start = NormalEquations.of(features, len(groups), table, others).solve(penalties)
        predictions = linear._replace(coefficients=start * slopes).predict(unseen)
    coefficients = NormalEquations.of(features, len(groups), table, weights).solve(penalties, start)
    coefficients *= slopes
    return Regression(linear._replace(coefficients=coefficients), predictions)
