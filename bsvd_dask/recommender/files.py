"""What a model's file holds of an estimator, and the guard against undoing another's save."""

import errno
import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from bsvd_dask.errors import ConflictError, InputError
from bsvd_dask.io.archive import read_checksum
from bsvd_dask.io.location import Location
from bsvd_dask.item_item.options import in_days
from bsvd_dask.model.epochs import EpochReport
from bsvd_dask.model.model import Model
from bsvd_dask.model.storage import SavedModel, load_model, save_model

logger = logging.getLogger("bsvd_dask")

# These say where a fit runs, not what it learns, and would be wrong on another machine.
_NOT_SAVED = ("client", "n_jobs", "device", "checkpoint_dir")


def _as_json(value: np.generic | Mapping[str, object]) -> object:
    """Convert a parameter that `json` cannot write by itself."""
    return value.item() if isinstance(value, np.generic) else dict(value)


def to_save(
    model: Model,
    parameters: Mapping[str, object],
    epochs: tuple[EpochReport, ...],
    keep_ratings: bool | None,
) -> SavedModel:
    """Return the contents of the file. `keep_ratings` is the argument of `save`."""
    if keep_ratings and model.users.rated is None:
        raise InputError(
            "This model has no ratings to save. Fit it with keep_ratings=True.", "keep_ratings"
        )
    if keep_ratings not in (None, True):
        model = model.without_histories()
    elif model.users.rated is None:
        model = model.without_histories().with_marks(model.marks)
    saved = {name: value for name, value in parameters.items() if name not in _NOT_SAVED}
    saved["half_life"] = in_days(saved["half_life"])
    return SavedModel(model, json.loads(json.dumps(saved, default=_as_json)), epochs)


def _check_unchanged(target: Location, checksum: str) -> None:
    if read_checksum(target) not in (checksum, None):
        raise ConflictError(
            f"{target} was changed by someone else since this model was loaded or saved, so "
            "nothing was written. Load it again and repeat your change. In Python, "
            "BlockSVD.editing(path) makes writers take turns, and overwrite=True discards theirs."
        )


def write(target: Location, saved: SavedModel, expected: str | None) -> str:
    """Write a model file, and return its checksum.

    With an `expected` checksum, a file that has another one is not replaced.
    """
    if expected is not None:
        target = replace(target, precondition=partial(_check_unchanged, target, expected))
    try:
        checksum = save_model(target, saved)
    except OSError as error:
        if target.precondition is None or error.errno != errno.ENOSYS:
            raise
        # The precondition held, but this S3-compatible store has no conditional uploads.
        checksum = save_model(replace(target, precondition=None), saved)
    logger.info("Saved the model to %s.", target)
    return checksum


def read(source: Location, *, mmap: bool) -> tuple[SavedModel, str | None]:
    """Return the contents of a model file, and its checksum."""
    if mmap and not source.is_local:
        raise InputError(
            f"{source} is not on a local disk, so it cannot be mapped. Download it first, or "
            "leave mmap= out.",
            "mmap",
        )
    # The checksum is read first. If the file is replaced in between, a later save is refused.
    checksum = read_checksum(source)
    saved = load_model(source, mapped=mmap)
    logger.info("Loaded %s: %d users and %d items.", source, *saved.model.shape)
    return saved, checksum
