"""A folder of Parquet files that workers fill, and that replaces an older one only once whole."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import fsspec

from bsvd_dask.engine.runner import Runner
from bsvd_dask.io.atomic import exists

_OURS = re.compile(r"bsvd-part-\d+\.parquet")


def part_path(folder: str, number: int) -> str:
    """Return the path of one batch's file. Names sort in the order of batches."""
    return f"{folder}/bsvd-part-{number:05}.parquet"


def _visible(system: fsspec.AbstractFileSystem, folder: str) -> list[str]:
    """Return the names in a folder, except the hidden ones that Parquet readers ignore."""
    names = (path.rpartition("/")[2] for path in system.ls(folder, detail=False))
    return [name for name in names if not name.startswith(("_", "."))]


@contextmanager
def replacing_folder(out: str, runner: Runner) -> Iterator[str]:
    """Yield a temporary folder for the parts, which replace those in `out` when the block ends."""
    system, inner = fsspec.url_to_fs(out)
    parent, _, name = inner.rstrip("/").rpartition("/")
    inner, scratch = f"{parent}/{name}", f"{parent}/.{name[:100]}.{uuid.uuid4().hex[:8]}.tmp"
    old = _visible(system, inner) if system.isdir(inner) else []
    if system.isfile(inner) or not all(map(_OURS.fullmatch, old)):
        raise ValueError(
            f"{out} holds something other than recommendations. Name a new or an empty folder, or "
            "a file that ends in .csv, .parquet or .xlsx."
        )
    moved = []
    try:
        system.makedirs(scratch)
        system.touch(marker := f"{scratch}/_shared")
        if not all(runner.everywhere(partial(exists, system.unstrip_protocol(marker)))):
            raise ValueError(
                f"Not every worker can see {out}. Name a shared folder, or a file that ends in "
                ".parquet, which this process then writes."
            )
        yield system.unstrip_protocol(scratch)
        system.makedirs(inner, exist_ok=True)
        moves = [(f"{inner}/{part}", f"{scratch}/_{part}") for part in old]
        for move in moves + [(f"{scratch}/{p}", f"{inner}/{p}") for p in _visible(system, scratch)]:
            system.mv(*move)
            moved.append(move)
        moved.clear()
    finally:
        for source, target in reversed(moved):  # after a failure, the old parts go back
            system.mv(target, source)
        with suppress(OSError):
            system.rm(scratch, recursive=True)
