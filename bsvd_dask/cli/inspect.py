"""Show what a file of ratings or events holds, and what looks wrong in it."""

import argparse

from bsvd_dask.cli import options
from bsvd_dask.cli.connection import connected
from bsvd_dask.cli.flags import with_flags
from bsvd_dask.cli.output import plain, show


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "ratings", metavar="RATINGS", help="ratings or events: a file, folder, glob or URL"
    )
    options.add_json(parser)
    options.add_place(parser)
    options.add_reading(parser)


def run(args: argparse.Namespace) -> None:
    from bsvd_dask import read_ratings

    with connected(args):
        ratings = read_ratings(args.ratings, n_jobs=args.jobs, **options.reading(args))
        ratings = ratings.as_events() if args.events else ratings
        summary = ratings.describe()
    warnings = [] if args.json else summary.pop("warnings")
    show(summary, args.json, events=ratings.events)
    for warning in warnings:
        print(f"warning: {plain(with_flags(warning))}")
