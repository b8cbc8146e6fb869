"""Encoding a feature table as a sparse matrix, with a row for each id.

- Categories, tags and the words of a text are hashed (Weinberger and others 2009), so no vocabulary
  is stored. They and sparse vectors are weighted by tf-idf, and scaled to length 1.
- A number becomes a linear B-spline basis on its quantiles, and its rank among them.
- A vector is standardized.

scikit-learn's encoders learn the knots, means and weights, which are kept as plain numbers. Import
this module only where there are features to encode, since scikit-learn is slow to import.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse
from sklearn.feature_extraction import FeatureHasher
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from sklearn.preprocessing import StandardScaler

from bsvd_dask.data.csr import CSR
from bsvd_dask.errors import InputError, InputWarning, warn
from bsvd_dask.features import space as kinds
from bsvd_dask.features.columns import (
    MAX_LEVELS,
    flatten,
    infer_groups,
    is_list,
    split_tags,
    to_numbers,
    to_text,
)
from bsvd_dask.features.space import KEY_BITS, FeatureGroup, FeatureSpace
from bsvd_dask.io.read.metadata import MATRIX, Cells, FeatureTable
from bsvd_dask.io.roles import list_names, name_key

_N_HASHES = 2**31 - 1
_N_KNOTS = 16
_MAX_DEVIATIONS = 6  # at which a vector's standardized values are clipped


def _matrix(
    values: np.ndarray, rows: np.ndarray, columns: np.ndarray, n_rows: int
) -> sparse.csr_array:
    return sparse.csr_array((values.astype(np.float32), (rows, columns)), (n_rows, _N_HASHES))


def _hashed(group: FeatureGroup, cells: pa.Array) -> sparse.csr_array:
    """Return a 1 for each token of each cell. Each distinct cell is analysed once."""
    rows, values = flatten(cells)
    values = values.dictionary_encode()
    text = to_text(values.dictionary)
    if not len(text):
        return sparse.csr_array((len(cells), _N_HASHES), dtype=np.float32)
    if group.kind == kinds.TEXT_WORDS:
        vectorizer = HashingVectorizer(
            strip_accents="unicode",
            token_pattern=r"\b[^\W\d_]\w+",
            stop_words="english",
            n_features=_N_HASHES,
            alternate_sign=False,
            norm=None,
        )
        by_text = vectorizer.transform(text.to_pylist())
    else:
        owners, tags = split_tags(text, group.separator)
        tags = tags.dictionary_encode()
        hasher = FeatureHasher(_N_HASHES, input_type="string", alternate_sign=False)
        hashes = hasher.transform([tag] for tag in [*tags.dictionary.to_pylist(), ""]).indices
        by_text = _matrix(np.ones(len(owners)), owners, hashes[tags.indices.to_numpy()], len(text))
    entries = by_text[values.indices.to_numpy()].tocoo()
    return _matrix(np.ones(entries.nnz), rows[entries.row], entries.col, len(cells))


def _splines(numbers: np.ndarray, knots: Sequence[float]) -> sparse.csr_array:
    """Share a weight of 1 between the two knots around each number. Column 0 has its rank."""
    rows = np.flatnonzero(np.isfinite(numbers))
    position = np.interp(numbers[rows], knots, np.arange(len(knots)))
    below = position.astype(np.int64)
    rank = 2 * position / max(len(knots) - 1, 1) - 1
    values = np.concatenate([rank, 1 - (position - below), position - below])
    columns = np.concatenate([np.zeros_like(below), below + 1, below + 2])
    return _matrix(values, np.tile(rows, 3), columns, len(numbers))


def _stack_lists(cells: pa.Array, width: int) -> np.ndarray | None:
    """Return lists of numbers as rows, with NaN for gaps. None if their lengths differ.

    `width` is that of the result if there are only gaps.
    """
    rows = flatten(cells).rows
    if not len(rows):
        return np.full((len(cells), width), np.nan)
    if not is_list(cells):
        return None
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
    is_filled = np.bincount(rows, minlength=len(cells)) > 0
    if len(widths := np.unique(lengths[is_filled])) > 1:
        return None
    vectors = np.full((len(cells), widths[0]), np.nan)
    vectors[is_filled] = to_numbers(pc.list_flatten(cells.filter(is_filled))).reshape(-1, *widths)
    return vectors


def _vectors(group: FeatureGroup, table: FeatureTable) -> np.ndarray | sparse.csr_array:
    """Return a row for each row of the table. A dense one has NaN for gaps."""
    if len(group.columns) > 1:
        gaps = pa.nulls(len(table.ids.codes), pa.float64())
        columns = (to_numbers(table.columns.get(name, gaps)) for name in group.columns)
        if group.kind == kinds.VECTOR:
            return np.column_stack(list(columns))
        return sparse.vstack([sparse.csr_array(np.nan_to_num(c[None])) for c in columns]).T.tocsr()
    cells = table.columns[group.label]
    vectors = _stack_lists(cells, group.width) if isinstance(cells, pa.Array) else cells
    if vectors is None or group.width not in (0, vectors.shape[1]):
        raise InputError(
            f"{table.name} must have vectors of {group.width:,} numbers in {group.label!r}, as the "
            "model was fitted with. Encode them in the same way."
        )
    if isinstance(vectors, sparse.csr_array) and group.kind == kinds.VECTOR:
        return vectors.toarray()
    return vectors


def _finite(vectors: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(vectors), vectors, np.nan)


def _learn(group: FeatureGroup, table: FeatureTable) -> FeatureGroup:
    """Return the group with the knots of its number, or the size and scale of its vector."""
    if group.kind in (kinds.NUMBER, kinds.YEAR):
        numbers = to_numbers(table.columns[group.label], group.kind)
        knots = np.unique(numbers := numbers[np.isfinite(numbers)])
        if len(knots) > MAX_LEVELS:
            knots = np.unique(np.quantile(numbers, np.linspace(0, 1, _N_KNOTS)))
        return group._replace(knots=tuple(knots.tolist()))
    if group.kind not in (kinds.VECTOR, kinds.SPARSE):
        return group
    vectors = _vectors(group, table)
    group = group._replace(width=vectors.shape[1])
    if group.kind == kinds.SPARSE:
        return group
    with np.errstate(invalid="ignore", divide="ignore"):  # a dimension may be all gaps
        scaler = StandardScaler().fit(_finite(vectors))
    means, scales = np.nan_to_num(scaler.mean_), np.nan_to_num(scaler.scale_, nan=1)
    return group._replace(
        means=tuple(means.astype(np.float32).tolist()),
        scales=tuple(scales.astype(np.float32).tolist()),
    )


def _by_table_row(group: FeatureGroup, table: FeatureTable) -> sparse.coo_array:
    if group.kind == kinds.VECTOR:
        standardized = (_finite(_vectors(group, table)) - group.means) / group.scales
        clipped = np.nan_to_num(standardized).clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
        return sparse.coo_array(clipped / group.width**0.5)
    if group.kind == kinds.SPARSE:
        entries = sparse.coo_array(_vectors(group, table))
        entries.data = np.where(np.isfinite(entries.data), entries.data, 0)
        return entries
    cells = table.columns[group.label]
    if group.kind in (kinds.NUMBER, kinds.YEAR):
        return _splines(to_numbers(cells, group.kind), group.knots).tocoo()
    return _hashed(group, cells).tocoo()


def _by_id(group: FeatureGroup, table: FeatureTable) -> sparse.csr_array:
    """Return a group's features, with a row for each id and a column for each hash or dimension.

    The rows of one id are averaged. A token counts by the logarithm of its frequency instead.
    """
    entries, (codes, ids) = _by_table_row(group, table), table.ids
    matrix = _matrix(entries.data, codes[entries.row], entries.col, len(ids))
    matrix.eliminate_zeros()
    if group.kind in (kinds.CATEGORY, kinds.TAGS, kinds.TEXT_WORDS):
        matrix.data = 1 + np.log(matrix.data)
    elif len(codes) > len(ids):
        is_filled = np.bincount(entries.row, entries.data != 0, len(codes)) > 0
        n_filled = np.bincount(codes, is_filled, len(ids))
        matrix.data /= np.repeat(n_filled, np.diff(matrix.indptr))
    return matrix


def _weighted(group: FeatureGroup, matrix: sparse.csr_array, idf: np.ndarray) -> np.ndarray:
    """Return the matrix's values under tf-idf, if the group has that. `idf` is by entry."""
    if group.kind not in kinds.TOKEN_KINDS:
        return matrix.data
    values = matrix.data * idf.astype(np.float64)
    rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
    return (values / np.sqrt(np.bincount(rows, values * values))[rows]).astype(np.float32)


