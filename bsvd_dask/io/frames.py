"""Ratings that are already Python objects: tables, arrays and sparse matrices, lazy or not."""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import chain
from operator import length_hint
from typing import Any

import dask
import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask.io.cells import Where, to_arrow
from bsvd_dask.io.chunk import Chunk, Source, make_chunk
from bsvd_dask.io.ids import is_plain
from bsvd_dask.io.options import Options
from bsvd_dask.io.roles import Roles, count_known_names, describe_roles, find_roles
from bsvd_dask.io.wide import wide_chunk

_MATRIX_ROLES = {"user": "row index", "item": "column index", "rating": "stored value"}


def partition_size(n_rows: int) -> int:
    """Rows per partition: enough partitions for every core, each worth a task."""
    return min(max(-(-n_rows // 16), 2**18), 2**21)


def is_a(value: Any, module: str, name: str) -> bool:
    """`isinstance` for a class of a module that we would rather not import."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def rows_of(name: str, first: int = 0) -> Where:
    """Places in a table, whose rows count from 0."""
    return lambda row: f"{name}, row {first + row}"


def _cut(column: Any, start: int, stop: int) -> pa.Array:
    return to_arrow(
        column.iloc[start:stop] if isinstance(column, pd.Series) else column[start:stop]
    )


def _read_rows(
    columns: dict[str, Any], options: Options, name: str, start: int, stop: int
) -> list[Chunk]:
    cut = {role: _cut(column, start, stop) for role, column in columns.items()}
    return [make_chunk(cut, options, rows_of(name, start))]


def _readers(columns: dict[str, Any], options: Options, name: str) -> list[Callable[[], Any]]:
    n = len(columns["user"])
    size = partition_size(n)
    return [partial(_read_rows, columns, options, name, at, at + size) for at in range(0, n, size)]


def _split_columns(table: Any) -> tuple[Sequence[Any] | None, list[Any]]:
    """A table's column names, if it has real ones, and its columns."""
    if isinstance(table, np.ndarray) and table.dtype.names:
        return table.dtype.names, [table[name] for name in table.dtype.names]
    if isinstance(table, np.ndarray):
        if table.ndim != 2:
            raise ValueError(
                f"An array of ratings needs one row of (user, item, rating) each, and one of pairs "
                f"a row of (user, item). This one has the shape {table.shape}."
            )
        return None, list((table if np.ma.isMA(table) else np.asarray(table)).T)
    if isinstance(table, pd.DataFrame):
        numbered = list(table.columns) == list(range(table.shape[1]))
        return None if numbered else list(table.columns), [column for _, column in table.items()]
    return table.column_names, table.columns


def _as_table(source: Any, options: Options) -> Any:
    if is_a(source, "polars", "LazyFrame"):
        source = source.collect()
    if isinstance(source, pd.Series):
        source = source.to_frame(source.name if source.name is not None else "rating")
    if isinstance(source, pd.DataFrame):
        named = any(name is not None and name not in source for name in source.index.names)
        return source.reset_index() if named and options.layout != "wide" else source
    if isinstance(source, np.ndarray | pa.Table):
        return source
    if isinstance(source, tuple) and source and not isinstance(source[0], tuple):
        raise ValueError("A tuple could hold rows or columns. Pass a list of rows, or a DataFrame.")
    if hasattr(source, "__arrow_c_stream__"):
        return pa.table(source)
    if isinstance(source, list | tuple) and not all(
        isinstance(r, list | tuple | dict) for r in source
    ):
        return np.array(source, object)
    if isinstance(source, list | tuple | dict):
        empty = pd.DataFrame(columns=range(3))
        return pd.DataFrame(source, dtype=object) if len(source) else empty
    raise ValueError(
        f"Ratings cannot be read from a {type(source).__name__}. "
        "Pass a path, a DataFrame, an array of rows or a sparse matrix."
    )


def _users_are_the_index(frame: pd.DataFrame, options: Options) -> bool:
    """A pivot table holds its users in the index; a table from a file, in the first column."""
    index = frame.index
    if index.name is not None or not pd.api.types.is_integer_dtype(index):
        return True
    if index.equals(pd.RangeIndex(len(frame))) or count_known_names(frame.columns[:1], options):
        return False
    raise ValueError(
        "The wide table's users could be its index or its first column. Name the index with "
        "rename_axis('user'), or drop it with reset_index(drop=True)."
    )


def _open_wide(table: Any, options: Options, name: str) -> Source:
    names, columns = _split_columns(table)
    labels = list(range(len(columns))) if names is None else list(names)
    if isinstance(table, pd.DataFrame) and _users_are_the_index(table, options):
        users = table.index
    elif names is None:
        users = np.arange(len(table))
    else:
        users, columns, labels = columns[0], columns[1:], labels[1:]

    def read() -> list[Chunk]:
        cells = [to_arrow(column) for column in columns]
        return [wide_chunk(to_arrow(users), to_arrow(labels), cells, options, rows_of(name))]

    return Source(name, [read], {"user": "rows", "item": "columns"}, "wide table")


def _pick(columns: Sequence[Any], roles: Roles) -> dict[str, Any]:
    return {role: columns[position] for role, position in roles.items()}


def open_table(source: Any, options: Options, y: Any = None) -> Source:
    """Open a table in memory. With `y`, `options` ask for pairs and `y` holds their ratings."""
    table, name = _as_table(source, options), "The table"
    if options.layout == "wide":
        return _open_wide(table, options, name)
    names, columns = _split_columns(table)
    roles = find_roles(names, len(columns), options, name)
    picked = _pick(columns, roles)
    if y is not None:
        y = y if isinstance(y, pd.Series | pa.Array | pa.ChunkedArray) else np.asarray(y).ravel()
        if len(y) != len(table):
            raise ValueError(f"X has {len(table):,} rows but y has {len(y):,}. They must match.")
        picked["rating"] = y
    return Source(name, _readers(picked, options, name), describe_roles(roles, names))


@lru_cache
def _roles_of(names: tuple[str, ...], timed: bool) -> Roles:
    return find_roles(names, len(names), Options(pairs=True, timed=timed), "The table")


def few_pairs(table: Any, options: Options, most: int) -> list[Sequence[Any]] | None:
    """The users and the items of at most `most` pairs, if all are plain and there are no times."""
    if (
        not isinstance(table, pd.DataFrame | np.ndarray | list)
        or not 0 < length_hint(table) <= most
    ):
        return None
    if isinstance(table, pd.DataFrame):
        names = tuple(table.columns.tolist())
        if any(table.index.names) or not all(isinstance(name, str) for name in names):
            return None
        columns = [table[names[n]].tolist() for n in _roles_of(names, options.timed).values()]
    else:
        rows = table.tolist() if isinstance(table, np.ndarray) else table
        if not all(isinstance(row, list | tuple) and len(row) == 2 for row in rows):
            return None
        columns = list(zip(*rows, strict=True))
    return columns if len(columns) == 2 and all(map(is_plain, chain(*columns))) else None


def is_matrix(source: Any) -> bool:
    """Whether `source` is a SciPy or pydata sparse matrix."""
    scipy = any(is_a(source, "scipy.sparse", name) for name in ("sparray", "spmatrix"))
    return scipy or is_a(source, "sparse", "SparseArray")


def _entries(matrix: Any, options: Options) -> dict[str, np.ndarray]:
    """What a matrix stores, zeros and repeats included."""
    if not is_matrix(matrix) or matrix.ndim != 2:
        raise ValueError(
            "A matrix of ratings must be sparse and have two dimensions: a dense one does not "
            "show which cells are rated. Convert it with sparse.COO or scipy.sparse.coo_array."
        )
    coo = matrix.asformat("coo")
    pairs = {"user": coo.coords[0], "item": coo.coords[1]}
    return pairs if options.pairs else pairs | {"rating": coo.data}


def open_matrix(matrix: Any, options: Options) -> Source:
    """Open a sparse matrix, whose indices are the ids."""
    readers = _readers(_entries(matrix, options), options, "The matrix's entries")
    return Source("The matrix", readers, _MATRIX_ROLES, "sparse matrix")


def _read_all(columns: dict[str, Any], options: Options, name: str) -> list[Chunk]:
    return [chunk for read in _readers(columns, options, name) for chunk in read()]


def _read_block(block: Any, first_row: int, first_column: int, options: Options) -> list[Chunk]:
    columns = _entries(block, options)
    columns["user"] = columns["user"] + np.int64(first_row)
    columns["item"] = columns["item"] + np.int64(first_column)
    return _read_all(columns, options, f"The block at ({first_row}, {first_column})")


def open_dask_array(array: Any, options: Options) -> Source:
    """Open a Dask array of sparse blocks, and leave it lazy."""
    if array.ndim != 2 or np.isnan(array.shape).any():
        raise ValueError(
            "A Dask array of ratings needs two dimensions and known chunk sizes. "
            "Call compute_chunk_sizes() on it, or pass a Dask DataFrame."
        )
    rows, columns = (np.cumsum([0, *sizes]).tolist() for sizes in array.chunks)
    parts = [
        dask.delayed(_read_block)(block, rows[a], columns[b], options)
        for (a, b), block in np.ndenumerate(array.to_delayed())
    ]
    return Source("The Dask array", parts, _MATRIX_ROLES, "Dask array", lazy=True)


def _read_partition(frame: pd.DataFrame, roles: Roles, options: Options, name: str) -> list[Chunk]:
    return _read_all(_pick(_split_columns(frame)[1], roles), options, name)


def dask_columns(frame: Any, options: Options) -> tuple[Any, dict[str, str]]:
    """A Dask DataFrame cut down to its roles' columns, in their order, and what those were."""
    if frame.index.name is not None and frame.index.name not in frame.columns:
        frame = frame.reset_index()
    names = _split_columns(pd.DataFrame(columns=frame.columns))[0]
    roles = find_roles(names, len(frame.columns), options, "The Dask DataFrame")
    return frame[[frame.columns[n] for n in roles.values()]], describe_roles(roles, names)


def open_dask_frame(frame: Any, options: Options, y: Any = None) -> Source:
    """Open a Dask DataFrame, and leave it lazy."""
    if options.layout == "wide":
        raise ValueError("A Dask DataFrame cannot be read as wide. Call melt() on it first.")
    frame, taken = dask_columns(frame, options)
    if y is not None:
        if not is_a(y, "dask.dataframe", "Series"):
            raise ValueError("With a Dask DataFrame as X, y must be a Dask Series beside it.")
        frame, taken = frame.assign(__rating__=y), taken | {"rating": "y"}
    roles = {role: n for n, role in enumerate(taken)}
    parts = [
        dask.delayed(_read_partition)(part, roles, options, f"Partition {n}")
        for n, part in enumerate(frame.to_delayed())
    ]
    return Source("The Dask DataFrame", parts, taken, "Dask DataFrame", lazy=True)
