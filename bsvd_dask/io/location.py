"""`Location`: a path or an fsspec URL, together with the file system that its options opened."""

import os
import posixpath
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import fsspec
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem

from bsvd_dask.errors import InputError

PathLike: TypeAlias = str | os.PathLike[str]
StorageOptions: TypeAlias = Mapping[str, object]  # for fsspec: credentials, an endpoint and so on


def display_name(path: PathLike) -> str:
    """A path for messages. A URL loses its password, and its query, which may be a signature."""
    name = re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", os.fspath(path))
    return re.sub(r"(https?://[^?]*)\?.*", r"\1", name)


@dataclass(frozen=True)
class Location:
    """A file or a folder to write, or a model to read. It can be pickled to workers."""

    fs: fsspec.AbstractFileSystem
    path: str  # within `fs`, with forward slashes; symbolic links are resolved
    name: str  # as the user gave it
    # Called just before the file is replaced. It raises an error if that must not happen.
    precondition: Callable[[], None] | None = None

    def __str__(self) -> str:
        return display_name(self.name)

    def __truediv__(self, child: str) -> "Location":
        return Location(self.fs, posixpath.join(self.path, child), posixpath.join(self.name, child))

    @property
    def base_name(self) -> str:
        """The last part of the path."""
        return posixpath.basename(self.path)

    def sibling(self, name: str) -> "Location":
        """Return the location of `name` in the same folder."""
        folder = Location(self.fs, posixpath.dirname(self.path), posixpath.dirname(self.name))
        return folder / name

    @property
    def is_local(self) -> bool:
        """Whether this is on a disk that the operating system has mounted."""
        return isinstance(self.fs, LocalFileSystem)  # `fs.local_file` also holds for a cache

    @property
    def url(self) -> str:
        """The path with its protocol, which is the same for all spellings of the location."""
        return str(self.fs.unstrip_protocol(self.path))

    def exists(self) -> bool:
        """Return whether there is a file or a folder here. Failing to find out is an error."""
        self.fs.invalidate_cache()
        try:
            self.fs.info(self.path)  # unlike `fs.exists`, this does not hide errors
        except (FileNotFoundError, NotADirectoryError) as error:
            # fsspec reports every failure of an HTTP request as a missing file.
            cause = error.__cause__
            if "http" in self.fs.protocol and cause and getattr(cause, "status", None) != 404:
                raise cause from None
            return False
        return True

    @property
    def _has_folders(self) -> bool:
        """False in an object store, whose paths start with a bucket instead of a slash."""
        return self.is_local or self.path.startswith("/")

    def make_folder(self) -> None:
        """Create this folder and its parents, but never a bucket, whose name may be mistyped."""
        if self._has_folders:
            self.fs.makedirs(self.path, exist_ok=True)

    def move_to(self, other: "Location") -> None:
        """Give this file another name on the same file system."""
        if type(self.fs).mv is not fsspec.AbstractFileSystem.mv:  # it can rename
            self.fs.mv(self.path, other.path)
        else:  # the general `mv` takes `[`, `*` and `?` in a name for a pattern
            self.fs.cp_file(self.path, other.path)
            self.fs.rm_file(self.path)

    def delete(self) -> None:
        """Delete this file, or this folder of files. Unlike `fs.rm`, this expands no pattern."""
        self.fs.invalidate_cache()
        if self.is_local and Path(self.path).is_dir():
            shutil.rmtree(self.path)
        elif self.fs.isdir(self.path):
            for path in self.fs.find(self.path):
                self.fs.rm_file(path)
            if self._has_folders:
                self.fs.rmdir(self.path)
        else:
            self.fs.rm_file(self.path)


Target: TypeAlias = PathLike | Location


def locate(target: Target, storage_options: StorageOptions | None = None) -> Location:
    """Return the location of a path or a URL. A `Location` is returned as it is."""
    if isinstance(target, Location):
        return target
    if not isinstance(target, str | os.PathLike):
        raise InputError(f"Expected a path or a URL, not {target!r}.")
    if not isinstance(storage_options, Mapping | None):
        raise InputError("storage_options must be a dict of fsspec's options.", "storage_options")
    name = os.fspath(target)
    options = dict(storage_options or {})
    if name.startswith(("http://", "https://")):
        options.setdefault("encoded", "?" in name)  # keeps a presigned URL's signature as it is
    try:
        fs, path = fsspec.url_to_fs(name, **options)
    except ImportError as error:
        raise InputError(f"{display_name(name)} cannot be opened: {error}") from error
    # A cached copy would hide that the file was replaced, by this process or by another writer.
    while isinstance(fs, CachingFileSystem):
        fs = fs.fs
    fs.invalidate_cache()  # fsspec reuses file systems, with the listings that they remember
    if isinstance(fs, LocalFileSystem):
        path = Path(path).resolve().as_posix()
    return Location(fs, path.rstrip("/") or path, name)
