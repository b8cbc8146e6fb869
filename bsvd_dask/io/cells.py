"""Converting a column of any library to an Arrow array, and its cells to ratings."""

import re
import sys
from collections.abc import Callable, Iterable
from datetime import datetime
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bsvd_dask.errors import InputError
from bsvd_dask.io.options import MissingValues
from bsvd_dask.io.spelling import TEXT, as_ids, as_text
from bsvd_dask.kernels.cpu.sorting import bincount, take

ArrayLike: TypeAlias = Any  # a column of NumPy, pandas, Polars or Arrow, or a list
Where: TypeAlias = Callable[[int], str]  # a row's place for an error, such as "a.csv, line 7"

LARGEST_RATING = 1e30  # leaves float32 room for sums and products
# What tools and people write for "no value", in lower case.
NULL_WORDS = frozenset(
    ["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", r"\n", "?", ".", "-", "--"]
) | {"\N{EN DASH}", "\N{EM DASH}"}
_NUMBER = r"^[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?$"
_THOUSANDS = r"^[+-]?[1-9]\d{0,2}[,.]\d{3}$"


def is_a(value: object, module: str, name: str) -> bool:
    """`isinstance` for the class `module.name`, without importing a module that is not in use."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_number(cell: str) -> bool:
    """Whether text is a number, with a decimal point or a decimal comma."""
    return re.match(_NUMBER, cell) is not None


def is_text(column: pa.Array) -> bool:
    """Whether the cells are strings."""
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def first_true(flags: pa.Array) -> int | None:
    """The position of the first true flag, if there is one."""
    row = pc.index(flags, True).as_py()
    return None if row < 0 else int(row)


def _cell_as_text(cell: object) -> str | None:
    if pd.api.types.is_scalar(cell) and pd.isna(cell):
        return None
    if isinstance(cell, datetime | np.datetime64):
        return str(as_ids(pa.array(pd.DatetimeIndex([cell])))[0])
    return as_text(cell.item() if isinstance(cell, np.generic) else cell)


def _from_python(cells: ArrayLike) -> pa.Array:
    """Values of mixed types as text, or integers past 64 bits as decimals."""
    text = pa.array(map(_cell_as_text, cells), TEXT)
    whole = all(c is None or (isinstance(c, Integral) and abs(int(c)) < 10**76) for c in cells)
    return text.cast(pa.decimal256(76)) if whole else text


def to_arrow(column: ArrayLike) -> pa.Array:
    """One Arrow array of a type that Arrow's compute functions take, without a copy if possible."""
    if is_a(column, "polars", "Series"):  # Arrow has no 128-bit integers and no objects
        exotic = str(column.dtype) in ("Int128", "UInt128", "Object")
        column = column.to_list() if exotic else pa.chunked_array(column)
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        try:
            column = pa.array(column)
        except (pa.ArrowException, OverflowError, TypeError):
            return _from_python(column)
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):  # such as UUIDs
        return _from_python(column.to_pylist())
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_dictionary(kind) and pa.types.is_string_view(kind.value_type):
        return pa.DictionaryArray.from_arrays(column.indices, column.dictionary.cast(TEXT))
    if pa.types.is_float16(kind):
        return column.cast(pa.float32())
    if pa.types.is_binary_view(kind):
        return column.cast(pa.large_binary())
    return column.cast(TEXT) if pa.types.is_string_view(kind) or pa.types.is_null(kind) else column


def clean_text(column: pa.Array, null_words: Iterable[str] = NULL_WORDS) -> pa.Array:
    """Text without surrounding spaces, and with null for `null_words`, in any letter case."""
    text = pc.utf8_trim_whitespace(column.cast(TEXT))
    return pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(list(null_words), TEXT)), None, text)


class Factorized(NamedTuple):
    """A column as its distinct cells, to parse each once. Row r is `distinct[codes[r]]`."""

    distinct: pa.Array
    codes: np.ndarray  # uint32
    where: Where  # the place of the first row that holds `distinct[n]`


