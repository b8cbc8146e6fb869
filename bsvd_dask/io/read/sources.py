"""`open_source`, the one entry point that picks the reader for any kind of input."""

import io
import os
from dataclasses import replace
from typing import Any

from bsvd_dask.errors import InputError
from bsvd_dask.io.cells import ArrayLike, is_a
from bsvd_dask.io.chunk import Source
from bsvd_dask.io.options import Options
from bsvd_dask.io.read.dask_frames import is_dask_frame as is_dask_frame
from bsvd_dask.io.read.dask_frames import open_dask_frame
from bsvd_dask.io.read.file_sets import open_files, open_listed
from bsvd_dask.io.read.files import File
from bsvd_dask.io.read.frames import open_table
from bsvd_dask.io.read.sparse_matrices import is_matrix, open_dask_array, open_matrix


def _open_stream(stream: Any, options: Options) -> Source:
    """Open a file object, such as a `StringIO`. What is left of it is read into memory."""
    content, name = stream.read(), getattr(stream, "name", None)
    if isinstance(content, str):
        content = content.encode(errors="surrogateescape")
        options = replace(options, encoding="utf-8")
    file = File.from_bytes(content, name if isinstance(name, str) and name else "The stream")
    return open_listed([file], file.name, options)


def open_source(source: Any, options: Options, y: ArrayLike = None) -> Source:
    """Find a source's columns and cut it into parts, without reading more than its first rows.

    If `y` is given, it holds the ratings, and `source` is a table of pairs.
    """
    if isinstance(source, Source):  # it is open already
        return source
    if y is not None:
        options = replace(options, pairs=True, beside_y=True)
    paths = source if isinstance(source, list | tuple) and source else [source]
    are_paths = all(isinstance(path, str | os.PathLike) for path in paths)
    is_stream = isinstance(source, io.IOBase) or callable(getattr(type(source), "read", None))
    is_dask_array = is_a(source, "dask.array", "Array")
    if y is not None and (are_paths or is_stream or is_dask_array or is_matrix(source)):
        raise InputError("y goes with a table of two id columns. This X has its own ratings.")

    if are_paths:
        return open_files(paths, options)
    if is_stream:
        return _open_stream(source, options)
    if is_dask_array:
        return open_dask_array(source, options)
    if is_matrix(source):
        return open_matrix(source, options)
    if is_dask_frame(source):
        return open_dask_frame(source, options, y)
    return open_table(source, options, y)
