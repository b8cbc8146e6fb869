"""A snapshot on disk, from which the same fit resumes on any grid."""

import hashlib
import os
from dataclasses import asdict, astuple
from typing import Any

import fsspec
import numpy as np

from bsvd_dask.blocks.grid import Layout
from bsvd_dask.engine.graph import Graph
from bsvd_dask.kernels import rows
from bsvd_dask.kernels.cpu import Tiled
from bsvd_dask.kernels.hashing import mix
from bsvd_dask.model.archive import check_writable, read_archive, write_archive
from bsvd_dask.training.history import EpochReport
from bsvd_dask.training.recipes import Recipe
from bsvd_dask.training.state import Best, State
from bsvd_dask.training.sweep import Stripes, Sweeper

_KIND, _VERSION = "checkpoint", 1
_SIDES = ("users", "items")
_KEPT = [rows.BIAS - rows.LANES, rows.COUNT - rows.LANES]  # the scalars that outlast an epoch


def _hash_block(block: Tiled, *ranges: np.ndarray) -> int:
    """A sum over the block's ratings that is the same on any grid and in any order."""
    keys = np.zeros(block.records.shape[1], np.uint64)
    for local, (start, stop) in zip(block.records, ranges, strict=False):
        keys += np.where(local < stop - start, local + np.uint64(start + 1), 0)  # 0: an unknown id
        mix(keys)
    keys += block.records[2]
    return int(mix(keys).sum())


def _hash_ratings(ratings: Sweeper) -> int:
    graph, layout = Graph(), ratings.layout
    users, items = (side.edges for side in layout.sides)
    tasks = [
        graph.add(
            _hash_block, block, users[a : a + 2], items[b : b + 2], home=(a, b)[layout.resident]
        )
        for (a, b), block in zip(layout.coordinates, ratings.blocks, strict=True)
    ]
    return sum(ratings.runner.compute(graph, tasks)) % 2**64


def fingerprint(
    recipe: Recipe, seed: int, training: Sweeper, held: Sweeper | None
) -> dict[str, Any]:
    """What makes two fits the same."""
    ids = hashlib.sha256()
    for side in training.layout.sides:
        ids.update(repr(side.ids.values.to_pylist()).encode())
    spread = training.layout.spread
    return {
        "ratings": f"{_hash_ratings(training)} {ids.hexdigest()} {spread.centre} {spread.scale}",
        "validation ratings": held and str(_hash_ratings(held)),
        "settings": f"{seed} {astuple(recipe)}",
    }


def _pack(prefix: str, stripes: Stripes, k: int) -> dict[str, np.ndarray]:
    columns = [*range(k), *_KEPT]
    return {
        prefix + name: np.concatenate([stripe[:-1, columns] for stripe in side])
        for name, side in zip(_SIDES, stripes, strict=True)
    }


def _unpack(prefix: str, arrays: dict[str, np.ndarray], layout: Layout, k: int) -> Stripes:
    stripes: Stripes = [], []
    for name, side, made in zip(_SIDES, layout.sides, stripes, strict=True):
        for values in side.cut(arrays[prefix + name]):
            made.append(rows.new_stripe(len(values), k))
            made[-1][:-1, [*range(k), *_KEPT]] = values
    return stripes


class Checkpoint:
    """The one file that a fit keeps in `checkpoint_dir`."""

    def __init__(self, folder: Any, n_factors: int) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise ValueError(f"checkpoint_dir must be a path, not {folder!r}.")
        self.k, self.identity = n_factors, dict[str, Any]()
        self.path = f"{os.fspath(folder).rstrip('/')}/checkpoint.bsvd"
        self._system, self._inner = fsspec.url_to_fs(self.path)
        try:
            self._system.makedirs(self._inner.rpartition("/")[0], exist_ok=True)
        except OSError as error:
            raise ValueError(f"checkpoint_dir cannot be made: {error}. Choose another.") from error
        check_writable(self.path)

    def read(self, layout: Layout) -> State | None:
        """The saved snapshot, if there is one. That of a fit with another `identity` is refused."""
        if not self._system.exists(self._inner):
            return None
        header, arrays = read_archive(self.path, _KIND, _VERSION)
        if other := [what for what, value in self.identity.items() if header["fit"][what] != value]:
            raise ValueError(
                f"{self.path} is the checkpoint of an unfinished fit with other "
                f"{' and '.join(other)}. Start that fit again to finish it, delete the file, or "
                "choose another checkpoint_dir."
            )
        best = None
        if header["best_shift"] is not None:
            best = Best(_unpack("best_", arrays, layout, self.k), header["best_shift"])
        history = tuple(EpochReport(**report) for report in header["history"])
        return State(_unpack("", arrays, layout, self.k), history, header["last_error"], best)

    def write(self, snapshot: State) -> None:
        """Replace the saved snapshot, atomically."""
        arrays, best = _pack("", snapshot.stripes, self.k), snapshot.best
        if best is not None:
            arrays |= _pack("best_", best.stripes, self.k)
        header = {
            "fit": self.identity,
            "history": [asdict(report) for report in snapshot.history],
            "last_error": snapshot.last_error,
            "best_shift": best and best.shift,
        }
        write_archive(self.path, _KIND, _VERSION, header, arrays)

    def clear(self) -> None:
        """Remove the checkpoint of a finished fit, and what a killed one had half written."""
        for entry in self._system.ls(self._inner.rpartition("/")[0], detail=False):
            name = entry.rpartition("/")[2]
            if name == "checkpoint.bsvd" or (
                name.startswith(".checkpoint.bsvd.") and name.endswith(".tmp")
            ):
                self._system.rm_file(entry)
