"""numba's disk cache, made safe against damaged files and a full disk.

numba itself raises an error for a cache file that is cut short or cannot be written, and it runs
whatever machine code a file holds. Here each entry has a checksum, and any failure is a cache miss.
"""

import logging
import zlib
from collections.abc import Callable
from pickle import loads

from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

logger = logging.getLogger("bsvd_dask")


class _CheckedFile(IndexDataCacheFile):
    """A function's index and data files, with a CRC-32 of each entry."""

    def save(self, key: object, data: object) -> None:
        # numba writes the index first. If the data then finds no room, the index names an older
        # kernel's file. So an entry also says which source file and signature it is for.
        payload = dumps((self._source_stamp, key, data))
        super().save(key, (zlib.crc32(payload), payload))

    def load(self, key: object) -> object:
        entry = super().load(key)
        if entry is None:
            return None
        checksum, payload = entry
        if zlib.crc32(payload) != checksum:
            return None
        source_stamp, saved_key, data = loads(payload)
        return data if (source_stamp, saved_key) == (self._source_stamp, key) else None


class SafeCache(FunctionCache):
    """The cache of one kernel. It raises `RuntimeError` if no cache folder can be written."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFile(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, sig: object, target_context: object) -> object:
        # numba's own method would first import its whole compiler, which takes a fifth of a second.
        # Cached machine code needs only the runtime. A miss still loads the compiler.
        rtsys.initialize(target_context)
        try:
            return self._load_overload(sig, target_context)
        except Exception as error:  # unpickling damaged bytes can raise anything
            logger.info("%r is damaged (%r), so the kernel is compiled again.", self, error)
            return None

    def save_overload(self, sig: object, data: object) -> None:
        try:
            try:
                super().save_overload(sig, data)
            except Exception:  # a damaged index cannot be added to, so start a new one
                self.flush()
                super().save_overload(sig, data)
        except OSError as error:
            logger.info("%r cannot be written (%r).", self, error)
