"""What each column of a feature table holds: numbers, categories, tags, text or a vector.

The kind is inferred once, in `fit`, and later tables are read the same way. Each rule counts cells
over the whole column, and asks for more than one, so that an odd cell does not change the kind.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bsvd_dask.errors import InputError
from bsvd_dask.features.space import (
    CATEGORY,
    NUMBER,
    SPARSE,
    TAGS,
    TEXT_WORDS,
    VECTOR,
    YEAR,
    FeatureGroup,
)
from bsvd_dask.features.table import FeatureTable, is_row_label
from bsvd_dask.io.cells import NULL_WORDS, clean_text, is_text
from bsvd_dask.io.read.metadata import Cells
from bsvd_dask.io.roles import name_key
from bsvd_dask.io.spelling import TEXT, as_ids, cast_or_none, match_key

MAX_LEVELS = 32  # a number with no more distinct values has a feature for each
_JUDGED_CHARS, _JUDGED_VALUES = 200, 32  # so much of each cell counts for the kind
_MIN_DIMENSIONS = 12  # so many columns of numbers are taken together, as one vector
_ODD_SHARE = 0.1  # of the cells may be of another kind, such as "on request" among prices
_TAG_RARITY, _WORD_RARITY = 0.6, 0.25  # Tags are less rare; see `_rarity`.
_YEAR = r"\((?P<year>[12]\d{3})[^()]{0,6}\)\s*$"  # as in "Heat (1995)" or "Lost (2004-2010)"
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_GROUPED = r"^[+-]?[1-9]\d{{0,2}}([{0}]\d{{2,3}})*[{0}]\d{{3}}([^{0}\d]\d+)?$"  # by the mark {0}
_DECIMAL = r"\d[{0}](\d\d?|\d{{4,}})$|^[+-]?0[{0}]\d+$"  # shows that {0} is the decimal mark
# What stands around the numbers of a vector, as JSON, Python, NumPy and PostgreSQL write one.
_VECTOR_MARKS = r"""np\.\w+|array|tensor|dtype=[\w.]+|[][(){},;|'"]"""
_PROSE_ENDINGS = ("title", "name", "description")
_CODE_ENDINGS = ("id", "ids", "code", "zip", "tag", "tags", "category")


class Tokens(NamedTuple):
    """The values in a column's cells, one after another."""

    rows: np.ndarray  # of the table
    values: pa.Array


def is_list(cells: pa.Array) -> bool:
    """Whether each cell holds a list."""
    kind = cells.type
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or hasattr(kind, "list_size")


def flatten(cells: pa.Array) -> Tokens:
    """Return the values that are not null, from lists of any depth."""
    rows = np.arange(len(cells))
    while is_list(cells):
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        rows, cells = np.repeat(rows, lengths), pc.list_flatten(cells)
    present = ~cells.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    return Tokens(rows, cells) if present.all() else Tokens(rows[present], cells.filter(present))


def to_text(values: pa.Array) -> pa.Array:
    """Return values without nulls as text, in which 2, 2.0 and "2" are the same, as are accents."""
    if pa.types.is_boolean(values.type):
        return values.cast(TEXT)
    return match_key(as_ids(values).cast(TEXT))


def split_tags(text: pa.Array, separator: str) -> Tokens:
    """Cut each cell into tags, in lower case. A list written as ['a', 'b'] loses its marks."""
    rows, tags = flatten(pc.split_pattern(pc.utf8_lower(text), separator))
    tags = pc.utf8_trim(tags, " \t[]{}'\"")
    is_gap = pc.is_in(tags, pa.array(list(NULL_WORDS), TEXT)).to_numpy(zero_copy_only=False)
    return Tokens(rows[~is_gap], tags.filter(~is_gap))


def _count(text: pa.Array, pattern: str) -> int:
    return int(pc.sum(pc.match_substring_regex(text, pattern), min_count=0).as_py())


def _parse_numbers(text: pa.Array) -> pa.Array:
    """Read numbers, prices such as "$1,299.50" or "1.299,50 €", and ISO dates. The rest is null."""
    if (numbers := cast_or_none(text, pa.float64())) is not None:
        return numbers
    dates = pc.strptime(pc.utf8_slice_codeunits(text, 0, 10), "%Y-%m-%d", "s", error_is_null=True)
    text = pc.replace_substring_regex(text, r"\pZ*[\p{Sc}%]\pZ*|[\pZ'](\d{3})\b", r"\1")
    text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    # In 1,250 or 1.250, the mark is for thousands only if the column's decimal mark is the other.
    n_commas, n_points = (_count(text, _DECIMAL.format(mark)) for mark in ",.")
    thousands = "." if n_commas > max(n_points, 1) else ","
    is_grouped = pc.match_substring_regex(text, _GROUPED.format(thousands))
    text = pc.if_else(is_grouped, pc.replace_substring(text, thousands, ""), text)
    text = pc.replace_substring_regex(text, r"\.(\d{3},\d+)$", r"\1")
    text = pc.replace_substring(text, ",", ".")
    numbers = pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None).cast(pa.float64())
    return pc.coalesce(numbers, dates.cast(pa.int64()).cast(pa.float64()))


