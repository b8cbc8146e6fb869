"""The GPU as a `devices.Device`. Each function gives the same bits as its namesake in cpu.py."""

import threading
from collections.abc import Sequence

import cupy
import numpy as np

from bsvd_dask.kernels.cpu import device as cpu
from bsvd_dask.kernels.cpu.fixed_point import join_halves
from bsvd_dask.kernels.cpu.sorting import Records, total_length
from bsvd_dask.kernels.cuda.runtime import (
    DeviceArray,
    explaining_out_of_memory,
    has_room,
    kernel,
    on_gpu,
)
from bsvd_dask.kernels.cuda.source import (
    BASELINE_PROGRAM,
    PROBE_PROGRAM,
    Program,
    sgd_program,
    spmm_program,
)
from bsvd_dask.kernels.devices import GPU_SORT_BYTES, Stripe
from bsvd_dask.kernels.memory import (
    LANES,
    ClipBounds,
    RowLayout,
    ScoreSettings,
    ScoreSums,
    SortedRecords,
    SortKeys,
    StepSettings,
    TiledBlock,
    as_float32,
)

# The shares of the GPU's memory that must stay free for something to be kept there.
_FREE_BESIDE_BLOCKS = 2 / 5
_FREE_BESIDE_STRIPES = 1 / 4

_sorting = threading.Lock()  # so that two threads do not count on the same free memory


def check() -> None:
    """Raise unless kernels can be compiled and loaded in this process."""
    kernel(spmm_program(LANES), "spmm")


@explaining_out_of_memory()
def put(stripe: Stripe, *, copy: bool) -> DeviceArray:
    """Return the array in GPU memory. With `copy`, the result never shares memory with it."""
    if not isinstance(stripe, DeviceArray):
        return DeviceArray(on_gpu(stripe))
    return DeviceArray(stripe.array.copy()) if copy else stripe


def spill_if_low(stripe: DeviceArray) -> Stripe:
    """Return the stripe, or a copy in main memory if the GPU's is nearly full."""
    return stripe if has_room(0, _FREE_BESIDE_STRIPES) else np.asarray(stripe)


def cache_block(block: TiledBlock) -> TiledBlock:
    """Return the block in GPU memory, if that leaves room for the stripes.

    Otherwise it is returned in main memory, and each sweep uploads it again.
    """
    to_upload = sum(part.nbytes for part in block if isinstance(part, np.ndarray))
    fits = has_room(to_upload, _FREE_BESIDE_BLOCKS)

    def move(part: Stripe) -> Stripe:
        return put(part, copy=False) if fits else np.asarray(part)

    return TiledBlock._make(None if part is None else move(part) for part in block)


@explaining_out_of_memory()
def sort_records(pieces: Sequence[Records], keys: SortKeys) -> SortedRecords:
    """Upload records and sort them. If there is no room for that, the CPU sorts them."""
    n_ratings = total_length(pieces)
    with _sorting:
        if n_ratings and has_room(n_ratings * GPU_SORT_BYTES, 0):
            return _sort_on_gpu(pieces, n_ratings, keys)
    return cpu.sort_records(pieces, keys)


def _sort_on_gpu(pieces: Sequence[Records], n_ratings: int, keys: SortKeys) -> SortedRecords:
    records, start = cupy.empty((3, n_ratings), np.uint32), 0
    for piece in pieces:
        stop = start + len(piece[0])
        for field in range(3):
            records[field, start:stop].set(piece[field])
        start = stop
    all_keys = cupy.take(on_gpu(keys.users), records[0]) ^ cupy.take(on_gpu(keys.items), records[1])
    order = cupy.argsort(all_keys)
    positions = cupy.searchsorted(cupy.take(all_keys, order), on_gpu(keys.boundaries)).get()
    sorted_records: Stripe = DeviceArray(cupy.take(records, order, axis=1))
    return SortedRecords(sorted_records, positions)


