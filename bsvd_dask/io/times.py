"""The time of each rating: a number as it is, or a date in any usual spelling, in UTC."""

import re
import warnings
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from bsvd_dask.errors import InputError
from bsvd_dask.io.cells import Where, clean_text, convert_distinct, is_text
from bsvd_dask.io.ids import cast_or_none

# 01/02/2024 has two readings, and only the whole source can tell which is meant. So each chunk
# keeps every reading that fits all its cells.
Readings: TypeAlias = dict[str, np.ndarray]
_ORDERS = ("day first", "month first")
_INSTANT = "datetime64[us]"
_DAY_AND_MONTH = r"^(\d{1,2})[-/. ](\d{1,2})[-/., ]+(\d{4}|\d{2})\b"
_CURE = "Write times as numbers or as 2024-12-31, or pass timestamp=False to leave them out."


def _instants(text: pd.Series, form: str) -> np.ndarray:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns of each time zone name that it lacks
        parsed = pd.to_datetime(text, format=form, utc=True, errors="coerce")
    return parsed.dt.tz_localize(None).to_numpy().astype(_INSTANT)


def _parse_dates(text: pd.Series, order: str) -> np.ndarray:
    """NaT where a cell is no date in this order."""

    def year_first(match: re.Match[str]) -> str:
        day, month = match.group(1, 2) if order == _ORDERS[0] else match.group(2, 1)
        year = int(match[3]) if len(match[3]) == 4 else 1969 + (int(match[3]) - 69) % 100
        return f"{year}-{month:0>2}-{day:0>2}" if int(month) <= 12 else "no date"

    text = text.str.replace(_DAY_AND_MONTH, year_first, regex=True)
    # dateutil would read GMT+0200 the POSIX way, as two hours behind.
    text = text.str.replace(r"(?:GMT|UTC)([+-][\d:]+)(?: \(.*\))?$", r"\1", regex=True)
    instants = _instants(text, "ISO8601")
    # Without a year, the general parser would fill in parts of today's date.
    rest = np.isnat(instants) & text.str.contains(r"\d{4}|[A-Za-z]{3}\W+\d\d$", na=False).to_numpy()
    instants[rest] = _instants(text[rest], "mixed")
    return instants


def _parse(column: pa.Array, where: Where) -> Readings:
    text = clean_text(column)
    for kind in (pa.int64(), pa.float64(), pa.timestamp("us")):
        if (typed := cast_or_none(text, kind)) is not None:
            return to_times(typed, where)
    cells = pd.Series(text.to_pylist(), dtype=object)
    readings = {order: _parse_dates(cells, order) for order in _ORDERS}
    failures = {order: np.isnat(readings[order]) & cells.notna().to_numpy() for order in _ORDERS}
    if np.array_equal(
        readings[_ORDERS[0]], readings[_ORDERS[1]], equal_nan=True
    ):  # then one array serves both
        readings = dict.fromkeys(_ORDERS, readings[_ORDERS[0]])
    if fitting := {order: readings[order] for order in _ORDERS if not failures[order].any()}:
        return fitting
    row = int(np.argmax(min(failures.values(), key=np.sum)))
    raise InputError(
        f"{where(row)}: the time {cells[row][:40]!r} cannot be read. {_CURE}", "timestamp=False"
    )


def to_times(column: pa.Array, where: Where) -> Readings:
    """The cells as int64, float64 or datetime64, with NaN or NaT where there is none."""
    if is_text(column):
        readings, rows = convert_distinct(column, _parse, where)
        expanded = {id(distinct): distinct for distinct in readings.values()}
        expanded = {key: distinct[rows] for key, distinct in expanded.items()}
        return {order: expanded[id(distinct)] for order, distinct in readings.items()}
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    times = column.to_numpy(zero_copy_only=False)
    kinds = {"i": "int64", "u": "int64", "f": "float64", "M": _INSTANT}
    if times.dtype.kind not in kinds:
        raise InputError(
            f"{where(0)}: times of type {column.type} cannot be used. {_CURE}", "timestamp=False"
        )
    return dict.fromkeys(_ORDERS, times.astype(kinds[times.dtype.kind], copy=False))


def survey(readings: Readings) -> tuple[frozenset[str], bool, str | None]:
    """What `agree` needs: the orders that fit, whether they differ, and the type of the times."""
    first, *others = readings.values()
    differ = any(o is not first and not np.array_equal(o, first, equal_nan=True) for o in others)
    empty = first.dtype.kind != "i" and bool(np.isnan(first).all())
    return frozenset(readings), differ, None if empty else first.dtype.str


def agree(
    surveys: Iterable[tuple[frozenset[str], bool, str | None]], name: str
) -> tuple[str, np.dtype] | None:
    """The one reading and type that suit every chunk, or None if no chunk has a time."""
    orders, differences, kinds = zip(*surveys, strict=True)
    fitting = frozenset.intersection(*orders)
    if len(fitting) != 1 and (not fitting or any(differences)):
        raise InputError(
            f"{name}: its dates do not show if the day or the month is first. {_CURE}",
            "timestamp=False",
        )
    types = {np.dtype(kind) for kind in kinds if kind is not None}
    if not types:
        return None
    if len({kind.kind == "M" for kind in types}) > 1:
        raise InputError(
            f"{name}: some times are dates and some are numbers. {_CURE}", "timestamp=False"
        )
    kind = np.result_type(*types)
    return min(fitting), np.dtype(np.float64) if kind.kind == "i" and None in kinds else kind


def conform(readings: Readings | None, n: int, order: str, kind: np.dtype) -> np.ndarray:
    """A chunk's `n` times in the reading and type that `agree` chose."""
    if readings is None or survey({order: readings[order]})[2] is None:
        return np.full(n, None if kind.kind != "i" else 0, kind)
    return readings[order].astype(kind, copy=False)


def alone(readings: Readings | None, name: str) -> np.ndarray | None:
    """The times of a chunk that has no others to agree with."""
    timing = readings and agree([survey(readings)], name)
    return readings[timing[0]] if readings and timing else None


def comparable(times: np.ndarray) -> np.ndarray:
    """Numbers in the order of `times`, with a missing time before all others."""
    return (
        np.where(np.isnan(times), -np.inf, times) if times.dtype.kind == "f" else times.view("i8")
    )
