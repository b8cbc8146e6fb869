"""Features in `fold_in`, `update` and `forget`."""

from dataclasses import replace

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.runner import Runner
from bsvd_dask.model.model import Model, Side
from bsvd_dask.training.feature_fit import (
    Catalogue,
    learn_features,
    with_ids,
    without_features,
)

_MAX_CHANGED_SHARE = 0.1  # of the rated rows, whose features may change before they are learnt anew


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


def _is_stale(model: Model, before: Model) -> bool:
    """Whether the maps were learnt from other features, or from another top-N model."""
    sides = [(side.features, side.counts) for side in model.sides if side.features is not None]
    if any(f.n_changes > _MAX_CHANGED_SHARE * np.count_nonzero(counts) for f, counts in sides):
        return True
    if not sides or model.lists is None or before.lists is None:
        return False
    # Only a new fit of the top-N model replaces this array.
    return model.lists.eigenvalues is not before.lists.eigenvalues


def refresh_features(model: Model, before: Model, history: Ratings | None, runner: Runner) -> Model:
    """Return `model`, with its feature maps fitted again if the change from `before` needs that.

    The fit needs the users' histories. If a model with lists keeps no ratings and there is no
    `history`, it is returned as it is.
    """
    has_histories = model.lists is None or model.users.rated is not None or history is not None
    if not (has_histories and _is_stale(model, before)):
        return model
    catalogues = Catalogue.of(model.users), Catalogue.of(model.items)
    return learn_features(without_features(model), catalogues, history, runner)
