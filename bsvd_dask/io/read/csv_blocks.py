"""Splitting a block of delimited text into columns, by one of two parsers.

Arrow's CSV reader is fast, and takes regular blocks. It does not know line numbers, so a block
with blank or ragged rows, line breaks in cells or any error goes to Python's `csv` module.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bsvd_dask.errors import InputError
from bsvd_dask.io.read.dialect import Dialect, csv, split_lines
from bsvd_dask.io.read.text import LONGEST_LINE, TextFile
from bsvd_dask.io.spelling import TEXT, cast_or_none
from bsvd_dask.io.spreadsheets import unescape_formulas

DICTIONARY = pa.dictionary(pa.int32(), pa.binary())
_STEP_BYTES = 2**20


class ParsedBlock(NamedTuple):
    """The result of `parse_with_python`."""

    columns: dict[int, pa.Array]  # by position
    lines: list[int]  # each row's line within the block, from 0
    unfinished: bytes  # a last record whose quote is still open, to be read with the next block


def _decoded(column: pa.Array, text: TextFile) -> pa.Array:
    """A column of type `DICTIONARY` with its distinct cells as text. Others stay as they are."""
    if column.type != DICTIONARY:
        return column
    if (cells := cast_or_none(column.dictionary, pa.string())) is None:
        cells = pa.array(map(text.to_utf8, column.dictionary.to_pylist())).cast(pa.string())
    return pa.DictionaryArray.from_arrays(column.indices, cells, safe=False)


def parse_with_arrow(
    data: bytes, dialect: Dialect, types: Mapping[int, pa.DataType]
) -> dict[int, pa.Array]:
    """The columns at the positions in `types`. Raises `ValueError` if the block is not regular."""
    double_colon = dialect.separator == "::"  # read as colons, with an empty column between
    quoted = not double_colon and b'"' in data
    if quoted and (data.count(b'"') % 2 or f'{dialect.separator} "'.encode() in data):
        raise ValueError("irregular quotes")
    if dialect.separator == " " and b"\t" in data:
        raise ValueError("tabs among spaces")
    step = 2 if double_colon else 1
    width = max(dialect.width, len(dialect.sample[0]) if dialect.sample else 0)
    names = [str(n) for n in range(step * (width - 1) + 1)]
    must_be_empty = [name for n, name in enumerate(names) if n % step or n >= step * dialect.width]
    column_types = {str(step * n): kind for n, kind in types.items()}
    column_types |= dict.fromkeys(must_be_empty, pa.null())
    # Small steps keep the parser's buffers in the cache. They could cut a quoted cell, though, and
    # each would build its own dictionary of text ids.
    in_steps = not quoted and list(types.values()).count(DICTIONARY) <= 1
    step_bytes = _STEP_BYTES if in_steps else len(data) + 1
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=step_bytes, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.separator[0], quote_char='"' if quoted else False
        ),
        pyarrow.csv.ConvertOptions(
            column_types=column_types, include_columns=list(column_types), null_values=[""]
        ),
    )
    if quoted and len(table) != data.count(b"\n") + (not data.endswith(b"\n")):
        raise ValueError("a quote may have swallowed lines")
    return {n: _decoded(table[str(step * n)].combine_chunks(), dialect.text) for n in types}


def parse_with_python(
    data: bytes, dialect: Dialect, positions: Iterable[int], offset: int, lines_before: int = 0
) -> ParsedBlock:
    """The columns at `positions` as text, or an error that names the line.

    The block starts `lines_before` lines above the line at `offset` of the file.
    """
    raw_lines = dialect.text.to_utf8(data).splitlines(keepends=True)
    decoded = (line.decode(errors="surrogateescape") for line in raw_lines)
    reader = split_lines(decoded, dialect.separator)
    cells: dict[int, list[str]] = {n: [] for n in positions}
    lines: list[int] = []
    line, unfinished, text, width = 0, b"", dialect.text, dialect.width

    def in_file(line_in_block: int) -> int:
        return text.line_at(offset) - lines_before + line_in_block

    try:
        for row in reader:
            if "".join(row).strip():
                if len(row) < width or "".join(row[width:]).strip():
                    raise InputError(
                        f"{text.name}, line {in_file(line)}: {len(row)} cell(s), where the table "
                        f"has {width}, separated by {dialect.separator_name}: "
                        f"{raw_lines[line].decode(errors='replace').strip()[:60]!r}. Complete or "
                        "remove the line, or put quotes around a cell that holds the separator."
                    )
                for n, column in cells.items():
                    column.append(row[n])
                lines.append(line)
            line = reader.line_num
    except csv.Error as error:
        unfinished = b"".join(raw_lines[line:])
        if "end of data" not in str(error) or len(unfinished) > LONGEST_LINE:
            raise unclosed_quote(text.name, in_file(line)) from None
    try:
        columns = {n: pa.array(column, TEXT) for n, column in cells.items()}
    except UnicodeEncodeError as error:
        bad_row = next(c.index(error.object) for c in cells.values() if error.object in c)
        raise text.wrong_encoding(in_file(lines[bad_row])) from None
    return ParsedBlock(columns, lines, unfinished)


def parse_whole(dialect: Dialect) -> list[pa.Array]:
    """Every column of a file, as trimmed text."""
    text, data, positions = dialect.text, dialect.text.read(), range(dialect.width)
    try:
        columns = parse_with_arrow(data, dialect, dict.fromkeys(positions, TEXT))
    except ValueError:  # the slow parser then finds the line, or copes
        columns, _, unfinished = parse_with_python(data, dialect, positions, text.start)
        if unfinished:
            lines_above = data.count(b"\n") - unfinished.count(b"\n")
            raise unclosed_quote(text.name, text.line_at(text.start) + lines_above) from None
    return [unescape_formulas(pc.utf8_trim_whitespace(column)) for column in columns.values()]


def unclosed_quote(name: str, line: int) -> InputError:
    """The error for a record whose quotes do not pair up."""
    return InputError(
        f"{name}, line {line}: a quote opens a cell and does not close at its end. Close it, and "
        'write a quote inside a cell as "".'
    )
