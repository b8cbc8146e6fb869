"""A folder of Parquet files that workers fill, and that replaces an older one atomically.

The parts are written to a temporary folder beside the target. On Linux, the two folders are then
exchanged in one system call. Object stores, NFS and other systems can replace only a single file
atomically, so there the parts are joined into one.
"""

import ctypes
import os
import posixpath
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import InputError
from bsvd_dask.io.location import Location
from bsvd_dask.io.read.files import is_hidden
from bsvd_dask.io.write import atomic, writers

_PART_NAME = re.compile(r"bsvd-part-\d+\.parquet")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # from Linux's <fcntl.h> and <linux/fs.h>


def part_path(folder: Location, number: int) -> Location:
    """Return the location of one batch's file. Names sort in the order of the batches."""
    return folder / f"bsvd-part-{number:05}.parquet"


def _names(folder: Location) -> list[str]:
    paths = folder.fs.ls(folder.path, detail=False) if folder.exists() else []
    return sorted(filter(None, map(posixpath.basename, paths)))  # a store may list the folder too


def _parts(folder: Location) -> list[Location]:
    return [folder / name for name in _names(folder) if _PART_NAME.fullmatch(name)]


def _check_replaceable(out: Location) -> None:
    names = [name for name in _names(out) if not is_hidden(name)]
    if out.fs.isfile(out.path) or not all(map(_PART_NAME.fullmatch, names)):
        raise InputError(
            f"{out} holds something other than recommendations. Name a new or an empty folder, or "
            "a file that ends in .csv, .parquet or .xlsx."
        )


def _exchange(one: str, other: str) -> bool:
    """Swap the names of two local folders atomically, and return whether that was possible."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    names = _AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other)
    return renameat2 is not None and renameat2(*names, _RENAME_EXCHANGE) == 0


def _publish_by_rename(new: Location, out: Location) -> bool:
    """Put the local folder `new` in the place of `out`, and return whether that was possible."""
    if Path.cwd().is_relative_to(out.path):  # the user's shell would be left in a deleted folder
        return False
    for name in filter(is_hidden, _names(new)):
        atomic.discard(new / name)
    atomic.flush_folder(new.path)
    if not out.exists():
        Path(new.path).rename(out.path)
        return True
    # The user's own hidden files stay in the folder.
    for name in filter(is_hidden, _names(out)):
        source, copy = Path(out.path, name), Path(new.path, name)
        if source.is_dir() and not source.is_symlink():
            shutil.copytree(source, copy, symlinks=True)
        else:
            shutil.copy2(source, copy, follow_symlinks=False)
    for old in _parts(out):
        if (successor := new / old.base_name).exists():
            atomic.copy_owner_and_mode(old.path, successor.path)
    return _exchange(new.path, out.path)


def _publish_as_one_file(new: Location, out: Location) -> None:
    """Join the parts in `new` into the first part of `out`, a part at a time."""
    import pyarrow.parquet

    out.make_folder()
    joined = part_path(out, 0)
    with writers.table_writer(joined) as write:
        for part in _parts(new):
            with part.fs.open(part.path, "rb") as stream:
                write(pyarrow.parquet.ParquetFile(stream).read())
        # A folder from another system or version may have more parts. They go first, so that old
        # and new rows are never mixed.
        for old in _parts(out):
            if old.path != joined.path:
                old.delete()


def _publish(new: Location, out: Location) -> None:
    _check_replaceable(out)  # the user may have put a file there meanwhile
    if out.is_local and _publish_by_rename(new, out):
        atomic.flush_folder(posixpath.dirname(out.path))
    else:
        _publish_as_one_file(new, out)
    atomic.discard(new)


@contextmanager
def replacing_folder(out: Location, runner: Runner) -> Iterator[Location]:
    """Yield a temporary folder for the parts, which replace those in `out` when the block ends."""
    with atomic.explaining_unwritable(out):
        _check_replaceable(out)
        out.sibling("").make_folder()
        if atomic.is_protected(out):  # it cannot be exchanged, so the parts will be joined in it
            atomic.check_writable(part_path(out, 0))
    new = atomic.temporary_beside(out)
    if not posixpath.dirname(out.path):  # the top of a bucket has nothing beside it
        new = atomic.temporary_beside(part_path(out, 0))
    with atomic.publishing(new, out, _publish):
        marker = new / "_shared"
        with atomic.explaining_unwritable(out):
            new.make_folder()
            if out.is_local and out.exists():
                atomic.copy_owner_and_mode(out.path, new.path)
            marker.fs.pipe_file(marker.path, b"")
        if not runner.true_everywhere(marker.exists):
            raise InputError(
                f"Not every worker can see {out}. Name a shared folder, or a file that ends in "
                ".parquet, which this process then writes."
            )
        yield new
