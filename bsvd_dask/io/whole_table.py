"""Reading every column of a file that fits in memory, such as a catalogue of items."""

import json
from collections.abc import Mapping
from contextlib import suppress

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bsvd_dask.errors import InputError
from bsvd_dask.io.csv_blocks import parse_with_arrow, parse_with_python, unclosed_quote
from bsvd_dask.io.dialect import Dialect, sniff
from bsvd_dask.io.files import File
from bsvd_dask.io.formats import PARQUET_MAGIC, open_as_text
from bsvd_dask.io.frames import Table, to_table
from bsvd_dask.io.options import Options
from bsvd_dask.io.parquet import open_parquet
from bsvd_dask.io.spelling import TEXT
from bsvd_dask.io.spreadsheets import unescape_formulas
from bsvd_dask.io.text import HEAD_BYTES, TextFile


def _parse(dialect: Dialect) -> Mapping[int, pa.Array]:
    text, data = dialect.text, dialect.text.read()
    with suppress(ValueError):  # the slow parser then finds the line, or copes
        return parse_with_arrow(data, dialect, dict.fromkeys(range(dialect.width), TEXT))
    parsed = parse_with_python(data, dialect, range(dialect.width), text.start)
    if parsed.unfinished:
        lines_above = data.count(b"\n") - parsed.unfinished.count(b"\n")
        raise unclosed_quote(text.name, text.line_at(text.start) + lines_above)
    return parsed.columns


def _read_json(text: TextFile, *, lines: bool) -> pd.DataFrame:
    try:
        if not lines:
            return pd.DataFrame(json.loads(text.read()), dtype=object)
        records = [json.loads(line) for line in text.read().splitlines() if line.strip()]
        return pd.DataFrame(records, dtype=object)
    except ValueError:
        raise InputError(
            f"{text.name} is neither a JSON array of objects nor JSON Lines. Save it as CSV."
        ) from None


def read_whole_table(file: File) -> Table:
    """Every column of a Parquet file, a workbook, JSON records or a delimited text file.

    Delimited cells are trimmed, and no number is parsed. Without a header, the labels are None.
    """
    options, first_bytes = Options(pairs=True), file.read(HEAD_BYTES)
    if first_bytes.startswith(PARQUET_MAGIC):
        with open_parquet(file) as parquet:
            return to_table(parquet.read().to_pandas(), file.name, options)
    text = open_as_text(file, first_bytes, options)
    if not (start := text.peek().strip()):
        raise InputError(f"{file.name} is empty. It should have an id on each line.")
    if start.startswith((b"{", b"[")):
        return to_table(_read_json(text, lines=start.startswith(b"{")), file.name, options)
    if (dialect := sniff(text, options)).separator == " ":
        raise InputError(
            f"{file.name} is not a table whose cells can be told apart. Save it as CSV."
        )
    columns = [unescape_formulas(pc.utf8_trim_whitespace(c)) for c in _parse(dialect).values()]
    return Table(file.name, dialect.names, columns)
