"""The SGD kernel on a GPU, against the CPU's, and whether the emulator would notice a fault."""

import faulthandler
import multiprocessing
import re
import sys

import numpy as np
import pytest
from gpus import KERNELS, SMALL, assert_cpu_bits, needs_compiler, remove_from_source

from bsvd_dask.errors import GpuError
from bsvd_dask.factors.methods.hyperparameters import MAX_FACTORS
from bsvd_dask.factors.methods.registry import SOLVERS
from bsvd_dask.kernels import devices, dispatch, memory
from bsvd_dask.kernels.cuda import source as cuda_source
from bsvd_dask.kernels.memory import ClipBounds, RowLayout, TiledBlock

LAYOUTS = {name: SOLVERS[name].configure({}).row_layout for name in ("biased", "compound", "csvd")}
LAYOUTS |= {name: SOLVERS[name].configure({}).row_layout for name in ("svduser", "svdbatch")}


def random_block(rng, shape, n_stripes, n_ratings):
    """A block whose stripes are the rows modulo `n_stripes`. Some sub-blocks are empty."""
    users, items = ((rng.random(n_ratings) ** 2 * size).astype(int) for size in shape)
    numbers = (users ^ items) % n_stripes * n_stripes + users % n_stripes
    order = np.argsort(numbers, kind="stable")[: None if n_stripes == 1 else -n_ratings // 8]
    ratings = rng.normal(size=n_ratings).astype("f4").view("u4")
    starts = np.searchsorted(numbers[order], np.arange(n_stripes**2 + 1))
    sub_blocks = np.stack([starts[:-1], starts[1:]], axis=-1).reshape(n_stripes, n_stripes, 2)
    return TiledBlock(np.array([users, items, ratings], "u4").take(order, axis=1), sub_blocks)


def assert_same_pass(layout, shape=(90, 30), n_stripes=4, n_ratings=900):
    rng = np.random.default_rng(layout.width)
    block, stripes = random_block(rng, shape, n_stripes, n_ratings), []
    for axis, size in enumerate(shape):
        stripes.append(stripe := memory.new_stripe(size, layout.floats(axis)))
        stripe[:-1] = rng.normal(0, 0.1, (size, stripe.shape[1]))
        memory.scalars(stripe)[:, memory.BIAS_STEP : memory.COUNT] = rng.uniform(0, 0.02, (size, 4))
    arguments = block, *stripes, layout, ClipBounds(2, -0.2, 0.3)

    def one_pass(block, users, items, *settings):
        return users, items, dispatch.sgd_block(block, users, items, *settings)

    *on_gpu, total = devices.use_gpu("cuda").run(one_pass, arguments, reserve=2**62)
    assert total == dispatch.sgd_block(*arguments), "other bits"
    for found, expected in zip(on_gpu, stripes, strict=True):
        np.testing.assert_array_equal(found.view("u4"), expected.view("u4"), "other bits")


@pytest.mark.usefixtures("any_gpu")
@pytest.mark.parametrize("method", LAYOUTS)
@pytest.mark.parametrize("width", [0, 48, 144, 320, MAX_FACTORS])  # every size of batch
def test_every_layout_gives_the_cpus_bits(method, width):
    layout = LAYOUTS[method]._replace(width=width)
    assert_same_pass(layout)
    assert_same_pass(layout, shape=(3, 200), n_stripes=1, n_ratings=77)


@needs_compiler
@pytest.mark.parametrize(("groups", "order"), [(1, 0), (3, 7), (5, 2)])
def test_fewer_thread_blocks_than_stripes(emulator, groups, order):
    emulator.groups, emulator.order = groups, order
    assert_same_pass(RowLayout(16), n_stripes=8)


def synchronisations(file):
    """Each line of a kernel that is a barrier, a wait or a release."""
    calls = "__syncwarp|wait_for\\w*|commit_copies|store_release"
    lines = cuda_source.source(file).splitlines()
    return [line.strip() for line in lines if re.match(rf"\s+(if .* )?({calls})\(", line)]


def test_every_synchronisation_is_tried():
    assert [len(synchronisations(file)) for file in ("sgd.cu", "baseline.cu")] == [8, 2]


def survives_many_orders(emulator, file):
    """Run a kernel in a child process, because a fault can make it write to any address."""

    def try_many_orders():
        faulthandler.disable()
        for emulator.order in range(20):
            assert_same_pass(RowLayout(16)) if file == "sgd.cu" else assert_cpu_bits(SMALL)

    child = multiprocessing.get_context("fork").Process(target=try_many_orders)
    child.start()
    child.join()
    return child.exitcode == 0


@needs_compiler
@pytest.mark.parametrize("file", ["sgd.cu", "baseline.cu"])
def test_the_emulator_notices_any_missing_synchronisation(emulator, monkeypatch, file):
    assert survives_many_orders(emulator, file)
    for line in synchronisations(file):
        with monkeypatch.context() as patch:
            remove_from_source(patch, file, line)
            assert not survives_many_orders(emulator, file), line


@needs_compiler
def test_a_wait_that_never_ends_becomes_an_error(emulator, monkeypatch):
    remove_from_source(monkeypatch, "sgd.cu", "if (self.t == 0) store_release(counter, wave + 1);")
    monkeypatch.setattr(sys.modules[f"{KERNELS}.sgd"], "_MAX_SPINS", 20)
    monkeypatch.setattr(sys.modules[f"{KERNELS}.sgd"], "_SPINS_PER_RATING", 0)
    with pytest.raises(GpuError, match=r"trap.*waited too long"):
        assert_same_pass(RowLayout(16))
