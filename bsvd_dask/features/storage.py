"""The features' part of a model file. file_names.py has the names."""

from collections.abc import Iterator, Mapping

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.features.side import FeatureWeights, LinearMap, SideFeatures
from bsvd_dask.features.space import FeatureGroup, FeatureSpace
from bsvd_dask.io.archive import Archive, Json
from bsvd_dask.kernels.memory import LANES, padded_width
from bsvd_dask.model import file_names as names
from bsvd_dask.model.records import from_json, has_shape, to_json


def features_header(features: SideFeatures) -> dict[str, Json]:
    """Return the columns and the weights of one side, for header.json."""
    header = to_json(features, names.FEATURES) | to_json(features.space, names.FEATURE_SPACE)
    groups = [to_json(group, names.FEATURE_GROUP) for group in features.space.groups]
    return header | to_json(features.weights, names.FEATURE_WEIGHTS) | {names.GROUPS_KEY: groups}


def features_arrays(features: SideFeatures, side: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each array of the `side` "user" or "item", with its stored name."""
    arrays = to_json(features.space, names.FEATURE_SPACE_ARRAYS)
    arrays |= to_json(features.matrix, names.FEATURE_MATRIX)
    for field, linear in features.maps.items():
        for stored, array in to_json(linear, names.LINEAR_MAP).items():
            arrays[f"{names.FEATURE_MAPS[field]}_{stored}"] = array
    for stored, array in arrays.items():
        yield f"{names.FEATURES_KEY}_{side}_{stored}", array


def read_side_features(archive: Archive, side: str) -> SideFeatures | None:
    """Return the features of the `side` "user" or "item", or None if the model has none."""
    if not (header := archive.header.get(f"{side}_{names.FEATURES_KEY}")):
        return None

    def arrays(stored_names: Mapping[str, str], prefix: str = "") -> dict[str, Json]:
        start = f"{names.FEATURES_KEY}_{side}_{prefix}"
        return {field: archive.array(start + stored) for field, stored in stored_names.items()}

    groups = [from_json(group, names.FEATURE_GROUP) for group in header[names.GROUPS_KEY]]
    maps: dict[str, Json] = {
        field: LinearMap(**arrays(names.LINEAR_MAP, f"{stored}_"))
        for field, stored in names.FEATURE_MAPS.items()
    }
    return SideFeatures(
        space=FeatureSpace(
            groups=tuple(FeatureGroup(**group) for group in groups),
            **from_json(header, names.FEATURE_SPACE),
            **arrays(names.FEATURE_SPACE_ARRAYS),
        ),
        matrix=CSR(**arrays(names.FEATURE_MATRIX)),
        weights=FeatureWeights(**from_json(header, names.FEATURE_WEIGHTS)),
        **maps,
        **from_json(header, names.FEATURES),
    )


def validate_features(features: SideFeatures, n_rows: int, n_factors: int, rank: int) -> None:
    """Refuse arrays that do not fit together, since the kernels check no bounds."""
    space, matrix = features.space, features.matrix
    widths = {"biases": (0, LANES), "factors": (padded_width(n_factors),), "lists": (rank,)}
    maps_fit = all(
        len(linear.mean) in widths[field]
        and linear.coefficients.shape[1:] == linear.mean.shape
        and linear.coefficients.dtype == np.float32
        and linear.explained.shape == (len(space.groups),)
        for field, linear in features.maps.items()
    )
    if not (
        maps_fit
        and has_shape(matrix, n_rows, ())
        and space.keys.shape == space.idf.shape
        and (matrix.indices < len(space.keys)).all()
        and np.isin(space.group_of_feature, range(len(space.groups))).all()
    ):
        raise ValueError("the arrays of its features have the wrong shape")
