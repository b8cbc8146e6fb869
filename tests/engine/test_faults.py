"""Workers and clients that go away in the middle of a fit."""

import os
import random
import signal
import subprocess
import sys
import threading

import dask.dataframe
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from helpers import (
    assert_same_bits,
    assert_same_lists,
    for_method,
    local_cluster,
    scheduler_tasks,
    wait_until,
)
from sklearn.base import clone

from bsvd_dask import BlockSVD, to_blocks
from bsvd_dask.data import batches
from bsvd_dask.data.columns import RatingColumns
from bsvd_dask.datasets import make_ratings
from bsvd_dask.engine import runner
from bsvd_dask.engine.cluster import Cluster
from bsvd_dask.factors.methods.compound import Compound
from bsvd_dask.serving import listing
from bsvd_dask.training import snapshot

KILLS = int(os.environ.get("BSVD_KILLS", "3"))
SETTINGS = {"n_factors": 8, "n_epochs": 8, "n_blocks": 4}


@pytest.fixture(scope="module")
def data():
    ratings = make_ratings(4000, 1000, 560_000)
    return ratings[10_000:], ratings[:10_000]


@pytest.fixture(scope="module")
def expected(data):
    return BlockSVD(**SETTINGS).fit(data[0], validation=data[1])


@pytest.fixture(scope="module")
def scheduler():
    """A client, and the worker processes that have been started for it."""
    with local_cluster(0) as cluster, Client(cluster, set_as_default=False) as client:
        yield client, (workers := [])
        for worker in workers:
            worker.kill()
            worker.wait()


@pytest.fixture
def cluster(scheduler):
    """The client, with two workers again. Nothing restarts one that is killed."""
    client, workers = scheduler
    command = [sys.executable, "-m", "dask", "worker", client.scheduler.address, "--no-nanny"]
    command += ["--nthreads=1", "--host=127.0.0.1", "--dashboard-address=127.0.0.1:0"]
    workers += [subprocess.Popen(command) for _ in range(2 - len(pids(client)))]
    client.wait_for_workers(2, timeout=60)
    return client


def pids(client):
    return sorted(client.run(os.getpid, on_error="ignore").values())


def fit(data, client, callback=None, source=None):
    model = BlockSVD(**SETTINGS, client=client)
    return model.fit(data[0] if source is None else source, validation=data[1], callback=callback)


@pytest.mark.parametrize("seed", range(KILLS))
@pytest.mark.parametrize("lazy", [False, True], ids=["client-side", "lazy"])
def test_a_killed_worker_changes_no_bit(cluster, data, expected, tmp_path, monkeypatch, lazy, seed):
    """The kill follows a drawn call to the cluster, in set-up, training or gathering."""
    rng, epochs, calls = random.Random(seed), [], []
    victim, phase = rng.choice(pids(cluster)), seed % 3
    countdown = rng.randint(1, (20 + 14 * lazy, 30, 6)[phase])
    killer = threading.Timer(rng.uniform(0, 0.02) * (phase < 2), os.kill, (victim, signal.SIGKILL))

    def watching(method):
        def call(*args, **kwargs):
            if (len(epochs) > 0) + (len(epochs) == SETTINGS["n_epochs"]) == phase:
                calls.append(method)
                if len(calls) == countdown:
                    killer.start()
            return method(*args, **kwargs)

        return call

    for name in ("persist", "gather", "send"):
        monkeypatch.setattr(Cluster, name, watching(getattr(Cluster, name)))
    monkeypatch.setattr(snapshot.SnapshotSchedule, "is_due", lambda _: len(epochs) % 3 == 0)
    if lazy:
        dask.dataframe.from_pandas(data[0], npartitions=4).to_parquet(tmp_path)
    model = fit(
        data, cluster, lambda report: epochs.append(report.epoch), tmp_path if lazy else None
    )
    killer.join()
    wait_until(lambda: victim not in pids(cluster))
    assert_same_bits(model, expected)
    assert epochs == list(range(1, SETTINGS["n_epochs"] + 1))
    wait_until(lambda: scheduler_tasks(cluster) == 0)


@pytest.mark.parametrize("method", ["compound", "temporal"])
def test_a_kill_during_the_priors_regression_changes_no_bit(cluster, data, monkeypatch, method):
    data = [for_method(method, part) for part in (data[0][:100_000], data[1])]
    model = BlockSVD(8, method=method, n_epochs=4, n_blocks=2)
    expected, victim, refits = clone(model).fit(data[0], validation=data[1]), pids(cluster)[0], []

    def refit(*args, refit=Compound.after_sweep):
        refits.append(1)
        if len(refits) == 3:
            threading.Timer(0.02, os.kill, (victim, signal.SIGKILL)).start()
        return refit(*args)

    monkeypatch.setattr(Compound, "after_sweep", refit)
    monkeypatch.setattr(snapshot.SnapshotSchedule, "is_due", lambda _: len(refits) == 2)
    model.set_params(client=cluster).fit(data[0], validation=data[1])
    assert victim not in pids(cluster)
    assert_same_bits(model, expected)
    np.testing.assert_array_equal(model.predict(data[1]), expected.predict(data[1]))
    assert_same_lists(model.recommend(range(50)), expected.recommend(range(50)))


