"""Where a fit keeps its snapshots, and when they are deleted.

A fit that finishes has not yet saved its model. So its checkpoint is only renamed, and `save`
deletes it. Until then the same fit can resume from it, and any other fit may replace it.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dask

from bsvd_dask.io.location import Location, locate
from bsvd_dask.io.write import atomic

_UNFINISHED, _FINISHED = "checkpoint.bsvd", "finished.bsvd"


def finished_beside(snapshot: Location) -> Location:
    """Return the name that the checkpoint `snapshot` gets when its fit finishes."""
    return snapshot.sibling(_FINISHED)


@contextmanager
def snapshot_path(checkpoint_dir: Location | None, needed: bool) -> Iterator[Location | None]:
    """Yield the file for a fit's snapshots.

    Without `checkpoint_dir` it is a temporary file if one is `needed`, and otherwise None.
    """
    if checkpoint_dir is None and not needed:
        yield None
    elif checkpoint_dir is None:
        if parent := dask.config.get("temporary-directory", None):
            Path(parent).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="bsvd-", dir=parent) as scratch:
            yield locate(scratch) / _UNFINISHED
    else:
        snapshot = checkpoint_dir / _UNFINISHED
        with atomic.explaining_unwritable(checkpoint_dir, "checkpoint_dir"):
            checkpoint_dir.make_folder()
        for file in (snapshot, finished_beside(snapshot)):
            atomic.check_writable(file, "checkpoint_dir")
        yield snapshot
        with atomic.locked(snapshot):  # this also clears away what a killed fit was writing
            if snapshot.exists():
                atomic.discard(finished_beside(snapshot))
                snapshot.move_to(finished_beside(snapshot))


def delete_finished(checkpoint_dir: Location) -> None:
    """Delete the checkpoint of a finished fit. Call this once the model is saved."""
    atomic.discard(checkpoint_dir / _FINISHED)