class EncodedFeatures(NamedTuple):
    """A table as numbers."""

    space: FeatureSpace
    matrix: CSR  # a row for each of the table's distinct ids, and a column for each feature


def _encode(space: FeatureSpace, table: FeatureTable, *, learn_idf: bool) -> EncodedFeatures:
    n_ids, parts = len(table.ids.ids), []
    for number, group in enumerate(space.groups):
        if table.columns.keys().isdisjoint(group.columns):
            continue
        matrix = _by_id(group, table)
        if not matrix.nnz:
            continue
        found = pa.array(matrix.indices).dictionary_encode()
        codes, hashes = found.indices.to_numpy(), found.dictionary.to_numpy()
        idf = None
        if learn_idf:
            compact = sparse.csr_matrix((matrix.data, codes, matrix.indptr), (n_ids, len(hashes)))
            idf = TfidfTransformer().fit(compact).idf_
        space, columns = space.with_keys((number << KEY_BITS) + hashes.astype(np.int64), idf)
        rows = np.repeat(np.arange(n_ids, dtype=np.uint32), np.diff(matrix.indptr))
        columns = columns.astype(np.uint32)[codes]
        parts.append((rows, columns, _weighted(group, matrix, space.idf[columns])))
    if not parts:
        return EncodedFeatures(space, CSR.empty(n_ids))
    return EncodedFeatures(space, CSR.from_coo((n_ids, len(space.keys)), *parts))