@explaining_out_of_memory()
def find_probe(
    block: TiledBlock, user_groups: np.ndarray, item_groups: np.ndarray, copy: bool
) -> SortedRecords:
    """Return where each sub-block's probe ratings start. In a GPU's tiles, none has to move."""
    n_sub_blocks = block.sub_blocks.shape[0] ** 2
    starts = cupy.empty(n_sub_blocks, np.int64)
    kernel(PROBE_PROGRAM, "find_probe").launch(
        -(-n_sub_blocks // PROBE_PROGRAM.threads),
        on_gpu(block.records),
        np.int64(block.records.shape[1]),
        on_gpu(block.sub_blocks),
        np.int32(n_sub_blocks),
        on_gpu(user_groups),
        on_gpu(item_groups),
        starts,
    )
    return SortedRecords(block.records, starts.get())


@explaining_out_of_memory()
def fetch_sub_blocks(block: TiledBlock) -> TiledBlock:
    """Download only the ratings that lie in the block's sub-blocks, as a single sub-block."""
    starts, stops = np.asarray(block.sub_blocks).reshape(-1, 2).T
    sizes = stops - starts
    positions = np.arange(sizes.sum()) + np.repeat(stops - sizes.cumsum(), sizes)
    records = cupy.take(on_gpu(block.records), on_gpu(positions), axis=1).get()
    return TiledBlock(records, np.array([[[0, len(positions)]]]))


def _sweep(
    program: Program, name: str, block: TiledBlock, shape: tuple[int, ...], *args: object
) -> None:
    """Launch a kernel that sweeps (sweep.cuh). `shape` is the rows of the users and the items."""
    n_stripes = block.sub_blocks.shape[0]
    owned_axis = int(shape[1] <= shape[0])
    kernel(program, name).launch(
        n_stripes,
        on_gpu(block.records),
        np.int64(block.records.shape[1]),
        on_gpu(block.sub_blocks),
        np.int32(n_stripes),
        np.int32(owned_axis),
        cupy.zeros(n_stripes, np.int32),
        *args,
    )


def _accumulate(
    program: Program,
    name: str,
    block: TiledBlock,
    axis: int,
    out: np.ndarray,
    other: np.ndarray,
    *args: object,
) -> None:
    """Sweep with a kernel that adds to `out`, which is of the side `axis` and in main memory."""
    shape = (len(other), len(out)) if axis else (len(out), len(other))
    sums = on_gpu(out)
    _sweep(program, name, block, shape, np.int32(axis), sums, on_gpu(other), *args)
    sums.get(out=out)


def set_steps(stripe: DeviceArray, row_layout: RowLayout, steps: StepSettings) -> None:
    """Write each row's step sizes and weight decays into its scalars."""
    n_rows, n_floats = stripe.shape[0] - 1, stripe.shape[1] - LANES
    arguments = stripe.array, np.int64(n_rows), np.int32(n_floats), *as_float32(steps)
    kernel(sgd_program(row_layout), "set_steps").launch(-(-n_rows // LANES), *arguments)


@explaining_out_of_memory()
def sgd_block(
    block: TiledBlock,
    users: DeviceArray,
    items: DeviceArray,
    row_layout: RowLayout,
    clip_bounds: ClipBounds,
    threads: int = 1,
) -> int:
    """Make one SGD pass over a block. `threads` has no effect here."""
    squared_errors = cupy.zeros(2, np.uint64)
    arguments = users.array, items.array, *as_float32(clip_bounds), squared_errors
    _sweep(sgd_program(row_layout), "sgd", block, (users.shape[0], items.shape[0]), *arguments)
    return join_halves(*squared_errors.get())


@explaining_out_of_memory()
def score_block(
    block: TiledBlock, users: Stripe, items: Stripe, row_layout: RowLayout, settings: ScoreSettings
) -> ScoreSums:
    """Predict a block's ratings and sum the errors."""
    n_fields, n_ratings = block.records.shape
    totals = cupy.zeros(5, np.uint64)
    kernel(sgd_program(row_layout), "score").launch(
        n_ratings,
        on_gpu(block.records),
        np.int64(n_ratings),
        np.int32(n_fields > 3),  # whether it has time terms
        on_gpu(users),
        on_gpu(items),
        *as_float32(settings),
        totals,
    )
    return ScoreSums.from_halves(*totals.get())


@explaining_out_of_memory()
def spmm_block(
    block: TiledBlock, axis: int, out: np.ndarray, dense: np.ndarray, threads: int
) -> None:
    """For each rating of a block, do `out[row] += dense[column]`. `threads` has no effect here."""
    _accumulate(spmm_program(out.shape[1]), "spmm", block, axis, out, dense)


@explaining_out_of_memory()
def add_residual_sums(
    block: TiledBlock, axis: int, mean: float, own: np.ndarray, other: np.ndarray
) -> None:
    """Add a block's ratings to the sums of the baseline."""
    _accumulate(BASELINE_PROGRAM, "residual_sums", block, axis, own, other, np.float64(mean))
