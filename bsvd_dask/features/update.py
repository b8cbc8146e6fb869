"""Features in `fold_in` and `update`."""

from dataclasses import replace

import numpy as np

from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.runner import Runner
from bsvd_dask.factors.part import with_stored_prior
from bsvd_dask.features.fit import (
    Catalogue,
    learn_features,
    with_ids,
    without_features,
)
from bsvd_dask.features.part import side_features, with_side_features
from bsvd_dask.features.side import SideFeatures
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.model.model import Model, Side


def differing(side: Side, features: SideFeatures, catalogue: Catalogue) -> np.ndarray:
    """Mark the catalogue's ids that the side has, but with other `features`."""
    rows = side.ids.locate(catalogue.ids)
    old, new = features.matrix.take(rows), catalogue.matrix
    differs = old.counts != new.counts
    alike = np.flatnonzero(~differs)
    old, new = old.take(alike), new.take(alike)
    differs[alike[new.rows[(old.indices != new.indices) | ~np.isclose(old.data, new.data)]]] = True
    if features.cells is not None:
        differs |= (features.cells[rows] != catalogue.cells).any(axis=1)
    marks: np.ndarray = differs & (rows >= 0)
    return marks


def set_features(model: Model, axis: int, catalogue: Catalogue, chosen: np.ndarray) -> Model:
    """Set the features of the catalogue's ids that the mask `chosen` marks, and add new ids."""
    if not chosen.any():
        return model
    ids = catalogue.ids.filter(chosen)
    grown = with_ids(with_stored_prior(model), axis, ids)
    side, old = grown.sides[axis], side_features(grown, axis)
    assert old is not None
    rows = side.ids.locate(ids)
    if (cells := old.cells) is not None and catalogue.cells is not None:
        cells = cells.copy()
        cells[rows] = catalogue.cells[chosen]
    features = replace(
        old,
        space=catalogue.space,
        matrix=old.matrix.with_rows(rows, catalogue.matrix.take(np.flatnonzero(chosen))),
        cells=cells,
        n_changes=old.n_changes + int(np.count_nonzero(side.counts[rows])),
    )
    return with_side_features(grown, axis, features, rows, model)


def refit_features(model: Model, history: Ratings | None, runner: Runner) -> Model:
    """Return `model` with its feature maps fitted anew.

    The fit needs the users' histories. If a model with lists keeps no ratings and there is no
    `history`, it is returned as it is.
    """
    if ListModel in model and model.users.rated is None and history is None:
        return model
    catalogues = Catalogue.of(model, 0), Catalogue.of(model, 1)
    return learn_features(without_features(model), catalogues, history, runner)
