"""Rating prediction for (user, item) pairs from any source. `Factors.predict` has the equation.

A model of events gives its list scores instead.

This module looks up the ids and chooses a route. A few pairs in memory are predicted at once, a
Dask DataFrame lazily, and any other source chunk by chunk.

`unknown` says what a pair gets if the model has not seen one of its ids: "baseline" gives the mean
plus the known side's bias, "nan" gives NaN, and "raise" gives an error.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask import checks
from bsvd_dask.data.csr import CSR
from bsvd_dask.data.encoding import read_chunks
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError
from bsvd_dask.factors.part import Factors, time_binning
from bsvd_dask.io import times
from bsvd_dask.io.chunk import Chunk, Reader, Source
from bsvd_dask.io.ids import FEW, Column, Ids, join
from bsvd_dask.io.options import Options
from bsvd_dask.io.read.dask_frames import dask_columns
from bsvd_dask.io.read.frames import few_pairs
from bsvd_dask.io.read.sources import is_dask_frame, open_source
from bsvd_dask.kernels.memory import indptr_from_counts
from bsvd_dask.model.model import Model
from bsvd_dask.serving.top_n import TopNQuery, score_pairs

if TYPE_CHECKING:
    import dask.dataframe as dd

_PARTS_PER_THREAD = 2
_PAIRS_AT_A_TIME = 2**16  # bounds the users whose profiles are in memory


def pair_options(model: Model, **reading: Any) -> Options:
    """Return the options to read pairs with: no ratings, and times only if `model` uses them."""
    return Options(
        **reading, pairs=True, timed=time_binning(model) is not None, remembered=model.reading
    )


class Predicted(NamedTuple):
    """The pairs of one chunk, and their predictions."""

    users: Column
    items: Column
    scores: np.ndarray  # float64: the predicted rating of each pair
    unknown: int  # the number of pairs with an id that the model has not seen


def _model_rows(ids: Ids, column: Column, role: str, unknown: str) -> np.ndarray:
    """Return the row in `ids` of each cell of `column`, or -1. `role` is "user" or "item"."""
    rows = ids.locate(column.ids)[column.codes]
    if unknown == "raise" and (rows < 0).any():
        first = column.ids[int(column.codes[np.argmax(rows < 0)])].as_py()
        raise InputError(
            f"The model has not seen the {role} {first!r}. Remove such pairs, or pass "
            'unknown="baseline" or unknown="nan".',
            "unknown",
        )
    return rows


def _list_scores(model: Model, users: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Return the list score of each pair of rows. An unknown item counts as the least popular."""
    rated = model.users.rated
    if rated is None:
        raise InputError(
            "This model does not keep its events, on which its scores rest. Fit it with "
            "keep_ratings=True, or call recommend with history=.",
            "keep_ratings",
            "history",
        )
    order = np.argsort(users, kind="stable")
    scores = np.empty(len(users))
    for start in range(0, len(order), _PAIRS_AT_A_TIME):
        at = order[start : start + _PAIRS_AT_A_TIME]
        rows, counts = np.unique(users[at], return_counts=True)
        columns = np.where(items[at] >= 0, items[at], model.shape[1]).astype(np.uint32)
        pairs = CSR(indptr_from_counts(counts), columns, np.empty(len(at), np.float32))
        scores[at] = score_pairs(model, rows, rated.take(rows), pairs, TopNQuery(1))
    return scores


def _predict_rows(
    model: Model, users: np.ndarray, items: np.ndarray, seconds: np.ndarray | None = None
) -> np.ndarray:
    if (factors := model.get(Factors)) is not None:
        return factors.predict(users, items, seconds)
    return _list_scores(model, users, items)


def _for_workers(model: Model) -> Model:
    """Return the part of the model that predictions need."""
    return model.without_ratings if Factors in model else model


def _predict_chunk(chunk: Chunk, model: Model, unknown: str) -> Predicted:
    user_ids, item_ids = chunk.column(0), chunk.column(1)
    users = _model_rows(model.users.ids, user_ids, "user", unknown)
    items = _model_rows(model.items.ids, item_ids, "item", unknown)
    seconds = model.seconds(times.alone(chunk.times, "The table of pairs"))
    scores = _predict_rows(model, users, items, seconds)
    has_unknown_id = (users < 0) | (items < 0)
    if unknown == "nan":
        scores[has_unknown_id] = np.nan
    return Predicted(user_ids, item_ids, scores, int(np.count_nonzero(has_unknown_id)))


