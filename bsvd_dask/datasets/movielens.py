"""The MovieLens data sets (Harper and Konstan 2015), downloaded and cached with Pooch."""

import os
import sys
import zipfile
from pathlib import Path

from bsvd_dask import checks
from bsvd_dask.data.ratings import Ratings, read_ratings

_HOME = "https://files.grouplens.org/datasets/movielens"
# Each of these checksums is pinned by several other open-source projects. GroupLens replaces
# latest-small from time to time, so it has none.
_CHECKSUMS = {
    "100k": "md5:0e33842e24a9c977be4e0107933c0723",
    "1m": "md5:c4d9eecfca2ab87c1945afe126590906",
    "10m": "md5:ce571fd55effeba0271552578f2648bd",
    "20m": "md5:cd245b17a1ae2cc31bb14903e1204af3",
    "latest-small": None,
}
_TERMS = (
    "MovieLens belongs to GroupLens, University of Minnesota. Its licence allows research use, "
    "asks you to cite Harper and Konstan (2015), and needs GroupLens's permission for commercial "
    "use and, for most sets, redistribution. The README in {path} has the full terms."
)


def fetch_movielens(
    name: str = "100k", *, cache_dir: str | os.PathLike[str] | None = None, progress: bool = True
) -> Ratings:
    """Read a MovieLens set, after downloading it and showing its licence if it is not cached.

    Parameters
    ----------
    name
        "100k", "1m", "10m", "20m" or "latest-small".
    cache_dir
        Where the zip files are kept. By default, in the user's cache folder.
    progress
        Whether to show a progress bar during a download.
    """
    import pooch

    checks.choice("name", name, _CHECKSUMS)
    folder = Path(cache_dir or pooch.os_cache("bsvd-dask")).expanduser()
    file = f"ml-{name}.zip"

    def download(url: str, target: str, manager: pooch.Pooch | None) -> None:
        print(_TERMS.format(path=folder / file), file=sys.stderr)
        pooch.HTTPDownloader(progressbar=progress, timeout=60)(url, target, manager)
        if not zipfile.is_zipfile(target):  # with no checksum, an error page would be cached
            raise OSError("the answer is not a zip file")

    try:
        path = pooch.retrieve(
            f"{_HOME}/{file}", _CHECKSUMS[name], file, folder, downloader=download
        )
    except OSError as error:
        raise OSError(
            f"{_HOME}/{file} cannot be downloaded: {error}. Try again, or put it in {folder}."
        ) from error
    return read_ratings(path)
