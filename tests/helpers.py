import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from distributed import LocalCluster
from hypothesis import strategies as st

from bsvd_dask.blocks.sweep import Sweeper
from bsvd_dask.blocks.tiles import consume_grid_into_tiles
from bsvd_dask.datasets import make_ratings
from bsvd_dask.kernels import memory

ROOT = Path(__file__).parents[1]
FORMATS = ROOT / "tests" / "formats"  # files that released versions wrote


def assert_same_bits(one, other):
    for name in ("user_factors_", "item_factors_", "user_bias_", "item_bias_"):
        np.testing.assert_array_equal(
            getattr(one, name).view("u4"), getattr(other, name).view("u4"), name
        )
    assert one.global_mean_ == other.global_mean_
    errors = ["epoch", "train_rmse", "validation_rmse"]
    pd.testing.assert_frame_equal(one.history_[errors], other.history_[errors], check_exact=True)


def assert_same_lists(one, other):
    """The list model agrees to rounding, which may swap items whose scores are as close."""
    assert one.user.tolist() == other.user.tolist()
    assert (one.item.to_numpy() == other.item.to_numpy()).mean() > 0.99
    np.testing.assert_allclose(one.score, other.score, rtol=1e-3, atol=1e-3)


def random_split(frame):
    """Four fifths of the rows and the other fifth, as the benchmarks split them."""
    order = np.random.default_rng(0).permutation(len(frame))
    return frame.iloc[order[len(order) // 5 :]], frame.iloc[order[: len(order) // 5]]


def clicks(n_users=400, n_items=200, per_user=12, groups=5, seed=0):
    """Distinct pairs, nine in ten of which have `user % groups == item % groups`."""
    rng = np.random.default_rng(seed)
    users = np.repeat(np.arange(n_users), per_user)
    group = np.where(rng.random(len(users)) < 0.9, users, rng.integers(groups, size=len(users)))
    place = (rng.random(len(users)) ** 1.5 * (n_items // groups)).astype(int)
    pairs = pd.DataFrame({"user": users, "item": place * groups + group % groups})
    return pairs.drop_duplicates().sample(frac=1, random_state=seed, ignore_index=True)


def with_outlier(events, kinds):
    """Append one user who has odd "times", a huge "count", all "items", or several of those."""
    items = events.item.drop_duplicates()
    items = items if "items" in kinds else items.sample(min(300, len(items) // 4), random_state=0)
    extra = pd.DataFrame({"user": events.user.min() - 1, "item": items})
    extra["rating"] = 1e9 if "count" in kinds else 1
    if "timestamp" in events:
        latest = events.timestamp.max()
        in_2099 = pd.Timestamp("2099-06-01") if isinstance(latest, pd.Timestamp) else 4_080_000_000
        extra["timestamp"] = in_2099 if "times" in kinds else latest
    return pd.concat([events, extra], ignore_index=True)


def with_tastes(ratings, n_items=300):
    """Four groups of users favour other items. In `make_ratings`, only popularity counts."""
    return ratings.assign(item=(ratings.item + 37 * (ratings.user % 4)) % n_items)


def with_times(ratings):
    """Each user rates on a few days, in a mood that lasts for the day. Some items go stale."""
    rng = np.random.default_rng(0)
    users, items = ratings.user.to_numpy(), ratings.item.to_numpy()
    visits = users * 3 + (users * 7919 + items) ** 2 % 1009 % 3
    days, moods = rng.integers(0, 600, 10**5)[visits], rng.normal(0, 0.6, 10**5)[visits]
    return ratings.assign(
        rating=(ratings.rating + moods - days / 600 * (items % 2)).astype("f4"),
        timestamp=10**9 + days * 86400 + items * 37 % 900,
    )


def for_method(method, ratings):
    return with_times(ratings) if method == "temporal" else ratings


def triples(ratings):
    """The rows of `Ratings` or of a frame, sorted, with ids as text."""
    frame = ratings if isinstance(ratings, pd.DataFrame) else ratings.to_pandas()
    return sorted(
        zip(
            map(str, frame["user"]),
            map(str, frame["item"]),
            map(float, frame["rating"]),
            strict=True,
        )
    )


def run_python(code, *args, **options):
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.05)


@st.composite
def small_ratings(draw):
    users, items = draw(st.integers(1, 70)), draw(st.integers(1, 70))
    count = draw(st.integers(1, min(users * items, 600)))
    return make_ratings(users, items, count, random_state=draw(st.integers(0, 99)))


def local_cluster(n_workers, **options):
    options = {
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    } | options
    return LocalCluster(n_workers=n_workers, **options)


def scheduler_tasks(client):
    return client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))


def first_factors(solver, side, axis, units):
    """A side's factors before the first epoch and its slots, both in the order of ids."""
    rows = memory.new_stripe(len(side.slots), solver.row_layout.floats(axis))[:-1]
    solver.initialise_factors(rows, side.slots, axis, units, 0)
    order = np.argsort(side.codes)
    return rows[order, : solver.settings.n_factors].astype(float), side.slots[order]


def tiled(grid, n_stripes, tiling, runner):
    """The grid's blocks in these tiles, merged into at most `n_stripes` stripes."""
    layout = grid.layout.with_stripes(min(n_stripes, grid.layout.n_stripes))
    rows = tuple(side.stripes for side in layout.sides)
    blocks = consume_grid_into_tiles(grid, layout, rows, runner, tiling)
    return Sweeper(runner, layout, rows, blocks, layout.n_ratings)
