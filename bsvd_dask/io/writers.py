"""Writing a table of results, piece by piece, as a CSV, Parquet or xlsx file."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, TypeAlias

import fsspec
import pyarrow as pa
import pyarrow.csv

from bsvd_dask.io.atomic import PathLike, check_writable, replacing
from bsvd_dask.io.files import list_files

Write: TypeAlias = Callable[[pa.Table], None]

_SHEET_ROWS, _CELL_CHARACTERS, _EXACT_DIGITS = 2**20, 32_767, 15


@contextmanager
def csv_writer(stream: IO[bytes], schema: pa.Schema) -> Iterator[Write]:
    """Write a header, and then each table that is given."""
    stream.write(",".join(schema.names).encode() + b"\n")
    options = pyarrow.csv.WriteOptions(include_header=False)
    yield lambda table: pyarrow.csv.write_csv(table, stream, options)


@contextmanager
def _parquet_writer(stream: IO[bytes], schema: pa.Schema) -> Iterator[Write]:
    from pyarrow.parquet import ParquetWriter

    # Scores and factors hardly repeat, and trying a dictionary on them is most of the work.
    repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
    with ParquetWriter(stream, schema, use_dictionary=repeating) as writer:
        yield writer.write_table


def _write_cell(sheet: Any, row: int, column: int, cell: Any) -> None:
    if isinstance(cell, int) and abs(cell) >= 10**_EXACT_DIGITS:
        cell = str(cell)
    if not isinstance(cell, str):
        sheet.write(row, column, cell)
    elif len(cell) <= _CELL_CHARACTERS:
        sheet.write_string(row, column, cell)  # never a formula or a link
    else:
        raise ValueError("An id is too long for a cell. Write .csv or .parquet instead.")


@contextmanager
def _xlsx_writer(stream: IO[bytes], schema: pa.Schema) -> Iterator[Write]:
    import xlsxwriter

    options = {
        "constant_memory": True,
        "nan_inf_to_errors": True,
        "default_date_format": "yyyy-mm-dd hh:mm:ss",
    }
    with xlsxwriter.Workbook(stream, options) as book:
        sheet, written = book.add_worksheet(), 1
        sheet.write_row(0, 0, schema.names)

        def write(table: pa.Table) -> None:
            nonlocal written
            check_room(".xlsx", written - 1 + len(table))
            for row, cells in enumerate(rows_of(table), written):
                for column, cell in enumerate(cells):
                    _write_cell(sheet, row, column, cell)
            written += len(table)

        yield write


def rows_of(table: pa.Table) -> Iterable[tuple[Any, ...]]:
    """Python values, with a float32 as the short decimal that it stands for."""
    for batch in table.to_batches(2**14):
        columns = [
            c.cast(pa.string()).cast(pa.float64()) if c.type == pa.float32() else c for c in batch
        ]
        yield from zip(*(column.to_pylist() for column in columns), strict=True)


WRITERS = {".csv": csv_writer, ".parquet": _parquet_writer, ".xlsx": _xlsx_writer}


def check_room(out: str, n_rows: int) -> None:
    """Refuse more rows than the file's format holds."""
    if suffix(out) == ".xlsx" and n_rows >= _SHEET_ROWS:
        raise ValueError(
            f"A sheet holds under {_SHEET_ROWS:,} rows. Write .csv or .parquet instead."
        )


def suffix(path: str) -> str:
    """A path's ending, in lower case."""
    return "." + path.rpartition(".")[2].lower()


def is_folder(out: str) -> bool:
    """Whether `out` names a folder: one that is there, or a name without an ending."""
    system, inner = fsspec.url_to_fs(out)
    return out.endswith("/") or "." not in inner.rpartition("/")[2] or bool(system.isdir(inner))


def identity(path: str) -> tuple[Any, str]:
    """What two spellings of one file have in common."""
    system, inner = fsspec.url_to_fs(path.rpartition("::")[2] if "://" in path else path)
    return type(system), os.path.realpath(inner) if "file" in system.protocol else inner


def check_out(
    out: str, inputs: Sequence[PathLike | None], endings: Iterable[str] | None = None
) -> None:
    """Refuse a file that cannot be written, has the wrong ending, or is one of the `inputs`."""
    if endings is not None and suffix(out) not in endings:
        raise ValueError(f"{out} must end in one of {', '.join(endings)}.")
    check_writable(out)
    system, inner = fsspec.url_to_fs(out)
    paths = [os.fspath(path) for path in inputs if path]
    if not paths or not system.exists(inner):
        return
    read = []
    with suppress(ValueError):  # ratings in memory may outlive their files
        read = [file.system.unstrip_protocol(file.path) for file in list_files(paths, None)[0]]
    for kind, path in map(identity, paths + read):
        # `samefile` also sees through a file system that ignores case.
        local = "file" in system.protocol and kind is type(system) and system.exists(path)
        if os.path.samefile(path, inner) if local else (kind, path) == identity(out):  # noqa: PTH121
            raise ValueError(f"{out} is an input of this call. Choose another file to write.")


@contextmanager
def table_writer(out: str, *, durable: bool = True) -> Iterator[Write]:
    """Write a file whole, from one or more tables of the same columns, or leave the old one."""
    with replacing(out, durable=durable) as stream, ExitStack() as stack:
        opened: list[Write] = []

        def write(table: pa.Table) -> None:
            if not opened:
                opened.append(stack.enter_context(WRITERS[suffix(out)](stream, table.schema)))
            opened[0](table)

        yield write


def write_table(table: pa.Table, out: str) -> None:
    """Write a file whole, or leave the old one."""
    with table_writer(out) as write:
        write(table)
