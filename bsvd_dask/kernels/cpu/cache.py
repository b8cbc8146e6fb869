"""Where numba keeps compiled kernels, and the check that it never loads a stale or damaged one.

numba notices a change in a kernel's own file, but not in a file that the kernel calls into. So the
cache lies in a folder that is named for a hash of all the kernels' source. numba also runs whatever
machine code a file holds, and numbers the files of one function without a lock. So each signature
of each kernel has a subfolder of its own, with a checksum.
"""

import hashlib
import logging
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import platformdirs

from bsvd_dask.kernels.cpu.target import config, cpu_target

logger = logging.getLogger("bsvd_dask")

_KERNELS = Path(__file__).parent.parent
_CHECKSUM = "checksum"  # the file's name
_compiling = threading.RLock()  # numba's setting for the folder is global


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


@cache
def _folder(configured: str) -> Path | None:
    """Return the first cache folder that can be written. `configured` is NUMBA_CACHE_DIR."""
    sources = (path.read_bytes() for path in sorted(_KERNELS.rglob("*.py")))
    versions = sys.implementation.cache_tag, numba.__version__, cpu_target()
    name = f"kernels-{_digest(repr(versions).encode(), *sources)}"
    parents = configured, f"{_KERNELS}/__pycache__", platformdirs.user_cache_dir("bsvd-dask")
    for parent in filter(None, parents):
        with suppress(OSError):
            folder = Path(parent, name).absolute()
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return folder
    return None


def _checksum(entry: Path) -> bytes:
    files = (Path(folder, name) for folder, _, names in os.walk(entry) for name in names)
    contents = (path.read_bytes() for path in sorted(files) if path.name != _CHECKSUM)
    return _digest(*contents).encode()


def _is_intact(entry: Path) -> bool:
    try:
        return (entry / _CHECKSUM).read_bytes() == _checksum(entry)
    except OSError:
        return False


def cache_on_disk(dispatcher: Any, name: str) -> None:
    """Make a numba dispatcher cache its machine code. `name` is unique among the kernels.

    A damaged entry is compiled again. If an entry cannot be written, the kernel still runs.
    """
    compile_signature: Callable[[object], object] = dispatcher.compile

    def compile_in(entry: Path, signature: object) -> object:
        if not _is_intact(entry):
            shutil.rmtree(entry, ignore_errors=True)
        configured, config.CACHE_DIR = config.CACHE_DIR, str(entry)
        try:
            entry.mkdir(exist_ok=True)
            dispatcher.enable_caching()
        finally:
            config.CACHE_DIR = configured
        compiled = compile_signature(signature)
        if dispatcher.stats.cache_misses[signature]:
            (entry / _CHECKSUM).write_bytes(_checksum(entry))
        return compiled

    def compile_with_cache(signature: object) -> object:
        with _compiling:
            folder = _folder(config.CACHE_DIR)
            if folder is not None and signature not in dispatcher.signatures:
                entry = folder / f"{name}-{_digest(str(signature).encode())}"
                try:
                    return compile_in(entry, signature)
                except OSError as error:
                    logger.info("%s cannot be written (%r).", entry, error)
            # numba saves a kernel only after it has registered it, so after a failure to save,
            # this call finds the kernel ready.
            with suppress(OSError):
                return compile_signature(signature)
            return compile_signature(signature)

    dispatcher.compile = compile_with_cache
