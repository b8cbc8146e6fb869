"""Writing a model's arrays for other tools."""

import numpy as np

from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.resources import Resources
from bsvd_dask.errors import InputError, warn
from bsvd_dask.factors.part import Factors
from bsvd_dask.io.location import Location
from bsvd_dask.io.write import writers
from bsvd_dask.io.write.atomic import replacing
from bsvd_dask.model.model import Model
from bsvd_dask.serving.export import as_arrays, as_table
from bsvd_dask.serving.export_vectors import PRIVACY_NOTICE, list_arrays

_ENDINGS = (*writers.WRITERS, ".npz")
_ASK_FOR_LISTS = "Pass lists=True, and write an .npz file."


def export_model(
    model: Model,
    out: Location,
    sides: list[str],
    lists: bool,
    history: Ratings | None,
    resources: Resources,
) -> None:
    """Write the `sides` of `model` to `out`. `Recommender.export` describes the options."""
    writers.check_out(out, [] if history is None else history.origin.paths, _ENDINGS)
    is_npz = writers.suffix(out) == ".npz"
    if lists and not is_npz:
        raise InputError(f"lists=True writes an .npz file, and {out} is not one.", "lists")
    if not lists and Factors not in model:
        raise InputError(
            f"A model of events has no factors or biases to export. {_ASK_FOR_LISTS}", "lists"
        )
    if not lists and history is not None:
        raise InputError(f"history= is only for lists. {_ASK_FOR_LISTS}", "lists")
    if not is_npz:
        writers.write_table(as_table(model, sides), out)
        return
    arrays = as_arrays(model, sides)
    if lists:
        with resources.open() as runner:
            arrays |= list_arrays(model, sides, history, runner)
        if "user" in sides:
            warn(f"{out}: {PRIVACY_NOTICE}")
    with replacing(out) as stream:
        np.savez(stream, **arrays)
