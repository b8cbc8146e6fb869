"""Listing the files behind a path or URL with fsspec, and opening them through their archives."""

import io
import os
import posixpath
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import IO
from urllib.parse import quote, unquote, urlsplit

import fsspec
from fsspec.compression import compr
from fsspec.utils import infer_compression

from bsvd_dask.errors import InputError, MissingFileError
from bsvd_dask.io.location import PathLike, StorageOptions, display_name

# An archive may unpack to the larger of these two. Real ratings shrink 3 to 20 times.
FREE_BYTES, MOST_RATIO = 2**28, 200
_READ_AHEAD = 2**22  # bytes per request to an object store; s3fs would fetch 50 MiB for a header
_DATABASE_URL = (
    r"(postgres(ql)?|mysql|mariadb|mssql|oracle|sqlite|duckdb|snowflake|bigquery|redshift|mongodb"
    r"|clickhouse|trino|jdbc:\w+)(\+\w+)?://"
)
FROM_SQL = (
    "Read the table with pandas.read_sql and pass the DataFrame, or export it as CSV or Parquet"
)


def check_unpacked(name: str, unpacked: int, packed: int) -> None:
    """Refuse a decompression bomb: an archive that grows far more than ratings do."""
    if unpacked > max(FREE_BYTES, MOST_RATIO * packed):
        raise InputError(
            f"{name} unpacks to over {FREE_BYTES >> 20} MiB and over {MOST_RATIO} times its size, "
            "which is the limit. If it really holds ratings, unpack it first."
        )


class _BoundedReader(io.RawIOBase):
    """A decompressing stream that applies `check_unpacked` as it is read."""

    def __init__(self, unpacked: io.BufferedIOBase, packed: IO[bytes], name: str) -> None:
        self._unpacked, self._packed, self._name, self._count = unpacked, packed, name, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        size = self._unpacked.readinto(buffer)
        self._count += size
        check_unpacked(self._name, self._count, self._packed.tell())
        return size


@dataclass(frozen=True)
class File:
    """One file, as it was when it was listed."""

    system: fsspec.AbstractFileSystem
    path: str
    name: str  # for messages
    size: int  # in bytes as stored; 0 if a web server does not say
    member: str | None = None  # the table's name inside a zip
    content: bytes | None = None  # the stored bytes, if they are already in memory
    partitions: Mapping[str, str] = field(default_factory=dict)  # from folders named key=value

    @classmethod
    def from_bytes(cls, content: bytes, name: str) -> "File":
        """A file that exists only in memory."""
        return cls(fsspec.filesystem("memory"), "", name, len(content), content=content)

    @property
    def compression(self) -> str | None:
        """fsspec's name for the compression that the file's ending stands for."""
        return infer_compression(urlsplit(self.path).path if _is_http(self.system) else self.path)

    @property
    def seekable(self) -> bool:
        """Whether tasks can read separate byte ranges. Not every web server offers those."""
        return self.compression is None and self.content is None and not _is_http(self.system)

    def is_unchanged(self) -> bool:
        """Whether this process can see the file, with the size that it was listed with."""
        try:
            return self.content is not None or (self.system.size(self.path) or 0) == self.size
        except OSError:
            return False

    @contextmanager
    def open(self, *, unpack: bool = True) -> Iterator[IO[bytes]]:
        """A buffered stream of the file's bytes."""
        with _explain_errors(self.name), ExitStack() as stack:
            stream: IO[bytes] = io.BytesIO(self.content or b"")
            if self.content is None:
                block_size = 0 if _is_http(self.system) else _READ_AHEAD  # 0: no range requests
                stored = stack.enter_context(self.system.open(self.path, block_size=block_size))
                if getattr(stored, "size", None) not in (None, self.size):
                    raise InputError(f"{self.name} has changed since it was listed. Read it again.")
                stream = io.BufferedReader(stored)
            if unpack and self.member is not None:
                stream = stack.enter_context(zipfile.ZipFile(stream).open(self.member))
            elif unpack and self.compression is not None:
                unpacked = stack.enter_context(compr[self.compression](stream, mode="rb"))
                stream = io.BufferedReader(_BoundedReader(unpacked, stream, self.name), 2**16)
            yield stream

    def read(self, size: int = -1, *, unpack: bool = True) -> bytes:
        """The first `size` bytes of the file, or all of them."""
        with self.open(unpack=unpack) as stream:
            return stream.read(size)

    def in_memory(self) -> "File":
        """The same file with its stored bytes fetched, so that opening it again costs nothing."""
        content = self.read(unpack=False)
        return replace(self, content=content, size=len(content))


