"""Ranked lists as a table."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask.data.csr import CSR
from bsvd_dask.inference.batches import Selection
from bsvd_dask.inference.top_n import TopNQuery, best_items
from bsvd_dask.io.ids import is_whole
from bsvd_dask.model.model import Model, Side

ListColumns = dict[str, np.ndarray]


def flatten(scores: np.ndarray, rows: np.ndarray) -> ListColumns:
    """A row for each place of each list that is filled."""
    owners, ranks = np.nonzero(filled := rows >= 0)
    return {"owner": owners, "listed": rows[filled], "rank": ranks + 1, "score": scores[filled]}


def recommended(model: Model, rows: np.ndarray, seen: CSR, query: TopNQuery) -> ListColumns:
    """The lists of some users."""
    columns = flatten(*best_items(model, rows, seen, query))
    users = rows[columns["owner"]]
    seconds = None if query.seconds is None else np.full(len(users), query.seconds)
    predicted = model.predict(users, columns["listed"], seconds)
    return columns | {"predicted_rating": predicted, "known": users >= 0}


def stack(parts: list[ListColumns], firsts: list[int]) -> ListColumns:
    """The lists of batches whose owners start at `firsts`. Empties each part."""
    for part, first in zip(parts, firsts, strict=False):
        part["owner"] += first
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}


@dataclass(frozen=True)
class Listing:
    """Lists, and the ids that their rows stand for."""

    columns: ListColumns
    names: tuple[str, str]  # for "owner" and for "listed"
    selection: Selection
    sides: tuple[Side, Side]

    def _named(self, owners: object, listed: object) -> dict[str, object]:
        rest = {name: self.columns[name] for name in list(self.columns)[2:]}
        return {self.names[0]: owners, self.names[1]: listed} | rest

    def to_arrow(self) -> pa.Table:
        owners, listed = self.columns["owner"], self.columns["listed"]
        return pa.table(
            self._named(self.selection.ids.take(owners), self.sides[1].ids.values.take(listed))
        )

    def to_pandas(self) -> pd.DataFrame:
        rows = self.selection.rows
        labels = self.sides[0].labels[rows]
        if len(strangers := np.flatnonzero(rows < 0)):
            given = self.selection.ids.take(strangers).to_numpy(zero_copy_only=False)
            if given.dtype == object and self.sides[0].ids.numeric:  # Arrow held all as text
                given = np.array([int(id_) if is_whole(id_) else id_ for id_ in given], object)
            labels = labels if labels.dtype == given.dtype else labels.astype(object)
            labels[strangers] = given
        owners, listed = labels[self.columns["owner"]], self.sides[1].labels[self.columns["listed"]]
        return pd.DataFrame(self._named(owners, listed), copy=False)
