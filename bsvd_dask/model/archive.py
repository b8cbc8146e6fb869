"""The container of models and checkpoints: an uncompressed zip of a JSON header and .npy arrays.

Zip keeps a CRC-32 of each member, which is checked on reading. Nothing is pickled.
"""

import io
import json
import math
import os
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any

import fsspec
import numpy as np
from numpy.lib import format as npy

from bsvd_dask import __version__
from bsvd_dask.errors import MissingFileError

_HEADER = "header.json"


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
def replacing(path: Any) -> Iterator[IO[bytes]]:
    """A stream whose content replaces the file at `path` once it is whole, or not at all."""
    check_writable(path)
    system, inner, local = _target(path)
    scratch = _scratch(inner)
    try:
        with system.open(scratch, "wb") as stream:
            if local and system.exists(inner):  # a private file stays private
                system.chmod(scratch, system.info(inner)["mode"] & 0o777)
            yield stream
            if local:
                stream.flush()
                os.fsync(stream.fileno())
        (os.replace if local else system.mv)(scratch, inner)
    except BaseException:
        with suppress(OSError):
            system.rm_file(scratch)
        raise


def write_archive(
    path: Any, kind: str, version: int, header: dict[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    """Write a file atomically."""
    stamp = {"format": f"bsvd-dask {kind}", "version": version, "written_by": __version__}
    with replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        content = json.dumps(stamp | header | {"arrays": list(arrays)}, indent=1)
        archive.writestr(zipfile.ZipInfo(_HEADER), content)
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                npy.write_array(member, np.ascontiguousarray(array), (1, 0), allow_pickle=False)


def _read_member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    info = archive.getinfo(name)
    if info.compress_type != zipfile.ZIP_STORED or max(info.file_size, info.compress_size) > limit:
        raise ValueError(f"{name} claims to be larger than the file")
    return archive.read(info)


def _to_array(data: bytes) -> np.ndarray:
    # `read_array` would set aside whatever size the array's own header claims.
    stream = io.BytesIO(data)
    npy.read_magic(stream)
    shape, _, dtype = npy.read_array_header_1_0(stream)
    return np.frombuffer(data, dtype, math.prod(shape), stream.tell()).reshape(shape).copy()


def read_archive(path: Any, kind: str, newest: int) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays of a file that `write_archive` wrote."""
    system, inner, _ = _target(path)
    if not system.isfile(inner):
        raise MissingFileError(f"{path} does not exist, or is not a file. Check the path.")
    foreign = ValueError(f"{path} is not a bsvd-dask {kind}. Pass a file that it saved.")
    size = system.size(inner)
    with system.open(inner, "rb") as stream:
        ours = stream.read(30 + len(_HEADER))[30:] == _HEADER.encode()  # the first member's name
        with _damage(path, kind, None if ours else foreign):
            archive = zipfile.ZipFile(stream)
            header = json.loads(_read_member(archive, _HEADER, size))
        if not isinstance(header, dict) or header.get("format") != f"bsvd-dask {kind}":
            raise foreign
        if header.get("version") not in range(1, newest + 1):
            raise ValueError(
                f"{path} has format version {header.get('version')}, which is newer than "
                f"bsvd-dask {__version__} can read. Upgrade bsvd-dask."
            )
        with _damage(path, kind, None):
            names = dict.fromkeys(header["arrays"])
            return header, {n: _to_array(_read_member(archive, f"{n}.npy", size)) for n in names}


@contextmanager
def _damage(path: Any, kind: str, instead: Exception | None) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, EOFError, KeyError, OSError, RuntimeError, ValueError) as error:
        raise instead or ValueError(
            f"{path} is a {kind} that is cut short or damaged ({error}). Restore it from a copy, "
            "or delete it and train again."
        ) from error
