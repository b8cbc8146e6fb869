"""A fit on a cluster ends, whatever keeps the cluster from working."""

import os
import re
import signal
import time

import dask
import dask.dataframe
import pytest
from distributed import Client
from helpers import assert_same_bits, local_cluster, scheduler_tasks, wait_until

from bsvd_dask import BlockSVD
from bsvd_dask.engine import watchdog
from bsvd_dask.engine.resources import Resources
from bsvd_dask.errors import ClusterError


@pytest.fixture(scope="module")
def cluster(train):
    with local_cluster(2, memory_limit="2GB") as workers, Client(workers) as client:
        # Loading the kernels can keep a worker silent for longer than these tests' timeouts.
        BlockSVD(n_blocks=2, n_epochs=1).fit(train)
        yield client


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(watchdog, "_SILENT_AFTER", 2)
    with dask.config.set({"bsvd.stall-timeout": "2.5s"}):
        yield


def set_pause_fraction(fraction, dask_worker):
    dask_worker.memory_manager.memory_pause_fraction = fraction


def slowly(frame, seconds):
    time.sleep(seconds)
    return frame


@pytest.mark.parametrize("n_paused", [1, 2])
def test_a_worker_that_is_paused_for_memory(cluster, train, n_paused):
    victims = sorted(cluster.nthreads())[:n_paused]

    def pause(report):
        cluster.run(set_pause_fraction, 1e-6, workers=victims)
        time.sleep(0.3)

    try:
        model = BlockSVD(n_blocks=2, n_epochs=3, client=cluster).fit(train, callback=pause)
    except ClusterError as error:
        assert re.search(r"paused .* memory limit of 2,000 MB", str(error))  # noqa: PT017
    else:  # the scheduler may move all the work to a worker that still runs
        assert n_paused == 1
        assert_same_bits(model, BlockSVD(n_epochs=3).fit(train))
    finally:
        cluster.run(set_pause_fraction, 0.8)
    wait_until(lambda: scheduler_tasks(cluster) == 0)


def test_workers_that_are_killed_at_their_memory_limit(train):
    dask.config.set({"bsvd.stall-timeout": "30s"})  # `impatient` restores it
    with local_cluster(1, memory_limit="150MB") as workers, Client(workers) as client:  # noqa: SIM117
        with pytest.raises(ClusterError, match="memory limit of 150 MB"):
            BlockSVD(client=client).fit(train)


def test_a_frozen_worker(cluster, train):
    victim = min(cluster.run(os.getpid).values())
    try:
        with pytest.raises(ClusterError, match="does not answer"):
            BlockSVD(n_blocks=2, client=cluster).fit(
                train, callback=lambda _: os.kill(victim, signal.SIGSTOP)
            )
    finally:
        os.kill(victim, signal.SIGCONT)


def test_a_frozen_scheduler(cluster, train):
    def freeze(_):
        cluster.cluster.loop.add_callback(time.sleep, 2.5)
        dask.config.set({"bsvd.stall-timeout": "0.5s"})  # `impatient` restores it

    with pytest.raises(ClusterError, match="scheduler cannot be reached: it has not answered"):
        BlockSVD(client=cluster).fit(train, callback=freeze)


def test_tasks_that_no_worker_may_run(cluster, train):
    with dask.annotate(resources={"TPU": 1}):
        part = dask.delayed(slowly)(train, 0)
    with dask.config.set({"optimization.fuse.active": False}), Resources(cluster).open() as runner:  # noqa: SIM117
        with pytest.raises(ClusterError, match="no worker may run"):
            runner.persist_delayed([part])


def test_a_slow_task_is_awaited_up_to_its_own_limit(cluster, train):
    def fit(seconds):
        parts = [dask.delayed(slowly)(train, seconds)]
        return BlockSVD(n_epochs=1, client=cluster).fit(
            dask.dataframe.from_delayed(parts, train[:0])
        )

    assert_same_bits(fit(5), BlockSVD(n_epochs=1).fit(train))
    with dask.config.set({"bsvd.task-timeout": "0.5s"}), pytest.raises(ClusterError) as failure:
        fit(4)
    assert "bsvd.task-timeout" in str(failure.value)


def test_a_worker_that_fails_a_check_has_not_passed_it(cluster):
    first = min(cluster.run(os.getpid).values())

    def check():
        if os.getpid() == first:
            raise PermissionError
        return True

    with Resources(cluster).open() as runner:
        assert runner.true_everywhere(lambda: True)
        assert not runner.true_everywhere(check)
