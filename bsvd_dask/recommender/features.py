"""The arguments `item_features` and `user_features`, and the table `feature_report_`."""

import logging
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.resources import Resources
from bsvd_dask.errors import InputError, InputWarning, warn
from bsvd_dask.features.fit import Catalogue, Catalogues, learn_features
from bsvd_dask.features.part import side_features
from bsvd_dask.features.side import SideFeatures
from bsvd_dask.features.update import differing, set_features
from bsvd_dask.io.ids import TEXT, Ids, is_plain
from bsvd_dask.io.location import StorageOptions
from bsvd_dask.io.read.metadata import FeatureTable, features_of_one, read_features
from bsvd_dask.model.model import Model

logger = logging.getLogger("bsvd_dask")

FeaturesLike: TypeAlias = object  # whatever `read_features` takes

_ROLES = ("user", "item")
_MAX_SILENT_GAPS = 0.25  # the share of the rated ids that may lack features without a warning


class GivenFeatures(NamedTuple):
    """The two arguments, in the order of a model's sides."""

    users: FeaturesLike | None
    items: FeaturesLike | None


def _warn(message: str, role: str) -> None:
    warn(InputWarning(message, f"{role}_features"))


def _fit_and_encode(table: FeatureTable, role: str) -> Catalogue:
    from bsvd_dask.features.encoding import fit_encoders

    space, matrix = fit_encoders(table)
    taken = ", ".join(f"{group.label} as {group.kind}" for group in space.groups)
    logger.info("%s: the %s ids are in %s. Took %s.", table.name, role, space.id_column, taken)
    return Catalogue(table.ids.ids, space, matrix)


def read_for_fit(given: GivenFeatures, storage_options: StorageOptions | None) -> Catalogues:
    """Read and encode the features. This comes before the fit, so that a mistake costs no time."""
    users, items = (
        None
        if source is None
        else _fit_and_encode(read_features(source, role, storage_options), role)
        for source, role in zip(given, _ROLES, strict=True)
    )
    return users, items


def _loose_spelling(ids: pa.Array) -> pd.Series:
    """Return ids without their case, their punctuation or leading zeros."""
    text = ids.cast(TEXT).to_pandas().str.lower()
    return text.str.replace(r"[\s_.-]", "", regex=True).str.replace(r"^0+", "", regex=True)


def _warn_of_misspelt(ids: pa.Array, unmatched: pa.Array, role: str) -> bool:
    """Warn if some `ids` of a table of features look like misspellings of `unmatched` ones.

    `ids` are those that have no ratings, and `unmatched` the rated ids that have no features.
    Returns whether it warned.
    """
    if not len(ids) or not len(unmatched):
        return False
    loose, loose_unmatched = _loose_spelling(ids), _loose_spelling(unmatched)
    if not len(near := np.flatnonzero(loose.isin(loose_unmatched))):
        return False
    twin = unmatched[int(np.argmax(loose_unmatched == loose[near[0]]))].as_py()
    _warn(
        f"{len(near):,} ids of {role}_features are spelled almost like rated {role}s, such as "
        f"{ids[int(near[0])].as_py()!r} for {twin!r}. They count as other {role}s. If they are the "
        "same, spell them alike.",
        role,
    )
    return True


def _check_ids(catalogue: Catalogue, rated: Ids, role: str) -> None:
    """Refuse features that have no id in common with the ratings, and warn if they have few."""
    rows = rated.locate(catalogue.ids)
    if (rows < 0).all():
        raise InputError(
            f"{role}_features has no id in common with the ratings. Its ids, in "
            f"{catalogue.space.id_column!r}, are like {catalogue.ids[:3].to_pylist()}, and those "
            f"of the ratings like {rated.values[:3].to_pylist()}. Spell them alike, and put them "
            f"first or name their column {role}_id.",
            f"{role}_features",
        )
    unmatched = rated.values.filter(np.isin(np.arange(len(rated)), rows, invert=True))
    if _warn_of_misspelt(catalogue.ids.filter(rows < 0), unmatched, role):
        return
    if len(unmatched) > _MAX_SILENT_GAPS * len(rated):
        _warn(
            f"{len(unmatched):,} of the {len(rated):,} rated {role}s are not in {role}_features, "
            f"such as {unmatched[0].as_py()!r}. They go by their ratings alone. If they should be "
            "there, check the spelling of the ids.",
            role,
        )


