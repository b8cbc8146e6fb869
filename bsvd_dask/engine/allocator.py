"""Returning freed memory to the operating system.

glibc keeps the small blocks that a thread frees, but takes large arrays straight from the system.
After a shuffle, its freed pieces would therefore still count towards the next step's peak memory.
"""

import ctypes
import platform
import sys

_RATINGS_WORTH_TRIMMING = 2**22


def trim_after(n_ratings: int) -> None:
    """Release the free memory that a step on so many ratings has left in this process."""
    is_worth_it = n_ratings >= _RATINGS_WORTH_TRIMMING
    if is_worth_it and sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
