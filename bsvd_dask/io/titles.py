"""Reading the titles of items from a table of ids and titles, to show them beside lists."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from bsvd_dask.errors import InputError
from bsvd_dask.io.cells import to_arrow
from bsvd_dask.io.files import list_files
from bsvd_dask.io.ids import Ids, encode
from bsvd_dask.io.roles import USUAL_NAMES, name_key
from bsvd_dask.io.spelling import TEXT, as_ids
from bsvd_dask.io.whole_table import read_whole_table


def _find_id_and_title(names: Sequence[object]) -> tuple[int, int]:
    """The positions of the item's id and of its title: by their names, or else the first two."""
    keys = [name_key(name) for name in names]
    ids = [n for n, key in enumerate(keys) if key in USUAL_NAMES["item"] | {"id"}]
    # "movieId" is a likelier id than "id", and "id" a likelier one than "movie".
    id_column = min(ids, key=lambda n: (not keys[n].endswith("id"), keys[n] == "id"), default=0)
    others = [n for n in range(len(keys)) if n != id_column]
    named = [n for end in ("title", "name") for n in others if keys[n].endswith(end)]
    exact = [n for n in named if keys[n] in ("title", "name")]
    not_years = [n for n in others if not keys[n].isdecimal()]
    return id_column, (exact + named + not_years + others)[0]


def read_titles(path: str, items: Ids) -> pa.Array:
    """The title of each of `items`, or null. Of an id that occurs twice, the later title counts."""
    files = list_files([path], None)
    if len(files) != 1:
        raise InputError(f"{path} must be one file, with an id and a title on each line.")
    name, labels, columns = read_whole_table(files[0])
    if len(columns) < 2:
        raise InputError(f"{name} has one column. It needs an item's id and its title.")
    # A header of unknown names above text is taken for a row, so the first row may hold names.
    names = labels or [next(iter(column), "") for column in columns]
    ids, titles = (to_arrow(columns[n]) for n in _find_id_and_title(names))
    titles, (codes, ids) = titles.filter(ids.is_valid()), encode(ids.drop_null())

    rows = np.full(len(items) + 1, -1)  # the last entry collects the ids that the model lacks
    np.maximum.at(rows, items.locate(ids)[codes], np.arange(len(codes)))
    if (untitled := rows[:-1] < 0).all():
        raise InputError(
            f"{path} names none of the model's items. Put their ids in its first column, and their "
            "titles in the second."
        )
    return titles.cast(TEXT).take(pa.array(rows[:-1], mask=untitled))


def titles_of(ids: pa.Array, items: Ids, titles: pa.Array) -> pa.Array:
    """The title of each of `ids`, given those of `items`. It is null for a null or unknown id."""
    rows = np.full(len(ids), -1)
    if ids.null_count < len(ids):
        rows[ids.is_valid().to_numpy(zero_copy_only=False)] = items.locate(as_ids(ids.drop_null()))
    return titles.take(pa.array(rows, mask=rows < 0))
