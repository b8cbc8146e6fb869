"""One door for every kind of source."""

import os
from dataclasses import replace
from typing import Any

from bsvd_dask.io import frames
from bsvd_dask.io.chunk import Source
from bsvd_dask.io.formats import open_files
from bsvd_dask.io.options import Options


def is_dask_frame(source: Any) -> bool:
    """Whether `source` is a Dask DataFrame."""
    return frames.is_a(source, "dask.dataframe", "DataFrame")


def _is_paths(source: Any) -> bool:
    paths = source if isinstance(source, list | tuple) and source else [source]
    return all(isinstance(path, str | os.PathLike) for path in paths)


def open_source(source: Any, options: Options, y: Any = None) -> Source:
    """Find a source's columns and parts, without reading its rows. `y` may hold the ratings."""
    if isinstance(source, Source):  # it is open already
        return source
    options = options if y is None else replace(options, pairs=True, beside_y=True)
    if is_dask_frame(source):
        return frames.open_dask_frame(source, options, y)
    if _is_paths(source):
        opener: Any = open_files
    elif frames.is_matrix(source):
        opener = frames.open_matrix
    elif frames.is_a(source, "dask.array", "Array"):
        opener = frames.open_dask_array
    else:
        return frames.open_table(source, options, y)
    if y is not None:
        raise ValueError("y goes with a table of two id columns. This X has its own ratings.")
    return opener(source, options)
