"""Locks between the processes that write one local file.

The operating system's lock ends with a process that is killed. Some network file systems have no
such locks. There the lock is a marker file, which a killed process leaves behind.
"""

import errno
import logging
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from bsvd_dask.errors import InputError

if TYPE_CHECKING:
    from filelock import BaseFileLock

logger = logging.getLogger("bsvd_dask")

_QUIET_WAIT = 5  # seconds for which a lock is awaited without a message
_MARKER_WAIT = 600  # further seconds for which a marker file is awaited
_NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP


def lock_at(path: str) -> "BaseFileLock":
    """Return this process's lock with the file `path`, of the kind that its folder supports."""
    import filelock

    try:
        with tempfile.TemporaryFile(dir=Path(path).parent) as probe:
            filelock.lock_descriptor(probe.fileno())
    except OSError as error:
        if error.errno in _NO_LOCKS:
            return filelock.SoftFileLock(path, is_singleton=True)
    return filelock.FileLock(path, mode=0o666, is_singleton=True)  # any user may wait for it


def _is_marker(lock: "BaseFileLock") -> bool:
    import filelock

    # Naming `SoftFileLock` would import it, and a signal during that would leave the lock's file.
    return not isinstance(lock, filelock.FileLock)


def acquire(lock: "BaseFileLock", name: str) -> None:
    """Wait for the lock on the file `name`. The wait for a marker file ends with an error."""
    with suppress(TimeoutError):
        lock.acquire(timeout=_QUIET_WAIT)
        return
    cure = f" If no process is writing it, delete {lock.lock_file}." if _is_marker(lock) else ""
    logger.warning("Waiting for another process to finish writing %s.%s", name, cure)
    try:
        lock.acquire(timeout=_MARKER_WAIT if _is_marker(lock) else -1)
    except TimeoutError:
        raise InputError(f"{name} is still locked, so nothing was written.{cure}") from None


def release(lock: "BaseFileLock") -> None:
    """Release a lock, and leave no file behind."""
    if not _is_marker(lock):  # a marker goes by itself
        with suppress(OSError):  # a waiter notices this, and locks a new file
            Path(lock.lock_file).unlink()
    lock.release()
