"""Splitting a block of delimited text into columns, by one of two parsers.

Arrow's CSV reader is fast, and takes regular blocks. It does not know line numbers, so a block
with blank or ragged rows, line breaks in cells or any error goes to Python's `csv` module.

Many logs are written without quoting, and a title in them may start with a quote. So a line whose
quotes break the rules of CSV, or would swallow other rows, is taken as it stands if it is a row.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bsvd_dask.errors import InputError
from bsvd_dask.io.cells import Where
from bsvd_dask.io.read.dialect import DIGIT, Dialect, Row, csv, split_lines
from bsvd_dask.io.read.text import LONGEST_LINE, Block, TextFile
from bsvd_dask.io.spelling import TEXT, cast_or_none
from bsvd_dask.io.spreadsheets import unescape_formulas

DICTIONARY = pa.dictionary(pa.int32(), pa.binary())
_STEP_BYTES = 2**20


def _decoded(column: pa.Array, text: TextFile) -> pa.Array:
    """A column of type `DICTIONARY` with its distinct cells as text. Others stay as they are."""
    if column.type != DICTIONARY:
        return column
    if (cells := cast_or_none(column.dictionary, pa.string())) is None:
        cells = pa.array(map(text.to_utf8, column.dictionary.to_pylist())).cast(pa.string())
    return pa.DictionaryArray.from_arrays(column.indices, cells, safe=False)


def _quotes_enclose_cells(data: bytes, separator: str) -> bool:
    """Whether each quote opens a cell, closes one, or is doubled."""
    codes = np.frombuffer(b"".join([b"\n", data, b"\n"]), np.uint8)
    quotes, is_border = np.flatnonzero(codes == ord('"')), np.zeros(256, bool)
    is_border[list(f'{separator}"\r\n'.encode())] = True
    outside = codes[quotes[::2] - 1], codes[quotes[1::2] + 1]
    return len(quotes) % 2 == 0 and all(is_border[each].all() for each in outside)


def parse_with_arrow(
    data: bytes, dialect: Dialect, types: Mapping[int, pa.DataType]
) -> dict[int, pa.Array]:
    """The columns at the positions in `types`. Raises `ValueError` if the block is not regular."""
    double_colon = dialect.separator == "::"  # read as colons, with an empty column between
    quoted = not double_colon and b'"' in data
    if quoted and not _quotes_enclose_cells(data, dialect.separator):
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


def _fits(row: Row, width: int) -> bool:
    return len(row) >= width and not "".join(row[width:]).strip()


def _records(
    lines: Sequence[str], dialect: Dialect, is_last: bool
) -> Iterator[tuple[int, Row | None]]:
    """Each record's first line and its cells, which are None where a quote is not closed."""
    separator, width, first = dialect.separator, dialect.width, 0
    columns = enumerate(dialect.sample_columns())
    with_digits = [n for n, cells in columns if all(map(DIGIT.search, cells))]

    def plain_row(line: str) -> Row | None:
        row: Row = next(split_lines([line], separator, quotechar=None), [])
        return row if _fits(row, width) else None

    def are_rows(others: Sequence[str]) -> bool:
        rows = filter(None, map(plain_row, others))
        n_rows = sum(all(DIGIT.search(row[n]) for n in with_digits) for row in rows)
        return 2 * n_rows > sum(bool(line.strip()) for line in others)

    while (start := first) < len(lines):
        reader = split_lines(map(lines.__getitem__, range(start, len(lines))), separator)
        try:
            for row in reader:
                end = start + reader.line_num
                if end > first + 1 and plain_row(lines[first]) and are_rows(lines[first + 1 : end]):
                    break
                fits = len(row) == width or separator == "," or _fits(row, width)
                yield first, row if fits else plain_row(lines[first]) or row
                first = end
            else:
                return
        except csv.Error as error:
            if "end of data" in str(error) and not is_last:
                yield first, None
        # With commas, quoting is the rule, and an open quote is more likely a damaged cell.
        is_damaged = separator == "," and lines[first].count('"') % 2
        yield first, None if is_damaged else plain_row(lines[first])
        first += 1


def parse_with_python(
    block: Block, dialect: Dialect, positions: Iterable[int], is_last: bool
) -> tuple[dict[int, pa.Array], Where, Block]:
    """The columns at `positions` as text, and their rows' places, or an error that names the line.

    The third result is a last record whose quote is still open, to be read with the next block.
    """
    text, width = dialect.text, dialect.width
    lines = [
        line.decode(errors="surrogateescape") for line in text.to_utf8(block.data).splitlines(True)
    ]
    cells: dict[int, list[str]] = {n: [] for n in positions}
    numbers, rest = list[int](), b""

    def place(line: int) -> str:
        return f"{text.name}, line {text.line_at(block.offset) + line}"

    for line, row in _records(lines, dialect, is_last):
        if row is None:
            rest = b"".join(block.data.splitlines(keepends=True)[line:])
            if is_last or len(rest) > LONGEST_LINE:
                raise InputError(
                    f"{place(line)}: a quote opens a cell and does not close at its end. Close "
                    'it, and write a quote inside a cell as "".'
                )
            break
        if "".join(row).strip():
            if len(row) != width and not _fits(row, width):
                raise InputError(
                    f"{place(line)}: {len(row)} cell(s), where the table has {width}, separated "
                    f"by {dialect.separator_name}: {lines[line].strip()[:60]!r}. Complete or "
                    "remove the line, or put quotes around a cell that holds the separator."
                )
            for n, column in cells.items():
                column.append(row[n])
            numbers.append(line)
    try:
        columns = {n: pa.array(column, TEXT) for n, column in cells.items()}
    except UnicodeEncodeError as error:
        bad_row = next(c.index(error.object) for c in cells.values() if error.object in c)
        raise text.wrong_encoding(text.line_at(block.offset) + numbers[bad_row]) from None
    offset = block.offset + len(block.data) - len(rest)
    return columns, lambda row: place(numbers[row]), Block(offset, rest)


def parse_whole(dialect: Dialect) -> list[pa.Array]:
    """Every column of a file, as trimmed text."""
    block, positions = Block(dialect.text.start, dialect.text.read()), range(dialect.width)
    try:
        columns = parse_with_arrow(block.data, dialect, dict.fromkeys(positions, TEXT))
    except ValueError:  # the slow parser then finds the line, or copes
        columns, _, _ = parse_with_python(block, dialect, positions, is_last=True)
    return [unescape_formulas(pc.utf8_trim_whitespace(column)) for column in columns.values()]
