"""Parsing the time of each rating. Numbers stay as they are, and dates become datetime64 in UTC.

A source is parsed in chunks, but only the whole source shows whether 01/02/2024 has the day or
the month first, and whether 20240131 is a date. So there are three steps:

1. `to_times` parses a chunk under every interpretation that fits all its cells.
2. `agree` takes a small `survey` of each chunk, and chooses the interpretation that fits all.
3. `conform` gives a chunk's times under that interpretation.
"""

import re
import warnings
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask.errors import InputError
from bsvd_dask.io.cells import Where, clean_text, factorize, is_text
from bsvd_dask.io.spelling import cast_or_none

ParsedTimes: TypeAlias = dict[str, np.ndarray]  # a chunk's times under each interpretation
_ORDERS = _DAY_FIRST, _MONTH_FIRST = "day first", "month first"
_DIGITS = "digits of a date"  # numbers such as 20240131 or 20240131235959
_DATETIME = "datetime64[us]"
_DAY_AND_MONTH = r"^(\d{1,2})[-/. ](\d{1,2})[-/., ]+(\d{4}|\d{2})\b"


class TimeSurvey(NamedTuple):
    """What `agree` needs to know of a chunk."""

    interpretations: frozenset[str]  # those that fit every cell
    ambiguous: bool  # whether day first and month first give different times
    dtype: np.dtype | None  # None if no cell holds a time


class TimeFormat(NamedTuple):
    """How all times of a source are to be understood."""

    interpretation: str
    dtype: np.dtype


def _error(problem: str) -> InputError:
    return InputError(
        f"{problem}. Write times as numbers or as 2024-12-31, or pass timestamp=False to leave "
        "them out.",
        "timestamp=False",
    )


def _to_datetime(text: pd.Series, form: str) -> np.ndarray:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns of each time zone name that it lacks
        parsed = pd.to_datetime(text, format=form, utc=True, errors="coerce")
    return parsed.dt.tz_localize(None).to_numpy().astype(_DATETIME)


def _parse_dates(text: pd.Series, order: str) -> np.ndarray:
    """Dates in any usual spelling, with NaT where a cell is no date in this order."""

    def as_iso(match: re.Match[str]) -> str:
        day, month = match.group(1, 2) if order == _DAY_FIRST else match.group(2, 1)
        year = int(match[3]) if len(match[3]) == 4 else 1969 + (int(match[3]) - 69) % 100
        return f"{year}-{month:0>2}-{day:0>2}" if int(month) <= 12 else "no date"

    text = text.str.replace(_DAY_AND_MONTH, as_iso, regex=True)
    # dateutil would read GMT+0200 the POSIX way, as two hours behind.
    text = text.str.replace(r"(?:GMT|UTC)([+-][\d:]+)(?: \(.*\))?$", r"\1", regex=True)
    times = _to_datetime(text, "ISO8601")
    # Without a year, the general parser would fill in parts of today's date.
    has_year = text.str.contains(r"\d{4}|[A-Za-z]{3}\W+\d\d$", na=False).to_numpy()
    rest = np.isnat(times) & has_year
    times[rest] = _to_datetime(text[rest], "mixed")
    return times


def _parse_text(column: pa.Array, where: Where) -> ParsedTimes:
    text = clean_text(column)
    for kind in (pa.int64(), pa.float64(), pa.timestamp("us")):
        if (typed := cast_or_none(text, kind)) is not None:
            return to_times(typed, where)
    cells = pd.Series(text.to_pylist(), dtype=object)
    parsed = {order: _parse_dates(cells, order) for order in _ORDERS}
    if np.array_equal(parsed[_DAY_FIRST], parsed[_MONTH_FIRST], equal_nan=True):
        parsed[_MONTH_FIRST] = parsed[_DAY_FIRST]  # one array serves both
    failed = {order: np.isnat(parsed[order]) & cells.notna().to_numpy() for order in _ORDERS}
    if fitting := {order: parsed[order] for order in _ORDERS if not failed[order].any()}:
        return fitting
    row = int(np.argmax(min(failed.values(), key=np.sum)))
    raise _error(f"{where(row)}: the time {cells[row][:40]!r} cannot be read")


