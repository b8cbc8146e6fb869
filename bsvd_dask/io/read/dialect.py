"""Sniffing delimited text: its separator, the lines above the table, its header and its layout."""

import importlib.util
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, NamedTuple

from bsvd_dask.errors import InputError
from bsvd_dask.io.cells import NULL_WORDS, is_number
from bsvd_dask.io.kinds import SAMPLE_ROWS
from bsvd_dask.io.options import ROLES, Options
from bsvd_dask.io.read.text import LONGEST_LINE, TextFile
from bsvd_dask.io.read.wide import JESTER_MISSING
from bsvd_dask.io.roles import are_placeholders, count_known_names

SEPARATORS = {
    "::": "'::'",
    "\t": "tabs",
    ";": "semicolons",
    "|": "pipes",
    ",": "commas",
    " ": "spaces",
}
_HEAD_LINES = 1024
_WORD = re.compile(r"[^\W\d_]+")
DIGIT = re.compile(r"\d")

Row = list[str]


def _private_csv_module() -> ModuleType:
    """A second instance of Python's CSV parser, so that its limit on a cell is ours alone."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(LONGEST_LINE)
    return module


csv = _private_csv_module()


@dataclass(frozen=True)
class Dialect:
    """How to read one file of delimited text."""

    separator: str
    layout: str  # long, wide, jester or netflix
    text: TextFile  # which starts at the first row of data
    names: Sequence[str] | None  # the header
    width: int  # the number of columns, without empty ones that a trailing separator makes
    sample: list[Row]  # the first rows of data

    @property
    def separator_name(self) -> str:
        return SEPARATORS.get(self.separator, self.separator)

    def sample_columns(self) -> list[list[str]]:
        """The sample's cells, column by column."""
        return [[row[n] for row in self.sample if len(row) > n] for n in range(self.width)]

    def skipped_data_row(self) -> bool:
        """Whether the last line that `skip_rows` left out has the form of the rows below it."""
        rows = [record.cells for record in _sample([self.text.last_skipped], self.separator)]
        shapes = [list(map(is_number, row[2:])) for row in rows + self.sample[:1]]
        return len(shapes) == 2 and shapes[0] == shapes[1] and self.names is None


class _Record(NamedTuple):
    """A row that is not blank. A quoted line break makes it span several lines."""

    first_line: int
    next_line: int
    cells: Row


def split_lines(
    lines: Iterable[str], separator: str, *, strict: bool = True, quotechar: str | None = '"'
) -> Any:
    """A `csv.reader` for any of the separators."""
    if separator == "::":
        lines = (line.replace("::", "\x1f") for line in lines)
        separator, quotechar = "\x1f", None
    elif separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    return csv.reader(
        lines, delimiter=separator, quotechar=quotechar, skipinitialspace=True, strict=strict
    )


def _sample(lines: Sequence[str], separator: str) -> list[_Record]:
    """The first records, as far as they can be parsed."""
    reader, first_line, records = split_lines(lines, separator, strict=False), 0, list[_Record]()
    with suppress(csv.Error):
        while len(records) < SAMPLE_ROWS and (cells := next(reader, None)) is not None:
            if any(cells := [cell.strip() for cell in cells]):
                records.append(_Record(first_line, reader.line_num, cells))
            first_line = reader.line_num
    return records


def _trimmed(row: Row) -> Row:
    """A row without the empty cells at its end."""
    return row[: max(n for n, cell in enumerate(row, 1) if cell)]


def _usual_width(rows: Sequence[Row]) -> int:
    """The commonest number of cells above one. Of equally common ones, that of the lowest row."""
    widths = Counter(len(row) for row in reversed(rows) if len(row) > 1)
    return widths.most_common(1)[0][0] if widths else 1


def _choose_separator(lines: Sequence[str], options: Options) -> str:
    """The separator that gives a table wide enough, then a known header, then the most rows."""

    def score(separator: str) -> tuple[bool, bool, float]:
        rows = [record.cells for record in _sample(lines, separator)]
        width = _usual_width(rows)
        regular = [row for row in rows if len(row) == width > 1]
        is_table = width >= len(options.required_roles) and 4 * len(regular) >= len(rows)
        has_header = len(regular) > 1 and any(count_known_names(r, options) > 1 for r in regular)
        # Titles, names and dates hold spaces too, so spaces need to fit far better.
        return is_table, has_header, len(regular) / (2 if separator == " " else 1)

    sampled = "".join(lines)
    return max([s for s in SEPARATORS if s in sampled] or ["\t"], key=score)


