"""Cutting a block of delimited text into columns: quickly with Arrow, or line by line.

Arrow reads regular blocks. Whatever it cannot vouch for goes to the `csv` module, which knows
physical lines: blank and ragged rows, line breaks in cells, and every error.
"""

import csv
from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa
import pyarrow.csv

from bsvd_dask.io.dialect import SEPARATORS, Dialect, split_lines
from bsvd_dask.io.ids import TEXT
from bsvd_dask.io.lines import LONGEST_LINE, Text

CODED = pa.dictionary(pa.int32(), pa.string())


class Columns(NamedTuple):
    """The wanted columns of a block."""

    cells: dict[int, pa.Array]
    lines: list[int]  # each row's line within the block, from 0; empty after a quick cut
    rest: bytes = b""  # a last record whose quote is still open


def cut_quickly(block: bytes, dialect: Dialect, wanted: Mapping[int, pa.DataType]) -> Columns:
    """Cut a regular block. Raises `ValueError` for any other."""
    doubled = dialect.separator == "::"  # read as colons, with an empty column between each two
    quoted = not doubled and b'"' in block
    if quoted and (block.count(b'"') % 2 or f'{dialect.separator} "'.encode() in block):
        raise ValueError("irregular quotes")
    if dialect.separator == " " and b"\t" in block:
        raise ValueError("tabs among spaces")
    step = 1 + doubled
    width = max(dialect.width, len(dialect.sample[0]) if dialect.sample else 0)
    names = [str(n) for n in range(step * (width - 1) + 1)]
    empty = {
        name: pa.null() for n, name in enumerate(names) if n % step or n >= step * dialect.width
    }
    types = {str(step * n): kind for n, kind in wanted.items()} | empty
    table = pyarrow.csv.read_csv(
        pa.BufferReader(block),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.separator[0], quote_char='"' if quoted else False
        ),
        pyarrow.csv.ConvertOptions(
            column_types=types, include_columns=list(types), null_values=[""]
        ),
    )
    if quoted and len(table) != block.count(b"\n") + (not block.endswith(b"\n")):
        raise ValueError("a quote may have swallowed lines")
    return Columns({n: table[str(step * n)].combine_chunks() for n in wanted}, [])


def cut_carefully(
    block: bytes, dialect: Dialect, wanted: Mapping[int, pa.DataType], text: Text, offset: int
) -> Columns:
    """Cut any block, which starts at `offset` of `text`, or say which line is wrong."""
    raw = block.splitlines(keepends=True)
    reader = split_lines((line.decode(errors="surrogateescape") for line in raw), dialect.separator)
    columns: dict[int, list[str]] = {n: [] for n in wanted}
    lines: list[int] = []
    line, rest, width = 0, b"", dialect.width

    def wrong(cause: str) -> ValueError:
        return ValueError(f"{text.file.name}, line {text.line_at(offset) + line}: {cause}")

    try:
        for cells in reader:
            if "".join(cells).strip():
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise wrong(
                        f"{len(cells)} cell(s), where the table has {width}, separated by "
                        f"{SEPARATORS.get(dialect.separator, dialect.separator)}. Complete or "
                        "remove the line, or put quotes around a cell that holds the separator."
                    )
                for n, column in columns.items():
                    column.append(cells[n])
                lines.append(line)
            line = reader.line_num
    except csv.Error as error:
        rest = b"".join(raw[line:])
        if "end of data" not in str(error) or len(rest) > LONGEST_LINE:
            raise open_quote(text, offset + len(block) - len(rest)) from None
    try:
        return Columns({n: pa.array(column, TEXT) for n, column in columns.items()}, lines, rest)
    except UnicodeError as error:
        row = next(c.index(error.args[1]) for c in columns.values() if error.args[1] in c)
        raise text.undecodable(text.line_at(offset) + lines[row]) from None


def open_quote(text: Text, offset: int) -> ValueError:
    """The error for a record at `offset` whose quotes do not pair up."""
    return ValueError(
        f"{text.file.name}, line {text.line_at(offset)}: a quote opens a cell and does not close "
        'at its end. Close it, and write a quote inside a cell as "".'
    )
