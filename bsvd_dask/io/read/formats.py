"""The dispatcher for files: it tells the format by the first bytes, and calls that format's reader.

`open_file` opens ratings, of which only the roles' columns are parsed, part by part.
`read_whole_table` reads every column of a file that fits in memory, such as a catalogue of items.
"""

import re
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from bsvd_dask.errors import InputError
from bsvd_dask.io.chunk import OpenFile
from bsvd_dask.io.options import Options
from bsvd_dask.io.read.csv_blocks import parse_whole
from bsvd_dask.io.read.delimited import open_delimited
from bsvd_dask.io.read.dialect import sniff, split_lines
from bsvd_dask.io.read.files import FROM_SQL, File
from bsvd_dask.io.read.frames import Table, to_table
from bsvd_dask.io.read.json_records import all_records, open_json
from bsvd_dask.io.read.matrix_market import read_matrix_market
from bsvd_dask.io.read.parquet import open_parquet, parquet_table
from bsvd_dask.io.read.text import HEAD_BYTES, TextFile, open_text
from bsvd_dask.io.read.xlsx import sheet_as_text
from bsvd_dask.io.roles import MATRIX_ROLES, Schema
from bsvd_dask.io.spelling import TEXT

_PARQUET_MAGIC, _ZIP_MAGIC = b"PAR1", b"PK\x03\x04"
_JSON_START = re.compile(rb'\{\s*[\'"]|\[\s*(\{|\[|\]\s*$)')  # but [a],b,3 is delimited text
_JSON_ENDINGS = (".json", ".jsonl", ".ndjson")
_FILLER = b" \t\r\n,;|"  # a file that holds only these is blank

_AS_TABLE = "and pass the DataFrame"
# Formats that people try but that have no reader: a pattern for the first bytes, and the way in.
_OTHER_FORMATS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull` to fetch it",
    rb"(\.\./)*(\.git)?/annex/objects/": "a git-annex pointer. Run `git annex get` to fetch it",
    rb"SQLite format 3\0|.{8}DUCK.\0": f"an SQLite or DuckDB database. {FROM_SQL}",
    rb"PK\x03\x04.{26}[\w./-]+\.npy": (
        "a NumPy .npz archive. Open it with scipy.sparse.load_npz or numpy.load, and pass the "
        "matrix or the array"
    ),
    rb"PK\x03\x04.{26}header\.json": "a saved model. Check the order of the arguments",
    rb"PK\x03\x04.{26}mimetypeapplication/vnd\.oasis": "an OpenDocument file. Save it as xlsx",
    rb"\x93NUMPY": "a NumPy .npy file. Open it with numpy.load, and pass the array",
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Excel workbook. Save it as plain xlsx",
    rb"ARROW1\0|FEA1\0": f"an Arrow (Feather) file. Read it with pandas.read_feather {_AS_TABLE}",
    rb"ORC[\0-\x08\x11]|Obj\x01|\x89HDF|MATLAB \d": f"ORC, Avro, HDF5 or MAT. Load it {_AS_TABLE}",
    rb"\x80[\x02-\x05]": f"a Python pickle. If you trust it, load it yourself {_AS_TABLE}",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ": "a gzip, bzip2 or xz file. End its name in .gz, .bz2 or .xz",
    rb".{257}ustar|7z\xbc\xaf|Rar!\x1a": "a tar, 7z or RAR archive. Unpack it first",
    rb"(?i)\s*<(!doctype html|html)": "a web page. Pass the address of the raw file",
    rb"<\?xml": f"XML. Read it with pandas.read_xml {_AS_TABLE}",
}


class _Text(NamedTuple):
    """A text file, or a workbook's sheet as text."""

    text: TextFile
    start: bytes  # its first bytes, without leading white space
    is_workbook: bool
    is_json: bool


def _identify(file: File, options: Options) -> _Text | None:
    """Open a file as text, or give None if it is Parquet. Refuse other known formats by name."""
    first_bytes = file.read(HEAD_BYTES)
    if first_bytes.startswith(_PARQUET_MAGIC):
        return None
    for signature, advice in _OTHER_FORMATS.items():
        if re.match(signature, first_bytes, re.DOTALL):
            raise InputError(f"{file.name} is {advice}.")
    if is_workbook := first_bytes.startswith(_ZIP_MAGIC):
        text = open_text(sheet_as_text(file, options), b"", "utf-8", options.skip_rows)
    else:
        text = open_text(file, first_bytes, options.encoding, options.skip_rows)
    starts_as_stored = not (is_workbook or text.transcoded or text.start)
    if b"\0" in (start := (first_bytes if starts_as_stored else text.peek()).lstrip()):
        raise InputError(
            f"{file.name} is not text, Parquet or xlsx: it has NUL bytes. Save it as one of these, "
            "give an archive its usual ending such as .gz, or name the encoding with encoding=.",
            "encoding",
        )
    named_json = (file.member or file.name).lower().endswith(_JSON_ENDINGS)
    return _Text(text, start, is_workbook, named_json or bool(_JSON_START.match(start)))


def open_file(file: File, options: Options, first: Schema | None = None) -> OpenFile | None:
    """Open a file of ratings, or give None if it is blank.

    `first` is the columns of the source's first file, if this is a later one.
    """
    if (identified := _identify(file, options)) is None:
        return open_parquet(file, options)
    text, start, is_workbook, is_json = identified
    if not start.strip(_FILLER):
        if any(block.data.strip(_FILLER) for block in text.blocks()):
            raise InputError(f"{file.name} starts with thousands of blank lines. Remove them.")
        return None
    if start.lower().startswith(b"%%matrixmarket"):
        return OpenFile("MatrixMarket", MATRIX_ROLES, partial(read_matrix_market, text, options))
    if is_json:
        return open_json(text, start, options)
    dialect = sniff(text, options)
    if first and first.is_text_file and not dialect.names and dialect.width == first.width:
        # In a file that was cut into parts, only the first part has the header.
        dialect = replace(dialect, names=first.names)
    if first and dialect.layout == "jester":
        raise InputError(f"{file.name} numbers its users from 1, like the file before. Join them.")
    opened = open_delimited(dialect, options)
    return opened._replace(kind="workbook") if is_workbook else opened


def read_lines(file: File) -> pa.Array | None:
    """The lines of a text file or a workbook that are not blank, each read as one cell of a CSV."""
    if (identified := _identify(file, Options(pairs=True))) is None or identified.is_json:
        return None
    text = identified.text.read().decode(errors="replace")
    lines = filter(None, map(str.strip, text.splitlines()))
    cells = (next(split_lines([c], "\0", strict=False))[0] if c[0] == '"' else c for c in lines)
    return pa.array(list(cells), TEXT)


def read_whole_table(file: File) -> Table:
    """Every column of a Parquet file, a workbook, JSON records or a delimited text file.

    Delimited cells are trimmed, and no number is parsed. Without a header, the labels are None.
    """
    options = Options(pairs=True)
    if (identified := _identify(file, options)) is None:
        return parquet_table(file, options)
    text, start, _, is_json = identified
    if not start:
        raise InputError(f"{file.name} is empty. It should have an id on each line.")
    if is_json:
        return to_table(all_records(text, start), file.name, options)
    try:
        dialect = sniff(text, options)
    except InputError:  # The first row is unlike the others. The caller sees if it is a header.
        dialect = sniff(text, Options(pairs=True, skip_rows=0))
    if dialect.separator == " ":
        raise InputError(
            f"{file.name} is not a table whose cells can be told apart. Save it as CSV."
        )
    return Table(file.name, dialect.names, parse_whole(dialect))
