"""The canonical spelling of an id, which depends on its value alone.

An id arrives as a number, text, bytes or a date, and its type often depends on the other ids of
its batch: one empty cell turns pandas' 2 into 2.0. Two steps remove such differences.
`as_ids` turns values of any type into int64 or text, and `canonical` normalises the text.
"""

import unicodedata
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

TEXT = pa.large_string()
INTEGER = r"0|-?[1-9][0-9]*"  # as Python writes one, so 007 is not 7

_DATE, _TIME = r"\d{4}-\d\d-\d\d", r"\d\d:\d\d:\d\d"
_REWRITES = {
    rf"^\s*({INTEGER})(?:\.0+\s*|\s+)$": r"\1",  # 2.0 is 2
    rf"^\s+({INTEGER})$": r"\1",
    r"^0E-\d+$": "0",  # how Java and Arrow write a decimal zero
    rf"^({_DATE}) 00:00:00(?:\.0+)?$": r"\1",  # midnight is the date
    rf"^({_DATE} {_TIME})(?:\.0+|(\.\d*[1-9])0+)(Z?)$": r"\1\2\3",  # whatever the time's unit
}


def cast_or_none(values: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """`values` cast to another type, or None if any of them cannot be."""
    try:
        values[:16].cast(kind)  # fail early: Arrow goes on after a failure, which is slow
        return values.cast(kind)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def integers_if_plain(text: pa.Array) -> pa.Array:
    """`text` as int64 if every cell is an integer that converts back to the same text."""
    numbers = cast_or_none(text, pa.int64())
    return numbers if numbers is not None and numbers.cast(TEXT).equals(text) else text


def canonical(text: pa.Array) -> pa.Array:
    """Text ids with numbers and dates in their one form. Other text stays as it is."""
    if pc.any(pc.match_substring_regex(text, "|".join(_REWRITES))).as_py():
        for pattern, replacement in _REWRITES.items():
            text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def match_key(text: pa.Array) -> pa.Array:
    """Text that is equal for all spellings of one id.

    This is `canonical` without surrounding spaces and in Unicode's form NFC, so an accent matches
    whether or not it is a separate character. Ids themselves keep their spaces and their form, so
    that they still join with the user's own tables.
    """
    text = canonical(pc.utf8_trim_whitespace(text))
    beyond_ascii = pc.invert(pc.string_is_ascii(text)).fill_null(False)
    if not pc.any(beyond_ascii).as_py():
        return text
    # Before pyarrow 26, Arrow's own `utf8_normalize` decomposes even when asked for NFC.
    composed = [unicodedata.normalize("NFC", one) for one in text.filter(beyond_ascii).to_pylist()]
    return pc.replace_with_mask(text, beyond_ascii, pa.array(composed, text.type))


def as_text(value: object) -> str:
    """One Python value as the text of an id."""
    if isinstance(value, bytes):
        decoded = value.decode(errors="replace")
        return decoded if decoded.encode() == value else repr(value)
    if isinstance(value, bool | float | Decimal) and float(value).is_integer():
        return str(int(value)) if value == int(value) else str(value)
    if isinstance(value, Decimal) and value.is_finite():
        return format(value, "f").rstrip("0")
    return str(value)


def as_ids(values: pa.Array) -> pa.Array:
    """Values of any Arrow type, without nulls, as one of the two types of ids: int64 or text."""
    kind = values.type
    if pa.types.is_signed_integer(kind) or pa.types.is_boolean(kind):
        return values.cast(pa.int64())
    if pa.types.is_unsigned_integer(kind):
        return integers_if_plain(values.cast(TEXT))
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return integers_if_plain(pa.array(map(as_text, values.to_pylist()), TEXT))
    if pa.types.is_timestamp(kind) and kind.tz:
        values = values.cast(pa.timestamp(kind.unit, "UTC"))
    text = cast_or_none(values, TEXT)
    return pa.array(map(as_text, values.to_pylist()), TEXT) if text is None else text
