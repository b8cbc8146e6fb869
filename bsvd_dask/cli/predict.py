"""Predict a rating for each pair of user and item."""

import argparse

from bsvd_dask.cli import options
from bsvd_dask.cli.files import load
from bsvd_dask.cli.output import note, note_columns, print_table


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
    from bsvd_dask.inference.predict import pair_options, predict_source, to_table
    from bsvd_dask.io import writers
    from bsvd_dask.io.sources import open_source

    model = load(args)._fitted()
    if args.out:
        writers.check_out(args.out, [args.model, args.pairs], writers.WRITERS)
    source = open_source(args.pairs, pair_options(model, **options.reading(args)))
    note_columns(source)
    with options.connected(args), options.runner(args) as runner:
        parts = list(predict_source(source, model, args.unknown, runner))
    table = to_table(parts)
    if unknown := sum(part.unknown for part in parts):
        note(f"{unknown:,} of {len(table):,} pairs have an id that the model has not seen.")
    if args.out:
        writers.write_table(table, args.out)
    else:
        print_table(table, args.json)
