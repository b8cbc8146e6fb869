"""Delimited text in its four layouts: a rating per line, wide, Jester's and Netflix's."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bsvd_dask.errors import InputError
from bsvd_dask.io.cells import Where
from bsvd_dask.io.chunk import Chunk, make_chunk
from bsvd_dask.io.cut import CODED, Columns, cut_carefully, cut_quickly, open_quote
from bsvd_dask.io.dialect import SEPARATORS, Dialect, is_number, starts_with_column_numbers
from bsvd_dask.io.ids import TEXT
from bsvd_dask.io.lines import Text
from bsvd_dask.io.options import Options
from bsvd_dask.io.roles import count_known_names, describe_roles, find_roles
from bsvd_dask.io.wide import wide_chunk


class Delimited:
    """A rating on each line. The other layouts change how columns become a chunk."""

    def __init__(self, text: Text, dialect: Dialect, options: Options) -> None:
        self.text, self.dialect, self.options = text, dialect, options
        self.kind = f"text separated by {SEPARATORS.get(dialect.separator, dialect.separator)}"
        self.splittable = False
        self.plan()

    def plan(self) -> None:
        """Set the `wanted` columns and their types, and what was `taken` for each role."""
        dialect = self.dialect
        self.roles = find_roles(dialect.names, dialect.width, self.options, self.text.file.name)
        self.taken = describe_roles(self.roles, dialect.names)
        if self.options.user is None and starts_with_column_numbers(dialect):
            raise InputError(
                f"{self.text.file.name}: its first row could be a rating, or the header that "
                "pandas gives unnamed columns. Remove it if it is a header; if not, pass user=0.",
                "user",
            )
        self.wanted = dict.fromkeys(self.roles.values(), CODED)
        for role, n in self.roles.items():
            if role != "rating" and all(
                row[n].isdecimal() for row in dialect.sample if len(row) > n
            ):
                self.wanted[n] = pa.int64() if role == "timestamp" else pa.string()
        # Free text may hold line breaks, and then only a reader that starts at the top knows
        # where a record begins.
        self.splittable = self.text.splittable and all(
            is_number(cell) or (n in self.wanted and "\n" not in cell)
            for row in dialect.sample
            for n, cell in enumerate(row[: dialect.width])
        )

    def prepare(self, block: bytes) -> bytes:
        """Make a block regular, without changing its number of lines."""
        return block

    def chunk(
        self, cells: dict[int, pa.Array], where: Where, carried: object
    ) -> tuple[Chunk, object]:
        """The chunk in a block's columns, and what the next block needs to know."""
        columns = {role: cells[n] for role, n in self.roles.items()}
        return make_chunk(columns, self.options, where, written=True), None

    def _quickly(self, block: bytes, carried: object) -> tuple[Chunk, object]:
        cells = cut_quickly(block, self.dialect, self.wanted).cells
        first = next(iter(cells.values()))
        first = pc.utf8_trim_whitespace(first.dictionary) if first.type == CODED else first
        if pc.any(pc.equal(first, "")).as_py():
            raise ValueError("a row may be blank")
        return self.chunk(cells, str, carried)

    def _where(self, offset: int, columns: Columns) -> Where:
        return lambda row: (
            f"{self.text.file.name}, line {self.text.line_at(offset) + columns.lines[row]}"
        )

    def _chunks(self, start: int, stop: int | None) -> Iterator[Chunk]:
        rest, carried, end = b"", None, 0
        for offset, block in self.text.blocks(start, stop):
            skip, end = max(self.dialect.start - offset, 0), offset + len(block)
            offset, block, rest = offset + skip - len(rest), self.prepare(rest + block[skip:]), b""
            try:
                chunk, carried = self._quickly(block, carried)
            except ValueError:
                chunk = None
            if chunk is None:
                columns = cut_carefully(block, self.dialect, self.wanted, self.text, offset)
                rest = columns.rest
                if not columns.lines:
                    continue
                chunk, carried = self.chunk(columns.cells, self._where(offset, columns), carried)
            yield chunk
        if rest:
            raise open_quote(self.text, end - len(rest))

    def read(self, start: int = 0, stop: int | None = None) -> list[Chunk]:
        """The lines that begin in a range of bytes."""
        return list(self._chunks(start, stop))


