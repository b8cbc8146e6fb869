"""Publishing a file or a folder atomically: readers see the old one or the new, never a part.

The content goes to a temporary name beside the target, which is then renamed over it. S3 needs no
temporary file, because an upload is atomic by itself.
"""

import os
import posixpath
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from bsvd_dask.errors import InputError
from bsvd_dask.io.location import Location, Target, locate
from bsvd_dask.io.write import locks
from bsvd_dask.signals import exit_on_termination

_UPLOAD_ID = "bsvd-upload"  # the key in an S3 object's metadata
_TEMPORARY_END = r"[0-9a-f]{8}\.tmp"  # of the names from `temporary_beside`


def _hidden_prefix(target: Location) -> str:
    """Return how the names of a target's temporary files start. A name may have 255 bytes."""
    name = os.fsencode(target.base_name)
    if len(name) > 200:
        return f".{uuid.uuid5(uuid.NAMESPACE_URL, name.hex())}."
    return f".{target.base_name}."


def temporary_beside(target: Location) -> Location:
    """Return a new hidden name in the folder of `target`."""
    return target.sibling(f"{_hidden_prefix(target)}{uuid.uuid4().hex[:8]}.tmp")


def discard(location: Location) -> None:
    """Delete a temporary file or folder if that is possible, and raise no error if it is not."""
    with suppress(Exception):  # each remote file system has exceptions of its own
        location.delete()


def _discard_leftovers(target: Location) -> None:
    """Delete the temporary files that killed writers of a local `target` left behind."""
    ours = re.compile(re.escape(_hidden_prefix(target)) + _TEMPORARY_END)
    with suppress(OSError), os.scandir(posixpath.dirname(target.path)) as entries:
        for name in [entry.name for entry in entries if ours.fullmatch(entry.name)]:
            discard(target.sibling(name))


@contextmanager
def locked(target: Location) -> Iterator[None]:
    """Keep other writers of a local `target` waiting. The thread that holds it may enter again.

    Remote file systems have no locks. There, `Location.precondition` detects a second writer.

    A file inside a temporary folder is not locked either, because the folder's target already is.
    Taking a lock creates its folder, which would bring back one that an interrupted job deleted.
    """
    folder_name = posixpath.basename(posixpath.dirname(target.path))
    with exit_on_termination():
        if not target.is_local or re.fullmatch(rf"(?s)\..+\.{_TEMPORARY_END}", folder_name):
            yield
            return
        lock = locks.lock_at(target.sibling(f"{_hidden_prefix(target)}lock").path)
        if lock.is_locked:  # by this thread
            yield
            return
        try:
            locks.acquire(lock, str(target))
            _discard_leftovers(target)
            yield
        except BaseException:
            # A signal may have cut short the locking, or the block's own clean-up.
            if not lock.is_locked:
                with suppress(OSError):  # which includes finding that another process holds it
                    lock.acquire(timeout=0)
            if lock.is_locked:
                _discard_leftovers(target)
            raise
        finally:
            if lock.is_locked:
                locks.release(lock)


@contextmanager
def explaining_unwritable(target: Location, *options: str) -> Iterator[None]:
    """Report any failure of the block as "`target` cannot be written", with the cure.

    `options` is the parameter that gave `target`, if the message should name it.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each remote file system has exceptions of its own
        container = "folder" if target.is_local else "bucket or folder"
        raise InputError(
            f"{' '.join([*options, str(target)])} cannot be written: "
            f"{getattr(error, 'strerror', None) or error}. "
            f"Check that its {container} exists and that you may write there.",
            *options,
        ) from error


def is_protected(target: Location) -> bool:
    """Return whether `target` is another user's in a sticky folder, such as /tmp."""
    if not target.is_local or not target.exists():
        return False
    path = Path(target.path)
    folder = path.parent.stat()
    may_rename = 0, folder.st_uid, path.stat().st_uid
    return bool(folder.st_mode & stat.S_ISVTX) and os.geteuid() not in may_rename


def check_writable(path: Target, *options: str) -> None:
    """Refuse a path that `replacing` could not write, before any work is spent on its content."""
    target = locate(path)
    fs = target.fs
    with explaining_unwritable(target, *options), exit_on_termination():
        if target.name.endswith(("/", os.sep)) or fs.isdir(target.path):
            raise InputError(f"{target} is a folder. Give the name of a file.")
        if target.is_local and target.exists() and not fs.isfile(target.path):
            raise InputError(f"{target} is not a regular file. Give the name of one.")
        if is_protected(target):
            raise InputError(
                f"{target} belongs to another user, and its folder lets only the owner replace "
                "it. Choose another name or folder."
            )
        probe = temporary_beside(target)
        try:
            fs.pipe_file(probe.path, b"")
        finally:
            discard(probe)
        with locked(target):  # a lock that cannot be had must show now, too
            pass


