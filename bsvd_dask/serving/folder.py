"""A folder of Parquet files that workers fill, and that replaces an older one only once whole."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import fsspec

from bsvd_dask.engine.runner import Runner

_OURS = re.compile(r"bsvd-part-\d+\.parquet")


def part_path(folder: str, number: int) -> str:
    """The file for one batch. Names sort in the order of batches."""
    return f"{folder}/bsvd-part-{number:05}.parquet"


def _exists(path: str) -> bool:
    system, inner = fsspec.url_to_fs(path)
    return bool(system.exists(inner))


@contextmanager
def replacing_folder(out: str, runner: Runner) -> Iterator[str]:
    """A folder beside `out` to write parts in. It takes the place of an older set of parts."""
    system, inner = fsspec.url_to_fs(out)
    parent, _, name = inner.rstrip("/").rpartition("/")
    inner, scratch = f"{parent}/{name}", f"{parent}/.{name[:100]}.{uuid.uuid4().hex[:8]}.tmp"
    old = system.ls(inner, detail=False) if system.exists(inner) else []
    if not all(_OURS.fullmatch(path.rpartition("/")[2]) for path in old):
        raise ValueError(
            f"{out} holds something other than recommendations. Name a new or an empty folder, or "
            "a file that ends in .csv, .parquet or .xlsx."
        )
    try:
        system.makedirs(scratch)
        system.touch(marker := f"{scratch}/_shared")
        if not all(runner.everywhere(partial(_exists, system.unstrip_protocol(marker)))):
            raise ValueError(
                f"Not every worker can see {out}. Name a shared folder, or a file that ends in "
                ".parquet, which this process then writes."
            )
        yield system.unstrip_protocol(scratch)
        system.makedirs(inner, exist_ok=True)
        new = [
            path
            for path in system.ls(scratch, detail=False)
            if _OURS.fullmatch(path.rpartition("/")[2])
        ]
        for path in old:
            system.rm_file(path)
        for path in new:
            system.mv(path, f"{inner}/{path.rpartition('/')[2]}")
    finally:
        with suppress(OSError):
            system.rm(scratch, recursive=True)
