"""What spreadsheets do to ids in text files, in both directions.

Reading: they round long numbers, add thousands separators and append rows of totals. Such ids are
repaired where nothing was lost, and refused otherwise.

Writing: they run a cell that looks like a formula (CSV injection). Such a cell gets a leading
apostrophe, which is removed again on reading.
"""

import re
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bsvd_dask.errors import InputError
from bsvd_dask.io.cells import Where, first_true, is_text
from bsvd_dask.io.ids import Column
from bsvd_dask.io.spelling import TEXT, integers_if_plain

# "=" starts a formula. So do "+", "-" and "@", but harmlessly unless a function or a DDE call
# (cmd|...!) follows. Apostrophes in front are included, so that escaping can be undone exactly.
FORMULA = r"(?s)^('*\s*(?:=|[-+@].*(?:[A-Za-z][\w.]*\s*\(|\|.*!)))"
_ESCAPED_FORMULA = FORMULA.replace("^", "^'", 1)

_SCIENTIFIC = r"^\d([.,]\d+)?[eE]\+\d\d$"
_GROUPED = r"^[1-9]\d{0,2}([,.' \x{a0}\x{202f}]\d{3})+$"
_SUMMARY = (
    r"((grand|row|column|overall)[ _])?(totals?|sum|average|avg\.?|mean|median)"
    r"([ _](rating|score)s?)?:?"
)


def escape_formulas(column: pa.Array) -> pa.Array:
    """Put an apostrophe before each cell that a spreadsheet would run. Numbers stay as they are."""
    if not is_text(column):
        return column
    return pc.replace_substring_regex(column.cast(TEXT), FORMULA, r"'\1")


def unescape_formulas(text: pa.Array) -> pa.Array:
    """Undo `escape_formulas`."""
    if not pc.any(pc.starts_with(text, "'")).as_py():
        return text
    return pc.replace_substring_regex(text, _ESCAPED_FORMULA, r"\1")


def is_summary_label(label: object) -> bool:
    """Whether a row or column with this label, such as "Total" or "Average", sums up the others."""
    return re.fullmatch(_SUMMARY, str(label).strip(), re.IGNORECASE) is not None


def _as_digits(scientific: str) -> str | None:
    """A whole number in scientific notation as plain digits, or None if it has lost some."""
    number = Decimal(scientific.replace(",", "."))
    _, digits, exponent = number.as_tuple()
    # R writes 100000 as 1e+05. Spreadsheets switch to an exponent only from twelve digits on.
    exact = int(exponent) <= 0 or (len(digits) <= 3 and number < 10**11)
    return str(int(number)) if exact and number == number.to_integral_value() else None


def repair_ids(column: Column, role: str, where: Where) -> pa.Array:
    """The distinct ids of a column from a text file, trimmed and repaired. See the top."""
    ids = integers_if_plain(pc.utf8_trim_whitespace(column.ids))
    if ids.type != TEXT or not len(ids):
        return ids

    def refuse(position: int | None, cause: str) -> None:
        if position is not None:
            row = int(np.argmax(column.codes == position))
            raise InputError(f"{where(row)}: the {role} id {ids[position].as_py()!r} {cause}")

    if pc.any(scientific := pc.match_substring_regex(ids, _SCIENTIFIC)).as_py():
        digits = pa.array(map(_as_digits, ids.filter(scientific).to_pylist()), TEXT)
        repaired = pc.replace_with_mask(ids, scientific, digits)
        refuse(
            first_true(repaired.is_null()),
            "has been rounded, as spreadsheets do to long numbers. Export the ids again as text.",
        )
        return integers_if_plain(repaired)
    if pc.all(pc.ends_with(ids, ",0")).as_py():  # whole floats, saved with a decimal comma
        return integers_if_plain(pc.replace_substring_regex(ids, r"^(\d+),0$", r"\1"))
    if pc.any(grouped := pc.match_substring_regex(ids, _GROUPED)).as_py():
        all_numbers = pc.all(pc.or_(grouped, pc.match_substring_regex(ids, r"^\d{1,3}$"))).as_py()
        three_decimals = pc.all(pc.ends_with(ids, ".000")).as_py()
        if all_numbers and not three_decimals:
            refuse(first_true(grouped), "seems to have a thousands separator. Remove them all.")
    last = int(column.codes[-1])
    if is_summary_label(ids[last].as_py()) and np.count_nonzero(column.codes == last) == 1:
        refuse(last, "looks like a row of totals. Remove it or, if it is data, move it up.")
    return unescape_formulas(ids)
