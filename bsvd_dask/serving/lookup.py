"""Looking up the ids that a caller gives among the rows of a model.

Wherever a function takes `name`, it is the parameter that an error message should blame.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple, cast

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask.errors import InputError
from bsvd_dask.io.cells import to_arrow
from bsvd_dask.io.chunk import to_column
from bsvd_dask.io.ids import FEW, TEXT, Column, Ids, is_plain, join
from bsvd_dask.model.model import Side
from bsvd_dask.serving.batches import Selection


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


def locate(known: Ids, given: object, name: str) -> Located:
    """Look up one id, or several, among the model's users or items."""
    given = _as_collection(given, name)
    if not len(given):
        return Located(known.values[:0], np.empty(0, np.int64))
    if len(given) <= FEW and all(map(is_plain, given)):  # quicker than a conversion to Arrow
        rows = np.array([known.position(cast("int | str", id_)) for id_ in given], np.int64)
        if rows.min() >= 0:
            return Located(known.values.take(rows), rows)
    codes, distinct = _encoded(given, name)
    return Located(distinct.take(codes), known.locate(distinct)[codes])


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
    ids, rows = locate(side.ids, given, name)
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
