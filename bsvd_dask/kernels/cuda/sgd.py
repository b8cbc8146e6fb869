"""One pass of stochastic gradient descent over a block, on a GPU. sgd.cu is the kernel."""

import cupy
import numpy as np

from bsvd_dask.kernels.cuda import source
from bsvd_dask.kernels.cuda.runtime import kernel
from bsvd_dask.kernels.fixed_point import join_halves
from bsvd_dask.kernels.memory import ClipBounds, RowLayout, TiledBlock, as_float32

# A warp gives up on a stripe after this many looks, which take some seconds. It looks longer in a
# large block, because the warp that it waits for may have nearly all of the ratings.
_MAX_SPINS, _SPINS_PER_RATING = 2**24, 16


def sgd_block(
    block: TiledBlock,
    users: cupy.ndarray,
    items: cupy.ndarray,
    row_layout: RowLayout,
    clip_bounds: ClipBounds,
) -> int:
    """Make one SGD pass over a block, and return the sum of squared errors in fixed point."""
    n_stripes, n_ratings = len(block.sub_blocks), block.records.shape[1]
    owned_axis, waves_done = int(len(items) <= len(users)), cupy.zeros(n_stripes, np.int32)
    max_spins, totals = _MAX_SPINS + _SPINS_PER_RATING * n_ratings, cupy.zeros(2, np.uint64)
    kernel(source.for_layout("sgd.cu", row_layout), "sgd", source.WARP, cooperative=True).launch(
        n_stripes,
        *(block.records, n_ratings, block.sub_blocks, n_stripes),
        *(owned_axis, waves_done, max_spins),
        *(users, items, *as_float32(clip_bounds), totals),
    )
    return join_halves(*totals.tolist())
