"""Clean-up on SIGTERM and SIGHUP, by which Kubernetes, SLURM and a closed terminal end a job.

By default these signals kill Python at once, and no `finally` or `with` block is left properly.
"""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]


class Terminated(SystemExit):
    """A signal asked this process to end. The exit status is 128 plus the signal's number."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


def _terminate(number: int, _frame: object) -> None:
    # A job manager may signal both a process and its group. The repeat must not stop the clean-up.
    error = sys.exception()
    while error is not None:
        if isinstance(error, Terminated):
            return
        error = error.__context__
    raise Terminated(128 + number)


@contextmanager
def exit_on_termination() -> Iterator[None]:
    """Within the block, let a termination signal raise `Terminated`, as Ctrl-C raises its error.

    A signal that the program handles or ignores by itself is left alone. So are all signals outside
    the main thread, which alone can set a handler.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    ours = [n for n in _SIGNALS if in_main_thread and signal.getsignal(n) is signal.SIG_DFL]
    try:
        for number in ours:
            signal.signal(number, _terminate)
        yield
    finally:
        for number in ours:
            if signal.getsignal(number) is _terminate:
                signal.signal(number, signal.SIG_DFL)
