"""The files that a command names: opening its input and its model, and checking its output."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from bsvd_dask.cli import options
from bsvd_dask.cli.output import note_columns

if TYPE_CHECKING:
    from bsvd_dask import Ratings, Recommender
    from bsvd_dask.io.chunk import Source


def _open(path: str, args: argparse.Namespace) -> "Ratings":
    from bsvd_dask import read_ratings

    return read_ratings(path, n_jobs=getattr(args, "jobs", None), **options.reading(args))


def read(path: str, args: argparse.Namespace, model: "Recommender | None" = None) -> "Ratings":
    """Read ratings with the command's options, and print which columns were taken.

    A `model` supplies the options that its training source was read with.
    """
    if model is None:
        ratings = _open(path, args)
    else:
        ratings = model.read_ratings(path, **options.reading(args))
    note_columns(ratings.origin)
    return ratings


def read_data(args: argparse.Namespace, *, quiet: bool = False) -> "Ratings":
    """Read RATINGS for a command that has no model. Unless `quiet`, print the columns taken.

    With `--events`, any ratings become counts. In other commands, the model's method decides that.
    """
    ratings = _open(args.ratings, args) if quiet else read(args.ratings, args)
    return ratings.as_events() if args.events else ratings


def read_pairs(args: argparse.Namespace, model: "Recommender") -> "Source":
    """Open PAIRS with the command's options, and print which columns were taken."""
    pairs = model.read_pairs(args.pairs, **options.reading(args))
    note_columns(pairs)
    return pairs


def read_history(args: argparse.Namespace, model: "Recommender") -> "Ratings | None":
    """Return the ratings of `--history`, if it was given."""
    return read(args.history, args, model) if args.history else None


def input_results(model: "Recommender", args: argparse.Namespace) -> dict[str, object]:
    """Return what `--json` adds about the ratings that `model` has just learnt from."""
    report = getattr(model, "input_report_", {}) if args.json else {}
    keys = "columns", "unused_columns", "event_types", "skipped", "repeats", "warnings"
    return {key: report[key] for key in keys if report}


def is_of_events(model: "Recommender") -> bool:
    """Return whether a fitted `model` has learnt from events."""
    return model.method_ == "implicit"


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


def check_table(out: str | None, inputs: Sequence[str | None], *, or_folder: bool = False) -> None:
    """Refuse an `out` that cannot take a table, or is one of the `inputs`. None is no file."""
    from bsvd_dask.io.write import writers

    if out and not (or_folder and writers.is_folder(out)):
        writers.check_out(out, inputs, writers.WRITERS)


def check_distinct(first: str | None, second: str | None, flags: str) -> None:
    """Refuse two outputs that are one file. `flags` names them, as in "--train and --test"."""
    from bsvd_dask.io.write.writers import identity

    if first and second and identity(first) == identity(second):
        raise ValueError(f"{flags} name the same file. Give each its own.")
