"""What commands print: results on standard output, and notes on standard error."""

import json
import sys
from typing import Any

_ACRONYMS = "rmse", "mae", "ndcg", "map"


def plain(value: Any) -> str:
    """A value for a terminal. Control characters in users' text are shown, not obeyed."""
    if isinstance(value, dict):
        return ", ".join(f"{plain(key)}: {plain(inner)}" for key, inner in value.items())
    if isinstance(value, float):
        return f"{value:.4f}".removesuffix(".0000") if 0.01 <= abs(value) < 1e9 else f"{value:.4g}"
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def note(message: str) -> None:
    """Tell the user what is going on."""
    print(plain(message), file=sys.stderr)


def note_columns(origin: Any) -> None:
    """Say what was taken for each role."""
    taken = ", ".join(f"{role} = {column}" for role, column in origin.roles.items())
    note(f"Reading {origin.name} as {origin.kind}: {taken}")


def _label(key: str) -> str:
    words = key.removeprefix("n_").split("_")
    return " ".join(word.upper() if word in _ACRONYMS else word for word in words)


def show(results: dict[str, Any], as_json: bool, test: bool = False) -> None:
    """Print named results. With `test`, the errors are labelled as a test's."""
    if as_json:
        print(json.dumps(results, indent=2))
        return
    rows = {
        "test " * (test and key in ("rmse", "mae", "ndcg", "n_ratings")) + _label(key): value
        for key, value in results.items()
        if value is not None
    }
    for label, value in rows.items():
        print(f"{label:<{max(map(len, rows))}}  {plain(value)}")


def records(table: Any) -> list[dict[str, Any]]:
    """An Arrow table as JSON has it."""
    from bsvd_dask.io.writers import rows_of

    return [dict(zip(table.column_names, row, strict=True)) for row in rows_of(table)]


def aligned(table: Any) -> str:
    """An Arrow table in columns for a terminal. Titles come last, and start at the left."""
    names = table.column_names
    rows = [names, *(["" if c is None else plain(c) for c in r.values()] for r in records(table))]
    widths = [max(map(len, column)) * (column[0] != "title") for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def print_table(table: Any, as_json: bool) -> None:
    """JSON, or else aligned columns on a terminal and CSV in a pipe."""
    from bsvd_dask.io.writers import csv_writer

    if as_json or sys.stdout.isatty():
        print(json.dumps(records(table)) if as_json else aligned(table))
    else:
        sys.stdout.flush()
        with csv_writer(sys.stdout.buffer, table.schema) as write:
            write(table)
