"""Cross-validation: k-fold, rolling-origin, by a scikit-learn splitter, or over given folds."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import clone

from bsvd_dask import checks
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.data.split import Split
from bsvd_dask.engine.resources import is_small, only_threads
from bsvd_dask.errors import InputError
from bsvd_dask.estimator import BlockSVD
from bsvd_dask.recommender import load_for_reuse
from bsvd_dask.recommender.arguments import training_data
from bsvd_dask.tuning.metrics import LIST_LENGTH, Scores

_ROLLING_FOLDS = 5

Parameters: TypeAlias = dict[str, Any]  # some of those of `BlockSVD`, by name


class Fold(NamedTuple):
    """The two parts of one fold."""

    train: Ratings
    test: Ratings


def check_model(model: object) -> None:
    """Raise an error unless `model` is a `BlockSVD`."""
    if not isinstance(model, BlockSVD):
        raise InputError(
            f"model must be a BlockSVD, not a {type(model).__name__}. It comes first.", "model"
        )


@contextmanager
def for_many_fits(model: BlockSVD, source: object) -> Iterator[Ratings]:
    """Yield `source` as ratings that are ready for many fits of `model`.

    If they are few, the fits in this block run on local threads. On a cluster they would spend
    nearly all their time waiting for the scheduler, and give the same result.
    """
    ratings = load_for_reuse(model, source)
    can_read_here = not ratings.lazy or ratings.origin.small
    if model.device != "cuda" and can_read_here and is_small(len(ratings)):
        with only_threads():
            yield load_for_reuse(model, ratings)
    else:
        yield ratings


def shuffled_folds(ratings: Ratings, n_folds: int, seed: int) -> Iterator[Fold]:
    """Yield random folds that test each rating once. They do not depend on the row order."""
    for number in range(n_folds):
        split = Split(1 / n_folds, by="random", per_user=None, seed=seed, fold=(number, n_folds))
        yield Fold(*ratings.apply_split(split))


def rolling_folds(ratings: Ratings, n_folds: int) -> Iterator[Fold]:
    """Yield folds that each train on all before a time, and test on what comes next.

    This is forward chaining, or an expanding window. The tests share the later half of the rows.
    """
    n_parts = 2 * n_folds
    len(ratings)  # reads them, which shows whether their times are positions
    for parts_so_far in range(n_folds + 1, n_parts + 1):
        if ratings.positions:  # Cutting a short history twice would round twice.
            rest = Split(1 - (parts_so_far - 1) / n_parts, by="time", per_user=None, seed=0)
            next_part = replace(rest, fold=(parts_so_far - 1, n_parts))
            yield Fold(ratings.apply_split(rest)[0], ratings.apply_split(next_part)[1])
            continue
        so_far = ratings
        if parts_so_far < n_parts:
            so_far, _ = ratings.split(1 - parts_so_far / n_parts, by="time")
        yield Fold(*so_far.split(1 / parts_so_far, by="time"))


def receding_folds(ratings: Ratings, share: float) -> Iterator[Fold]:
    """Yield folds without end. Each tests the latest `share` of the last one's training part."""
    for seed in count():
        ratings, test = ratings.split(share, by="time", random_state=seed)
        yield Fold(ratings, test)


def _fit_and_evaluate(
    model: BlockSVD, train: object, test: object, n: int | None, **options: Any
) -> tuple[BlockSVD, Scores]:
    """Fit a copy of `model` on `train`, and return it with its scores on `test`.

    `n` and the `options` are for `evaluate`. The scores include `fit_seconds`.
    """
    fitted = clone(model).set_params(checkpoint_dir=None)
    train = training_data(fitted.method, train)
    if n is None and not train.events:  # Only top-N lists need these.
        fitted.set_params(ranking=False, keep_ratings=False)
    began = time.perf_counter()
    fitted.fit(train)
    seconds = time.perf_counter() - began
    history = None if fitted.keeps_ratings_ else train
    return fitted, fitted.evaluate(test, n=n, history=history, **options) | {"fit_seconds": seconds}


def score_parameters(
    model: BlockSVD, parameters: Parameters, fold: Fold, metric: str
) -> tuple[BlockSVD, float]:
    """Fit a silent copy of `model` with `parameters` on a fold, and return it with its score.

    Greater is better, so the score is the NDCG for the `metric` "ndcg", and the negative RMSE for
    "rmse".
    """
    candidate = clone(model).set_params(verbose=False, **parameters)
    fitted, scores = _fit_and_evaluate(candidate, *fold, LIST_LENGTH if metric == "ndcg" else None)
    value = scores[metric] or 0.0
    return fitted, -value if metric == "rmse" else value


def _is_row_index(part: object) -> bool:
    """Return whether one part of a fold is row positions or a mask, rather than ratings."""
    if not isinstance(part, np.ndarray | list | range | pd.Index | pd.Series):
        return False
    return np.ndim(part) == 1 and np.asarray(part).dtype.kind in "iub"


