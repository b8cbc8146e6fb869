"""What a cluster must do when nothing fails."""

import platform
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cloudpickle
import dask
import dask.dataframe
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from helpers import assert_same_bits, local_cluster, scheduler_tasks, triples, wait_until

from bsvd_dask import BlockSVD, cross_validate, read_ratings, to_blocks, tune
from bsvd_dask.datasets import make_ratings
from bsvd_dask.engine import cluster as cluster_module
from bsvd_dask.engine import shuffle
from bsvd_dask.engine.cluster import Cluster
from bsvd_dask.engine.workers import Workers
from bsvd_dask.errors import ClusterError


@pytest.fixture
def sent(monkeypatch):
    """The size of everything that the client sends to the workers."""
    sizes, scatter = [], cluster_module.Cluster._scatter

    def counting(self, value, placement):
        sizes.append(dask.sizeof.sizeof(value))
        return scatter(self, value, placement)

    monkeypatch.setattr(cluster_module.Cluster, "_scatter", counting)
    return sizes


def test_a_folder_never_passes_through_the_client(two_workers, tmp_path, sent, monkeypatch):
    ratings = make_ratings(1000, 500, 200_000)
    dask.dataframe.from_pandas(ratings, npartitions=3).to_parquet(tmp_path)
    expected = BlockSVD(n_epochs=2).fit(read_ratings(ratings).split()[0])
    monkeypatch.setattr("bsvd_dask.io.read.parquet.make_chunk", None)  # in this process only
    with two_workers.as_current():
        lazy = read_ratings(tmp_path).split()[0]
        assert_same_bits(BlockSVD(n_epochs=2, ranking=False).fit(lazy), expected)
        assert sum(sent) < len(ratings)
        sent.clear()
        # Tuning brings a few thousand users' ratings to the client, which here would be all.
        monkeypatch.setattr("bsvd_dask.item_item.holdout._MOST_DRAWN", 60)
        model = BlockSVD(n_epochs=2).fit(lazy)
    assert sum(sent) < len(ratings) + 4 * 500 * 512  # the items' vectors, for each pass
    with pytest.raises(ValueError, match="history="):
        model.recommend()


def test_files_that_the_workers_cannot_see_are_sent(two_workers, train, fitted):
    train.to_parquet("memory://only-here/part.parquet")
    assert_same_bits(BlockSVD(client=two_workers).fit("memory://only-here"), fitted)


def test_repeats_empty_partitions_and_a_shuffle_in_rounds(two_workers, train, monkeypatch):
    monkeypatch.setattr(shuffle, "_MOST_PIECES", 1)
    again = train[:500].assign(rating=1.0)
    parts = [train[:0], train, train[:0], again, train[:0]]
    lazy = dask.dataframe.from_delayed(
        [dask.delayed(part) for part in parts], meta=train[:0], verify_meta=False
    )
    expected = BlockSVD(n_epochs=1).fit(pd.concat([again, train[500:]]))
    assert_same_bits(BlockSVD(n_epochs=1, n_blocks=8, client=two_workers).fit(lazy), expected)


def test_a_bad_row_is_named_from_a_worker(client, tmp_path):
    (tmp_path / "a.csv").write_text("1,1,3\n1,2,4\n2,2,many\n")
    with pytest.raises(ValueError, match=r"a\.csv, line 3"):
        BlockSVD().fit(tmp_path)


def test_predict_evaluate_and_split_on_dask_tables(two_workers, fitted, held_out):
    lazy = dask.dataframe.from_pandas(held_out, npartitions=4)
    scores, errors = fitted.predict(held_out), fitted.evaluate(held_out)
    test = triples(read_ratings(held_out).split(per_user=1)[1])
    with two_workers.as_current():
        predictions = fitted.predict(lazy)
        assert isinstance(predictions, dask.dataframe.Series)
        np.testing.assert_array_equal(predictions.compute(), scores)
        assert fitted.evaluate(lazy) == pytest.approx(errors)
        assert triples(read_ratings(lazy).split(per_user=1)[1]) == test


