"""Options that several commands share."""

import argparse
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bsvd_dask import checks
from bsvd_dask.errors import ClusterError

_ROLES = ("user", "item", "rating", "timestamp")
_FLAGS = {role: f"--{role}-column" for role in _ROLES} | {
    "n_factors": "--factors",
    "n_epochs": "--epochs",
    "n_blocks": "--blocks",
    "n_jobs": "--jobs",
    "random_state": "--seed",
    **{
        name: "--" + name.replace("_", "-")
        for name in (
            "layout",
            "missing",
            "encoding",
            "unknown",
            "test_size",
            "per_user",
            "by",
            "device",
            "method",
            "history",
            "liked",
            "at",
            "ranking",
            "keep_ratings",
            "min_ratings",
        )
    },
    "exclude_seen": "--include-seen",
    "n_trials": "--trials",
    "n": "-n",
    "learning_rate": "--learning-rate",
    "checkpoint_dir": "--checkpoint-dir",
}


def with_flags(message: str) -> str:
    """A library's message, with the flags for the Python parameters that it names."""
    named = {*re.findall(r"(\w+)=", message), *re.findall(r"\w+_\w+", message)}
    flags = [flag for name, flag in _FLAGS.items() if name in named]
    if "timestamp=False" in message:
        flags[flags.index("--timestamp-column")] = "--timestamp-column none"
    return f"{message} (On the command line: {', '.join(flags)}.)" if flags else message


def _column(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def share_or_count(text: str) -> float:
    """The value of `--test-size`."""
    return int(text) if text.isdecimal() else float(text)


def add_reading(parser: argparse.ArgumentParser) -> None:
    """How to read a file."""
    group = parser.add_argument_group("reading")
    for role in _ROLES:
        about = f"the {role}'s column: a name, or a position from 0"
        about += "; 'none' leaves times out" * (role == "timestamp")
        group.add_argument(
            _FLAGS[role], dest=f"{role}_column", type=_column, metavar="COLUMN", help=about
        )
    group.add_argument(
        "--layout", choices=["auto", "long", "wide"], default="auto", help="wide: a column per item"
    )
    group.add_argument(
        "--missing", type=float, metavar="VALUE", help="a value that means 'not rated'"
    )
    group.add_argument("--encoding", help="of text files, such as cp1252")


def reading(args: argparse.Namespace) -> dict[str, Any]:
    """The options of `add_reading`, as `read_ratings` takes them."""
    options = {role: getattr(args, f"{role}_column") for role in _ROLES}
    options |= {name: getattr(args, name) for name in ("layout", "missing", "encoding")}
    return options | {"timestamp": False} if args.timestamp_column == "none" else options


def add_history(parser: argparse.ArgumentParser) -> None:
    """The ratings that a model does not keep."""
    about = "the training ratings, if the model does not keep them"
    parser.add_argument("--history", metavar="RATINGS", help=about)


def add_titles(parser: argparse.ArgumentParser) -> None:
    """The names of items."""
    parser.add_argument("--titles", metavar="FILE", help="a table of item ids and titles")


def add_lists(parser: argparse.ArgumentParser) -> None:
    """What a ranked list holds."""
    add = parser.add_argument
    add("-n", type=int, default=10, help="the length of each list; default: 10")
    add("--by", choices=["blend", "rating"], help="default: blend, if the model has it")
    add("--exclude-item", dest="exclude_items", action="append", metavar="ID", help="may repeat")
    add("--min-ratings", type=int, metavar="N", help="list only what has so many training ratings")
    add_titles(parser)


def add_json(parser: argparse.ArgumentParser) -> None:
    """The choice of one JSON document over a table."""
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def add_place(parser: argparse.ArgumentParser, *, gpus: bool = False) -> None:
    """Where to run."""
    group = parser.add_argument_group("where to run (default: threads on every core)")
    place = group.add_mutually_exclusive_group()
    place.add_argument("--jobs", type=int, metavar="N", help="on N threads")
    place.add_argument("--workers", type=int, metavar="N", help="on N local worker processes")
    place.add_argument("--scheduler", metavar="ADDRESS", help="on a running Dask cluster")
    parser.set_defaults(gpus=None)
    if gpus:
        place.add_argument("--gpus", type=int, metavar="N", help="on N local GPUs, a worker each")


def runner(args: argparse.Namespace) -> Any:
    """A runner on the active client, or on the threads that `--jobs` asks for."""
    from bsvd_dask.engine.resources import Resources

    return Resources(n_jobs=args.jobs).open()


def _local_cluster(args: argparse.Namespace) -> Any:
    # By default, a dashboard would listen on every interface.
    private = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    if args.workers is not None:
        from dask.system import CPU_COUNT
        from distributed import LocalCluster

        count = checks.whole("--workers", args.workers, 1)
        return LocalCluster(
            n_workers=count, threads_per_worker=max(CPU_COUNT // count, 1), **private
        )

    from bsvd_dask.kernels.devices import describe_gpus, gpu_problem

    if problem := gpu_problem():
        raise ValueError(f"--gpus finds no GPU: {problem}.")
    count = checks.whole("--gpus", args.gpus, 1, len(describe_gpus()))
    try:
        from dask_cuda import LocalCUDACluster
    except ImportError as error:
        raise ValueError(f'--gpus needs dask-cuda ({error}). Run pip install ".[gpu]".') from error
    return LocalCUDACluster(n_workers=count, **private)


@contextmanager
def connected(args: argparse.Namespace) -> Iterator[Any]:
    """Make the client that `add_place`'s options ask for the active one, if they ask for one."""
    if args.workers is args.scheduler is args.gpus is None:
        yield None
        return
    from distributed import Client

    if args.scheduler is None:
        with _local_cluster(args) as cluster, Client(cluster) as client:
            yield client
        return
    try:
        client = Client(args.scheduler)
    except (OSError, TypeError, RuntimeError) as error:
        raise ClusterError(
            f"The scheduler at {args.scheduler} cannot be reached: {error}. Check the address, "
            "that `dask scheduler` runs there, and Dask's TLS settings."
        ) from error
    with client:
        yield client
