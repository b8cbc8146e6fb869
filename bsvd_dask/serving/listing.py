"""Top-N lists as a table in long format, with one row for each entry of each list.

A list's *owner* is the user whom it is for, or the user or item whose neighbours it holds.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask.factors.part import Factors
from bsvd_dask.io.ids import is_whole
from bsvd_dask.kernels.cpu.topk import TopK
from bsvd_dask.model.model import Model, Side
from bsvd_dask.model.rows import take_or_zero
from bsvd_dask.serving.batches import Selection, UserBatch
from bsvd_dask.serving.choice import choose_items
from bsvd_dask.serving.explain import main_reasons
from bsvd_dask.serving.top_n import TopNQuery


class ListColumns(NamedTuple):
    """Columns of equal length, sorted by owner and then by rank."""

    owner: np.ndarray  # the owner's position in a `Selection`
    listed: np.ndarray  # the model's row of the recommended item, or of the neighbour
    rank: np.ndarray  # from 1
    score: np.ndarray
    predicted_rating: np.ndarray | None = None  # for recommendations only
    known: np.ndarray | None = None  # likewise: whether the model has seen the user and the item
    because: np.ndarray | None = None  # on request: the row of the main reason, or -1
    repeat: np.ndarray | None = None  # with it, where lists may hold a user's own items: a mask

    @classmethod
    def of(cls, top: TopK) -> "ListColumns":
        """Flatten the result of a search, without its padding. Query n is owner n."""
        n_owners, n = top.rows.shape
        if (filled := top.rows >= 0).all():
            owners, ranks = np.arange(n_owners).repeat(n), np.tile(np.arange(1, n + 1), n_owners)
            return cls(owners, top.rows.ravel(), ranks, top.scores.ravel())
        owners, positions = np.nonzero(filled)
        return cls(owners, top.rows[filled], positions + 1, top.scores[filled])

    def details(self) -> dict[str, np.ndarray]:
        """Return the columns from `rank` onwards that are not None, by name."""
        named = zip(self._fields[2:], self[2:], strict=True)
        return {name: column for name, column in named if column is not None}

    def to_frame(self, ids: dict[str, np.ndarray], items: Side) -> pd.DataFrame:
        """Return a DataFrame of the columns `ids` and `details`. `because` becomes item ids."""
        reasons = {} if self.because is None else {"because": labels_or_none(items, self.because)}
        return pd.DataFrame(ids | self.details() | reasons, copy=False)


def with_details(
    model: Model, batch: UserBatch, query: TopNQuery, lists: ListColumns, items: np.ndarray
) -> ListColumns:
    """Return `lists` with `known` and, where they apply, reasons and `predicted_rating`.

    `items` has the model's row for each listed item, or -1 for an unknown one.
    """
    users = batch.rows.take(lists.owner)
    lists = lists._replace(known=(users >= 0) & (items >= 0))
    if query.reasons:
        types, others = model.event_types, items
        if not query.exclude_seen or (types is not None and types.seen_types is not None):
            pairs = lists.owner.astype(np.uint32), items.clip(0).astype(np.uint32)
            is_repeat = (items >= 0) & batch.history.contains(*pairs)
            lists, others = lists._replace(repeat=is_repeat), np.where(is_repeat, -1, items)
        lists = lists._replace(because=main_reasons(model, batch, query, lists.owner, others))
    if (factors := model.get(Factors)) is None:
        return lists
    seconds = None if query.seconds is None else np.full(len(users), query.seconds)
    return lists._replace(predicted_rating=factors.predict(users, items, seconds))


def recommend_rows(model: Model, batch: UserBatch, query: TopNQuery) -> ListColumns:
    """Return the lists of a batch of users, with predicted ratings if there are any."""
    rows = batch.rows
    excluded = batch.excluded(model, exclude_seen=query.exclude_seen)
    lists = ListColumns.of(choose_items(model, rows, batch.history, excluded, query))
    return with_details(model, batch, query, lists, lists.listed)


def consume_concatenating(parts: list[ListColumns], first_owners: list[int]) -> ListColumns:
    """Join the lists of several batches. Owner 0 of `parts[n]` becomes `first_owners[n]`.

    This empties `parts`, so that only one column at a time is in memory twice.
    """
    for n in range(len(parts)):
        parts[n].owner[:] += first_owners[n]
    by_column = {name: [getattr(part, name) for part in parts] for name in ListColumns._fields}
    parts.clear()
    present = [name for name, arrays in by_column.items() if arrays[0] is not None]
    return ListColumns(**{name: np.concatenate(by_column.pop(name)) for name in present})


@dataclass(frozen=True)
class Listing:
    """Top-N lists, with all that it takes to turn their positions and rows back into ids."""

    columns: ListColumns
    names: tuple[str, str]  # what the table calls the columns `owner` and `listed`
    selection: Selection  # the owners
    sides: tuple[Side, Side]  # where the owners' rows and the listed rows point
    items: Selection | None = None  # re-ranking's candidates; `listed` then has positions in them

    def to_arrow(self) -> pa.Table:
        """Return the table, with each id column in one Arrow type."""
        columns, known_ids = self.columns, self.sides[1].ids.values
        listed_ids = known_ids if self.items is None else self.items.ids
        table = {
            self.names[0]: self.selection.ids.take(columns.owner),
            self.names[1]: listed_ids.take(columns.listed),
            **columns.details(),
        }
        if columns.because is not None:
            table["because"] = known_ids.take(pa.array(columns.because, mask=columns.because < 0))
        return pa.table(table)

    def to_pandas(self) -> pd.DataFrame:
        """Return the table, with the model's own labels for the ids that it knows."""
        owners, listed = self.sides
        labels = listed.labels if self.items is None else _labels(listed, self.items)
        ids = {
            self.names[0]: _labels(owners, self.selection).take(self.columns.owner),
            self.names[1]: labels.take(self.columns.listed),
        }
        return self.columns.to_frame(ids, listed)


def _labels(side: Side, selection: Selection) -> np.ndarray:
    """Return the label of each selected id. An unknown one stays as the caller gave it."""
    labels = take_or_zero(side.labels, selection.rows)
    unknown = np.flatnonzero(selection.rows < 0)
    if not len(unknown):
        return labels
    given = selection.ids.take(unknown).to_numpy(zero_copy_only=False)
    if given.dtype == object and side.ids.numeric:
        # Arrow holds a mix of numbers and text as text, so turn the numbers back.
        given = np.array([int(id_) if is_whole(id_) else id_ for id_ in given], object)
    if labels.dtype != given.dtype:
        labels = labels.astype(object)
    labels[unknown] = given
    return labels


def labels_or_none(side: Side, rows: np.ndarray) -> pd.Series:
    """Return the label of each of `rows`, and None for -1, so that no integer becomes a float."""
    return pd.Series(np.where(rows >= 0, side.labels[rows].astype(object), None), dtype=object)
