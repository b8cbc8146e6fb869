"""Reading the tables that describe items or users: an id column, beside features or titles.

Features are given as they are. features/columns.py decides what they mean.
"""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask.errors import InputError
from bsvd_dask.io.cells import ArrayLike, is_number, is_text, to_arrow
from bsvd_dask.io.chunk import empty_cells
from bsvd_dask.io.ids import Column, Ids, encode
from bsvd_dask.io.location import StorageOptions, display_name
from bsvd_dask.io.options import Options
from bsvd_dask.io.read.dask_frames import is_dask_frame
from bsvd_dask.io.read.files import list_files
from bsvd_dask.io.read.formats import read_whole_table
from bsvd_dask.io.read.frames import Table, to_table
from bsvd_dask.io.read.sparse_matrices import is_matrix
from bsvd_dask.io.roles import USUAL_NAMES, is_index_name, name_key
from bsvd_dask.io.spelling import TEXT, as_ids, canonical, integers_if_plain

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# One column of a table, or a whole matrix with a row for each row of the table.
Cells: TypeAlias = "pa.Array | np.ndarray | csr_array"

MATRIX = "matrix"  # the column name under which a matrix or an array of embeddings goes
_HEADER_SAMPLE = 1000  # rows


class FeatureTable(NamedTuple):
    """Features as they were given. An id may have several rows."""

    name: str  # for messages
    id_column: str
    ids: Column
    columns: dict[str, Cells]  # by name. Without a header, they are "column 1" and so on


def _to_cells(column: ArrayLike) -> pa.Array:
    """Convert a column to Arrow. If any of its cells is a list or a set, all become lists."""
    several = list | tuple | set | frozenset | np.ndarray
    if getattr(column, "dtype", None) == np.dtype(object):
        cells = list(column)
        if any(isinstance(cell, several) for cell in cells):
            lists = [list(cell) if isinstance(cell, several) else [cell] for cell in cells]
            values = to_arrow(pd.Series([value for cell in lists for value in cell], dtype=object))
            return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, lists)]), values)
    cells = to_arrow(column.to_numpy() if isinstance(column, pd.arrays.SparseArray) else column)
    return cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells


def _id_names(role: str) -> set[str]:
    return USUAL_NAMES[role] | {"id"}


def _starts_with_header(columns: Sequence[pa.Array], role: str) -> bool:
    """Whether the first row of a text file holds names, although it has no usual ones."""
    heads = [column[:_HEADER_SAMPLE].to_pylist() for column in columns]
    if len(heads[0]) < 2 or not all(is_text(column) for column in columns):
        return False
    if any(name_key(head[0]) in _id_names(role) for head in heads):
        return True
    # A name does not come again in its column, and has no digit where all the ids below have one.
    if any(is_number(head[0] or "") or head[0] in head[1:] for head in heads):
        return False
    has_digit = [any(map(str.isdigit, cell or "")) for cell in heads[0]]
    return not has_digit[0] and (all(has_digit[1:]) or any(len(set(h)) < len(h) / 2 for h in heads))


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
    if len(tables) == 1:
        return tables[0]
    parts = [pa.table(table.columns, list(map(str, range(len(table.columns))))) for table in tables]
    joined = pa.concat_tables(parts, promote_options="permissive")
    return Table(display_name(path), tables[0].labels, joined.columns)


def _index_holds_ids(frame: pd.DataFrame, role: str) -> bool:
    """Whether the ids of a DataFrame are in its index, although that has no name."""
    if any(frame.index.names) or any(name_key(name) in _id_names(role) for name in frame.columns):
        return False
    index = frame.index
    if not pd.api.types.is_integer_dtype(index) or frame.shape[1] < 2:
        return True
    first = frame.iloc[:, 0]
    is_fractional = pd.api.types.is_float_dtype(first) and bool((first % 1 > 0).any())
    return is_fractional or pd.api.types.is_bool_dtype(first) or hasattr(first, "sparse")


def _is_by_id(source: Mapping[object, object], role: str) -> bool:
    """Whether a mapping is `{id: {column: value}}`, and not `{column: cells}`."""
    names_ids = not _id_names(role).isdisjoint(map(name_key, source))
    return not names_ids and all(isinstance(row, Mapping) for row in source.values())


def _in_memory(source: object, name: str, role: str) -> Table:
    if is_dask_frame(source):
        source = source.compute()  # type: ignore[attr-defined]
    if isinstance(source, Mapping) and _is_by_id(source, role):
        ids = pd.Index(list(source), name=f"{role}_id")
        source = pd.DataFrame(list(source.values()), ids, dtype=object)
    if isinstance(source, pd.Series):
        source = source.to_frame("column 1" if source.name is None else source.name)
    if isinstance(source, pd.DataFrame) and _index_holds_ids(source, role):
        source = source.rename_axis(f"{role}_id")
    try:
        return to_table(source, name, Options(pairs=True))
    except ValueError:
        raise InputError(
            f"{name} cannot be read from this {type(source).__name__}. Pass a path, a table with "
            "an id column, {id: {column: value}}, or a tuple of the ids and a matrix.",
            name,
        ) from None


