"""Encoding a feature table as a sparse matrix, with a row for each id.

- Categories, tags and the words of a text are hashed (Weinberger and others 2009), so no vocabulary
  is stored. They and sparse vectors are weighted by tf-idf, and scaled to length 1.
- A number becomes a linear B-spline basis on its quantiles, and its rank among them.
- A vector is standardized, and shortened if it is far longer than is usual.

The knots, means and weights are kept as plain numbers. Import this module only where there are
features to encode, since scikit-learn is slow to import.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse
from sklearn.feature_extraction import FeatureHasher
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer

from bsvd_dask.data.csr import CSR
from bsvd_dask.errors import InputError, InputWarning, warn
from bsvd_dask.features import space as kinds
from bsvd_dask.features.columns import (
    flatten,
    infer_groups,
    split_tags,
    to_lists,
    to_numbers,
    to_text,
)
from bsvd_dask.features.scaling import learn_knots, learn_scaling
from bsvd_dask.features.space import KEY_BITS, FeatureGroup, FeatureSpace
from bsvd_dask.features.table import FeatureTable
from bsvd_dask.io.cells import clean_text, is_text

_N_HASHES = 2**31 - 1
_MAX_TOKENS = 2**12  # of one id in one column
_LARGEST = 1e30  # A vector's values are clipped here, so that float32 holds their sums.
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


def _stack_lists(cells: pa.Array, width: int) -> tuple[np.ndarray, int]:
    """Return vectors of `width` numbers as rows, and how many cells hold something else.

    Those and the empty cells get NaN.
    """
    lists = to_lists(cells)
    fits = pc.list_value_length(lists).fill_null(0).to_numpy() == width
    vectors = np.full((len(lists), width), np.nan)
    vectors[fits] = to_numbers(pc.list_flatten(lists.filter(fits))).reshape(-1, width)
    return vectors, len(np.unique(flatten(lists.filter(~fits)).rows))


def _vectors(group: FeatureGroup, table: FeatureTable) -> np.ndarray | sparse.csr_array:
    """Return a row for each row of the table. A dense one has NaN for gaps."""
    if len(group.columns) > 1:
        gaps = pa.nulls(len(table.ids.codes), pa.float64())
        columns = (to_numbers(table.columns.get(name, gaps)) for name in group.columns)
        if group.kind == kinds.VECTOR:
            return np.column_stack(list(columns))
        return sparse.vstack([sparse.csr_array(np.nan_to_num(c[None])) for c in columns]).T.tocsr()
    cells = table.columns[group.label]
    vectors, n_odd = _stack_lists(cells, group.width) if isinstance(cells, pa.Array) else (cells, 0)
    n_rows, width = vectors.shape
    if n_odd > n_rows / 2 or group.width not in (0, width):
        raise InputError(
            f"{table.name} must have vectors of {group.width:,} numbers in {group.label!r}, as the "
            "model was fitted with. Encode them in the same way."
        )
    if n_odd and group.means:  # not while they are learnt, so that it is said once
        message = f"{n_odd:,} cells in {group.label!r} lack the usual {group.width:,} numbers."
        warn(InputWarning(f"{message} They count as gaps."))
    if isinstance(vectors, sparse.csr_array) and group.kind == kinds.VECTOR:
        return vectors.toarray()
    return vectors


def _finite(vectors: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(vectors), vectors, np.nan).clip(-_LARGEST, _LARGEST)


def _learn(group: FeatureGroup, table: FeatureTable) -> FeatureGroup:
    """Return the group with the knots of its number, or the size and scale of its vector."""
    if group.kind in (kinds.NUMBER, kinds.YEAR):
        numbers = to_numbers(table.columns[group.label], group.kind)
        return group._replace(knots=learn_knots(_finite(numbers), table.ids))
    if group.kind not in (kinds.VECTOR, kinds.SPARSE):
        return group
    vectors = _vectors(group, table)
    group = group._replace(width=vectors.shape[1])
    if group.kind == kinds.SPARSE:
        return group
    means, scales = learn_scaling(_finite(vectors), table.ids)
    return group._replace(
        means=tuple(means.astype(np.float32).tolist()),
        scales=tuple(scales.astype(np.float32).tolist()),
    )


def _by_table_row(group: FeatureGroup, table: FeatureTable) -> sparse.coo_array:
    if group.kind == kinds.VECTOR:
        standardized = (_finite(_vectors(group, table)) - group.means) / group.scales
        clipped = np.nan_to_num(standardized).clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
        clipped /= group.width**0.5
        # Scores grow with the length, so one long vector would put its item in most lists.
        longest = 1 + 3 / (2 * group.width) ** 0.5  # three deviations, if dimensions are normal
        clipped /= np.maximum(np.linalg.norm(clipped, axis=1, keepdims=True) / longest, 1)
        return sparse.coo_array(clipped)
    if group.kind == kinds.SPARSE:
        entries = sparse.coo_array(_vectors(group, table))
        entries.data = np.nan_to_num(_finite(entries.data))
        return entries
    cells = table.columns[group.label]
    if group.kind in (kinds.NUMBER, kinds.YEAR):
        return _splines(to_numbers(cells, group.kind), group.knots).tocoo()
    return _hashed(group, cells).tocoo()


def _commonest_tokens(matrix: sparse.csr_array) -> None:
    """Keep each row's `_MAX_TOKENS` most frequent tokens, in place."""
    for row in np.flatnonzero(np.diff(matrix.indptr) > _MAX_TOKENS):
        counts = matrix.data[matrix.indptr[row] : matrix.indptr[row + 1]]
        counts[np.argsort(-counts, kind="stable")[_MAX_TOKENS:]] = 0
    matrix.eliminate_zeros()


