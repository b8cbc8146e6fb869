"""The container of models and checkpoints: an uncompressed zip of a JSON header and .npy arrays.

Zip keeps a CRC-32 of each member, which is checked on reading. Nothing is pickled. Each array
starts at a multiple of 64 bytes in the file, so it can be memory-mapped where it lies.
"""

import hashlib
import io
import json
import math
import mmap
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, TypeAlias, cast

import numpy as np
from numpy.lib import format as npy

from bsvd_dask import __version__
from bsvd_dask.errors import InputError, MissingFileError
from bsvd_dask.io.location import Location, Target, display_name, locate
from bsvd_dask.io.write.atomic import replacing

Json: TypeAlias = Any  # a value in a header: whatever JSON can hold

_HEADER = "header.json"
_CHUNK = 2**18
_ALIGNMENT = 64  # as the .npy format aligns an array's data within its own file
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a member; it ends with the sizes of two fields
_ZIP64_RECORD = 20  # bytes, in the extra field of a local header
_PADDING_RECORD = struct.Struct("<HH")  # an id that zip readers ignore, and the number of zeros
_PADDING_ID = 0xB5BD
_SIGNS_OF_DAMAGE = (
    zipfile.BadZipFile,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


class _DamageError(InputError):
    """An archive is truncated or fails a checksum."""


class _StorageError(Exception):
    """The storage failed, which says nothing about the file. Its `__cause__` is the failure.

    This is no `OSError`, because `zipfile` reports those as a bad zip file.
    """


class _Stream:
    """A file whose read failures are raised as `_StorageError`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def __getattr__(self, name: str) -> object:
        return getattr(self._file, name)

    def read(self, size: int = -1) -> bytes:
        try:
            return self._file.read(size)
        except MemoryError:
            raise
        except Exception as error:  # each remote file system has exceptions of its own
            raise _StorageError from error


def _unreadable(location: Location, error: BaseException | None) -> OSError:
    reason = display_name(str(getattr(error, "strerror", None) or error))
    kind = PermissionError if isinstance(error, PermissionError) else OSError
    return kind(
        f"{location} cannot be read: {reason}. The file itself "
        "may be fine. Check your permissions and the connection, and try again."
    )


@contextmanager
def _open_stream(location: Location, block_size: int | None = None) -> Iterator[IO[bytes]]:
    """Open a file to read. A failure of the storage becomes an `OSError` that says so."""
    try:
        is_file = location.exists() and location.fs.isfile(location.path)
        file = location.fs.open(location.path, "rb", block_size=block_size) if is_file else None
    except Exception as error:
        raise _unreadable(location, error) from error
    if file is None:
        raise MissingFileError(f"{location} does not exist, or is not a file. Check the path.")
    with file:
        try:
            yield cast(IO[bytes], _Stream(file))
        except _StorageError as error:
            raise _unreadable(location, error.__cause__) from error.__cause__


def _checksum(archive: zipfile.ZipFile) -> str:
    members = [(member.filename, member.file_size, member.CRC) for member in archive.infolist()]
    return hashlib.sha256(repr(members).encode()).hexdigest()


def read_checksum(location: Location) -> str | None:
    """Return what `write_archive` returned for this file, or None if there is no file.

    Only the zip's table of contents is read. A file that has none gets the empty string.
    """
    with suppress(MissingFileError), _open_stream(location, block_size=2**16) as stream:
        with suppress(*_SIGNS_OF_DAMAGE):
            return _checksum(zipfile.ZipFile(stream))
        return ""
    return None


def _aligned_member(name: str, position: int) -> zipfile.ZipInfo:
    """Return a member that is to start at `position`, padded so that its content is aligned."""
    member = zipfile.ZipInfo(name)
    header = _LOCAL_HEADER.size + len(name.encode()) + _PADDING_RECORD.size + _ZIP64_RECORD
    padding = -(position + header) % _ALIGNMENT
    member.extra = _PADDING_RECORD.pack(_PADDING_ID, padding) + bytes(padding)
    return member


def write_archive(
    path: Target,
    kind: str,
    version: int,
    header: dict[str, Json],
    arrays: Iterable[tuple[str, np.ndarray]],
    *,
    durable: bool = True,
) -> str:
    """Write `header` and the named `arrays` to `path` atomically, and return a checksum.

    `kind` ("model" or "checkpoint") and the format `version` are added to the header.
    """
    stamp = {"format": f"bsvd-dask {kind}", "version": version, "written_by": __version__}
    with replacing(path, durable=durable) as stream, zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(stamp | header, indent=1))
        for name, array in arrays:
            info = _aligned_member(f"{name}.npy", stream.tell())
            with archive.open(info, "w", force_zip64=True) as member:
                npy.write_array(member, np.ascontiguousarray(array), (1, 0), allow_pickle=False)
    return _checksum(archive)


def is_mapped(array: np.ndarray) -> bool:
    """Whether `array` is one that an `Archive` mapped."""
    return isinstance(array.base, mmap.mmap)


class Archive:
    """An open file that `write_archive` wrote. If `mapped`, its arrays are views of the file."""

    def __init__(self, stream: IO[bytes], path: Target, kind: str, mapped: bool = False) -> None:
        self._path, self._kind = path, kind
        foreign = InputError(f"{path} is not a bsvd-dask {kind}. Pass a file that it saved.")
        if stream.read(30 + len(_HEADER))[30:] != _HEADER.encode():  # the first member's name
            raise foreign
        with self.damage_explained():
            self._size = stream.seek(0, io.SEEK_END)
            self._zip = zipfile.ZipFile(stream)
            self.header: dict[str, Json] = json.loads(self._open(_HEADER).read())
        if not isinstance(self.header, dict) or self.header.get("format") != f"bsvd-dask {kind}":
            raise foreign
        self._map = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if mapped else None

    @contextmanager
    def damage_explained(self) -> Iterator[None]:
        """Report an error in the block as damage to the file, with its name and the cure."""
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
        """Return the names of the arrays."""
        return [name.removesuffix(".npy") for name in self._zip.namelist() if name != _HEADER]

    def _mapped_array(
        self, info: zipfile.ZipInfo, size: int, shape: tuple[int, ...], dtype: np.dtype[np.generic]
    ) -> np.ndarray | None:
        """Verify a member's checksum, and return a read-only view of its last `size` bytes.

        Returns None if the file is not mapped, or is of an older version and not aligned.
        """
        if self._map is None:
            return None
        field_sizes = _LOCAL_HEADER.unpack_from(self._map, info.header_offset)
        start = info.header_offset + _LOCAL_HEADER.size + sum(field_sizes)
        stop = start + info.file_size
        if (stop - size) % dtype.alignment:
            return None
        if zlib.crc32(memoryview(self._map)[start:stop]) != info.CRC:
            raise ValueError(f"{info.filename} fails its checksum")
        if dtype.hasobject or math.prod(shape) * dtype.itemsize != size:
            raise ValueError(f"{info.filename} does not hold the array that its header describes")
        return np.ndarray(shape, dtype, self._map, stop - size)

    def array(self, name: str) -> np.ndarray:
        """Read or map one array, and verify its checksum."""
        with self.damage_explained(), self._open(f"{name}.npy") as stream:
            # `read_array` would allocate whatever size the array's own header claims.
            npy.read_magic(stream)
            shape, _, dtype = npy.read_array_header_1_0(stream)
            info = self._zip.getinfo(f"{name}.npy")
            size = info.file_size - stream.tell()
            if (array := self._mapped_array(info, size, shape, dtype)) is not None:
                return array
            data = np.empty(size, np.uint8)
            for start in range(0, size, _CHUNK):
                data[start : start + _CHUNK].data[:] = stream.read(_CHUNK)
            return np.frombuffer(data, dtype, math.prod(shape)).reshape(shape)


@contextmanager
def open_archive(
    path: Target, kind: str, newest: int, *, mapped: bool = False
) -> Iterator[Archive]:
    """Open a file of this `kind`, in any format version up to `newest`."""
    with _open_stream(locate(path)) as stream:
        archive = Archive(stream, path, kind, mapped)
        if (version := archive.header.get("version")) not in range(1, newest + 1):
            raise InputError(
                f"{path} has format version {version}, which is newer than bsvd-dask "
                f"{__version__} can read. Upgrade bsvd-dask."
            )
        yield archive
