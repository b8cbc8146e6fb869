"""Which reader a file needs, and how a set of files is cut into parts."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from bsvd_dask.errors import InputError
from bsvd_dask.io.chunk import Chunk, Reader, Source
from bsvd_dask.io.delimited import LAYOUTS, Delimited, Jester
from bsvd_dask.io.dialect import sniff
from bsvd_dask.io.files import File, list_files
from bsvd_dask.io.jsonl import JsonLines
from bsvd_dask.io.lines import BLOCK, open_text
from bsvd_dask.io.market import MatrixMarket
from bsvd_dask.io.options import Options
from bsvd_dask.io.parquet import Parquet
from bsvd_dask.io.sheets import sheet_as_text

Opened: TypeAlias = Delimited | JsonLines | MatrixMarket | Parquet
_FILLER = b" \t\r\n,;|"
LARGE = 2**29  # bytes on disk from which a source is not read until it is needed


def open_file(file: File, options: Options, first: Opened | None = None) -> Opened | None:
    """The reader for a file, or None if it is blank. `first` is that of its folder's first file."""
    with file.open() as stream:
        magic = stream.read(4)
    if magic == b"PAR1":
        return Parquet(file, options)
    workbook = magic == b"PK\x03\x04"
    text = open_text(
        *((sheet_as_text(file, options), "utf-8") if workbook else (file, options.encoding))
    )
    head = text.head()
    start = b"".join(head).removeprefix(b"\xef\xbb\xbf").lstrip()
    if not start.strip(_FILLER):
        if any(block.strip(_FILLER) for _, block in text.blocks()):
            raise ValueError(f"{file.name} starts with thousands of blank lines. Remove them.")
        return None
    if b"\0" in start:
        raise InputError(
            f"{file.name} is not text, Parquet or xlsx. Save it as one of these, give an archive "
            "its usual ending such as .gz, or name the encoding with encoding=.",
            "encoding",
        )
    if start.lower().startswith(b"%%matrixmarket"):
        return MatrixMarket(text, options)
    if start.startswith((b'{"', b"[{", b"{ ", b"{\n", b"{\r")) or file.suffix in (
        ".json",
        ".jsonl",
        ".ndjson",
    ):
        return JsonLines(text, head, options)
    if (dialect := sniff(head, options)) is None:
        raise ValueError(f"{file.name} is empty at its start: no row has a cell. Check the file.")
    if isinstance(first, Delimited) and not dialect.names and dialect.width == first.dialect.width:
        dialect = replace(dialect, names=first.dialect.names)  # a file that was cut into parts
    opened = LAYOUTS[dialect.layout](text, dialect, options)
    if workbook:
        opened.kind = "workbook"
    if isinstance(opened, Jester) and first is not None:
        raise ValueError(f"{file.name} numbers its users from 1, like the file before. Join them.")
    return opened


def _read_files(files: list[File], options: Options, first: Opened) -> list[Chunk]:
    opened = (open_file(file, options, first) for file in files)
    return [chunk for reader in opened if reader is not None for chunk in reader.read()]


def _readers(opened: Opened | None, file: File) -> list[Reader]:
    if opened is None:
        return []
    if isinstance(opened, Parquet):
        return opened.readers()
    if not opened.splittable:
        return [opened.read]
    count = -(-file.size // BLOCK)
    size = -(-file.size // (count + count % 2 if file.size > BLOCK // 4 else 1))
    return [partial(opened.read, start, start + size) for start in range(0, file.size, size)]


def _parts(files: list[File], options: Options, first: Opened) -> Iterator[Reader]:
    """Large files are cut up. Small ones share a part, and are first opened there."""
    batch: list[File] = []
    size = 0
    for file in files:
        if batch and size + file.size > BLOCK // 2:
            yield partial(_read_files, batch, options, first)
            batch, size = [], 0
        if file.size > 2 * BLOCK:
            yield from _readers(open_file(file, options, first), file)
        else:
            batch.append(file)
            size += file.size
    if batch:
        yield partial(_read_files, batch, options, first)


def open_files(source: Any, options: Options) -> Source:
    """Open a path, folder, glob or URL, or a list of them."""
    paths = list(source) if isinstance(source, list | tuple) else [source]
    files, one_local_file = list_files(paths, options.storage_options)
    name = os.fspath(paths[0]) + (" and the other paths" if len(paths) > 1 else "")
    for n, file in enumerate(files):
        if (first := open_file(file, options)) is not None:
            parts = [*_readers(first, file), *_parts(files[n + 1 :], options, first)]
            large = sum(file.size for file in files) >= LARGE
            lazy = large or not one_local_file
            given = tuple(map(os.fspath, paths))
            return Source(
                name, parts, first.taken, first.kind, lazy, not large, file.is_unchanged, given
            )
    raise ValueError(f"{name} is empty: it has no ratings. Check the path.")
