"""The methods that write and read files: `save`, `load` and `export`."""

import errno
import json
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Self

import numpy as np

from bsvd_dask import checks
from bsvd_dask.errors import ConflictError, InputError
from bsvd_dask.inference.export import as_arrays, as_table
from bsvd_dask.inference.list_export import PRIVACY_NOTICE, list_arrays
from bsvd_dask.io import writers
from bsvd_dask.io.archive import read_checksum
from bsvd_dask.io.atomic import check_writable, locked, replacing
from bsvd_dask.io.location import Location, PathLike, StorageOptions, locate
from bsvd_dask.model.storage import SavedModel, load_model, save_model
from bsvd_dask.recommender.arguments import RatingsLike, optional_ratings
from bsvd_dask.recommender.state import RecommenderState
from bsvd_dask.training.checkpoint_files import delete_finished
from bsvd_dask.training.list_fit import in_days

logger = logging.getLogger("bsvd_dask")

EXPORT_ENDINGS = (*writers.WRITERS, ".npz")
_NO_FACTORS = "A model of events has no factors or biases to export"
# These say where a fit runs, not what it learns, and would be wrong on another machine.
_NOT_SAVED = ("client", "n_jobs", "device", "checkpoint_dir")


def _as_json(value: np.generic | Mapping[str, object]) -> object:
    """Convert a parameter that `json` cannot write by itself."""
    return value.item() if isinstance(value, np.generic) else dict(value)


def _check_unchanged(target: Location, checksum: str) -> None:
    if read_checksum(target) not in (checksum, None):
        raise ConflictError(
            f"{target} was changed by someone else since this model was loaded or saved, so "
            "nothing was written. Load it again and repeat your change. In Python, "
            "BlockSVD.editing(path) makes writers take turns, and overwrite=True discards theirs."
        )


def _write(target: Location, saved: SavedModel) -> str:
    """Write a model file, and return its checksum."""
    try:
        return save_model(target, saved)
    except OSError as error:
        if target.precondition is None or error.errno != errno.ENOSYS:
            raise
    # The precondition held, but this S3-compatible store does not implement conditional uploads.
    return save_model(replace(target, precondition=None), saved)


class FileMethods(RecommenderState):
    """The part of `Recommender` that stores a model."""

    # The checksum of each file, by URL, when this estimator last loaded or saved it.
    _file_checksums: Mapping[str, str | None] = MappingProxyType({})

    def _to_save(self, keep_ratings: bool | None) -> SavedModel:
        model = self._fitted()
        if keep_ratings and model.users.rated is None:
            raise InputError(
                "This model has no ratings to save. Fit it with keep_ratings=True.", "keep_ratings"
            )
        if keep_ratings not in (None, True) or model.users.rated is None:
            model = model.without_histories()
        parameters = self._parameters() | self._fit_parameters
        parameters = {k: v for k, v in parameters.items() if k not in _NOT_SAVED}
        parameters["half_life"] = in_days(parameters["half_life"])
        parameters = json.loads(json.dumps(parameters, default=_as_json))
        return SavedModel(model, parameters, self._epochs)

    def save(
        self,
        path: PathLike,
        *,
        keep_ratings: bool | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions | None = None,
    ) -> None:
        """Write one file, at a path or an fsspec URL. A failure leaves an old file whole.

        Once the file is safe, the checkpoint of the fit is deleted.

        Parameters
        ----------
        keep_ratings
            The file holds the ratings that the model keeps, unless this is False. A file without
            them also lacks the item neighbours that rest on one user alone.
        overwrite
            If this model stems from the file, and someone else has replaced the file since, saving
            would undo their work. That raises `ConflictError`, unless `overwrite` is True.
        storage_options
            fsspec's options for a URL, such as credentials.
        """
        checks.choice("keep_ratings", keep_ratings, (None, True, False))
        self._fitted()
        target = locate(path, storage_options)
        check_writable(target)
        with locked(target), self._write_lock():
            known = self._file_checksums.get(target.url)
            if known is not None and not (overwrite or self._is_fresh_fit):
                target = replace(target, precondition=partial(_check_unchanged, target, known))
            checksum = _write(target, self._to_save(keep_ratings))
            self._file_checksums = {**self._file_checksums, target.url: checksum}
            logger.info("Saved the model to %s.", target)
            if checkpoint_dir := vars(self).pop("_checkpoint", None):
                delete_finished(checkpoint_dir)

    @classmethod
    def load(
        cls, path: PathLike, *, mmap: bool = False, storage_options: StorageOptions | None = None
    ) -> Self:
        """Open a model that `save` wrote, at a path or an fsspec URL.

        With `mmap=True`, the arrays of a local file are memory-mapped, read-only, so that all
        processes on a machine share one copy. The file may then be replaced by renaming another
        over it, as `save` does, but nothing may write into it.
        """
        checks.choice("mmap", mmap, (True, False))
        source = locate(path, storage_options)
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
        loaded = cls(**saved.parameters)
        loaded._file_checksums = {source.url: checksum}
        loaded._fit_parameters = loaded._learning_parameters()
        return loaded._set_model(saved.model, saved.epochs)

    @classmethod
    @contextmanager
    def editing(
        cls,
        path: PathLike,
        out: PathLike | None = None,
        *,
        storage_options: StorageOptions | None = None,
    ) -> Iterator[Self]:
        """Load a model for a `with` block, and save it to `out` or `path` if the block succeeds.

        Other writers of a local file wait meanwhile, so two jobs that update one model both land.
        Remote storage has no locks. There, the later of two jobs that each replace the file they
        loaded gets a `ConflictError`.
        """
        target = locate(path if out is None else out, storage_options)
        check_writable(target)
        with locked(target):
            model = cls.load(path, storage_options=storage_options)
            yield model
            model.save(target.name, storage_options=storage_options)

    def export(
        self,
        path: PathLike,
        *,
        side: str | None = None,
        lists: bool = False,
        history: RatingsLike | None = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        """Write the ids, factors and biases for other tools, as .parquet, .csv, .xlsx or .npz.

        Parameters
        ----------
        side
            "user" or "item", to write only those.
        lists
            Add to an .npz what top-N lists need: `user_vectors @ item_vectors.T` is the dense part
            of the scores, which is all of them with `n_neighbors=0`. The file then also has each
            user's seen items, so it reveals who rated what.
        history
            The training ratings, for `lists` of a model that does not keep them.
        """
        checks.choice("side", side, (None, "user", "item"))
        checks.choice("lists", lists, (True, False))
        model, sides = self._fitted(), [side] if side else ["user", "item"]
        out, earlier = locate(path, storage_options), optional_ratings(history, model)
        writers.check_out(out, [] if earlier is None else earlier.origin.paths, EXPORT_ENDINGS)
        is_npz = writers.suffix(out) == ".npz"
        if lists and not is_npz:
            raise InputError(f"lists=True writes an .npz file, and {out} is not one.", "lists")
        if not lists and (model.events is not None or history is not None):
            cause = "history= is only for lists" if model.events is None else _NO_FACTORS
            raise InputError(f"{cause}. Pass lists=True, and write an .npz file.", "lists")
        if not is_npz:
            writers.write_table(as_table(model, sides), out)
            return
        arrays = as_arrays(model, sides)
        if lists:
            with self._runner() as runner:
                arrays |= list_arrays(model, sides, earlier, runner)
            if "user" in sides:
                warnings.warn(f"{out}: {PRIVACY_NOTICE}", stacklevel=2)
        with replacing(out) as stream:
            np.savez(stream, **arrays)
