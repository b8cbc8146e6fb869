"""The numbers behind the plots, summed part by part so that ratings may be lazy."""

from typing import Any, NamedTuple

import numpy as np

from bsvd_dask.blocks.slots import assign_slots, slot_bits
from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.inference.batches import NO_RATINGS
from bsvd_dask.inference.evaluate import errors, model_rows
from bsvd_dask.model.model import Model, take_or_zero
from bsvd_dask.recommender import Recommender

ACTIVITY = np.array([0, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000])  # where each group starts
RESIDUALS = np.linspace(-4, 4, 42)  # the edges of bins, in deviations of the ratings
_BATCH = 2**20


class Errors(NamedTuple):
    """A model's and its baseline's errors on some ratings."""

    by_activity: np.ndarray  # (side, [ratings, model's squares, baseline's squares], group)
    residuals: np.ndarray  # ([model, baseline], bin): counts. The outer bins take all beyond them


def _error_sums(part: RatingColumns, model: Model, rows: list[np.ndarray]) -> np.ndarray:
    found, sums = errors(part, model, rows), []
    for axis, side in enumerate(model.sides):
        groups = (
            np.searchsorted(ACTIVITY, take_or_zero(side.counts, rows[axis]), "right")[
                part.codes(axis)
            ]
            - 1
        )
        weights = None, *map(np.square, found)
        sums += [np.bincount(groups, each, len(ACTIVITY)) for each in weights]
    for error in found:
        sums.append(np.histogram((-error / model.scale).clip(*RESIDUALS[[0, -1]]), RESIDUALS)[0])
    return np.concatenate(sums)


def _total(
    estimator: Recommender, ratings: Ratings | None, function: Any, *args: Any
) -> np.ndarray:
    """The sum of `function(part, model, rows, *args)` over `ratings`, or over the kept ones."""
    model = estimator._fitted()
    if ratings is None:
        if (rated := model.users.rated) is None:
            raise ValueError(NO_RATINGS)
        cuts = np.unique(np.searchsorted(rated.indptr, np.arange(0, rated.indptr[-1], _BATCH)))
        rows, total = [np.arange(size) for size in model.shape], 0
        for first, lists in zip(cuts, rated.split([*cuts, len(rated)]), strict=True):
            part = RatingColumns(lists.rows + first, lists.indices, lists.data)
            if model.time_binning is not None and lists.times is not None:
                part = part._replace(times=lists.times / model.time_binning.unit)  # as in a source
            total = total + function(part, model, rows, *args)
        return np.asarray(total)
    with estimator._runner() as anywhere:
        runner = anywhere.for_job(ratings)

        def attempt() -> Any:
            table = ratings.encoded(runner)
            sent = (
                *runner.send([model.without_ratings], once=True),
                *runner.send([model_rows(table, model), *args]),
            )
            return runner.reduce(function, table.parts, *sent)

        return runner.retrying(attempt)


def measure_errors(estimator: Recommender, ratings: Any) -> Errors:
    """The errors on `ratings` or, for None, on the kept training ratings."""
    sums = _total(
        estimator, None if ratings is None else estimator.read_ratings(ratings), _error_sums
    )
    by_activity, residuals = np.split(sums, [6 * len(ACTIVITY)])
    return Errors(by_activity.reshape(2, 3, -1), residuals.reshape(2, -1))


def _block_counts(
    part: RatingColumns, _: Model, rows: list[np.ndarray], stripes: list[np.ndarray], n: int
) -> np.ndarray:
    users, items = (rows[axis][part.codes(axis)] for axis in range(2))
    blocks = (stripes[0][users] * n + stripes[1][items])[(users >= 0) & (items >= 0)]
    return np.bincount(blocks, minlength=n * n)


def count_blocks(estimator: Recommender, history: Any, n_stripes: int) -> np.ndarray:
    """The training ratings in each block of a square grid, as a fit would deal them."""
    model = estimator._fitted()
    bits = slot_bits(model.shape)
    n = min(n_stripes, 2**bits)
    stripes = [
        assign_slots(side.counts, bits, estimator.random_state, axis).astype(np.int64) * n >> bits
        for axis, side in enumerate(model.sides)
    ]
    ratings = None if history is None else estimator.read_ratings(history)
    return _total(estimator, ratings, _block_counts, stripes, n).reshape(n, n)
