import hashlib
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from helpers import triples

from bsvd_dask.datasets import fetch_movielens, movielens


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder that a server on loopback offers in GroupLens's place."""
    (folder := tmp_path / "site").mkdir()
    with zipfile.ZipFile(folder / "ml-1m.zip", "w") as archive:
        for name, text in {
            "README": "",
            "movies.dat": "1::Up",
            "ratings.dat": "1::2::5::99\n",
        }.items():
            archive.writestr(f"ml-1m/{name}", text)
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(movielens, "_HOME", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def test_a_set_is_downloaded_once_with_its_licence(site, tmp_path, monkeypatch, capsys):
    digest = hashlib.md5((site / "ml-1m.zip").read_bytes()).hexdigest()
    monkeypatch.setitem(movielens._CHECKSUMS, "1m", f"md5:{digest}")
    assert triples(fetch_movielens("1m", cache_dir=tmp_path / "cache")) == [("1", "2", 5)]
    shown = capsys.readouterr().err
    assert "licence" in shown
    assert "100%" in shown
    (site / "ml-1m.zip").unlink()
    assert len(fetch_movielens("1m", cache_dir=tmp_path / "cache")) == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [("1m", "does not match"), ("20m", "404"), ("latest-small", "not a zip"), ("2m", "one of")],
)
def test_a_bad_download_is_not_kept(site, tmp_path, name, message):
    (site / "ml-latest-small.zip").write_text("<html>Sign in</html>")
    with pytest.raises((ValueError, OSError), match=message):
        fetch_movielens(name, cache_dir=tmp_path / "cache")
    assert not list(tmp_path.glob("cache/*"))
