"""Predict a rating for each pair of user and item."""

import argparse

from bsvd_dask.cli import options
from bsvd_dask.cli.connection import connected
from bsvd_dask.cli.files import load
from bsvd_dask.cli.output import note, note_columns, out_or_printer


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("pairs", metavar="PAIRS", help="a file, folder, glob or URL")
    parser.add_argument("--out", metavar="FILE", help="write .csv, .parquet or .xlsx")
    parser.add_argument(
        "--unknown",
        choices=["baseline", "nan", "raise"],
        default="baseline",
        help="for ids that the model has not seen; default: the mean plus the known side's bias",
    )
    options.add_json(parser)
    options.add_place(parser)
    options.add_reading(parser)


def run(args: argparse.Namespace) -> None:
    from bsvd_dask.io import writers

    model = load(args)
    if args.out:
        writers.check_out(args.out, [args.model, args.pairs], writers.WRITERS)
    pairs = model.read_pairs(args.pairs, **options.reading(args))
    note_columns(pairs)
    with connected(args), out_or_printer(args.out, args.json) as out:
        n_pairs, n_unknown = model.predict(pairs, unknown=args.unknown, out=out)
    if n_unknown:
        note(f"{n_unknown:,} of {n_pairs:,} pairs have an id that the model has not seen.")
