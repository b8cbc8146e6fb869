"""Dictionary encoding of user and item ids, over partitions.

A reader returns chunks, each of which numbers its own ids. `encode_source` takes the sorted union
of all chunks' ids, and replaces each id by its position there, its *code*. Everything later, from
splitting to training, works on codes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from dask.delayed import Delayed

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.errors import NoRatingsError
from bsvd_dask.io import times
from bsvd_dask.io.chunk import Chunk, Reader, Source
from bsvd_dask.io.frames import partition_size
from bsvd_dask.io.ids import Column, Ids, join, union
from bsvd_dask.kernels.cpu.sorting import bincount, take

MAX_IDS = 2**31 - 1


@dataclass(frozen=True)
class EncodedRatings:
    """Ratings in partitions, with codes in place of ids. Every id has at least one rating."""

    ids: tuple[Ids, Ids]  # of users and of items; a code is a position there
    parts: list[Handle]  # a `RatingColumns` each
    sizes: list[int]  # the number of ratings in each partition
    timed: bool  # whether the partitions have times
    skipped: int = 0  # how many rows of the source lacked a user, an item or a rating
    repeats: int = 0  # how many rows were dropped because their pair has a later rating
    superseded: Sequence[Handle] = ()  # partitions of those rows, in case they are to be events
    marked_missing: int = 0  # how many of the skipped rows held one of the `missing` values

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

    def counts(self, runner: Runner, axis: int) -> np.ndarray:
        """Return the number of ratings of each user (axis 0) or item (axis 1)."""
        return runner.reduce(_count_codes, self.parts, axis, self.shape[axis])


def _filter(part: RatingColumns, mask: np.ndarray, keep: bool) -> RatingColumns:
    return part.take(np.flatnonzero(mask == keep))


def _size(part: RatingColumns) -> int:
    return part.size


def _count_codes(part: RatingColumns, axis: int, n_codes: int) -> np.ndarray:
    return bincount(part.codes(axis), n_codes)


class _ChunkInfo(NamedTuple):
    """What the client must know about a chunk to plan the encoding."""

    size: int  # the number of ratings
    skipped: int  # the number of rows without a user, an item or a rating
    marked_missing: int  # see `Chunk`
    maybe_numbers: tuple[bool, bool]  # see `Chunk`
    time_formats: times.TimeSurvey


class _ChunkAddress(NamedTuple):
    part: int  # of the source
    position: int  # among that part's chunks


def _read(reader: Reader) -> list[Chunk]:
    return reader()


def read_chunks(source: Source, runner: Runner) -> list[Handle]:
    """Read a source. Return a handle to a `list[Chunk]` for each of its parts."""
    if source.parts and isinstance(source.parts[0], Delayed):
        return runner.persist_delayed(source.parts)
    return runner.map(_read, source.parts)


@cache
def _no_times() -> times.TimeSurvey:
    return times.survey(times.to_times(pa.nulls(1, pa.float64()), str))


def _describe_chunks(chunks: list[Chunk]) -> list[_ChunkInfo]:
    return [
        _ChunkInfo(
            size=len(chunk.users.codes),
            skipped=chunk.skipped,
            marked_missing=chunk.marked_missing,
            maybe_numbers=chunk.maybe_numbers,
            time_formats=times.survey(chunk.times) if chunk.times else _no_times(),
        )
        for chunk in chunks
    ]


def _id_column(chunk: Chunk, axis: int) -> Column:
    return chunk.items if axis else chunk.users


def _chunk_ids(chunks: list[Chunk], axis: int) -> pa.Array:
    """Return each chunk's distinct users (axis 0) or items, end to end."""
    return join(*[_id_column(chunk, axis).ids for chunk in chunks])


def _global_codes(chunks: list[Chunk], axis: int, ids: Ids) -> np.ndarray:
    """Return the position in `ids` of each row's user (axis 0) or item, as one uint32 array."""
    columns = [_id_column(chunk, axis) for chunk in chunks]
    positions = ids.locate(_chunk_ids(chunks, axis)).astype(np.uint32)
    lookups = np.split(positions, np.cumsum([len(column.ids) for column in columns])[:-1])
    row_stops = np.cumsum([len(column.codes) for column in columns])
    codes = np.empty(row_stops[-1], np.uint32)
    for column, lookup, out in zip(columns, lookups, np.split(codes, row_stops[:-1]), strict=True):
        take(lookup, column.codes, out)
    return codes


