"""Reading a source, and dictionary-encoding its user and item ids.

A reader returns chunks. Where a side's ids are text, each chunk has a dictionary of its own, and
those are merged on the CPU. Plain integers are encoded after the chunks have become partitions,
on the fit's device (integer_ids.py).
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from dask.delayed import Delayed

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.encoded import MAX_IDS, EncodedRatings, consume_moving_to
from bsvd_dask.data.input_report import check_single_items, check_types, list_causes, list_types
from bsvd_dask.data.integer_ids import consume_encoding_integers
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.resources import is_small
from bsvd_dask.engine.runner import Runner, partition_size
from bsvd_dask.errors import NoRatingsError
from bsvd_dask.io import times
from bsvd_dask.io.chunk import Chunk, Reader, Source
from bsvd_dask.io.ids import Ids, join, union
from bsvd_dask.kernels.cpu.sorting import take


class _ChunkInfo(NamedTuple):
    """What the client must know about a chunk to plan the encoding."""

    size: int  # the number of ratings
    skipped: Mapping[str, int]  # see `Chunk`
    type_counts: Mapping[str, int]  # likewise
    maybe_numbers: tuple[bool, bool]  # see `Chunk`
    plain: tuple[bool, bool]  # whether the users and the items are plain integers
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
            size=chunk.size,
            skipped=chunk.skipped,
            type_counts=chunk.type_counts,
            maybe_numbers=chunk.maybe_numbers,
            plain=(isinstance(chunk.users, np.ndarray), isinstance(chunk.items, np.ndarray)),
            time_formats=times.survey(chunk.times) if chunk.times else _no_times(),
        )
        for chunk in chunks
    ]


def _chunk_ids(chunks: list[Chunk], axis: int) -> pa.Array:
    """Return each chunk's distinct users (axis 0) or items, end to end."""
    return join(*[chunk.column(axis).ids for chunk in chunks])


def _global_codes(chunks: list[Chunk], axis: int, ids: Ids) -> np.ndarray:
    """Return the position in `ids` of each row's user (axis 0) or item, as one uint32 array."""
    columns = [chunk.column(axis) for chunk in chunks]
    positions = ids.locate(join(*[column.ids for column in columns])).astype(np.uint32)
    lookups = np.split(positions, np.cumsum([len(column.ids) for column in columns])[:-1])
    row_stops = np.cumsum([len(column.codes) for column in columns])
    codes = np.empty(row_stops[-1], np.uint32)
    for column, lookup, out in zip(columns, lookups, np.split(codes, row_stops[:-1]), strict=True):
        take(lookup, column.codes, out)
    return codes


def _concatenate(arrays: list[np.ndarray]) -> np.ndarray:
    """Like `np.concatenate`, but a single array is not copied."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _partition(
    ids: Sequence[Ids | None],
    time_format: times.TimeFormat | None,
    positions: Sequence[int],
    *source_parts: list[Chunk],
) -> RatingColumns:
    """Make one partition from the chunks `source_parts[n][positions[n]]`, for each n.

    A side whose `ids` are None keeps its plain integers.
    """
    chunks = [part[position] for part, position in zip(source_parts, positions, strict=True)]
    ratings = [np.ones(c.size, np.float32) if c.ratings is None else c.ratings for c in chunks]
    users, items = (
        _concatenate([np.asarray(chunk.items if axis else chunk.users) for chunk in chunks])
        if side is None
        else _global_codes(chunks, axis, side)
        for axis, side in enumerate(ids)
    )
    encoded = RatingColumns(users, items, _concatenate(ratings))  # an event counts 1
    if types := [chunk.types for chunk in chunks if chunk.types is not None]:
        encoded = encoded._replace(types=_concatenate(types))
    if time_format is None:
        return encoded
    conformed = [times.conform(c.times, c.size, *time_format) for c in chunks]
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


def _add_counts(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """Return the sum for each key, largest first, without zeros."""
    total = Counter[str]()
    for each in counts:
        total.update(each)
    return dict(sorted((+total).items(), key=lambda pair: (-pair[1], pair[0])))


def _release_arrow_memory() -> None:
    """Give the system what Arrow has freed. NumPy, which comes next, cannot reuse it."""
    pa.default_memory_pool().release_unused()


def encode_source(
    source: Source, runner: Runner, stored_ids: tuple[Ids, Ids] | None = None
) -> EncodedRatings:
    """Read a source and replace its ids by codes. Row order and repeated pairs are kept.

    `stored_ids` are a model's users and items: see `Ids.from_source`.
    """
    host = runner.host
    source_parts = read_chunks(source, host)
    infos: list[list[_ChunkInfo]] = host.gather(host.map(_describe_chunks, source_parts))
    skipped = _add_counts(info.skipped for part in infos for info in part)
    type_counts = _add_counts(info.type_counts for part in infos for info in part)
    check_types(source, type_counts)
    nonempty = [info for part in infos for info in part if info.size]
    if not nonempty:
        why = f"every row was skipped: {list_causes(skipped)}" if skipped else "it is empty"
        if "event_weights" in skipped:
            why += f". Its types of event are {list_types(type_counts)}"
        raise NoRatingsError(f"{source.name} has no ratings: {why}. Check it and its columns.")

    merged = [
        None
        if all(info.plain[axis] for info in nonempty)
        else Ids.from_source(
            host.reduce(_chunk_ids, source_parts, axis, merge=union),
            maybe_numbers=all(info.maybe_numbers[axis] for info in nonempty),
            stored=stored_ids[axis] if stored_ids else None,
        )
        for axis in range(2)
    ]
    if merged[1] is not None:
        check_single_items(source, merged[1])
    time_format = times.agree([info.time_formats for info in nonempty], source.name)

    if host.remote and not is_small(sum(info.size for info in nonempty)):
        host.everywhere(_release_arrow_memory)  # A worker could not spill it.
    graph = Graph()
    sent_ids = host.send([merged])[0] if any(merged) else merged
    tasks, sizes = [], []
    for addresses in _plan_partitions(infos):
        positions = [address.position for address in addresses]
        inputs = (source_parts[address.part] for address in addresses)
        tasks.append(graph.add(_partition, sent_ids, time_format, positions, *inputs))
        sizes.append(sum(infos[part][position].size for part, position in addresses))
    del source_parts  # now only the graph holds the chunks, and frees each once it is used
    no_ids = Ids(pa.array([], pa.int64()), numeric=True)
    ratings = EncodedRatings(
        (merged[0] or no_ids, merged[1] or no_ids),
        host.persist(graph, tasks),
        sizes,
        timed=time_format is not None,
        skipped=sum(skipped.values()),
        skip_causes=skipped,
        type_counts=type_counts,
        dated=time_format is not None and time_format.dtype.kind == "M",
    )
    ratings = consume_moving_to(ratings, runner)
    axes = [axis for axis in range(2) if merged[axis] is None]
    ratings = consume_encoding_integers(ratings, axes, runner)
    _release_arrow_memory()
    if max(ratings.shape) > MAX_IDS:
        raise ValueError(f"{source.name} has more than {MAX_IDS:,} users or items, the limit.")
    return ratings
