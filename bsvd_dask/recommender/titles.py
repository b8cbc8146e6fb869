"""The argument `titles`: reading it, and adding its titles to results."""

import os
from collections import deque
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask.errors import InputError
from bsvd_dask.features.table import encode_ids, find_ids, is_row_label
from bsvd_dask.io.cells import is_text, to_arrow
from bsvd_dask.io.ids import Ids
from bsvd_dask.io.read.files import list_files
from bsvd_dask.io.read.metadata import GivenTable, read_table
from bsvd_dask.io.roles import name_key
from bsvd_dask.io.spelling import TEXT, as_ids, cast_or_none

TitlesLike: TypeAlias = object  # a file, a table, or a mapping from id to title


def _title_column(table: GivenTable, id_column: str) -> pa.Array:
    """Return the titles as text: from the column that is named so, or else the first with words."""
    columns = {
        name: text
        for name, cells in table.columns.items()
        if name != id_column and not is_row_label(name) and isinstance(cells, pa.Array)
        if (text := cast_or_none(cells, TEXT)) is not None
    }
    if not columns:
        raise InputError(f"{table.name} has no column of titles beside its ids.", "titles")

    def likelihood(name: str) -> tuple[bool, ...]:
        key = name_key(name)
        has_words = (
            is_text(table.columns[name]) and cast_or_none(columns[name], pa.float64()) is None
        )
        return key in ("title", "name"), key.endswith("title"), key.endswith("name"), has_words

    return columns[max(columns, key=likelihood)]


def _read_titles(source: TitlesLike, items: Ids) -> pa.Array:
    """The title of each of `items`, or null. Of an id that occurs twice, the later title counts."""
    if isinstance(source, Mapping) and all(map(pd.api.types.is_scalar, source.values())):
        columns = {"item": to_arrow(list(source)), "title": to_arrow(list(source.values()))}
        table = GivenTable("titles", columns)
    else:
        table = read_table(source, "titles", "item")
    id_column = find_ids(table, items, "item", "titles")
    (codes, ids), filled = encode_ids(table.columns[id_column])
    rows = np.full(len(items) + 1, -1)  # the last entry collects the ids that the model lacks
    np.maximum.at(
        rows, items.locate(ids)[codes], np.arange(len(codes)) if filled is None else filled
    )
    return _title_column(table, id_column).take(pa.array(rows[:-1], mask=rows[:-1] < 0))


class _Read(NamedTuple):
    """Titles that have been read."""

    version: object  # a copy of their source, or what the store says of their files
    items: Ids
    titles: pa.Array


_recent: deque[_Read] = deque(maxlen=4)


def _version(source: TitlesLike) -> object:
    """Return something that changes with `source` and is quick to compare, or None."""
    if isinstance(source, str | os.PathLike):
        files = list_files([source], None)
        infos = [{**file.system.info(file.path), "member": file.member} for file in files]
        # Not every web server tells of a change.
        return infos if all("url" not in info or "ETag" in info for info in infos) else None
    return source if isinstance(source, dict | pd.Series | pd.DataFrame) else None


def _is_same(old: object, new: object) -> bool:
    if isinstance(old, pd.Series | pd.DataFrame):
        return bool(old.equals(new))
    try:
        return type(old) is type(new) and old == new
    except (ValueError, TypeError):  # a mapping of arrays, or with pandas' NA
        return False


def _read_once(source: TitlesLike, items: Ids) -> pa.Array:
    """`_read_titles`, unless the `source` and the `items` are as they were in a recent call."""
    if (version := _version(source)) is None:
        return _read_titles(source, items)
    for known in list(_recent):
        if known.items is items and _is_same(known.version, version):
            return known.titles
    _recent.append(read := _Read(deepcopy(version), items, _read_titles(source, items)))
    return read.titles


@dataclass(frozen=True)
class Titles:
    """Appends the column `title` to results, or leaves them as they are if there are no titles."""

    column: str  # of the results; it holds item ids
    items: Ids
    titles: pa.Array | None = None  # one for each of `items`
    path: str | None = None  # if they come from a file

    @classmethod
    def read(cls, source: TitlesLike | None, items: Ids, column: str) -> "Titles":
        """Read the titles of `items`, if there is a `source`."""
        path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        return cls(column, items, None if source is None else _read_once(source, items), path)

    def add_to_table(self, table: pa.Table) -> pa.Table:
        """Return an Arrow table of results with their titles."""
        for name, column in self._sources().items():
            if column in table.column_names:
                table = table.append_column(name, self._of(to_arrow(table[column])))
        return table

    def add_to_frame(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Add their titles to a DataFrame of results, and return it."""
        for name, column in self._sources().items():
            if column in frame:
                frame[name] = self._of(to_arrow(frame[column])).to_pandas().array
        return frame

    def _sources(self) -> dict[str, str]:
        """Return each column of titles, with the column of items that it is for."""
        return {} if self.titles is None else {"title": self.column, "because_title": "because"}

    def _of(self, ids: pa.Array) -> pa.Array:
        """Return the title of each of `ids`. It is null for a null or unknown id."""
        assert self.titles is not None
        rows = np.full(len(ids), -1)
        if ids.null_count < len(ids):
            filled = ids.is_valid().to_numpy(zero_copy_only=False)
            rows[filled] = self.items.locate(as_ids(ids.drop_null()))
        return self.titles.take(pa.array(rows, mask=rows < 0))