def _is_preamble(row: Row, width: int, separator: str) -> bool:
    """Whether a row above a table of `width` columns is surely a title, a comment or a count."""
    filled = [cell for cell in row if cell]
    if row[0] in ("#", "%"):
        return True
    if len(_trimmed(row)) == width:
        return False
    if row[0].startswith(("# ", "%")):
        return True
    if len(filled) == 1:
        return not is_number(filled[0]) or (width > 2 and len(_trimmed(row)) == 1)
    if separator == " ":
        return len(row) > width + 1 and 2 * sum(map(is_number, row)) < len(row) - 2
    is_label = len(_trimmed(row)) < min(width, 3) and any(" " in c or ":" in c for c in filled)
    is_sentence = any(len(_WORD.findall(cell)) > 3 for cell in row) and not is_number(filled[-1])
    return _WORD.search(filled[0]) is not None and (is_label or (is_sentence and len(row) != width))


def _numeric_column(rows: Sequence[Row], n: int) -> list[float] | None:
    """Column `n` of the rows as numbers, or None if it holds anything but numbers and nulls."""
    cells = [row[n] for row in rows if len(row) > n and row[n].lower() not in NULL_WORDS]
    return [float(c.replace(",", ".")) for c in cells] if all(map(is_number, cells)) else None


def _is_header(row: Row, below: Sequence[Row]) -> bool:
    """Whether `row` has no number, and a name above each column whose cells all have digits."""
    are_names = []
    for n, name in enumerate(row):
        cells = [r[n] for r in below if len(r) > n and r[n].lower() not in NULL_WORDS]
        if cells and all(map(DIGIT.search, cells)) and name.lower() not in NULL_WORDS:
            # In a pair, B00X above 1234 is an id. In a wider table, q1 above numbers is a name.
            is_above_numbers = len(row) > 2 and all(map(is_number, cells))
            are_names.append(is_above_numbers or not DIGIT.search(name))
    return bool(are_names) and all(are_names) and not any(map(is_number, row))


def _is_header_of_numbers(row: Row, below: Sequence[Row], options: Options) -> bool:
    """Whether a row such as 0,1,2 or user,101,102,103 names columns."""
    if len(row) > 2 and (count_known_names(row[:1], options) or not row[0]):
        columns = [_numeric_column(below, n) for n in range(1, len(row))]
        if all(column is not None and max(column, default=0) <= 100 for column in columns):
            return True  # of a wide table
    if not are_placeholders(row) or not below:
        return False
    if not row[0].isdecimal():
        return True
    # User 0 may also have given item 1 the rating 2. Then more ratings of user 0 would follow.
    following = below[0]
    continues = following[0] == "0" and all(cell.isdecimal() for cell in following[1:3])
    is_rating = continues and len(row) < len(ROLES) and following[1:2] not in (["0"], ["1"])
    return not is_rating


def _find_table(rows: Sequence[Row], separator: str, options: Options) -> tuple[int, bool]:
    """The position of the table's first row, and whether that row is a header."""
    width = _usual_width(rows)
    if options.layout != "wide":
        best, most_known = None, 1
        for n, row in enumerate(rows):
            if len(row) >= width > 2 and any(map(is_number, row[2:4])):
                break
            if (known := count_known_names(row, options)) > most_known:
                best, most_known = n, known
        if best is not None:
            return best, True
    first = next((n for n, row in enumerate(rows) if not _is_preamble(row, width, separator)), 0)
    row, below = rows[first], rows[first + 1 :]
    if options.skip_rows == 0 and all(map(is_number, row)):  # the caller vouches for the row
        return first, False
    numbered = separator not in (" ", "::") and _is_header_of_numbers(row, below, options)
    return first, numbered or _is_header(row, below)


