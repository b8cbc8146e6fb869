"""Ranked lists as a table."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask.model.lists import Lists
from bsvd_dask.model.model import Model, Rows
from bsvd_dask.model.ranking import Request, best_items
from bsvd_dask.ratings.ids import is_whole
from bsvd_dask.serving.batches import Audience

Columns = dict[str, np.ndarray]


def flatten(scores: np.ndarray, rows: np.ndarray) -> Columns:
    """A row for each place of each list that is filled."""
    owners, ranks = np.nonzero(filled := rows >= 0)
    return {"owner": owners, "listed": rows[filled], "rank": ranks + 1, "score": scores[filled]}


def recommended(model: Model, rows: np.ndarray, seen: Lists, request: Request) -> Columns:
    """The lists of some users."""
    columns = flatten(*best_items(model, rows, seen, request))
    users = rows[columns["owner"]]
    seconds = None if request.seconds is None else np.full(len(users), request.seconds)
    predicted = model.predict(users, columns["listed"], seconds)
    return columns | {"predicted_rating": predicted, "known": users >= 0}


def stack(parts: list[Columns], firsts: list[int]) -> Columns:
    """The lists of batches whose owners start at `firsts`. Empties each part."""
    for part, first in zip(parts, firsts, strict=False):
        part["owner"] += first
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}


@dataclass(frozen=True)
class Listing:
    """Lists, and the ids that their rows stand for."""

    columns: Columns
    names: tuple[str, str]  # for "owner" and for "listed"
    audience: Audience
    sides: tuple[Rows, Rows]

    def _named(self, owners: object, listed: object) -> dict[str, object]:
        rest = {name: self.columns[name] for name in list(self.columns)[2:]}
        return {self.names[0]: owners, self.names[1]: listed} | rest

    def to_arrow(self) -> pa.Table:
        owners, listed = self.columns["owner"], self.columns["listed"]
        return pa.table(
            self._named(self.audience.ids.take(owners), self.sides[1].ids.values.take(listed))
        )

    def to_pandas(self) -> pd.DataFrame:
        rows = self.audience.rows
        labels = self.sides[0].labels[rows]
        if len(strangers := np.flatnonzero(rows < 0)):
            given = self.audience.ids.take(strangers).to_numpy(zero_copy_only=False)
            if given.dtype == object and self.sides[0].ids.numeric:  # Arrow held all as text
                given = np.array([int(id_) if is_whole(id_) else id_ for id_ in given], object)
            labels = labels if labels.dtype == given.dtype else labels.astype(object)
            labels[strangers] = given
        owners, listed = labels[self.columns["owner"]], self.sides[1].labels[self.columns["listed"]]
        return pd.DataFrame(self._named(owners, listed), copy=False)
