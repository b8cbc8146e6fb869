"""Streaming writers of Arrow tables as CSV, Parquet or xlsx, and the checks of an output path."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeAlias

import pyarrow as pa
import pyarrow.csv

from bsvd_dask.errors import InputError
from bsvd_dask.io.location import PathLike, Target, locate
from bsvd_dask.io.read.files import list_files
from bsvd_dask.io.spreadsheets import escape_formulas
from bsvd_dask.io.write.atomic import check_writable, replacing

if TYPE_CHECKING:
    from xlsxwriter.worksheet import Worksheet

Write: TypeAlias = Callable[[pa.Table], None]  # appends a table's rows to a file
OpenWriter: TypeAlias = Callable[[IO[bytes], pa.Schema], AbstractContextManager[Write]]

# Excel's limits.
_SHEET_ROWS = 2**20
_CELL_CHARACTERS = 32_767
_EXACT_DIGITS = 15


@contextmanager
def csv_writer(stream: IO[bytes], schema: pa.Schema) -> Iterator[Write]:
    """Write a header line, and yield a function that appends rows, with formulas escaped."""
    stream.write(",".join(schema.names).encode() + b"\n")
    options = pyarrow.csv.WriteOptions(include_header=False)

    def write(table: pa.Table) -> None:
        escaped = pa.table([escape_formulas(column) for column in table.columns], schema.names)
        pyarrow.csv.write_csv(escaped, stream, options)

    yield write


@contextmanager
def _parquet_writer(stream: IO[bytes], schema: pa.Schema) -> Iterator[Write]:
    from pyarrow.parquet import ParquetWriter

    # Scores and factors hardly repeat, and dictionary encoding would only slow them down.
    repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
    with ParquetWriter(stream, schema, use_dictionary=repeating) as writer:
        yield writer.write_table


def _write_cell(sheet: "Worksheet", row: int, column: int, cell: object) -> None:
    if isinstance(cell, int) and abs(cell) >= 10**_EXACT_DIGITS:
        cell = str(cell)
    if not isinstance(cell, str):
        sheet.write(row, column, cell)
    elif len(cell) <= _CELL_CHARACTERS:
        sheet.write_string(row, column, cell)  # never a formula or a link
    else:
        raise InputError("An id is too long for a cell. Write .csv or .parquet instead.")


@contextmanager
def _xlsx_writer(stream: IO[bytes], schema: pa.Schema) -> Iterator[Write]:
    import xlsxwriter

    options = {
        "constant_memory": True,
        "nan_inf_to_errors": True,
        "default_date_format": "yyyy-mm-dd hh:mm:ss",
        "use_zip64": True,  # takes effect only past the sizes that plain zip allows
    }
    with (
        tempfile.TemporaryDirectory(prefix="bsvd-") as scratch,
        xlsxwriter.Workbook(stream, options | {"tmpdir": scratch}) as book,
    ):
        sheet = book.add_worksheet()
        written = 1  # rows, counting the header
        sheet.write_row(0, 0, schema.names)

        def write(table: pa.Table) -> None:
            nonlocal written
            check_room(".xlsx", written - 1 + len(table))
            for row, cells in enumerate(rows_of(table), written):
                for column, cell in enumerate(cells):
                    _write_cell(sheet, row, column, cell)
            written += len(table)

        yield write


def rows_of(table: pa.Table) -> Iterable[tuple[object, ...]]:
    """Yield each row as Python values. A float32 becomes its shortest decimal, such as 0.1."""
    for batch in table.to_batches(2**14):
        columns = [
            c.cast(pa.string()).cast(pa.float64()) if c.type == pa.float32() else c for c in batch
        ]
        yield from zip(*(column.to_pylist() for column in columns), strict=True)


WRITERS = {".csv": csv_writer, ".parquet": _parquet_writer, ".xlsx": _xlsx_writer}


def check_room(out: Target, n_rows: int) -> None:
    """Refuse more rows than the file's format holds."""
    if suffix(out) == ".xlsx" and n_rows >= _SHEET_ROWS:
        raise InputError(
            f"A sheet holds under {_SHEET_ROWS:,} rows. Write .csv or .parquet instead."
        )


def suffix(path: Target) -> str:
    """Return a path's ending, such as ".csv", in lower case."""
    return "." + str(path).rpartition(".")[2].lower()


def is_folder(out: Target) -> bool:
    """Return whether `out` names a folder: one that exists, or a name without an ending."""
    target = locate(out)
    if target.name.endswith(("/", os.sep)) or "." not in Path(target.name).name:
        return True
    return bool(target.fs.isdir(target.path))


def identity(path: Target) -> tuple[type, object]:
    """Return the type of a file's file system, and a value that is equal for all its spellings.

    For a member of an archive, they are those of the archive.
    """
    if "://" in str(path) and "::" in str(path):  # one of fsspec's chained URLs
        path = str(path).rpartition("::")[2]
    location = locate(path)
    if location.is_local and Path(location.path).exists():  # where names may ignore case
        status = Path(location.path).stat()
        return type(location.fs), (status.st_dev, status.st_ino)
    return type(location.fs), location.path


def check_out(
    out: Target, inputs: Sequence[PathLike | None], endings: Iterable[str] | None = None
) -> None:
    """Refuse a file that cannot be written, has the wrong ending, or is one of the `inputs`.

    An input may be a folder or a glob, and then stands for its files.
    """
    if endings is not None and suffix(out) not in endings:
        raise InputError(f"{out} must end in one of {', '.join(endings)}.")
    check_writable(out)
    target = locate(out)
    paths = [os.fspath(path) for path in inputs if path]
    if not paths or not target.exists():
        return
    written = identity(out)
    # Only the same kind of file system can hold the same file, and it takes the same options.
    paths = [path for path in paths if identity(path)[0] is written[0]]
    with suppress(ValueError):  # ratings in memory may outlive their files
        files = list_files(paths, target.fs.storage_options)
        paths += [file.system.unstrip_protocol(file.path) for file in files]
    if written in map(identity, paths):
        raise InputError(f"{out} is an input of this call. Choose another file to write.")


@contextmanager
def appending(open_writer: OpenWriter, stream: IO[bytes]) -> Iterator[Write]:
    """Yield a function that appends tables to `stream`. The first table gives the schema."""
    with ExitStack() as stack:
        append: Write | None = None

        def write(table: pa.Table) -> None:
            nonlocal append
            if append is None:
                append = stack.enter_context(open_writer(stream, table.schema))
            append(table)

        yield write


@contextmanager
def table_writer(out: Target, *, durable: bool = True) -> Iterator[Write]:
    """Yield a function that appends tables with the same columns to the file `out`.

    The ending of `out` selects the format. The file is replaced atomically when the block ends.
    """
    with (
        replacing(out, durable=durable) as stream,
        appending(WRITERS[suffix(out)], stream) as write,
    ):
        yield write


def write_table(table: pa.Table, out: Target) -> None:
    """Replace the file `out` with one table, atomically."""
    with table_writer(out) as write:
        write(table)