def _digits_as_dates(numbers: np.ndarray) -> np.ndarray | None:
    """Numbers such as 20240131 as dates, or None unless nine in ten are dates from 1900 to 2099.

    A stray number among dates, such as 0 or 99999999, becomes 1970-01-01, as of an unset clock.
    """
    sample = numbers[:: len(numbers) // 256 + 1]
    for scale, form in ((10**4, "%Y%m%d"), (10**10, "%Y%m%d%H%M%S")):
        low, high = 1900 * scale, 2100 * scale
        if np.count_nonzero((sample < low) | (sample >= high)) > len(sample) / 2:
            continue
        codes, distinct = pd.factorize(numbers)  # NaN gets the code -1
        digits = np.where((distinct >= low) & (distinct < high) & (distinct % 1 == 0), distinct, 0)
        dates = _to_datetime(pd.Series(digits.astype(np.int64)).astype(str), form)
        is_stray = np.isnat(dates)[codes[codes >= 0]]
        if np.count_nonzero(is_stray) <= len(is_stray) / 10:
            dates[np.isnat(dates)] = np.datetime64(0, "us")
            return np.append(dates, np.datetime64("NaT", "us"))[codes]
    return None


def to_times(column: pa.Array, where: Where) -> ParsedTimes:
    """The cells as int64, float64 or datetime64, with NaN or NaT where there is no time."""
    if is_text(column):
        cells = factorize(column, where)
        parsed = _parse_text(cells.distinct, cells.where)
        arrays = {id(times): times for times in parsed.values()}  # an array may serve several
        rows = {key: times[cells.codes] for key, times in arrays.items()}
        return {name: rows[id(times)] for name, times in parsed.items()}
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    times = column.to_numpy(zero_copy_only=False)
    dtypes = {"i": "int64", "u": "int64", "f": "float64", "M": _DATETIME}
    if times.dtype.kind not in dtypes:
        raise _error(f"{where(0)}: times of type {column.type} cannot be used")
    times = times.astype(dtypes[times.dtype.kind], copy=False)
    dates = times if times.dtype.kind == "M" else _digits_as_dates(times)
    return dict.fromkeys(_ORDERS, times) | ({} if dates is None else {_DIGITS: dates})


def to_positions(column: pa.Array, where: Where) -> ParsedTimes:
    """Cells that only give an order, as numbers, in the form of `to_times`."""
    cells = factorize(column, where)
    text = clean_text(cells.distinct)
    for kind in (pa.int64(), pa.float64()):
        if (numbers := cast_or_none(text, kind)) is not None:
            return dict.fromkeys(_ORDERS, numbers.to_numpy(zero_copy_only=False)[cells.codes])
    n = next(n for n in range(len(text)) if cast_or_none(text[n : n + 1], pa.float64()) is None)
    raise InputError(
        f"{cells.where(n)}: the position {text[n].as_py()[:40]!r} is not a number, so its place "
        "in the order is unknown. Make it one, or order the events by their times with timestamp=.",
        "timestamp",
    )


def _is_empty(times: np.ndarray) -> bool:
    return times.dtype.kind != "i" and bool(np.isnan(times).all())


def survey(parsed: ParsedTimes) -> TimeSurvey:
    """Sum up a chunk's times for `agree`."""
    first, *others = (parsed[order] for order in _ORDERS if order in parsed)
    same = all(o is first or np.array_equal(o, first, equal_nan=True) for o in others)
    return TimeSurvey(frozenset(parsed), not same, None if _is_empty(first) else first.dtype)


def agree(surveys: Iterable[TimeSurvey], name: str) -> TimeFormat | None:
    """The format that suits every chunk of the source `name`, or None if it has no times."""
    surveys = list(surveys)
    dtypes = {each.dtype for each in surveys if each.dtype is not None}
    if not dtypes:
        return None
    fitting = frozenset.intersection(*(each.interpretations for each in surveys))
    if _DIGITS in fitting:
        return TimeFormat(_DIGITS, np.dtype(_DATETIME))
    if not fitting or (len(fitting) > 1 and any(each.ambiguous for each in surveys)):
        raise _error(f"{name}: its dates do not show if the day or the month is first")
    if len({dtype.kind == "M" for dtype in dtypes}) > 1:
        raise _error(f"{name}: some times are dates and some are numbers")
    dtype = np.result_type(*dtypes)
    needs_nan = dtype.kind == "i" and any(each.dtype is None for each in surveys)
    return TimeFormat(min(fitting), np.dtype(np.float64) if needs_nan else dtype)


def conform(
    parsed: ParsedTimes | None, n_rows: int, interpretation: str, dtype: np.dtype
) -> np.ndarray:
    """A chunk's `n_rows` times in the format that `agree` chose."""
    if parsed is None or _is_empty(parsed[interpretation]):
        return np.full(n_rows, 0 if dtype.kind == "i" else None, dtype)
    return parsed[interpretation].astype(dtype, copy=False)


def alone(parsed: ParsedTimes | None, name: str) -> np.ndarray | None:
    """The times of a chunk that is a whole source, or None if it has none."""
    if parsed is None or (chosen := agree([survey(parsed)], name)) is None:
        return None
    return parsed[chosen.interpretation]


def comparable(times: np.ndarray) -> np.ndarray:
    """Numbers that sort as `times` do, with a missing time before all others."""
    if times.dtype.kind == "f":
        return np.where(np.isnan(times), -np.inf, times)
    return times.view(np.int64)
