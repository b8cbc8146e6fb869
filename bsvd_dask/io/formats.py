"""Choosing the reader for a file by its first bytes, and cutting a set of files into parts."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

from bsvd_dask.errors import InputError, NoRatingsError
from bsvd_dask.io.chunk import Chunk, Reader, Source
from bsvd_dask.io.delimited import LAYOUTS, Delimited, Jester
from bsvd_dask.io.dialect import sniff
from bsvd_dask.io.files import File, PathLike, display_name, list_files
from bsvd_dask.io.json_records import open_json
from bsvd_dask.io.matrix_market import MatrixMarket
from bsvd_dask.io.options import Options
from bsvd_dask.io.other_formats import refuse_other_format
from bsvd_dask.io.parquet import Parquet, WideParquet
from bsvd_dask.io.roles import Roles, Schema, are_recommendations, list_names, name_key
from bsvd_dask.io.text import HEAD_BYTES, TextFile, open_text
from bsvd_dask.io.xlsx import sheet_as_text

PARQUET_MAGIC, ZIP_MAGIC = b"PAR1", b"PK\x03\x04"
PART_BYTES = 2**24  # about how much of a file one task reads
LAZY_BYTES = 2**29  # files of this size in all are not read until they are needed
_JSON_START = re.compile(rb'\{\s*"|\[\s*(\{|\[|\]\s*$)')  # but [a],b,3 is delimited text
_JSON_ENDINGS = (".json", ".jsonl", ".ndjson")
_FILLER = b" \t\r\n,;|"  # a file that holds only these is blank


class FileReader(Protocol):
    """A file whose format and columns are known."""

    kind: str  # the format, in words
    roles: Roles
    splittable: bool  # whether `read` takes a range of bytes

    def read(self, start: int = 0, stop: int | None = None) -> list[Chunk]:
        """Read a range of the file, or all of it."""


class _First(NamedTuple):
    """What the later files of a source must know of its first."""

    roles: Roles
    is_delimited: bool

    @property
    def schema(self) -> Schema:
        return self.roles.schema


def open_as_text(file: File, first_bytes: bytes, options: Options) -> TextFile:
    """A text file or a workbook as text."""
    refuse_other_format(file.name, first_bytes)
    if first_bytes.startswith(ZIP_MAGIC):
        return open_text(sheet_as_text(file, options), b"", "utf-8", options.skip_rows)
    return open_text(file, first_bytes, options.encoding, options.skip_rows)


def _open(file: File, options: Options, first: _First | None) -> FileReader | None:
    first_bytes = file.read(HEAD_BYTES)
    if first_bytes.startswith(PARQUET_MAGIC):
        return WideParquet(file, options) if options.layout == "wide" else Parquet(file, options)
    text = open_as_text(file, first_bytes, options)
    starts_as_stored = text.file is file and not text.transcoded and not text.start
    start = (first_bytes if starts_as_stored else text.peek()).lstrip()
    if not start.strip(_FILLER):
        if any(block.data.strip(_FILLER) for block in text.blocks()):
            raise InputError(f"{file.name} starts with thousands of blank lines. Remove them.")
        return None
    if b"\0" in start:
        raise InputError(
            f"{file.name} is not text, Parquet or xlsx: it has NUL bytes. Save it as one of these, "
            "give an archive its usual ending such as .gz, or name the encoding with encoding=.",
            "encoding",
        )
    if start.lower().startswith(b"%%matrixmarket"):
        return MatrixMarket(text, options)
    if _JSON_START.match(start) or file.suffix in _JSON_ENDINGS:
        return open_json(text, start, options)
    dialect = sniff(text, options)
    has_no_header = not dialect.names
    if first and first.is_delimited and has_no_header and dialect.width == first.schema.width:
        # In a file that was cut into parts, only the first part has the header.
        dialect = replace(dialect, names=first.schema.names)
    reader = LAYOUTS[dialect.layout](dialect, options)
    if first_bytes.startswith(ZIP_MAGIC):
        reader.kind = "workbook"
    return reader


def _open_as_remembered(
    file: File, options: Options, first: _First | None
) -> tuple[FileReader | None, Options]:
    """Open a file in the format that the model remembers if its columns then fit, else afresh."""
    before, as_before = options.remembered, options.with_remembered_format()
    if before is not None and as_before != options:
        with suppress(InputError):
            reader = _open(file, as_before, first)
            if reader is not None and reader.roles.as_remembered:
                skips_a_rating = reader.roles.skipped_data_row and not before.skipped_data_row
                if not skips_a_rating:
                    return reader, as_before
    return _open(file, options, first), options


def _name_roles_alike(one: Roles, other: Roles, options: Options) -> bool:
    """Whether two files call the user, the item and the rating the same."""
    if are_recommendations(one.schema.names) != are_recommendations(other.schema.names):
        return False  # ratings may be called "score" too
    return all(
        name_key(one.labels.get(role)) == name_key(other.labels.get(role))
        for role in options.required_roles
    )


def _open_later(file: File, options: Options, first: _First) -> FileReader | None:
    """Open a file that is not the source's first, and check that it holds the same kind of rows."""
    reader, _ = _open_as_remembered(file, options, first)
    if reader is None:
        return None
    if isinstance(reader, Jester):
        raise InputError(f"{file.name} numbers its users from 1, like the file before. Join them.")
    names, first_names = reader.roles.schema.names, first.schema.names
    if names and first_names and not _name_roles_alike(first.roles, reader.roles, options):
        raise InputError(
            f"{file.name} has the columns {list_names(names)}, but {first.schema.source} has "
            f"{list_names(first_names)}. Keep other tables apart from the ratings, or give the "
            "columns the same names."
        )
    return reader


