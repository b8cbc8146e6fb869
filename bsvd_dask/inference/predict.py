"""Predictions for pairs of ids."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask import checks
from bsvd_dask.data.encoded import read_chunks
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.runner import Runner
from bsvd_dask.io import times
from bsvd_dask.io.chunk import Chunk, Reader, Source
from bsvd_dask.io.dask_frames import dask_columns
from bsvd_dask.io.frames import few_pairs
from bsvd_dask.io.ids import FEW, Column, Ids, join
from bsvd_dask.io.options import Options
from bsvd_dask.io.sources import is_dask_frame, open_source
from bsvd_dask.model.model import Model


def pair_options(model: Model, **reading: Any) -> Options:
    """How to read pairs for `model`."""
    return Options(
        **reading, pairs=True, timed=model.time_binning is not None, remembered=model.reading
    )


class Predicted(NamedTuple):
    """Consecutive pairs and their predictions."""

    users: Column
    items: Column
    scores: np.ndarray
    unknown: int  # pairs with an id that the model has not seen


def _rows(ids: Ids, column: Column, role: str, unknown: str) -> np.ndarray:
    rows = ids.locate(column.ids)[column.codes]
    if unknown == "raise" and (rows < 0).any():
        first = column.ids[int(column.codes[np.argmax(rows < 0)])].as_py()
        raise ValueError(
            f"The model has not seen the {role} {first!r}. Remove such pairs, or pass "
            'unknown="baseline" or unknown="nan".'
        )
    return rows


def _predict(chunk: Chunk, model: Model, unknown: str) -> Predicted:
    users, items = chunk.users, chunk.items
    rows = _rows(model.users.ids, users, "user", unknown)
    columns = _rows(model.items.ids, items, "item", unknown)
    seconds = model.seconds(times.alone(chunk.times, "The table of pairs"))
    scores, strangers = model.predict(rows, columns, seconds), (rows < 0) | (columns < 0)
    if unknown == "nan":
        scores[strangers] = np.nan
    return Predicted(users, items, scores, int(np.count_nonzero(strangers)))


def _predict_chunks(chunks: list[Chunk], model: Model, unknown: str) -> list[Predicted]:
    return [_predict(chunk, model, unknown) for chunk in chunks]


def _predict_part(read: Reader, model: Model, unknown: str) -> list[Predicted]:
    return _predict_chunks(read(), model, unknown)


def predict_source(
    source: Source, model: Model, unknown: str, runner: Runner
) -> Iterator[Predicted]:
    """Predict every row of a source, in order."""
    if not source.lazy and len(source.parts) == 1:  # a few pairs should not wait for a scheduler
        yield from _predict_part(source.parts[0], model, unknown)
        return
    runner = runner.for_job(source)

    def attempt() -> list[list[Predicted]]:
        (sent,) = runner.send([model.without_ratings], once=True)
        return runner.gather(
            runner.map(_predict_chunks, read_chunks(source, runner), sent, unknown)
        )

    for part in runner.retrying(attempt):
        yield from part


def _scores(parts: Iterable[Predicted]) -> np.ndarray:
    return np.concatenate([np.empty(0), *(part.scores for part in parts)])


def to_table(parts: list[Predicted]) -> pa.Table:
    """The columns user, item and prediction."""
    sides = [part.users for part in parts], [part.items for part in parts]
    users, items = (join(*(ids.take(codes) for codes, ids in side)) for side in sides)
    scores = pa.array(_scores(parts), from_pandas=True)
    return pa.table({"user": users, "item": items, "prediction": scores})


def _predict_frame(frame: pd.DataFrame, model: Model, unknown: str) -> pd.Series:
    readers = open_source(frame, pair_options(model)).parts
    scores = _scores(part for read in readers for part in _predict_part(read, model, unknown))
    return pd.Series(scores, frame.index, name="prediction")


def _predict_lazily(frame: Any, model: Model, unknown: str) -> Any:
    import dask

    # One task holds the model, so it reaches each worker once, and outlives any of them.
    shared = dask.delayed(model.without_ratings, traverse=False)
    # The index stays as it is, even if it holds ids, so that the result lines up with the frame.
    pairs = frame[
        [
            name
            for name in dask_columns(frame, pair_options(model))[0].columns
            if name in frame.columns
        ]
    ]
    return pairs.map_partitions(_predict_frame, shared, unknown, meta=("prediction", "f8"))


def _predict_few(pairs: Any, model: Model, unknown: str) -> np.ndarray | None:
    """The predictions, if the pairs are so few and plain that reading them would be the work."""
    if (columns := few_pairs(pairs, pair_options(model), FEW)) is None:
        return None
    users, items = (
        np.array([side.ids.position(id_) for id_ in ids], np.int64)
        for side, ids in zip(model.sides, columns, strict=True)
    )
    plain = unknown == "baseline" or min(users.min(), items.min()) >= 0
    return model.predict(users, items) if plain else None


def predict(pairs: Any, model: Model, unknown: str, runner: Runner) -> Any:
    """A float array in the order of `pairs`; for a Dask DataFrame, a lazy Series."""
    checks.choice("unknown", unknown, ("baseline", "nan", "raise"))
    if (scores := _predict_few(pairs, model, unknown)) is not None:
        return scores
    if is_dask_frame(pairs):
        return _predict_lazily(pairs, model, unknown)
    if isinstance(pairs, Ratings):
        pairs = pairs.to_pandas()
    return _scores(predict_source(open_source(pairs, pair_options(model)), model, unknown, runner))
