"""Ratings in partitions, with dictionary-encoded ids. encoding.py makes them from a source.

An id's *code* is its position in the sorted list of its side's ids. Everything from splitting to
training works on codes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import methodcaller

import numpy as np

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import FitSize, Runner, add_up
from bsvd_dask.io.ids import Ids
from bsvd_dask.kernels.dispatch import bincount, take

MAX_IDS = 2**31 - 1


@dataclass(frozen=True)
class EncodedRatings:
    """Ratings in partitions, with codes in place of ids. Every id has at least one rating."""

    ids: tuple[Ids, Ids]  # of users and of items; a code is a position there
    parts: list[Handle]  # a `RatingColumns` each
    sizes: list[int]  # the number of ratings in each partition
    timed: bool  # whether the partitions have times
    skipped: int = 0  # how many rows of the source could not be used
    repeats: int = 0  # how many rows were dropped because their pair has a later rating
    superseded: Sequence[Handle] = ()  # partitions of those rows, in case they are to be events
    skip_causes: Mapping[str, int] = field(default_factory=dict)  # as `Chunk.skipped`
    type_counts: Mapping[str, int] = field(default_factory=dict)  # as in `Chunk`
    dated: bool = False  # whether the times are dates, which a GPU holds as int64 microseconds

    def __len__(self) -> int:
        return sum(self.sizes)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of users and of items."""
        return len(self.ids[0]), len(self.ids[1])

    def consume_filtering(
        self, runner: Runner, masks: list[Handle], *, keep: bool
    ) -> "EncodedRatings":
        """Return the rows whose mask equals `keep`. There is a boolean mask for each partition.

        This empties `self.parts`, so that each old partition is freed as soon as it is filtered.
        The ids stay as they are; if some lose all their ratings, call `drop_unused_ids`.
        """
        graph = Graph()
        tasks = [graph.add(_filter, *pair, keep) for pair in zip(self.parts, masks, strict=True)]
        self.parts.clear()
        parts = runner.persist(graph, tasks)
        return replace(
            self, parts=parts, sizes=runner.gather(runner.map(_size, parts)), superseded=()
        )

    def add_counting(self, graph: Graph, axis: int) -> Handle:
        """Add the tasks behind `counts` to `graph`, and return the last."""
        # With millions of ids, the time goes into the tables, so they are as narrow as they can be.
        arguments = axis, self.shape[axis], np.uint32 if len(self) < 2**32 else np.int64
        total = graph.merge(add_up, [graph.add(_count_codes, p, *arguments) for p in self.parts])
        return graph.add(methodcaller("astype", np.int64), total)

    def counts(self, runner: Runner, axis: int) -> np.ndarray:
        """Return the number of ratings of each user (axis 0) or item (axis 1)."""
        graph = Graph()
        counts: np.ndarray = runner.compute(graph, [self.add_counting(graph, axis)])[0]
        return counts


def _filter(part: RatingColumns, mask: np.ndarray, keep: bool) -> RatingColumns:
    return part.take(np.flatnonzero(mask == keep))


def _size(part: RatingColumns) -> int:
    return part.size


def _count_codes(part: RatingColumns, axis: int, n_codes: int, dtype: type) -> np.ndarray:
    return bincount(part.codes(axis), n_codes, dtype)


def _cut(part: RatingColumns, start: int, stop: int) -> RatingColumns:
    return part.take(slice(start, stop))


def _join(*parts: RatingColumns) -> RatingColumns:
    return parts[0] if len(parts) == 1 else RatingColumns.concatenate(parts)


def consume_repartitioning(ratings: EncodedRatings, runner: Runner) -> EncodedRatings:
    """Return the same rows in partitions of the size that suits `runner`, and on its device.

    `ratings.parts` must be in main memory. This empties that list.
    """
    most, graph = runner.partition_size(len(ratings)), Graph()
    pieces: list[Handle] = []
    groups: list[list[int]] = []  # the numbers of each new partition's pieces
    sizes: list[int] = []
    for part, size in zip(ratings.parts, ratings.sizes, strict=True):
        for start in range(0, size, most):
            n_rows = min(size - start, most)
            if not sizes or sizes[-1] + n_rows > most:
                groups.append([])
                sizes.append(0)
            groups[-1].append(len(pieces))
            sizes[-1] += n_rows
            pieces.append(graph.add(_cut, part, start, start + n_rows))
    ratings.parts.clear()
    pieces, graph = runner.host.persist(graph, pieces), Graph()
    tasks = [
        graph.add(_join, *(pieces[n] for n in group), placement=number)
        for number, group in enumerate(groups)
    ]
    del pieces, part
    return replace(ratings, parts=runner.persist(graph, tasks), sizes=sizes)


def consume_moving_to(ratings: EncodedRatings, runner: Runner) -> EncodedRatings:
    """Tell `runner` the number of ratings, and move them to its GPU if it then chooses one."""
    runner.plan(FitSize(len(ratings)))
    return consume_repartitioning(ratings, runner) if runner.uses_gpu else ratings


def _recode(part: RatingColumns, lookups: list[np.ndarray]) -> RatingColumns:
    return part._replace(users=take(lookups[0], part.users), items=take(lookups[1], part.items))


def drop_unused_ids(ratings: EncodedRatings, runner: Runner) -> EncodedRatings:
    """Return the same ratings without the ids that have none, and so with new codes."""
    ids, lookups = [], []
    for axis, old_ids in enumerate(ratings.ids):
        used_ids = old_ids.subset(np.flatnonzero(ratings.counts(runner, axis)))
        ids.append(used_ids)
        lookups.append(used_ids.locate(old_ids.values).astype(np.uint32))
    parts = runner.map(_recode, ratings.parts, *runner.send([lookups]))
    return replace(ratings, ids=(ids[0], ids[1]), parts=parts)