def _predict_chunks(chunks: list[Chunk], model: Model, unknown: str) -> list[Predicted]:
    return [_predict_chunk(chunk, model, unknown) for chunk in chunks]


def _read_and_predict(read: Reader, model: Model, unknown: str) -> list[Predicted]:
    return _predict_chunks(read(), model, unknown)


def predict_source(
    source: Source, model: Model, unknown: str, runner: Runner
) -> Iterator[Predicted]:
    """Yield the predictions for each chunk of a source, in the source's order.

    Only a few parts of the source are in memory at a time.
    """
    if not source.lazy and len(source.parts) == 1:  # a few pairs should not wait for a scheduler
        yield from _read_and_predict(source.parts[0], model, unknown)
        return
    runner = runner.for_job(source)

    def attempt(parts: Source) -> list[list[Predicted]]:
        (sent_model,) = runner.send([_for_workers(model)], once=True)
        return runner.gather(
            runner.map(_predict_chunks, read_chunks(parts, runner), sent_model, unknown)
        )

    at_once = _PARTS_PER_THREAD * runner.threads()
    for first in range(0, len(source.parts), at_once):
        some_parts = replace(source, parts=source.parts[first : first + at_once])
        for part in runner.retrying(partial(attempt, some_parts)):
            yield from part
        runner.made_progress()


def _all_scores(parts: Iterable[Predicted]) -> np.ndarray:
    return np.concatenate([np.empty(0), *(part.scores for part in parts)])


def _all_ids(columns: Iterable[Column]) -> pa.Array:
    return join(*(column.ids.take(column.codes) for column in columns))


def to_table(parts: list[Predicted]) -> pa.Table:
    """Return a table with the columns user, item and prediction. A NaN becomes a null."""
    return pa.table(
        {
            "user": _all_ids(part.users for part in parts),
            "item": _all_ids(part.items for part in parts),
            "prediction": pa.array(_all_scores(parts), from_pandas=True),
        }
    )


def _predict_frame(frame: pd.DataFrame, model: Model, unknown: str) -> pd.Series:
    """Return the predictions for one partition of a Dask DataFrame, under its index."""
    readers = open_source(frame, pair_options(model)).parts
    parts = (part for read in readers for part in _read_and_predict(read, model, unknown))
    return pd.Series(_all_scores(parts), frame.index, name="prediction")


def _predict_lazily(frame: "dd.DataFrame", model: Model, unknown: str) -> "dd.Series":
    import dask

    # One task holds the model, so it reaches each worker once, and outlives any of them.
    shared_model = dask.delayed(_for_workers(model), traverse=False)
    # The index stays as it is, even if it holds ids, so that the result lines up with the frame.
    needed, _ = dask_columns(frame, pair_options(model))
    pairs = frame[[name for name in needed.columns if name in frame.columns]]
    return pairs.map_partitions(_predict_frame, shared_model, unknown, meta=("prediction", "f8"))


def _predict_few(pairs: object, model: Model, unknown: str) -> np.ndarray | None:
    """Predict a few pairs in memory without the readers, whose overhead would dominate.

    Returns None if the pairs need the general route.
    """
    columns = few_pairs(pairs, pair_options(model), FEW)
    if columns is None:
        return None
    users = np.array([model.users.ids.position(id_) for id_ in columns[0]], np.int64)
    items = np.array([model.items.ids.position(id_) for id_ in columns[1]], np.int64)
    if unknown != "baseline" and min(users.min(), items.min()) < 0:
        return None
    return _predict_rows(model, users, items)


def predict(pairs: object, model: Model, unknown: str, runner: Runner) -> "np.ndarray | dd.Series":
    """Return a float64 prediction for each pair, in order; for a Dask DataFrame, a lazy Series."""
    checks.choice("unknown", unknown, ("baseline", "nan", "raise"))
    if (scores := _predict_few(pairs, model, unknown)) is not None:
        return scores
    if is_dask_frame(pairs):
        return _predict_lazily(cast("dd.DataFrame", pairs), model, unknown)
    if isinstance(pairs, Ratings):
        pairs = pairs.to_pandas()
    source = open_source(pairs, pair_options(model))
    return _all_scores(predict_source(source, model, unknown, runner))
