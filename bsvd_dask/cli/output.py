"""What commands print: results on standard output, and notes on standard error."""

import json
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa

    from bsvd_dask.io.chunk import Source

_ACRONYMS = ("rmse", "mae", "ndcg", "map")
_TEST_SCORES = ("rmse", "mae", "ndcg", "n_ratings")


def plain(value: object) -> str:
    """Format a value for a terminal. Control characters in users' text are escaped."""
    if isinstance(value, dict):
        return ", ".join(f"{plain(key)}: {plain(inner)}" for key, inner in value.items())
    if isinstance(value, float):
        return f"{value:.4f}".removesuffix(".0000") if 0.01 <= abs(value) < 1e9 else f"{value:.4g}"
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def note(message: str) -> None:
    """Print a line of progress or advice to standard error."""
    print(plain(message), file=sys.stderr)


def note_columns(source: "Source") -> None:
    """Print which column was taken for the user, the item and so on."""
    taken = ", ".join(f"{role} = {column}" for role, column in source.roles.items())
    note(f"Reading {source.name} as {source.kind}: {taken}")


def _label(key: str, test: bool) -> str:
    words = key.removeprefix("n_").split("_")
    label = " ".join(word.upper() if word in _ACRONYMS else word for word in words)
    return f"test {label}" if test and key in _TEST_SCORES else label


def show(results: Mapping[str, object], as_json: bool, test: bool = False) -> None:
    """Print named results, a line each or as JSON. `test` labels the scores as on a test set."""
    if as_json:
        print(json.dumps(results, indent=2))
        return
    rows = {_label(key, test): value for key, value in results.items() if value is not None}
    width = max(map(len, rows), default=0)
    for label, value in rows.items():
        print(f"{label:<{width}}  {plain(value)}")


def records(table: "pa.Table") -> list[dict[str, object]]:
    """Return a table's rows as dicts, for JSON."""
    from bsvd_dask.io.writers import rows_of

    return [dict(zip(table.column_names, row, strict=True)) for row in rows_of(table)]


def aligned(table: "pa.Table") -> str:
    """Format a table in right-aligned columns. Titles, the last column, are not padded."""
    rows = [table.column_names]
    for record in records(table):
        rows.append(["" if cell is None else plain(cell) for cell in record.values()])
    columns = zip(*rows, strict=True)
    widths = [0 if column[0] == "title" else max(map(len, column)) for column in columns]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def print_table(table: "pa.Table", as_json: bool) -> None:
    """Print a table as JSON, or else as aligned columns on a terminal and as CSV in a pipe."""
    from bsvd_dask.io.writers import csv_writer

    if as_json:
        print(json.dumps(records(table)))
    elif sys.stdout.isatty():
        print(aligned(table))
    else:
        sys.stdout.flush()
        with csv_writer(sys.stdout.buffer, table.schema) as write:
            write(table)
