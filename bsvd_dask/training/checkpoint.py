"""Checkpoints: the fingerprint by which a fit recognises its own checkpoint.

Users' unfinished checkpoints hold fingerprints, so their keys and their text must not change.
"""

import hashlib
import re
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from bsvd_dask.blocks.sweep import Sweeper
from bsvd_dask.factors.methods.hyperparameters import PerGroup
from bsvd_dask.kernels.hashing import mix
from bsvd_dask.kernels.memory import TiledBlock
from bsvd_dask.kernels.threads import in_slices
from bsvd_dask.training.job import Job

# Each key names something that must match, in the words of the error for a mismatch.
Fingerprint: TypeAlias = dict[str, str | None]
VALIDATION = "validation ratings"

_GROUPS = "Groups(user_factors={!r}, item_factors={!r}, user_bias={!r}, item_bias={!r})"


def _hash_block(block: TiledBlock, users: tuple[int, int], items: tuple[int, int]) -> int:
    """Sum a hash of each rating. `users` and `items` are the block's ranges among all rows."""

    def hash_slice(*records: np.ndarray) -> int:
        keys = np.zeros(len(records[0]), np.uint64, like=records[0])
        for local_rows, (start, stop) in zip(records[:2], (users, items), strict=True):
            is_known = local_rows < stop - start
            keys += (local_rows.astype(np.uint64) + np.uint64(start + 1)) * is_known
            mix(keys)
        keys += records[2]
        return int(mix(keys).sum())

    return sum(in_slices(hash_slice, *(block.records[field] for field in range(3))))


def _hash_ratings(blocks: Sweeper) -> int:
    """Return a hash of the ratings that is the same on any grid and in any order."""
    graph, layout = blocks.graph(), blocks.layout
    ranges = [list(pairwise(side.boundaries.tolist())) for side in layout.sides]
    tasks = layout.each_block(graph, _hash_block, blocks.blocks, ranges)
    return sum(blocks.runner.compute(graph, tasks)) % 2**64


def _describe_settings(job: Job) -> str:
    settings = job.solver.settings
    values = (
        job.seed,
        job.solver.name,
        settings.n_factors,
        settings.n_epochs,
        settings.learning_rate,
        settings.regularization,
        settings.momentum,
        settings.tol,
    )
    texts = [_GROUPS.format(*v) if isinstance(v, PerGroup) else repr(v) for v in values]
    return f"[{', '.join(texts)}]"


def fingerprint(job: Job, training: Sweeper, validation: Sweeper | None) -> Fingerprint:
    """Return what two fits must share for one to resume from the other's checkpoint."""
    ids = hashlib.sha256()
    for side in training.layout.sides:
        ids.update(repr(side.ids.values.to_pylist()).encode())
    units = training.layout.distribution
    return {
        "ratings": f"{_hash_ratings(training)} {ids.hexdigest()} {units.centre} {units.scale}",
        VALIDATION: None if validation is None else str(_hash_ratings(validation)),
        "settings": _describe_settings(job),
    }


def _comparable(fingerprint: Fingerprint, version: int) -> Fingerprint:
    """Return the part of a fingerprint that is computed today as it was in that format `version`.

    Since version 1, the default rates and penalties have changed, and so has the baseline that is
    subtracted from some validation ratings. Since version 2, so have the time biases, which are
    subtracted from all ratings.
    """
    found, settings = dict(fingerprint), fingerprint.get("settings") or ""  # a snapshot has none
    other_time_bias = version < 3 and "'temporal'" in settings
    if other_time_bias:
        found["ratings"] = (found["ratings"] or "").partition(" ")[2]
    if other_time_bias or version == 1:
        found[VALIDATION] = found[VALIDATION] and "some"
    if version == 1:
        found["settings"] = re.sub(r"Groups\(.*?\)", "", settings)
    return found


def differences(saved: Fingerprint, version: int, current: Fingerprint) -> list[str]:
    """Return what keeps the `current` fit from resuming a checkpoint of this format `version`."""
    saved, current = _comparable(saved, version), _comparable(current, version)
    return [key for key in current if saved.get(key) != current[key]]