def factorize(column: pa.Array, where: Where) -> Factorized:
    """Dictionary-encode a column. Entries that no row uses are replaced by the first row's."""
    encoded = column if pa.types.is_dictionary(column.type) else column.dictionary_encode()
    indices, distinct = encoded.indices, encoded.dictionary
    if indices.null_count:
        indices = indices.cast(pa.int64()).fill_null(len(distinct))
        distinct = pa.concat_arrays([distinct, pa.nulls(1, distinct.type)])
    codes = indices.cast(pa.int32()).to_numpy().view(np.uint32)
    is_used = bincount(codes, len(distinct)) > 0
    used = pc.if_else(is_used, distinct, distinct[int(codes[0])] if len(codes) else None)
    return Factorized(used, codes, lambda n: where(int(np.argmax(codes == n))))


def _parse_numbers(column: pa.Array, missing: MissingValues, where: Where) -> pa.Array:
    """Text as float64, with null where there is no rating."""
    words = NULL_WORDS | {value.lower() for value in missing if isinstance(value, str)}
    text = pc.replace_substring(clean_text(column, words), "\N{MINUS SIGN}", "-")
    if (row := first_true(pc.invert(pc.match_substring_regex(text, _NUMBER)))) is not None:
        raise InputError(
            f"{where(row)}: the rating {text[row].as_py()[:40]!r} is not a finite number. Correct "
            "it, pass it as missing= if it means 'not rated', or name another column with rating=.",
            "missing",
            "rating",
        )
    # 1,250 is one and a quarter only beside a cell such as 3,5 that shows the comma to be decimal.
    # The same doubt arises for 1.250 among whole numbers such as 83.
    ambiguous = pc.match_substring_regex(text, _THOUSANDS)
    for mark in ",." if pc.any(ambiguous).as_py() else "":
        marked = pc.match_substring(text, mark)
        in_doubt = mark == "," or pc.any(pc.match_substring_regex(text, r"^\d\d\d?$")).as_py()
        if in_doubt and pc.all(ambiguous.filter(marked)).as_py():
            row = first_true(marked) or 0
            raise InputError(
                f"{where(row)}: the {mark!r} in the rating {text[row].as_py()!r} could mark "
                "thousands or decimals. Save all with a decimal point and no thousands separator."
            )
    return pc.replace_substring(text, ",", ".").cast(pa.float64())


def _to_float32(column: pa.Array, missing: MissingValues, where: Where) -> np.ndarray:
    if is_text(column):
        column = _parse_numbers(column, missing, where)
    elif not (pa.types.is_floating(column.type) or pa.types.is_integer(column.type)):
        try:
            column = column.cast(pa.float64(), safe=False)
        except pa.ArrowException:
            raise InputError(
                f"{where(0)}: the ratings are of type {column.type}, not numbers. "
                "Name the right column with rating=.",
                "rating",
            ) from None
    ratings = numbers = np.asarray(column)
    # A copy turns -0, whose bits are those of the lowest integer, into 0.
    if missing or numbers.dtype != np.float32 or numbers.view(np.int32).min(initial=0) == -(2**31):
        with np.errstate(over="ignore"):
            ratings = np.add(numbers, np.float32(0), dtype=np.float32)
            for value in (value for value in missing if not isinstance(value, str)):
                ratings[ratings == np.float32(value)] = np.nan
    # fmin and fmax pass over NaN, and need no temporary array.
    largest = max(-np.fmin.reduce(ratings, initial=0), np.fmax.reduce(ratings, initial=0))
    if largest > LARGEST_RATING:
        row = int(np.argmax(np.abs(ratings) > LARGEST_RATING))
        raise InputError(
            f"{where(row)}: the rating {numbers[row]} is infinite or beyond {LARGEST_RATING:g}. "
            "Correct it, or remove the row."
        )
    return ratings


def null_cells(column: pa.Array) -> np.ndarray:
    """For each cell, whether it is null, NaN or one of `NULL_WORDS`."""
    cells = factorize(column, str)
    distinct = clean_text(cells.distinct) if is_text(cells.distinct) else cells.distinct
    return np.array(pc.is_null(distinct, nan_is_null=True))[cells.codes]


def to_ratings(column: pa.Array, missing: MissingValues | None, where: Where) -> np.ndarray:
    """The cells as float32, with NaN for a null, a null word or one of the `missing` values.

    The result may be a read-only view of `column`.
    """
    if not is_text(column) and not pa.types.is_dictionary(column.type):
        return _to_float32(column, missing or (), where)
    cells = factorize(column, where)
    ratings = _to_float32(cells.distinct, missing or (), cells.where)
    return take(ratings.view(np.uint32), cells.codes).view(np.float32)
