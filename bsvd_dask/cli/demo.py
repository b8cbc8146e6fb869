"""Train on generated ratings or on a file, and compare with a bias-only baseline."""

import argparse

from bsvd_dask.cli import options
from bsvd_dask.cli.output import note, show
from bsvd_dask.cli.train import fit_and_score, read


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ratings", nargs="?", metavar="RATINGS", help="default: generated ratings")
    options.add_json(parser)
    options.add_reading(parser)


def run(args: argparse.Namespace) -> None:
    from bsvd_dask import BlockSVD, datasets, read_ratings

    if args.ratings is None:
        note("Generating a million synthetic ratings.")
    ratings = read(args.ratings, args) if args.ratings else read_ratings(datasets.make_ratings())
    note(f"Training on four fifths of {len(ratings):,} ratings, and testing on the rest.")
    show(fit_and_score(BlockSVD(verbose=True), ratings, 0.2), args.json, test=True)
