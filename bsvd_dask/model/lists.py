"""Ratings as a list for each user, or for each item."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from bsvd_dask.kernels.sorting import look_up, sort_by_pair, tally, to_records
from bsvd_dask.kernels.spans import copy_spans, edges_of, find, transpose


@dataclass(frozen=True)
class Lists:
    """Row n has the entries from `edges[n]` to `edges[n + 1]`, in ascending order of `others`."""

    edges: np.ndarray  # int64, from 0
    others: np.ndarray  # uint32: rows of the other side
    values: np.ndarray  # float32
    times: np.ndarray | None = None  # float64 seconds

    @classmethod
    def empty(cls, n_rows: int) -> "Lists":
        return cls(np.zeros(n_rows + 1, np.int64), np.empty(0, np.uint32), np.empty(0, np.float32))

    @classmethod
    def group(cls, shape: tuple[int, int], *pieces: tuple[np.ndarray, ...]) -> "Lists":
        """Lists from pieces of (uint32 row, uint32 other, value[, time])."""
        timed = len(pieces[0]) > 3
        rows, others, cargo = sort_by_pair(to_records([p[: 3 - timed] for p in pieces]), shape)
        if timed:  # the cargo is each entry's old position
            columns = [np.concatenate([piece[n] for piece in pieces])[cargo] for n in (2, 3)]
        else:
            columns = [cargo.view(np.float32).copy()]
        return cls(edges_of(tally(rows, shape[0])), others.copy(), *columns)

    @classmethod
    def join(cls, n_rows: int, parts: Sequence["Lists"], rows: Sequence[Any]) -> "Lists":
        """Put the lists of each part in its `rows`, an index or a slice, after what is there."""
        counts = np.zeros(n_rows, np.int64)
        for part, at in zip(parts, rows, strict=True):
            counts[at] += part.counts
        joined = parts[0]._sized(counts)
        cursors = joined.edges[:-1].copy()
        for part, at in zip(parts, rows, strict=True):
            for column, out in zip(part.columns, joined.columns, strict=True):
                copy_spans(column, part.edges[:-1], out, cursors[at], part.counts)
            cursors[at] += part.counts
        return joined

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __sizeof__(self) -> int:  # how Dask weighs an object
        return self.edges.nbytes + sum(column.nbytes for column in self.columns)

    @property
    def columns(self) -> tuple[np.ndarray, ...]:
        return self.others, self.values, *([] if self.times is None else [self.times])

    @property
    def counts(self) -> np.ndarray:
        return self.edges[1:] - self.edges[:-1]

    @property
    def rows(self) -> np.ndarray:
        """The row of each entry."""
        return np.repeat(np.arange(len(self), dtype=np.uint32), self.counts)

    def _sized(self, counts: np.ndarray) -> "Lists":
        edges = edges_of(counts)
        return Lists(edges, *(np.empty((edges[-1], *c.shape[1:]), c.dtype) for c in self.columns))

    def cut(self, start: int, stop: int) -> "Lists":
        """A view of some consecutive rows."""
        edges = self.edges[start : stop + 1]
        return Lists(edges - edges[0], *(column[edges[0] : edges[-1]] for column in self.columns))

    def split(self, bounds: Sequence[int]) -> list["Lists"]:
        """Views of the rows between each two `bounds`."""
        return [self.cut(start, stop) for start, stop in pairwise(bounds)]

    def take(self, rows: np.ndarray) -> "Lists":
        """The lists of `rows`. That of -1 is empty."""
        if len(rows) and rows[0] >= 0 and (rows[1:] - rows[:-1] == 1).all():
            return self.cut(rows[0], rows[-1] + 1)
        starts = self.edges[rows]
        counts = np.where(rows >= 0, self.edges[rows + 1] - starts, 0)
        edges = edges_of(counts)
        if edges[-1] == self.edges[-1] and ((edges[:-1] == starts) | (counts == 0)).all():
            return Lists(edges, *self.columns)  # only empty lists come or go
        taken = self._sized(counts)
        for column, out in zip(self.columns, taken.columns, strict=True):
            copy_spans(column, starts, out, taken.edges[:-1], counts)
        return taken

    def where(self, keep: np.ndarray) -> "Lists":
        """The entries that `keep` marks."""
        return Lists(edges_of(keep)[self.edges], *(column[keep] for column in self.columns))

    def distinct(self) -> "Lists":
        """The last entry of each pair."""
        last = np.ones(len(self.others), bool)
        last[:-1] = self.others[1:] != self.others[:-1]
        last[self.edges[1:][self.counts > 0] - 1] = True
        return self if last.all() else self.where(last)

    def holds(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Whether there is an entry for each pair."""
        return find(self.edges, self.others, rows, others)[1]

    def merged(self, newer: "Lists") -> "Lists":
        """Both sets of entries. Where both have a pair, that of `newer` stands."""
        if not len(self.others) or not len(newer.others):
            return self if len(self.others) else newer
        places, found = find(self.edges, self.others, rows := newer.rows, newer.others)
        merged = self._sized(self.counts + tally(rows[~found], len(self)))
        # The old entries move in runs, from one added entry to the next.
        runs = np.concatenate([[0], places[~found], [len(self.others)]])
        moved, places = runs[:-1] + np.arange(len(runs) - 1), places + edges_of(~found)[:-1]
        for old, new, out in zip(self.columns, newer.columns, merged.columns, strict=True):
            copy_spans(old, runs[:-1], out, moved, np.diff(runs))
            out[places] = new
        return merged

    def renamed(self, places: np.ndarray) -> "Lists":
        """The same entries, with `places[other]` for each other."""
        if places[-1] == len(places) - 1 and (np.diff(places) == 1).all():
            return self
        columns = look_up(places.astype(np.uint32), self.others), *self.columns[1:]
        if (np.diff(places) > 0).all():
            return Lists(self.edges, *columns)
        return Lists.group((len(self), places.max() + 1), (self.rows, *columns))

    def transposed(self, n_others: int, first: int = 0) -> "Lists":
        """The entries by the other side, without times. This side's rows count from `first`."""
        edges = edges_of(tally(self.others, n_others))
        return Lists(edges, *transpose(self.edges, self.others, self.values, first, edges))
