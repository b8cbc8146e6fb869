"""The statistics behind the plots: errors by activity, a residual histogram, and block sizes.

Each is a sum over partitions (a map-reduce), so the ratings need not fit in memory.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from bsvd_dask.blocks.slots import assign_slots, slot_bits
from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError
from bsvd_dask.evaluation.rating_errors import prediction_errors
from bsvd_dask.factors.part import Factors
from bsvd_dask.model.model import Model
from bsvd_dask.model.rows import take_or_zero
from bsvd_dask.recommender import Recommender
from bsvd_dask.serving.batches import need_ratings

# A user's or an item's activity is its number of training ratings. The last bin has no upper end.
ACTIVITY_BIN_STARTS = np.array([0, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000])
# In standard deviations of the ratings. The outer bins also take all residuals beyond them.
RESIDUAL_BIN_EDGES = np.linspace(-4, 4, 42)
_RATINGS_AT_A_TIME = 2**20


class ErrorsByActivity(NamedTuple):
    """Sums over the ratings in each activity bin, of the users or of the items."""

    n_ratings: np.ndarray
    model_squared_error: np.ndarray
    baseline_squared_error: np.ndarray


class ErrorSummary(NamedTuple):
    """The errors of a model, and of the bias-only baseline. A residual is rating - prediction."""

    by_user_activity: ErrorsByActivity
    by_item_activity: ErrorsByActivity
    model_residuals: np.ndarray  # the number of ratings in each residual bin
    baseline_residuals: np.ndarray


def _error_sums(part: RatingColumns, model: Model, rows: list[np.ndarray]) -> np.ndarray:
    """Return one partition's `ErrorSummary`, flattened so that partitions can be added."""
    errors = prediction_errors(part, model, rows)
    sums = []
    for axis, side in enumerate(model.sides):
        activity = take_or_zero(side.counts, rows[axis])
        bin_of_code = np.searchsorted(ACTIVITY_BIN_STARTS, activity, "right") - 1
        bins = bin_of_code[part.codes(axis)]
        for weights in (None, np.square(errors.model), np.square(errors.baseline)):
            sums.append(np.bincount(bins, weights, len(ACTIVITY_BIN_STARTS)))
    for error in (errors.model, errors.baseline):
        residuals = (-error / model[Factors].scale).clip(
            RESIDUAL_BIN_EDGES[0], RESIDUAL_BIN_EDGES[-1]
        )
        counts, _ = np.histogram(residuals, RESIDUAL_BIN_EDGES)
        sums.append(counts)
    return np.concatenate(sums)


def _kept_partitions(model: Model) -> Iterator[RatingColumns]:
    """Yield the training ratings that the model keeps. Their codes are the model's rows."""
    rated = model.users.rated
    assert rated is not None
    first_entries = np.arange(0, rated.indptr[-1], _RATINGS_AT_A_TIME)
    first_users = np.unique(np.searchsorted(rated.indptr, first_entries))
    for first, matrix in zip(first_users, rated.split([*first_users, len(rated)]), strict=True):
        times = None
        if model.time_unit is not None and matrix.times is not None:
            times = matrix.times / model.time_unit  # from seconds to a source's unit
        yield RatingColumns(matrix.rows + first, matrix.indices, matrix.data, times)


def _sum_over_partitions(
    estimator: Recommender, source: object, function: Callable[..., np.ndarray], *args: object
) -> np.ndarray:
    """Add up `function(part, model, rows, *args)`, where `rows` maps codes to the model's rows.

    The partitions are those of `source` or, for None, of the ratings that the model keeps.
    """
    model = estimator._fitted()
    if source is None:
        need_ratings(model, None)
        rows = [np.arange(size) for size in model.shape]
        return np.asarray(sum(function(p, model, rows, *args) for p in _kept_partitions(model)))

    def add_up(encoded: EncodedRatings, runner: Runner) -> np.ndarray:
        (sent_model,) = runner.send([model.without_ratings], once=True)
        sent_args = runner.send([model.rows_of(encoded.ids), *args])
        return runner.reduce(function, encoded.parts, sent_model, *sent_args)

    ratings = estimator.read_ratings(source)
    with estimator._runner() as runner:
        return ratings.run_pass(runner, add_up)


def summarise_errors(estimator: Recommender, ratings: object) -> ErrorSummary:
    """Measure the errors on `ratings` or, for None, on the kept training ratings."""
    if Factors not in estimator._fitted():
        raise InputError("A model of events predicts no ratings, so it has no errors to plot.")
    sums = _sum_over_partitions(estimator, ratings, _error_sums)
    size = len(ErrorsByActivity._fields) * len(ACTIVITY_BIN_STARTS)
    by_user, by_item, residuals = np.split(sums, [size, 2 * size])
    return ErrorSummary(
        ErrorsByActivity(*by_user.reshape(-1, len(ACTIVITY_BIN_STARTS))),
        ErrorsByActivity(*by_item.reshape(-1, len(ACTIVITY_BIN_STARTS))),
        *np.split(residuals, 2),
    )


def _block_sizes(
    part: RatingColumns, _: Model, rows: list[np.ndarray], stripes: list[np.ndarray], n_stripes: int
) -> np.ndarray:
    """Count one partition's ratings in each block. `stripes[axis][row]` is a row's stripe."""
    users, items = rows[0][part.users], rows[1][part.items]
    blocks = stripes[0][users] * n_stripes + stripes[1][items]
    return np.bincount(blocks[(users >= 0) & (items >= 0)], minlength=n_stripes**2)


def block_sizes(estimator: Recommender, history: object, n_stripes: int) -> np.ndarray:
    """Return the number of training ratings in each block of the grid that a fit would use.

    The result is (user stripes, item stripes). A small model may have fewer than `n_stripes`.
    The ratings are `history` or, for None, those that the model keeps.
    """
    model = estimator._fitted()
    bits = slot_bits(model.shape)
    n_stripes = min(n_stripes, 2**bits)
    stripes = []
    for axis, side in enumerate(model.sides):
        slots = assign_slots(side.counts, bits, estimator.random_state, axis).astype(np.int64)
        stripes.append((slots * n_stripes) >> bits)
    sizes = _sum_over_partitions(estimator, history, _block_sizes, stripes, n_stripes)
    return sizes.reshape(n_stripes, n_stripes)
