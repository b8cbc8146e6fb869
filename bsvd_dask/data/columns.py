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
    # uint8 positions in `Reading.event_weights`, or uint32 masks after `EventTypes.weighed`
    types: np.ndarray | None = None

    @classmethod
    def concatenate(cls, parts: Sequence["RatingColumns"]) -> "RatingColumns":
        """Join partitions end to end."""
        columns = zip(*parts, strict=True)
        return cls._make(None if each[0] is None else np.concatenate(each) for each in columns)

    @property
    def size(self) -> int:
        """The number of ratings."""
        return len(self.ratings)

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """The three columns, and then the times and the types if there are any."""
        return tuple(column for column in self if column is not None)

    def codes(self, axis: int) -> np.ndarray:
        """The users (axis 0) or the items (axis 1)."""
        return self.items if axis else self.users

    def take(self, rows: np.ndarray | slice) -> "RatingColumns":
        """The ratings at `rows`, which are positions, a mask or a slice."""
        return RatingColumns._make(None if column is None else column[rows] for column in self)
