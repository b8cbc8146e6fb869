"""From a table as it was given to one of ids and features: which column has the ids, and pivots."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise, permutations
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bsvd_dask.errors import InputError
from bsvd_dask.features.space import FeatureSpace
from bsvd_dask.io.cells import clean_text, is_text
from bsvd_dask.io.chunk import empty_cells
from bsvd_dask.io.ids import Column, Ids, encode
from bsvd_dask.io.read.metadata import INDEX, Cells, GivenTable, id_names
from bsvd_dask.io.roles import is_index_name, list_names, name_key
from bsvd_dask.io.spelling import TEXT, as_ids, canonical, integers_if_plain, match_key

_NEARLY = 2 / 3  # This share counts as nearly all, such as of the ids that the best column matches.
_PROPERTY_ENDINGS = ("property", "key", "attribute", "attr", "feature", "field", "variable", "name")
_SURE_NAMES = ("property", "attribute", "spec")  # whatever the next column is called
_MAX_PIVOTED_CELLS = 2**26
_EXPONENT = r"^\d(\.\d+)?[eE]\+0\d$"  # as numpy.savetxt writes ids. Longer ones may be rounded.


class FeatureTable(NamedTuple):
    """Ids and their features. An id may have several rows."""

    name: str  # for messages
    id_column: str
    ids: Column
    columns: Mapping[str, Cells]
    # After a pivot: for each property, whether each of the distinct ids had a row with it.
    had_rows: Mapping[str, np.ndarray] = {}

    def mentions(self, names: Sequence[str]) -> np.ndarray:
        """Return whether the table has a cell, even an empty one, for each name and distinct id."""
        marks = np.empty((len(names), len(self.ids.ids)), bool)
        for n, name in enumerate(names):
            marks[n] = self.had_rows.get(name, name in self.columns)
        return marks

    def as_fitted(self, space: FeatureSpace) -> "FeatureTable":
        """Return the table with the names that its columns had in `fit`, or refuse them."""
        fitted = fitted_names(self.columns, space)
        for name in self.columns:
            is_id = name_key(name) == name_key(space.id_column)
            if name not in fitted and not is_id and not is_row_label(name):
                raise InputError(
                    f"{self.name} has the column {name!r}, which the model was not fitted with. It "
                    f"knows {list_names(space.column_names)}. Rename or drop the column, or fit "
                    "again with it."
                )
        return self._replace(
            columns={new: self.columns[old] for old, new in fitted.items()},
            had_rows={fitted[old]: had for old, had in self.had_rows.items() if old in fitted},
        )


def is_row_label(name: str) -> bool:
    """Whether a column of this name is a table's index. It may hold ids, but no features."""
    return name == INDEX or is_index_name(name)


def fitted_names(names: Iterable[str], space: FeatureSpace) -> dict[str, str]:
    """Return the name in `fit` of each of `names` that the model has a column for."""
    known = {name_key(name): name for name in space.column_names}
    known |= {name: name for name in space.column_names}
    found = {name: known.get(name, known.get(name_key(name))) for name in names}
    return {name: fitted for name, fitted in found.items() if fitted is not None}


# The ids


def _name_rank(name: str, role: str) -> int:
    """Return how surely a name is that of the ids: "movieId", then "id", then "movie", then 0."""
    if (key := name_key(name)) not in id_names(role):
        return 0
    return 2 if key == "id" else 3 if key.endswith("id") else 1


def _expected_ids(names: Iterable[str], role: str) -> str:
    """Return the column that would hold the ids going by names alone: a usual one, or the first."""
    return max(names, key=lambda name: (_name_rank(name, role), not is_index_name(name)))


def _can_be_ids(cells: Cells) -> bool:
    if not isinstance(cells, pa.Array) or pa.types.is_nested(cells.type):
        return False
    return (
        not pa.types.is_floating(cells.type)
        or pc.all(pc.equal(pc.floor(cells), cells).filter(pc.is_finite(cells)), min_count=0).as_py()
    )


def encode_ids(cells: pa.Array) -> tuple[Column, np.ndarray | None]:
    """Encode the cells that are not empty as ids. Also returns their rows, unless that is all."""
    rows = None if (is_gap := empty_cells(cells)) is None else np.flatnonzero(~is_gap)
    codes, distinct = encode(cells if rows is None else cells.take(rows))
    if distinct.type == TEXT and pc.all(pc.match_substring_regex(distinct, _EXPONENT)).as_py():
        distinct = as_ids(distinct.cast(pa.float64())).cast(TEXT)
    if distinct.type == TEXT:  # two spellings of an id become one
        merged = encode(integers_if_plain(canonical(distinct)))
        codes, distinct = merged.codes[codes], merged.ids
    return Column(codes, distinct), rows


class _Match(NamedTuple):
    """How a column compares with the known ids."""

    n_known: int  # its distinct values that are among them
    n_rows: int
    repeats: bool
    counts_rows: bool  # whether it is 0, 1, 2 and so on, or the same from 1

    @classmethod
    def of(cls, cells: pa.Array, known: Ids) -> "_Match":
        (codes, ids), _ = encode_ids(cells)
        numbers = np.empty(0) if ids.type == TEXT else ids.to_numpy()[codes]
        counts_rows = len(numbers) > 0 and numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()
        n_known = int(np.count_nonzero(known.locate(ids) >= 0))
        return cls(n_known, len(codes), len(ids) < len(codes), bool(counts_rows))


