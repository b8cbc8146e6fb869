"""Readers for delimited text in its four layouts: long, wide, Jester's and the Netflix Prize's."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bsvd_dask.errors import InputError
from bsvd_dask.io.cells import Where, is_number
from bsvd_dask.io.chunk import Chunk, OpenFile, after_take, empty_cells, make_chunk
from bsvd_dask.io.options import Options
from bsvd_dask.io.read.csv_blocks import DICTIONARY, parse_with_arrow, parse_with_python
from bsvd_dask.io.read.dialect import Dialect
from bsvd_dask.io.read.text import Block
from bsvd_dask.io.read.wide import JESTER_MISSING, find_wide_roles, item_positions, melt, to_grid
from bsvd_dask.io.roles import Finding, Roles, Schema, find_roles
from bsvd_dask.io.spelling import TEXT

Columns = Mapping[int, pa.Array]  # by position
Convert = Callable[[Columns, Where], Chunk]


def _has_blank_row(columns: Columns) -> bool:
    """Whether all parsed cells of some row are empty."""
    masks = []
    # Dictionaries are the quickest to check, and one column without a gap settles it.
    for column in sorted(columns.values(), key=lambda c: not pa.types.is_dictionary(c.type)):
        if (mask := empty_cells(column)) is None:
            return False
        masks.append(mask)
    return bool(np.logical_and.reduce(masks).any())


class Delimited:
    """The long layout, with a rating on each line. Subclasses give the other layouts."""

    kind: str  # the format, in words
    roles: Roles
    types: dict[int, pa.DataType]  # the positions of the columns to parse, and their types
    splittable = False  # whether a record can be found from the middle of the file

    def __init__(self, dialect: Dialect, options: Options) -> None:
        self.dialect, self.options = dialect, options
        self.schema = Schema(dialect.text.name, dialect.width, dialect.names, is_text_file=True)
        self.kind = f"text separated by {dialect.separator_name}"
        self._find_columns()

    def _find_columns(self) -> None:
        """Set `roles` and `types`."""
        sample = self.dialect.sample_columns()
        roles = find_roles(self.schema, self.options, sample.__getitem__)
        self.roles = replace(roles, skipped_data_row=self.dialect.skipped_data_row())
        may_be_header = self.dialect.sample[:1] == [["0", "1", "2"]] and not self.dialect.names
        if may_be_header and self.dialect.separator == "," and self.options.skip_rows is None:
            message = (
                "The first line, 0,1,2, was read as a rating. If it is the header that pandas "
                "gives unnamed columns, pass skip_rows=1. If not, pass skip_rows=0."
            )
            finding = Finding("header", message, ("skip_rows",))
            self.roles = replace(self.roles, findings=(*roles.findings, finding))
        self.types = dict.fromkeys(roles.positions.values(), DICTIONARY)
        for role, n in roles.positions.items():
            if role not in ("rating", "event") and all(map(str.isdecimal, sample[n])):
                # Ids are parsed as text first, so that 007 does not become 7.
                self.types[n] = pa.string() if role in ("user", "item") else pa.int64()
        # Free text may hold line breaks, and then only a reader that starts at the top knows
        # where a record begins.
        self.splittable = all(
            "\n" not in cell if n in self.types else is_number(cell)
            for n, column in enumerate(sample)
            for cell in column
        )

    def _pad_lines(self, data: bytes) -> bytes:
        """Give every line the table's width, without changing the number of lines."""
        return data

    def _converter(self) -> Convert:
        """A function that turns the columns of one block after another into chunks."""

        def convert(columns: Columns, where: Where) -> Chunk:
            by_role = {role: columns[n] for role, n in self.roles.positions.items()}
            return make_chunk(by_role, self.options, where, from_text=True)

        return convert

    def read(self, start: int = 0, stop: int | None = None) -> list[Chunk]:
        """Read the lines that begin in a range of bytes."""
        convert, chunks, rest = self._converter(), [], Block(0, b"")
        # The empty block at the end settles a quote that is still open.
        for block in chain(self.dialect.text.blocks(start, stop), [rest]):
            offset, data = Block(rest.offset, rest.data + block.data) if rest.data else block
            if not data:
                break
            rest = Block(0, b"")
            with suppress(ValueError):  # the slow parser then finds the line, or copes
                columns = parse_with_arrow(self._pad_lines(data), self.dialect, self.types)
                if not _has_blank_row(columns):
                    chunks.append(convert(columns, str))  # the slow parser names any bad line
                    continue
            columns, where, rest = parse_with_python(
                Block(offset, self._pad_lines(data)), self.dialect, self.types, not block.data
            )
            if any(map(len, columns.values())):
                chunks.append(convert(columns, where))
        return chunks


