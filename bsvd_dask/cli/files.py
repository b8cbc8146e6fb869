"""Opening the files that commands name."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

from bsvd_dask.cli import options
from bsvd_dask.cli.output import note_columns


def read(path: str, args: argparse.Namespace) -> Any:
    """Read ratings with the command's options, and say how."""
    from bsvd_dask import read_ratings

    ratings = read_ratings(path, n_jobs=getattr(args, "jobs", None), **options.reading(args))
    note_columns(ratings.origin)
    return ratings


def read_history(args: argparse.Namespace) -> Any:
    """The ratings of `--history`, if any."""
    return read(args.history, args) if args.history else None


def load(args: argparse.Namespace) -> Any:
    """The command's model, set to run where the command says."""
    from bsvd_dask.recommender import Recommender

    model = Recommender._load(args.model)
    model.n_jobs = args.jobs
    return model


def finisher(args: argparse.Namespace, model: Any, column: str) -> Callable[[Any], Any]:
    """What adds the `--titles` of the items in `column` to a table, if any are given."""
    if not args.titles:
        return lambda table: table
    from bsvd_dask.io.titles import read_titles, with_titles

    items = model.items.ids
    return partial(with_titles, column=column, items=items, titles=read_titles(args.titles, items))