def _by_id(group: FeatureGroup, table: FeatureTable) -> sparse.csr_array:
    """Return a group's features, with a row for each id and a column for each hash or dimension.

    The rows of one id are averaged. A token counts by the logarithm of its frequency instead.
    """
    entries, (codes, ids) = _by_table_row(group, table), table.ids
    matrix = _matrix(entries.data, codes[entries.row], entries.col, len(ids))
    matrix.eliminate_zeros()
    if group.kind in (kinds.CATEGORY, kinds.TAGS, kinds.TEXT_WORDS):
        _commonest_tokens(matrix)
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


def _joined(*matrices: sparse.csr_array) -> sparse.csr_array:
    """Add matrices. SciPy's sum may allocate for every column, and there are billions."""
    entries = [matrix.tocoo() for matrix in matrices]
    columns = zip(*((each.data, each.row, each.col) for each in entries), strict=True)
    values, rows, dimensions = map(np.concatenate, columns)
    return _matrix(values, rows, dimensions, matrices[0].shape[0])


def _unchanged(
    space: FeatureSpace, number: int, table: FeatureTable, earlier: CSR
) -> sparse.csr_array:
    """Return the `earlier` features of those columns of a group that the table leaves out.

    The group is a vector with a column for each dimension, and the result is like `_by_id`'s.
    """
    group = space.groups[number]
    own = earlier.where(space.group_of_feature[earlier.indices] == number)
    values, dimensions = own.data, space.keys[own.indices] - (number << KEY_BITS)
    if group.kind == kinds.SPARSE:
        # A row's length was not stored. Its least value is taken as 1, which is exact for flags.
        values, least = values / space.idf[own.indices], np.full(len(own), np.inf)
        np.minimum.at(least, own.rows, abs(values))
        values = values / least[own.rows]
    kept = ~table.mentions(group.columns)[dimensions, own.rows]
    return _matrix(values[kept], own.rows[kept], dimensions[kept], len(own))


def _encode(
    space: FeatureSpace, table: FeatureTable, earlier: CSR | None = None, *, learn_idf: bool
) -> EncodedFeatures:
    n_ids, parts = len(table.ids.ids), list[tuple[np.ndarray, ...]]()
    for number, group in enumerate(space.groups):
        mentioned = table.mentions(group.columns)
        has_some, has_all = np.logical_or.reduce(mentioned), np.logical_and.reduce(mentioned)
        if earlier is not None and not has_some.all():
            kept = earlier.mask_rows(~has_some)
            kept = kept.where(space.group_of_feature[kept.indices] == number)
            parts.append((kept.rows, kept.indices, kept.data))
        if not has_some.any():
            continue
        matrix = _by_id(group, table)
        if earlier is not None and (is_part := has_some & ~has_all).any():
            matrix = _joined(matrix, _unchanged(space, number, table, earlier.mask_rows(is_part)))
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
    _warn_of_unread_numbers(space, table)
    encoded = _encode(space, table, learn_idf=True)
    if not len(encoded.space.keys):
        raise InputError(f"{table.name} has no features: all its cells beside the ids are empty.")
    return encoded


def _warn_of_unread_numbers(space: FeatureSpace, table: FeatureTable) -> None:
    categories = {group.label for group in space.groups if group.kind == kinds.CATEGORY}
    for group in space.groups:
        cells = table.columns.get(group.label)
        if group.kind == kinds.NUMBER and cells is not None and group.label not in categories:
            rows, values = flatten(cells)
            unread = values.filter(np.isnan(to_numbers(cells))[rows])
            if len(unread := clean_text(unread).drop_null() if is_text(unread) else unread[:0]):
                message = (
                    f"{table.name} has {len(unread):,} cells in {group.label!r} that are not "
                    f"numbers, such as {unread[0].as_py()[:40]!r}. They count as gaps."
                )
                warn(InputWarning(message))


def encode(space: FeatureSpace, table: FeatureTable, earlier: CSR | None = None) -> EncodedFeatures:
    """Encode a later table as the first was. The result's space also has any new features.

    `earlier` has the features so far of the table's ids. They stay where it has no cell.
    """
    table = table.as_fitted(space)
    _warn_of_unread_numbers(space, table)
    return _encode(space, table, earlier, learn_idf=False)