def _concatenate(arrays: list[np.ndarray]) -> np.ndarray:
    """Like `np.concatenate`, but a single array is not copied."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _encode(
    ids: tuple[Ids, Ids],
    time_format: times.TimeFormat | None,
    positions: Sequence[int],
    *source_parts: list[Chunk],
) -> RatingColumns:
    """Make one partition from the chunks `source_parts[n][positions[n]]`, for each n."""
    chunks = [part[position] for part, position in zip(source_parts, positions, strict=True)]
    ratings = [
        np.ones(len(c.users.codes), np.float32) if c.ratings is None else c.ratings for c in chunks
    ]
    encoded = RatingColumns(
        users=_global_codes(chunks, 0, ids[0]),
        items=_global_codes(chunks, 1, ids[1]),
        ratings=_concatenate(ratings),  # an event counts 1
    )
    if time_format is None:
        return encoded
    conformed = [times.conform(c.times, len(c.users.codes), *time_format) for c in chunks]
    return encoded._replace(times=_concatenate(conformed))


def _plan_partitions(infos: list[list[_ChunkInfo]]) -> list[list[_ChunkAddress]]:
    """Return the chunks that make up each partition. Consecutive small chunks share one."""
    min_size = partition_size(sum(info.size for part in infos for info in part)) * 3 // 4
    partitions: list[list[_ChunkAddress]] = []
    size = min_size  # so that the first chunk starts a partition
    for part, part_infos in enumerate(infos):
        for position, info in enumerate(part_infos):
            if info.size:
                if size >= min_size:
                    partitions.append([])
                    size = 0
                partitions[-1].append(_ChunkAddress(part, position))
                size += info.size
    return partitions


def encode_source(
    source: Source, runner: Runner, stored_ids: tuple[Ids, Ids] | None = None
) -> EncodedRatings:
    """Read a source and replace its ids by codes. Row order and repeated pairs are kept.

    `stored_ids` are a model's users and items: see `Ids.from_source`.
    """
    source_parts = read_chunks(source, runner)
    infos: list[list[_ChunkInfo]] = runner.gather(runner.map(_describe_chunks, source_parts))
    skipped = sum(info.skipped for part in infos for info in part)
    nonempty = [info for part in infos for info in part if info.size]
    if not nonempty:
        why = f"all {skipped:,} rows lack a user, an item or a rating" if skipped else "it is empty"
        raise NoRatingsError(f"{source.name} has no ratings: {why}. Check it and its columns.")

    users, items = (
        Ids.from_source(
            runner.reduce(_chunk_ids, source_parts, axis, merge=union),
            maybe_numbers=all(info.maybe_numbers[axis] for info in nonempty),
            stored=stored_ids[axis] if stored_ids else None,
        )
        for axis in range(2)
    )
    if max(len(users), len(items)) > MAX_IDS:
        raise ValueError(f"{source.name} has more than {MAX_IDS:,} users or items, the limit.")
    time_format = times.agree([info.time_formats for info in nonempty], source.name)

    graph = Graph()
    (ids,) = runner.send([(users, items)])
    tasks, sizes = [], []
    for addresses in _plan_partitions(infos):
        positions = [address.position for address in addresses]
        inputs = (source_parts[address.part] for address in addresses)
        tasks.append(graph.add(_encode, ids, time_format, positions, *inputs))
        sizes.append(sum(infos[part][position].size for part, position in addresses))
    del source_parts  # now only the graph holds the chunks, and frees each once it is encoded
    parts = runner.persist(graph, tasks)
    pa.default_memory_pool().release_unused()  # NumPy, which comes next, cannot reuse it
    marked_missing = sum(info.marked_missing for part in infos for info in part)
    return EncodedRatings(
        (users, items),
        parts,
        sizes,
        time_format is not None,
        skipped,
        marked_missing=marked_missing,
    )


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
