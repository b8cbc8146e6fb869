"""Reading Excel workbooks. A sheet becomes delimited text, so that both follow one set of rules."""

import csv
import io
import re
import warnings
import zipfile
from itertools import islice
from typing import TYPE_CHECKING

from bsvd_dask.errors import InputError
from bsvd_dask.io.options import Options
from bsvd_dask.io.read.files import File, check_unpacked
from bsvd_dask.io.roles import count_known_names
from bsvd_dask.io.spreadsheets import FORMULA

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.worksheet.worksheet import Worksheet

_EXACT_BELOW = 10**15  # Excel keeps 15 digits of a number


def _is_long_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) >= _EXACT_BELOW


def _cell_as_text(value: object, long_numbers_are_cut: bool) -> str:
    if value is None:
        return ""
    if isinstance(value, str):  # a row stays one line, and an apostrophe stays in the text
        return re.sub(FORMULA, r"'\1", " ".join(value.splitlines()))
    is_inexact = isinstance(value, float) and abs(value) >= 2**53
    if is_inexact or (long_numbers_are_cut and _is_long_number(value)):
        return f"{value:.14E}"  # as Excel exports it, so that it is refused as an id
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    return str(value)


def _choose_sheet(book: "Workbook", name: str, options: Options) -> "Worksheet":
    """The one sheet with a header of known names, or else the one that is not empty."""
    filled, with_header = [], []
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # writers often state them wrongly, and openpyxl would obey
        rows = list(islice(sheet.values, 200))
        if any(cell not in (None, "") for row in rows for cell in row):
            filled.append(sheet)
        if any(count_known_names(row, options) > 1 for row in rows):
            with_header.append(sheet)
    sheets = with_header or filled or book.worksheets[:1]
    if len(sheets) > 1:
        raise InputError(
            f"{name} has several sheets that could hold the ratings: "
            f"{', '.join(sheet.title for sheet in sheets)}. Save the right one as its own file."
        )
    return sheets[0]


def _read_rows(file: File, options: Options) -> list[list[object]]:
    """The rows of the sheet with the ratings, without the empty cells at their ends."""
    import openpyxl  # slow to import, and seldom needed

    stream, rows = io.BytesIO(file.read()), []
    try:
        members = zipfile.ZipFile(stream).infolist()
        check_unpacked(file.name, sum(member.file_size for member in members), file.size)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # about styles and other unread parts
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            for values in _choose_sheet(book, file.name, options).values:
                rows.append(list(values))
                while rows[-1] and rows[-1][-1] in (None, ""):
                    rows[-1].pop()
    except (zipfile.BadZipFile, KeyError, SyntaxError, OSError) as error:
        raise InputError(
            f"{file.name} is not a whole xlsx workbook. Save it again or, if it is a zip of "
            "ratings, end its name in .zip."
        ) from error
    return rows


def sheet_as_text(file: File, options: Options) -> File:
    """The sheet with the ratings as UTF-8 text with tabs, a line for each row."""
    rows = _read_rows(file, options)
    width = max(map(len, rows), default=0)
    check_unpacked(file.name, width * len(rows), file.size)
    # Other programs store a sixteenth digit. Excel sets it to zero.
    cut = all(cell % 10 == 0 for row in rows for cell in row if _is_long_number(cell))  # type: ignore[operator]
    text = io.StringIO()
    csv.writer(text, "excel-tab").writerows(
        [_cell_as_text(cell, cut) for cell in row] + [""] * (width - len(row)) for row in rows
    )
    return File.from_bytes(text.getvalue().encode(), file.name)