def test_a_lazy_prediction_holds_the_model_once(fitted, held_out):
    def graph_size(n):
        return len(
            cloudpickle.dumps(
                dict(fitted.predict(dask.dataframe.from_pandas(held_out, n)).optimize().dask)
            )
        )

    assert graph_size(20) - graph_size(2) < fitted.user_factors_.nbytes


def test_only_the_shorter_side_moves(two_workers):
    def moved():
        return sum(
            two_workers.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values()
        )

    for columns in (["user", "item", "rating"], ["item", "user", "rating"]):
        ratings, marks = make_ratings(20_000, 100, 200_000).set_axis(columns, axis=1), []
        BlockSVD(n_epochs=4, device="cpu", client=two_workers).fit(
            ratings, callback=lambda _, m=marks: m.append(moved())
        )
        assert 0 < (marks[-1] - marks[0]) / 3 < 3 * 100 * 320


def test_blocks_stay_on_the_cluster_and_serve_several_fits(two_workers, train, fitted):
    with two_workers.as_current():
        blocks = to_blocks(train, 2)
        assert blocks.array.compute().nnz == len(train)
        assert_same_bits(BlockSVD().fit(blocks), fitted)
        assert_same_bits(BlockSVD().fit(blocks), fitted)
    assert_same_bits(BlockSVD().fit(blocks), fitted)


def test_two_fits_share_a_cluster(two_workers, train):
    def fit(seed, client=None):
        return BlockSVD(n_epochs=5, random_state=seed, client=client).fit(train)

    with ThreadPoolExecutor(3) as pool:
        for seed, model in zip((1, 1, 2), pool.map(fit, (1, 1, 2), [two_workers] * 3), strict=True):
            assert_same_bits(model, fit(seed))


def test_the_scheduler_forgets_past_epochs(two_workers, train):
    counts = []
    model = BlockSVD(4, n_epochs=150, client=two_workers)
    model.fit(train, callback=lambda _: counts.append(scheduler_tasks(two_workers)))
    assert max(counts[100:]) <= 1.1 * max(counts[25:75]) < 1000
    assert_same_bits(model, BlockSVD(4, n_epochs=150).fit(train))


@pytest.mark.parametrize("stop", [KeyboardInterrupt, ZeroDivisionError, None])
def test_a_fit_leaves_nothing_behind(two_workers, train, stop):
    def callback(report):
        if stop and report.epoch == 2:
            raise stop

    try:
        BlockSVD(n_epochs=3, client=two_workers).fit(train, validation=train, callback=callback)
    except (KeyboardInterrupt, ZeroDivisionError) as error:
        kept = error  # noqa: F841  (as a notebook keeps the last traceback)
    wait_until(lambda: scheduler_tasks(two_workers) == 0)
    wait_until(lambda: not any(two_workers.run(lambda dask_worker: len(dask_worker.data)).values()))


def test_another_version_on_a_worker(two_workers, train):
    import bsvd_dask

    def pretend(version):
        import bsvd_dask

        bsvd_dask.__version__ = version

    worker = sorted(two_workers.nthreads())[:1]
    two_workers.run(pretend, "0.0.1", workers=worker)
    try:
        with pytest.raises(ClusterError, match=r"has bsvd-dask 0\.0\.1.*Install the same"):
            BlockSVD(client=two_workers).fit(train)
    finally:
        two_workers.run(pretend, bsvd_dask.__version__, workers=worker)


