import pickle
import threading
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import sparse
from dask.callbacks import Callback
from helpers import assert_same_bits, small_ratings, tiled, triples
from hypothesis import given
from hypothesis import strategies as st

from bsvd_dask import BlockSVD, to_blocks
from bsvd_dask.blocks.grid import build_grid
from bsvd_dask.blocks.tiles import Tiling
from bsvd_dask.data.ratings import as_ratings
from bsvd_dask.datasets import make_ratings
from bsvd_dask.engine.runner import Threads

grids = st.sampled_from([1, 2, 3, 8])


def entries(blocks):
    """Every stored rating, block by block in wave order."""
    array, frames = blocks.array, []
    rows, columns = (np.cumsum([0, *sizes]) for sizes in array.chunks)
    for a, b in (at for wave in blocks.waves for at in wave):
        block = array.blocks[a, b].compute()
        assert isinstance(block, sparse.COO)
        moved = pickle.loads(pickle.dumps(block))
        assert (np.diff(block.coords[0].astype(int) * block.shape[1] + block.coords[1]) > 0).all()
        np.testing.assert_array_equal(moved.data, block.data)
        frame = {
            "user": blocks.user_ids[block.coords[0] + rows[a]],
            "item": blocks.item_ids[block.coords[1] + columns[b]],
            "rating": block.data,
        }
        frames.append(
            pd.DataFrame(frame | ({"timestamp": blocks.times[a, b]} if blocks.times else {}))
        )
    return pd.concat(frames)


@given(small_ratings(), st.sampled_from([1, 2, 3]))
def test_waves_hold_every_rating_once_and_share_no_stripe(ratings, n_blocks):
    ratings["rating"] -= 3  # zeros must survive
    blocks = to_blocks(ratings, n_blocks)
    assert triples(entries(blocks)) == triples(ratings)
    for wave in blocks.waves:
        for stripes in zip(*wave, strict=True):
            assert sorted(stripes) == list(range(len(blocks.waves)))


@given(small_ratings(), grids, st.sampled_from([1, 2, 8]), st.integers(0, 6), st.integers(0, 6))
def test_tiles_keep_each_rows_ratings_in_wave_order(
    ratings, n_blocks, n_swept, levels, parallel_levels
):
    with Threads(1) as runner:
        grid = build_grid(as_ratings(ratings), runner, 1 << (n_blocks - 1).bit_length(), seed=1)
        bits = Tiling.for_cpu(grid.layout, 1, 1).bits
        tiling = Tiling(bits, min(levels, bits), min(parallel_levels, levels, bits))
        blocks = tiled(grid, n_swept, tiling, runner)
    layout = blocks.layout
    tiles = dict(zip(layout.coordinates, blocks.blocks, strict=True))
    visits, (users, items) = [], layout.sides
    for a, b in sorted(tiles, key=lambda at: at[0] ^ at[1]):
        for start, stop in tiles[a, b].sub_blocks.reshape(-1, 2):
            rows, columns = tiles[a, b].records[:2, start:stop]
            visits += zip(
                users.slots[rows + users.boundaries[a]],
                items.slots[columns + items.boundaries[b]],
                strict=True,
            )
    assert len(visits) == len(set(visits)) == len(ratings)
    order = pd.DataFrame(visits, columns=["user", "item"]).assign(wave=lambda v: v.user ^ v.item)
    for side in ("user", "item"):
        assert order.groupby(side).wave.is_monotonic_increasing.all()


def test_times_stay_aligned_with_their_ratings(train):
    timed = train.assign(timestamp=train.user.astype("i8") * 1000 + train.item)
    found = entries(to_blocks(timed, 4))
    assert (found.timestamp == found.user * 1000 + found.item).all()


def test_stripes_are_balanced():
    ratings = make_ratings(8000, 4000, 400_000)
    stored = to_blocks(ratings, 4).array.map_blocks(
        lambda b: np.array([[b.nnz]]), meta=np.empty((0, 0))
    )
    sizes = stored.compute()
    assert sizes.sum() == len(ratings)
    assert sizes.max() < 1.1 * sizes.mean()


def test_fit_takes_blocks(train, fitted):
    blocks = to_blocks(train, 4)
    assert_same_bits(BlockSVD().fit(blocks), fitted)
    assert_same_bits(BlockSVD(n_blocks=2).fit(blocks), fitted)
    assert_same_bits(BlockSVD(random_state=5).fit(blocks), BlockSVD(random_state=5).fit(train))


@pytest.mark.parametrize("method", ["biased", "compound", "svdbatch"])
@pytest.mark.parametrize(("n_jobs", "n_blocks"), [(1, "auto"), (2, "auto"), (64, "auto"), (5, 8)])
def test_an_epoch_on_threads_is_few_tasks_and_starts_no_thread(
    monkeypatch, method, n_jobs, n_blocks
):
    ratings, events, marks = make_ratings(9000, 700, 200_000), [], []
    start = threading.Thread.start
    monkeypatch.setattr(
        threading.Thread, "start", lambda self: events.append("thread") or start(self)
    )
    options = {"n_jobs": n_jobs, "n_blocks": n_blocks, "method": method, "ranking": False}
    with Callback(pretask=lambda *_: events.append("task")):
        BlockSVD(n_epochs=4, learning_rate=1e-4, **options).fit(
            ratings[999:], validation=ratings[:999], callback=lambda _: marks.append(len(events))
        )
    for first, last in pairwise(marks):  # one of these epochs also calibrates
        assert events[first:last] in ([], ["task"], ["task"] * 2)
    assert len(marks) == 4


def test_the_set_up_has_no_more_blocks_than_the_ratings_repay():
    assert [Threads(64).stripes(n) for n in (10**5, 10**7, 10**8)] == [1, 8, 16]
