"""Which items have the same value in a column of their features, which `max_per` asks.

The features of a category or of tags are their values. Those of a number or a text are not, so for
such a column a model also keeps a hash of each item's whole cell.
"""

import zlib

import numpy as np
import pyarrow as pa

from bsvd_dask.data.csr import CSR
from bsvd_dask.errors import InputError
from bsvd_dask.features.columns import flatten, split_tags, to_numbers, to_text
from bsvd_dask.features.side import SideFeatures
from bsvd_dask.features.space import NUMBER, FeatureGroup, FeatureSpace
from bsvd_dask.features.table import FeatureTable, fitted_names
from bsvd_dask.io.roles import list_names
from bsvd_dask.kernels.hashing import mix


def _hashes(group: FeatureGroup, cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows whose cells are not gaps, and a hash of each."""
    if group.kind == NUMBER:
        numbers = to_numbers(cells) + 0.0  # which turns -0 into 0
        rows = np.flatnonzero(~np.isnan(numbers))
        return rows, mix(numbers[rows].view(np.uint64)).astype(np.uint32)
    rows, values = flatten(cells)
    filled, text = split_tags(to_text(values), "\0")  # the whole cell, spelled as a tag is
    text = text.dictionary_encode()
    hashes = np.array(
        [zlib.crc32(each.encode()) for each in text.dictionary.to_pylist()], np.uint32
    )
    return rows[filled], hashes[text.indices.to_numpy()]


def hash_cells(
    space: FeatureSpace, table: FeatureTable, earlier: np.ndarray | None = None
) -> np.ndarray:
    """Return `SideFeatures.cells` for the table's ids. The `earlier` stay where it has no cell."""
    shape = len(table.ids.ids), len(space.compared_whole)
    cells = np.zeros(shape, np.uint32) if earlier is None else earlier.copy()
    for column, group in zip(cells.T, space.compared_whole, strict=True):
        if group.label in table.columns:
            column[table.mentions(group.columns)[0]] = 0
            rows, hashes = _hashes(group, table.columns[group.label])
            column[table.ids.codes[rows]] = np.maximum(hashes, 1)
    return cells


def column_name(space: FeatureSpace, given: object) -> str:
    """Return the model's name for the column that a key of `max_per` means."""
    name = f"column {given}" if isinstance(given, int) else str(given)
    if not (fitted := fitted_names([name], space)):
        raise InputError(
            f"max_per names {given!r}, which is no column of the model's item_features. It has "
            f"{list_names(space.column_names)}.",
            "max_per",
        )
    return fitted[name]


def values_in(features: SideFeatures, name: str) -> CSR:
    """Return a row for each item, whose entries are its values in a column, numbered from 0."""
    space = features.space
    own = [n for n, group in enumerate(space.groups) if group.label == name and group.has_values]
    whole = [group.label for group in space.compared_whole]
    if name in whole and features.cells is not None:
        keys = features.cells[:, whole.index(name)]
        entries = CSR.one_per_row(keys).where(keys > 0)
    elif own:
        entries = features.matrix.where((space.group_of_feature == own[0])[features.matrix.indices])
    elif name in whole:
        raise InputError(
            f"This model is from a release that did not keep the values of {name!r}, which max_per "
            "needs. Fit it again.",
            "max_per",
        )
    else:
        raise InputError(
            f"max_per cannot go by {name!r}, which was empty or is part of a vector. Name a column "
            "of categories, tags, text or numbers.",
            "max_per",
        )
    codes = np.unique(entries.indices, return_inverse=True)[1].astype(np.uint32)
    return CSR(entries.indptr, codes, np.ones(len(codes), np.float32))
