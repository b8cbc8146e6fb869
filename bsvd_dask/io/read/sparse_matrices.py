"""Readers for sparse matrices, and for Dask arrays of sparse blocks. The indices are the ids."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import dask
import numpy as np

from bsvd_dask.errors import InputError
from bsvd_dask.io.cells import is_a
from bsvd_dask.io.chunk import Chunk, Source
from bsvd_dask.io.options import Options
from bsvd_dask.io.read.frames import row_readers
from bsvd_dask.io.roles import MATRIX_ROLES

if TYPE_CHECKING:
    import dask.array


def is_matrix(source: object) -> bool:
    """Whether `source` is a SciPy or pydata sparse matrix."""
    scipy = is_a(source, "scipy.sparse", "sparray") or is_a(source, "scipy.sparse", "spmatrix")
    return scipy or is_a(source, "sparse", "SparseArray")


def _entries(matrix: Any, options: Options) -> dict[str, np.ndarray]:
    """A matrix's stored entries by role, with explicit zeros and duplicates."""
    if not is_matrix(matrix) or matrix.ndim != 2:
        raise InputError(
            "A matrix of ratings must be sparse and have two dimensions: a dense one does not "
            "show which cells are rated. Convert it with sparse.COO or scipy.sparse.coo_array."
        )
    coo = matrix.asformat("coo")
    entries = {"user": coo.coords[0], "item": coo.coords[1], "rating": coo.data}
    return {role: entries[role] for role in options.required_roles}


def open_matrix(matrix: object, options: Options) -> Source:
    """Open a sparse matrix."""
    readers = row_readers(_entries(matrix, options), options, "The matrix's entries")
    return Source.of("The matrix", readers, "sparse matrix", MATRIX_ROLES, options)


def _read_block(block: object, first_row: int, first_column: int, options: Options) -> list[Chunk]:
    entries = _entries(block, options)
    entries["user"] = entries["user"] + np.int64(first_row)
    entries["item"] = entries["item"] + np.int64(first_column)
    readers = row_readers(entries, options, f"The block at ({first_row}, {first_column})")
    return [chunk for read in readers for chunk in read()]


def open_dask_array(array: "dask.array.Array", options: Options) -> Source:
    """Open a Dask array of sparse blocks, and leave it lazy."""
    if array.ndim != 2 or np.isnan(array.shape).any():
        raise InputError(
            "A Dask array of ratings needs two dimensions and known chunk sizes. "
            "Call compute_chunk_sizes() on it, or pass a Dask DataFrame."
        )
    row_starts, column_starts = (np.cumsum([0, *sizes]).tolist() for sizes in array.chunks)
    parts = [
        dask.delayed(_read_block)(block, row_starts[i], column_starts[j], options)
        for (i, j), block in np.ndenumerate(array.to_delayed())
    ]
    source = Source.of("The Dask array", parts, "Dask array", MATRIX_ROLES, options)
    return replace(source, lazy=True)