def _lone_values(cells: pa.Array) -> pa.Array:
    """Return the value of each list that has exactly one, and null for the others."""
    rows, values = flatten(cells)
    is_lone = np.bincount(rows, None, len(cells)) == 1
    return values.take(pa.array(np.searchsorted(rows, np.arange(len(cells))), mask=~is_lone))


def to_numbers(cells: pa.Array, kind: str = NUMBER) -> np.ndarray:
    """Return a float64 for each cell, and NaN where it has no finite number. Dates give seconds."""
    if is_list(cells):
        cells = _lone_values(cells)
    if pa.types.is_nested(cells.type):
        return np.full(len(cells), np.nan)
    if kind == YEAR:
        cells = pc.struct_field(pc.extract_regex(cells.cast(TEXT), _YEAR), "year")
    if is_text(cells):
        cells = _parse_numbers(clean_text(cells))
    elif pa.types.is_date(cells.type) or pa.types.is_timestamp(cells.type):
        cells = cells.cast(pa.timestamp("s"), safe=False).cast(pa.int64())
    elif pa.types.is_duration(cells.type):
        cells = cells.cast(pa.duration("s"), safe=False).cast(pa.int64())
    try:
        numbers = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowNotImplementedError:
        return np.full(len(cells), np.nan)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def to_lists(cells: pa.Array) -> pa.Array:
    """Return cells as lists. Text such as "[0.1, 0.2]" or "0.1 0.2" is cut into its values."""
    if is_list(cells) and is_list(cells.values):  # such as [[0.1, 0.2]], a batch of one
        rows, values = flatten(cells)
        return pa.LargeListArray.from_arrays(np.searchsorted(rows, range(len(cells) + 1)), values)
    if is_list(cells):
        if not is_text(cells.values) or (lone := _lone_values(cells)).null_count == len(cells):
            return cells
        # Some vectors came as lists, and others as text.
        return pc.coalesce(
            to_lists(lone).cast(pa.large_list(TEXT)), cells.cast(pa.large_list(TEXT))
        )
    if pa.types.is_nested(cells.type):
        return pa.nulls(len(cells), pa.list_(TEXT))
    text = clean_text(pc.replace_substring_regex(cells.cast(TEXT), _VECTOR_MARKS, " "))
    return pc.utf8_split_whitespace(text)


def _is_common(flags: np.ndarray, share: float) -> bool:
    """Whether more than a `share` of the cells are flagged, and more than one of three or more."""
    return bool(np.count_nonzero(flags) > max(share * len(flags), len(flags) > 2))


def _nearly_all(flags: np.ndarray) -> bool:
    """Whether all cells are flagged, but for odd ones."""
    return not _is_common(~flags, _ODD_SHARE)


