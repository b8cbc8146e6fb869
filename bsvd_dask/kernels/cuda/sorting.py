"""Sorting, counting and looking up integers on a GPU. CuPy's sorts are stable radix sorts."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import cupy
import numpy as np
from numpy.typing import DTypeLike

from bsvd_dask.kernels.cuda import source
from bsvd_dask.kernels.cuda.runtime import kernel
from bsvd_dask.kernels.memory import (
    Records,
    SortKeys,
    TiledBlock,
    indptr_from_counts,
    rows_of_entries,
)


def _argsort(keys: cupy.ndarray) -> cupy.ndarray:
    return cupy.argsort(keys) if len(keys) else cupy.zeros(0, np.int64)


def bincount(keys: cupy.ndarray, size: int, dtype: DTypeLike = np.int64) -> cupy.ndarray:
    """Count each uint32 key that is below `size`."""
    counts = cupy.zeros(size, np.int64)
    keys = cupy.ascontiguousarray(keys)
    kernel(source.SORTING, "bincount").for_each(len(keys), keys, len(keys), counts, size)
    return counts.astype(dtype)


def presence(keys: cupy.ndarray, size: int) -> cupy.ndarray:
    """Return whether each number below `size` is among the keys."""
    marks = cupy.zeros(size, bool)
    marks[keys] = True
    return marks


def take(
    values: cupy.ndarray, indices: cupy.ndarray, out: cupy.ndarray | None = None
) -> cupy.ndarray:
    """Return `values[indices]`, in `out` if given."""
    if out is None:
        return values[indices]
    out[...] = values[indices]
    return out


def count_digits(keys: cupy.ndarray, prefix: int, shift: int, bits: int) -> cupy.ndarray:
    """Return the histogram for one pass of a radix selection."""
    # For a smaller prefix, the difference wraps to a huge number.
    digits = (keys.astype(np.uint64) >> np.uint64(shift)) - np.uint64(prefix << bits)
    return bincount(cupy.minimum(digits, np.uint64(2**bits)).astype(np.uint32), 2**bits)


def partition(
    columns: Sequence[cupy.ndarray], targets: cupy.ndarray, n_targets: int
) -> list[tuple[cupy.ndarray, ...]]:
    """Split a table stably: row n goes to the part `targets[n]`."""
    order = _argsort(targets)
    starts = cupy.searchsorted(targets[order], cupy.arange(n_targets + 1, dtype=np.uint32)).tolist()
    return [tuple(column[order[a:b]] for column in columns) for a, b in pairwise(starts)]


def possibly_repeated(pieces: Sequence[Records]) -> list[Records]:
    """Return all pairs. A GPU sorts them so quickly that no filter would pay."""
    return list(pieces)


def pair_keys(rows: cupy.ndarray, columns: cupy.ndarray) -> cupy.ndarray:
    """Return a uint64 for each pair, which sorts by row and then by column."""
    keys = rows.astype(np.uint64) << np.uint64(32)
    keys |= columns if columns.dtype.kind == "u" else columns.astype(np.uint64)
    return keys


def sort_by_pair(pieces: Sequence[Records], shape: tuple[int, int]) -> tuple[cupy.ndarray, ...]:
    """Join records in stable order of (row, column). Without a payload, it is their position."""
    rows, columns, *payload = (
        (parts[0] if len(parts) == 1 else cupy.concatenate(parts)).view(np.uint32)
        for parts in zip(*pieces, strict=True)
    )
    order = _argsort(pair_keys(rows, columns))
    return rows[order], columns[order], payload[0][order] if payload else order.astype(np.uint32)


def sort_by_keys(records: Records, keys: SortKeys, out: Records) -> cupy.ndarray:
    """Write `records` into `out` in order of their keys. Return the boundaries' positions."""
    all_keys = keys.users[records[0]] ^ keys.items[records[1]]
    order = _argsort(all_keys)
    for field in range(3):
        out[field][...] = records[field][order]
    return cupy.searchsorted(all_keys[order], keys.boundaries)


def lexsort(keys: Sequence[cupy.ndarray]) -> cupy.ndarray:
    """Return the stable order of some rows by several columns, of which the last counts most."""
    order = _argsort(keys[0])
    for column in keys[1:]:
        order = order[_argsort(column[order])]
    return order


def best_first(counts: cupy.ndarray, scores: cupy.ndarray) -> cupy.ndarray:
    """Return the stable order by falling score within each run of `counts[n]` scores."""
    return lexsort([-scores, rows_of_entries(indptr_from_counts(counts))])


def unique_inverse(values: cupy.ndarray) -> tuple[cupy.ndarray, cupy.ndarray]:
    """Return the sorted distinct integers, and each value's uint32 position among them."""
    distinct = cupy.unique(values)
    return distinct, cupy.searchsorted(distinct, values).astype(np.uint32)


class RowOrder(NamedTuple):
    """A block's ratings, grouped by the rows of one side. Each row's stay in order of wave."""

    indptr: cupy.ndarray  # int64, as in a CSR matrix
    positions: cupy.ndarray  # of the ratings in the block's records


def order_by_row(block: TiledBlock, axis: int, n_rows: int) -> RowOrder:
    """Group a block's ratings by their row on the side `axis`."""
    rows = block.records[axis]
    return RowOrder(indptr_from_counts(bincount(rows, n_rows)), _argsort(rows))
