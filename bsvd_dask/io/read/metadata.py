"""Reading the tables that describe items or users: ids, beside features or titles.

The columns are given as they are. features/table.py finds the ids among them.
"""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask.errors import InputError
from bsvd_dask.io.cells import ArrayLike, is_number, is_text, to_arrow
from bsvd_dask.io.location import StorageOptions, display_name
from bsvd_dask.io.options import Options
from bsvd_dask.io.read.dask_frames import is_dask_frame
from bsvd_dask.io.read.files import list_files
from bsvd_dask.io.read.formats import read_whole_table
from bsvd_dask.io.read.frames import Table, to_table
from bsvd_dask.io.read.sparse_matrices import is_matrix
from bsvd_dask.io.roles import USUAL_NAMES, name_key
from bsvd_dask.io.spelling import as_text

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# One column of a table, or a whole matrix with a row for each row of the table.
Cells: TypeAlias = "pa.Array | np.ndarray | csr_array"

MATRIX = "matrix"  # the column name under which a matrix or an array of embeddings goes
INDEX = "index"  # likewise for a pandas index that has no name
_HEADER_SAMPLE = 1000  # rows


class GivenTable(NamedTuple):
    """A table as it was given."""

    name: str  # for messages
    columns: dict[str, Cells]  # by name. Without a header, they are "column 0" and so on


def _to_cells(column: ArrayLike) -> pa.Array:
    """Convert a column to Arrow. Cells of mixed types become lists if many are, and else text."""
    several = list | tuple | set | frozenset | np.ndarray
    if getattr(column, "dtype", None) == np.dtype(object):
        cells, n_filled = list(column), np.count_nonzero(pd.notna(column))
        n_lists = sum(isinstance(cell, several) for cell in cells)
        if 0 < 2 * sum(isinstance(cell, bytes) for cell in cells) <= n_filled:
            cells = [as_text(cell) if isinstance(cell, bytes) else cell for cell in cells]
        if n_lists > 1 or 2 * n_lists >= n_filled > 0:
            lists = [list(cell) if isinstance(cell, several) else [cell] for cell in cells]
            values = to_arrow(pd.Series([value for cell in lists for value in cell], dtype=object))
            return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, lists)]), values)
        cells = ["|".join(map(str, c)) if isinstance(c, several) else c for c in cells]
        column = pd.Series(cells, dtype=object)
    array = to_arrow(column.to_numpy() if isinstance(column, pd.arrays.SparseArray) else column)
    return to_arrow(array.dictionary_decode()) if pa.types.is_dictionary(array.type) else array


def id_names(role: str) -> set[str]:
    """The usual names of a column of ids, as `name_key` gives them."""
    return USUAL_NAMES[role] | {"id"}


def _starts_with_header(columns: Sequence[pa.Array], role: str) -> bool:
    """Whether the first row of a text file holds names, although it has no usual ones."""
    heads = [column[:_HEADER_SAMPLE].to_pylist() for column in columns]
    if len(heads[0]) < 2 or not all(is_text(column) for column in columns):
        return False
    if any(name_key(head[0]) in id_names(role) for head in heads):
        return True
    # A name does not come again in its column, and has no digit where most cells below have one.
    if any(is_number(head[0] or "") or head[0] in head[1:] for head in heads):
        return False
    digits = [[any(map(str.isdigit, cell or "")) for cell in head] for head in heads]
    if any(not first and np.mean(below) > 0.9 for first, *below in digits):
        return True
    return not digits[0][0] and any(len(set(head)) < len(head) / 2 for head in heads)


def _read_files(path: str, role: str, storage_options: StorageOptions | None) -> Table:
    """Read a file, or the files of a folder or a glob, as one table."""
    tables: list[Table] = []
    for file in list_files([path], storage_options):
        _, labels, given = read_whole_table(file)
        columns = [_to_cells(column) for column in given]
        if labels is None and _starts_with_header(columns, role):
            labels, columns = [c[0].as_py() for c in columns], [c[1:] for c in columns]
        if tables and (labels, len(columns)) != (tables[0].labels, len(tables[0].columns)):
            raise InputError(
                f"{file.name} has other columns than {tables[0].name}. Give all the files the same."
            )
        tables.append(Table(file.name, labels, columns))
    if not tables:
        raise InputError(f"{display_name(path)} is empty. It should have an id on each line.")
    if len(tables) == 1:
        return tables[0]
    parts = [pa.table(table.columns, list(map(str, range(len(table.columns))))) for table in tables]
    joined = pa.concat_tables(parts, promote_options="permissive")
    return Table(display_name(path), tables[0].labels, joined.columns)


