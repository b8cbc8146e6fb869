"""Adding and removing users and items, which renumbers the rows of a model."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bsvd_dask.data.csr import CSR
from bsvd_dask.io.ids import TEXT, Ids, is_whole, join
from bsvd_dask.model.model import Model


def _reindex(model: Model, axis: int, ids: Ids, new_rows: np.ndarray) -> Model:
    """Give one side these `ids`. Its old row r moves to `new_rows[r]`, or goes if that is -1.

    Other rows are zeros. Every array of the side is a new one.
    """
    side, stays = model.sides[axis].with_fitted_counts(), new_rows >= 0
    old_rows = np.full(len(ids), -1)
    old_rows[new_rows[stays]] = np.flatnonzero(stays)
    model = model.with_side(axis, side.take(old_rows, ids))
    if axis == 0:
        return model

    def renumbered(pairs: CSR | None) -> CSR | None:
        if pairs is not None and not stays.all():
            pairs = pairs.where(stays[pairs.indices])
        return None if pairs is None else pairs.remap_columns(new_rows.clip(0))

    users = model.users
    users = replace(users, rated=renumbered(users.rated), withheld=renumbered(users.withheld))
    lists = model.lists and model.lists.renumbered(new_rows, len(ids))
    return replace(model, users=users, lists=lists)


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
        return _reindex(model, axis, ids, ids.locate(old.values))
    # A merge is far quicker than sorting all the ids again.
    new = new.cast(old.values.type).sort()
    is_new = np.zeros(len(old) + len(new), bool)
    is_new[_search_sorted(old.values, new) + np.arange(len(new))] = True
    new_rows = np.flatnonzero(~is_new)
    order = np.empty(len(is_new), np.int64)
    order[new_rows], order[is_new] = np.arange(len(old)), len(old) + np.arange(len(new))
    return _reindex(model, axis, Ids(join(old.values, new).take(order), old.numeric), new_rows)


def subset_ids(ids: Ids, keep: np.ndarray) -> tuple[Ids, np.ndarray]:
    """Return the ids that the mask `keep` marks, and each old id's position among them, or -1."""
    subset, positions = ids.subset(np.flatnonzero(keep)), np.full(len(ids), -1)
    positions[keep] = subset.locate(ids.values.filter(keep))
    return subset, positions


def keep_rows(model: Model, axis: int, keep: np.ndarray) -> Model:
    """Return the model with only those rows of one side that the mask `keep` marks."""
    if keep.all():
        return model
    model = _reindex(model, axis, *subset_ids(model.sides[axis].ids, keep))
    side = model.sides[axis]
    return model.with_side(
        axis, replace(side, features=side.features and side.features.without_unused())
    )
