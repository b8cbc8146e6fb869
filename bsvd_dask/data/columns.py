"""One partition of ratings, in coordinate (COO) form."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class RatingColumns(NamedTuple):
    """Columns of equal length, with a row for each rating."""

    users: np.ndarray  # uint32 codes: positions in a sorted list of ids
    items: np.ndarray  # likewise
    ratings: np.ndarray  # float32
    times: np.ndarray | None = None  # dates or numbers, as the source has them

    @classmethod
    def concatenate(cls, parts: Sequence["RatingColumns"]) -> "RatingColumns":
        """Join partitions end to end."""
        columns = zip(*(part.arrays for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    @property
    def size(self) -> int:
        """The number of ratings."""
        return len(self.ratings)

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """The three columns, or four if there are times."""
        return tuple(column for column in self if column is not None)

    def codes(self, axis: int) -> np.ndarray:
        """The users (axis 0) or the items (axis 1)."""
        return self.items if axis else self.users

    def take(self, rows: np.ndarray) -> "RatingColumns":
        """The ratings at `rows`, which are positions or a mask."""
        return RatingColumns(*(column[rows] for column in self.arrays))
