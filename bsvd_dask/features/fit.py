"""Learning from features, as a step after a fit: features/side.py describes the result.

The regressions run on the fitted rows, in this process. They never see the ratings themselves,
apart from the histories of a sample of users.
"""

from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.runner import Runner
from bsvd_dask.factors.part import Factors, with_stored_prior
from bsvd_dask.factors.row_values import RidgePenalty, RowValues
from bsvd_dask.features import content_fit
from bsvd_dask.features.part import in_catalogue, side_features, with_side_features
from bsvd_dask.features.regression import RegressionRows, fit_regression
from bsvd_dask.features.side import (
    FeatureWeights,
    LinearMap,
    PriorStrength,
    SideFeatures,
    take_cells,
)
from bsvd_dask.features.space import FeatureSpace
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.kernels.cpu.sorting import bincount
from bsvd_dask.model.model import Model, Side
from bsvd_dask.model.reindex import add_ids, keep_rows

_PRIOR_RATINGS_RANGE = (1.0, 20.0)  # A prior counts as a number of ratings in this range.
_MAX_COMPARED_ROWS, _RIDGE = 2**13, 1e-3  # These set the regression in `_row_like_unknown_id`.
_MAX_FEATURES = 2**17  # At most this many features get regression coefficients.
_MAX_ROWS = 2**18  # A regression learns from at most this many rows.
# A model without factors has no use for the strengths of their priors, but its file holds them.
_WEIGHTS_WITHOUT_FACTORS = FeatureWeights(RidgePenalty().bias_per_row, 1, 0)


class Catalogue(NamedTuple):
    """The encoded features of some users or items, whom the model need not know."""

    ids: pa.Array  # distinct
    space: FeatureSpace
    matrix: CSR  # a row for each of `ids`
    cells: np.ndarray | None = None  # likewise; see `SideFeatures`

    @classmethod
    def of(cls, model: Model, axis: int) -> "Catalogue | None":
        """Return the features of a model's side, if it has any."""
        if (features := side_features(model, axis)) is None:
            return None
        rows = np.flatnonzero(in_catalogue(model, axis))
        own = features.take(rows)
        return cls(model.sides[axis].ids.values.take(rows), own.space, own.matrix, own.cells)

    def rows_for(self, side: Side) -> np.ndarray:
        """Return the position of each of the side's ids in the catalogue, or -1."""
        rows = np.full(len(side.ids) + 1, -1)  # the last entry collects the ids that the side lacks
        rows[side.ids.locate(self.ids)] = np.arange(len(self.ids))
        return rows[:-1]

    def matrix_for(self, side: Side) -> CSR:
        """Return the features of each of the side's ids. An id without any has an empty row."""
        return self.matrix.take(self.rows_for(side))


Catalogues: TypeAlias = tuple[Catalogue | None, Catalogue | None]  # for users and for items


def _commonest_first(catalogue: Catalogue, side: Side) -> tuple[Catalogue, int]:
    """Sort the features by how many of the side's rows have them, and drop those that no id has.

    Also returns how many get coefficients. A feature of a single row could only fit its noise.
    """
    matrix, keys = catalogue.matrix, catalogue.space.keys
    frequencies = bincount(catalogue.matrix_for(side).indices, len(keys))
    order = np.lexsort((keys, -frequencies.astype(np.int64)))
    order = order[bincount(matrix.indices, len(keys))[order] > 0]
    columns = np.zeros(len(keys), np.int64)
    columns[order] = np.arange(len(order))
    matrix = matrix.remap_columns(columns) if len(order) else matrix
    n_regressed = min(int(np.count_nonzero(frequencies > 1)), _MAX_FEATURES)
    return catalogue._replace(space=catalogue.space.take(order), matrix=matrix), n_regressed


