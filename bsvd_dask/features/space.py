"""The columns of an encoded feature matrix, and all that the encoders have learnt."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# The kinds of a `FeatureGroup`. Users see these words, and model files hold them.
NUMBER, YEAR, CATEGORY, TAGS, TEXT_WORDS = "number", "year", "category", "tags", "text"
VECTOR, SPARSE = "vector", "sparse vector"
TOKEN_KINDS = (CATEGORY, TAGS, TEXT_WORDS, SPARSE)  # these are weighted by tf-idf

KEY_BITS = 32


class FeatureGroup(NamedTuple):
    """The features that one column gives, or several that form a vector. They share a weight."""

    columns: tuple[str, ...]
    kind: str
    separator: str = "|"  # between the tags of a cell
    # What the encoder has learnt:
    knots: tuple[float, ...] = ()  # of a number, ascending
    means: tuple[float, ...] = ()  # of each dimension of a vector
    scales: tuple[float, ...] = ()  # likewise
    width: int = 0  # the dimensions of a vector or a sparse vector

    @property
    def label(self) -> str:
        """The column's name, or those of the first and the last."""
        first, last = self.columns[0], self.columns[-1]
        return first if len(self.columns) == 1 else f"{first} to {last}"

    @property
    def has_values(self) -> bool:
        """Whether each of its features is one value of the column.

        The steps of a path are not, nor the words of a name such as a brand's. Words count as
        values where the column's name says that it has several.
        """
        if self.kind == TAGS and self.separator == " ":
            return self.label.lower().endswith(("s", "seq", "list", "tag", "genre"))
        return self.kind in (CATEGORY, TAGS) and self.separator != ">"


@dataclass(frozen=True)
class FeatureSpace:
    """How a table becomes a matrix of d features. It is immutable, and holds no cell's text."""

    id_column: str
    groups: tuple[FeatureGroup, ...]
    unused_columns: tuple[str, ...] = ()  # they were empty, or held records or row numbers
    # int64 (d,): a feature's group, above KEY_BITS that hold its token's hash or its dimension
    keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    idf: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))  # (d,)

    @property
    def column_names(self) -> list[str]:
        """The table's columns, apart from the ids."""
        used = dict.fromkeys(name for group in self.groups for name in group.columns)
        return [*used, *self.unused_columns]

    @property
    def group_of_feature(self) -> np.ndarray:
        """Each feature's position in `groups`."""
        return self.keys >> KEY_BITS

    @property
    def compared_whole(self) -> list[FeatureGroup]:
        """A group for each column whose features do not say which cells are equal; see cells.py."""
        told = {group.label for group in self.groups if group.has_values}
        return [
            g for g in self.groups if g.kind in (NUMBER, TEXT_WORDS, TAGS) and g.label not in told
        ]

    def take(self, features: np.ndarray) -> "FeatureSpace":
        """Return the space of only these features, in this order."""
        return replace(self, keys=self.keys[features], idf=self.idf[features])

    def with_keys(
        self, keys: np.ndarray, idf: np.ndarray | None = None
    ) -> tuple["FeatureSpace", np.ndarray]:
        """Return a space that has all the distinct `keys`, and the feature of each.

        New features come last. Without their `idf`, they get that of the rarest so far.
        """
        among_keys = pc.index_in(self.keys, pa.array(keys)).fill_null(-1).to_numpy()
        features, present = np.full(len(keys), -1), np.flatnonzero(among_keys >= 0)
        features[among_keys[present]] = present
        new = np.flatnonzero(features < 0)
        if not len(new):
            return self, features
        features[new] = len(self.keys) + np.arange(len(new))
        new_idf = np.full(len(new), self.idf.max(initial=1)) if idf is None else idf[new]
        all_idf = np.append(self.idf, new_idf.astype(np.float32))
        return replace(self, keys=np.append(self.keys, keys[new]), idf=all_idf), features
