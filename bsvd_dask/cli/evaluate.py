"""Score a model on ratings."""

import argparse

from bsvd_dask.cli import options
from bsvd_dask.cli.connection import connected
from bsvd_dask.cli.files import load, read, read_history
from bsvd_dask.cli.output import show


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("ratings", metavar="RATINGS", help="a file, folder, glob or URL")
    add("-n", type=int, help="also score lists of this length")
    add(
        "--liked",
        type=float,
        metavar="RATING",
        help="with -n, the lowest rating that counts as a hit; default: the training mean",
    )
    options.add_history(parser)
    options.add_json(parser)
    options.add_place(parser)
    options.add_reading(parser)


def run(args: argparse.Namespace) -> None:
    model = load(args)
    with connected(args):
        ratings, history = read(args.ratings, args, model), read_history(args, model)
        show(model.evaluate(ratings, n=args.n, liked=args.liked, history=history), args.json)