def test_a_kill_while_lists_are_written_loses_and_repeats_no_row(
    cluster, data, expected, tmp_path, monkeypatch
):
    victim, tables, write = pids(cluster)[0], [], listing.Listing.to_arrow

    def killing(self):
        tables.append(1)
        if len(tables) == 1:
            os.kill(victim, signal.SIGKILL)
        return write(self)

    monkeypatch.setattr(listing.Listing, "to_arrow", killing)
    monkeypatch.setattr(batches, "_ENTRIES", 2**15)
    monkeypatch.setattr(runner, "_SCORES_WORTH_A_CLUSTER", 1)
    with cluster.as_current():
        expected.recommend(out=tmp_path / "lists.parquet")
    assert len(tables) > 8
    assert pd.read_parquet(tmp_path / "lists.parquet").equals(expected.recommend())


def test_only_lost_pieces_are_sent_again_and_the_replay_is_bounded(
    cluster, data, expected, monkeypatch
):
    victim, pieces, scatter, epochs = pids(cluster)[0], [], Cluster._scatter, []

    def counting(self, value, placement):
        if isinstance(value, RatingColumns):
            pieces.append(id(value))
        return scatter(self, value, placement)

    def kill(report):
        if report.epoch == 7:
            os.kill(victim, signal.SIGKILL)

    monkeypatch.setattr(Cluster, "_scatter", counting)
    monkeypatch.setattr(
        snapshot.SnapshotSchedule, "is_due", lambda _: epochs.append(1) or len(epochs) == 6
    )
    assert_same_bits(fit(data, cluster, kill), expected)
    assert len(set(pieces)) < len(pieces) < 2 * len(set(pieces))
    assert len(epochs) <= 8


def test_blocks_that_were_lost_are_made_again(cluster, data, expected):
    victim = pids(cluster)[0]
    with cluster.as_current():
        blocks = to_blocks(data[0], 4)
    os.kill(victim, signal.SIGKILL)
    assert_same_bits(fit(data, cluster, source=blocks), expected)


def test_a_paused_worker(cluster, data, expected):
    victim = pids(cluster)[0]

    def pause(report):
        if report.epoch == 3:
            os.kill(victim, signal.SIGSTOP)
            threading.Timer(2.5, os.kill, (victim, signal.SIGCONT)).start()

    assert_same_bits(fit(data, cluster, pause), expected)


def test_workers_that_retire_and_join(data, expected):
    def change(report):
        if report.epoch == 2:
            client.retire_workers(sorted(client.nthreads())[:1])
        if report.epoch == 5:
            workers.scale(3)
            client.wait_for_workers(2)

    with local_cluster(2) as workers, Client(workers) as client:
        assert_same_bits(fit(data, client, change), expected)


KILLED_CLIENT = """
import os, sys
from distributed import Client

from bsvd_dask import BlockSVD
from bsvd_dask import datasets
ratings = datasets.make_ratings(4000, 1000, 560_000)
model = BlockSVD(8, n_epochs=8, client=Client(sys.argv[1]), checkpoint_dir=sys.argv[2])
die = lambda report: report.epoch == 7 and os.kill(os.getpid(), 9)
model.fit(ratings[10_000:], validation=ratings[:10_000], callback=die)
"""


def test_a_killed_client_resumes(cluster, data, expected, tmp_path):
    command = [sys.executable, "-c", KILLED_CLIENT, cluster.scheduler.address, tmp_path]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    wait_until(lambda: scheduler_tasks(cluster) == 0)
    epochs, model = [], BlockSVD(**SETTINGS, client=cluster, checkpoint_dir=tmp_path)
    model.fit(data[0], validation=data[1], callback=lambda report: epochs.append(report.epoch))
    assert_same_bits(model, expected)
    assert epochs[0] > 1
    assert [path.name for path in tmp_path.iterdir()] == ["finished.bsvd"]


def test_ctrl_c_in_the_middle_of_an_epoch_leaves_nothing(cluster, data):
    def interrupt_soon(report):
        if report.epoch == 1:
            threading.Timer(0.03, os.kill, (os.getpid(), signal.SIGINT)).start()

    with pytest.raises(KeyboardInterrupt) as kept:  # noqa: F841  (it holds the traceback)
        BlockSVD(n_epochs=10**6, n_blocks=4, client=cluster).fit(data[0], callback=interrupt_soon)
    wait_until(lambda: scheduler_tasks(cluster) == 0)
