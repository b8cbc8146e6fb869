import os
from collections import Counter

import numpy as np
import pytest
from helpers import run_python
from hypothesis import given
from hypothesis import strategies as st

from bsvd_dask.engine.order_statistics import float32_of, order_statistics, sortable
from bsvd_dask.engine.runner import Threads
from bsvd_dask.kernels import memory
from bsvd_dask.kernels.cpu.bloom import possibly_repeated
from bsvd_dask.kernels.cpu.fixed_point import (
    FIXED_POINT_ONE,
    add_fixed,
    add_fixed_squares,
)
from bsvd_dask.kernels.cpu.sgd import sgd_block
from bsvd_dask.kernels.cpu.sorting import partition, sort_by_keys, sort_by_pair
from bsvd_dask.kernels.fixed_point import join_halves
from bsvd_dask.kernels.memory import ClipBounds, RowLayout, SortKeys, TiledBlock

seeds = st.integers(0, 2**32)


@given(seeds, st.sampled_from([0, 1, 16, 20, 64]))
def test_sgd_kernel_agrees_with_a_plain_serial_loop(seed, k):
    rng = np.random.default_rng(seed)
    stripes = [memory.new_stripe(n, memory.padded_width(k)) for n in (9, 5)]
    for stripe in stripes:
        stripe[:-1, :k] = rng.normal(0, 0.2, (len(stripe) - 1, k))
        memory.scalars(stripe)[:, : memory.COUNT] = rng.uniform(
            0, 0.05, (len(stripe) - 1, memory.COUNT)
        )
    users, items = rng.integers(0, 9, 200), rng.integers(0, 5, 200)
    values = rng.normal(0, 2, 200).astype("f4")
    factors = [stripe[:-1, :k].astype(float) for stripe in stripes]
    scalars = [memory.scalars(stripe).astype(float) for stripe in stripes]
    squares = 0
    for u, i, value in zip(users, items, values, strict=True):
        p, q, own = factors[0][u].copy(), factors[1][i].copy(), (scalars[0][u], scalars[1][i])
        error = value - own[0][memory.BIAS] - own[1][memory.BIAS] - p @ q
        squares, error = squares + error**2, np.clip(error, -3, 3)
        factors[0][u] += own[0][memory.STEP] * error * q - own[0][memory.DECAY] * p
        factors[1][i] += own[1][memory.STEP] * error * p - own[1][memory.DECAY] * q
        for row in own:
            row[memory.BIAS] += (
                row[memory.BIAS_STEP] * error - row[memory.BIAS_DECAY] * row[memory.BIAS]
            )

    block = TiledBlock(np.array([users, items, values.view("u4")], "u4"), np.array([[[0, 200]]]))
    assert sgd_block(
        block, *stripes, RowLayout(memory.padded_width(k)), ClipBounds(3)
    ) / FIXED_POINT_ONE == pytest.approx(squares, rel=1e-4)
    for stripe, expected, expected_scalars in zip(stripes, factors, scalars, strict=True):
        np.testing.assert_allclose(stripe[:-1, :k], expected, atol=2e-4)
        np.testing.assert_allclose(memory.scalars(stripe), expected_scalars, atol=2e-4)
        assert not stripe[:, k : -memory.LANES].any()
        assert not stripe[-1].any()


@given(seeds, st.sampled_from([0, 1, 500, 70_000]), st.integers(0, 31), st.integers(0, 31))
def test_sorting_by_pair_is_stable(seed, n, row_bits, column_bits):
    rng, shape = np.random.default_rng(seed), (2**row_bits, 2**column_bits)
    records = np.array([*(rng.integers(0, size, n) for size in shape), np.arange(n)], "u4")
    expected = records[:, np.lexsort(records[1::-1])]
    np.testing.assert_array_equal(sort_by_pair(np.array_split(records, 3, axis=1), shape), expected)
    np.testing.assert_array_equal(sort_by_pair([records[:2, :9], records[:2, 9:]], shape), expected)


@given(seeds, st.integers(0, 62))
def test_sorting_by_keys_is_stable(seed, bits):
    rng = np.random.default_rng(seed)
    tables = rng.integers(0, 2**bits, (2, 300), dtype="u8")
    records = rng.integers(0, 300, (3, 40_000), dtype="u4")
    expected = records[:, np.argsort(tables[0][records[0]] ^ tables[1][records[1]], kind="stable")]
    out, boundaries = np.empty_like(records), np.sort(rng.integers(0, 2**bits, 9, dtype="u8"))
    positions = sort_by_keys(records, SortKeys(*tables, bits, boundaries), out)
    np.testing.assert_array_equal(out, expected)
    keys = tables[0][out[0]] ^ tables[1][out[1]]
    np.testing.assert_array_equal(positions, keys.searchsorted(boundaries))


@given(seeds)
def test_partition_is_stable(seed):
    rng = np.random.default_rng(seed)
    targets, columns = rng.integers(0, 7, 99, dtype="u4"), (rng.random(99), rng.random(99, "f4"))
    for target, piece in enumerate(partition(columns, targets, 8)):
        for part, column in zip(piece, columns, strict=True):
            np.testing.assert_array_equal(part, column[targets == target])


@given(st.lists(st.floats(allow_nan=False, width=32), min_size=1, max_size=30))
def test_order_statistics_match_a_full_sort(values):
    values, ranks = np.array(values, "f4"), [0, len(values) // 2, len(values) - 1]
    with Threads(2) as runner:
        found = order_statistics(runner, np.array_split(values, 3), ranks, 32, sortable)
    assert [float32_of(key) for key in found] == np.sort(values)[ranks].tolist()


FIT = """
import hashlib
from numba.core import event
from bsvd_dask import BlockSVD
from bsvd_dask import datasets
ratings = datasets.make_ratings(200, 100, 3000)
with event.install_recorder("numba:compile") as compiled:
    model = BlockSVD(n_epochs=3, device="cpu").fit(ratings, validation=ratings)
    model.predict(ratings)
print(len(compiled.buffer), hashlib.sha256(model.user_factors_).hexdigest())
"""


def test_a_second_process_compiles_nothing_and_another_cpu_gives_the_same_bits(tmp_path):
    # "generic" has neither wide vectors nor fused multiply-add.
    generic = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CPU_NAME": "generic"}
    first, second = (run_python(FIT, env=generic).split() for _ in range(2))
    assert int(first[0]) > 0
    assert int(second[0]) == 0
    assert first[1] == second[1] == run_python(FIT).split()[1]


@given(seeds, st.sampled_from([0, 1, 40, 30_000]))
def test_the_bloom_filters_keep_every_repeated_pair_and_few_others(seed, n):
    pairs = np.random.default_rng(seed).integers(0, max(n // 10, 3), (2, n), dtype="u4")
    found = Counter(
        pair
        for piece in possibly_repeated([tuple(part) for part in np.array_split(pairs, 3, axis=1)])
        for pair in zip(*piece, strict=True)
    )
    repeated = {pair: c for pair, c in Counter(zip(*pairs, strict=True)).items() if c > 1}
    assert repeated.items() <= found.items()
    assert len(found) <= len(repeated) + 5 + n / 10


@given(st.lists(st.floats(width=32), max_size=70))
def test_the_vectorized_sum_of_squares_equals_the_scalar_one(values):
    values, halves = np.array(values, "f4"), (0, 0)
    with np.errstate(all="ignore"):
        for value in values:
            halves = add_fixed(*halves, value * value)
    assert join_halves(*add_fixed_squares(0, 0, values)) == join_halves(*halves)
