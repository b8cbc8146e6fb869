"""The pairs of `mark_seen`: items that users have seen, but that the model has not learnt."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bsvd_dask.data.csr import CSR
from bsvd_dask.io.ids import Ids, union


def _matrix(shape: tuple[int, int], rows: np.ndarray, columns: np.ndarray) -> CSR:
    """Return the distinct pairs as a matrix of zeros, without those that have a -1."""
    known = (rows >= 0) & (columns >= 0)
    pairs = rows[known].astype(np.uint32), columns[known].astype(np.uint32)
    return CSR.from_coo(shape, (*pairs, np.zeros(len(pairs[0]), np.float32))).distinct()


@dataclass(frozen=True)
class Marks:
    """Pairs with ids of their own, so that they hold whichever ids a model gains or loses."""

    users: Ids
    items: Ids
    pairs: CSR  # a row for each of `users`, and a column for each of `items`

    @classmethod
    def of(cls, ids: tuple[Ids, Ids], users: np.ndarray, items: np.ndarray) -> "Marks | None":
        """Return the pairs whose codes in `ids` are `users` and `items`, or None if there are none.

        Only the ids that occur in a pair are kept.
        """
        if not len(users):
            return None
        kept, codes = [], []
        for own, column in zip(ids, (users, items), strict=True):
            kept.append(used := own.subset(np.flatnonzero(np.bincount(column))))
            codes.append(used.locate(own.values)[column])
        return cls(kept[0], kept[1], _matrix((len(kept[0]), len(kept[1])), codes[0], codes[1]))

    @property
    def ids(self) -> tuple[Ids, Ids]:
        return self.users, self.items

    def _laid_out(self, users: Ids, items: Ids) -> CSR:
        """Return the pairs with other ids for rows and columns, less those that have none there."""
        rows = users.locate(self.users.values)[self.pairs.rows]
        columns = items.locate(self.items.values)[self.pairs.indices]
        return _matrix((len(users), len(items)), rows, columns)

    def among(self, items: Ids) -> "Marks":
        """Return the marks of these `items`, whose positions become the columns."""
        return Marks(self.users, items, self._laid_out(self.users, items))

    def of_users(self, ids: pa.Array) -> CSR:
        """Return a row for each of the users `ids`."""
        return self.pairs.take(self.users.locate(ids))

    def merged(self, other: "Marks", stored: tuple[Ids, Ids]) -> "Marks":
        """Return the pairs of both. `stored` are the model's ids, whose spelling is kept."""
        users, items = (
            Ids.from_source(union(own.values, more.values), maybe_numbers=True, stored=known)
            for own, more, known in zip(self.ids, other.ids, stored, strict=True)
        )
        pairs = self._laid_out(users, items).merged(other._laid_out(users, items))
        return Marks(users, items, pairs)

    def without(self, axis: int, ids: pa.Array) -> "Marks | None":
        """Return the marks without some users (axis 0) or items, or None if none is left."""
        codes = self.pairs.rows, self.pairs.indices
        stays = np.isin(codes[axis], self.ids[axis].locate(ids), invert=True)
        return Marks.of(self.ids, codes[0][stays], codes[1][stays])
