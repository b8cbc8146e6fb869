"""Reading from a real S3 server and real web servers on this machine, on threads and on workers."""

import gzip
import io
import threading
import zipfile
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest

from bsvd_dask import read_ratings
from bsvd_dask.errors import InputError, MissingFileError
from bsvd_dask.io import formats

SIGNATURE = "?X-Amz-Credential=key%2F2024%2Fs3&X-Amz-Signature=%7Ea%2Bb%3D"


@pytest.fixture(scope="module")
def frame():
    users, items = np.divmod(np.arange(100_000), 50)
    ids = pd.Series(items).map("item-{:040}".format)
    return pd.DataFrame({"user": users, "item": ids, "rating": (users % 5 + 1).astype("f4")})


@pytest.fixture(scope="module")
def files(frame):
    """The same ratings in each format. The text is 5 to 9 MB."""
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
    monkeypatch.setattr(formats, "PART_BYTES", 2**21)  # so that text is read in several ranges
    for name, content in files.items():
        s3.system.pipe(f"{s3.url}/{name}", content)
        assert_reads(f"{s3.url}/{name}", frame, place, storage_options=s3.options)
    assert_reads(s3.system.url(f"{s3.url}/r.csv.gz"), frame, place)  # presigned


def test_a_folder_on_s3_is_listed_afresh(s3, frame, place):
    for day, urls in enumerate([["days"], ["days/", "days/*.csv"]], 1):
        part = frame[(day - 1) * 10 : day * 10]
        s3.system.pipe(f"{s3.url}/days/{day}.csv", part.to_csv(index=False).encode())
        for url in urls:
            assert_reads(f"{s3.url}/{url}", frame[: day * 10], place, storage_options=s3.options)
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
    for name in files:
        assert_reads(f"{web}/signed/{name}{SIGNATURE}", frame, place)
    for name in ("r.csv", "r.zip"):
        assert_reads(f"{web}/unsized/{name}", frame, place)


def test_failures_over_http_are_explained_without_the_signature(web):
    with pytest.raises(MissingFileError, match="403") as error:
        read_ratings(f"{web}/signed/r.csv?X-Amz-Signature=expired")
    assert "expired" not in str(error.value)
    assert "Amz" not in str(read_ratings(f"{web}/signed/r.csv{SIGNATURE}").describe())
    with pytest.raises(InputError, match="cut short"):
        read_ratings(f"{web}/cut/r.csv")