def _row_like_unknown_id(fitted: Factors, axis: int) -> RowValues:
    """Return the factors and bias whose predictions best match those for an unknown id.

    The id is a user (axis 0) or an item. This is a ridge regression on a sample of the other side's
    rows, each weighted by its number of ratings.
    """
    other = fitted.sides[1 - axis]
    rows = np.arange(0, len(other.counts), len(other.counts) // _MAX_COMPARED_ROWS + 1)
    unknown = np.full(len(rows), -1)
    predicted = fitted.predict(rows, unknown) if axis else fitted.predict(unknown, rows)
    # The row has to make up the difference between that and what a row of zeros gets.
    of_zeros = fitted.offset + other.bias[rows] + fitted.time_terms(1 - axis, rows, None)
    gaps = predicted - (of_zeros.clip(*fitted.bounds) if fitted.centred else of_zeros)
    weights = other.counts[rows] / other.counts[rows].sum()
    constant = np.full(len(rows), fitted.scale**0.5 * fitted.penalties[axis].has_bias)
    design = np.column_stack([other.factors[rows], constant])
    gram = np.einsum("ij,ik->jk", design * weights[:, None], design)
    gram += _RIDGE * fitted.scale * np.eye(len(gram))
    row = np.linalg.solve(gram, np.einsum("ij,i->j", design, weights * gaps))
    return RowValues(row[:-1], row[-1:] * constant[0], np.zeros(1))


def _starting_row(fitted: Factors, axis: int, explained: float) -> RowValues:
    """Return the prior mean of a row with average features: the intercept of the feature maps.

    It interpolates between two rows by `explained`, the share of the factors' variance that the
    features explain. At 0 it is `_row_like_unknown_id`, so useless features change no prediction.
    At 1 it is the mean row, weighted by ratings. That is because the prediction for an unknown id
    includes a selection effect (people rate what suits them), which informative features would
    count a second time.
    """
    side = fitted.sides[axis]
    weights = side.counts / side.counts.sum()
    values = RowValues(side.factors, side.bias, side.baseline_bias)
    means = [np.einsum("i,i...->...", weights, each) for each in values]
    pairs = zip(means, _row_like_unknown_id(fitted, axis), strict=True)
    return RowValues(*(explained * mean + (1 - explained) * unknown for mean, unknown in pairs))


def _prior_map(
    rows: RegressionRows,
    counts: np.ndarray,
    values: np.ndarray,
    strength: PriorStrength,
) -> LinearMap:
    """Return the linear map from features to the prior mean of `values`, (n, k).

    `values` are the side's factors or biases, and `counts` its numbers of ratings. Regularization
    has shrunk each value towards zero, so it is first divided by its shrinkage factor
    (`reliability`). Rows with more ratings weigh more, since they are less noisy and are predicted
    more often. The intercept is set so that the map's predictions average to zero over ratings.
    """
    own = counts[rows.positions]
    reliability = 1 - strength.shares(own)
    targets = values[rows.positions] / reliability[:, None]
    linear = fit_regression(rows, targets, np.sqrt(own) * reliability).linear
    mean = -np.einsum("i,ik->k", own / max(own.sum(), 1), linear.effects(rows.features))
    return linear._replace(mean=mean.astype(np.float32))


def _prior_weights(fitted: Factors, axis: int) -> FeatureWeights:
    """Return the strength of the priors on the side's biases and factors."""
    bias_ratings = float(np.clip(fitted.penalties[axis].bias_per_row, *_PRIOR_RATINGS_RANGE))
    if not fitted.n_factors:
        return FeatureWeights(bias_ratings, 1, 0)
    # Features predict the strong directions of the factors, so those count most.
    prior = fitted.factor_prior or fitted.estimate_factor_prior()
    strengths = prior.mean_squares.prod(axis=0)
    precision = np.average(prior.mean_squares[1 - axis] / prior.penalties[axis], weights=strengths)
    ratings = float(np.clip(1 / precision, *_PRIOR_RATINGS_RANGE))
    # The participation ratio, which is the effective number of factors.
    directions = float(strengths.sum() ** 2 / np.square(strengths).sum())
    # Rounding keeps the last bits of LAPACK out of the factors.
    return FeatureWeights(bias_ratings, round(ratings, 1), round(directions, 1))


def _learn_prior(
    model: Model, axis: int, catalogue: Catalogue, rows: RegressionRows
) -> SideFeatures:
    """Return the side's features with the maps to its biases and factors."""
    side, empty = model.sides[axis], LinearMap.empty(len(catalogue.space.groups))
    biases, factors, weights = empty, empty, _WEIGHTS_WITHOUT_FACTORS
    if (fitted := model.get(Factors)) is not None:
        values, weights = fitted.sides[axis], _prior_weights(fitted, axis)
        both = np.column_stack([values.bias, values.baseline_bias])
        biases = _prior_map(rows, side.counts, both, weights.bias_prior)
        if fitted.n_factors:
            factors = _prior_map(rows, side.counts, values.factors, weights.factor_prior)
        start = _starting_row(fitted, axis, min(float(factors.explained.sum()), 1))
        biases.mean[:2] += np.append(start.bias, start.baseline_bias)
        factors.mean[: fitted.n_factors] += start.factors
    matrix = catalogue.matrix_for(side)
    return SideFeatures(catalogue.space, matrix, biases, factors, empty, weights)


def with_ids(model: Model, axis: int, ids: pa.Array) -> Model:
    """Return the model with a row for each of `ids`."""
    side = model.sides[axis]
    spelled = side.ids.spelled(ids)
    if len(new := spelled.filter(side.ids.locate(spelled) < 0)):
        return add_ids(model, axis, new.unique())
    return model


def _attach(model: Model, axis: int, catalogue: Catalogue, features: SideFeatures) -> Model:
    """Add the catalogue's other ids to the model, and the prior to all its rows."""
    grown = with_ids(model, axis, catalogue.ids)
    rows = catalogue.rows_for(grown.sides[axis])
    cells = take_cells(catalogue.cells, rows)
    features = replace(features, matrix=catalogue.matrix.take(rows), cells=cells)
    return with_side_features(grown, axis, features, np.arange(grown.shape[axis]), model)


def learn_features(
    model: Model, catalogues: Catalogues, source: Ratings | None, runner: Runner
) -> Model:
    """Return a model that has no features yet, with those of the `catalogues`.

    `source` has the model's ratings. It is read only if the model does not keep them.
    """
    learnt: list[tuple[int, Catalogue, SideFeatures]] = []
    for axis, given in enumerate(catalogues):
        if given is None:
            continue
        side = model.sides[axis]
        catalogue, n_regressed = _commonest_first(given, side)
        matrix = catalogue.matrix_for(side)
        rows = RegressionRows.of(matrix, catalogue.space, n_regressed, _MAX_ROWS)
        features = _learn_prior(model, axis, catalogue, rows)
        if ListModel in model:
            learn_lists = content_fit.learn_for_items if axis else content_fit.learn_for_users
            features = learn_lists(content_fit.UserSampler(model, source, runner), features, rows)
        learnt.append((axis, catalogue, features))
    for axis, catalogue, features in learnt:
        model = _attach(with_stored_prior(model), axis, catalogue, features)
    return model


def without_features(model: Model) -> Model:
    """Undo `learn_features`: take away the prior, and the ids that have only features."""
    for axis in range(2):
        if side_features(model, axis) is not None:
            counts = model.sides[axis].counts
            model = with_side_features(model, axis, None, np.flatnonzero(counts), model)
            model = keep_rows(model, axis, counts > 0)
    return model