def _is_http(system: fsspec.AbstractFileSystem) -> bool:
    # In older releases of fsspec, `protocol` is "abstract" in a process that only unpickled this.
    return "http" in system.protocol or type(system).__name__ == "HTTPFileSystem"


@contextmanager
def _explain_errors(name: str) -> Iterator[None]:
    """Name the file in errors of stores and decompressors, which share no base class."""
    try:
        yield
    except (InputError, MissingFileError, MemoryError, UnicodeError):
        raise
    except Exception as error:
        cause = display_name(str(error)).rstrip(".") or type(error).__name__
        raise InputError(
            f"{name} cannot be read: {cause}. Check that it can be reached and read from here, "
            "and that it is not cut short or damaged."
        ) from error


def is_hidden(relative_path: str) -> bool:
    """Whether a path has a part such as _SUCCESS or .crc, which Spark and Arrow also skip."""
    return any(part.startswith(("_", ".")) and "=" not in part for part in relative_path.split("/"))


def _table_in_zip(file: File) -> File:
    """The one member of a zip that holds the ratings."""
    if _is_http(file.system):  # a zip is read from its end
        file = file.in_memory()
    with file.open(unpack=False) as stream:
        members = zipfile.ZipFile(stream).infolist()
    names = {
        member: posixpath.basename(member.filename).lower()
        for member in members
        if not member.is_dir() and not is_hidden(member.filename)
    }
    tables = [member for member, name in names.items() if not name.startswith(("readme", "licen"))]
    usual = [m for m in tables if names[m].startswith("ratings.") or names[m] == "u.data"]
    tables = usual if len(usual) == 1 else tables
    if len(tables) != 1:
        listed = ", ".join(member.filename for member in tables[:20]) or "it is empty"
        raise InputError(
            f"{file.name} does not hold just one table: {listed}. Unpack the one with the "
            f"ratings, or pass zip://NAME::{file.name}."
        )
    (table,) = tables
    check_unpacked(file.name, table.file_size, file.size)
    return replace(file, member=table.filename, name=f"{file.name} ({table.filename})")


def _files_below(
    system: fsspec.AbstractFileSystem, root: str, entries: Mapping[str, Mapping[str, int | str]]
) -> list[File]:
    """The visible files among fsspec's `entries` below `root`, sorted, without empty ones."""
    files = []
    for path, entry in sorted(entries.items()):
        relative = path[len(root) :].lstrip("/")
        if entry["type"] == "directory" or is_hidden(relative):
            continue
        size = system.size(path) if entry.get("islink") or entry["size"] is None else entry["size"]
        folders = re.findall(r"([^/=]+)=([^/]*)/", relative)
        partitions = {key: unquote(value) for key, value in folders}
        if size != 0:
            files.append(File(system, path, path, int(size or 0), partitions=partitions))
    return files


def _list(source: str, storage_options: StorageOptions) -> list[File]:
    name = display_name(source)
    if scheme := re.match(_DATABASE_URL, name):  # the rest of the address may be secret
        raise InputError(f"{scheme[0]} is the address of a database, not a file. {FROM_SQL}.")
    # A cached listing would miss the files that a folder has gained since it was last read.
    settings: dict[str, object] = {"use_listings_cache": False}
    if source.startswith(("http://", "https://")):
        # aiohttp would normalise the percent escapes of a presigned URL, and void its signature.
        source, settings["encoded"] = quote(source, safe="%/:=&?#+!$,;'@()*[]"), True
    system, path = fsspec.url_to_fs(source, **settings | dict(storage_options))
    try:
        entry = system.info(path)
    except FileNotFoundError as error:
        # A name that exists is taken as it stands, even with [ or * in it.
        wildcard = re.search(r"[*?\[]", name) and re.search(r"[*?\[]", path)
        if not wildcard or not (matches := system.glob(path, detail=True)):
            reply = f" ({display_name(str(error.__cause__))})" if _is_http(system) else ""
            raise MissingFileError(f"{name} does not exist{reply}. Check the path.") from None
        for folder in [match for match, entry in matches.items() if entry["type"] == "directory"]:
            matches |= system.find(folder, detail=True)
        return _files_below(system, posixpath.dirname(path[: wildcard.end()]), matches)
    if entry["type"] == "directory":
        return _files_below(system, path.rstrip("/"), system.find(path, detail=True))
    return [File(system, path, name, entry["size"] or 0)]


def list_files(paths: Iterable[PathLike], storage_options: StorageOptions | None) -> list[File]:
    """The files behind paths, folders, globs or URLs. A zip stands for the table inside it."""
    files: list[File] = []
    for path in paths:
        with _explain_errors(display_name(path)):
            files += _list(os.fspath(path), storage_options or {})
    return [_table_in_zip(file) if file.compression == "zip" else file for file in files]
