"""Columns of any origin as Arrow arrays, and their cells as ratings."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bsvd_dask.errors import InputError
from bsvd_dask.io.ids import TEXT
from bsvd_dask.kernels.sorting import bincount, take

Where: TypeAlias = Callable[[int], str]  # a row's place in words, for an error

LARGEST_RATING = 1e30  # leaves float32 room for sums and products
NOTHING = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "none", r"\n"], TEXT)
NUMBER = r"^[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?$"
_THOUSANDS = r"^[+-]?[1-9]\d{0,2},\d{3}$"


def to_arrow(column: Any) -> pa.Array:
    """One Arrow array, without a copy where the types allow."""
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        try:
            column = pa.array(column)
        except (pa.ArrowException, OverflowError, TypeError):  # mixed types, huge integers
            whole = all(isinstance(cell, Integral) and abs(int(cell)) < 10**76 for cell in column)
            column = pa.array([_as_text(cell) for cell in column], TEXT)
            column = column.cast(pa.decimal256(76)) if whole else column
    if isinstance(column.type, pa.BaseExtensionType):  # such as UUIDs
        return pa.array([_as_text(cell) for cell in column.to_pylist()], TEXT)
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_dictionary(column.type) and pa.types.is_string_view(column.type.value_type):
        return pa.DictionaryArray.from_arrays(column.indices, column.dictionary.cast(TEXT))
    if pa.types.is_float16(column.type):
        return column.cast(pa.float32())
    unhandy = pa.types.is_string_view(column.type) or pa.types.is_null(column.type)
    return column.cast(TEXT) if unhandy else column


def _as_text(cell: Any) -> str | None:
    if pd.api.types.is_scalar(cell) and pd.isna(cell):
        return None
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def is_text(column: pa.Array) -> bool:
    """Whether the cells are strings."""
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def first_true(flags: pa.Array) -> int | None:
    """The first position at which `flags` holds."""
    row = pc.index(flags, True).as_py()
    return None if row < 0 else int(row)


def clean_text(column: pa.Array) -> pa.Array:
    """Text without surrounding spaces, with null for the words that stand for nothing."""
    text = pc.utf8_trim_whitespace(column.cast(TEXT))
    return pc.if_else(pc.is_in(pc.ascii_lower(text), NOTHING), None, text)


def convert_distinct(
    column: pa.Array, convert: Callable[[pa.Array, Where], Any], where: Where
) -> Any:
    """Run `convert` on each distinct cell once. Returns its result and each row's index there."""
    coded = column if pa.types.is_dictionary(column.type) else column.dictionary_encode()
    codes = coded.indices
    distinct = coded.dictionary
    if codes.null_count:
        codes = codes.cast(pa.int64()).fill_null(len(distinct))
        distinct = pa.concat_arrays([distinct, pa.nulls(1, distinct.type)])
    rows = codes.cast(pa.int32()).to_numpy().view(np.uint32)
    used = pc.if_else(bincount(rows, len(distinct)) > 0, distinct, None)
    return convert(used, lambda n: where(int(np.argmax(rows == n)))), rows


def _parse_numbers(column: pa.Array, where: Where) -> np.ndarray:
    if not is_text(column):
        try:
            return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        except pa.ArrowException:
            raise InputError(
                f"{where(0)}: the ratings are of type {column.type}, not numbers. "
                "Name the right column with rating=.",
                "rating",
            ) from None
    text = pc.replace_substring(clean_text(column), "\N{MINUS SIGN}", "-")
    if (row := first_true(pc.invert(pc.match_substring_regex(text, NUMBER)))) is not None:
        raise InputError(
            f"{where(row)}: the rating {text[row].as_py()[:40]!r} is not a finite number. Correct "
            "it, leave the cell empty to skip the row, or name another column with rating=.",
            "rating",
        )
    # 1,250 is one and a quarter only beside a cell such as 3,5 that shows the comma to be decimal.
    doubtful = pc.match_substring_regex(text, _THOUSANDS)
    decimal = pc.any(pc.and_not(pc.match_substring(text, ","), doubtful)).as_py()
    if not decimal and (row := first_true(doubtful)) is not None:
        raise ValueError(
            f"{where(row)}: the comma in the rating {text[row].as_py()!r} could mark thousands or "
            "decimals. Save the ratings with a decimal point and no thousands separator."
        )
    return pc.replace_substring(text, ",", ".").cast(pa.float64()).to_numpy(zero_copy_only=False)


def to_ratings(column: pa.Array, missing: float | None, where: Where) -> np.ndarray:
    """The cells as float32, with NaN where there is no rating."""
    if is_text(column) or pa.types.is_dictionary(column.type):
        distinct, rows = convert_distinct(
            column, lambda cells, at: _checked(_parse_numbers(cells, at), missing, at), where
        )
        return take(distinct.view(np.uint32), rows).view(np.float32)
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return _checked(column.to_numpy(zero_copy_only=False), missing, where)
    return _checked(_parse_numbers(column, where), missing, where)


def _checked(numbers: np.ndarray, missing: float | None, where: Where) -> np.ndarray:
    with np.errstate(over="ignore"):
        ratings = np.add(numbers, np.float32(0), dtype=np.float32)  # a copy, in which -0 is 0
        if missing is not None:
            ratings[ratings == np.float32(missing)] = np.nan
    if (wild := np.abs(ratings) > LARGEST_RATING).any():
        row = int(np.argmax(wild))
        raise ValueError(
            f"{where(row)}: the rating {numbers[row]} is infinite or beyond {LARGEST_RATING:g}. "
            "Correct it, or remove the row."
        )
    return ratings
