"""Top-N lists as a table in long format, with one row for each entry of each list.

A list's *owner* is the user whom it is for, or the user or item whose neighbours it holds.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask.data.csr import CSR
from bsvd_dask.inference.batches import Selection, UserBatch
from bsvd_dask.inference.top_n import TopNQuery, best_items
from bsvd_dask.io.ids import is_whole
from bsvd_dask.kernels.topk import TopK
from bsvd_dask.model.model import Model, Side


class ListColumns(NamedTuple):
    """Columns of equal length, sorted by owner and then by rank."""

    owner: np.ndarray  # the owner's position in a `Selection`
    listed: np.ndarray  # the model's row of the recommended item, or of the neighbour
    rank: np.ndarray  # from 1
    score: np.ndarray
    predicted_rating: np.ndarray | None = None  # for recommendations only
    known: np.ndarray | None = None  # likewise: whether the model has seen the owner

    @classmethod
    def of(cls, top: TopK) -> "ListColumns":
        """Flatten the result of a search, without its padding. Query n is owner n."""
        filled = top.rows >= 0
        owners, positions = np.nonzero(filled)
        return cls(owners, top.rows[filled], positions + 1, top.scores[filled])

    def details(self) -> dict[str, np.ndarray]:
        """Return the columns that users see as they are, from `rank` on, by name."""
        named = zip(self._fields[2:], self[2:], strict=True)
        return {name: column for name, column in named if column is not None}


def recommend_rows(model: Model, batch: UserBatch, query: TopNQuery) -> ListColumns:
    """Return the lists of a batch of users, with predicted ratings if there are any."""
    rows = batch.rows
    excluded = batch.seen() if query.exclude_seen else CSR.empty(len(rows))
    columns = ListColumns.of(best_items(model, rows, batch.history, excluded, query))
    users = rows[columns.owner]
    if model.events is not None:
        return columns._replace(known=users >= 0)
    seconds = None if query.seconds is None else np.full(len(users), query.seconds)
    predicted = model.predict(users, columns.listed, seconds)
    return columns._replace(predicted_rating=predicted, known=users >= 0)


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

    def _table(self, owner_ids: object, listed_ids: object) -> dict[str, object]:
        return {self.names[0]: owner_ids, self.names[1]: listed_ids, **self.columns.details()}

    def to_arrow(self) -> pa.Table:
        """Return the table, with each id column in one Arrow type."""
        owner_ids = self.selection.ids.take(self.columns.owner)
        listed_ids = self.sides[1].ids.values.take(self.columns.listed)
        return pa.table(self._table(owner_ids, listed_ids))

    def to_pandas(self) -> pd.DataFrame:
        """Return the table, with the model's own labels for the ids that it knows."""
        owner_ids = self._owner_labels()[self.columns.owner]
        listed_ids = self.sides[1].labels[self.columns.listed]
        return pd.DataFrame(self._table(owner_ids, listed_ids), copy=False)

    def _owner_labels(self) -> np.ndarray:
        """Return the label of each selected owner. An unknown id stays as the caller gave it."""
        side, rows = self.sides[0], self.selection.rows
        labels = side.labels[rows]
        unknown = np.flatnonzero(rows < 0)
        if not len(unknown):
            return labels
        given = self.selection.ids.take(unknown).to_numpy(zero_copy_only=False)
        if given.dtype == object and side.ids.numeric:
            # Arrow holds a mix of numbers and text as text, so turn the numbers back.
            given = np.array([int(id_) if is_whole(id_) else id_ for id_ in given], object)
        if labels.dtype != given.dtype:
            labels = labels.astype(object)
        labels[unknown] = given
        return labels