def _read_files(files: Sequence[File], options: Options, first: _First) -> list[Chunk]:
    readers = (_open_later(file.in_memory(), options, first) for file in files)
    return [chunk for reader in readers if reader is not None for chunk in reader.read()]


def _split(reader: FileReader | None, size: int) -> list[Reader]:
    """The parts of one file of `size` bytes."""
    if reader is None:
        return []
    if isinstance(reader, Parquet):
        return reader.readers()
    if not reader.splittable or size <= PART_BYTES // 4:
        return [reader.read]
    n_parts = 2 * -(-size // (2 * PART_BYTES))  # an even number keeps two cores busy to the end
    step = -(-size // n_parts)
    return [partial(reader.read, start, start + step) for start in range(0, size, step)]


def _later_parts(files: Sequence[File], options: Options, first: _First) -> Iterator[Reader]:
    """Large files are cut up. Small ones share a part, and are not opened until it is read."""
    batch: list[File] = []
    batch_size = 0
    for file in files:
        if batch and batch_size + file.size > PART_BYTES // 2:
            yield partial(_read_files, batch, options, first)
            batch, batch_size = [], 0
        if file.size > 2 * PART_BYTES:
            yield from _split(_open_later(file, options, first), file.size)
        else:
            batch.append(file)
            batch_size += file.size
    if batch:
        yield partial(_read_files, batch, options, first)


def open_listed(files: Sequence[File], name: str, options: Options) -> Source:
    """Open files as one source. The first that is not blank decides what the columns are."""
    for n, file in enumerate(files):
        reader, used = _open_as_remembered(file, options, None)
        if reader is not None:
            first = _First(reader.roles, isinstance(reader, Delimited))
            parts = [*_split(reader, file.size), *_later_parts(files[n + 1 :], options, first)]
            source = Source.of(name, parts, reader.kind, reader.roles, used)
            return replace(source, reachable=file.is_unchanged if file.content is None else None)
    raise NoRatingsError(f"{name} is empty: it has no ratings. Check the path.")


def open_files(paths: Sequence[PathLike], options: Options) -> Source:
    """Open paths, folders, globs or URLs as one source."""
    files = list_files(paths, options.storage_options)
    name = display_name(paths[0]) + (" and the other paths" if len(paths) > 1 else "")
    source = open_listed(files, name, options)
    large = sum(file.size for file in files) >= LAZY_BYTES
    system = files[0].system
    one_local_file = len(paths) == 1 and "file" in system.protocol and system.isfile(name)
    given = tuple(os.fspath(path) for path in paths)
    return replace(source, lazy=large or not one_local_file, small=not large, paths=given)