def _means(rows: np.ndarray, values: np.ndarray, n_rows: int) -> np.ndarray:
    """Return the mean of each row's values, or 0 if it has none."""
    means: np.ndarray = np.bincount(rows, values, n_rows) / np.bincount(rows, None, n_rows).clip(1)
    return means


def _matches(text: pa.Array, pattern: str) -> np.ndarray:
    flags: np.ndarray = pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False)
    return flags


def _rarity(tokens: Tokens, weights: np.ndarray) -> float:
    """Return the mean over the cells of 1 / (their tokens' frequency). It is low for tags.

    Each cell counts as often as its weight says.
    """
    codes = tokens.values.dictionary_encode().indices.to_numpy()
    frequencies = np.bincount(codes, weights[tokens.rows])
    return float(np.average(_means(tokens.rows, 1 / frequencies[codes], len(weights)), 0, weights))


def _text_groups(name: str, cells: pa.Array) -> list[FeatureGroup]:
    """Tell tags, text and categories apart. No cell is empty."""
    encoded = cells.dictionary_encode()
    text, codes = encoded.dictionary, encoded.indices.to_numpy()
    years = [FeatureGroup((name,), YEAR)] if _is_common(_matches(text, _YEAR)[codes], 0.5) else []
    text, counts = pc.utf8_slice_codeunits(text, 0, _JUDGED_CHARS), np.bincount(codes)

    def often(pattern: str, share: float) -> bool:
        return _is_common(_matches(text, pattern)[codes], share)

    if often(r"\|", _ODD_SHARE):
        return [FeatureGroup((name,), TAGS)]
    for separator in ";,>":
        if often(separator, 0.25):
            tags = split_tags(text, separator)
            are_long = _means(tags.rows, _matches(tags.values, r"\S+ \S+ \S+ \S"), len(text))
            if _nearly_all(are_long[codes] < 0.5) and _rarity(tags, counts) < _TAG_RARITY:
                return [FeatureGroup((name,), TAGS, separator)]
    has_spaces, is_prose = often(" ", 0.25), often(r"\S+ \S+ \S+ \S", 0.5)
    if has_spaces and not years and not name_key(name).endswith(_PROSE_ENDINGS):
        # Codes are no words, and a few words that come in many combinations are no phrases.
        are_codes = not often(r"(^| )\pL+\pP*( |$)", _ODD_SHARE)
        limit = _TAG_RARITY if are_codes else 0 if is_prose else _WORD_RARITY
        if limit and _rarity(split_tags(text, " "), np.ones(len(text))) < limit:
            return [FeatureGroup((name,), TAGS, " ")]
    if years or is_prose or (has_spaces and len(text) > len(codes) / 2):
        return [FeatureGroup((name,), TEXT_WORDS), *years]
    return [FeatureGroup((name,), CATEGORY)]


def _vector_width(name: str, cells: pa.Array) -> int:
    """Return the number of dimensions if the cells, none of them empty, hold vectors. Else 0."""
    if not is_list(cells) and not _is_common(_matches(cells, r"\d[\s,;|'\")]+[-+.\dn]"), 0.5):
        return 0
    lists = to_lists(cells)
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    rows, values = flatten(pc.list_slice(lists, 0, _JUDGED_VALUES, return_fixed_size_list=False))
    numbers = to_numbers(values)
    if not _nearly_all(_means(rows, np.isfinite(numbers), len(cells)) > 0.5):
        return 0
    # A list of codes has whole numbers that are not negative, and none twice.
    is_amount = (numbers % 1 > 0) | (numbers < 0)
    are_amounts = _is_common(_means(rows, is_amount, len(cells)) > 0, 0.5)
    is_cut = not is_list(cells) and _is_common(_matches(cells, r"\.\.\."), 0.5)
    if (width := int(np.median(lengths))) > 1 and _nearly_all(lengths == width) and not is_cut:
        if are_amounts:
            return width
        again = pd.DataFrame({"row": rows, "number": numbers}).duplicated().to_numpy()
        return width if _is_common(_means(rows, again, len(cells)) > 0, 0.5) else 0
    if are_amounts and width > 1 and _rarity(Tokens(rows, values), np.ones(len(cells))) > 0.5:
        raise InputError(
            f"The column {name!r} holds vectors that differ in length, or are cut short with "
            '"...". Save each in full and with the same number of dimensions, or drop the column.'
        )
    return 0


