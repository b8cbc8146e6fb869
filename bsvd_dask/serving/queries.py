"""Validation of the arguments of `recommend` and `similar_*`.

Ids become rows of the model, filters become a boolean mask, and a time becomes seconds. Wherever a
function takes `name`, it is the parameter that an error message should blame.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, cast

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_list_like

from bsvd_dask import checks
from bsvd_dask.data.encoded import MAX_IDS
from bsvd_dask.data.time_units import parse_time, to_seconds, unclear_time
from bsvd_dask.errors import InputError, InputWarning, warn
from bsvd_dask.factors.part import Factors, time_binning
from bsvd_dask.io.cells import to_arrow
from bsvd_dask.io.chunk import to_column
from bsvd_dask.io.ids import FEW, TEXT, Column, is_plain, join
from bsvd_dask.model.model import Model, Side
from bsvd_dask.serving.batches import Selection
from bsvd_dask.serving.top_n import TopNQuery

_EARLY_1973 = 1e8  # in seconds since 1970


class Located(NamedTuple):
    """Ids in the order in which they were given, with any duplicates."""

    ids: pa.Array
    rows: np.ndarray  # each id's row in the model, or -1


def _as_collection(given: object, name: str) -> Collection[object]:
    """Return one id as a list of one, an array or a Series as it is, and any iterable as a list."""
    if len(getattr(given, "shape", ())) > 1:
        raise InputError(
            f"{name} must be an id or a list of ids, not a table. Pass one column.", name
        )
    if isinstance(given, np.ndarray):
        return given if given.ndim else [given.item()]
    if isinstance(given, pd.Series | pd.Index | pa.Array | pa.ChunkedArray):
        return given
    is_scalar = isinstance(given, str | bytes) or getattr(given, "ndim", 1) == 0
    return list(given) if isinstance(given, Iterable) and not is_scalar else [given]


def _encoded(given: Collection[object], name: str) -> Column:
    values = to_arrow(given)
    if pa.types.is_nested(values.type) or pa.types.is_boolean(values.type):
        raise InputError(f"{name} must be an id or a flat list of ids.", name)
    return to_column(values, "listed", False, lambda n: f"{name}[{n}]")


def locate(side: Side, given: object, name: str) -> Located:
    """Look up one id, or several, among the model's users or items."""
    given = _as_collection(given, name)
    if not len(given):
        return Located(side.ids.values[:0], np.empty(0, np.int64))
    if len(given) <= FEW and all(map(is_plain, given)):  # quicker than a conversion to Arrow
        rows = np.array([side.ids.position(cast("int | str", id_)) for id_ in given], np.int64)
        if rows.min() >= 0:
            return Located(side.ids.values.take(rows), rows)
    codes, distinct = _encoded(given, name)
    return Located(distinct.take(codes), side.ids.locate(distinct)[codes])


def count_unknown(side: Side, given: object, name: str) -> int:
    """Return how many distinct ids in `given` are not among the model's users or items."""
    if given is None or not len(ids := _as_collection(given, name)):
        return 0
    return int(np.count_nonzero(side.ids.locate(_encoded(ids, name).ids) < 0))


def select_ids(side: Side, given: object, name: str) -> Selection:
    """Return the distinct ids in `given`, in order of first appearance. None selects all.

    An id that the model knows is returned in the model's type, so "5" may become 5.
    """
    if given is None:
        return Selection(side.ids.values, np.arange(len(side.ids)))
    ids, rows = locate(side, given, name)
    if len(rows) == 1 and rows[0] >= 0:
        return Selection(side.ids.values[rows[0] : rows[0] + 1], rows)

    # Equal ids get equal keys: a known id its row, and an unknown id a negative number.
    unknown = np.flatnonzero(rows < 0)
    keys = rows.copy()
    keys[unknown] = -1 - ids.take(unknown).dictionary_encode().indices.to_numpy()
    first_appearances = np.flatnonzero(~pd.Index(keys).duplicated())
    rows = rows[first_appearances]
    known = rows >= 0

    known_ids = side.ids.values.take(rows[known])
    unknown_ids = ids.take(first_appearances[~known])
    if side.ids.values.type == TEXT:
        unknown_ids = unknown_ids.cast(TEXT)
    known_first = np.argsort(~known, kind="stable")
    return Selection(join(known_ids, unknown_ids).take(np.argsort(known_first)), rows)