class Wide(Delimited):
    """A user on each line, under a header of items."""

    def plan(self) -> None:
        self.kind, self.taken = "wide " + self.kind, {"user": "column 0", "item": "header"}
        self.wanted = dict.fromkeys(range(self.dialect.width), CODED)
        names = (self.dialect.names or [])[1:]
        if count_known_names(names[:1], self.options) and not (self.dialect.names or [""])[0]:
            raise ValueError(
                f"{self.text.file.name}: the first column seems to be a row number, and "
                f"{names[0]!r} the user. Save the table without its index."
            )
        if len(set(names)) < len(names) or not all(names):
            raise ValueError(
                f"{self.text.file.name}: the header has an empty or repeated item. "
                "Give each column its own."
            )

    def chunk(
        self, cells: dict[int, pa.Array], where: Where, carried: object
    ) -> tuple[Chunk, object]:
        users, *grid = cells.values()
        items = pa.array((self.dialect.names or [])[1:], TEXT)
        return wide_chunk(users, items, grid, self.options, where, written=True), None


class Jester(Wide):
    """A user on each line: a count, then a cell for each item. Both are numbered from 1."""

    def plan(self) -> None:
        super().plan()
        self.kind, self.taken = "Jester's table", {"user": "row number", "item": "column number"}

    def chunk(
        self, cells: dict[int, pa.Array], where: Where, carried: object
    ) -> tuple[Chunk, object]:
        counts, *grid = cells.values()
        before = carried if isinstance(carried, int) else 0
        users, items = pa.array(np.arange(len(counts)) + before + 1), pa.array(list(cells)[1:])
        chunk = wide_chunk(users, items, grid, self.options, where, counts=counts)
        return chunk, before + len(counts)


class Netflix(Delimited):
    """Lines of user, rating and date, under headings such as `12:` that name the item."""

    def plan(self) -> None:
        wanted = ["user", "rating", "timestamp"][: 3 - (self.options.timestamp is False)]
        if not self.options.pairs and self.dialect.width < 2:
            raise ValueError(
                f"{self.text.file.name} has no ratings, only pairs. Pass another file."
            )
        used = wanted[: 1 if self.options.pairs else self.dialect.width]
        self.roles = {role: n for n, role in enumerate(used)}
        self.kind = "Netflix Prize text"
        self.taken = describe_roles(self.roles, None) | {"item": "headings"}
        self.wanted = dict.fromkeys(self.roles.values(), CODED)

    def prepare(self, block: bytes) -> bytes:
        return re.sub(rb":[ \t]*(?=[\r\n]|\Z)", b":" + b"," * (self.dialect.width - 1), block)

    def chunk(
        self, cells: dict[int, pa.Array], where: Where, carried: object
    ) -> tuple[Chunk, object]:
        first = cells[0].dictionary_encode()
        heading = pc.ends_with(first.dictionary, ":").take(first.indices)
        titles = pc.utf8_rtrim(first.filter(heading).cast(TEXT), ":")
        items = pa.concat_arrays([pa.array([carried or ""], TEXT), titles])
        flags = heading.to_numpy(zero_copy_only=False)
        rows = np.flatnonzero(~flags)
        columns = {role: cells[n].take(rows) for role, n in self.roles.items()}
        columns["item"] = pa.DictionaryArray.from_arrays(flags.cumsum(dtype=np.int32)[rows], items)
        chunk = make_chunk(columns, self.options, lambda row: where(int(rows[row])), written=True)
        return chunk, items[-1].as_py()


LAYOUTS = {"long": Delimited, "wide": Wide, "jester": Jester, "netflix": Netflix}
