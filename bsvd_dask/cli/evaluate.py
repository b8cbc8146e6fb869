"""Score a model on ratings."""

import argparse

from bsvd_dask.cli import options
from bsvd_dask.cli.connection import connected
from bsvd_dask.cli.files import load, read, read_history
from bsvd_dask.cli.output import show


def add_list_metrics(parser: argparse.ArgumentParser) -> None:
    """Add the options that `evaluate` and `cross-validate` share."""
    add = parser.add_argument
    add("-n", type=int, help="also score lists of this length; default for events: 10")
    about = "with -n, the lowest rating that counts as a hit; default: the training mean"
    add("--liked", type=float, metavar="RATING", help=about)
    add(
        "--include-seen", action="store_true", help="list seen items too, and count repeats as hits"
    )


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("ratings", metavar="RATINGS", help="a file, folder, glob or URL")
    add_list_metrics(parser)
    options.add_popularity(parser)
    options.add_diversity(parser)
    options.add_history(parser)
    options.add_json(parser)
    options.add_place(parser)
    options.add_reading(parser)


def run(args: argparse.Namespace) -> None:
    model = load(args)
    with connected(args):
        ratings, history = read(args.ratings, args, model), read_history(args, model)
        scores = model.evaluate(
            ratings,
            n=args.n,
            liked=args.liked,
            history=history,
            exclude_seen=not args.include_seen,
            popularity=args.popularity,
            diversity=args.diversity,
        )
    show(scores, args.json)