def fit_encoders(table: FeatureTable) -> EncodedFeatures:
    """Decide how to take each column, and encode the table."""
    groups = tuple(_learn(group, table) for group in infer_groups(table))
    used = {name for group in groups for name in group.columns}
    unused = tuple(name for name in table.columns if name not in used)
    space = FeatureSpace(table.id_column, groups, unused)
    encoded = _encode(space, table, learn_idf=True)
    if not len(encoded.space.keys):
        raise InputError(f"{table.name} has no features: all its cells beside the ids are empty.")
    return encoded


def _as_fitted(space: FeatureSpace, table: FeatureTable) -> dict[str, Cells]:
    """Return the table's columns under the names that they had in `fit`, or refuse them."""
    names = space.column_names
    known = {name_key(name): name for name in names} | {name: name for name in names}
    columns: dict[str, Cells] = {}
    for name, cells in table.columns.items():
        if (fitted := known.get(name) or known.get(name_key(name))) is not None:
            columns[fitted] = cells
        elif name_key(name) != name_key(space.id_column):
            raise InputError(
                f"{table.name} has the column {name!r}, which the model was not fitted with. It "
                f"knows {list_names(names)}. Rename or drop the column, or fit again with it."
            )
    return columns


def _warn_of_unread_numbers(space: FeatureSpace, table: FeatureTable) -> None:
    for group in space.groups:
        if group.kind == kinds.NUMBER and (cells := table.columns.get(group.label)) is not None:
            values = flatten(cells).values
            n_filled = len(split_tags(to_text(values), "\0").rows)
            if (n_unread := n_filled - np.count_nonzero(np.isfinite(to_numbers(cells)))) > 0:
                message = (
                    f"{table.name} has {n_unread:,} cells in {group.label!r} that are not numbers, "
                    "as the model's are. They count as gaps."
                )
                warn(InputWarning(message))


def encode(space: FeatureSpace, table: FeatureTable) -> EncodedFeatures:
    """Encode a later table as the first was. The result's space also has any new features."""
    table = table._replace(columns=_as_fitted(space, table))
    if MATRIX not in table.columns:
        _warn_of_unread_numbers(space, table)
    return _encode(space, table, learn_idf=False)
