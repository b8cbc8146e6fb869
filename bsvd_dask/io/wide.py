"""Tables with a row per user and a column per item."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from bsvd_dask.io.cells import Where, to_ratings
from bsvd_dask.io.chunk import Chunk, make_chunk
from bsvd_dask.io.options import Options

JESTER_MISSING = 99


def wide_chunk(
    users: pa.Array,
    items: pa.Array,
    cells: Sequence[pa.Array],
    options: Options,
    where: Where,
    *,
    written: bool = False,
    counts: pa.Array | None = None,
) -> Chunk:
    """The filled cells, row by row. `counts` is Jester's first column: how many a row must have."""
    grid = np.empty((len(users), len(cells)), np.float32)
    for n, column in enumerate(cells):
        grid[:, n] = to_ratings(column, options.missing, where)
    if counts is not None:
        grid[grid == JESTER_MISSING] = np.nan
        claimed, found = to_ratings(counts, None, where), (~np.isnan(grid)).sum(axis=1)
        if options.missing in (None, JESTER_MISSING) and (wrong := claimed != found).any():
            row = int(np.argmax(wrong))
            raise ValueError(
                f"{where(row)}: the first cell counts {claimed[row]:g} ratings, but the row has "
                f"{found[row]}. Correct the row."
            )
    rows, columns = (index.astype(np.int32) for index in np.nonzero(~np.isnan(grid)))
    long = {
        "user": pa.DictionaryArray.from_arrays(rows, users),
        "item": pa.DictionaryArray.from_arrays(columns, items),
    }
    if pa.types.is_dictionary(users.type):
        long["user"] = users.take(rows)
    if not options.pairs:
        long["rating"] = pa.array(grid[rows, columns])
    return make_chunk(long, options, lambda row: where(int(rows[row])), written=written)
