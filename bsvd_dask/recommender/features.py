"""The arguments `item_features` and `user_features`, and the table `feature_report_`."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask.data.csr import CSR
from bsvd_dask.data.ratings import Ratings
from bsvd_dask.engine.resources import Resources
from bsvd_dask.errors import InputError, InputWarning, warn
from bsvd_dask.features.cells import hash_cells
from bsvd_dask.features.fit import Catalogue, Catalogues, learn_features
from bsvd_dask.features.part import side_features
from bsvd_dask.features.side import SideFeatures
from bsvd_dask.features.table import FeatureTable, first_table, later_table, one_row
from bsvd_dask.features.update import differing, set_features
from bsvd_dask.io.ids import TEXT, Ids, is_plain, is_whole
from bsvd_dask.io.location import StorageOptions
from bsvd_dask.io.read.metadata import GivenTable, read_table, read_visitor
from bsvd_dask.model.model import Model

logger = logging.getLogger("bsvd_dask")

FeaturesLike: TypeAlias = object  # whatever `read_table` takes
_Pending: TypeAlias = GivenTable | Catalogue | None  # a side's features, before or after encoding

_ROLES = ("user", "item")
_MAX_SILENT_GAPS = 0.25  # the share of the rated ids that may lack features without a warning


class GivenFeatures(NamedTuple):
    """The two arguments, in the order of a model's sides."""

    users: FeaturesLike | None
    items: FeaturesLike | None


def _warn(message: str, role: str) -> None:
    warn(InputWarning(message, f"{role}_features"))


def _fit_and_encode(given: GivenTable, rated: Ids, role: str) -> Catalogue:
    from bsvd_dask.features.encoding import fit_encoders

    table = first_table(given, rated, role)
    space, matrix = fit_encoders(table)
    taken = [f"{group.label} as {group.kind}" for group in space.groups]
    taken += [f"nothing from {name!r}" for name in space.unused_columns]
    message = "%s: the %s ids are in %s. Took %s."
    logger.info(message, table.name, role, space.id_column, ", ".join(taken))
    _check_ids(table.ids.ids, rated, role)
    return Catalogue(
        table.ids.ids, space, matrix, hash_cells(space, table) if role == "item" else None
    )


def encode_tables(tables: Sequence[_Pending], rated: Sequence[Ids]) -> Catalogues:
    """Fit the encoders of each side's table, whose ids must match the `rated` ones."""
    users, items = (
        _fit_and_encode(table, ids, role) if isinstance(table, GivenTable) else table
        for table, ids, role in zip(tables, rated, _ROLES, strict=True)
    )
    return users, items


def read_tables(given: GivenFeatures, storage_options: StorageOptions | None) -> Sequence[_Pending]:
    """Read the table of each side that has one."""
    return [
        None if source is None else read_table(source, f"{role}_features", role, storage_options)
        for source, role in zip(given, _ROLES, strict=True)
    ]


def read_for_fit(
    given: GivenFeatures,
    ratings: Ratings,
    resources: Resources,
    storage_options: StorageOptions | None,
) -> Sequence[_Pending]:
    """Read the features before the fit, so that a mistake costs no time.

    They are encoded too, unless the ids of `ratings` will be known only after the fit.
    """
    tables = read_tables(given, storage_options)
    if ratings.lazy or not any(tables):
        return tables
    with resources.open() as runner:
        return encode_tables(tables, ratings.load(runner).ids)


def _loose_spelling(ids: pa.Array) -> pd.Series:
    """Return ids without their case, their punctuation or leading zeros."""
    text = ids.cast(TEXT).to_pandas().str.lower()
    return text.str.replace(r"[\s_.-]", "", regex=True).str.replace(r"^0+", "", regex=True)


def _misspellings(ids: pa.Array, unmatched: pa.Array, role: str) -> str:
    """Return a warning if some `ids` of a table of features look like `unmatched` ones, or "".

    `ids` are those that have no ratings, and `unmatched` the rated ids that have no features.
    """
    if not len(ids) or not len(unmatched):
        return ""
    loose, loose_unmatched = _loose_spelling(ids), _loose_spelling(unmatched)
    if not len(near := np.flatnonzero(loose.isin(loose_unmatched))):
        return ""
    twin = unmatched[int(np.argmax(loose_unmatched == loose[near[0]]))].as_py()
    return (
        f"{len(near):,} ids of {role}_features are spelled almost like rated {role}s, such as "
        f"{ids[int(near[0])].as_py()!r} for {twin!r}. They count as other {role}s. If they are the "
        "same, spell them alike. "
    )


def _check_ids(ids: pa.Array, rated: Ids, role: str) -> None:
    """Warn if the `ids` of a table of features fit the `rated` ones badly."""
    if not len(rated):
        return
    rows = rated.locate(ids)
    others = ids.filter(rows < 0)
    unmatched = rated.values.filter(np.isin(np.arange(len(rated)), rows, invert=True))
    message = _misspellings(others, unmatched, role)
    if not message and len(unmatched) > _MAX_SILENT_GAPS * len(rated):
        message = (
            f"{len(unmatched):,} of the {len(rated):,} rated {role}s are not in {role}_features, "
            f"such as {unmatched[0].as_py()!r}. They go by their ratings alone. If they should be "
            "there, check the spelling of the ids. "
        )
    if rated.numeric and others.type == TEXT:
        text = [id_ for id_ in rated.spelled(others).to_pylist() if not is_whole(id_)]
        if text:
            message += (
                f"{len(text):,} ids of {role}_features are text, such as {text[0]!r}, so all "
                f"{role} ids now are. To keep them as integers, correct or remove those rows."
            )
    if message:
        _warn(message.strip(), role)


def with_features(
    model: Model, tables: Sequence[_Pending], ratings: Ratings, resources: Resources
) -> Model:
    """Return a model that has just been fitted to `ratings`, with any features."""
    if not any(tables):
        return model
    catalogues = encode_tables(tables, [side.ids for side in model.sides])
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


def _encode_as_fitted(earlier: SideFeatures, table: FeatureTable) -> Catalogue:
    """Encode a later table, whose ids have had the features `earlier` so far."""
    from bsvd_dask.features.encoding import encode

    space, cells = earlier.space, earlier.cells
    if cells is not None:
        cells = hash_cells(space, table.as_fitted(space), cells)
    return Catalogue(table.ids.ids, *encode(space, table, earlier.matrix), cells)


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
            table = later_table(read_table(source, f"{role}_features", role), features.space, role)
            rows = side.ids.locate(table.ids.ids)
            catalogue = _encode_as_fitted(features.take(rows), table)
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
    fitted = _fitted_features(model, 0, "a visitor's features").take(np.array([-1]))
    matrix = _encode_as_fitted(fitted, one_row(read_visitor(features))).matrix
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
