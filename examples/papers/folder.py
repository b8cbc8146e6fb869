"""Finding the papers' rating sets in a folder, and what both scripts ask for."""

import argparse
from pathlib import Path

import matplotlib

from bsvd_dask import read_ratings

matplotlib.use("agg")

# A file, zip or folder is taken for a set if its name starts like this.
PREFIXES = {
    "MovieLens 100K": "ml-100k",
    "MovieLens 1M": "ml-1m",
    "MovieLens 10M": "ml-10m",
    "MovieLens 20M": "ml-20m",
    "Jester": "jester",
    "Netflix": "netflix",
}


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "data", type=Path, help=f"a folder with any of {', '.join(PREFIXES.values())}"
    )
    parser.add_argument("--out", type=Path, default=Path(), help="where the plots go")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    return args


def find_sets(folder, names):
    """The name and the ratings of each of the sets that `folder` holds."""
    # The shortest name comes first: ml-1m.dat, and not ml-1m-movies.dat.
    paths = sorted(folder.iterdir(), key=lambda p: (len(p.name), p.name)) if folder.is_dir() else []
    found = {
        name: [p for p in paths if p.name.lower().startswith(PREFIXES[name])] for name in names
    }
    if not any(found.values()):
        raise SystemExit(f"{folder} holds none of {', '.join(PREFIXES[name] for name in names)}.")
    for name, matches in found.items():
        if matches:
            tables = [*matches[0].glob("ratings.*"), *matches[0].glob("u.data"), matches[0]]
            yield name, read_ratings(tables[0])
