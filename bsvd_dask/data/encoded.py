"""Ratings with their ids replaced by codes: the form that splitting and blocking work on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from dask.delayed import Delayed

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.io import times
from bsvd_dask.io.chunk import Chunk, Reader, Source
from bsvd_dask.io.frames import partition_size
from bsvd_dask.io.ids import Ids, join, union
from bsvd_dask.kernels.sorting import bincount, take

MAX_IDS = 2**31 - 1


@dataclass(frozen=True)
class EncodedRatings:
    """Partitions of (user code, item code, rating[, time]). Every id has a rating."""

    ids: tuple[Ids, Ids]  # of users and of items; a code is a position there
    parts: list[Handle]
    sizes: list[int]
    timed: bool
    skipped: int = 0  # rows without a rating
    repeats: int = 0  # earlier ratings of a pair, dropped

    def __len__(self) -> int:
        return sum(self.sizes)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.ids[0]), len(self.ids[1])

    def filter(self, runner: Runner, marks: list[Handle], wanted: bool) -> "EncodedRatings":
        """The rows whose mark is `wanted`. Empties this table's list of parts."""
        graph = Graph()
        tasks = [graph.add(_filter, *pair, wanted) for pair in zip(self.parts, marks, strict=True)]
        self.parts.clear()
        parts = runner.persist(graph, tasks)
        return replace(self, parts=parts, sizes=runner.gather(runner.map(_size, parts)))

    def counts(self, runner: Runner, axis: int) -> np.ndarray:
        """The number of ratings of each user (axis 0) or item (axis 1)."""
        return runner.reduce(_tally, self.parts, axis, self.shape[axis])


def _filter(part: RatingColumns, marks: np.ndarray, wanted: bool) -> RatingColumns:
    return part.take(np.flatnonzero(marks == wanted))


def _size(part: RatingColumns) -> int:
    return len(part.users)


def _tally(part: RatingColumns, axis: int, size: int) -> np.ndarray:
    return bincount(part.codes(axis), size)


class _Survey(NamedTuple):
    """What the driver needs to know of a chunk."""

    size: int
    skipped: int
    maybe_numbers: tuple[bool, bool]
    times: Any


def _read(reader: Reader) -> list[Chunk]:
    return reader()


def read_chunks(source: Source, runner: Runner) -> list[Handle]:
    """Read every part of a source, into a list of chunks each."""
    if source.parts and isinstance(source.parts[0], Delayed):
        return runner.adopt(source.parts)
    return runner.map(_read, source.parts)


def _survey(chunks: list[Chunk]) -> list[_Survey]:
    none: times.Readings = times.to_times(pa.nulls(1, pa.float64()), str)
    return [
        _Survey(len(c.users.codes), c.skipped, c.maybe_numbers, times.survey(c.times or none))
        for c in chunks
    ]


def _distinct(chunks: list[Chunk], axis: int) -> pa.Array:
    return join(*[(chunk.users, chunk.items)[axis].ids for chunk in chunks])


def _encode(
    ids: tuple[Ids, Ids], timing: Any, picks: Sequence[int], *lists: list[Chunk]
) -> RatingColumns:
    """One partition from the chunks `lists[n][picks[n]]`."""
    chunks = [chunks[pick] for chunks, pick in zip(lists, picks, strict=True)]
    edges = np.cumsum([len(chunk.users.codes) for chunk in chunks])
    columns = []
    for axis, known in enumerate(ids):
        sides = [(chunk.users, chunk.items)[axis] for chunk in chunks]
        found = known.locate(_distinct(chunks, axis)).astype(np.uint32)
        tables = np.split(found, np.cumsum([len(side.ids) for side in sides])[:-1])
        columns.append(np.empty(edges[-1], np.uint32))
        for side, table, out in zip(sides, tables, np.split(columns[-1], edges[:-1]), strict=True):
            take(table, side.codes, out)
    rest: list[list[Any]] = [[chunk.ratings for chunk in chunks]]
    if timing:
        rest.append([times.conform(c.times, len(c.users.codes), *timing) for c in chunks])
    return RatingColumns(
        *columns, *(arrays[0] if len(arrays) == 1 else np.concatenate(arrays) for arrays in rest)
    )


def _group(surveys: list[list[_Survey]]) -> list[list[tuple[int, int]]]:
    """The (part, chunk) positions of each partition. Small chunks share one."""
    enough = partition_size(sum(s.size for part in surveys for s in part)) * 3 // 4
    groups: list[list[tuple[int, int]]] = []
    size = enough
    for part, chunks in enumerate(surveys):
        for chunk, survey in enumerate(chunks):
            if survey.size:
                if size >= enough:
                    groups.append([])
                    size = 0
                groups[-1].append((part, chunk))
                size += survey.size
    return groups


def encode_source(source: Source, runner: Runner) -> EncodedRatings:
    """Read a source and give its ids their codes. Repeated pairs are still there."""
    lists = read_chunks(source, runner)
    surveys: list[list[_Survey]] = runner.gather(runner.map(_survey, lists))
    skipped = sum(survey.skipped for part in surveys for survey in part)
    filled = [survey for part in surveys for survey in part if survey.size]
    if not filled:
        why = f"all {skipped:,} of its rows lack one" if skipped else "it is empty"
        raise ValueError(f"{source.name} has no ratings: {why}. Check the source and its columns.")

    users, items = (
        Ids.sort(
            runner.reduce(_distinct, lists, axis, merge=union),
            maybe_numbers=all(survey.maybe_numbers[axis] for survey in filled),
        )
        for axis in range(2)
    )
    if max(len(users), len(items)) > MAX_IDS:
        raise ValueError(f"{source.name} has more than {MAX_IDS:,} users or items, the limit.")
    timing = times.agree([survey.times for survey in filled], source.name)

    graph, groups = Graph(), _group(surveys)
    (ids,) = runner.send([(users, items)])
    parts = [
        graph.add(_encode, ids, timing, [c for _, c in group], *[lists[p] for p, _ in group])
        for group in groups
    ]
    del lists
    sizes = [sum(surveys[p][c].size for p, c in group) for group in groups]
    parts = runner.persist(graph, parts)
    pa.default_memory_pool().release_unused()  # NumPy, which comes next, cannot reuse it
    return EncodedRatings((users, items), parts, sizes, bool(timing), skipped)


def _recode(part: RatingColumns, tables: list[np.ndarray]) -> RatingColumns:
    return part._replace(users=take(tables[0], part.users), items=take(tables[1], part.items))


def drop_unused_ids(table: EncodedRatings, runner: Runner) -> EncodedRatings:
    """Restore the rule that every id has a rating, after rows were taken out."""
    ids, tables = [], []
    for axis, old in enumerate(table.ids):
        ids.append(old.subset(np.flatnonzero(table.counts(runner, axis))))
        tables.append(ids[-1].locate(old.values).astype(np.uint32))
    parts = runner.map(_recode, table.parts, *runner.send([tables]))
    return replace(table, ids=(ids[0], ids[1]), parts=parts)
