"""What each column of a feature table holds: numbers, categories, tags, text or a vector.

The kind is inferred once, in `fit`, and later tables are read the same way.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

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
from bsvd_dask.io.cells import NULL_WORDS, clean_text, is_text
from bsvd_dask.io.read.metadata import Cells, FeatureTable
from bsvd_dask.io.roles import name_key
from bsvd_dask.io.spelling import TEXT, as_ids, canonical, cast_or_none

MAX_LEVELS = 32  # a number with no more distinct values has a feature for each
_SAMPLE = 5000  # cells, from which a kind is inferred
_SAMPLED_CHARS = 200  # of each cell, so that one long cell cannot outvote the others
_MIN_DIMENSIONS = 12  # so many columns of numbers are taken together, as one vector
_MIN_SHARE_OF_NUMBERS = 0.9  # the other cells, such as "on request", are gaps
_YEAR = r"\((?P<year>[12]\d{3})[^()]{0,6}\)\s*$"  # as in "Heat (1995)" or "Lost (2004-2010)"
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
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
    """Return values without nulls as text, in which 2, 2.0 and "2" are the same."""
    if pa.types.is_boolean(values.type):
        return values.cast(TEXT)
    return canonical(as_ids(values).cast(TEXT))


def split_tags(text: pa.Array, separator: str) -> Tokens:
    """Cut each cell into tags, in lower case. A list written as ['a', 'b'] loses its marks."""
    rows, tags = flatten(pc.split_pattern(pc.utf8_lower(text), separator))
    tags = pc.utf8_trim(tags, " \t[]{}'\"")
    is_gap = pc.is_in(tags, pa.array(list(NULL_WORDS), TEXT)).to_numpy(zero_copy_only=False)
    return Tokens(rows[~is_gap], tags.filter(~is_gap))


def _parse_numbers(text: pa.Array) -> pa.Array:
    """Read numbers, prices such as "$1,299.50" or "12,50 €", and ISO dates. The rest is null."""
    if (numbers := cast_or_none(text, pa.float64())) is not None:
        return numbers
    dates = pc.strptime(pc.utf8_slice_codeunits(text, 0, 10), "%Y-%m-%d", "s", error_is_null=True)
    text = pc.replace_substring_regex(text, r"[\p{Sc}%\s]", "")
    text = pc.replace_substring_regex(text, r",(\d{3})\b", r"\1")
    text = pc.replace_substring(text, ",", ".")
    numbers = pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None).cast(pa.float64())
    return pc.coalesce(numbers, dates.cast(pa.int64()).cast(pa.float64()))


def to_numbers(cells: pa.Array, kind: str = NUMBER) -> np.ndarray:
    """Return a float64 for each cell, and NaN where it has no finite number. Dates give seconds."""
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


def _sample(values: pa.Array) -> pa.Array:
    """Return some cells that are not empty. The choice does not depend on their order."""
    if len(values) > _SAMPLE:
        values = values.take(pc.sort_indices(values)[:: len(values) // _SAMPLE + 1])
    return clean_text(values).drop_null() if is_text(values) else values


def _share_matching(text: pa.Array, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(text, pattern)).as_py())


def _text_groups(name: str, text: pa.Array, distinct_share: float) -> list[FeatureGroup]:
    """Tell tags, text and categories apart. `text` is a sample of the column."""
    share_with_bars = _share_matching(text, r"\|")
    if share_with_bars > 0.1:
        return [FeatureGroup((name,), TAGS)]
    for separator in ";,>":
        if _share_matching(text, separator) > 0.25:
            tags = split_tags(pc.utf8_slice_codeunits(text, 0, _SAMPLED_CHARS), separator).values
            is_short = _share_matching(tags, r"^\S+( \S+){0,2}$") > 0.9
            if is_short and len(tags.unique()) < 0.6 * len(tags):
                return [FeatureGroup((name,), TAGS, separator)]
    groups = [FeatureGroup((name,), YEAR)] if _share_matching(text, _YEAR) > 0.5 else []
    is_prose = _share_matching(text, r"\S+ \S+ \S+ \S") > 0.5
    if groups or is_prose or (distinct_share > 0.5 and _share_matching(text, " ") > 0.25):
        return [FeatureGroup((name,), TEXT_WORDS), *groups]
    return [FeatureGroup((name,), TAGS if share_with_bars else CATEGORY)]


def usual_length(cells: pa.Array) -> int:
    """Return the length of nearly all lists that are not gaps, or 0 if they vary."""
    is_filled = np.bincount(flatten(cells).rows, minlength=len(cells)) > 0
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy()[is_filled]
    usual = int(np.median(lengths))
    return usual if (lengths == usual).mean() >= _MIN_SHARE_OF_NUMBERS else 0


def _column_groups(name: str, cells: Cells, is_long_table: bool) -> list[FeatureGroup]:
    """Return the ways in which one column is taken. There is none if it is empty."""
    if not isinstance(cells, pa.Array):
        return [FeatureGroup((name,), VECTOR if isinstance(cells, np.ndarray) else SPARSE)]
    values = flatten(cells).values
    if pa.types.is_nested(values.type) or not len(sample := _sample(values)):
        return []
    if is_list(cells):
        is_embedding = pa.types.is_floating(values.type) and usual_length(cells) > 1
        return [FeatureGroup((name,), VECTOR if is_embedding else TAGS)]
    n_distinct, numbers = len(values.unique()), to_numbers(sample)
    if np.isfinite(numbers).mean() < _MIN_SHARE_OF_NUMBERS:
        return _text_groups(name, to_text(sample), n_distinct / len(values))
    number, category = FeatureGroup((name,), NUMBER), FeatureGroup((name,), CATEGORY)
    if np.nanmax(numbers % 1) > 0 or pa.types.is_temporal(values.type):
        return [number]
    if name_key(name).endswith(_CODE_ENDINGS):
        return [category]
    # Whole numbers may be amounts or codes. They are taken as both, and the weights decide.
    may_be_codes = is_long_table or MAX_LEVELS < n_distinct < len(values) / 2
    return [number, category] if may_be_codes else [number]


def _join_dimensions(groups: list[FeatureGroup], cells: Mapping[str, Cells]) -> list[FeatureGroup]:
    """Take many columns of 0 and 1 as a sparse vector, and many of fractions as a vector."""
    names: dict[str, list[str]] = {SPARSE: [], VECTOR: []}
    for group in groups:
        if group.kind == NUMBER:
            numbers = np.nan_to_num(to_numbers(cells[group.label]))
            if np.isin(numbers, (0, 1)).all() or np.count_nonzero(numbers) < len(numbers) / 10:
                names[SPARSE].append(group.label)
            elif (numbers % 1).any():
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
        for group in _column_groups(name, cells, is_long_table)
    ]
    return _join_dimensions(groups, table.columns)