def _best_matches(matches: dict[str, _Match], known: Ids, expected: str, role: str) -> list[str]:
    """Return the columns that match the `known` ids best, or as good as that.

    Text matches only where it is the ids, but row numbers and amounts match whole numbers by
    chance. So those do not displace a column with a usual name, and must match well to displace
    the first.
    """

    def is_chance(name: str, match: _Match) -> bool:
        if not known.numeric or name == expected:
            return False
        is_other = match.repeats or (match.counts_rows and not name_key(name).endswith("id"))
        is_few = match.n_known < max(min(len(known), match.n_rows) / 2, 3)  # flags match two
        return is_few or is_index_name(name) or (is_other and _name_rank(expected, role) > 0)

    counts = {n: m.n_known for n, m in matches.items() if m.n_known and not is_chance(n, m)}
    most = max(counts.values(), default=0)
    near = [name for name, n in counts.items() if n >= most * (_NEARLY if known.numeric else 1)]
    ranks = {name: (_name_rank(name, role), not is_row_label(name)) for name in near}
    near = [name for name in near if ranks[name] == max(ranks.values())]
    best = [name for name in near if counts[name] == max(counts[other] for other in near)]
    if len(best) == 1 and matches[best[0]].counts_rows:  # which would match all, whatever it means
        return [name for name in near if not matches[name].repeats]
    return best


def find_ids(table: GivenTable, known: Ids, role: str, option: str) -> str:
    """Return the column that matches the `known` ids best. A tie, or no match, is refused."""
    expected = _expected_ids(table.columns, role)
    if not len(known):
        return expected
    usable = {name: cells for name, cells in table.columns.items() if _can_be_ids(cells)}
    matches = {name: _Match.of(cells, known) for name, cells in usable.items()}
    if len(best := _best_matches(matches, known, expected, role)) > 1:
        raise InputError(
            f"In {table.name}, the columns {list_names(best)} match the {role}s of the ratings "
            f"about equally well. Name the one with the ids {role}_id, or drop the others.",
            option,
        )
    if not best:
        ids = encode_ids(_id_cells(table, expected))[0].ids
        raise InputError(
            f"{table.name} has no id in common with the ratings. Its ids, in {expected!r}, are "
            f"like {ids[:3].to_pylist()}, and those of the ratings like "
            f"{known.values[:3].to_pylist()}. Spell them alike, and name their column {role}_id.",
            option,
        )
    return best[0]


def _id_cells(table: GivenTable, id_column: str) -> pa.Array:
    if not _can_be_ids(cells := table.columns[id_column]):
        raise InputError(
            f"{table.name} has no ids: {id_column!r} holds fractions or lists. Add a column of "
            "ids, or pass a tuple of the ids and the matrix."
        )
    return cells


def _with_ids(table: GivenTable, id_column: str) -> FeatureTable:
    """Encode the ids, and leave out the rows that have none."""
    ids, rows = encode_ids(_id_cells(table, id_column))
    columns = _without_bytes(table._replace(columns=_without(table.columns, id_column)))
    if rows is not None:
        columns = {name: _take(cells, rows) for name, cells in columns.items()}
    return FeatureTable(table.name, id_column, ids, columns)


def _without(columns: Mapping[str, Cells], *names: str) -> dict[str, Cells]:
    return {name: cells for name, cells in columns.items() if name not in names}


def _take(cells: Cells, rows: np.ndarray) -> Cells:
    return cells.take(rows) if isinstance(cells, pa.Array) else cells[rows]


def _without_bytes(table: GivenTable) -> dict[str, Cells]:
    """Return the table's columns, or refuse one of bytes."""
    for name, cells in table.columns.items():
        kind = cells.type if isinstance(cells, pa.Array) else pa.null()
        while hasattr(kind, "value_type"):
            kind = kind.value_type
        if kind in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(kind):
            raise InputError(
                f"The column {name!r} of {table.name} holds bytes. Decode them to text or to lists "
                "of numbers, or drop the column."
            )
    return table.columns


# Rows of id, property and value


def _are_named_as_pair(key: str, value: str) -> bool:
    """Whether the names are such as "key" and "value", or "meta_key" and "meta_value"."""
    if (stem := re.fullmatch(r"(.*)val(ue)?", name_key(value))) is None:
        return False
    return name_key(key) in {stem[1] + ending for ending in ("", *_PROPERTY_ENDINGS)} - {""}


