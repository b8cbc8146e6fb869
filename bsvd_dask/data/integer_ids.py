"""Dictionary encoding of ids that are plain integers, over partitions and on either device.

Ids in a narrow range are marked in a table over that range (direct addressing). Others are
encoded within each partition first, and the partitions' sorted dictionaries are then merged.
"""

from dataclasses import replace
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.data.distribution import union_of_ranges
from bsvd_dask.data.encoded import EncodedRatings
from bsvd_dask.engine.graph import Graph, Handle
from bsvd_dask.engine.runner import Runner
from bsvd_dask.io.ids import Ids
from bsvd_dask.kernels.dispatch import presence, take, unique_inverse

_TABLE_ENTRIES_PER_ROW = 8  # of a partition, beyond which a table costs more than it saves
_SMALL_TABLE = 2**16


class _Local(NamedTuple):
    """One partition's column, encoded by itself."""

    codes: np.ndarray  # uint32: positions in the range, or in `used` if there is no range
    used: np.ndarray  # a mask over the range or, without one, the sorted distinct ids


class _Dictionary(NamedTuple):
    """The ids of a whole side."""

    ids: np.ndarray  # int64, ascending
    codes: np.ndarray | None  # of each position in the range; None without a range


def _ranges(part: RatingColumns, axes: list[int]) -> list[tuple[int, int]]:
    return [(int(part.codes(axis).min()), int(part.codes(axis).max())) for axis in axes]


def _merge_ranges(*found: list[tuple[int, int]]) -> list[tuple[float, float]]:
    return [union_of_ranges(*side) for side in zip(*found, strict=True)]


def _encode_locally(part: RatingColumns, axis: int, span: range | None) -> _Local:
    if span is None:
        distinct, codes = unique_inverse(part.codes(axis))
        return _Local(codes, distinct.astype(np.int64))
    # Unsigned arithmetic wraps round, so the low 32 bits of the difference are right.
    offsets = part.codes(axis).astype(np.uint32)
    offsets -= np.uint32(span.start % 2**32)
    return _Local(offsets, presence(offsets, len(span)))


def _merge_used(*found: np.ndarray) -> np.ndarray:
    if len(found) == 1:
        return found[0]
    if found[0].dtype == bool:
        return reduce(np.logical_or, found)
    ids = np.sort(np.concatenate(found), kind="stable")  # which merges the sorted runs
    return np.concatenate([ids[:1], ids[1:][ids[1:] != ids[:-1]]])


def _dictionary(used: np.ndarray, span: range | None) -> _Dictionary:
    if span is None:
        return _Dictionary(used, None)
    return _Dictionary(np.flatnonzero(used) + span.start, used.cumsum(dtype=np.uint32) - 1)


def _global_codes(local: _Local, dictionary: _Dictionary) -> np.ndarray:
    if dictionary.codes is None:
        return take(np.searchsorted(dictionary.ids, local.used).astype(np.uint32), local.codes)
    is_whole_range = len(dictionary.ids) == len(dictionary.codes)
    return local.codes if is_whole_range else take(dictionary.codes, local.codes)


def _other_columns(part: RatingColumns, axes: list[int]) -> dict[str, np.ndarray | None]:
    """Return the columns that need no encoding. The ratings may be the user's, so copy a view."""
    others = {name: part[n] for n, name in enumerate(part._fields) if n not in axes}
    return others | {"ratings": part.ratings if part.ratings.base is None else part.ratings.copy()}


def _encoded_part(
    others: dict[str, np.ndarray], axes: list[int], *locals_then_dictionaries: Any
) -> RatingColumns:
    n = len(axes)
    codes = map(_global_codes, locals_then_dictionaries[:n], locals_then_dictionaries[n:])
    names = (RatingColumns._fields[axis] for axis in axes)
    return RatingColumns(**others, **dict(zip(names, codes, strict=True)))


def consume_encoding_integers(
    ratings: EncodedRatings, axes: list[int], runner: Runner
) -> EncodedRatings:
    """Replace the plain integers of the sides `axes` by codes. This empties `ratings.parts`."""
    parts, graph = ratings.parts, Graph()
    graph.is_quick = len(ratings) < _SMALL_TABLE and not runner.uses_gpu
    largest_table = min(_TABLE_ENTRIES_PER_ROW * max(ratings.sizes) + _SMALL_TABLE, 2**32)
    ranges = runner.reduce(_ranges, parts, axes, merge=_merge_ranges) if axes else []
    columns: list[list[Handle]] = [[graph.add(_other_columns, part, axes) for part in parts]]
    dictionaries = []
    for axis, (low, high) in zip(axes, ranges, strict=True):
        span = range(low, high + 1) if high - low < largest_table else None
        columns.append([graph.add(_encode_locally, part, axis, span) for part in parts])
        used = graph.merge(_merge_used, [graph.add(getitem, each, 1) for each in columns[-1]])
        dictionaries.append(graph.add(_dictionary, used, span))
    tasks = [
        graph.add(_encoded_part, others, axes, *local, *dictionaries)
        for others, *local in zip(*columns, strict=True)
    ]
    parts.clear()
    results = runner.persist(graph, tasks + [graph.add(getitem, d, 0) for d in dictionaries])
    ids = list(ratings.ids)
    for axis, values in zip(axes, runner.gather(results[len(tasks) :]), strict=True):
        ids[axis] = Ids(pa.array(values), numeric=True)
    return replace(ratings, ids=(ids[0], ids[1]), parts=results[: len(tasks)])
