import os
import shlex
import signal
import uuid
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
from distributed import Client
from helpers import local_cluster, random_split
from hypothesis import HealthCheck, settings

from bsvd_dask import BlockSVD, read_ratings
from bsvd_dask.cli import main
from bsvd_dask.datasets import make_ratings
from bsvd_dask.kernels.devices import gpu_problem

# No S3 client, in this process or a worker, may look for a cloud machine's credentials.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

pytest_plugins = ["gpus"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_sessionstart():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore Ctrl-C
    if "BSVD_REQUIRE_GPU" in os.environ and (problem := gpu_problem()):
        pytest.exit(f"These tests are meant for a GPU, but {problem}.", 1)


@pytest.fixture(scope="session", autouse=True)
def _small_fits_use_several_workers():
    """A cluster would give the tests' few ratings to one worker, or leave them to threads."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bsvd_dask.engine.resources.RATINGS_WORTH_TWO_WORKERS", 0)
        yield


@pytest.fixture(scope="session")
def ratings():
    return make_ratings(600, 300, 24_000)


@pytest.fixture(scope="session")
def train(ratings):
    return ratings[4000:]


@pytest.fixture(scope="session")
def held_out(ratings):
    return ratings[:4000]


@pytest.fixture(scope="session")
def fitted(train):
    return BlockSVD().fit(train)


@pytest.fixture
def no_refit_for_size(monkeypatch):
    """Makes `update` solve rows however many ratings have changed."""
    monkeypatch.setattr("bsvd_dask.factors.refit.max_changes", lambda n_ratings: np.inf)


@pytest.fixture(scope="session")
def real_data():
    if "BSVD_DATA" not in os.environ:
        pytest.skip("BSVD_DATA does not name a folder of real rating sets")
    return Path(os.environ["BSVD_DATA"])


@pytest.fixture(scope="session")
def real_split(real_data):
    """The training and test frames of a real set, as the benchmarks split it."""

    @cache
    def split(name):
        return random_split(read_ratings(next(real_data.glob(f"{name}.*.gz"))).to_pandas())

    return split


@pytest.fixture
def read(tmp_path):
    """Writes text or bytes to a file, and reads its ratings."""

    def read(content, name="r.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_ratings(tmp_path / name, **options)

    return read


@pytest.fixture
def bsvd(capsys, tmp_path, monkeypatch, train, fitted):
    """Runs a command in a folder that holds r.csv and its model m.bsvd."""
    monkeypatch.chdir(tmp_path)
    train.to_csv("r.csv", index=False)
    fitted.save("m.bsvd")

    def run(line, status=0):
        assert main(shlex.split(line)) == status
        return capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def two_workers():
    """A client of two worker processes. It is not the active one."""
    with local_cluster(2) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def client(two_workers):
    """The same client, as the active one."""
    with two_workers.as_current():
        yield two_workers


@pytest.fixture(scope="session")
def s3_endpoint():
    """The address of an S3 server on this machine."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def s3(s3_endpoint, monkeypatch):
    """A new bucket: its `url`, the storage `options` that reach it, and a file `system`.

    The environment points this process and its new children at the same server.
    """
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "testing")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
    options = {"endpoint_url": s3_endpoint, "key": "testing", "secret": "testing"}
    system, bucket = fsspec.filesystem("s3", use_listings_cache=False, **options), uuid.uuid4().hex
    system.mkdir(bucket)
    yield SimpleNamespace(url=f"s3://{bucket}", options=options, system=system)
    system.rm(bucket, recursive=True)
