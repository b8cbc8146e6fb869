"""User and item ids: dictionary encoding, their sorted order, and look-up.

Ids are held as an Arrow array of int64 or of text. Integers past int64 are held as text.
"""

import re
from bisect import bisect_left
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bsvd_dask.io.spelling import INTEGER, as_ids, canonical, match_key
from bsvd_dask.io.spelling import TEXT as TEXT
from bsvd_dask.io.spelling import integers_if_plain as integers_if_plain
from bsvd_dask.kernels.cpu.sorting import bincount, take

FEW = 16  # up to this many ids are quicker to look up one by one than as an array


def is_plain(value: object) -> bool:
    """Whether a Python value is an integer or non-empty text, which needs no conversion."""
    if isinstance(value, str):
        return bool(value.strip())
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def is_whole(text: str) -> bool:
    """Whether text is an integer as Python writes it: 7, but not 007 or +7."""
    return re.fullmatch(INTEGER, text) is not None


def _all_whole(text: pa.Array) -> bool:
    return all(
        pc.all(pc.match_substring_regex(part, f"^({INTEGER})$"), min_count=0).as_py()
        for part in (text[:FEW], text)  # most text ids fail in the first few
    )


class Column(NamedTuple):
    """A dictionary-encoded column of ids: row r holds `ids[codes[r]]`, and every id is used."""

    codes: np.ndarray  # uint32
    ids: pa.Array


def _drop_unused(codes: np.ndarray, n_codes: int) -> tuple[np.ndarray, np.ndarray]:
    """Renumber codes in place, without gaps. Returns them, and the old code of each new one."""
    used = np.flatnonzero(bincount(codes, n_codes))
    if len(used) == n_codes:
        return codes, used
    renumbered = np.empty(n_codes, np.uint32)
    renumbered[used] = np.arange(len(used), dtype=np.uint32)
    return take(renumbered, codes, out=codes), used


def encode(values: pa.Array) -> Column:
    """Dictionary-encode ids of any Arrow type. There must be no nulls."""
    if pa.types.is_integer(values.type) and len(values):
        numbers = values.to_numpy()
        low, high = int(numbers.min()), int(numbers.max())
        # For integers in a narrow range, a table over that range is quicker than hashing.
        if high < 2**63 and high - low < min(4 * len(numbers) + 2**16, 2**32):
            # Unsigned arithmetic wraps round, so the low 32 bits of the difference are right.
            offsets = numbers.astype(np.uint32)
            offsets -= np.uint32(low % 2**32)
            codes, used = _drop_unused(offsets, high - low + 1)
            return Column(codes, pa.array(used + low))
    if not pa.types.is_dictionary(values.type):
        values = values.dictionary_encode()
    codes, used = _drop_unused(values.indices.to_numpy().astype(np.uint32), len(values.dictionary))
    return Column(codes, as_ids(values.dictionary.take(used)))


def join(*ids: pa.Array) -> pa.Array:
    """Concatenate arrays of ids. The result is text if any of them is."""
    any_text = any(array.type == TEXT and len(array) for array in ids)
    kind = TEXT if any_text else pa.int64()
    return pa.concat_arrays([pa.array([], kind), *(array.cast(kind) for array in ids)])


def union(*ids: pa.Array) -> pa.Array:
    """The distinct ids of all the arrays."""
    joined = join(*ids)
    return pc.unique(joined) if joined.type == TEXT else encode(joined).ids


