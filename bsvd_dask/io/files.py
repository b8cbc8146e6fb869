"""Finding the files behind a path, and opening them through their archives."""

import io
import lzma
import os
import posixpath
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any

import fsspec
from fsspec.compression import compr
from fsspec.utils import infer_compression

from bsvd_dask.errors import MissingFileError

# An archive may unpack to the larger of these two. Real ratings shrink 3 to 20 times.
FREE_BYTES, MOST_RATIO = 2**28, 200
_DAMAGE = (EOFError, OSError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, NotImplementedError)


def check_unpacked(name: str, unpacked: int, packed: int) -> None:
    """Refuse an archive that grows far more than ratings do."""
    if unpacked > max(FREE_BYTES, MOST_RATIO * packed):
        raise ValueError(
            f"{name} unpacks to over {FREE_BYTES >> 20} MiB and over {MOST_RATIO} times its size, "
            "which is the limit. If it really holds ratings, unpack it first."
        )


class _Metered(io.RawIOBase):
    """A decompressing stream that stops once it has grown past the limit."""

    def __init__(self, unpacked: IO[bytes], packed: IO[bytes], name: str) -> None:
        self._unpacked, self._packed, self._name, self._count = unpacked, packed, name, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._unpacked.readinto(buffer)  # type: ignore[attr-defined]
        self._count += size
        check_unpacked(self._name, self._count, self._packed.tell())
        return int(size)


@dataclass(frozen=True)
class File:
    """One file, as it was when it was listed."""

    system: Any  # an fsspec file system
    path: str
    name: str  # for messages
    size: int
    member: str | None = None  # the table inside a zip
    content: bytes | None = None  # what to read instead: a sheet, as text

    @property
    def compression(self) -> str | None:
        return infer_compression(self.path)

    @property
    def suffix(self) -> str:
        inner = posixpath.splitext(self.path)[0] if self.compression else self.path
        return posixpath.splitext(self.member or inner)[1].lower()

    @property
    def seekable(self) -> bool:
        return self.compression is None and self.content is None

    def is_unchanged(self) -> bool:
        """Whether this process sees the file as it was listed."""
        try:
            return bool(self.system.size(self.path) == self.size)
        except OSError:
            return False

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The file's bytes, unpacked."""
        if self.content is not None:
            yield io.BytesIO(self.content)
            return
        if not self.is_unchanged():
            raise ValueError(f"{self.name} has changed or gone since it was listed. Read it again.")
        with _explained(self.name), ExitStack() as stack:
            stream = packed = stack.enter_context(self.system.open(self.path, "rb"))
            if self.member is not None:
                stream = stack.enter_context(zipfile.ZipFile(packed).open(self.member))
            elif self.compression is not None:
                unpacked = stack.enter_context(compr[self.compression](packed, mode="rb"))
                stream = io.BufferedReader(_Metered(unpacked, packed, self.name), 2**16)
            yield stream

    def read(self) -> io.BytesIO:
        """All of the file's bytes, unpacked."""
        with self.open() as stream:
            return io.BytesIO(stream.read())


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except MissingFileError:
        raise
    except _DAMAGE as error:
        raise ValueError(
            f"{name} cannot be read: {error}. If it is cut short or damaged, get it again."
        ) from error


def _hidden(relative: str) -> bool:
    return any(part.startswith(("_", ".")) and "=" not in part for part in relative.split("/"))


def _table_in_zip(file: File) -> File:
    with _explained(file.name), file.system.open(file.path, "rb") as stream:
        members = zipfile.ZipFile(stream).infolist()
    named = {
        member: posixpath.basename(member.filename).lower()
        for member in members
        if not member.is_dir() and not _hidden(member.filename)
    }
    tables = [m for m, name in named.items() if not name.startswith(("readme", "licen"))]
    if len(tables) > 1:
        usual = [m for m in tables if named[m].startswith("ratings.") or named[m] == "u.data"]
        tables = usual if len(usual) == 1 else tables
    if not tables:
        raise ValueError(f"{file.name} is empty: it holds no table. Pass a file of ratings.")
    if len(tables) > 1:
        raise ValueError(
            f"{file.name} holds several tables: {', '.join(m.filename for m in tables[:20])}. "
            f"Unpack the one with the ratings, or pass zip://NAME::{file.name}."
        )
    if tables[0].flag_bits & 1:
        raise ValueError(f"{file.name} needs a password. Unpack it first.")
    check_unpacked(file.name, tables[0].file_size, file.size)
    return replace(file, member=tables[0].filename, name=f"{file.name} ({tables[0].filename})")


def _list(source: str, storage_options: dict[str, Any]) -> tuple[list[File], bool]:
    try:
        system, path = fsspec.url_to_fs(source, **storage_options)
    except ImportError as error:
        raise ValueError(f"{source} cannot be opened: {error}") from error
    local = "file" in system.protocol
    # A name that exists is taken as it stands, even with [ or * in it.
    if system.isfile(path):
        return [File(system, path, source, system.size(path))], local
    if system.isdir(path):
        found, root = system.find(path, detail=True), path.rstrip("/")
    elif found := system.glob(path, detail=True):
        root = posixpath.dirname(path[: min(path.index(c) for c in "*?[" if c in path) + 1])
        for folder in [name for name, entry in found.items() if entry["type"] == "directory"]:
            found |= system.find(folder, detail=True)
    else:
        raise MissingFileError(f"{source} does not exist. Check the path.")
    files = [
        File(system, name, name, system.size(name) if entry.get("islink") else entry["size"])
        for name, entry in sorted(found.items())
        if entry["type"] != "directory" and not _hidden(name[len(root) :].lstrip("/"))
    ]
    return [file for file in files if file.size], False


def list_files(paths: list[Any], storage_options: dict[str, Any] | None) -> tuple[list[File], bool]:
    """The files behind paths, folders, globs or URLs, and whether that is one local file."""
    files: list[File] = []
    for path in map(os.fspath, paths):
        with _explained(path):
            listed, single = _list(path, storage_options or {})
        files += [_table_in_zip(f) if f.compression == "zip" else f for f in listed]
    return files, single and len(paths) == 1
