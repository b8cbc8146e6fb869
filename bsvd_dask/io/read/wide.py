"""Wide tables, with a row per user and a column per item, and melting them into long form."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from bsvd_dask.errors import InputError
from bsvd_dask.io.cells import Where, is_text, to_ratings
from bsvd_dask.io.chunk import Chunk, after_take, make_chunk
from bsvd_dask.io.options import Options
from bsvd_dask.io.roles import USUAL_NAMES, Roles, Schema, is_index_name, name_key, position_of
from bsvd_dask.io.spreadsheets import is_summary_label

JESTER_MISSING = 99


def _is_summary(label: object, position: int, count: int) -> bool:
    """Whether a row or column sums up the others. pandas calls a pivot table's margins "All"."""
    return is_summary_label(label) or (label == "All" and position == count - 1)


def _find_user(schema: Schema, options: Options) -> int:
    if options.user is not None:
        return position_of("user", options.user, schema)
    names = schema.names or ()
    if options.remembered and (name := options.remembered.columns.get("user")) in names:
        return names.index(name)
    usual = [n for n, name in enumerate(names) if name_key(name) in USUAL_NAMES["user"]]
    if usual and is_index_name(names[0]):
        raise InputError(
            f"{schema.source}: the first column seems to be a row number, and {names[usual[0]]!r} "
            "the user. Save the table without its index, or name the user's column with user=.",
            "user",
        )
    return usual[0] if usual and name_key(names[0]) not in ("name", "id", "username") else 0


def item_positions(roles: Roles) -> list[int]:
    """The positions of a wide table's items: all but the user's column and a saved row index."""
    names = roles.schema.names or ()
    first = 1 if names and is_index_name(names[0]) else 0
    return [n for n in range(first, roles.schema.width) if n != roles.positions["user"]]


def find_wide_roles(schema: Schema, options: Options) -> Roles:
    """Find the user's column, and check that all others can be items."""
    for role in options.columns:
        if role != "user":
            raise InputError(
                f'With layout="wide", every column but the user\'s is an item, so {role}= has no '
                "meaning. Leave one of the two out.",
                "layout",
                role,
            )
    names, user = schema.names or (), _find_user(schema, options)
    roles = Roles({"user": schema.label(user), "item": "header"}, {"user": user}, schema)
    items = [names[n] for n in item_positions(roles)]
    if len(set(items)) < len(items) or not all(items):
        raise InputError(
            f"{schema.source}: the header has an empty or repeated item. Give each column its own "
            "name, in a header of one level."
        )
    if summaries := [item for n, item in enumerate(items) if _is_summary(item, n, len(items))]:
        raise InputError(
            f"{schema.source}: the column {summaries[0]!r} seems to sum up the others. Remove it "
            "or, if it is an item, pass the table with a row for each rating."
        )
    looks_long = (USUAL_NAMES["item"] | USUAL_NAMES["rating"]) & set(map(name_key, items))
    remembered = options.remembered.columns.get("user") if options.remembered else None
    return replace(roles, as_remembered=names[user] == remembered and not looks_long)


def to_grid(columns: Sequence[pa.Array], n_rows: int, options: Options, where: Where) -> np.ndarray:
    """The items' columns as a float32 array (users, items), with NaN where there is no rating."""
    grid = np.empty((n_rows, len(columns)), np.float32)
    for n, column in enumerate(columns):
        grid[:, n] = to_ratings(column, options.missing_values, where)
    return grid


def _refuse_other_rows(users: pa.Array, grid: np.ndarray, where: Where) -> None:
    """Refuse a row of averages or totals, and the second level of a header."""
    for row, label in enumerate(users.to_pylist() if is_text(users) else ()):
        if _is_summary(label, row, len(users)):
            problem = "seems to sum up the others. Remove it"
        elif row == 0 and name_key(label) in USUAL_NAMES["item"] | USUAL_NAMES["user"]:
            problem = "seems to be a second level of the header. Keep only the items' level"
        else:
            continue
        if not np.isnan(grid[row]).all():
            raise InputError(f"{where(row)}: the row {label!r} {problem}.")


def melt(
    users: pa.Array,
    items: pa.Array,
    grid: np.ndarray,
    options: Options,
    where: Where,
    *,
    from_text: bool = False,
) -> Chunk:
    """A row for each rating in `grid`, in row-major order, as `pandas.melt` would give."""
    _refuse_other_rows(users, grid, where)
    rows, columns = (index.astype(np.int32) for index in np.nonzero(~np.isnan(grid)))
    if pa.types.is_dictionary(users.type):
        users = users.dictionary_decode()
    long = {
        "user": users.dictionary_encode().take(rows),
        "item": pa.DictionaryArray.from_arrays(columns, items),
    }
    if not options.pairs:
        long["rating"] = pa.array(grid[rows, columns])
    return make_chunk(long, options, after_take(where, rows), from_text=from_text)
