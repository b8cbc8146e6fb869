"""Returning freed memory to the operating system.

glibc's allocator keeps what a thread has freed, for that thread's later use. A large array never
comes from there, so after a shuffle the next step would come on top of the shuffle's small pieces.
"""

import ctypes
import platform

_RATINGS_WORTH_TRIMMING = 2**22


def trim_after(n_ratings: int) -> None:
    """Release the free memory that a step on so many ratings has left in this process."""
    if n_ratings >= _RATINGS_WORTH_TRIMMING and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
