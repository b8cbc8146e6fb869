"""Atomic replacement of a file: write a temporary file beside it, then rename that over it.

Readers see the old file or the new one, never a part of either. Paths may be fsspec URLs.
"""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple, TypeAlias

import fsspec

from bsvd_dask.errors import InputError

PathLike: TypeAlias = str | os.PathLike[str]


class Location(NamedTuple):
    """A file or a folder on an fsspec file system."""

    fs: fsspec.AbstractFileSystem
    path: str  # without the protocol; symbolic links are resolved
    is_local: bool


def locate(path: PathLike) -> Location:
    """Return the file system of a path or a URL, and the path within it."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected a path or a URL, not {path!r}.")
    try:
        fs, inner = fsspec.url_to_fs(os.fspath(path))
    except ImportError as error:
        raise InputError(f"{path} cannot be opened: {error}") from error
    is_local = "file" in fs.protocol
    return Location(fs, os.path.realpath(inner) if is_local else inner, is_local)


def temporary_beside(path: str) -> str:
    """Return a new hidden name in the folder of `path`."""
    folder, slash, name = path.rpartition("/")
    return f"{folder}{slash}.{name[:100]}.{uuid.uuid4().hex[:8]}.tmp"


def exists(path: str) -> bool:
    """Return whether there is a file or a folder at `path`."""
    fs, inner = fsspec.url_to_fs(path)
    return bool(fs.exists(inner))


def check_writable(path: PathLike) -> None:
    """Refuse a path that `replacing` could not write, before any work is spent on its content."""
    fs, target, is_local = locate(path)
    if fs.isdir(target) or os.fspath(path).endswith("/"):
        raise InputError(f"{path} is a folder. Give the name of a file.")
    if is_local and fs.exists(target) and not fs.isfile(target):
        raise InputError(f"{path} is not a regular file. Give the name of one.")
    probe = temporary_beside(target)
    try:
        fs.pipe_file(probe, b"")
        fs.rm_file(probe)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror or error}. "
            "Check that its folder exists and that you may write there."
        ) from error


@contextmanager
def replacing(path: PathLike, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """Yield a stream whose content replaces the file at `path` if the block raises no error.

    A `durable` file is flushed to the disk first, so that it also survives a power cut.
    """
    check_writable(path)
    fs, target, is_local = locate(path)
    temporary = temporary_beside(target)
    try:
        with fs.open(temporary, "wb") as stream:
            if is_local and fs.exists(target):  # a private file stays private
                fs.chmod(temporary, fs.info(target)["mode"] & 0o777)
            yield stream
            if is_local and durable:
                stream.flush()
                os.fsync(stream.fileno())
        (os.replace if is_local else fs.mv)(temporary, target)
    except BaseException:
        with suppress(OSError):
            fs.rm_file(temporary)
        raise


def remove(path: PathLike) -> None:
    """Delete a file if it exists, and any temporary files that a killed writer of it left."""
    fs, target, _ = locate(path)
    folder, _, name = target.rpartition("/")
    ours = re.compile(rf"{re.escape(name)}|\.{re.escape(name[:100])}\.[0-9a-f]{{8}}\.tmp")
    for entry in fs.find(folder, maxdepth=1):
        if ours.fullmatch(entry.rpartition("/")[2]):
            fs.rm_file(entry)
