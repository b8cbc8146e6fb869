"""Reading from a real S3 server and real web servers on this machine, on threads and on workers."""

import gzip
import io
import re
import shlex
import tempfile
import threading
import zipfile
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, with_tastes

from bsvd_dask import read_ratings
from bsvd_dask.cli import main
from bsvd_dask.errors import InputError, MissingFileError

SIGNATURE = "?X-Amz-Credential=key%2F2024%2Fs3&X-Amz-Signature=%7Ea%2Bb%3D"


@pytest.fixture(scope="module")
def frame():
    users, items = np.divmod(np.arange(60_000), 50)
    ids = pd.Series(items).map("item-{:040}".format)
    return pd.DataFrame({"user": users, "item": ids, "rating": (users % 5 + 1).astype("f4")})


@pytest.fixture(scope="module")
def files(frame):
    """The same ratings in each format. The text is 3 to 5 MB."""
    text, archive = frame.to_csv(index=False).encode(), io.BytesIO()
    with zipfile.ZipFile(archive, "w") as members:
        members.writestr("ratings.csv", text)
    return {
        "r.csv": text,
        "r.jsonl": frame.to_json(orient="records", lines=True).encode(),
        "r.csv.gz": gzip.compress(text, 1),
        "r.zip": archive.getvalue(),
        "r.parquet": frame.to_parquet(
            row_group_size=30_000, use_dictionary=False, compression=None
        ),
    }


@pytest.fixture(params=["threads", "workers"])
def place(request):
    return {"client": request.getfixturevalue("two_workers")} if request.param == "workers" else {}


def assert_reads(url, frame, place, **options):
    ratings = read_ratings(url, **place, **options)
    assert ratings.lazy == bool(place)
    pd.testing.assert_frame_equal(ratings.to_pandas(), frame, check_dtype=False)


def test_every_format_on_s3(s3, files, frame, place, monkeypatch):
    # With parts this small, text is read in several ranges.
    monkeypatch.setattr("bsvd_dask.io.read.text.PART_BYTES", 2**20 + 2**19)
    for name in ["r.csv", "r.parquet"] if place else ["r.csv", "r.jsonl", "r.zip", "r.csv.gz"]:
        s3.system.pipe(f"{s3.url}/{name}", files[name])
        assert_reads(f"{s3.url}/{name}", frame, place, storage_options=s3.options)
    assert_reads(s3.system.url(f"{s3.url}/{name}"), frame, place)  # presigned


def test_a_folder_on_s3_is_listed_afresh(s3, frame, place):
    for day, urls in enumerate([["days"], ["days"] if place else ["days/", "days/*.csv"]], 1):
        part = frame[(day - 1) * 10 : day * 10]
        s3.system.pipe(f"{s3.url}/days/{day}.csv", part.to_csv(index=False).encode())
        for url in urls:
            assert_reads(f"{s3.url}/{url}", frame[: day * 10], place, storage_options=s3.options)


def test_what_is_not_on_s3_is_an_error(s3):
    for missing in (f"{s3.url}/nights", f"{s3.url}/days/*.tsv", f"{s3.url}-typo/r.csv"):
        with pytest.raises(MissingFileError, match="does not exist"):
            read_ratings(missing, storage_options=s3.options)


@pytest.fixture(scope="module")
def web(files):
    """A server that ignores ranges and refuses HEAD. The first folder of a path picks its habit."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, _, query = self.path.partition("?")
            _, habit, name = path.split("/")
            if name not in files or (habit == "signed" and f"?{query}" != SIGNATURE):
                self.send_error(403 if name in files else 404)
                return
            self.send_response(200)
            if habit != "unsized":
                self.send_header("Content-Length", str(len(files[name])))
            self.end_headers()
            with suppress(ConnectionError):  # a reader that wants only the top hangs up
                self.wfile.write(files[name][: -999 if habit == "cut" else None])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_every_format_over_http(web, files, frame, place):
    for name in ["r.jsonl", "r.parquet"] if place else files:
        assert_reads(f"{web}/signed/{name}{SIGNATURE}", frame, place)
    assert_reads(f"{web}/unsized/r.csv", frame, place)


def test_failures_over_http_are_explained_without_the_signature(web):
    with pytest.raises(MissingFileError, match="403") as error:
        read_ratings(f"{web}/signed/r.csv?X-Amz-Signature=expired")
    assert "expired" not in str(error.value)
    assert "Amz" not in str(read_ratings(f"{web}/signed/r.csv{SIGNATURE}").describe())
    with pytest.raises(InputError, match="cut short"):
        read_ratings(f"{web}/cut/r.csv")


@pytest.mark.parametrize("kind", ["--events", "--rating-column verdict"])
def test_the_tutorials_nightly_job_on_s3(kind, s3, ratings, tmp_path, monkeypatch, capsys):
    tutorial = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
    train, *nightly = re.findall(r"^bsvd (.*\$STORE.*)$", tutorial, re.MULTILINE)
    store, ratings = f"{s3.url}/shop", with_tastes(ratings)

    def export(day, rows):
        text = rows.set_axis(["taster", "wine", "verdict"], axis=1).to_csv(index=False)
        s3.system.pipe(f"{store}/events/{day}.csv", text.encode())

    def run(line, day=""):
        status = main(shlex.split(line.replace("$STORE", store).replace("$DAY", day)))
        assert status == 0, capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))  # so no scratch file either
    export("2024-05-01", so_far := ratings[200:])
    run(f"{train} --user-column taster --item-column wine {kind}")
    for n, day in enumerate(["2024-05-02", "2024-05-03"]):
        newcomer = ratings[ratings.user == ratings.user[0]].assign(user=9000 + n)
        export(day, today := pd.concat([ratings[100 * n : 100 * n + 100], newcomer]))
        so_far = pd.concat([so_far, today])
        for line in nightly:
            run(line, day)
        lists = pd.read_parquet(io.BytesIO(s3.system.cat(f"{store}/recommendations.parquet")))
        unseen = so_far.item.nunique() - so_far.groupby("user").size()
        assert lists.groupby("user").size().to_dict() == unseen[unseen > 0].clip(0, 20).to_dict()
        assert lists.merge(so_far, on=["user", "item"]).empty
        reasons = lists[["user", "because"]].dropna().set_axis(["user", "item"], axis=1)
        assert len(reasons.merge(so_far)) == len(reasons) > len(lists) / 2
    assert len(nightly) == 2
    assert "warning" not in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