def _take_rows(table: pd.DataFrame | np.ndarray, index: object) -> pd.DataFrame | np.ndarray:
    by_position = table.iloc if isinstance(table, pd.DataFrame) else table
    try:
        return by_position[np.asarray(index)]
    except IndexError as error:
        raise InputError(f"A fold in cv names rows that the ratings lack: {error}.", "cv") from None


def _rows_of_ratings(ratings: Ratings, table: pd.DataFrame, index: object) -> Ratings:
    return ratings.read_like(_take_rows(table, index))


def _row_taker(model: BlockSVD, source: object) -> Callable[[object], object]:
    """Return a function from a fold's positions to those rows of `source`."""
    if isinstance(source, pd.DataFrame | np.ndarray):
        return partial(_take_rows, source)
    if hasattr(source, "__arrow_c_stream__"):
        return partial(_take_rows, pa.table(source).to_pandas())
    ratings = load_for_reuse(model, source)
    return partial(_rows_of_ratings, ratings, ratings.to_pandas())


def _train_test_pairs(
    model: BlockSVD, source: object, cv: object, by: str | None
) -> Iterator[Iterable[object]]:
    """Yield the training part and the test part of each fold in `cv`, as `fit` takes them."""
    if isinstance(cv, str) and cv == "time" and by != "random":
        cv, by = _ROLLING_FOLDS, by or "time"
    if isinstance(cv, Integral):
        n_folds, ratings = checks.whole("cv", cv, 2), load_for_reuse(model, source)
        if ratings.split_order(by) == "time":
            yield from rolling_folds(ratings, n_folds)
        else:
            yield from shuffled_folds(ratings, n_folds, checks.seed(model.random_state))
        return
    if by is not None:
        raise InputError("by= goes only with a number of folds as cv. Leave it out.", "by")
    take: Callable[[object], object] | None = None
    if hasattr(cv, "split") and not isinstance(cv, str):
        # The splitter gets each pair only once, so that no pair is in both parts of a fold.
        ratings = load_for_reuse(model, source)
        take = partial(_rows_of_ratings, ratings, table := ratings.to_pandas())
        classes, _ = pd.factorize(table.get("rating", table.user))  # for a stratified splitter
        folds = cv.split(table, classes)
    elif isinstance(cv, Iterable) and not isinstance(cv, str):
        folds = cv
    else:
        raise InputError(
            f"cv must be a number of folds, 'time', a splitter or a list of folds, not {cv!r}.",
            "cv",
        )
    for fold in folds:
        if not isinstance(fold, tuple | list) or len(fold) != 2:
            raise InputError(
                "Each fold in cv must be a pair: what to train on, and what to test.", "cv"
            )
        if all(map(_is_row_index, fold)):
            take = take or _row_taker(model, source)
            yield [take(index) for index in fold]
        else:
            yield fold


def cross_validate(
    model: BlockSVD,
    ratings: object,
    cv: object = 5,
    n: int | None = None,
    *,
    by: str | None = None,
    liked: float | str | Iterable[str] | None = None,
    exclude_seen: bool = True,
) -> pd.DataFrame:
    """Fit a copy of `model` on each fold's training part, and evaluate it on the test part.

    Parameters
    ----------
    ratings
        Anything that `fit` takes.
    cv
        A number of folds; "time" for five folds by time; a scikit-learn splitter;
        or pairs of a training and a test part, each as row positions or as ratings.
        If `ratings` is a DataFrame, an array or an Arrow table, positions refer to its rows.
        For any other source they refer to the rows of `Ratings.to_pandas`.
    n
        Also compute the ranking metrics of top-N lists of this length. Events always get them.
    by
        How to make a number of folds. "random" shuffles, seeded by the model's `random_state`.
        With "time", the folds test the later half of the rows piece by piece, and each trains on
        all before its piece. The default is that of `Ratings.split`: "time" for events that have
        times or positions.
    liked, exclude_seen
        As for `evaluate`.

    Returns
    -------
    A row for each fold, with the columns `fold`, the keys of `evaluate`, and `fit_seconds`.
    """
    check_model(model)
    if n is not None:
        checks.whole("n", n, 1)

    def score(train: object, test: object) -> Scores:
        return _fit_and_evaluate(model, train, test, n, liked=liked, exclude_seen=exclude_seen)[1]

    # Given folds may refer to the rows of a table, which must then stay as it is.
    are_given = isinstance(cv, Iterable) and not hasattr(cv, "split")
    with nullcontext(ratings) if are_given else for_many_fits(model, ratings) as source:
        folds = enumerate(_train_test_pairs(model, source, cv, by), 1)
        rows = [{"fold": number, **score(*fold)} for number, fold in folds]
    if not rows:
        raise InputError("cv has no folds. Pass a number, or at least one pair of parts.", "cv")
    return pd.DataFrame(rows)
