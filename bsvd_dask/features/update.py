"""Features in `fold_in`, `update` and `forget`."""

from dataclasses import replace

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.runner import Runner
from bsvd_dask.features.fit import (
    Catalogue,
    learn_features,
    with_ids,
    without_features,
)
from bsvd_dask.model.model import Model, Side


def differing(side: Side, catalogue: Catalogue) -> np.ndarray:
    """Mark the catalogue's ids that the side has, but with other features."""
    assert side.features is not None
    rows = side.ids.locate(catalogue.ids)
    old, new = side.features.matrix.take(rows), catalogue.matrix
    differs = old.counts != new.counts
    alike = np.flatnonzero(~differs)
    old, new = old.take(alike), new.take(alike)
    differs[alike[new.rows[(old.indices != new.indices) | ~np.isclose(old.data, new.data)]]] = True
    marks: np.ndarray = differs & (rows >= 0)
    return marks


def set_features(model: Model, axis: int, catalogue: Catalogue, chosen: np.ndarray) -> Model:
    """Set the features of the catalogue's ids that the mask `chosen` marks, and add new ids."""
    if not chosen.any():
        return model
    ids = catalogue.ids.filter(chosen)
    model = with_ids(model.with_stored_prior(), axis, ids)
    side = model.sides[axis]
    assert side.features is not None
    rows, old = side.ids.locate(ids), side.features
    others = np.arange(len(side.ids))
    others[rows] = -1
    parts = [old.matrix.take(others), catalogue.matrix.take(np.flatnonzero(chosen))]
    features = replace(
        old,
        space=catalogue.space,
        matrix=CSR.join(len(others), parts, [slice(None), rows]),
        n_changes=old.n_changes + int(np.count_nonzero(side.counts[rows])),
    )
    return model.with_side(axis, side.with_features_in_place(features, rows))


def refit_features(model: Model, history: Ratings | None, runner: Runner) -> Model:
    """Return `model` with its feature maps fitted anew.

    The fit needs the users' histories. If a model with lists keeps no ratings and there is no
    `history`, it is returned as it is.
    """
    if model.lists is not None and model.users.rated is None and history is None:
        return model
    catalogues = Catalogue.of(model.users), Catalogue.of(model.items)
    return learn_features(without_features(model), catalogues, history, runner)
