"""Where a fit keeps its snapshot, and how a fit that is started again is recognised."""

import hashlib
import os
import posixpath
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import dask
import fsspec
import numpy as np

from bsvd_dask import checks
from bsvd_dask.engine.graph import Graph
from bsvd_dask.kernels.hashing import mix
from bsvd_dask.kernels.rows import Tiled
from bsvd_dask.model.archive import check_writable, remove
from bsvd_dask.training.recipes import Recipe
from bsvd_dask.training.sweep import Sweeper

_SETTINGS = "method", "n_factors", "n_epochs", "rates", "regularization", "momentum", "tol"
_NAME = "checkpoint.bsvd"


def _hash_block(block: Tiled, *ranges: tuple[int, int]) -> int:
    """A sum over the block's ratings that is the same on any grid and in any order."""
    keys = np.zeros(block.records.shape[1], np.uint64)
    for local, (start, stop) in zip(block.records, ranges, strict=False):
        keys += np.where(local < stop - start, local + np.uint64(start + 1), 0)  # 0: an unknown id
        mix(keys)
    keys += block.records[2]
    return int(mix(keys).sum())


def _hash_ratings(ratings: Sweeper) -> int:
    graph, layout = Graph(), ratings.layout
    ranges = [list(pairwise(side.edges)) for side in layout.sides]
    tasks = layout.each_block(graph, _hash_block, ratings.blocks, ranges)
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
        "settings": repr([seed, *(getattr(recipe, name) for name in _SETTINGS)]),
    }


@contextmanager
def snapshot_path(folder: Any, needed: bool) -> Iterator[str | None]:
    """The snapshot's file: in `folder`, which a finished fit clears, or else a temporary one."""
    if folder is None and not needed:
        yield None
    elif folder is None:
        if parent := dask.config.get("temporary-directory", None):
            os.makedirs(parent, exist_ok=True)  # noqa: PTH103
        with tempfile.TemporaryDirectory(prefix="bsvd-", dir=parent) as scratch:
            yield f"{scratch}/{_NAME}"
    else:
        folder = checks.path("checkpoint_dir", folder)
        system, inner = fsspec.url_to_fs(folder)
        try:
            system.makedirs(inner, exist_ok=True)
        except OSError as error:
            raise ValueError(f"checkpoint_dir cannot be made: {error}. Choose another.") from error
        path = posixpath.join(folder, _NAME)
        check_writable(path)
        yield path
        remove(path)
