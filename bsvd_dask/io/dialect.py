"""What the first lines of delimited text show: the separator, the header and the layout."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from bsvd_dask.io.cells import NOTHING, NUMBER
from bsvd_dask.io.lines import LONGEST_LINE
from bsvd_dask.io.options import Options
from bsvd_dask.io.roles import ROLES, count_known_names
from bsvd_dask.io.wide import JESTER_MISSING

SEPARATORS = {
    "::": "'::'",
    "\t": "tabs",
    ";": "semicolons",
    "|": "pipes",
    ",": "commas",
    " ": "spaces",
}
_NOTHING = set(NOTHING.to_pylist())
_RECORDS = 200

csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))


@dataclass(frozen=True)
class Dialect:
    """How to read one file of delimited text."""

    separator: str
    layout: str  # long, wide, jester or netflix
    start: int  # the offset of the first line of data
    names: list[str] | None
    width: int  # columns, not counting empty ones that only a trailing separator makes
    sample: list[list[str]]  # the first rows of data


def split_lines(lines: Iterable[str], separator: str, *, strict: bool = True) -> Any:
    """A `csv.reader` for any of the separators."""
    options: dict[str, Any] = {"delimiter": separator, "skipinitialspace": True, "strict": strict}
    if separator == "::":
        lines = (line.replace("::", "\x1f") for line in lines)
        options |= {"delimiter": "\x1f", "quoting": csv.QUOTE_NONE}
    elif separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    return csv.reader(lines, **options)


def _records(lines: list[str], separator: str) -> Iterator[tuple[int, int, list[str]]]:
    """The lines at which each record that is not blank starts and stops, and its cells."""
    reader, start = split_lines(lines, separator, strict=False), 0
    with suppress(csv.Error):
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield start, reader.line_num, cells
            start = reader.line_num


def is_number(cell: str) -> bool:
    """Whether a cell is a number as people write them."""
    return re.match(NUMBER, cell) is not None


def _filled(cells: list[str]) -> int:
    """How many cells there are, up to the last that is not empty."""
    return max(n for n, cell in enumerate(cells, 1) if cell)


def _usual_width(rows: list[list[str]]) -> tuple[int, int]:
    """The commonest width above one, and how many rows have it."""
    widths = Counter(len(cells) for cells in reversed(rows) if len(cells) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)


def _choose_separator(lines: list[str], options: Options) -> str:
    def merit(separator: str) -> tuple[bool, bool, float]:
        rows = [cells for *_, cells in islice(_records(lines, separator), _RECORDS)]
        width, count = _usual_width(rows)
        named = any(count_known_names(cells, options) > 1 for cells in rows if len(cells) == width)
        usual = width >= (2 if options.pairs else 3) and 4 * count >= len(rows)
        # Titles, names and dates hold spaces too, so these need to fit far better.
        return usual, named and count > 1, count / 2 if separator == " " else count

    return max(SEPARATORS, key=merit)


def _is_title(cells: list[str], width: int) -> bool:
    """Whether a row above a table that has no usual header is surely no part of it."""
    filled = [cell for cell in cells if cell]
    if cells[0] in ("#", "%"):
        return True
    if cells[0].startswith(("# ", "%")):
        return _filled(cells) != width
    wordy = re.search(r"[^\W\d_]", filled[0]) is not None
    if len(filled) == 1:
        return wordy and width > 1
    return wordy and _filled(cells) < min(width, 3) and any(" " in c or ":" in c for c in filled)


def _is_header(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a row has no number, and has a word where the rows below have numbers."""
    if any(map(is_number, cells)):
        return False
    return any(
        cell.lower() not in _NOTHING
        and (n > 1 or not re.search(r"\d", cell))  # B00X above 1234 is an id, not a name
        and (column := [row[n] for row in below if len(row) > n and row[n]])
        and all(is_number(value) or value.lower() in _NOTHING for value in column)
        and any(map(is_number, column))
        for n, cell in enumerate(cells)
    )


def _find_header(rows: list[list[str]], width: int, options: Options) -> tuple[int, bool]:
    """The position of the table's first row, and whether that is a header."""
    if options.layout != "wide":
        best, most = None, 1
        for n, cells in enumerate(rows):
            if len(cells) >= width > 2 and any(map(is_number, cells[2:4])):
                break
            if (known := count_known_names(cells, options)) > most:
                best, most = n, known
        if best is not None:
            return best, True
    first = next((n for n, cells in enumerate(rows) if not _is_title(cells, width)), 0)
    return first, _is_header(rows[first], rows[first + 1 :])


def _is_jester(rows: list[list[str]]) -> bool:
    def counted(cells: list[str]) -> bool:
        if not all(map(is_number, cells := cells[: _filled(cells)])):
            return False
        count, *values = (float(cell.replace(",", ".")) for cell in cells)
        return count == sum(value != JESTER_MISSING for value in values)

    return 2 * sum(map(counted, rows)) > len(rows)


def sniff(head: list[bytes], options: Options) -> Dialect | None:
    """The dialect of a file that begins with the lines `head`, or None if they are all blank."""
    lines = [line.decode(errors="replace").lstrip("\ufeff") for line in head]
    if stated := re.match(r'"?sep=(.)"?\s*$', lines[0], re.IGNORECASE):
        lines[0] = "\n"
    if re.match(r"\s*\d+:[ \t]*[\r\n]", "".join(lines[:20])):
        rows = [cells for *_, cells in islice(_records(lines, ","), _RECORDS)]
        return Dialect(",", "netflix", 0, None, _usual_width(rows)[0], rows)

    separator = stated[1] if stated else _choose_separator(lines, options)
    if not (records := list(islice(_records(lines, separator), _RECORDS))):
        return None
    rows = [cells for *_, cells in records]
    first, headed = _find_header(rows, _usual_width(rows)[0], options)
    jester = not headed and _filled(rows[first]) > len(ROLES) + 2 and _is_jester(rows[first:])
    layout = "jester" if jester and options.layout != "long" else "long"
    if options.layout == "wide" and not jester:
        layout, headed = "wide", True
    sample = rows[first + headed :]
    if headed and separator == " " and rows[first][0] in ("#", "%"):  # a header as a comment
        rows[first] = rows[first][1:]
    width = _filled(rows[first]) if headed else _usual_width(sample)[0]
    while not headed and width > 3 and not any(row[width - 1 : width] > [""] for row in sample):
        width -= 1
    top, below, _ = records[first]
    start = sum(map(len, head[: below if headed else top]))
    return Dialect(separator, layout, start, rows[first][:width] if headed else None, width, sample)


def starts_with_column_numbers(dialect: Dialect) -> bool:
    """Whether the first row is 0,1,2 and neither that user nor that item turns up below."""
    first, *below = dialect.sample or [[]]
    numbered = first == [str(n) for n in range(dialect.width)] and dialect.names is None
    strangers = all(row[0] != "0" and row[1:2] != ["1"] for row in below)
    return numbered and dialect.separator == "," and bool(below) and strangers