def _index_holds_ids(frame: pd.DataFrame, role: str) -> bool:
    """Whether the ids of a DataFrame may be in its index, although that has no name."""
    if any(frame.index.names) or any(name_key(name) in id_names(role) for name in frame.columns):
        return False
    index = frame.index
    if not pd.api.types.is_integer_dtype(index) or frame.shape[1] < 2:
        return True
    first = frame.iloc[:, 0]
    is_fractional = pd.api.types.is_float_dtype(first) and bool((first % 1 > 0).any())
    return is_fractional or pd.api.types.is_bool_dtype(first) or hasattr(first, "sparse")


def _in_memory(source: Any, name: str, role: str) -> Table:
    if is_dask_frame(source):
        source = source.compute()
    # A mapping is {id: {column: value}}, unless it names a column of ids or holds cells.
    by_id = isinstance(source, Mapping) and id_names(role).isdisjoint(map(name_key, source))
    if by_id and all(isinstance(row, Mapping) for row in source.values()):
        ids = pd.Index(list(source), name=f"{role}_id")
        source = pd.DataFrame(list(source.values()), ids, dtype=object)
    if isinstance(source, pd.Series):
        source = source.to_frame("column 1" if source.name is None else source.name)
    if isinstance(source, pd.DataFrame) and _index_holds_ids(source, role):
        source = source.rename_axis(INDEX)
    try:
        return to_table(source, name, Options(pairs=True))
    except ValueError:
        raise InputError(
            f"{name} cannot be read from this {type(source).__name__}. Pass a path, a table with "
            "an id column, {id: {column: value}}, or a tuple of the ids and a matrix.",
            name,
        ) from None


def _from_matrix(name: str, ids: ArrayLike, matrix: object) -> GivenTable:
    from scipy.sparse import csr_array

    cells: Cells
    if is_matrix(matrix):
        cells = csr_array(matrix.tocsr(), dtype=np.float32)  # type: ignore[attr-defined]
    else:
        cells = np.asarray(matrix)
        if cells.ndim != 2 or cells.dtype.kind not in "biuf":
            raise InputError(f"The matrix of {name} must be 2-D, and hold numbers.", name)
    id_cells = to_arrow(np.arange(cells.shape[0]) if ids is None else ids)
    if len(id_cells) != cells.shape[0]:
        raise InputError(
            f"{name} has {len(id_cells):,} ids for {cells.shape[0]:,} rows. Give each row one.",
            name,
        )
    return GivenTable(name, {"row" if ids is None else "the given ids": id_cells, MATRIX: cells})


def read_table(
    source: object,
    name: str,
    role: str,
    storage_options: StorageOptions | None = None,
    *,
    only_ids: bool = False,
) -> GivenTable:
    """Read the argument `name`, which describes the `role` "user" or "item".

    docs/features.md lists the sources. With `only_ids`, one column is enough.
    """
    if is_matrix(source):
        return _from_matrix(name, None, source)
    if isinstance(source, tuple) and len(source) == 2:
        for ids, matrix in (source, source[::-1]):
            if len(getattr(matrix, "shape", ())) == 2:
                return _from_matrix(name, ids, matrix)
    if isinstance(source, str | os.PathLike):
        table = _read_files(os.fspath(source), role, storage_options)
    else:
        table = _in_memory(source, name, role)
    names = table.schema.names or [f"column {n}" for n in range(len(table.columns))]
    if len(names) < 2 - only_ids:
        what = "titles" if name == "titles" else "features"
        raise InputError(f"{table.name} needs a column of ids, and at least one of {what}.", name)
    if len(set(names)) < len(names):
        raise InputError(f"{table.name} has two columns of the same name. Rename one.", name)
    return GivenTable(table.name, dict(zip(names, map(_to_cells, table.columns), strict=True)))


def read_visitor(features: object) -> GivenTable:
    """Return the mapping `{column: value}` of a visitor as a table of one row, without an id."""
    if not isinstance(features, Mapping | pd.Series):
        raise InputError(
            f"Give a visitor's features as {{column: value}}, not as a {type(features).__name__}.",
            "features",
        )
    names = [f"column {key}" if isinstance(key, int) else str(key) for key, _ in features.items()]
    cells = [_to_cells(pd.Series([value], dtype=object)) for _, value in features.items()]
    return GivenTable("features", dict(zip(names, cells, strict=True)))