class Wide(Delimited):
    """A user on each line, under a header of items."""

    def _find_columns(self) -> None:
        self.kind = f"wide {self.kind}"
        self.roles = find_wide_roles(self.schema, self.options)
        self.types = dict.fromkeys(range(self.dialect.width), DICTIONARY)

    def _converter(self) -> Convert:
        names, positions = self.dialect.names or [], item_positions(self.roles)
        items = pa.array([names[n] for n in positions], TEXT)

        def convert(columns: Columns, where: Where) -> Chunk:
            users = columns[self.roles.positions["user"]]
            grid = to_grid([columns[n] for n in positions], len(users), self.options, where)
            return melt(users, items, grid, self.options, where, from_text=True)

        return convert


class Jester(Delimited):
    """The Jester data set: a line for each user, with a count and then a cell for each item.

    Users and items are numbered from 1, and 99 stands for no rating.
    """

    def _find_columns(self) -> None:
        self.kind = "Jester's table"
        self.roles = Roles({"user": "row number", "item": "column number"})
        self.types = dict.fromkeys(range(self.dialect.width), DICTIONARY)

    def _converter(self) -> Convert:
        next_user = 1

        def convert(columns: Columns, where: Where) -> Chunk:
            nonlocal next_user
            counts, *cells = columns.values()
            grid = to_grid(cells, len(counts), self.options, where)
            grid[grid == JESTER_MISSING] = np.nan
            users, items = np.arange(len(grid)) + next_user, np.arange(len(cells)) + 1
            chunk = melt(pa.array(users), pa.array(items), grid, self.options, where)
            next_user += len(grid)
            return chunk

        return convert


class Netflix(Delimited):
    """The Netflix Prize's text: lines of user, rating and date, under item headings like `12:`."""

    def _find_columns(self) -> None:
        if not self.options.pairs and self.dialect.width < 2:
            raise InputError(f"{self.schema.source} has no ratings, only pairs. Pass another file.")
        present = ["user"] if self.options.pairs else ["user", "rating", "timestamp"]
        numbered = enumerate(present[: self.dialect.width])
        positions = {
            role: n for n, role in numbered if role in ("rating", *self.options.wanted_roles)
        }
        labels = {role: f"column {n}" for role, n in positions.items()} | {"item": "headings"}
        self.kind, self.roles = "Netflix Prize text", Roles(labels, positions)
        self.types = dict.fromkeys(positions.values(), DICTIONARY)

    def _pad_lines(self, data: bytes) -> bytes:
        return re.sub(rb":[ \t]*(?=[\r\n]|\Z)", b":" + b"," * (self.dialect.width - 1), data)

    def _converter(self) -> Convert:
        current_item = ""  # the last heading of the block before

        def convert(columns: Columns, where: Where) -> Chunk:
            nonlocal current_item
            first = columns[0].dictionary_encode()
            is_heading = pc.ends_with(first.dictionary, ":").take(first.indices)
            headings = pc.utf8_rtrim(first.filter(is_heading).cast(TEXT), ":")
            items = pa.concat_arrays([pa.array([current_item], TEXT), headings])
            flags = is_heading.to_numpy(zero_copy_only=False)
            rows = np.flatnonzero(~flags)
            by_role = {role: columns[n].take(rows) for role, n in self.roles.positions.items()}
            item_codes = flags.cumsum(dtype=np.int32)[rows]
            by_role["item"] = pa.DictionaryArray.from_arrays(item_codes, items)
            chunk = make_chunk(by_role, self.options, after_take(where, rows), from_text=True)
            current_item = items[-1].as_py()
            return chunk

        return convert


_LAYOUTS = {"long": Delimited, "wide": Wide, "jester": Jester, "netflix": Netflix}


def open_delimited(dialect: Dialect, options: Options) -> OpenFile:
    """Open delimited text in the layout that its dialect has."""
    reader = _LAYOUTS[dialect.layout](dialect, options)
    split = partial(dialect.text.split, reader.read) if reader.splittable else None
    return OpenFile(reader.kind, reader.roles, reader.read, split)
