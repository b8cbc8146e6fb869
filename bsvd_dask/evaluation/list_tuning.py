"""Hyperparameter search for top-N lists: a small grid, scored by NDCG@10 on a held-out eighth.

Each fit already calibrates the settings of its scores. What is left to search needs a fit for each
trial: the number of factors and of neighbours and, for events with times, the half-life.
"""

import time
from collections.abc import Iterator
from itertools import islice, product
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone

from bsvd_dask.data.ratings import Ratings
from bsvd_dask.data.time_units import SECONDS_A_DAY
from bsvd_dask.estimator import BlockSVD
from bsvd_dask.evaluation.folds import Fold, shuffled_folds
from bsvd_dask.methods.hyperparameters import MAX_FACTORS
from bsvd_dask.model.model import Model

_N_FOLDS = 8
_N_CONFIRMING_FOLDS = 2
_LIST_LENGTH = 10
_FACTOR_MULTIPLES = (1, 2, 0.5, 0.25)
_NEIGHBORS = (None, 64, 256, 512)


class ListSettings(NamedTuple):
    """The parameters of `BlockSVD` that the search sets."""

    n_factors: int | None
    n_neighbors: int | None
    half_life: object


def _fit_and_score(model: BlockSVD, settings: ListSettings, fold: Fold) -> tuple[Model, float]:
    candidate = clone(model).set_params(checkpoint_dir=None, verbose=False, **settings._asdict())
    fitted = candidate.fit(fold.train)._fitted()
    history = fold.train if fitted.users.rated is None else None
    return fitted, candidate.evaluate(fold.test, n=_LIST_LENGTH, history=history)["ndcg"] or 0.0


def _grid(own: ListSettings, fitted: Model) -> list[ListSettings]:
    """Return the grid of trials, starting with `own`, the model's own settings.

    Points are sorted by the sum of their positions on the three axes. `fitted` is the model of the
    first trial, which shows what the defaults came to. A parameter that the user has set is fixed.
    """
    lists = fitted.lists
    factors, neighbors, half_lives = [own.n_factors], [own.n_neighbors], [own.half_life]
    if own.n_factors is None:
        size = len(lists.eigenvalues) if fitted.events and lists else fitted.n_factors
        factors += [min(max(int(size * m), 1), MAX_FACTORS) for m in _FACTOR_MULTIPLES[1:]]
    if own.n_neighbors is None and lists is not None:
        neighbors = list(_NEIGHBORS)
    if own.half_life == "auto" and lists and (recent := lists.settings.trend_half_life):
        # 27 and 9 times the trend's half-life, converted from seconds to days.
        half_lives += [float(f"{recent * m / SECONDS_A_DAY:.3g}") for m in (27, 9)]
    axes = [list(enumerate(values)) for values in (factors, neighbors, half_lives)]
    points = sorted(product(*axes), key=lambda point: sum(step for step, _ in point))
    return [ListSettings(*(value for _, value in point)) for point in points]  # type: ignore[arg-type]


def _folds(ratings: Ratings, by_time: bool, seed: int) -> Iterator[Fold]:
    """Yield random folds, or else cuts in time that move further and further back."""
    if not by_time:
        yield from shuffled_folds(ratings, _N_FOLDS, seed)
    while by_time:
        fold = Fold(*ratings.split(1 / _N_FOLDS, by="time"))
        yield fold
        ratings = fold.train


def tune_lists(
    model: BlockSVD, ratings: Ratings, n_trials: int, timeout: float | None
) -> tuple[ListSettings, pd.DataFrame]:
    """Return the chosen settings, and the table of trials. `tune` describes both."""
    began = time.perf_counter()
    by_time = ratings.events and "timestamp" in ratings.origin.roles and model.half_life is not None
    folds = _folds(ratings, by_time, model.random_state)
    fold = next(folds)
    grid = [own := ListSettings(model.n_factors, model.n_neighbors, model.half_life)]
    rows: list[dict[str, object]] = []
    scores: list[float] = []
    # The grid depends on the first trial's fit, so it grows after that trial.
    while len(scores) < min(n_trials, len(grid)):
        started = time.perf_counter()
        if scores and timeout is not None and started - began > timeout:
            break
        settings = grid[len(scores)]
        fitted, ndcg = _fit_and_score(model, settings, fold)
        if not scores:
            grid = _grid(own, fitted)
        result = {"validation_ndcg": ndcg, "state": "complete"}
        seconds = time.perf_counter() - started
        rows.append({"trial": len(scores), **settings._asdict(), **result, "seconds": seconds})
        scores.append(ndcg)

    def beats_own(settings: ListSettings, fold: Fold) -> bool:
        return _fit_and_score(model, settings, fold)[1] > _fit_and_score(model, own, fold)[1]

    # The best trial may have won by chance, so it must also beat trial 0 on further folds.
    best = int(np.argmax(scores))
    if best and not all(beats_own(grid[best], f) for f in islice(folds, _N_CONFIRMING_FOLDS)):
        best = 0
    trials = pd.DataFrame(rows).astype({"n_factors": "Int64", "n_neighbors": "Int64"})
    return grid[best], trials.assign(chosen=trials.trial == best)
