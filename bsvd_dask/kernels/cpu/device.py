"""The CPU as a `devices.Device`: kernels of other modules, and one that measures errors.

cuda.py has the same functions for a GPU, and gives the same bits.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from bsvd_dask.kernels.cpu.baseline import add_residual_sums
from bsvd_dask.kernels.cpu.fixed_point import add_fixed
from bsvd_dask.kernels.cpu.jit import kernel, read_only
from bsvd_dask.kernels.cpu.probe import move_probe_last
from bsvd_dask.kernels.cpu.sgd import clip, set_steps, sgd_block
from bsvd_dask.kernels.cpu.simd_sgd import prediction_terms, prefetch_rows
from bsvd_dask.kernels.cpu.sorting import Records, find_keys, sort_by_keys
from bsvd_dask.kernels.cpu.spmm import spmm_block
from bsvd_dask.kernels.devices import Stripe
from bsvd_dask.kernels.memory import (
    PREFETCH_DISTANCE,
    RowLayout,
    ScoreSettings,
    ScoreSums,
    SortedRecords,
    SortKeys,
    TiledBlock,
    as_float32,
    columns_of,
    copy_stripe,
)

__all__ = [
    "add_residual_sums",
    "cache_block",
    "fetch_sub_blocks",
    "find_probe",
    "put",
    "score_block",
    "set_steps",
    "sgd_block",
    "sort_records",
    "spill_if_low",
    "spmm_block",
]


def put(stripe: Stripe, *, copy: bool) -> np.ndarray:
    """Return the stripe as a NumPy array. With `copy`, the result never shares memory with it."""
    if isinstance(stripe, np.ndarray) and not copy:
        return stripe
    return copy_stripe(np.asarray(stripe))


def spill_if_low(stripe: np.ndarray) -> np.ndarray:
    """Return the stripe, which is in main memory already."""
    return stripe


def cache_block(block: TiledBlock) -> TiledBlock:
    """Return the block, which is in main memory already."""
    return block


def sort_records(pieces: Sequence[Records], keys: SortKeys) -> SortedRecords:
    """Join records (sorting.py) and sort them."""
    records = sort_by_keys(pieces, keys.users, keys.items, keys.bits)
    return SortedRecords(records, find_keys(records, keys.users, keys.items, keys.boundaries))


def find_probe(
    block: TiledBlock, user_groups: np.ndarray, item_groups: np.ndarray, copy: bool
) -> SortedRecords:
    """Move each sub-block's probe ratings last, in place unless `copy`. Return their starts."""
    records = block.records.copy() if copy else block.records
    arguments = map(read_only, (block.sub_blocks.reshape(-1, 2), user_groups, item_groups))
    return SortedRecords(records, move_probe_last(records, *arguments))


def fetch_sub_blocks(block: TiledBlock) -> TiledBlock:
    """Return the block, which is in main memory already."""
    return block


@cache
def _score_kernel(layout_code: int) -> Callable[..., tuple[int, ...]]:
    """Return the loop of `score_block` for one `RowLayout.code`."""

    def score(
        user_rows: np.ndarray,
        item_rows: np.ndarray,
        ratings: np.ndarray,
        time_terms: np.ndarray,
        users: np.ndarray,
        items: np.ndarray,
        settings: np.ndarray,
    ) -> tuple[int, int, int, int, int]:
        min_product, max_product, shift, min_prediction, max_prediction = settings
        error_high = error_low = above_high = above_low = unclipped = 0
        last = len(ratings) - 1
        for n in range(len(ratings)):
            at, ahead = np.uint64(n), np.uint64(min(n + PREFETCH_DISTANCE, last))
            prefetch_rows(layout_code, users, user_rows[ahead], items, item_rows[ahead])
            u, i = user_rows[at], item_rows[at]
            biases, product = prediction_terms(layout_code, users, u, items, i)
            raw = (biases + shift) + clip(product, min_product, max_product)
            if len(time_terms):
                raw += time_terms[at]
            prediction = clip(raw, min_prediction, max_prediction)
            error = ratings[at] - prediction
            error_high, error_low = add_fixed(error_high, error_low, error * error)
            above_high, above_low = add_fixed(above_high, above_low, prediction - min_prediction)
            unclipped += prediction == raw
        return error_high, error_low, above_high, above_low, unclipped

    return kernel(score, layout_code)


def score_block(
    block: TiledBlock, users: Stripe, items: Stripe, row_layout: RowLayout, settings: ScoreSettings
) -> ScoreSums:
    """Predict a block's ratings as `settings` describes, and sum the errors. Nothing changes."""
    time_terms = block.records[3:].view(np.float32).ravel()  # empty if the block has none
    sums = _score_kernel(row_layout.code)(
        *columns_of(block),
        read_only(time_terms),
        read_only(np.asarray(users)),
        read_only(np.asarray(items)),
        as_float32(settings),
    )
    return ScoreSums.from_halves(*sums)
