"""What commands print: results on standard output, and notes on standard error."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa

    from bsvd_dask.io.chunk import Source
    from bsvd_dask.io.write.writers import Write

_JSON_ROWS = 2**14  # converted at a time
_ACRONYMS = ("rmse", "mae", "ndcg", "map")
_TEST_SCORES = ("rmse", "mae", "ndcg", "n_ratings")
# An event has a count where a rating would be.
_EVENT_LABELS = {"rating": "count", "rating_counts": "events by count"}


def plain(value: object) -> str:
    """Format a value for a terminal. Control characters in users' text are escaped."""
    if isinstance(value, dict):
        return ", ".join(f"{plain(key)}: {plain(inner)}" for key, inner in value.items())
    if isinstance(value, list):
        return ", ".join(map(plain, value)) or "none"
    if isinstance(value, float):
        return f"{value:.4f}".removesuffix(".0000") if 0.01 <= abs(value) < 1e9 else f"{value:.4g}"
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def note(message: str) -> None:
    """Print a line of progress or advice to standard error."""
    print(plain(message), file=sys.stderr)


def note_columns(source: "Source") -> None:
    """Print which column was taken for the user, the item and so on."""
    taken = ", ".join(f"{role} = {column}" for role, column in source.roles.labels.items())
    unused = f". Not used: {', '.join(source.roles.unused)}" if source.roles.unused else ""
    note(f"Reading {source.name} as {source.kind}: {taken}{unused}")


def _label(key: str, test: bool, events: bool) -> str:
    """Return the words that stand for a JSON key in output for people."""
    words = key.removeprefix("n_").split("_")
    label = " ".join(word.upper() if word in _ACRONYMS else word for word in words)
    if events:
        label = _EVENT_LABELS.get(key, label.replace("ratings", "events"))
    return f"test {label}" if test and key in _TEST_SCORES else label


def show(
    results: Mapping[str, object], as_json: bool, test: bool = False, *, events: bool = False
) -> None:
    """Print named results, a line each or as JSON.

    `test` labels the scores as on a test set, and `events` makes the labels speak of events instead
    of ratings. Neither changes the keys of the JSON.
    """
    if as_json:
        print(json.dumps(results, indent=2))
        return
    if events:  # whose fit has none
        results = {key: value for key, value in results.items() if key != "epochs"}
    rows = {_label(key, test, events): value for key, value in results.items() if value is not None}
    width = max(map(len, rows), default=0)
    for label, value in rows.items():
        print(f"{label:<{width}}  {plain(value)}")


def records(table: "pa.Table") -> list[dict[str, object]]:
    """Return a table's rows as dicts, for JSON."""
    from bsvd_dask.io.write.writers import rows_of

    return [dict(zip(table.column_names, row, strict=True)) for row in rows_of(table)]


class _AlignedPrinter:
    """Prints tables in aligned columns under one header. A column widens when it must."""

    def __init__(self) -> None:
        self._widths: list[int] = []

    def __call__(self, table: "pa.Table") -> None:
        names = table.column_names
        rows = [] if self._widths else [names]
        for record in records(table):
            rows.append(["" if cell is None else plain(cell) for cell in record.values()])
        self._widths = self._widths or [0] * len(names)
        for n, column in enumerate(zip(*rows, strict=True)):
            self._widths[n] = max(self._widths[n], *map(len, column))
        pads = [str.ljust if name.endswith("title") else str.rjust for name in names]
        for row in rows:
            cells = zip(pads, row, self._widths, strict=True)
            print("  ".join(pad(cell, width) for pad, cell, width in cells).rstrip())


def print_aligned(table: "pa.Table") -> None:
    """Print a table in aligned columns."""
    _AlignedPrinter()(table)


@contextmanager
def _json_printer() -> Iterator["Write"]:
    """Yield a function that prints tables as the elements of one JSON array."""
    started = False

    def write(table: "pa.Table") -> None:
        nonlocal started
        for first in range(0, len(table), _JSON_ROWS):
            elements = json.dumps(records(table.slice(first, _JSON_ROWS)))[1:-1]
            print(", " if started else "[", elements, sep="", end="")
            started = True

    yield write
    print("]" if started else "[]")


@contextmanager
def _printer(as_json: bool) -> Iterator["Write"]:
    """Yield a function that prints tables as JSON, or else aligned on a terminal, or as CSV."""
    from bsvd_dask.io.write.writers import appending, csv_writer

    if as_json:
        with _json_printer() as write:
            yield write
    elif sys.stdout.isatty():
        yield _AlignedPrinter()
    else:
        sys.stdout.flush()
        with appending(csv_writer, sys.stdout.buffer) as write:
            yield write


def out_or_printer(out: str | None, as_json: bool) -> AbstractContextManager["str | Write"]:
    """Open the `out=` of a call: the path of `--out`, or else a function that prints each piece."""
    return nullcontext(out) if out else _printer(as_json)


def print_table(table: "pa.Table", as_json: bool) -> None:
    """Print a whole table, in the form that `out_or_printer` prints its pieces."""
    with _printer(as_json) as write:
        write(table)
