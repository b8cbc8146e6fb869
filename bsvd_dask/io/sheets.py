"""Workbooks. A sheet becomes delimited text, so that both follow one set of rules."""

import csv
import io
import warnings
import zipfile
from dataclasses import replace
from itertools import islice
from typing import Any

from bsvd_dask.io.files import File, check_unpacked
from bsvd_dask.io.options import Options
from bsvd_dask.io.roles import count_known_names


def _cell(value: Any) -> str:
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        value = int(value)
    return "" if value is None else " ".join(str(value).splitlines())  # a row stays one line


def _choose_sheet(book: Any, file: File, options: Options) -> Any:
    tops = {}
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # writers often state them wrongly, and openpyxl would obey
        rows = [list(map(_cell, row)) for row in islice(sheet.values, 200)]
        if any(map(any, rows)):
            tops[sheet] = rows
    headed = [s for s, rows in tops.items() if any(count_known_names(r, options) > 1 for r in rows)]
    sheets = headed or list(tops) or book.worksheets[:1]
    if len(sheets) > 1:
        raise ValueError(
            f"{file.name} has several sheets that could hold the ratings: "
            f"{', '.join(sheet.title for sheet in sheets)}. Save the right one as its own file."
        )
    return sheets[0]


def sheet_as_text(file: File, options: Options) -> File:
    """The sheet with the ratings as UTF-8 text with tabs, a line for each row."""
    import openpyxl  # slow to import, and seldom needed

    stream, lines = file.read(), []
    try:
        members = zipfile.ZipFile(stream).infolist()
        check_unpacked(file.name, sum(member.file_size for member in members), file.size)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # about styles and other unread parts
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            for row in _choose_sheet(book, file, options).values:
                lines.append(list(map(_cell, row)))
                while lines[-1] and not lines[-1][-1]:
                    lines[-1].pop()
    except (zipfile.BadZipFile, KeyError, SyntaxError, OSError) as error:
        raise ValueError(f"{file.name} is not a whole xlsx workbook. Save it again.") from error
    width = max(map(len, lines), default=0)
    check_unpacked(file.name, width * len(lines), file.size)
    text = io.StringIO()
    csv.writer(text, "excel-tab").writerows(row + [""] * (width - len(row)) for row in lines)
    return replace(file, content=text.getvalue().encode())
