"""Sources that people try but that cannot be read. Each is refused by name, with the way in."""

import re

from bsvd_dask.errors import InputError

_AS_TABLE = "and pass the DataFrame"
_FROM_SQL = f"Read the table with pandas.read_sql {_AS_TABLE}, or export it as CSV or Parquet"

# A pattern for the file's first bytes (its magic number), and what to say about it.
_SIGNATURES = {
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull` to fetch it",
    rb"(\.\./)*(\.git)?/annex/objects/": "a git-annex pointer. Run `git annex get` to fetch it",
    rb"SQLite format 3\0": f"an SQLite database. {_FROM_SQL}",
    rb".{8}DUCK.\0": f"a DuckDB database. {_FROM_SQL}",
    rb"PK\x03\x04.{26}[\w./-]+\.npy": (
        "a NumPy .npz archive. Open it with scipy.sparse.load_npz or numpy.load, and pass the "
        "matrix or the array"
    ),
    rb"PK\x03\x04.{26}header\.json": "a saved model. Check the order of the arguments",
    rb"PK\x03\x04.{26}mimetypeapplication/vnd\.oasis": "an OpenDocument file. Save it as xlsx",
    rb"\x93NUMPY": "a NumPy .npy file. Open it with numpy.load, and pass the array",
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Excel workbook. Save it as plain xlsx",
    rb"ARROW1\0|FEA1\0": f"an Arrow (Feather) file. Read it with pandas.read_feather {_AS_TABLE}",
    rb"ORC[\0-\x08\x11]": f"an ORC file. Read it with pandas.read_orc {_AS_TABLE}",
    rb"Obj\x01": "an Avro file. Convert it to Parquet",
    rb"\x89HDF": f"an HDF5 file. Read it with pandas.read_hdf {_AS_TABLE}",
    rb"MATLAB \d": "a MATLAB file. Open it with scipy.io.loadmat, and pass the matrix",
    rb"\x80[\x02-\x05]": f"a Python pickle. If you trust it, load it yourself {_AS_TABLE}",
    rb"\x1f\x8b": "compressed with gzip. End its name in .gz",
    rb"BZh\d1AY": "compressed with bzip2. End its name in .bz2",
    rb"\xfd7zXZ": "compressed with xz. End its name in .xz",
    rb".{257}ustar": "a tar archive. Unpack it first",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive. Unpack it first",
    rb"(?i)\s*<(!doctype html|html)": "a web page. Pass the address of the raw file",
    rb"<\?xml": f"XML. Read it with pandas.read_xml {_AS_TABLE}",
}
_DATABASE_URL = (
    r"(postgres(ql)?|mysql|mariadb|mssql|oracle|sqlite|duckdb|snowflake|bigquery|redshift|mongodb"
    r"|clickhouse|trino|jdbc:\w+)(\+\w+)?://"
)


def refuse_other_format(name: str, first_bytes: bytes) -> None:
    """Refuse the file called `name` if it starts like a known format that has no reader here."""
    for signature, advice in _SIGNATURES.items():
        if re.match(signature, first_bytes, re.DOTALL):
            raise InputError(f"{name} is {advice}.")


def refuse_database(url: str) -> None:
    """Refuse a database's connection URL. The message leaves out the rest, which may be secret."""
    if scheme := re.match(_DATABASE_URL, url):
        raise InputError(f"{scheme[0]} is the address of a database, not a file. {_FROM_SQL}.")
