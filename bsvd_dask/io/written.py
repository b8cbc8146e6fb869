"""Ids as files spell them, after spreadsheets and number formats have been at them."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bsvd_dask.io.cells import Where, first_true
from bsvd_dask.io.ids import TEXT, Column, cast_or_none, integers_if_plain

_EXPONENT = r"^\d([.,]\d+)?[eE]\+\d\d$"
_GROUPED = r"^[1-9]\d{0,2}([,.' \x{a0}\x{202f}]\d{3})+$"
_TOTAL = r"(?i)^((grand )?totals?|sum|average|mean):?$"


def counting_numbers(cells: pa.Array) -> pa.Array:
    """Cells of plain digits as int64, which encodes faster than text; any others as they are."""
    if cells.type != pa.string() or (numbers := cast_or_none(cells, pa.int64())) is None:
        return cells
    _, offsets, text = cells.buffers()
    edges = np.frombuffer(offsets, np.int32)[cells.offset :][: len(cells) + 1]
    doubtful = np.flatnonzero(np.frombuffer(text, np.uint8)[edges[:-1]] <= ord("0"))  # 007, 0x7, -0
    return numbers if (edges[doubtful + 1] - edges[doubtful] == 1).all() else cells


def _written_out(text: str) -> str | None:
    """A whole number in scientific notation as plain digits, unless it has lost some."""
    number = Decimal(text.replace(",", "."))
    whole = number == number.to_integral_value() and number.as_tuple().exponent in range(-99, 1)
    return str(int(number)) if whole else None


def as_meant(column: Column, role: str, where: Where) -> pa.Array:
    """The column's ids without surrounding spaces. What may have mangled them is refused."""
    ids = integers_if_plain(pc.utf8_trim_whitespace(column.ids))
    if ids.type != TEXT or not len(ids):
        return ids

    def refuse(n: int | None, cause: str) -> None:
        if n is not None:
            row = int(np.argmax(column.codes == n))
            raise ValueError(f"{where(row)}: the {role} id {ids[n].as_py()!r} {cause}")

    if pc.any(scientific := pc.match_substring_regex(ids, _EXPONENT)).as_py():
        plain = pa.array(map(_written_out, ids.filter(scientific).to_pylist()), TEXT)
        whole = pc.replace_with_mask(ids, scientific, plain)
        cause = (
            "has been rounded, as spreadsheets do to long numbers. Export the ids again as text."
        )
        refuse(first_true(whole.is_null()), cause)
        return integers_if_plain(whole)
    if pc.any(grouped := pc.match_substring_regex(ids, _GROUPED)).as_py():
        short = pc.match_substring_regex(ids, r"^\d{1,3}$")
        # Where all end in .000, they are whole numbers with three decimals.
        if pc.all(pc.or_(grouped, short)).as_py() and not pc.all(pc.ends_with(ids, ".000")).as_py():
            refuse(
                first_true(grouped), "seems to have a thousands separator. Save ids without any."
            )
    last = int(column.codes[-1])
    if pc.match_substring_regex(ids[last], _TOTAL).as_py() and (column.codes == last).sum() == 1:
        refuse(
            last,
            "makes this look like a row of totals. Remove it or, if it is a rating, move it up.",
        )
    return ids