@dataclass(frozen=True)
class Ids:
    """Distinct ids, sorted: by value if all are integers, and otherwise by their UTF-8 bytes."""

    values: pa.Array
    numeric: bool  # whether users get them back as integers

    @classmethod
    def sort(cls, distinct: pa.Array, *, maybe_numbers: bool) -> "Ids":
        """Sort ids as they are spelled. With `maybe_numbers`, all-integer text becomes numbers."""
        if distinct.type != TEXT:
            return cls(pa.array(np.sort(distinct.to_numpy())), True)
        if not _all_whole(distinct):
            return cls(distinct.sort(), False)
        numbers = integers_if_plain(distinct)
        if numbers.type == TEXT:
            return cls(pa.array(sorted(distinct.to_pylist(), key=Decimal), TEXT), maybe_numbers)
        return cls(numbers.sort() if maybe_numbers else numbers.sort().cast(TEXT), maybe_numbers)

    @classmethod
    def from_source(
        cls, distinct: pa.Array, *, maybe_numbers: bool, stored: "Ids | None" = None
    ) -> "Ids":
        """Give the ids of a source their canonical spelling, merge equal ones, and sort them.

        An id that a model holds among its `stored` ids takes the spelling that it has there.
        """
        if distinct.type == TEXT:
            spelled = canonical(distinct) if stored is None else stored.spelled(distinct)
            spelled = spelled if spelled.equals(distinct) else pc.unique(spelled)
            distinct = _merge_variants(spelled, stored)
        return cls.sort(distinct, maybe_numbers=maybe_numbers)

    def __len__(self) -> int:
        return len(self.values)

    def __sizeof__(self) -> int:  # how Dask weighs an object
        return int(self.values.nbytes)

    def __getstate__(self) -> dict[str, object]:  # without the cached properties
        return {"values": self.values, "numeric": self.numeric}

    def subset(self, positions: np.ndarray) -> "Ids":
        """The ids at `positions`, sorted again: if only integers are left, they sort by value."""
        return Ids.sort(self.values.take(positions), maybe_numbers=self.numeric)

    def to_numpy(self) -> np.ndarray:
        """The ids as users see them: int64, uint64, or objects."""
        if self.values.type == TEXT and self.numeric:
            numbers = [int(text) for text in self.values.to_pylist()]
            fits = 0 <= numbers[0] <= numbers[-1] < 2**64
            return np.array(numbers, np.uint64 if fits else object)
        return self.values.to_numpy(zero_copy_only=False)

    @cached_property
    def _sorted_by_value(self) -> bool:
        return self.values.type != TEXT or _all_whole(self.values)

    @cached_property
    def _sequence(self) -> "memoryview | pa.Array":
        """The ids in the form that Python indexes fastest."""
        if self.values.type == TEXT:
            return self.values
        # Ids that came from a worker may be unaligned, and a memoryview cannot index those.
        return memoryview(np.require(self.values.to_numpy(), requirements="A"))

    @cached_property
    def _aliases(self) -> tuple[pa.Array, np.ndarray]:
        """The `match_key` and the position of each id that differs from it, such as "2.0"."""
        text = pa.array([], TEXT) if self._sorted_by_value else self.values
        keys = match_key(text)
        positions = np.flatnonzero(pc.not_equal(keys, text).to_numpy(zero_copy_only=False))
        return keys.take(positions), positions

    def _bisect(self, text: str) -> int:
        """The position of exactly this spelling, or -1, by binary search."""
        values = self._sequence
        if not self._sorted_by_value:
            found = bisect_left(values, text, key=str)
        elif is_whole(text):  # compared as Decimal, because `int` refuses thousands of digits
            found = bisect_left(values, Decimal(text), key=lambda value: Decimal(str(value)))
        else:
            return -1
        return found if found < len(values) and str(values[found]) == text else -1

    def _locate_exactly(self, text: pa.Array) -> np.ndarray:
        if len(text) < 8 + len(self) // 256:  # too few to repay a hash table of all ids
            return np.array([self._bisect(each) for each in text.to_pylist()], np.int64)
        return _index_in(text, self.values.cast(TEXT))

    def position(self, id_: int | str) -> int:
        """`locate` for one id."""
        text = str(id_)
        found = self._bisect(text)
        if found >= 0 or (self._sorted_by_value and is_whole(text)):
            return found
        return int(self.locate(pa.array([text], TEXT))[0])

    def locate(self, query: pa.Array) -> np.ndarray:
        """The position of each id in `query`, or -1.

        An exact match wins. Failing that, any spelling of the id matches: 196, "196", " 196.0".
        """
        if query.type != TEXT and self.values.type != TEXT:
            return _locate_integers(self.values.to_numpy(), query.to_numpy())
        query = query.cast(TEXT)
        found = self._locate_exactly(query)
        if len(missed := np.flatnonzero(found < 0)):
            keys = match_key(spelled := query.take(missed))
            again = found[missed] if keys.equals(spelled) else self._locate_exactly(keys)
            aliases, positions = self._aliases
            as_alias = np.append(positions, -1)[_index_in(keys, aliases)]
            found[missed] = np.where(again >= 0, again, as_alias)
        return found

    def spelled(self, query: pa.Array) -> pa.Array:
        """Each id of `query` as it is spelled here or, if it is unknown, canonically."""
        if query.type != TEXT and self._sorted_by_value:
            return query
        query = query.cast(TEXT)
        if self._sorted_by_value:  # integers are always held in their canonical spelling
            return match_key(query)
        found = self.locate(query)
        return pc.coalesce(self.values.take(pa.array(found, mask=found < 0)), canonical(query))


def _merge_variants(distinct: pa.Array, stored: Ids | None) -> pa.Array:
    """Replace ids that share a `match_key` by that key, unless they are among the `stored` ids."""
    keys = match_key(distinct)
    if keys.equals(distinct):
        return distinct
    groups = keys.dictionary_encode().indices.to_numpy()
    is_variant = np.bincount(groups)[groups] > 1
    if stored is not None:
        is_variant &= stored.locate(distinct) < 0
    return pc.unique(pc.if_else(is_variant, keys, distinct))


def _index_in(query: pa.Array, known: pa.Array) -> np.ndarray:
    return pc.index_in(query, value_set=known).fill_null(-1).to_numpy().astype(np.int64)


def _locate_integers(known: np.ndarray, query: np.ndarray) -> np.ndarray:
    if not len(known):
        return np.full(len(query), -1)
    low, high = int(known[0]), int(known[-1])
    if high - low < 4 * len(query):  # a table repays its making
        table = np.full(high - low + 2, -1)  # the last entry is for all other ids
        table[known - low] = np.arange(len(known))
        is_inside = (query >= low) & (query <= high)
        return table[np.where(is_inside, query - low, -1)]
    # A search is several times quicker for sorted queries, which find their path in the cache.
    order = np.argsort(query, kind="stable")
    found = np.empty(len(query), np.int64)
    found[order] = np.minimum(np.searchsorted(known, query[order]), len(known) - 1)
    return np.where(known[found] == query, found, -1)
