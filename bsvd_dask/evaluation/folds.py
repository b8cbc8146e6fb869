"""Cross-validation."""

import time
from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from bsvd_dask import checks
from bsvd_dask.estimator import BlockSVD
from bsvd_dask.ratings.collection import Ratings
from bsvd_dask.ratings.split import Split
from bsvd_dask.recommender import held_once, ratings_of


def shuffled_folds(ratings: Ratings, count: int, seed: int) -> Iterator[tuple[Ratings, Ratings]]:
    """Training and test parts, such that each rating is tested once, whatever the row order."""
    for number in range(count):
        yield ratings.cut(Split(1 / count, "random", None, seed, (number, count)))


def _folds(model: BlockSVD, source: Any, cv: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(cv, Integral):
        count, seed = checks.whole("cv", cv, 2), checks.seed(model.random_state)
        yield from shuffled_folds(held_once(model, source), count, seed)
        return
    if isinstance(cv, str) or not (hasattr(cv, "split") or isinstance(cv, Iterable)):
        raise ValueError(
            f"cv must be a number of folds, a splitter or a list of folds, not {cv!r}."
        )
    # Given positions count the caller's own rows. A splitter gets each pair once.
    frame = source if isinstance(source, pd.DataFrame | np.ndarray) else None
    if hasattr(cv, "split"):
        cv = cv.split(frame := ratings_of(source).to_pandas())
    for fold in cv:
        if not isinstance(fold, tuple | list) or len(fold) != 2:
            raise ValueError("Each fold in cv must be a pair: what to train on, and what to test.")
        if all(isinstance(part, np.ndarray | list | range) and np.ndim(part) == 1 for part in fold):
            frame = ratings_of(source).to_pandas() if frame is None else frame
            rows = frame.iloc if isinstance(frame, pd.DataFrame) else frame
            fold = [rows[np.asarray(part)] for part in fold]
        yield fold[0], fold[1]


def cross_validate(
    model: BlockSVD, ratings: Any, cv: Any = 5, n: int | None = None
) -> pd.DataFrame:
    """Fit a copy of `model` for each fold, and return a row for each with the keys of `evaluate`.

    Parameters
    ----------
    ratings
        Anything that `fit` takes.
    cv
        A number of shuffled folds, seeded by the model's `random_state`; a scikit-learn splitter;
        or pairs of a training and a test part, each as row positions or as ratings.
    n
        Also judge lists of this length.
    """
    lists = n is not None and checks.whole("n", n, 1)
    rows: list[dict[str, Any]] = []
    for train, test in _folds(model, ratings, cv):
        fitted = clone(model).set_params(checkpoint_dir=None)
        if not lists:  # neither changes a prediction
            fitted.set_params(ranking=False, keep_ratings=False)
        began = time.perf_counter()
        fitted.fit(train)
        seconds = time.perf_counter() - began
        history = train if fitted._fitted().users.rated is None else None
        scores = fitted.evaluate(test, n=n, history=history)
        rows.append({"fold": len(rows) + 1} | scores | {"fit_seconds": seconds})
    if not rows:
        raise ValueError("cv has no folds. Pass a number, or at least one pair of parts.")
    return pd.DataFrame(rows)
