"""The filters `items`, `exclude_items` and `min_ratings`, which apply to all lists alike."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_list_like

from bsvd_dask import checks
from bsvd_dask.errors import InputError, InputWarning, warn
from bsvd_dask.features.table import encode_ids, find_ids
from bsvd_dask.io.ids import Ids, join
from bsvd_dask.io.read.dask_frames import is_dask_frame
from bsvd_dask.io.read.files import list_files
from bsvd_dask.io.read.formats import read_lines
from bsvd_dask.io.read.metadata import GivenTable, id_names, read_table
from bsvd_dask.io.roles import name_key
from bsvd_dask.model.model import Side
from bsvd_dask.serving.batches import Selection
from bsvd_dask.serving.lookup import Located, locate, select_ids

_NO_IDS = pa.array([], pa.int64())
_FEW_AMOUNTS = 3  # Up to so many numbers in one row may match ids by chance.
_FILE_ENDINGS = (".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".json", ".jsonl", ".gz")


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
                return _NO_IDS
            if n_known > (_FEW_AMOUNTS if known.numeric else 1):
                return row
    if is_dask_frame(source):
        source = source.compute()  # type: ignore[attr-defined]
    if isinstance(source, pd.DataFrame) and source.shape[1] == 1 and not any(source.index.names):
        source = source.set_axis([f"{role}_id"], axis=1)  # or its index might pass for the ids
    table = read_table(source, name, role, only_ids=True)
    if not any(map(len, table.columns.values())):
        return _NO_IDS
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


def _paths(given: object) -> list[str]:
    """Return the files that `given` is, or that it lists."""
    entries = given if isinstance(given, list) else [given]
    if not any(issubclass(kind, os.PathLike) for kind in set(map(type, entries))):
        return []
    return [os.fspath(each) for each in entries if isinstance(each, os.PathLike)]


def _ids_in(given: object, known: Ids, name: str, role: str) -> object:
    """Return the ids of a table, of a file, or of a list with files. Other ids stay as they are."""
    if isinstance(given, list) and _paths(given):
        parts = (_ids_in(each, known, name, role) for each in given)
        return join(*(locate(known, part, name).ids for part in parts))
    if not isinstance(given, os.PathLike) and not hasattr(given, "columns"):
        return given
    cells = _id_column(given, known, name, role)
    if isinstance(given, os.PathLike) and len(cells) and _is_name(cells[0].as_py(), known, role):
        cells = cells[1:]
    (codes, distinct), _ = encode_ids(cells) if len(cells) else (([], _NO_IDS), None)
    return distinct.take(pa.array(codes, pa.uint32()))


def select_known(side: Side, given: object, role: str) -> Selection:
    """`select_ids` for ids that may be in a table or a file, and that the model must all know."""
    selection = select_ids(side, _ids_in(given, side.ids, f"{role}s", role), f"{role}s")
    if (selection.rows < 0).any():
        first = selection.ids[int(np.argmax(selection.rows < 0))].as_py()
        raise InputError(
            f"The model has not seen the {role} {first!r}. Check the id, or fold it in."
        )
    return selection


def _named(known: Ids, given: object, name: str, role: str) -> Located:
    """Look up the ids of a filter, and warn of unknown ones."""
    excludes = name.startswith("exclude")
    # A visitor's {item: rating} may serve as the ids to exclude.
    if isinstance(given, Mapping) and (not excludes or any(map(is_list_like, given.values()))):
        raise InputError(
            f"{name} must be one list of ids for everybody, not a mapping. To rank each user's own "
            "candidates, pass them to rerank as pairs of user and item.",
            name,
        )
    ids, rows = located = locate(known, _ids_in(given, known, name, role), name)
    missing = ids.filter(rows < 0).unique()
    example = missing[0].as_py() if len(missing) else None
    if str(example).lower().endswith(_FILE_ENDINGS) and len(rows) == 1:
        raise InputError(
            f"{name} has {example!r}, which is no id of the model. To read ids from a file, pass a "
            "pathlib.Path, or in the command use --items or --exclude-items.",
        )
    if not excludes and (rows < 0).all():
        found = f"Its ids are like {ids[:3].to_pylist()}" if len(ids) else "It is empty"
        raise InputError(
            f"{name} matches no {role} of the model, so every list would be empty. {found}, and "
            f"the model's ids are like {known.values[:3].to_pylist()}.",
            name,
        )
    if len(missing):
        message = (
            f"The model has not seen {len(missing):,} of the ids in {name}, such as "
            f"{example!r}. Each value counts as one id, and unknown ones are skipped."
        )
        warn(InputWarning(message, name))
    return located


class Filter(NamedTuple):
    """Which users or items may be listed."""

    allowed: np.ndarray | None = None  # a mask of the model's rows, or None for all
    # Whether an id that the model lacks passes, and the ids for which the opposite holds.
    admits_unknown: bool = True
    exceptions: pa.Array = _NO_IDS
    paths: tuple[str, ...] = ()  # the files that were read

    @classmethod
    def of(
        cls, side: Side, role: str, only: object, excluded: object, min_ratings: object
    ) -> "Filter":
        """Check the ids to which lists are limited, those to leave out, and `min_ratings`."""
        if only is None and excluded is None and min_ratings is None:
            return cls()
        min_count = 0 if min_ratings is None else checks.whole("min_ratings", min_ratings, 0)
        allowed = np.full(len(side.ids) + 1, only is None)  # the extra element takes row -1
        names, unknown = (f"{role}s", f"exclude_{role}s"), [_NO_IDS, _NO_IDS]
        for n, given in enumerate((only, excluded)):
            if given is not None:
                ids, rows = _named(side.ids, given, names[n], role)
                allowed[rows], unknown[n] = n == 0, ids.filter(rows < 0)
        if not (allowed := allowed[:-1] & (side.counts >= min_count)).any():
            values = zip((*names, "min_ratings"), (only, excluded, min_ratings), strict=True)
            used = [name for name, value in values if value is not None]
            raise InputError(
                f"No {role} passes {' and '.join(used)}, so every list would be empty. Let more "
                f"{role}s through.",
                *used,
            )
        exceptions = _NO_IDS if min_count else unknown[only is None]
        if only is not None and len(exceptions) and len(unknown[1]):
            dropped = Ids.from_source(unknown[1].unique(), maybe_numbers=True)
            exceptions = exceptions.filter(dropped.locate(exceptions) < 0)
        paths = *_paths(only), *_paths(excluded)
        return cls(allowed, only is None and not min_count, exceptions, paths)

    def passes(self, ids: pa.Array, rows: np.ndarray) -> np.ndarray:
        """Mark the `ids` that may be listed. They have these `rows` in the model, or -1."""
        known = True if self.allowed is None else self.allowed[rows]
        marks = np.where(rows >= 0, known, self.admits_unknown)
        if len(self.exceptions) and len(unknown := np.flatnonzero(rows < 0)):
            exceptions = Ids.from_source(self.exceptions.unique(), maybe_numbers=True)
            marks[unknown] ^= exceptions.locate(ids.take(unknown)) >= 0
        return marks
