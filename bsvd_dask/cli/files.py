"""Opening the ratings and the model that a command names."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from bsvd_dask.cli import options
from bsvd_dask.cli.output import note_columns

if TYPE_CHECKING:
    from bsvd_dask import Ratings, Recommender


def read(path: str, args: argparse.Namespace, model: "Recommender | None" = None) -> "Ratings":
    """Read ratings with the command's options, and print which columns were taken.

    A `model` supplies the options that its training source was read with.
    """
    from bsvd_dask import read_ratings

    if model is None:
        ratings = read_ratings(path, n_jobs=getattr(args, "jobs", None), **options.reading(args))
    else:
        ratings = model.read_ratings(path, **options.reading(args))
    note_columns(ratings.origin)
    return ratings


def read_history(args: argparse.Namespace, model: "Recommender") -> "Ratings | None":
    """Return the ratings of `--history`, if it was given."""
    return read(args.history, args, model) if args.history else None


def input_results(model: "Recommender", args: argparse.Namespace) -> dict[str, object]:
    """Return what `--json` adds about the ratings that `model` has just learnt from."""
    report = getattr(model, "input_report_", {}) if args.json else {}
    return {key: report[key] for key in ("columns", "skipped", "repeats", "warnings") if report}


def load(args: argparse.Namespace) -> "Recommender":
    """Return the command's model, set to use the threads of `--jobs`."""
    from bsvd_dask import Recommender

    model = Recommender.load(args.model)
    model.n_jobs = getattr(args, "jobs", None)
    return model


@contextmanager
def editing(args: argparse.Namespace) -> Iterator["Recommender"]:
    """Yield the command's model, and then save it to `--out`. Other writers of that file wait."""
    from bsvd_dask import Recommender

    with Recommender.editing(args.model, args.out) as model:
        model.n_jobs = args.jobs
        yield model