def copy_owner_and_mode(old: str, new: str) -> None:
    """Give the local file or folder `new` the owner, group and permissions of `old`.

    Only root may change an owner, and other users only to their own groups. What may not be
    changed is left as it is.
    """
    status = Path(old).stat()
    if hasattr(os, "chown"):  # not on Windows
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(new, owner, group)
    with suppress(OSError):  # some file systems have no permissions
        shutil.copystat(old, new)  # with extended attributes, and so with access control lists
        os.utime(new)


def flush_folder(path: str) -> None:
    """Make a rename in a local folder survive a power cut, where the system offers that."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _check_precondition(target: Location) -> None:
    if target.precondition is not None:
        target.precondition()


@contextmanager
def publishing(
    temporary: Location, target: Location, publish: Callable[[Location, Location], None]
) -> Iterator[None]:
    """Lock `target` while the block fills the file or folder `temporary`, and then publish that.

    `publish(temporary, target)` puts the one in the place of the other. It is called only if the
    block and the target's precondition raise no error. After any error, `temporary` is deleted.
    """
    with locked(target):
        try:
            yield
            _check_precondition(target)
            publish(temporary, target)
        except BaseException:
            with suppress(OSError):  # tasks may still be running, and must not add to a folder
                if temporary.is_local and (path := Path(temporary.path)).is_dir():
                    path.rename(temporary_beside(target).path)  # `locked` deletes it
            discard(temporary)
            raise


def _rename(temporary: Location, target: Location, durable: bool) -> None:
    Path(temporary.path).replace(target.path)
    if durable:
        flush_folder(posixpath.dirname(target.path))


@contextmanager
def _create(temporary: Location, target: Location, durable: bool) -> Iterator[IO[bytes]]:
    """Open the file that is to succeed the local `target`."""
    exists = target.exists()
    # A private file's successor must not be readable even for a moment.
    opener = partial(os.open, mode=0o600 if exists else 0o666)
    with open(temporary.path, "xb", opener=opener) as stream:
        if exists:
            copy_owner_and_mode(target.path, temporary.path)
        yield stream
        if durable:
            stream.flush()
            os.fsync(stream.fileno())


@contextmanager
def _replacing_on_s3(target: Location) -> Iterator[IO[bytes]]:
    # With If-Match, S3 itself refuses the upload if the object changes after the precondition.
    fs, condition = target.fs, {}
    if target.precondition is not None and target.exists():
        condition["IfMatch"] = fs.info(target.path)["ETag"]
    upload_id = uuid.uuid4().hex
    metadata = fs.s3_additional_kwargs.get("Metadata", {}) | {_UPLOAD_ID: upload_id}
    stream = fs.open(target.path, "wb", Metadata=metadata, **condition)
    try:
        yield stream
        _check_precondition(target)
        stream.close()
    except BaseException as error:
        stream.closed = True  # or else garbage collection would finish the upload
        with suppress(Exception):
            stream.discard()
        # If the reply to an upload is lost, the client repeats the request, and S3 refuses that.
        with suppress(Exception):
            if isinstance(error, Exception) and fs.metadata(target.path)[_UPLOAD_ID] == upload_id:
                fs.invalidate_cache()
                return
        if isinstance(error, OSError):
            _check_precondition(target)  # its message is better than that of a refused If-Match
        raise


@contextmanager
def replacing(path: Target, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """Yield a stream whose content replaces the file at `path` if the block raises no error.

    A local file keeps its owner and permissions. If `durable`, it is flushed to the disk before
    the rename, so that a power cut too leaves the old file or the new one.
    """
    target = locate(path)
    check_writable(target)
    new = temporary_beside(target)
    if target.is_local:
        rename = partial(_rename, durable=durable)
        with publishing(new, target, rename), _create(new, target, durable) as stream:
            yield stream
    elif "s3" in target.fs.protocol:
        with locked(target), _replacing_on_s3(target) as stream:
            yield stream
    else:
        with publishing(new, target, Location.move_to), new.fs.open(new.path, "wb") as stream:
            yield stream
