"""Users' own ids: how they are told apart, put in order and looked up.

Inside, ids are an Arrow array of int64 or of text. Integers past int64 are held as text.
"""

import re
from bisect import bisect_left
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bsvd_dask.kernels.sorting import bincount, take

TEXT = pa.large_string()
_PLAIN = r"^(0|-?[1-9][0-9]*)$"  # so 007 is not 7
_WHOLE = r"^(0|-?[1-9][0-9]*)(\.0+)?$"


def _all_match(text: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(text, pattern), min_count=0).as_py())


def _without_decimals(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, _WHOLE, r"\1")


def cast_or_none(text: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """`text` as another type, if every cell is one."""
    try:
        text[:16].cast(kind)  # Arrow goes on after a failure, and words a message for each
        return text.cast(kind)
    except pa.ArrowInvalid:
        return None


def integers_if_plain(text: pa.Array) -> pa.Array:
    """`text` as int64 if that loses nothing, else as it is."""
    numbers = cast_or_none(text, pa.int64())
    return numbers if numbers is not None and numbers.cast(TEXT).equals(text) else text


FEW = 16  # ids that are best looked up one by one


def is_plain(id_: Any) -> bool:
    """Whether a Python value is an id as it stands."""
    return isinstance(id_, int | np.integer | str) and not isinstance(id_, bool) and id_ != ""


def is_whole(text: str) -> bool:
    """Whether text is an integer as Python writes it."""
    return re.fullmatch(_PLAIN, text) is not None


def _is_dense(low: int, high: int, n: int) -> bool:
    """Whether a table over the whole range of `n` integers costs no more than hashing them."""
    return high - low < min(4 * n + 2**16, 2**32)


class Column(NamedTuple):
    """One partition's users or items: `ids[codes]`, where every one of `ids` is used."""

    codes: np.ndarray  # uint32
    ids: pa.Array


def _compact(codes: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The codes renumbered without gaps, and the old code of each new one."""
    used = np.flatnonzero(bincount(codes, size))
    if len(used) == size:
        return codes, used
    renumbered = np.empty(size, np.uint32)
    renumbered[used] = np.arange(len(used), dtype=np.uint32)
    return take(renumbered, codes), used


def _held(values: pa.Array) -> pa.Array:
    """Distinct ids of any Arrow type, in one of the two types used inside."""
    kind = values.type
    if pa.types.is_floating(kind):
        numbers = values.cast(pa.float64()).to_pylist()
        return integers_if_plain(
            pa.array([str(int(x) if x.is_integer() else x) for x in numbers], TEXT)
        )
    if pa.types.is_boolean(kind):
        return values.cast(pa.int64())
    if pa.types.is_integer(kind) or pa.types.is_decimal(kind):
        return integers_if_plain(_without_decimals(values.cast(TEXT)))
    try:
        return values.cast(TEXT)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # raw bytes
        return pa.array([str(value) for value in values.to_pylist()], TEXT)


def encode(values: pa.Array) -> Column:
    """A column from ids without nulls."""
    if pa.types.is_integer(values.type) and len(values):
        numbers = values.to_numpy()
        low, high = int(numbers.min()), int(numbers.max())
        if high < 2**63 and _is_dense(low, high, len(numbers)):
            # Unsigned arithmetic wraps round, so the low 32 bits of the difference are right.
            offsets = numbers.astype(np.uint32)
            offsets -= np.uint32(low % 2**32)
            codes, used = _compact(offsets, high - low + 1)
            return Column(codes, pa.array(used + low))
    if not pa.types.is_dictionary(values.type):
        values = values.dictionary_encode()
    codes, used = _compact(values.indices.to_numpy().astype(np.uint32), len(values.dictionary))
    ids = values.dictionary.take(used)
    fits = pa.types.is_signed_integer(ids.type)
    return Column(codes, ids.cast(pa.int64()) if fits else _held(ids))


def join(*ids: pa.Array) -> pa.Array:
    """The arrays end to end, as text if any of them is."""
    text = any(array.type == TEXT and len(array) for array in ids)
    kind = TEXT if text else pa.int64()
    return pa.concat_arrays([pa.array([], kind), *(array.cast(kind) for array in ids)])


def union(*ids: pa.Array) -> pa.Array:
    """The distinct ids of all the arrays."""
    joined = join(*ids)
    return pc.unique(joined) if joined.type == TEXT else encode(joined).ids


@dataclass(frozen=True)
class Ids:
    """Distinct ids in their one order: as integers if all are plain integers, else as UTF-8."""

    values: pa.Array
    numeric: bool  # whether they go back to the user as integers

    @classmethod
    def sort(cls, distinct: pa.Array, *, maybe_numbers: bool) -> "Ids":
        """Order `distinct`. With `maybe_numbers`, text that is all whole numbers is numbers."""
        if distinct.type != TEXT:
            return cls(pa.array(np.sort(distinct.to_numpy())), True)
        numeric = maybe_numbers and _all_match(distinct, _WHOLE)
        if numeric:
            distinct = pc.unique(_without_decimals(distinct))
        if not _all_match(distinct, _PLAIN):
            return cls(distinct.sort(), False)
        numbers = integers_if_plain(distinct)
        if numbers.type == TEXT:
            return cls(pa.array(sorted(distinct.to_pylist(), key=int), TEXT), numeric)
        return cls(numbers.sort() if numeric else numbers.sort().cast(TEXT), numeric)

    def __len__(self) -> int:
        return len(self.values)

    def __sizeof__(self) -> int:  # how Dask weighs an object
        return int(self.values.nbytes)

    def subset(self, used: np.ndarray) -> "Ids":
        """The ids at the positions `used`, in their own order."""
        return Ids.sort(self.values.take(used), maybe_numbers=self.numeric)

    def to_numpy(self) -> np.ndarray:
        """The ids as users see them: int64, uint64, or objects."""
        if self.values.type == TEXT and self.numeric:
            numbers: list[Any] = [int(text) for text in self.values.to_pylist()]
            return np.array(
                numbers, np.uint64 if 0 <= numbers[0] <= numbers[-1] < 2**64 else object
            )
        return self.values.to_numpy(zero_copy_only=False)

    @cached_property
    def _search(self) -> tuple[Any, bool]:
        """The ids, and whether they are in the order of numbers."""
        if self.values.type != TEXT:
            return memoryview(self.values.to_numpy()), True
        return self.values, _all_match(self.values[:16], _PLAIN) and _all_match(self.values, _PLAIN)

    def position(self, id_: int | str) -> int:
        """One id's position, or -1, without a pass over all ids."""
        (values, by_number), text = self._search, str(id_)
        if self.numeric and (whole := re.fullmatch(_WHOLE, text)):
            text = whole[1]
        if by_number and not is_whole(text):
            return -1
        key = _plain_order if by_number else str
        found = bisect_left(values, key(text), key=key)
        return found if found < len(values) and str(values[found]) == text else -1

    def spelled(self, query: pa.Array) -> pa.Array:
        """Ids as these would spell them: among numbers, "5.0" is 5."""
        return _without_decimals(query) if self.numeric and query.type == TEXT else query

    def locate(self, query: pa.Array) -> np.ndarray:
        """Each id's position, or -1. `196` and `"196"` are the same id."""
        if query.type != TEXT and self.values.type != TEXT:
            return _locate_integers(self.values.to_numpy(), query.to_numpy())
        if len(query) < 8 + len(self) // 256:
            return np.array([self.position(id_) for id_ in query.to_pylist()], np.int64)
        found = pc.index_in(self.spelled(query.cast(TEXT)), value_set=self.values.cast(TEXT))
        return found.fill_null(-1).to_numpy().astype(np.int64)

    def __getstate__(self) -> dict[str, Any]:
        return {"values": self.values, "numeric": self.numeric}


def _plain_order(id_: Any) -> Decimal:
    return Decimal(str(id_))  # `int` refuses thousands of digits


def _locate_integers(known: np.ndarray, query: np.ndarray) -> np.ndarray:
    if not len(known):
        return np.full(len(query), -1)
    # A search is several times quicker for sorted queries, which find their path in the cache.
    order = np.argsort(query, kind="stable")
    found = np.empty(len(query), np.int64)
    found[order] = np.minimum(np.searchsorted(known, query[order]), len(known) - 1)
    return np.where(known[found] == query, found, -1)
