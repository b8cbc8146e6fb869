"""Ratings as a list for each user, or for each item."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from bsvd_dask.kernels.csr import copy_segments, find_entries, indptr_from_counts, transpose
from bsvd_dask.kernels.sorting import bincount, sort_by_pair, take, to_records


@dataclass(frozen=True)
class CSR:
    """Row n has the entries from `edges[n]` to `edges[n + 1]`, in ascending order of `indices`."""

    indptr: np.ndarray  # int64, from 0
    indices: np.ndarray  # uint32: rows of the other side
    data: np.ndarray  # float32
    times: np.ndarray | None = None  # float64 seconds

    @classmethod
    def empty(cls, n_rows: int) -> "CSR":
        return cls(np.zeros(n_rows + 1, np.int64), np.empty(0, np.uint32), np.empty(0, np.float32))

    @classmethod
    def from_coo(cls, shape: tuple[int, int], *pieces: tuple[np.ndarray, ...]) -> "CSR":
        """Lists from pieces of (uint32 row, uint32 other, value[, time])."""
        timed = len(pieces[0]) > 3
        rows, indices, cargo = sort_by_pair(to_records([p[: 3 - timed] for p in pieces]), shape)
        if timed:  # the cargo is each entry's old position
            columns = [np.concatenate([piece[n] for piece in pieces])[cargo] for n in (2, 3)]
        else:
            columns = [cargo.view(np.float32).copy()]
        return cls(indptr_from_counts(bincount(rows, shape[0])), indices.copy(), *columns)

    @classmethod
    def join(cls, n_rows: int, parts: Sequence["CSR"], rows: Sequence[Any]) -> "CSR":
        """Put the lists of each part in its `rows`, an index or a slice, after what is there."""
        counts = np.zeros(n_rows, np.int64)
        for part, at in zip(parts, rows, strict=True):
            counts[at] += part.counts
        joined = parts[0]._sized(counts)
        cursors = joined.indptr[:-1].copy()
        for part, at in zip(parts, rows, strict=True):
            for column, out in zip(part.arrays, joined.arrays, strict=True):
                copy_segments(column, part.indptr[:-1], out, cursors[at], part.counts)
            cursors[at] += part.counts
        return joined

    def __len__(self) -> int:
        return len(self.indptr) - 1

    def __sizeof__(self) -> int:  # how Dask weighs an object
        return self.indptr.nbytes + sum(column.nbytes for column in self.arrays)

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.indices, self.data, *([] if self.times is None else [self.times])

    @property
    def counts(self) -> np.ndarray:
        return self.indptr[1:] - self.indptr[:-1]

    @property
    def rows(self) -> np.ndarray:
        """The row of each entry."""
        return np.repeat(np.arange(len(self), dtype=np.uint32), self.counts)

    def _sized(self, counts: np.ndarray) -> "CSR":
        indptr = indptr_from_counts(counts)
        return CSR(indptr, *(np.empty((indptr[-1], *c.shape[1:]), c.dtype) for c in self.arrays))

    def cut(self, start: int, stop: int) -> "CSR":
        """A view of some consecutive rows."""
        indptr = self.indptr[start : stop + 1]
        return CSR(indptr - indptr[0], *(column[indptr[0] : indptr[-1]] for column in self.arrays))

    def split(self, bounds: Sequence[int]) -> list["CSR"]:
        """Views of the rows between each two `bounds`."""
        return [self.cut(start, stop) for start, stop in pairwise(bounds)]

    def take(self, rows: np.ndarray) -> "CSR":
        """The lists of `rows`. That of -1 is empty."""
        if len(rows) and rows[0] >= 0 and (rows[1:] - rows[:-1] == 1).all():
            return self.cut(rows[0], rows[-1] + 1)
        starts = self.indptr[rows]
        counts = np.where(rows >= 0, self.indptr[rows + 1] - starts, 0)
        indptr = indptr_from_counts(counts)
        if indptr[-1] == self.indptr[-1] and ((indptr[:-1] == starts) | (counts == 0)).all():
            return CSR(indptr, *self.arrays)  # only empty lists come or go
        taken = self._sized(counts)
        for column, out in zip(self.arrays, taken.arrays, strict=True):
            copy_segments(column, starts, out, taken.indptr[:-1], counts)
        return taken

    def where(self, keep: np.ndarray) -> "CSR":
        """The entries that `keep` marks."""
        return CSR(indptr_from_counts(keep)[self.indptr], *(column[keep] for column in self.arrays))

    def distinct(self) -> "CSR":
        """The last entry of each pair."""
        last = np.ones(len(self.indices), bool)
        last[:-1] = self.indices[1:] != self.indices[:-1]
        last[self.indptr[1:][self.counts > 0] - 1] = True
        return self if last.all() else self.where(last)

    def holds(self, rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Whether there is an entry for each pair."""
        return find_entries(self.indptr, self.indices, rows, indices)[1]

    def merged(self, newer: "CSR") -> "CSR":
        """Both sets of entries. Where both have a pair, that of `newer` stands."""
        if not len(self.indices) or not len(newer.indices):
            return self if len(self.indices) else newer
        places, found = find_entries(self.indptr, self.indices, rows := newer.rows, newer.indices)
        merged = self._sized(self.counts + bincount(rows[~found], len(self)))
        # The old entries move in runs, from one added entry to the next.
        runs = np.concatenate([[0], places[~found], [len(self.indices)]])
        moved, places = (
            runs[:-1] + np.arange(len(runs) - 1),
            places + indptr_from_counts(~found)[:-1],
        )
        for old, new, out in zip(self.arrays, newer.arrays, merged.arrays, strict=True):
            copy_segments(old, runs[:-1], out, moved, np.diff(runs))
            out[places] = new
        return merged

    def remap_columns(self, places: np.ndarray) -> "CSR":
        """The same entries, with `places[other]` for each other."""
        if places[-1] == len(places) - 1 and (np.diff(places) == 1).all():
            return self
        columns = take(places.astype(np.uint32), self.indices), *self.arrays[1:]
        if (np.diff(places) > 0).all():
            return CSR(self.indptr, *columns)
        return CSR.from_coo((len(self), places.max() + 1), (self.rows, *columns))

    def transposed(self, n_others: int, first: int = 0) -> "CSR":
        """The entries by the other side, without times. This side's rows count from `first`."""
        indptr = indptr_from_counts(bincount(self.indices, n_others))
        return CSR(indptr, *transpose(self.indptr, self.indices, self.data, first, indptr))
