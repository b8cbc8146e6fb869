"""The reader for MatrixMarket coordinate files. Ids are the file's own indices, from 1."""

import io
import re

import pyarrow as pa

from bsvd_dask.errors import InputError
from bsvd_dask.io.chunk import Chunk, make_chunk
from bsvd_dask.io.options import Options
from bsvd_dask.io.read.text import TextFile

_SHORTEST_ENTRY = len("1 1\n")
_INTEGER_BYTES = b"0123456789+- \t\r\n"
_HEADER = re.compile(rb"(?:[ \t]*(?:%.*|\r)?\n)*.*\n")  # comments, then the line of sizes
_VALUE = rb"([-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|-?inf|nan)"
_ENTRY = re.compile(rb"\s*(\d+\s+\d+(\s+" + _VALUE + rb"(\s.*)?)?\s*)?")


def _normalise(data: bytes) -> bytes:
    """Make up for SciPy's parser, which stops at the first character that it does not expect.

    It would read Fortran's 0.45D+01 as 0.45, 4,5 as 4, and 4.5 in an "integer" file as 4.
    """
    size = match.end() if (match := _HEADER.match(data)) else len(data)
    header = data[:size]
    is_real = b"real" in header.partition(b"\n")[0].lower().split()
    expected = _INTEGER_BYTES + (b".eE" if is_real else b"")
    if data.translate(None, expected) == header.translate(None, expected):
        return data
    entries = data[size:].lower().replace(b"d", b"e")
    for number, line in enumerate(entries.splitlines(), header.count(b"\n") + 1):
        if not _ENTRY.fullmatch(line):
            raise ValueError(f"line {number} is not a row, a column and a number")
    return re.sub(rb"(?i)\binteger\b", b"real", header, count=1) + entries


def _parse(data: bytes, options: Options) -> dict[str, pa.Array]:
    import scipy.io

    _, _, n_entries, form, field, _ = scipy.io.mminfo(io.BytesIO(data))
    needs_values = "rating" in options.required_roles
    if form != "coordinate" or (needs_values and field not in ("real", "integer")):
        raise ValueError(f"its type is '{form} {field}', and ratings need 'coordinate real'")
    if n_entries * _SHORTEST_ENTRY > len(data):  # SciPy would set that much memory aside
        raise ValueError(f"its header claims {n_entries:,} entries, more than it can hold")
    matrix = scipy.io.mmread(io.BytesIO(data), spmatrix=False)
    columns = {"user": matrix.row + 1, "item": matrix.col + 1, "rating": matrix.data}
    return {role: pa.array(columns[role]) for role in options.required_roles}


def read_matrix_market(text: TextFile, options: Options) -> list[Chunk]:
    """Read a whole file, which SciPy parses."""
    name, data = text.name, text.read() + b"\n"

    def where(row: int) -> str:
        lines = enumerate(data.splitlines(), 1)
        numbers = [n for n, line in lines if line.strip() and not line.lstrip().startswith(b"%")]
        return f"{name}, line {numbers[min(row + 1, len(numbers) - 1)]}"

    try:
        columns = _parse(_normalise(data), options)
    except (ValueError, OverflowError) as error:
        cause = str(error).replace("Line", "line").rstrip(".")
        raise InputError(f"{name}: {cause}. Correct the file, or write it again.") from None
    return [make_chunk(columns, options, where)]