def _filter_rows(side: Side, given: object, name: str) -> np.ndarray:
    """Return the rows that a filter names, with -1 for each unknown id, and warn of those."""
    # A visitor's {item: rating} may serve as the ids to exclude.
    if isinstance(given, Mapping) and (name == "items" or any(map(is_list_like, given.values()))):
        raise InputError(
            f"{name} must be one list of ids for everybody, not a mapping. To rank each user's own "
            "candidates, pass them to rerank as pairs of user and item.",
            name,
        )
    ids, rows = locate(side, given, name)
    if len(unknown := np.flatnonzero(rows < 0)):
        missing = ids.take(unknown).unique()
        message = (
            f"The model has not seen {len(missing):,} of the ids in {name}, such as "
            f"{missing[0].as_py()!r}. Each value counts as one id, and unknown ones are skipped."
        )
        warn(InputWarning(message, name))
    return rows


def _allowed_mask(
    side: Side, only: object, excluded: object, min_ratings: object, name: str
) -> np.ndarray | None:
    """Return a mask of the rows that pass all three filters, or None if no filter is set."""
    if only is None and excluded is None and min_ratings is None:
        return None
    allowed = np.full(len(side.ids) + 1, only is None)  # the extra element takes row -1
    if only is not None:
        allowed[_filter_rows(side, only, name)] = True
    if excluded is not None:
        allowed[_filter_rows(side, excluded, f"exclude_{name}")] = False
    min_count = 0 if min_ratings is None else checks.whole("min_ratings", min_ratings, 0)
    return allowed[:-1] & (side.counts >= min_count)


def _time_in_seconds(model: Model, at: object) -> float | None:
    """Convert the option `at`, which is a date, its text or a number, to seconds."""
    if at is None:
        return None
    if (binning := time_binning(model)) is None:
        raise InputError(
            'at= needs a model that varies with time. Fit with method="temporal".', "at", "method"
        )
    parsed = parse_time(at)
    seconds = to_seconds(parsed, binning.unit)
    # A number such as 2024 or 20241231 is meant as a date, but as seconds it would be in 1970.
    is_number = parsed.dtype.kind != "M"
    if is_number and 0 < seconds[0] < _EARLY_1973 < binning.start:
        raise unclear_time(at)
    return float(seconds[0])


def make_query(
    model: Model,
    n: object,
    by: str | None,
    only: object = None,
    excluded: object = None,
    min_ratings: object = None,
    *,
    at: object = None,
    axis: int = 1,
) -> TopNQuery:
    """Check the options for top-N lists of items (axis 1) or of users (axis 0).

    `only` and `excluded` are ids to which the lists are limited, and ids to leave out.
    `Recommender.recommend` describes the other options.
    """
    checks.choice("by", by, (None, "blend", "rating"))
    if by == "blend" and not model.can_blend:
        raise InputError(
            'by="blend" needs the list model. Fit with ranking=True, or use by="rating".',
            "by",
            "ranking",
        )
    if by == "rating" and Factors not in model:
        raise InputError("A model of events predicts no ratings. Leave by= out.", "by")
    name = "items" if axis else "users"
    return TopNQuery(
        n=checks.whole("n", n, 1, MAX_IDS),
        by=by or ("blend" if model.can_blend else "rating"),
        popular_if_unknown=by != "rating",
        allowed=_allowed_mask(model.sides[axis], only, excluded, min_ratings, name),
        seconds=_time_in_seconds(model, at),
    )


def require_blend(query: TopNQuery, purpose: str, *options: str) -> None:
    """Refuse a query that ranks by predicted ratings alone. `purpose` is the message's subject."""
    if query.by != "blend":
        raise InputError(
            f"{purpose} needs the list model, but these lists go by predicted ratings alone. "
            'Leave by="rating" out, and fit with ranking=True.',
            *options,
            "by",
            "ranking",
        )


def with_list_options(
    model: Model,
    query: TopNQuery,
    popularity: object,
    diversity: object = 0,
    *,
    reasons: bool = False,
    exclude_seen: bool = True,
) -> TopNQuery:
    """Check these options of `Recommender.recommend`, and add them to `query`."""
    query = query._replace(
        exclude_seen=exclude_seen,
        popularity=0.0 if popularity is None else checks.between("popularity", popularity, -1, 1),
        diversity=checks.between("diversity", diversity, 0, 1),
        reasons=reasons,
    )
    checks.choice("reasons", reasons, (True, False))
    if query.popularity:
        require_blend(query, "popularity=", "popularity")
    if query.reasons:
        require_blend(query, "reasons=True", "reasons")
    if query.diversity and query.by == "rating" and not model[Factors].n_factors:
        raise InputError(
            "diversity= compares the items' factors, and this model has none. Fit one with "
            "n_factors above 0.",
            "diversity",
            "n_factors",
        )
    return query
