"""The `bsvd` command. Each subcommand is a module with `configure(parser)` and `run(args)`.

They import the library inside `run`, so that `--help` and usage errors are quick.
"""

import argparse
import gc
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

from bsvd_dask import __version__
from bsvd_dask.cli.flags import with_flags
from bsvd_dask.cli.output import plain
from bsvd_dask.errors import ClusterError, GpuError, InputWarning
from bsvd_dask.signals import Terminated, exit_on_termination

_COMMANDS = (
    *("demo", "train", "predict", "recommend", "similar", "evaluate", "update", "tune", "report"),
    *("explain", "rerank", "forget", "inspect", "split", "cross-validate", "export", "doctor"),
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("bsvd", description="Recommenders from ratings or events.")
    parser.add_argument("--version", action="version", version=f"bsvd-dask {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in _COMMANDS:
        module = import_module(f"{__name__}.{name.replace('-', '_')}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(command)
        command.set_defaults(run=module.run)
    return parser


@contextmanager
def _input_warnings_once() -> Iterator[None]:
    """Print each distinct `InputWarning` to standard error once, however many fits repeat it."""
    show_other, printed = warnings.showwarning, set()

    def show(message: Warning | str, *details: Any, **more: Any) -> None:
        if not isinstance(message, InputWarning):
            show_other(message, *details, **more)
        elif str(message) not in printed:
            printed.add(str(message))
            sys.stderr.write(_format_warning(message))

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. A user's mistake gives one message and the status 2."""
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _input_warnings_once(), exit_on_termination():
            status = args.run(args)
            sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`; Python would flush again on exit, and complain
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, MemoryError, ClusterError, GpuError) as error:
        print(f"bsvd: error: {with_flags(error) or 'out of memory'}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("bsvd: interrupted", file=sys.stderr)
        return 130
    except Terminated as termination:
        with suppress(OSError):  # after SIGHUP, the terminal is gone
            print("bsvd: terminated", file=sys.stderr)
        return termination.status
    return status or 0


def _format_warning(message: Warning | str, *_: object, **__: object) -> str:
    return f"bsvd: warning: {plain(with_flags(message))}\n"


def as_process() -> int:
    """Run `main` in a process that does nothing else, as the installed `bsvd` does.

    Imports make so many objects that looking for cycles among them would be a third of a short
    command. So the garbage collector runs rarely, and not at all at exit.
    """
    gc.set_threshold(500_000)
    warnings.formatwarning = _format_warning
    status = main()
    gc.freeze()
    return status