def _is_jester(rows: Sequence[Row]) -> bool:
    """Whether most rows start with the number of their ratings, as the Jester data set's do."""

    def starts_with_count(row: Row) -> bool:
        if not all(map(is_number, row)):
            return False
        count, *values = (float(cell.replace(",", ".")) for cell in row)
        return count == sum(value != JESTER_MISSING for value in values)

    wide_enough = len(_trimmed(rows[0])) > len(ROLES) + 2
    return wide_enough and 2 * sum(starts_with_count(_trimmed(row)) for row in rows) > len(rows)


def _has_row_names(dialect: Dialect, first_line: str) -> bool:
    """Whether rows start with a name that has no header cell, as R's write.table gives them."""
    rows = dialect.sample
    if {len(row) for row in rows} != {dialect.width + 1} or not any(row[-1] for row in rows):
        return False
    labels = [row[0] for row in rows]
    is_numbered = len(rows) > 1 and labels == [str(n) for n in range(1, len(rows) + 1)]
    is_quoted = first_line.startswith('"') and len(set(labels)) == len(labels)
    return is_numbered or is_quoted or dialect.layout == "wide"


def _is_count_line(first: Row, below: Sequence[Row]) -> bool:
    """Whether a row may give the table's size as "users items ratings"."""
    ratings = _numeric_column(below, 2) or []
    is_scale = len(ratings) >= 10 and max(ratings) <= 10
    if not is_scale or len(first) != 3 or not all(map(str.isdecimal, first)):
        return False
    return int(first[2]) > max(2 * max(ratings), len(below) - 1)


def _refuse_unclear_first_row(dialect: Dialect) -> None:
    """Refuse a first row that may be a count or a sentence above a table with no header."""
    first, *below = dialect.sample
    lower_half = below[len(below) // 2 :]
    is_prose = len(lower_half) > 1 and any(
        " " in cell and _WORD.search(cell) and _numeric_column(lower_half, n)
        for n, cell in enumerate(first)
    )
    if is_prose or len(first) < dialect.width or _is_count_line(first, below):
        line = dialect.text.line_at(dialect.text.start)
        raise InputError(
            f"{dialect.text.name}, line {line}: {' '.join(first)[:60]!r} is not like the rows "
            f"below it. Give the number of lines above the table: skip_rows={line} if this is the "
            f"last of them, or skip_rows={line - 1} if it is a rating.",
            "skip_rows",
        )


def sniff(text: TextFile, options: Options) -> Dialect:
    """Find the dialect from the first lines of a file that is not blank."""
    head = text.head(_HEAD_LINES)
    lines = [line.data.decode(errors="replace") for line in head]
    if stated := re.match(r'"?sep=(.)"?\s*$', lines[0], re.IGNORECASE):  # Excel's convention
        lines[0] = "\n"
    if re.match(r"\s*\d+:[ \t]*[\r\n]", "".join(lines[:20])):
        rows = [record.cells for record in _sample(lines, ",")]
        return Dialect(",", "netflix", text, None, _usual_width(rows), rows)

    separator = stated[1] if stated else _choose_separator(lines, options)
    if not (records := _sample(lines, separator)):
        raise InputError(f"{text.name} is empty at its start: no row has a cell. Check the file.")
    rows = [record.cells for record in records]
    first, has_header = _find_table(rows, separator, options)
    layout = "wide" if options.layout == "wide" else "long"
    if not has_header and options.layout != "long" and _is_jester(rows[first:]):
        layout = "jester"

    if not has_header and layout != "wide":
        sample, width = rows[first:], _usual_width(rows[first:])
        while width > 3 and not any(len(row) >= width and row[width - 1] for row in sample):
            width -= 1
        body = replace(text, start=head[records[first].first_line].offset)
        dialect = Dialect(separator, layout, body, None, width, sample)
        if options.skip_rows is None:
            _refuse_unclear_first_row(dialect)
        return dialect

    names = _trimmed(rows[first])
    if separator == " " and names[0] in ("#", "%"):  # a header that is written as a comment
        names = names[1:]
    below = records[first].next_line
    body = replace(text, start=head[below].offset if below < len(head) else 2**63)
    dialect = Dialect(separator, layout, body, names, len(names), rows[first + 1 :])
    if _has_row_names(dialect, "".join(lines[below : below + 1])):
        return replace(dialect, names=["", *names], width=len(names) + 1)
    return dialect
