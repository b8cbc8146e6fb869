"""Readers for tables in memory: pandas, Polars and Arrow tables, arrays and lists of rows."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask.engine.runner import partition_size
from bsvd_dask.errors import InputError
from bsvd_dask.io.cells import ArrayLike, Where, is_a, to_arrow
from bsvd_dask.io.chunk import Chunk, Reader, Source, make_chunk
from bsvd_dask.io.ids import is_plain
from bsvd_dask.io.kinds import SAMPLE_ROWS
from bsvd_dask.io.options import Options
from bsvd_dask.io.read.wide import find_wide_roles, item_positions, melt, to_grid
from bsvd_dask.io.roles import Roles, Schema, count_known_names, find_roles


class Table(NamedTuple):
    """A table of any library, taken apart into its columns."""

    name: str  # for messages
    labels: Sequence[object] | None  # of the columns; None if they only have positions
    columns: Sequence[ArrayLike]

    @property
    def schema(self) -> Schema:
        names = None if self.labels is None else [str(label) for label in self.labels]
        return Schema(self.name, len(self.columns), names)

    def sample(self, n: int) -> list[object]:
        return list(_slice(self.columns[n], 0, SAMPLE_ROWS).to_pylist())


def in_rows(name: str, first_row: int = 0) -> Where:
    """The places of the rows of the table `name`, which count from 0."""
    return lambda row: f"{name}, row {first_row + row}"


def _slice(column: ArrayLike, start: int, stop: int) -> pa.Array:
    return to_arrow((column.iloc if isinstance(column, pd.Series) else column)[start:stop])


def _read_rows(
    columns: Mapping[str, ArrayLike], options: Options, name: str, start: int, stop: int
) -> list[Chunk]:
    sliced = {role: _slice(column, start, stop) for role, column in columns.items()}
    return [make_chunk(sliced, options, in_rows(name, start))]


def row_readers(columns: Mapping[str, ArrayLike], options: Options, name: str) -> list[Reader]:
    """A reader for each partition of these columns, which are given by role."""
    ratings = columns.get("rating")
    if isinstance(ratings, pd.Series) and ratings.dtype in (np.float32, np.float64):
        # From a Series, Arrow would turn each NaN into a null, only for it to become NaN again.
        columns = {**columns, "rating": ratings.to_numpy()}
    n_rows = len(columns["user"])
    size = partition_size(n_rows)
    starts = range(0, n_rows, size)
    return [partial(_read_rows, columns, options, name, start, start + size) for start in starts]


def _from_array(array: np.ndarray, name: str, wide: bool) -> Table:
    if array.dtype.names:
        return Table(name, array.dtype.names, [array[field] for field in array.dtype.names])
    if array.ndim != 2:
        raise InputError(
            "An array of ratings needs one row of (user, item, rating) each, and one of pairs "
            f"a row of (user, item). This one has the shape {array.shape}."
        )
    columns = list((array if np.ma.isMA(array) else np.asarray(array)).T)
    if wide:  # the indices are the ids
        return Table(name, ["user", *range(len(columns))], [np.arange(len(array)), *columns])
    return Table(name, None, columns)


def _users_are_the_index(frame: pd.DataFrame, options: Options) -> bool:
    """A pivot table holds its users in the index, and a table from a file in a column."""
    index = frame.index
    if options.user is not None:
        return options.user == index.name
    if index.name is not None or not pd.api.types.is_integer_dtype(index):
        return True
    if index.equals(pd.RangeIndex(len(frame))) or count_known_names(frame.columns[:1], options):
        return list(frame.columns) == list(range(frame.shape[1]))
    raise InputError(
        "The wide table's users could be its index or its first column. Name the index with "
        "rename_axis('user'), or drop it with reset_index(drop=True)."
    )


def _from_wide_frame(frame: pd.DataFrame, name: str, options: Options) -> Table:
    labels = frame.columns
    # pivot_table(values=["rating"]) puts a level with one label above the items.
    while labels.nlevels > 1 and labels.get_level_values(0).nunique() == 1:
        labels = labels.droplevel(0)
    if labels.nlevels > 1 or frame.index.nlevels > 1:
        raise InputError(
            f"{name} has several levels in its header or its index (a MultiIndex). Keep only the "
            "level of the items and that of the users, with droplevel()."
        )
    columns = [column for _, column in frame.items()]
    if _users_are_the_index(frame, options):
        return Table(name, [frame.index.name or "user", *labels], [frame.index, *columns])
    return Table(name, list(labels), columns)


def from_pandas(frame: pd.DataFrame, name: str) -> Table:
    """The columns of a DataFrame, without its index."""
    numbered = list(frame.columns) == list(range(frame.shape[1]))
    return Table(name, None if numbered else list(frame.columns), [c for _, c in frame.items()])


def to_table(source: object, name: str, options: Options) -> Table:
    """Take a table of any supported type apart. A named index counts as columns."""
    wide = options.layout == "wide"
    if is_a(source, "polars", "LazyFrame"):
        source = source.collect()  # type: ignore[attr-defined]
    if is_a(source, "polars", "DataFrame"):
        return Table(name, source.columns, source.get_columns())  # type: ignore[attr-defined]
    if isinstance(source, tuple) and source and not isinstance(source[0], tuple):
        raise InputError("A tuple could hold rows or columns. Pass a list of rows, or a DataFrame.")
    row_types = list | tuple | dict
    if isinstance(source, list | tuple) and not all(isinstance(row, row_types) for row in source):
        source = np.array(source, object)
    if isinstance(source, list | tuple | dict):
        source = pd.DataFrame(source, dtype=object) if source else pd.DataFrame(columns=range(3))
    if isinstance(source, pd.Series):
        source = source.to_frame("rating" if source.name is None else source.name)

    if isinstance(source, np.ndarray):
        return _from_array(source, name, wide)
    if isinstance(source, pd.DataFrame):
        if wide:
            return _from_wide_frame(source, name, options)
        has_named_index = any(n is not None and n not in source for n in source.index.names)
        return from_pandas(source.reset_index() if has_named_index else source, name)
    if hasattr(source, "__arrow_c_stream__"):
        table = source if isinstance(source, pa.Table) else pa.table(source)
        return Table(name, table.column_names, table.columns)
    raise InputError(
        f"Ratings cannot be read from a {type(source).__name__}. "
        "Pass a path, an open file, a DataFrame, an array of rows or a sparse matrix."
    )


def pick_columns(table: Table, options: Options) -> tuple[Roles, dict[str, ArrayLike]]:
    """A long table's roles, and the column of each."""
    roles = find_roles(table.schema, options, table.sample)
    return roles, {role: table.columns[position] for role, position in roles.positions.items()}


