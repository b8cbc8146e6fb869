"""Models, lists and checkpoints on an S3 server on this machine."""

import errno
import json
import os
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest
from helpers import assert_same_bits
from s3fs import S3File

from bsvd_dask import BlockSVD, load, read_ratings, write_report
from bsvd_dask.data import batches
from bsvd_dask.engine import runner
from bsvd_dask.errors import ConflictError
from bsvd_dask.io.location import locate
from bsvd_dask.io.write import atomic
from bsvd_dask.recommender import files

CLOSED_PORT = "http://127.0.0.1:1"


@pytest.fixture
def bucket(s3, monkeypatch):
    """The bucket, reachable only by its options: the environment names a closed local port."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", CLOSED_PORT)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    return s3


@pytest.fixture(params=["threads", "workers"])
def where(request, monkeypatch):
    monkeypatch.setattr(batches, "_ENTRIES", 2**14)
    if request.param == "workers":
        monkeypatch.setattr(runner, "_SCORES_WORTH_A_CLUSTER", 1)
        request.getfixturevalue("client")


def keys(bucket):
    return [path.partition("/")[2] for path in bucket.system.find(bucket.url)]


def test_save_load_and_export(bucket, fitted):
    reach = {"storage_options": bucket.options}
    fitted.save(f"{bucket.url}/models/m", **reach)
    assert_same_bits(load(f"{bucket.url}/models/m", **reach), fitted)
    fitted.export(f"{bucket.url}/items.parquet", side="item", **reach)
    assert len(pd.read_parquet(f"{bucket.url}/items.parquet", **reach)) == len(fitted.item_ids_)
    write_report(fitted, f"{bucket.url}/r.html", **reach)
    assert keys(bucket) == ["items.parquet", "models/m", "r.html"]
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load(f"{bucket.url}/other", **reach)


@pytest.mark.parametrize("name", ["lists.parquet", "lists", ""])
def test_lists(bucket, fitted, where, name):
    out = f"{bucket.url}/{name}"
    for n in (3, 2):
        fitted.recommend(n=n, out=out, storage_options=bucket.options)
    assert len(keys(bucket)) == 1
    with bucket.system.open(f"{bucket.url}/{keys(bucket)[0]}") as stream:
        assert pd.read_parquet(stream).equals(fitted.recommend(n=2))


def test_predictions(bucket, fitted, train):
    out = f"{bucket.url}/p.csv"
    fitted.predict(train[:99], out=out, storage_options=bucket.options)
    written = pd.read_csv(out, storage_options=bucket.options)
    assert written.prediction.tolist() == pytest.approx(fitted.predict(train[:99]).tolist())


def test_a_checkpoint_resumes(bucket, train, where):
    def interrupt(report):
        if report.epoch == 3:
            raise KeyboardInterrupt

    reach, epochs = {"storage_options": bucket.options}, []
    model = BlockSVD(4, n_epochs=4, ranking=False, checkpoint_dir=f"{bucket.url}/c")
    with pytest.raises(KeyboardInterrupt):
        model.fit(train, callback=interrupt, **reach)
    assert keys(bucket) == ["c/checkpoint.bsvd"]
    model.fit(train, callback=lambda report: epochs.append(report.epoch), **reach)
    assert epochs[0] > 1
    assert keys(bucket) == ["c/finished.bsvd"]
    model.save(f"{bucket.url}/m", **reach)
    assert keys(bucket) == ["m"]
    assert b"testing" not in bucket.system.cat(f"{bucket.url}/m")
    assert_same_bits(model, BlockSVD(4, n_epochs=4, ranking=False).fit(train))


def test_a_mistyped_bucket_is_not_created(bucket, fitted, train):
    wrong, reach = f"{bucket.url}x", {"storage_options": bucket.options}
    for write in (
        lambda: BlockSVD(checkpoint_dir=f"{wrong}/c").fit(train, **reach),
        lambda: BlockSVD(checkpoint_dir=wrong).fit(train, **reach),
        lambda: fitted.save(f"{wrong}/m", **reach),
        lambda: fitted.recommend(out=f"{wrong}/lists", **reach),
    ):
        with pytest.raises(ValueError, match="Check that its bucket"):
            write()
        assert not bucket.system.exists(wrong)


def test_a_server_that_is_down_is_not_a_damaged_model(bucket):
    with pytest.raises(OSError, match="may be fine"):
        load(f"{bucket.url}/m", storage_options=bucket.options | {"endpoint_url": CLOSED_PORT})


def test_a_failed_upload_leaves_the_old_object(bucket):
    bucket.system.pipe_file(f"{bucket.url}/m", b"old")
    target = locate(f"{bucket.url}/m", bucket.options | {"default_block_size": 5 * 2**20})
    for size in (3, 6 * 2**20):  # one request, and a multipart upload
        with pytest.raises(KeyError), atomic.replacing(target) as stream:  # noqa: PT012
            stream.write(bytes(size))
            raise KeyError
        del stream
        assert bucket.system.cat(f"{bucket.url}/m") == b"old"
    assert not bucket.system.list_multipart_uploads(bucket.url.removeprefix("s3://"))


def test_a_writer_that_comes_between_the_check_and_the_upload(bucket, fitted, monkeypatch):
    url, reach = f"{bucket.url}/m", {"storage_options": bucket.options}
    fitted.save(url, **reach)
    ours, theirs = (load(url, **reach).update([(user, 1, 4.0)]) for user in (9001, 9002))

    def check_then_race(*args, check=files._check_unchanged):
        check(*args)
        theirs.save(url, overwrite=True, **reach)

    monkeypatch.setattr(files, "_check_unchanged", check_then_race)
    with pytest.raises(ConflictError):
        ours.save(url, **reach)
    assert load(url, **reach).user_ids_[-1] == 9002


def test_a_server_without_conditional_uploads(bucket, fitted, monkeypatch):
    def commit(file, real=S3File.commit):
        if "IfMatch" in file.s3_additional_kwargs:
            raise OSError(errno.ENOSYS, "Not implemented")
        real(file)

    monkeypatch.setattr(S3File, "commit", commit)
    url, reach = f"{bucket.url}/m", {"storage_options": bucket.options}
    fitted.save(url, **reach)
    with BlockSVD.editing(url, **reach) as model:
        model.update([(9001, 1, 4.0)])
    assert load(url, **reach).user_ids_[-1] == 9001


def test_loading_over_http(bucket, fitted):
    fitted.save(f"{bucket.url}/m", storage_options=bucket.options)
    assert_same_bits(load(bucket.system.sign(f"{bucket.url}/m")), fitted)
    with pytest.raises(FileNotFoundError) as missing:
        load(bucket.system.sign(f"{bucket.url}/other"))
    assert "Signature" not in str(missing.value)
    with pytest.raises(OSError, match="may be fine"):
        load(f"{CLOSED_PORT}/m")


def test_the_command_takes_fsspecs_environment(bucket, train, fitted, tmp_path):
    train.to_csv(tmp_path / "r.csv", index=False)
    command = [sys.executable, "-m", "bsvd_dask", "train", tmp_path / "r.csv"]
    command += ["--out", f"{bucket.url}/m", "--checkpoint-dir", f"{bucket.url}/c"]
    subprocess.run(command, env=os.environ | {"FSSPEC_S3": json.dumps(bucket.options)}, check=True)
    assert keys(bucket) == ["m"]
    assert_same_bits(load(f"{bucket.url}/m", storage_options=bucket.options), fitted)


def test_an_upload_whose_reply_is_lost_has_succeeded(bucket, fitted, monkeypatch):
    def sent_twice(file, real=S3File.commit):
        buffer = file.buffer
        real(file)
        file.buffer = buffer
        try:
            real(file)
        except OSError as refusal:
            refusals.append(refusal)
            raise

    url, reach, refusals = f"{bucket.url}/m", {"storage_options": bucket.options}, []
    fitted.save(url, **reach)
    model = load(url, **reach)
    monkeypatch.setattr(S3File, "commit", sent_twice)
    for user in (9001, 9002):
        model.update([(user, 1, 4.0)]).save(url, **reach)
    assert load(url, **reach).user_ids_[-2:].tolist() == [9001, 9002]
    large = locate(url, bucket.options | {"default_block_size": 5 * 2**20})
    with atomic.replacing(replace(large, precondition=lambda: None)) as stream:
        stream.write(bytes(6 * 2**20))  # in parts
    assert bucket.system.size(url) == 6 * 2**20
    assert len(refusals) >= 2


@pytest.mark.parametrize("protocol", ["s3", "memory"])
@pytest.mark.parametrize("name", ["run[1]", "run*", "run?"])
def test_a_name_is_never_a_pattern(s3, train, protocol, name):
    top = locate(s3.url.replace("s3", protocol, 1))
    top.fs.pipe_file(f"{top.path}/run1/finished.bsvd", b"another fit's")
    folder = f"{top}/{name}"
    model = BlockSVD(2, n_epochs=1, checkpoint_dir=folder).fit(train)
    model.save(f"{folder}/{name}")
    model.recommend(n=1, out=f"{folder}/lists")
    assert_same_bits(load(f"{folder}/{name}"), model)
    top.fs.invalidate_cache()
    assert {path.removeprefix(f"{top.path}/") for path in top.fs.find(top.path)} == {
        "run1/finished.bsvd",
        f"{name}/{name}",
        f"{name}/lists/bsvd-part-00000.parquet",
    }


@pytest.mark.parametrize("cache", ["filecache", "simplecache", "blockcache"])
def test_a_cached_url_is_remote_and_never_stale(s3, train, fitted, cache):
    url = f"{cache}::{s3.url}/m"
    fitted.save(url)
    stale = load(url)
    load(url).update([(9001, 1, 4.0)]).save(url)
    assert load(url).user_ids_[-1] == 9001
    with pytest.raises(ConflictError):
        stale.save(url)
    assert keys(s3) == ["m"]
    s3.system.pipe_file(f"{s3.url}/r.csv", train.to_csv(index=False).encode())
    assert len(read_ratings(f"{cache}::{s3.url}/r.csv").to_pandas()) == len(train)
