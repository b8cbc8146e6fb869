"""The features' share of a model file.

Users' files depend on the stored names, so they never change. Rename a field on the left only.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.factors.part import Factors
from bsvd_dask.features.side import FeatureWeights, LinearMap, SideFeatures, TaskWeights
from bsvd_dask.features.space import FeatureGroup, FeatureSpace
from bsvd_dask.io.archive import Archive
from bsvd_dask.item_item.part import ListModel
from bsvd_dask.item_item.weights import ContentWeights, Task
from bsvd_dask.kernels.memory import LANES, padded_width
from bsvd_dask.model.file_names import MATRIX, SIDES, TASK
from bsvd_dask.model.model import Model
from bsvd_dask.model.part import Stored
from bsvd_dask.model.records import from_json, has_shape, name_arrays, read_arrays, to_json

# A side's numbers are in the object "user_features" or "item_features" of header.json, and the
# names of its arrays start with "features_user_" or "features_item_".
_KEY = "features"
_FEATURES = {"n_changes": "changes"}
_SPACE = {"id_column": "id_column", "unused_columns": "unused_columns"}
_GROUPS_KEY = "groups"  # a list of objects with the keys below
_GROUP = {
    "columns": "columns",
    "kind": "kind",
    "separator": "separator",
    "knots": "knots",
    "means": "means",
    "scales": "scales",
    "width": "width",
}
_WEIGHTS = {
    "bias_ratings": "bias_ratings",
    "factor_ratings": "factor_ratings",
    "factor_directions": "factor_directions",
    "history": "history",
    "catalogue_sizes": "catalogue_sizes",
}
_TASKS_KEY = "tasks"  # a list of objects, each with the keys of TASK and of the next two
_MIXTURE = {"regression": "regression", "neighbors": "neighbors", "plain_neighbors": "plain"}
_TASK_WEIGHTS = {"exposures": "exposures", "prior": "prior"}
# Version 3 had the weights of one task among the side's numbers, apart from these.
_VERSION_3_TASK = {"horizon": "ahead", "repeats": False, "regression": 1, "plain": 0, "prior": 0}
_SPACE_ARRAYS = {"keys": "keys", "idf": "idf"}
_CELLS = {"cells": "cells"}
_MAPS = {"biases": "biases", "factors": "factors", "lists": "lists"}  # each a _LINEAR_MAP
_LINEAR_MAP = {"mean": "mean", "coefficients": "coefficients", "explained": "explained"}


def write_features(sides: Sequence[SideFeatures | None]) -> Stored:
    """Return what the file holds of the users' and the items' features."""
    header: dict[str, Any] = {}
    arrays: dict[str, np.ndarray] = {}
    for side, features in zip(SIDES, sides, strict=True):
        if features is None:
            continue
        space, prefix = features.space, f"{_KEY}_{side}_"
        own = to_json(features, _FEATURES) | to_json(space, _SPACE)
        own |= to_json(features.weights, _WEIGHTS)
        own[_GROUPS_KEY] = [to_json(group, _GROUP) for group in space.groups]
        own[_TASKS_KEY] = [
            to_json(task, TASK) | to_json(each.mixture, _MIXTURE) | to_json(each, _TASK_WEIGHTS)
            for task, each in features.tasks.items()
        ]
        header[f"{side}_{_KEY}"] = own
        named = to_json(space, _SPACE_ARRAYS) | to_json(features.matrix, MATRIX)
        arrays |= {prefix + stored: array for stored, array in named.items()}
        arrays |= name_arrays(vars(features), _CELLS, prefix)
        for field, linear in features.maps.items():
            arrays |= name_arrays(linear._asdict(), _LINEAR_MAP, f"{prefix}{_MAPS[field]}_")
    return Stored(header, arrays)


def _validate(features: SideFeatures, model: Model, axis: int) -> None:
    space, matrix, factors, lists = (
        features.space,
        features.matrix,
        model.get(Factors),
        model.get(ListModel),
    )
    widths = {
        "biases": (0, LANES),
        "factors": (0 if factors is None else padded_width(factors.n_factors),),
        "lists": (0 if lists is None else len(lists.eigenvalues),),
    }
    maps_fit = all(
        len(linear.mean) in widths[field]
        and linear.coefficients.shape[1:] == linear.mean.shape
        and linear.coefficients.dtype == np.float32
        and linear.explained.shape == (len(space.groups),)
        for field, linear in features.maps.items()
    )
    if not (
        maps_fit
        and has_shape(matrix, model.shape[axis], ())
        and (
            features.cells is None
            or features.cells.shape == (len(matrix), len(space.compared_whole))
        )
        and space.keys.shape == space.idf.shape
        and (matrix.indices < len(space.keys)).all()
        and np.isin(space.group_of_feature, range(len(space.groups))).all()
    ):
        raise ValueError("the arrays of its features have the wrong shape")


def _read_tasks(header: dict[str, Any], lists: ListModel | None) -> dict[Task, TaskWeights]:
    """Return `SideFeatures.tasks`."""
    version_3 = header | _VERSION_3_TASK
    if lists is not None and not lists.weights[Task()].personal.any():
        version_3 |= {_MIXTURE["regression"]: 0, _MIXTURE["neighbors"]: 0}  # as all personal terms
    return {
        Task(**from_json(each, TASK)): TaskWeights(
            ContentWeights(**from_json(each, _MIXTURE)), **from_json(each, _TASK_WEIGHTS)
        )
        for each in header.get(_TASKS_KEY, [version_3])
    }


def read_side_features(archive: Archive, model: Model, axis: int) -> SideFeatures | None:
    """Return the features of the users (axis 0) or the items, or None if the file has none."""
    if not (header := archive.header.get(f"{SIDES[axis]}_{_KEY}")):
        return None
    prefix = f"{_KEY}_{SIDES[axis]}_"
    maps: dict[str, Any] = {
        field: LinearMap(**read_arrays(archive, _LINEAR_MAP, f"{prefix}{stored}_"))
        for field, stored in _MAPS.items()
    }
    features = SideFeatures(
        space=FeatureSpace(
            groups=tuple(FeatureGroup(**from_json(group, _GROUP)) for group in header[_GROUPS_KEY]),
            **from_json(header, _SPACE),
            **read_arrays(archive, _SPACE_ARRAYS, prefix),
        ),
        matrix=CSR(**read_arrays(archive, MATRIX, prefix)),
        weights=FeatureWeights(**from_json(header, _WEIGHTS)),
        tasks=_read_tasks(header, model.get(ListModel)),
        **maps,
        **read_arrays(archive, _CELLS, prefix),
        **from_json(header, _FEATURES),
    )
    _validate(features, model, axis)
    return features
