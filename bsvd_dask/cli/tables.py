"""Writing a table of results: to standard output, or to a CSV, Parquet or xlsx file."""

import json
import os
import sys
from collections.abc import Callable, Iterable
from typing import IO, Any

import fsspec
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from bsvd_dask.cli.output import plain
from bsvd_dask.model.archive import check_writable, replacing
from bsvd_dask.ratings.files import list_files

_SHEET_ROWS, _CELL_CHARACTERS, _EXACT_DIGITS = 2**20, 32_767, 15


def _write_csv(table: pa.Table, stream: IO[bytes]) -> None:
    stream.write(",".join(table.column_names).encode() + b"\n")
    pyarrow.csv.write_csv(table, stream, pyarrow.csv.WriteOptions(include_header=False))


def _write_xlsx(table: pa.Table, stream: IO[bytes]) -> None:
    import xlsxwriter

    if len(table) >= _SHEET_ROWS:
        raise ValueError(
            f"A sheet holds under {_SHEET_ROWS:,} rows. Write .csv or .parquet instead."
        )
    options = {
        "constant_memory": True,
        "nan_inf_to_errors": True,
        "default_date_format": "yyyy-mm-dd hh:mm:ss",
    }
    with xlsxwriter.Workbook(stream, options) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, table.column_names)
        for row, cells in enumerate(_rows(table), 1):
            for column, cell in enumerate(cells):
                if isinstance(cell, int) and abs(cell) >= 10**_EXACT_DIGITS:
                    cell = str(cell)
                if not isinstance(cell, str):
                    sheet.write(row, column, cell)
                elif len(cell) <= _CELL_CHARACTERS:
                    sheet.write_string(row, column, cell)  # never a formula or a link
                else:
                    raise ValueError(
                        "An id is too long for a cell. Write .csv or .parquet instead."
                    )


def _rows(table: pa.Table) -> Iterable[tuple[Any, ...]]:
    """Python values, with a float32 as the short decimal that it stands for."""
    for batch in table.to_batches(2**14):
        columns = [
            c.cast(pa.string()).cast(pa.float64()) if c.type == pa.float32() else c for c in batch
        ]
        yield from zip(*(column.to_pylist() for column in columns), strict=True)


WRITERS: dict[str, Callable[[pa.Table, IO[bytes]], None]] = {
    ".csv": _write_csv,
    ".parquet": pyarrow.parquet.write_table,
    ".xlsx": _write_xlsx,
}


def suffix(path: str) -> str:
    """A path's ending, in lower case."""
    return "." + path.rpartition(".")[2].lower()


def identity(path: str) -> tuple[Any, str]:
    """What two spellings of one file have in common."""
    system, inner = fsspec.url_to_fs(path.rpartition("::")[2] if "://" in path else path)
    return type(system), os.path.realpath(inner) if "file" in system.protocol else inner


def check_out(out: str, inputs: list[str], endings: Iterable[str] | None = None) -> None:
    """Refuse a file that cannot be written, has the wrong ending, or is one of the `inputs`."""
    if endings is not None and suffix(out) not in endings:
        raise ValueError(f"{out} must end in one of {', '.join(endings)}.")
    check_writable(out)
    system, inner = fsspec.url_to_fs(out)
    if not system.exists(inner):
        return
    read = [file.system.unstrip_protocol(file.path) for file in list_files(inputs, None)[0]]
    for kind, path in map(identity, inputs + read):
        # `samefile` also sees through a file system that ignores case.
        local = "file" in system.protocol and kind is type(system) and system.exists(path)
        if os.path.samefile(path, inner) if local else (kind, path) == identity(out):  # noqa: PTH121
            raise ValueError(f"{out} is an input of this command. Choose another file to write.")


def write_table(table: pa.Table, out: str) -> None:
    """Write a file whole, or leave the old one."""
    with replacing(out) as stream:
        WRITERS[suffix(out)](table, stream)


def print_table(table: pa.Table, as_json: bool) -> None:
    """JSON, or else aligned columns on a terminal and CSV in a pipe."""
    names = table.column_names
    if as_json:
        json.dump([dict(zip(names, row, strict=True)) for row in _rows(table)], sys.stdout)
        print()
    elif sys.stdout.isatty():
        rows = [names, *(["" if c is None else plain(c) for c in row] for row in _rows(table))]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(map(str.rjust, row, widths)))
    else:
        sys.stdout.flush()
        _write_csv(table, sys.stdout.buffer)
