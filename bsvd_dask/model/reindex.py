"""Adding and removing users and items, which renumbers the rows of a model."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bsvd_dask.data.csr import CSR
from bsvd_dask.io.ids import TEXT, Ids, is_whole, join
from bsvd_dask.model.model import Model
from bsvd_dask.model.rows import inverse_rows, renumber_columns


def renumber(model: Model, axis: int, ids: Ids, old_rows: np.ndarray) -> Model:
    """Give one side these `ids`. Its row r is the one that was `old_rows[r]`, or new if that is -1.

    Every array of the side is a new one.
    """
    n_old = model.shape[axis]
    model = model.with_side(axis, model.sides[axis].with_fitted_counts().take(old_rows, ids))
    model = replace(model, parts=tuple(part.renumbered(axis, old_rows) for part in model.parts))
    if axis == 0:
        return model
    new_rows = inverse_rows(old_rows, n_old)
    moved: dict[str, Any] = {
        name: renumber_columns(each, new_rows)
        for name, each in model.users.arrays.items()
        if isinstance(each, CSR)
    }
    return model.with_side(0, replace(model.users, **moved))


def _search_sorted(known: pa.Array, new: pa.Array) -> np.ndarray:
    """`np.searchsorted` for Arrow arrays, which may hold text: a binary search for all of `new`."""
    low, high = np.zeros(len(new), np.int64), np.full(len(new), len(known))
    while (searching := low < high).any():
        middle = np.minimum((low + high) // 2, len(known) - 1)
        below = pc.less(known.take(middle), new).to_numpy(zero_copy_only=False)
        low = np.where(searching & below, middle + 1, low)
        high = np.where(searching & ~below, middle, high)
    return low


def _keeps_order(ids: Ids, new: pa.Array) -> bool:
    """Whether `ids` and `new` both sort in Arrow's native order, so that they can be merged.

    That fails if integer ids would become text, or if the text ids may all be whole numbers.
    """
    if ids.values.type != TEXT:
        return bool(new.type != TEXT)
    return not (is_whole(ids.values[0].as_py()) and is_whole(ids.values[-1].as_py()))


def add_ids(model: Model, axis: int, new: pa.Array) -> Model:
    """Return the model with a row of zeros for each of `new`: distinct ids that the side lacks."""
    old = model.sides[axis].ids
    if not _keeps_order(old, new):
        ids = Ids.sort(join(old.values, new), maybe_numbers=old.numeric)
        return renumber(model, axis, ids, inverse_rows(ids.locate(old.values), len(ids)))
    # A merge is far quicker than sorting all the ids again.
    new = new.cast(old.values.type).sort()
    is_new = np.zeros(len(old) + len(new), bool)
    is_new[_search_sorted(old.values, new) + np.arange(len(new))] = True
    order = np.empty(len(is_new), np.int64)
    order[~is_new], order[is_new] = np.arange(len(old)), len(old) + np.arange(len(new))
    ids = Ids(join(old.values, new).take(order), old.numeric)
    return renumber(model, axis, ids, np.where(is_new, -1, order))


def subset_ids(ids: Ids, keep: np.ndarray) -> tuple[Ids, np.ndarray]:
    """Return the ids that the mask `keep` marks, and each old id's position among them, or -1."""
    subset, positions = ids.subset(np.flatnonzero(keep)), np.full(len(ids), -1)
    positions[keep] = subset.locate(ids.values.filter(keep))
    return subset, positions


def keep_rows(model: Model, axis: int, keep: np.ndarray) -> Model:
    """Return the model with only those rows of one side that the mask `keep` marks."""
    if keep.all():
        return model
    ids, new_rows = subset_ids(model.sides[axis].ids, keep)
    return renumber(model, axis, ids, inverse_rows(new_rows, len(ids)))