def _number_groups(name: str, numbers: np.ndarray, is_long_table: bool) -> list[FeatureGroup]:
    number, category = FeatureGroup((name,), NUMBER), FeatureGroup((name,), CATEGORY)
    if _is_common(numbers % 1 > 0, 0):
        return [number]
    if name_key(name).endswith(_CODE_ENDINGS):
        return [category]
    # Whole numbers may be amounts or codes. They are taken as both, and the weights decide.
    counts = np.unique(numbers, return_counts=True)[1]
    may_be_codes = np.count_nonzero(counts > 1) > MAX_LEVELS and len(counts) < len(numbers) / 2
    return [number, category] if is_long_table or may_be_codes else [number]


def _column_groups(name: str, cells: Cells, is_long_table: bool) -> list[FeatureGroup]:
    """Return the ways in which one column is taken. There is none if it is empty."""
    if not isinstance(cells, pa.Array):
        return [FeatureGroup((name,), VECTOR if isinstance(cells, np.ndarray) else SPARSE)]
    rows, values = flatten(cells)
    if pa.types.is_nested(values.type):
        return []
    if is_list(cells):
        filled = cells.filter(np.bincount(rows, None, len(cells)) > 0)
    else:
        filled = clean_text(values, NULL_WORDS | {"[]"}).drop_null() if is_text(values) else values
    if not len(filled):
        return []
    if name.endswith(":token"):  # as RecBole's headers say it
        return [FeatureGroup((name,), CATEGORY)]
    if name.endswith(":token_seq"):
        return [FeatureGroup((name,), TAGS, " ")]
    if is_list(cells):
        width = _vector_width(name, filled)
        return [FeatureGroup((name,), VECTOR if width else TAGS, width=width)]
    is_number = np.isfinite(numbers := to_numbers(filled))
    if pa.types.is_floating(filled.type) or _nearly_all(is_number):
        is_date = is_text(filled) and _is_common(_matches(filled, r"^\d{4}-\d"), 0.5)
        if is_date or pa.types.is_temporal(filled.type):
            return [FeatureGroup((name,), NUMBER)]
        return _number_groups(name, numbers[is_number], is_long_table) if is_number.any() else []
    if width := _vector_width(name, text := to_text(filled)):
        return [FeatureGroup((name,), VECTOR, width=width)]
    return _text_groups(name, text)


def _join_dimensions(groups: list[FeatureGroup], cells: Mapping[str, Cells]) -> list[FeatureGroup]:
    """Take many columns of 0 and 1 as a sparse vector, and many of fractions as a vector."""
    names: dict[str, list[str]] = {SPARSE: [], VECTOR: []}
    for group in groups:
        if group.kind == NUMBER:
            numbers = np.nan_to_num(to_numbers(cells[group.label]))
            if not _is_common(~np.isin(numbers, (0, 1)), 0) or _nearly_all(numbers == 0):
                names[SPARSE].append(group.label)
            elif _is_common(numbers % 1 > 0, 0):
                names[VECTOR].append(group.label)
    for kind, columns in names.items():
        if len(columns) >= _MIN_DIMENSIONS:
            joined = set(columns)
            groups = [group for group in groups if group.label not in joined]
            groups.append(FeatureGroup(tuple(columns), kind))
    return groups


def infer_groups(table: FeatureTable) -> list[FeatureGroup]:
    """Return how to take the table's columns. The groups have learnt nothing yet."""
    is_long_table = len(table.ids.codes) > 1.5 * len(table.ids.ids)
    groups = [
        group
        for name, cells in table.columns.items()
        if not is_row_label(name)
        for group in _column_groups(name, cells, is_long_table)
    ]
    return _join_dimensions(groups, table.columns)
