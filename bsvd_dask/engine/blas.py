"""Keeping BLAS to one thread while our own threads have the cores.

After each call, OpenBLAS's threads spin for a while, which slows the tasks that follow. They would
also ignore `n_jobs`.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_lock, _restore = threading.Lock(), ExitStack()
_n_users = 0


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Limit BLAS in this process. The old limit returns when the last such block has ended."""
    global _n_users
    with _lock:
        if not _n_users:
            _restore.enter_context(_libraries().limit(limits=1))
        _n_users += 1
    try:
        yield
    finally:
        with _lock:
            _n_users -= 1
            if not _n_users:
                _restore.close()
