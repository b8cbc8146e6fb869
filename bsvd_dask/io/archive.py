"""The container of models and checkpoints: an uncompressed zip of a JSON header and .npy arrays.

Zip keeps a CRC-32 of each member, which is checked on reading. Nothing is pickled.
"""

import json
import math
import os
import re
import uuid
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, TypeAlias

import fsspec
import numpy as np
from numpy.lib import format as npy

from bsvd_dask import __version__
from bsvd_dask.errors import MissingFileError

Json: TypeAlias = Any  # a value in a header: whatever JSON can hold

_HEADER = "header.json"
_CHUNK = 2**18
_SIGNS_OF_DAMAGE = (
    zipfile.BadZipFile,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


class _DamageError(ValueError):
    """A file of ours that is not whole."""


def _target(path: Any) -> tuple[Any, str, bool]:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"Expected a path or a URL, not {path!r}.")
    try:
        system, inner = fsspec.url_to_fs(os.fspath(path))
    except ImportError as error:
        raise ValueError(f"{path} cannot be opened: {error}") from error
    local = "file" in system.protocol
    return system, os.path.realpath(inner) if local else inner, local


def _scratch(inner: str) -> str:
    folder, slash, name = inner.rpartition("/")
    return f"{folder}{slash}.{name[:100]}.{uuid.uuid4().hex[:8]}.tmp"


def exists(path: str) -> bool:
    """Whether there is anything at `path`."""
    system, inner = fsspec.url_to_fs(path)
    return bool(system.exists(inner))


def check_writable(path: Any) -> None:
    """Refuse a path that `replacing` could not write, before any work is spent on its content."""
    system, inner, local = _target(path)
    if system.isdir(inner) or os.fspath(path).endswith("/"):
        raise ValueError(f"{path} is a folder. Give the name of a file.")
    if local and system.exists(inner) and not system.isfile(inner):
        raise ValueError(f"{path} is not a regular file. Give the name of one.")
    try:
        system.pipe_file(scratch := _scratch(inner), b"")
        system.rm_file(scratch)
    except OSError as error:
        raise ValueError(
            f"{path} cannot be written: {error.strerror or error}. "
            "Check that its folder exists and that you may write there."
        ) from error


@contextmanager
def replacing(path: Any, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """A stream whose content replaces the file at `path` once it is whole, or not at all."""
    check_writable(path)
    system, inner, local = _target(path)
    scratch = _scratch(inner)
    try:
        with system.open(scratch, "wb") as stream:
            if local and system.exists(inner):  # a private file stays private
                system.chmod(scratch, system.info(inner)["mode"] & 0o777)
            yield stream
            if local and durable:
                stream.flush()
                os.fsync(stream.fileno())
        (os.replace if local else system.mv)(scratch, inner)
    except BaseException:
        with suppress(OSError):
            system.rm_file(scratch)
        raise


def remove(path: Any) -> None:
    """Delete a file if it is there, and whatever a killed writer of it left."""
    system, inner, _ = _target(path)
    folder, _, name = inner.rpartition("/")
    ours = re.compile(rf"{re.escape(name)}|\.{re.escape(name[:100])}\.[0-9a-f]{{8}}\.tmp")
    for entry in system.find(folder, maxdepth=1):
        if ours.fullmatch(entry.rpartition("/")[2]):
            system.rm_file(entry)


def write_archive(
    path: Any,
    kind: str,
    version: int,
    header: dict[str, Any],
    arrays: Iterable[tuple[str, np.ndarray]],
    *,
    durable: bool = True,
) -> None:
    """Write a file atomically. One that is not `durable` need not survive a power cut."""
    stamp = {"format": f"bsvd-dask {kind}", "version": version, "written_by": __version__}
    with replacing(path, durable=durable) as stream, zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(stamp | header, indent=1))
        for name, array in arrays:
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                npy.write_array(member, np.ascontiguousarray(array), (1, 0), allow_pickle=False)


class Archive:
    """An open file that `write_archive` wrote."""

    def __init__(self, stream: IO[bytes], size: int, path: Any, kind: str) -> None:
        self._size, self._path, self._kind = size, path, kind
        foreign = ValueError(f"{path} is not a bsvd-dask {kind}. Pass a file that it saved.")
        if stream.read(30 + len(_HEADER))[30:] != _HEADER.encode():  # the first member's name
            raise foreign
        with self.damage_explained():
            self._zip = zipfile.ZipFile(stream)
            self.header: dict[str, Any] = json.loads(self._open(_HEADER).read())
        if not isinstance(self.header, dict) or self.header.get("format") != f"bsvd-dask {kind}":
            raise foreign

    @contextmanager
    def damage_explained(self) -> Iterator[None]:
        """Turn what goes wrong in reading into one message."""
        try:
            yield
        except _DamageError:
            raise
        except _SIGNS_OF_DAMAGE as error:
            raise _DamageError(
                f"{self._path} is a {self._kind} that is cut short or damaged ({error}). "
                "Restore it from a copy, or delete it and train again."
            ) from error

    def _open(self, name: str) -> IO[bytes]:
        info = self._zip.getinfo(name)
        claimed = max(info.file_size, info.compress_size)
        if info.compress_type != zipfile.ZIP_STORED or claimed > self._size:
            raise ValueError(f"{name} claims to be larger than the file")
        return self._zip.open(info)

    def names(self) -> list[str]:
        """The names of the arrays."""
        return [name.removesuffix(".npy") for name in self._zip.namelist() if name != _HEADER]

    def array(self, name: str) -> np.ndarray:
        """One array, after its checksum has been checked."""
        with self.damage_explained(), self._open(f"{name}.npy") as stream:
            # `read_array` would set aside whatever size the array's own header claims.
            npy.read_magic(stream)
            shape, _, dtype = npy.read_array_header_1_0(stream)
            size = self._zip.getinfo(f"{name}.npy").file_size - stream.tell()
            data = np.empty(size, np.uint8)
            for start in range(0, size, _CHUNK):
                data[start : start + _CHUNK].data[:] = stream.read(_CHUNK)
            return np.frombuffer(data, dtype, math.prod(shape)).reshape(shape)


@contextmanager
def open_archive(path: Any, kind: str, newest: int) -> Iterator[Archive]:
    """Open a file of this `kind`, in any format version up to `newest`."""
    system, inner, _ = _target(path)
    if not system.isfile(inner):
        raise MissingFileError(f"{path} does not exist, or is not a file. Check the path.")
    with system.open(inner, "rb") as stream:
        archive = Archive(stream, system.size(inner), path, kind)
        if (version := archive.header.get("version")) not in range(1, newest + 1):
            raise ValueError(
                f"{path} has format version {version}, which is newer than bsvd-dask "
                f"{__version__} can read. Upgrade bsvd-dask."
            )
        yield archive