def _read_wide(table: Table, roles: Roles, options: Options) -> list[Chunk]:
    positions, where = item_positions(roles), in_rows(table.name)
    users = to_arrow(table.columns[roles.positions["user"]])
    items = to_arrow([(table.labels or ())[n] for n in positions])
    grid = to_grid([to_arrow(table.columns[n]) for n in positions], len(users), options, where)
    return [melt(users, items, grid, options, where)]


def open_wide(table: Table, options: Options) -> tuple[Roles, Reader]:
    """A wide table's roles, and its reader."""
    roles = find_wide_roles(table.schema, options)
    return roles, partial(_read_wide, table, roles, options)


def open_table(source: object, options: Options, y: ArrayLike = None) -> Source:
    """Open a table in memory. With `y`, `options` ask for pairs, and `y` holds their ratings."""
    table = to_table(source, "The table", options)
    if options.layout == "wide":
        roles, reader = open_wide(table, options)
        return Source.of(table.name, [reader], "wide table", roles, options)
    roles, columns = pick_columns(table, options)
    if y is not None:
        y = y if isinstance(y, pd.Series | pa.Array | pa.ChunkedArray) else np.asarray(y).ravel()
        if len(y) != (n_rows := len(columns["user"])):
            raise InputError(f"X has {n_rows:,} rows but y has {len(y):,}. They must match.")
        columns["rating"] = y
    return Source.of(table.name, row_readers(columns, options, table.name), "table", roles, options)


def few_pairs(table: Any, options: Options, most: int) -> list[Sequence[int | str]] | None:
    """The users and the items of a table of at most `most` pairs, as two plain sequences.

    This is a short cut for single predictions. It gives None where the table needs a real reader:
    for other types of table or id, and for times.
    """
    n_rows = length_hint(table) if isinstance(table, pd.DataFrame | np.ndarray | list) else 0
    if not 0 < n_rows <= most:
        return None
    if isinstance(table, pd.DataFrame):
        names = table.columns.tolist()
        if any(table.index.names) or not all(isinstance(name, str) for name in names):
            return None
        schema = Schema("The table", len(names), names)
        positions = find_roles(schema, options, lambda n: table.iloc[:, n]).positions
        columns = [table[names[n]].tolist() for n in positions.values()]
    else:
        rows = table.tolist() if isinstance(table, np.ndarray) else table
        if not all(isinstance(row, list | tuple) and len(row) == 2 for row in rows):
            return None
        columns = list(zip(*rows, strict=True))
    return columns if len(columns) == 2 and all(map(is_plain, chain(*columns))) else None