def test_a_scheduler_with_another_python_is_sent_no_code(two_workers, train, monkeypatch):
    def record(function, real=two_workers.run_on_scheduler):
        sent.append(function)
        return real(function)

    sent = []
    monkeypatch.setattr(two_workers, "run_on_scheduler", record)
    monkeypatch.setattr(platform, "python_version_tuple", lambda: ("3", "99", "0"))
    frame = dask.dataframe.from_pandas(train, npartitions=2)
    for ratings in (train, frame):
        with pytest.raises(ClusterError, match=r"scheduler .* has Python 3\.\d+, .* Python 3\.99"):
            BlockSVD(client=two_workers).fit(ratings)
    assert set(sent) == {platform.python_version}


def test_another_python_on_a_worker(two_workers, train):
    def pretend():
        platform.real, platform.python_version = platform.python_version, lambda: "3.99.0"

    worker = sorted(two_workers.nthreads())[:1]
    two_workers.run(pretend, workers=worker)
    try:
        with pytest.raises(ClusterError, match=rf"worker {worker[0]} has Python 3\.99,"):
            BlockSVD(client=two_workers).fit(train)
    finally:
        two_workers.run(lambda: setattr(platform, "python_version", platform.real), workers=worker)


def test_workers_are_not_taken_from_the_clients_cache(two_workers, monkeypatch):
    """The client refreshes that cache in the background, without the workers."""
    monkeypatch.setattr(two_workers, "scheduler_info", lambda **_: {"workers": {}})
    workers = Workers(two_workers).refresh()
    assert {worker.address: worker.threads for worker in workers} == two_workers.nthreads()


def test_no_workers_and_no_scheduler(train):
    with (
        local_cluster(0) as cluster,
        Client(cluster, set_as_default=False) as client,
        dask.config.set({"bsvd.worker-timeout": "0.3s"}),
        pytest.raises(ClusterError, match="no workers"),
    ):
        BlockSVD(client=client).fit(train)
    with pytest.raises(ClusterError, match="scheduler cannot be reached"):
        BlockSVD(client=client).fit(train)


def test_three_workers_with_threads_and_more_workers_than_blocks(train):
    expected = BlockSVD(n_epochs=3).fit(train)
    with local_cluster(3, threads_per_worker=2) as cluster, Client(cluster):
        for n_blocks in ("auto", 1, 4):
            assert_same_bits(BlockSVD(n_epochs=3, n_blocks=n_blocks).fit(train), expected)


def test_a_small_fit_is_one_block_with_the_same_bits(client, train, fitted, monkeypatch):
    monkeypatch.setattr("bsvd_dask.engine.resources.RATINGS_WORTH_TWO_WORKERS", 2**20)
    assert len(to_blocks(train, client=client).waves) == 1
    assert_same_bits(BlockSVD(client=client).fit(train), fitted)


def test_many_small_fits_stay_on_threads_and_give_the_same_scores(client, train, monkeypatch):
    model = BlockSVD(4, n_epochs=2, client=client)
    on_workers = cross_validate(model, train, cv=2)
    monkeypatch.setattr("bsvd_dask.engine.resources.RATINGS_WORTH_TWO_WORKERS", 2**20)
    monkeypatch.setattr("bsvd_dask.engine.cluster.Cluster.persist", None)
    assert cross_validate(model, train, cv=2).rmse.tolist() == on_workers.rmse.tolist()
    assert tune(model, train, n_trials=2).model.client is client
    with pytest.raises(TypeError):  # outside those calls, a fit goes to the cluster again
        model.fit(train)


@pytest.mark.parametrize(
    ("n_ratings", "n_workers", "threads", "memory", "expected"),
    [(3e8, 2, 1, 1.5e9, 8), (1e7, 2, 1, 1.5e9, 2), (1e10, 16, 16, 64e9, 32)],
)
def test_the_grid_suits_the_workers_memory(n_ratings, n_workers, threads, memory, expected):
    workers = [SimpleNamespace(threads=threads, memory=memory)] * n_workers
    cluster = SimpleNamespace(workers=SimpleNamespace(refresh=lambda: workers))
    assert Cluster.stripes(cluster, int(n_ratings)) == expected
