"""The reader for Dask DataFrames, which stay lazy: each partition is converted where it is."""

from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

import dask
import pandas as pd

from bsvd_dask.errors import InputError
from bsvd_dask.io.cells import is_a
from bsvd_dask.io.chunk import Chunk, Source
from bsvd_dask.io.kinds import SAMPLE_ROWS
from bsvd_dask.io.options import Options
from bsvd_dask.io.read.frames import Table, from_pandas, row_readers
from bsvd_dask.io.roles import Roles, find_roles

if TYPE_CHECKING:
    import dask.dataframe as dd

_NAME = "The Dask DataFrame"


def is_dask_frame(source: object) -> bool:
    """Whether `source` is a Dask DataFrame."""
    return is_a(source, "dask.dataframe", "DataFrame")


def dask_columns(frame: "dd.DataFrame", options: Options) -> tuple["dd.DataFrame", Roles]:
    """The frame cut down to its roles' columns, in the order of the roles, and those roles."""
    if frame.index.name is not None and frame.index.name not in frame.columns:
        frame = frame.reset_index()

    @cache
    def head() -> Table:
        heads = frame.map_partitions(pd.DataFrame.head, SAMPLE_ROWS)
        first = heads.partitions[0].compute()
        return from_pandas(first if len(first) else heads.compute(), _NAME)

    schema = from_pandas(pd.DataFrame(columns=frame.columns), _NAME).schema
    roles = find_roles(schema, options, lambda n: head().sample(n))
    return frame[[frame.columns[n] for n in roles.positions.values()]], roles


def _read_partition(
    roles: Roles, options: Options, frame: pd.DataFrame, number: int
) -> list[Chunk]:
    """Read a partition that holds the roles' columns, and after them perhaps `y`."""
    columns = dict(zip([*roles.positions, "rating"], from_pandas(frame, "").columns, strict=False))
    readers = row_readers(columns, options, f"Partition {number}")
    return [chunk for read in readers for chunk in read()]


def open_dask_frame(frame: "dd.DataFrame", options: Options, y: object = None) -> Source:
    """Open a Dask DataFrame. With `y`, `options` ask for pairs, and `y` holds their ratings."""
    if options.layout == "wide":
        raise InputError(
            "A Dask DataFrame cannot be read as wide. Call melt() on it first.", "layout"
        )
    frame, roles = dask_columns(frame, options)
    if y is not None:
        if not is_a(y, "dask.dataframe", "Series"):
            raise InputError("With a Dask DataFrame as X, y must be a Dask Series beside it.")
        frame = frame.assign(__rating__=y)
    read = dask.delayed(partial(_read_partition, roles, options))
    parts = [read(partition, n) for n, partition in enumerate(frame.to_delayed())]
    return replace(Source.of(_NAME, parts, "Dask DataFrame", roles, options), lazy=True)