def _property_and_value(table: FeatureTable, names: Sequence[str]) -> tuple[str, str] | None:
    """Return the two of `names` that hold a property and its value, if there are such columns.

    Their names say so, or else the value follows a column in which most ids have each word once.
    """
    named = [(k, v) for v in names if "val" in v.lower() for k in names if _are_named_as_pair(k, v)]
    is_long = len(table.ids.codes) > len(table.ids.ids)
    for key, value in named or (pairwise(names) if is_long else ()):
        cells = table.columns[key]
        if not _can_be_ids(cells) or not (named or is_text(cells)):
            continue
        pairs = pd.DataFrame({"id": table.ids.codes, "key": pc.dictionary_encode(cells).indices})
        (n_ids, n_keys), n_pairs = pairs.nunique(), len(pairs.drop_duplicates())
        has_several = n_ids < _NEARLY * n_pairs  # An id has several properties.
        if named:
            is_pair = has_several or n_keys <= n_ids / 2  # and not each item's own name
        else:
            is_grid = n_ids > 1 and len(names) == 2 and n_pairs > _NEARLY * n_ids * n_keys
            is_once = n_pairs > _NEARLY * len(pairs)
            is_pair = has_several and is_once and (is_grid or name_key(key) in _SURE_NAMES)
        if is_pair:
            return key, value
    return None


def _pivoted(table: FeatureTable, key: str, value: str) -> FeatureTable:
    """Give each property a column. An id that has a property twice gets two rows."""
    encoded = clean_text(table.columns[key], [""]).fill_null(value).dictionary_encode()
    spellings = match_key(encoded.dictionary).to_pylist()
    # "Size" and "size" are one property, named as most of its rows have it.
    usual: dict[str, str] = {}
    for n in np.argsort(-np.bincount(encoded.indices), kind="stable"):
        usual.setdefault(spellings[n].lower(), spellings[n])
    names, merged = np.unique([usual[each.lower()] for each in spellings], return_inverse=True)
    names, codes = names.tolist(), merged[encoded.indices]
    pairs = pd.DataFrame({"id": table.ids.codes, "key": codes})
    turns = pairs.groupby(["id", "key"]).cumcount().to_numpy()
    _, firsts, new_rows = np.unique(
        turns * len(table.ids.ids) + table.ids.codes, return_index=True, return_inverse=True
    )
    columns = {n: _take(c, firsts) for n, c in _without(table.columns, key, value).items()}
    if len(names) * len(firsts) > _MAX_PIVOTED_CELLS or not columns.keys().isdisjoint(names):
        raise InputError(
            f"{table.name} has rows of an id, a property in {key!r} and its value in {value!r}. "
            f"Pivot it, with a column for each of the {len(names):,} properties that you need."
        )
    had_rows = {}
    for code, rows in pairs.groupby("key").indices.items():
        sources = np.full(len(firsts), -1)
        sources[new_rows[rows]] = rows
        columns[names[code]] = table.columns[value].take(pa.array(sources, mask=sources < 0))
        had_rows[names[code]] = np.bincount(table.ids.codes[rows], None, len(table.ids.ids)) > 0
    ids = Column(table.ids.codes[firsts], table.ids.ids)
    return table._replace(ids=ids, columns=columns, had_rows=had_rows)


# Whole tables


def first_table(given: GivenTable, rated: Ids, role: str) -> FeatureTable:
    """Return the table for `fit`. `rated` are the log's ids of the `role` "user" or "item"."""
    if any(isinstance(cells, pa.Array) and not len(cells) for cells in given.columns.values()):
        raise InputError(f"{given.name} has no features: it has no rows.")
    table = _with_ids(given, find_ids(given, rated, role, f"{role}_features"))
    names = [name for name in table.columns if not is_row_label(name)]
    return _pivoted(table, *pair) if (pair := _property_and_value(table, names)) else table


def later_table(given: GivenTable, space: FeatureSpace, role: str) -> FeatureTable:
    """Return the table for `update` or `fold_in`, in which all ids may be new.

    They are in the column that had them in `fit`, or else in one that holds none of the features.
    """
    fitted = fitted_names(given.columns, space)
    unknown = [name for name in given.columns if name not in fitted or is_row_label(name)]
    as_before = [name for name in unknown if name_key(name) == name_key(space.id_column)]
    candidates = as_before or [name for name in unknown if not is_index_name(name)]
    if candidates == [INDEX] and not as_before:  # pandas numbers the rows of a table without ids
        index = given.columns[INDEX]
        candidates = [] if pa.array(range(len(index))).equals(index) else candidates
    if not candidates:
        raise InputError(f"{given.name} has no ids. Add the column {space.id_column!r}.")
    table = _with_ids(given, _expected_ids(candidates, role))
    others = [name for name in unknown if name in table.columns and not is_row_label(name)]
    # However few its rows, a column is one of properties if it names a column of the model.
    for key, value in permutations(others if len(others) == 2 else [], 2):
        cells = table.columns[key]
        if is_text(cells) and fitted_names(pc.unique(cells).drop_null().to_pylist(), space):
            return _pivoted(table, key, value)
    return _pivoted(table, *pair) if (pair := _property_and_value(table, others)) else table


def one_row(given: GivenTable) -> FeatureTable:
    """Return the table of a visitor, who has no id."""
    ids = Column(np.zeros(1, np.uint32), pa.array([0]))
    return FeatureTable(given.name, "", ids, _without_bytes(given))