def _find_id(names: Sequence[object], role: str, default: int = 0) -> int:
    """Return the position of the id column: by its name, or else `default`."""
    keys = [name_key(name) for name in names]
    named = [n for n, key in enumerate(keys) if key in _id_names(role)]
    # "movieId" is a likelier id than "id", and "id" a likelier one than "movie".
    return min(named, key=lambda n: (not keys[n].endswith("id"), keys[n] == "id"), default=default)


def _with_ids(name: str, id_column: str, ids: pa.Array, columns: dict[str, Cells]) -> FeatureTable:
    """Encode the ids, and leave out the rows that have none."""
    if pa.types.is_nested(ids.type):
        raise InputError(f"The ids of {name}, in {id_column!r}, are lists. Put the ids first.")
    if (is_gap := empty_cells(ids)) is not None:
        rows = np.flatnonzero(~is_gap)
        ids = ids.take(rows)
        columns = {
            label: cells.take(rows) if isinstance(cells, pa.Array) else cells[rows]
            for label, cells in columns.items()
        }
    if pa.types.is_floating(ids.type) and (ids.to_numpy() % 1).any():
        raise InputError(
            f"{name} has no ids: {id_column!r} holds fractions. Put the ids first, or pass a tuple "
            "of the ids and the matrix."
        )
    codes, distinct = encode(ids)
    if distinct.type == TEXT:  # two spellings of an id become one
        merged = encode(integers_if_plain(canonical(distinct)))
        codes, distinct = merged.codes[codes], merged.ids
    return FeatureTable(name, id_column, Column(codes, distinct), columns)


def _from_matrix(name: str, ids: ArrayLike, matrix: object) -> FeatureTable:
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
    return _with_ids(name, "the given ids" if ids is not None else "row", id_cells, {MATRIX: cells})


def read_features(
    source: object, role: str, storage_options: StorageOptions | None = None
) -> FeatureTable:
    """Read the features of the `role` "user" or "item". docs/features.md lists the sources."""
    name = f"{role}_features"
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
    if len(names) < 2:
        raise InputError(f"{table.name} needs a column of ids, and at least one of features.", name)
    if len(set(names)) < len(names):
        raise InputError(f"{table.name} has two columns of the same name. Rename one.", name)
    first = next((n for n, label in enumerate(names) if not is_index_name(label)), 0)
    at = _find_id(names, role, first)
    columns = {
        label: _to_cells(column)
        for n, (label, column) in enumerate(zip(names, table.columns, strict=True))
        if n != at and not is_index_name(label)
    }
    return _with_ids(table.name, names[at], _to_cells(table.columns[at]), columns)


def features_of_one(features: object) -> FeatureTable:
    """Return the mapping `{column: value}` of a visitor as a table of one row."""
    if not isinstance(features, Mapping | pd.Series):
        raise InputError(
            f"Give a visitor's features as {{column: value}}, not as a {type(features).__name__}.",
            "features",
        )
    columns = {
        f"column {key}" if isinstance(key, int) else str(key): _to_cells(
            pd.Series([value], dtype=object)
        )
        for key, value in features.items()
    }
    return FeatureTable("features", "", Column(np.zeros(1, np.uint32), pa.array([0])), columns)


def _find_id_and_title(names: Sequence[object]) -> tuple[int, int]:
    """The positions of the item's id and of its title: by their names, or else the first two."""
    keys, id_column = [name_key(name) for name in names], _find_id(names, "item")
    others = [n for n in range(len(keys)) if n != id_column]
    named = [n for end in ("title", "name") for n in others if keys[n].endswith(end)]
    exact = [n for n in named if keys[n] in ("title", "name")]
    not_years = [n for n in others if not keys[n].isdecimal()]
    return id_column, (exact + named + not_years + others)[0]


def read_titles(path: str, items: Ids) -> pa.Array:
    """The title of each of `items`, or null. Of an id that occurs twice, the later title counts."""
    files = list_files([path], None)
    if len(files) != 1:
        raise InputError(f"{path} must be one file, with an id and a title on each line.")
    name, labels, columns = read_whole_table(files[0])
    if len(columns) < 2:
        raise InputError(f"{name} has one column. It needs an item's id and its title.")
    # A header of unknown names above text is taken for a row, so the first row may hold names.
    names = labels or [next(iter(column), "") for column in columns]
    ids, titles = (to_arrow(columns[n]) for n in _find_id_and_title(names))
    titles, (codes, ids) = titles.filter(ids.is_valid()), encode(ids.drop_null())

    rows = np.full(len(items) + 1, -1)  # the last entry collects the ids that the model lacks
    np.maximum.at(rows, items.locate(ids)[codes], np.arange(len(codes)))
    if (untitled := rows[:-1] < 0).all():
        raise InputError(
            f"{path} names none of the model's items. Put their ids in its first column, and their "
            "titles in the second."
        )
    return titles.cast(TEXT).take(pa.array(rows[:-1], mask=untitled))


def titles_of(ids: pa.Array, items: Ids, titles: pa.Array) -> pa.Array:
    """The title of each of `ids`, given those of `items`. It is null for a null or unknown id."""
    rows = np.full(len(ids), -1)
    if ids.null_count < len(ids):
        rows[ids.is_valid().to_numpy(zero_copy_only=False)] = items.locate(as_ids(ids.drop_null()))
    return titles.take(pa.array(rows, mask=rows < 0))
