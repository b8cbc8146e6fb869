"""Ids that come in a table or a file, such as a list of stock."""

import os
import re

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask.errors import InputError
from bsvd_dask.features.table import encode_ids, find_ids
from bsvd_dask.io.ids import Ids, join
from bsvd_dask.io.read.dask_frames import is_dask_frame
from bsvd_dask.io.read.files import list_files
from bsvd_dask.io.read.formats import read_lines
from bsvd_dask.io.read.metadata import GivenTable, id_names, read_table
from bsvd_dask.io.roles import name_key
from bsvd_dask.model.model import Side
from bsvd_dask.serving.batches import Selection
from bsvd_dask.serving.lookup import locate, select_ids

NO_IDS = pa.array([], pa.int64())
_FEW_AMOUNTS = 3  # Up to so many numbers in one row may match ids by chance.


def _id_column(source: object, known: Ids, name: str, role: str) -> pa.Array:
    """Return the cells of the column of a table or a file that matches the `known` ids best."""
    if isinstance(source, os.PathLike) and len(files := list_files([source], None)) == 1:
        # An id on each line may hold spaces or commas, which a table would be cut at.
        lines = read_lines(files[0])
        if lines is not None and 2 * np.count_nonzero(known.locate(lines) >= 0) >= len(lines):
            return lines
        if lines is not None and len(lines) == 1:  # It may be a header alone, or a row of ids.
            row = pa.array(re.split(r"\s*[,;|\t]\s*", lines[0].as_py()), lines.type)
            n_known = np.count_nonzero(known.locate(row) >= 0)
            if not n_known and _is_name(row[0].as_py(), known, role):
                return NO_IDS
            if n_known > (_FEW_AMOUNTS if known.numeric else 1):
                return row
    if is_dask_frame(source):
        source = source.compute()  # type: ignore[attr-defined]
    if isinstance(source, pd.DataFrame) and source.shape[1] == 1 and not any(source.index.names):
        source = source.set_axis([f"{role}_id"], axis=1)  # or its index might pass for the ids
    table = read_table(source, name, role, only_ids=True)
    if not any(map(len, table.columns.values())):
        return NO_IDS
    header = find_ids(table, known, role, name)
    cells: pa.Array = table.columns[header]
    if list(table.columns) == ["column 0", "column 1"] and _is_saved_series(table):
        return cells[1:]
    if isinstance(source, os.PathLike) and known.position(header) >= 0:  # it is no header
        return pa.array([header, *cells.to_pylist()], cells.type)
    return cells


def _is_saved_series(table: GivenTable) -> bool:
    """Whether the first row is ",0", which is the header that pandas gives a Series."""
    return [str(cells[0]) for cells in table.columns.values()] in (["", "0"], ["None", "0"])


def _is_name(cell: object, known: Ids, role: str) -> bool:
    """Whether the first cell of a column of ids is its header."""
    if not isinstance(cell, str) or known.position(cell) >= 0:
        return False
    return name_key(cell) in id_names(role) or not any(map(str.isdigit, cell))


def paths_in(given: object) -> list[str]:
    """Return the files that `given` is, or that it lists."""
    entries = given if isinstance(given, list) else [given]
    if not any(issubclass(kind, os.PathLike) for kind in set(map(type, entries))):
        return []
    return [os.fspath(each) for each in entries if isinstance(each, os.PathLike)]


def ids_in(given: object, known: Ids, name: str, role: str) -> object:
    """Return the ids of a table, of a file, or of a list with files. Other ids stay as they are."""
    if isinstance(given, list) and paths_in(given):
        parts = (ids_in(each, known, name, role) for each in given)
        return join(*(locate(known, part, name).ids for part in parts))
    if not isinstance(given, os.PathLike) and not hasattr(given, "columns"):
        return given
    cells = _id_column(given, known, name, role)
    if isinstance(given, os.PathLike) and len(cells) and _is_name(cells[0].as_py(), known, role):
        cells = cells[1:]
    (codes, distinct), _ = encode_ids(cells) if len(cells) else (([], NO_IDS), None)
    return distinct.take(pa.array(codes, pa.uint32()))


def select_known(side: Side, given: object, role: str) -> Selection:
    """`select_ids` for ids that may be in a table or a file, and that the model must all know."""
    selection = select_ids(side, ids_in(given, side.ids, f"{role}s", role), f"{role}s")
    if (selection.rows < 0).any():
        first = selection.ids[int(np.argmax(selection.rows < 0))].as_py()
        raise InputError(
            f"The model has not seen the {role} {first!r}. Check the id, or fold it in."
        )
    return selection