def with_features(
    model: Model, catalogues: Catalogues, ratings: Ratings, resources: Resources
) -> Model:
    """Return a model that has just been fitted to `ratings`, with any features."""
    if not any(catalogues):
        return model
    for catalogue, side, role in zip(catalogues, model.sides, _ROLES, strict=True):
        if catalogue is not None:
            _check_ids(catalogue, side.ids, role)
    with resources.open() as runner:
        return learn_features(model, catalogues, ratings, runner)


def _fitted_features(model: Model, axis: int, option: str) -> SideFeatures:
    """Return the side's features, or raise an error that says `option` needs them."""
    role = _ROLES[axis]
    if (features := side_features(model, axis)) is None:
        raise InputError(
            f"This model was fitted without {role}_features, so it cannot use {option}. Fit it "
            "with them.",
            f"{role}_features",
        )
    return features


def _encode_as_fitted(
    features: SideFeatures, table: FeatureTable, earlier: CSR | None = None
) -> Catalogue:
    from bsvd_dask.features.encoding import encode

    return Catalogue(table.ids.ids, *encode(features.space, table, earlier))


def _tables(source: FeaturesLike | None, model: Model, axis: int) -> list[FeaturesLike]:
    """Return `source` as tables in which no known id has a gap that the caller did not write.

    That splits {id: {column: value}} by the columns that those ids name.
    """
    if not isinstance(source, Mapping) or not all(isinstance(v, Mapping) for v in source.values()):
        return [] if source is None else [source]
    tables: dict[frozenset[object] | None, dict[object, object]] = {}
    for id_, cells in source.items():
        is_known = is_plain(id_) and model.sides[axis].ids.position(id_) >= 0
        if cells or not is_known:
            tables.setdefault(frozenset(cells) if is_known else None, {})[id_] = cells
    return [*tables.values()] or [source]


def add_features(model: Model, given: GivenFeatures, *, replacing: bool) -> Model:
    """Add the new ids of `given`. With `replacing`, known ids get the columns that it has too."""
    for axis, role in enumerate(_ROLES):
        n_unused = 0
        for source in _tables(given[axis], model, axis):
            side, features = model.sides[axis], _fitted_features(model, axis, "any now")
            table = read_features(source, role)
            rows = side.ids.locate(table.ids.ids)
            catalogue = _encode_as_fitted(features, table, features.matrix.take(rows))
            differs = differing(side, features, catalogue)
            n_unused += 0 if replacing else int(np.count_nonzero(differs))
            model = set_features(model, axis, catalogue, (rows < 0) | differs & replacing)
        if n_unused:
            _warn(
                f"fold_in did not use the changed features of {n_unused:,} known {role}s. Pass "
                "them to update.",
                role,
            )
    return model


def visitor_features(model: Model, features: object) -> CSR | None:
    """Encode the argument `features` of `recommend_for`, as a matrix of one row."""
    if features is None:
        return None
    fitted = _fitted_features(model, 0, "a visitor's features")
    matrix = _encode_as_fitted(fitted, features_of_one(features)).matrix
    return matrix if len(matrix.indices) else None


def feature_report(model: Model) -> pd.DataFrame:
    """Return how each column was taken, and the share of variance that it explains."""
    rows = []
    for axis, role in enumerate(_ROLES):
        if (features := side_features(model, axis)) is None:
            continue
        space = features.space
        sizes = np.bincount(space.group_of_feature, minlength=len(space.groups))
        rows.append({"side": role, "column": space.id_column, "taken_as": "id", "n_features": 0})
        for n, group in enumerate(space.groups):
            explained = {
                name: linear.explained[n]
                for name, linear in features.maps.items()
                if len(linear.mean)
            }
            taken = {"column": group.label, "taken_as": group.kind, "n_features": sizes[n]}
            rows.append({"side": role} | taken | explained)
        for name in space.unused_columns:
            rows.append({"side": role, "column": name, "taken_as": "unused", "n_features": 0})
    return pd.DataFrame(
        rows, columns=None if rows else ["side", "column", "taken_as", "n_features"]
    )
