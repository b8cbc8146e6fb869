"""A sparse matrix in compressed sparse row (CSR) form, with the field names of SciPy's `csr_array`.

It usually holds ratings, with a row per user and a column per item, or the transpose. Unlike
SciPy's, it can carry a time and types for each entry, and it does not store its number of columns.
Its arrays may be CuPy's, except where it is merged or renumbered.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from bsvd_dask.kernels.dispatch import (
    bincount,
    copy_segments,
    find_entries,
    reduce_segments,
    sort_by_pair,
    take,
    transpose_columns,
)
from bsvd_dask.kernels.memory import full, indptr_from_counts, rows_of_entries
from bsvd_dask.kernels.threads import parallel_map

_CANCELLATION = 1e-6  # A sum within this share of its terms' sizes is the rounding error of zero.


@dataclass(frozen=True)
class CSR:
    """Row r has the entries `indptr[r]:indptr[r + 1]`, in ascending order of their column.

    No method changes a matrix. A result may share memory with the matrix that it came from.
    """

    indptr: np.ndarray  # int64 (n_rows + 1,), starting at 0
    indices: np.ndarray  # uint32 (nnz,): each entry's column
    data: np.ndarray  # float32 (nnz,), or (nnz, m) for several values per entry
    times: np.ndarray | None = None  # float64 (nnz,), in seconds
    types: np.ndarray | None = None  # uint32 (nnz,): bit masks, as event_types.py describes

    @staticmethod
    def one_per_row(columns: np.ndarray, values: np.ndarray | None = None) -> "CSR":
        """Return the matrix whose row r has only the column `columns[r]`. Values default to 1."""
        values = np.ones(len(columns), np.float32) if values is None else values
        return CSR(np.arange(len(columns) + 1), columns.astype(np.uint32, copy=False), values)

    @staticmethod
    def of(indptr: np.ndarray, *arrays: np.ndarray) -> "CSR":
        """Return the matrix that has these `arrays`. Their dtypes tell times from types."""
        optional = {array.dtype.kind: array for array in arrays[2:]}
        return CSR(indptr, arrays[0], arrays[1], optional.get("f"), optional.get("u"))

    @classmethod
    def empty(cls, n_rows: int) -> "CSR":
        """Return a matrix with `n_rows` rows and no entries."""
        return cls(np.zeros(n_rows + 1, np.int64), np.empty(0, np.uint32), np.empty(0, np.float32))

    @classmethod
    def from_coo(cls, shape: tuple[int, int], *parts: tuple[np.ndarray, ...]) -> "CSR":
        """Build a matrix from entries in coordinate (COO) form, by a stable sort.

        Each part is the arrays (uint32 rows, uint32 columns, float32 values) and, optionally,
        times and types. Entries with the same row and column all stay, in their order; see
        `distinct`.
        """
        # The sort carries one 32-bit payload per entry. That is the value itself or, if more
        # must follow, the entry's position before the sort.
        n_sorted = 2 if len(parts[0]) > 3 else 3
        rows, indices, payload = sort_by_pair([part[:n_sorted] for part in parts], shape)
        if n_sorted == 2:
            carried = zip(*(part[2:] for part in parts), strict=True)
            arrays = [np.concatenate(pieces)[payload] for pieces in carried]
        else:
            arrays = [payload.view(np.float32)]
        return cls.of(indptr_from_counts(bincount(rows, shape[0])), indices, *arrays)

    @classmethod
    def join(cls, n_rows: int, parts: Sequence["CSR"], rows: Sequence[np.ndarray | slice]) -> "CSR":
        """Combine matrices into one of `n_rows` rows. The rows of `parts[n]` go to `rows[n]`.

        Where several parts go to the same row, their entries follow one another unsorted. A later
        part must therefore have the higher columns. In a wide task, its threads do the copying.
        """
        counts = np.zeros(n_rows, np.int64, like=parts[0].indptr)
        earlier = []  # for each row of each part, the entries that the parts before it put there
        for part, targets in zip(parts, rows, strict=True):
            earlier.append(before := counts[targets].copy())
            counts[targets] = before + part.counts
        joined = parts[0]._allocate(counts)

        def copy(n: int) -> None:
            starts = joined.indptr[:-1][rows[n]] + earlier[n]
            for array, out in zip(parts[n].arrays, joined.arrays, strict=True):
                copy_segments(array, parts[n].indptr[:-1], out, starts, parts[n].counts)

        parallel_map(copy, range(len(parts)))
        return joined

    @classmethod
    def stack(cls, *parts: "CSR") -> "CSR":
        """Return the rows of all `parts`, one after the other."""
        if len(parts) == 1:
            return parts[0]
        arrays = map(np.concatenate, zip(*(part.arrays for part in parts), strict=True))
        return cls.of(indptr_from_counts(np.concatenate([part.counts for part in parts])), *arrays)

    def __len__(self) -> int:
        """The number of rows."""
        return len(self.indptr) - 1

    def __sizeof__(self) -> int:  # Dask schedules by this size
        return self.indptr.nbytes + sum(array.nbytes for array in self.arrays)

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """The arrays with an element per entry: `indices`, `data`, and any `times` and `types`."""
        arrays = self.indices, self.data, self.times, self.types
        return tuple(array for array in arrays if array is not None)

    @property
    def counts(self) -> np.ndarray:
        """The number of entries in each row: int64 (n_rows,)."""
        return self.indptr[1:] - self.indptr[:-1]

    @property
    def rows(self) -> np.ndarray:
        """The row of each entry, as in COO form: uint32 (nnz,)."""
        return rows_of_entries(self.indptr)

    @property
    def triple(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`indptr`, `indices` and `data`, as kernels take a matrix."""
        return self.indptr, self.indices, self.data

    def reduce_rows(self, ufunc: np.ufunc, values: np.ndarray, empty: float) -> np.ndarray:
        """Reduce each row of `values`, which has a number for each entry, such as by `np.fmax`.

        A row without entries gets `empty`.
        """
        reduced, filled = full(len(self), empty, values.dtype, values), self.counts > 0
        reduced[filled] = reduce_segments(values, self.indptr[:-1][filled], ufunc)
        return reduced

    def row_sums(self, values: np.ndarray) -> np.ndarray:
        """Sum each row of `values`, which has a number for each entry."""
        return self.reduce_rows(np.add, values, 0)

    def _allocate(self, counts: np.ndarray) -> "CSR":
        """Return an uninitialised matrix of this one's types, with `counts[r]` entries in row r."""
        indptr = indptr_from_counts(counts)
        arrays = (np.empty((int(indptr[-1]), *a.shape[1:]), a.dtype, like=a) for a in self.arrays)
        return CSR.of(indptr, *arrays)

    def cut(self, start: int, stop: int) -> "CSR":
        """Return the rows `start:stop`, without copying their entries."""
        indptr = self.indptr[start : stop + 1]
        first, last = int(indptr[0]), int(indptr[-1])
        return CSR.of(indptr - first, *(each[first:last] for each in self.arrays))

    def split(self, bounds: Sequence[int]) -> list["CSR"]:
        """Return the rows `bounds[n]:bounds[n + 1]` for each n, without copying their entries."""
        return [self.cut(start, stop) for start, stop in pairwise(bounds)]

    def take(self, rows: np.ndarray) -> "CSR":
        """Return a matrix whose row n is this one's `rows[n]`. Row -1 gives an empty row."""
        if len(rows) and rows[0] >= 0 and (rows[1:] - rows[:-1] == 1).all():
            return self.cut(int(rows[0]), int(rows[-1]) + 1)
        rows = np.asarray(rows, like=self.indptr)
        starts = self.indptr[rows]
        counts = np.where(rows >= 0, self.indptr[rows + 1] - starts, 0)
        indptr = indptr_from_counts(counts)
        if indptr[-1] == self.indptr[-1] and ((indptr[:-1] == starts) | (counts == 0)).all():
            return CSR.of(indptr, *self.arrays)  # only empty rows come or go, so no entry moves
        taken = self._allocate(counts)
        for array, out in zip(self.arrays, taken.arrays, strict=True):
            copy_segments(array, starts, out, taken.indptr[:-1], counts)
        return taken

    def with_rows(self, rows: np.ndarray, new: "CSR") -> "CSR":
        """Return a copy whose distinct `rows` are replaced by those of `new`."""
        counts, kept = self.counts, self.counts
        counts[rows], kept[rows] = new.counts, 0
        changed = self._allocate(counts)
        for old, given, out in zip(self.arrays, new.arrays, changed.arrays, strict=True):
            copy_segments(old, self.indptr[:-1], out, changed.indptr[:-1], kept)
            copy_segments(given, new.indptr[:-1], out, changed.indptr[rows], new.counts)
        return changed

    def mask_rows(self, keep: np.ndarray) -> "CSR":
        """Return a matrix of the same shape, whose rows are empty where `keep` is False."""
        return self.take(np.where(keep, np.arange(len(self), like=keep), -1))

    def where(self, keep: np.ndarray) -> "CSR":
        """Return the same rows with only the entries where the mask `keep` (nnz,) is true."""
        kept = np.flatnonzero(keep)
        arrays = (array.take(kept, axis=0) for array in self.arrays)
        return CSR.of(np.searchsorted(kept, self.indptr), *arrays)

    def _ends_run(self) -> np.ndarray:
        """Mark the last of the entries with the same row and column."""
        is_last = full(len(self.indices), True, bool, self.indices)
        is_last[:-1] = self.indices[1:] != self.indices[:-1]
        is_last[self.indptr[1:][self.counts > 0] - 1] = True  # the last entry of each row
        return is_last

    def distinct(self) -> "CSR":
        """Drop duplicates: of the entries with the same row and column, keep the last."""
        return self if (is_last := self._ends_run()).all() else self.where(is_last)

    def sum_duplicates(self) -> "CSR":
        """Make one entry of those with the same row and column.

        It has their sum, their latest time and all their types.
        """
        if (is_last := self._ends_run()).all():
            return self
        starts = np.flatnonzero(np.concatenate([is_last[-1:], is_last[:-1]]))
        sizes = sums = reduce_segments(self.data, starts, np.add, np.float64)
        if self.data.min() < 0:
            sizes = reduce_segments(np.abs(self.data), starts, np.add, np.float64)
        largest = np.finfo(np.float32).max
        totals = sums.clip(-largest, largest).astype(np.float32)
        totals[np.abs(sums) <= _CANCELLATION * sizes] = 0
        times = None if self.times is None else reduce_segments(self.times, starts, np.fmax)
        types = None if self.types is None else reduce_segments(self.types, starts, np.bitwise_or)
        return CSR(np.searchsorted(starts, self.indptr), self.indices[starts], totals, times, types)

    def contains(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return whether there is an entry at (`rows[n]`, `columns[n]`), for each n."""
        _, found = find_entries(self.indptr, self.indices, rows, columns)
        return found

    def merged(self, newer: "CSR") -> "CSR":
        """Return the union of two matrices with as many rows. `newer` wins where they overlap."""
        if not len(self.indices) or not len(newer.indices):
            return self if len(self.indices) else newer
        rows = newer.rows
        positions, found = find_entries(self.indptr, self.indices, rows, newer.indices)
        inserted = ~found
        merged = self._allocate(self.counts + bincount(rows[inserted], len(self)))
        # The insertions cut the old entries into runs. Run n moves n positions to the right.
        run_bounds = np.concatenate([[0], positions[inserted], [len(self.indices)]])
        run_targets = run_bounds[:-1] + np.arange(len(run_bounds) - 1)
        positions = positions + indptr_from_counts(inserted)[:-1]
        for old, new, out in zip(self.arrays, newer.arrays, merged.arrays, strict=True):
            copy_segments(old, run_bounds[:-1], out, run_targets, np.diff(run_bounds))
            out[positions] = new
        return merged

    def remap_columns(self, new_columns: np.ndarray) -> "CSR":
        """Move the entries of each column c to the column `new_columns[c]`."""
        steps = np.diff(new_columns)
        if new_columns[-1] == len(new_columns) - 1 and (steps == 1).all():
            return self
        arrays = take(new_columns.astype(np.uint32), self.indices), *self.arrays[1:]
        if (steps > 0).all():  # the columns keep their order, so the rows are still sorted
            return CSR.of(self.indptr, *arrays)
        return CSR.from_coo((len(self), new_columns.max() + 1), (self.rows, *arrays))

    def transposed(
        self, n_columns: int, columns: np.ndarray | None = None, first_row: int = 0
    ) -> "CSR":
        """Return the transpose of the values. This matrix has `n_columns` columns.

        With distinct `columns`, row n of the result is column `columns[n]`. Row r becomes column
        `first_row + r`, which suits a matrix that was cut from a larger one.
        """
        columns = np.arange(n_columns, like=self.indptr) if columns is None else columns
        return CSR(*transpose_columns(*self.triple, columns, n_columns, first_row))
