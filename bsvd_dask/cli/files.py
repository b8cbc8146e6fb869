"""Opening the ratings and the model that a command names."""

import argparse
from typing import TYPE_CHECKING

from bsvd_dask.cli import options
from bsvd_dask.cli.output import note_columns

if TYPE_CHECKING:
    from bsvd_dask import Ratings, Recommender


def read(path: str, args: argparse.Namespace) -> "Ratings":
    """Read ratings with the command's options, and print which columns were taken."""
    from bsvd_dask import read_ratings

    ratings = read_ratings(path, n_jobs=getattr(args, "jobs", None), **options.reading(args))
    note_columns(ratings.origin)
    return ratings


def read_history(args: argparse.Namespace) -> "Ratings | None":
    """Return the ratings of `--history`, if it was given."""
    return read(args.history, args) if args.history else None


def load(args: argparse.Namespace) -> "Recommender":
    """Return the command's model, set to use the threads of `--jobs`."""
    from bsvd_dask import Recommender

    model = Recommender.load(args.model)
    model.n_jobs = getattr(args, "jobs", None)
    return model
