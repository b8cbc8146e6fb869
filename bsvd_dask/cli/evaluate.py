"""Score a model on ratings."""

import argparse

from bsvd_dask.cli import options
from bsvd_dask.cli.connection import connected
from bsvd_dask.cli.files import load, read, read_history
from bsvd_dask.cli.output import show


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("ratings", metavar="RATINGS", help=options.SOURCE_HELP)
    options.add_list_metrics(parser)
    options.add_filters(parser)
    options.add_common(parser, "--by", "--popularity", "--diversity", "--history")


def run(args: argparse.Namespace) -> None:
    model = load(args)
    with connected(args):
        ratings, history = read(args.ratings, args, model), read_history(args, model)
        scores = model.evaluate(
            ratings,
            n=args.n,
            liked=options.liked(args, typed=bool(ratings.event_types.weights)),
            history=history,
            exclude_seen=not args.include_seen,
            by=args.by,
            popularity=args.popularity,
            diversity=args.diversity,
            **options.filters(args),
        )
    show(scores, args.json, events=ratings.events)
