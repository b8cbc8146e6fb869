"""The methods that write and read files: `save`, `load` and `export`."""

import json
from collections.abc import Mapping
from typing import Self

import numpy as np

from bsvd_dask import checks
from bsvd_dask.errors import InputError
from bsvd_dask.inference.export import as_arrays, as_table
from bsvd_dask.io import writers
from bsvd_dask.io.atomic import replacing
from bsvd_dask.model.storage import SavedModel, load_model, save_model
from bsvd_dask.recommender.arguments import PathLike
from bsvd_dask.recommender.state import RecommenderState

EXPORT_ENDINGS = (*writers.WRITERS, ".npz")
# These say where a fit runs, not what it learns, and would be wrong on another machine.
_NOT_SAVED = ("client", "n_jobs", "device", "checkpoint_dir")


def _as_json(value: np.generic | Mapping[str, object]) -> object:
    """Convert a parameter that `json` cannot write by itself."""
    return value.item() if isinstance(value, np.generic) else dict(value)


class FileMethods(RecommenderState):
    """The part of `Recommender` that stores a model."""

    def save(self, path: PathLike, *, keep_ratings: bool | None = None) -> None:
        """Write one file, at a path or an fsspec URL. A failure leaves an old file whole.

        The file holds the ratings that the model keeps, unless `keep_ratings` is False.
        """
        checks.choice("keep_ratings", keep_ratings, (None, True, False))
        model = self._fitted()
        if keep_ratings and model.users.rated is None:
            raise InputError(
                "This model has no ratings to save. Fit it with keep_ratings=True.", "keep_ratings"
            )
        if keep_ratings not in (None, True):
            model = model.without_ratings
        parameters = self._parameters() | self._fit_parameters
        parameters = {k: v for k, v in parameters.items() if k not in _NOT_SAVED}
        parameters = json.loads(json.dumps(parameters, default=_as_json))
        save_model(path, SavedModel(model, parameters, self._epochs))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Open a model that `save` wrote, at a path or an fsspec URL."""
        saved = load_model(path)
        loaded = cls(**saved.parameters)
        loaded._fit_parameters = loaded._learning_parameters()
        return loaded._set_model(saved.model, saved.epochs)

    def export(self, path: PathLike, *, side: str | None = None) -> None:
        """Write the ids, factors and biases for other tools, as .parquet, .csv, .xlsx or .npz.

        `side` is "user" or "item" to write only those.
        """
        checks.choice("side", side, (None, "user", "item"))
        model = self._fitted()
        sides = [side] if side else ["user", "item"]
        out = checks.path("path", path)
        writers.check_out(out, [], EXPORT_ENDINGS)
        if writers.suffix(out) == ".npz":
            with replacing(out) as stream:
                np.savez(stream, **as_arrays(model, sides))
        else:
            writers.write_table(as_table(model, sides), out)
