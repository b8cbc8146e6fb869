"""Ratings or events that come with a request, and that the model does not keep.

Such a *visit* is all that is known of a visitor, who is folded in for one call. For a known user it
is a session, which continues their history.
"""

from collections.abc import Mapping, Set
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask.data.csr import CSR
from bsvd_dask.errors import InputError
from bsvd_dask.factors.part import with_stored_prior
from bsvd_dask.features.part import side_features, with_side_features
from bsvd_dask.io.cells import to_arrow, to_ratings
from bsvd_dask.io.ids import Ids
from bsvd_dask.item_item.part import present_of
from bsvd_dask.model.model import Model
from bsvd_dask.model.reindex import renumber
from bsvd_dask.serving.batches import UserBatch
from bsvd_dask.serving.lookup import locate

_VISITOR = Ids(pa.array([0]), True)


def _one_row(items: np.ndarray, *arrays: np.ndarray) -> CSR:
    """Return a matrix of one row. Entries of the same item keep their order."""
    order = np.argsort(items, kind="stable")
    arrays = items.astype(np.uint32), *arrays
    return CSR.of(np.array([0, len(order)]), *(each[order] for each in arrays))


def read_visit(model: Model, given: object, name: str = "ratings") -> CSR:
    """Convert {item: rating} to a matrix of one row. Unknown items and NaNs are left out.

    For a model of events, the values are counts of the heaviest type, and plain items have one full
    event for each mention. If those come in order, the matrix has their positions as its times.
    """
    if given is None:
        return CSR.empty(1)
    if isinstance(given, Mapping | pd.Series):
        items, cells = zip(*given.items(), strict=True) if len(given) else ((), ())
        rows = locate(model.items.ids, items, name).rows
        values = to_ratings(to_arrow(list(cells)), None, lambda n: f"The item {items[n]!r}")
        usable = (rows >= 0) & (~np.isnan(values) if model.events is None else np.abs(values) > 0)
        visit = _one_row(rows[usable], values[usable].astype(np.float32))
        # Two keys, such as 5 and "5", may name one item.
        return visit.distinct() if model.events is None else visit.sum_duplicates()
    if model.events is None:
        raise InputError(
            "This is a model of ratings, so give the items with theirs as {item: rating}, not as a "
            f"{type(given).__name__}."
        )
    rows = locate(model.items.ids, given, name).rows
    positions = np.flatnonzero(rows >= 0)
    values = np.full(len(positions), model.events.types.unit or 1, np.float32)
    times = [positions.astype(np.float64)] if len(rows) and not isinstance(given, Set) else []
    return _one_row(rows[positions], values, *times).sum_duplicates()


def continued(model: Model, history: CSR, visit: CSR) -> CSR:
    """Return one user's `history` with a `visit` that is later than it, and than the model."""
    if model.events is None or not len(visit.indices):
        return history.merged(visit)
    if not len(history.indices):
        history = CSR(*history.triple, None if visit.times is None else np.empty(0))
    types, columns = model.events.types, [(history.indices, visit.indices)]
    columns.append((history.data, visit.data))
    if history.times is not None:
        latest = history.times.max(initial=present_of(model) or 0, where=history.times < np.inf)
        step = max(1.0, 4 * np.spacing(latest))  # since positions may be huge numbers
        positions = np.zeros(len(visit.indices)) if visit.times is None else visit.times
        # Events that were given without times are at infinity. They go just before the visit.
        columns.append((np.minimum(history.times, latest + step), latest + step * (positions + 2)))
    if history.types is not None:
        columns.append((history.types, np.full(len(visit.indices), types.bits(types.heaviest[:1]))))
    return types.totals(_one_row(*map(np.concatenate, columns)))


def _with_visitor(model: Model, ratings: CSR, features: CSR | None) -> Model:
    """Return a model with the same items, whose only user is a folded-in visitor."""
    alone = renumber(with_stored_prior(model), 0, _VISITOR, np.array([-1]))
    if features is not None and (fitted := side_features(alone, 0)) is not None:
        alone = with_side_features(alone, 0, replace(fitted, matrix=features), np.array([0]), model)
    for part in alone.parts:
        alone = part.fold_in_visitor(alone, ratings)
    return alone


def as_visitor(model: Model, visit: CSR, features: CSR | None = None) -> tuple[Model, UserBatch]:
    """Fold in a visitor, whose `features` are a matrix of one row. Return a model and their batch.

    The visitor is row 0 of that model. A visitor with no rating of a known item and no `features`
    is an unknown user instead, at row -1 of the unchanged model.
    """
    history, row = continued(model, CSR.empty(1), visit), -1
    if len(history.indices) or features is not None:
        model, row = _with_visitor(model, history, features), 0
    return model, UserBatch(0, np.array([row]), history, CSR.empty(1))
