"""Cross-validation."""

import time
from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import clone

from bsvd_dask import checks
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.data.split import Split
from bsvd_dask.estimator import BlockSVD
from bsvd_dask.recommender import load_for_reuse


def check_model(model: Any) -> None:
    """Refuse what is no `BlockSVD`."""
    if not isinstance(model, BlockSVD):
        raise ValueError(f"model must be a BlockSVD, not a {type(model).__name__}. It comes first.")


def shuffled_folds(ratings: Ratings, count: int, seed: int) -> Iterator[tuple[Ratings, Ratings]]:
    """Training and test parts, such that each rating is tested once, whatever the row order."""
    for number in range(count):
        yield ratings.apply_split(Split(1 / count, "random", None, seed, (number, count)))


def _is_positions(part: Any) -> bool:
    flat = isinstance(part, np.ndarray | list | range | pd.Index | pd.Series) and np.ndim(part) == 1
    return flat and np.asarray(part).dtype.kind in "iub"


def _rows(table: Any, positions: Any) -> Any:
    try:
        return getattr(table, "iloc", table)[np.asarray(positions)]
    except IndexError as error:
        raise ValueError(f"A fold in cv names rows that the ratings lack: {error}.") from None


def _folds(model: BlockSVD, source: Any, cv: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(cv, Integral):
        count, seed = checks.whole("cv", cv, 2), checks.seed(model.random_state)
        yield from shuffled_folds(load_for_reuse(model, source), count, seed)
        return
    if isinstance(cv, str) or not (hasattr(cv, "split") or isinstance(cv, Iterable)):
        raise ValueError(
            f"cv must be a number of folds, a splitter or a list of folds, not {cv!r}."
        )
    table = source if isinstance(source, pd.DataFrame | np.ndarray) else None
    if hasattr(cv, "split"):  # it gets each pair once, so that none is on both sides
        table = load_for_reuse(model, source).to_pandas()
        cv = cv.split(table, pd.factorize(table.rating)[0])
    for fold in cv:
        if not isinstance(fold, tuple | list) or len(fold) != 2:
            raise ValueError("Each fold in cv must be a pair: what to train on, and what to test.")
        if all(map(_is_positions, fold)):
            if table is None:
                in_memory = hasattr(source, "__arrow_c_stream__")
                table = (
                    pa.table(source) if in_memory else load_for_reuse(model, source)
                ).to_pandas()
            fold = [_rows(table, part) for part in fold]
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
        Positions count the rows of a table as it is given, and otherwise those of `to_pandas`.
    n
        Also judge lists of this length.
    """
    check_model(model)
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
