"""The ids and options of a call for lists, checked and in the model's terms."""

from collections.abc import Iterable
from datetime import date
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask import checks
from bsvd_dask.data.encoded import MAX_IDS
from bsvd_dask.inference.batches import Selection
from bsvd_dask.inference.top_n import TopNQuery
from bsvd_dask.io import times
from bsvd_dask.io.cells import to_arrow
from bsvd_dask.io.chunk import to_column
from bsvd_dask.io.ids import FEW, TEXT, is_plain, join
from bsvd_dask.model.model import Model, Side


def locate(side: Side, given: Any, name: str) -> tuple[pa.Array, np.ndarray]:
    """One id or many, in their order: as Arrow holds them, and their rows or -1."""
    if len(getattr(given, "shape", ())) > 1:
        raise ValueError(f"{name} must be an id or a list of ids, not a table. Pass one column.")
    if (
        isinstance(given, str | bytes)
        or not isinstance(given, Iterable)
        or not getattr(given, "ndim", 1)
    ):
        given = [given.item() if isinstance(given, np.ndarray) else given]
    elif not isinstance(given, np.ndarray | pd.Series | pd.Index | pa.Array | pa.ChunkedArray):
        given = list(given)
    if not len(given):
        return side.ids.values[:0], np.empty(0, np.int64)
    if len(given) <= FEW and all(map(is_plain, given)):
        rows = np.array([side.ids.position(id_) for id_ in given], np.int64)
        if rows.min() >= 0:
            return side.ids.values.take(rows), rows
    values = to_arrow(given)
    if pa.types.is_nested(values.type) or pa.types.is_boolean(values.type):
        raise ValueError(f"{name} must be an id or a flat list of ids.")
    codes, ids = to_column(values, "listed", False, lambda n: f"{name}[{n}]")
    return ids.take(codes), side.ids.locate(ids)[codes]


def select_ids(side: Side, given: Any, name: str) -> Selection:
    """Each of the ids `given` once, or all for None. Known ids are spelled as the model's."""
    if given is None:
        return Selection(side.ids.values, np.arange(len(side.ids)))
    ids, rows = locate(side, given, name)
    if len(rows) == 1 and rows[0] >= 0:
        return Selection(side.ids.values[rows[0] : rows[0] + 1], rows)
    strangers = np.flatnonzero(rows < 0)
    keys = rows.copy()
    keys[strangers] = -1 - ids.take(strangers).dictionary_encode().indices.to_numpy()
    first = np.sort(np.unique(keys, return_index=True)[1])
    rows, known = rows[first], rows[first] >= 0
    parts = side.ids.values.take(rows[known]), ids.take(first[~known])
    if side.ids.values.type == TEXT:
        parts = parts[0], parts[1].cast(TEXT)
    return Selection(join(*parts).take(np.argsort(np.argsort(~known, kind="stable"))), rows)


def _allowed(
    side: Side, only: Any, excluded: Any, min_ratings: Any, noun: str
) -> np.ndarray | None:
    if only is excluded is min_ratings is None:
        return None
    allowed = np.zeros(len(side.ids) + 1, bool)  # the last is for unknown ids
    allowed[slice(None) if only is None else locate(side, only, noun)[1]] = True
    if excluded is not None:
        allowed[locate(side, excluded, f"exclude_{noun}")[1]] = False
    least = 0 if min_ratings is None else checks.whole("min_ratings", min_ratings, 0)
    return allowed[:-1] & (side.counts >= least)


def _moment(model: Model, at: Any) -> float | None:
    if at is None:
        return None
    if model.time_binning is None:
        raise ValueError('at= needs a model that varies with time. Fit with method="temporal".')
    unclear = ValueError(
        f"at={at!r} is not one clear time. Write it as 2024-12-31 18:00, or in seconds."
    )
    if not isinstance(at, Real | str | date | np.datetime64) or pd.isna(at):
        raise unclear
    try:
        column = to_arrow([pd.Timestamp(at) if isinstance(at, np.datetime64) else at])
        found = times.alone(times.to_times(column, str), "")
    except ValueError:
        raise unclear from None
    seconds = model.seconds(found)
    # As seconds, 2024 and 20241231 would be in 1970.
    if (
        found is None
        or seconds is None
        or (found.dtype.kind != "M" and 0 < seconds[0] < 1e8 < model.time_binning.start)
    ):
        raise unclear
    return float(seconds[0])


def make_query(
    model: Model,
    n: Any,
    by: Any,
    only: Any = None,
    excluded: Any = None,
    min_ratings: Any = None,
    *,
    at: Any = None,
    axis: int = 1,
) -> TopNQuery:
    """Check the options of a list of the rows of the side `axis`."""
    checks.choice("by", by, (None, "blend", "rating"))
    if by == "blend" and model.eigenvalues is None:
        raise ValueError(
            'This model has no vectors for by="blend". Fit it with ranking=True, or use "rating".'
        )
    return TopNQuery(
        checks.whole("n", n, 1, MAX_IDS),
        by or ("rating" if model.eigenvalues is None else "blend"),
        by != "rating",
        _allowed(model.sides[axis], only, excluded, min_ratings, ("users", "items")[axis]),
        _moment(model, at),
    )
