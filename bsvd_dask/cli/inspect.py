"""Show what a file of ratings or events holds, and what looks wrong in it."""

import argparse

from bsvd_dask.cli import options
from bsvd_dask.cli.connection import connected
from bsvd_dask.cli.files import read_data
from bsvd_dask.cli.flags import with_flags
from bsvd_dask.cli.output import plain, show


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "ratings", metavar="RATINGS", help=f"ratings or events: {options.SOURCE_HELP}"
    )
    options.add_common(parser)


def run(args: argparse.Namespace) -> None:
    with connected(args):
        ratings = read_data(args, quiet=True)
        summary = ratings.describe()
    warnings = [] if args.json else summary.pop("warnings")
    show(summary, args.json, events=ratings.events)
    for warning in warnings:
        print(f"warning: {plain(with_flags(warning))}")
